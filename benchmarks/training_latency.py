"""The size of trainable networks' graphs, and their time for one image on one CPU thread.

    python benchmarks/training_latency.py [BACKBONE | RUN/model.featboost]...

A backbone without built-in weights gets random ones, which run as fast as trained ones.
"""

import sys
import timeit

from featboost.backbones import make_probe_images
from featboost.config import ExtractorOptions
from featboost.engines import OpenVinoEngine, find_graph
from featboost.engines.archive import is_model_file

NETWORKS = [
    "proposed",
    "proposed-untrained",
    "lite-v0",
    "lite-v1",
    "lite-v2",
    "lite-v4",
    "miniconvnet",
    "mobilenet-bilstm",
]


def main():
    engines = {}
    for name in sys.argv[1:] or NETWORKS:
        options = ExtractorOptions(
            backbone=name, weights=None if name.startswith("proposed") else "random"
        )
        graph = find_graph(ExtractorOptions(weights=name) if is_model_file(name) else options)
        engines[name] = OpenVinoEngine(graph, None, threads=1)
    print("| Network | Graph MB | Precision | ms per image |\n|---|---|---|---|")
    for name, engine in engines.items():
        image = make_probe_images(engine.card.size)[:1]
        seconds = min(timeit.repeat(lambda: engine(image), number=1, repeat=200))  # noqa: B023
        size = (len(engine.graph.xml) + len(engine.graph.weights)) / 1e6
        print(f"| {name} | {size:.1f} | {engine.precision} | {seconds * 1000:.2f} |")


if __name__ == "__main__":
    main()
