"""The accuracy sections of docs/performance.md. No setting is tuned here."""

import csv
import json
from dataclasses import replace

import numpy as np
from accuracy import load_benchmark_dataset, make_benchmark_split, run_cross_validation
from common import BENCHMARK_DIRECTORY, format_table, list_jpegs, time_featboost
from PIL import Image, ImageFilter

import featboost
from featboost import FeatureExtractor, make_head
from featboost.config import Recipe
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.experiment import run_experiment
from featboost.execution import ExecutionContext
from featboost.images import read_pixels
from featboost.model.out_of_distribution import OutOfDistributionDetector
from featboost.recipes import read_recipe
from featboost.samples import write_csv
from featboost.samples.table import GroupIdSource

PAPER_METRICS = {
    "accuracy": "Accuracy",
    "f1": "F1",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "mcc": "MCC",
}
PAPER_TABLE_5 = {
    "svm": (99.6, 99.6, 99.6, 99.7, 99.3),
    "rf": (99.5, 99.5, 99.6, 99.3, 98.9),
    "adaboost": (99.5, 99.5, 99.6, 99.4, 99.1),
    "xgboost": (99.6, 99.6, 99.6, 99.5, 99.1),
    "lightgbm": (99.6, 99.6, 99.6, 99.5, 99.1),
}


def load_lung_with_true_groups(data, classes=None, **options):
    labels = {"labels": data.lung_groups, "classes": classes}
    dataset = load_benchmark_dataset(data, data.lung, labels, **options)
    samples = drop_detected_groups(dataset.samples)
    return Dataset.from_features(samples, dataset.features, dataset.cards)


def drop_detected_groups(samples):
    samples = replace(samples, duplicate_groups=np.arange(len(samples)))
    return samples.assign_ids(GroupIdSource.RECORDED_LINKS, ())


def measure_paper(data):
    recipe = read_recipe(BENCHMARK_DIRECTORY.parent / "pipelines" / "cnn-lightgbm.toml")
    rows = []
    for backbone, heads in (("proposed-paper", PAPER_TABLE_5), ("proposed", ["lightgbm"])):
        dataset = load_lung_with_true_groups(data, recipe.labels.classes, backbone=backbone)
        random_split, grouped_split = (
            make_benchmark_split(dataset, split=kind, test_size=recipe.split.test_size)
            for kind in ("random", "grouped")
        )
        is_paper = backbone == "proposed-paper"
        for head in heads:
            params = recipe.head.params if is_paper and head == "lightgbm" else {}
            _, random_scores = run_cross_validation(dataset, random_split, head, params)
            _, grouped_scores = run_cross_validation(dataset, grouped_split, head, params)
            published_scores = PAPER_TABLE_5[head] if is_paper else ["-"] * len(PAPER_METRICS)
            cells = [
                f"{100 * random_scores[metric]:.2f} ({published})"
                for metric, published in zip(PAPER_METRICS, published_scores, strict=True)
            ]
            rows.append([backbone, head, *cells, f"{100 * grouped_scores['accuracy']:.2f}"])
    return format_table(["Backbone", "Head", *PAPER_METRICS.values(), "Accuracy, grouped"], *rows)


def extract_with_gain(samples, gain):
    """Return the features of the images with their brightness multiplied by `gain`."""
    lookup_table = np.clip(np.rint(np.arange(256) * gain), 0, 255).astype(np.uint8)
    extractor = FeatureExtractor()
    blocks = []
    for rows in np.array_split(np.arange(len(samples)), len(samples) // 500 + 1):
        images = [read_pixels(samples.get_file_path(row), 224)[0] for row in rows]
        blocks.append(extractor.transform([lookup_table[image] for image in images]))
    return np.concatenate(blocks)


def measure_leaked_fraction(data, dataset):
    """Return the fraction of test images whose true source image is also in the training set."""
    with data.lung_groups.open() as file:
        source_by_path = {row["path"]: row["group"] for row in csv.DictReader(file)}
    sources = np.array([source_by_path[path] for path in dataset.samples.paths])
    folds = make_benchmark_split(dataset).folds
    return sum(np.isin(sources[test], sources[train]).sum() for train, test in folds) / len(sources)


def measure_held_out_rejection_rate(dataset, split):
    rejected_count = 0
    for train, test in split.folds:
        detector = OutOfDistributionDetector.fit(dataset.features[train], split.groups[train], 0)[0]
        rejected_count += detector.is_out_of_distribution(dataset.features[test]).sum()
    return rejected_count / len(dataset.samples)


def make_out_of_distribution_sets(data):
    tiles = [Image.open(file) for file in list_jpegs(data.lung)[::50]]
    image_sets = {
        "CT slices": data.ct,
        "blank images": [np.full((224, 224, 3), level, np.uint8) for level in range(0, 256, 5)],
        "flat patches in tissue colours": [
            tile.resize((1, 1), Image.Resampling.BOX) for tile in tiles
        ],
    }
    for radius in (6, 3, 2):
        blur = ImageFilter.GaussianBlur(radius)
        image_sets[f"tiles blurred by {radius} px"] = [tile.filter(blur) for tile in tiles]
    image_sets["colon tiles"] = [
        file for file in list_jpegs(data.large) if "colon" in file.parent.name
    ]
    return image_sets


def measure_lung(data):
    dataset = load_lung_with_true_groups(data)
    default_dataset = load_benchmark_dataset(data, data.lung)
    default = run_experiment(default_dataset, Recipe(), ExecutionContext.from_options(None))
    split = make_benchmark_split(dataset)
    y_true = dataset.samples.class_indices
    heads = [
        make_head().fit(dataset.features[train], y_true[train], split.groups[train])
        for train, _ in split.folds
    ]

    def compute_accuracy(features):
        correct_count = 0
        for head, (_, test) in zip(heads, split.folds, strict=True):
            correct_count += (head.predict(features[test]) == y_true[test]).sum()
        return f"{correct_count / len(y_true):.2%}"

    leaked_fraction = measure_leaked_fraction(data, default_dataset)
    rejection_rate = measure_held_out_rejection_rate(dataset, split)
    rows = [
        ["Accuracy, true groups", compute_accuracy(dataset.features)],
        ["... test images 10% darker", compute_accuracy(extract_with_gain(dataset.samples, 0.9))],
        ["... test images 10% brighter", compute_accuracy(extract_with_gain(dataset.samples, 1.1))],
        ["Accuracy, detected groups (the default)", f"{default.metrics.accuracy:.2%}"],
        ["... test images with a true near-duplicate in training", f"{leaked_fraction:.2%}"],
        ["... expected calibration error", f"{default.metrics.ece:.3f}"],
        ["Accuracy, random split", f"{default.metrics.random_split.accuracy:.2%}"],
        ["Out-of-distribution: held-out lung", f"{rejection_rate:.2%}"],
    ]
    for name, images in make_out_of_distribution_sets(data).items():
        fraction = default.model.predict(images).unfamiliar.mean()
        rows.append([f"Out-of-distribution: {name}", f"{fraction:.1%}"])
    return format_table(["Three-class lung, proposed and lightgbm, 5 folds", "Result"], *rows)


def measure_review(data):
    store = featboost.extract(data.lung, output=data.scratch / f"{data.lung.name}-proposed.h5")
    random = np.random.default_rng(0)
    labels = store.samples.class_indices.copy()
    flipped_rows = random.choice(len(labels), len(labels) // 20, replace=False)
    labels[flipped_rows] = (labels[flipped_rows] + random.integers(1, 3, len(flipped_rows))) % 3
    table_path = data.scratch / "flipped.csv"
    write_csv(table_path, ["path", "label"], zip(store.paths, labels, strict=True))
    run = featboost.classify(store, labels=table_path, output=data.clear_path("flipped"))
    recall = np.isin(store.paths[flipped_rows], run.review["path"][: len(labels) // 10]).mean()
    return f"Of 5% of the labels, changed at random, {recall:.1%} are in the first tenth of review.csv."


def measure_heads(data):
    dataset = load_lung_with_true_groups(data)
    split = make_benchmark_split(dataset)
    configurations = {
        "lightgbm": ("lightgbm", {}),
        "lightgbm, plain": ("lightgbm", {"ridge": False}),
        "lightgbm-default": ("lightgbm-default", {}),
    }
    rows = []
    for name, (head, params) in configurations.items():
        predictions, scores = run_cross_validation(dataset, split, head, params, in_parallel=False)
        rows.append([name, f"{np.mean(predictions.fit_seconds):.1f}", f"{scores['accuracy']:.2%}"])
    return format_table(["Head", "Seconds to fit 12,000 × 1,216", "Accuracy, true groups"], *rows)


def measure_best_recipe(data):
    run_directory = data.scratch / "lung-dinov2"
    if not (run_directory / "metrics.json").exists():
        recipe = BENCHMARK_DIRECTORY.parent / "pipelines" / "lung-dinov2.toml"
        inputs = "--data", data.lung, "--labels", data.lung_groups
        outputs = "--store", run_directory.with_suffix(".h5"), "-o", run_directory
        time_featboost("run", recipe, *inputs, *outputs)
    metrics = json.loads((run_directory / "metrics.json").read_text())
    low, high = metrics["intervals"]["accuracy"]
    return format_table(
        ["DINOv2-small, 15,000 lung images, 5 folds", "Result"],
        ["Accuracy (95% interval)", f"{metrics['accuracy']:.2%} ({low:.1%} to {high:.1%})"],
        ["Groups", f"{metrics['n_groups']:,}"],
        ["Head chosen inside each fold", ", ".join(metrics["heads"][0]["chosen"])],
    )
