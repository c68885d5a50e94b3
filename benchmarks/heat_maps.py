"""Measure whether heat maps mark the regions that a model uses, and their CPU time.

    python benchmarks/heat_maps.py DATA... [--backbone proposed] [--heads lightgbm,linear]

Each DATA is a directory of class directories or a manifest. A model is fitted on four fifths of its
groups. For confident predictions on the rest, the ten highest-scoring cells of 49 are occluded, and
so are ten random cells, several times. The table gives how often the former lower the class's logit
more than one random draw; in brackets, more than the mean of the draws.
"""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from common import format_table

import featboost
from featboost.samples import write_csv

MIN_CONFIDENCE = 0.8
DRAW_COUNT = 8
GRID_SIZE = 7
OCCLUDED_CELLS = 10
FILLS = {
    "Mean colour": lambda image: np.rint(image.mean(axis=(0, 1))).astype(np.uint8),
    "Blur": lambda image: cv2.GaussianBlur(image, (0, 0), len(image) / 22),
    "Grey": lambda image: np.uint8(128),
    "Black": lambda image: np.uint8(0),
}


def fit_models(data, args, directory):
    """Yield (head, model, shuffled test files) for each head."""
    store = featboost.extract(
        data, output=directory / "store.h5", backbone=args.backbone, threads=args.threads
    )
    _, test = store.folds()[0]
    splits = np.where(np.isin(np.arange(len(store)), test), "test", "train")
    files = [store.samples.get_file_path(row) for row in range(len(store))]
    table_path = directory / "split.csv"
    write_csv(table_path, ["path", "label", "split"], zip(files, store.labels, splits, strict=True))
    test_files = [files[row] for row in np.random.RandomState(args.seed).permutation(test)]
    for head in args.heads.split(","):
        options = {"head": head, "labels": table_path, "no_pictures": True, "threads": args.threads}
        yield head, featboost.classify(store, output=directory / head, **options).model, test_files


def compare_with_random_occlusion(model, explanation, random):
    """Yield, per fill, the fraction of random draws that the map beats, and if it beats their mean."""
    image = explanation.pixels
    class_index = model.classes.index(explanation.prediction)
    orders = [np.argsort(-explanation.heat.ravel())]
    orders += [random.permutation(GRID_SIZE**2) for _ in range(DRAW_COUNT)]
    grid_positions = np.arange(len(image)) * GRID_SIZE // len(image)
    cell_indices = grid_positions[:, None] * GRID_SIZE + grid_positions
    masks = [np.isin(cell_indices, order[:OCCLUDED_CELLS])[..., None] for order in orders]
    for make_fill in FILLS.values():
        fill = make_fill(image)
        occluded_images = [np.where(mask, fill, image) for mask in masks]
        probabilities = model.predict(occluded_images).probabilities + 1e-300
        other_probabilities = np.delete(probabilities, class_index, axis=1).sum(axis=1)
        logits = np.log(probabilities[:, class_index] / other_probabilities)
        yield (logits[0] < logits[1:]).mean(), logits[0] < logits[1:].mean()


def measure_cpu_milliseconds(call, repeat_count=10):
    call()
    start_time = time.process_time()
    for _ in range(repeat_count):
        call()
    return 1e3 * (time.process_time() - start_time) / repeat_count


def format_row(data, head, results):
    cells = (f"{per_draw:.0%} ({mean:.0%})" for per_draw, mean in np.mean(results, axis=0))
    return [data, head, len(results), *cells]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--backbone", default="proposed")
    parser.add_argument("--heads", default="lightgbm,linear")
    parser.add_argument("--images", type=int, default=50, help="the maximum per model")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rows = []
    results_by_head = {}
    timing_inputs = {}
    is_negative_map = []
    for data in args.data:
        with tempfile.TemporaryDirectory() as directory:
            for head, model, test_files in fit_models(data, args, Path(directory)):
                confident_rows = np.flatnonzero(
                    model.predict(test_files).confidence >= MIN_CONFIDENCE
                )
                maps = [model.explain(test_files[index]) for index in confident_rows[: args.images]]
                if not maps:
                    rows.append([data.stem, head, 0, *[""] * len(FILLS)])
                    continue
                random = np.random.RandomState(args.seed)
                results = [
                    list(compare_with_random_occlusion(model, explanation, random))
                    for explanation in maps
                ]
                rows.append(format_row(data.stem, head, results))
                results_by_head.setdefault(head, []).extend(results)
                is_negative_map += [explanation.heat.sum() < 0 for explanation in maps]
                timing_inputs[head] = model, maps[0].pixels
    rows += [format_row("All", head, results) for head, results in results_by_head.items()]
    print(format_table(["Data", "Head", "Images", *FILLS], *rows))
    print(
        f"\n{sum(is_negative_map)} of {len(is_negative_map)} maps hold more evidence against than for."
    )
    for head, (model, image) in timing_inputs.items():
        print(f"CPU time with {head}: {describe_cpu_cost(model, image)}.")


def describe_cpu_cost(model, image):
    calls = {
        "a map": lambda: model.explain(image),
        "`predict` of one image": lambda: model.predict(image),
        "the network alone": lambda: model.extractors[0].embed(image[None]),
    }
    return ", ".join(
        f"{name} {measure_cpu_milliseconds(call):.1f} ms" for name, call in calls.items()
    )


if __name__ == "__main__":
    main()
