"""Write a candidate's weights, and the graph that Keras makes of them, into the package.

`STAGES` in featboost/backbones/proposed.py must be the candidate's, and its `revision` a new one.
"""

import argparse
import zipfile
from functools import partial
from pathlib import Path

import numpy as np

from featboost.backbones import proposed
from featboost.backbones.initializers import compute_weight_scales
from featboost.config import ExtractorOptions
from featboost.engines import Network
from featboost.engines.cache import export_network, run_in_subprocess, write_graph
from featboost.system import write_atomically


def export_weights(weights_path: Path) -> None:
    arrays = list(np.load(weights_path).values())
    members = {}
    for index, (kernel, bias) in enumerate(zip(arrays[::2], arrays[1::2], strict=True)):
        steps = compute_weight_scales(kernel, axis=(0, 1, 2))
        members[f"levels{index}"] = np.round(kernel / steps).astype(np.int8)
        members |= {f"steps{index}": steps, f"bias{index}": bias}
    with write_atomically(proposed.WEIGHTS) as partial_path, partial_path.open("wb") as file:
        np.savez_compressed(file, **members)
    graph = partial(export_network, Network.from_options(ExtractorOptions(backbone="proposed")))
    run_in_subprocess("proposed", partial(write_graph, graph, proposed.GRAPH, zipfile.ZIP_DEFLATED))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, help="a NAME.npz that distill.py wrote")
    export_weights(parser.parse_args().weights)
