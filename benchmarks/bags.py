"""Compare the default aggregator with gated attention and the mean, and time 5,000,000 tiles."""

import time
from dataclasses import replace

import bag_tasks
import numpy as np
from common import format_table, time_featboost
from sklearn.metrics import roc_auc_score

import featboost
from featboost.api.options import build_recipe
from featboost.evaluation.dataset import load_dataset
from featboost.evaluation.experiment import run_experiment
from featboost.evaluation.top_tiles import iter_test_blocks, predict_test_block
from featboost.execution import ExecutionContext
from featboost.keywords import ClassifyKeywords
from featboost.samples import Samples, make_string_array
from featboost.samples.table import GroupIdSource, Tiling
from featboost.store import ExtractorCard, FeatureStore, write_store

# The best of these is selected by test AUC, which favours the baseline.
BASELINE_SETTINGS = (
    {"learning_rate": 5e-4, "epochs": 50, "early_stopping_epochs": 10},
    {"learning_rate": 5e-4, "epochs": 20, "early_stopping_epochs": 0},
    {"learning_rate": 2e-3, "epochs": 20, "early_stopping_epochs": 0},
)


def write_bags(path, sizes, labels, blocks, feature_count):
    names = [f"slide-{index:04}.h5" for index in range(len(sizes))]
    bag_indices = np.repeat(np.arange(len(sizes)), sizes)
    tile_indices = np.concatenate([np.arange(size) for size in sizes])
    slides = Samples.from_paths("", names, labels=np.array(["normal", "tumour"])[labels].tolist())
    samples = replace(
        slides.assign_ids(GroupIdSource.SLIDE, names).subset(bag_indices),
        coords=256 * np.column_stack(np.divmod(tile_indices, int(max(sizes) ** 0.5) + 1)),
        hashes=make_string_array(f"{row:032x}" for row in range(len(bag_indices))),
        tilings=dict.fromkeys(names, Tiling(256, 256, 0.5)),
    )
    write_store(path, samples, ExtractorCard.from_imported_features(feature_count), blocks)
    return path


def run_featboost(store_path, **options):
    """Return the result, and the seconds from the store to scores, intervals and final model."""
    start_time = time.perf_counter()
    recipe = build_recipe(options, ClassifyKeywords)
    dataset = load_dataset([FeatureStore(store_path)], recipe)
    result = run_experiment(dataset, recipe, ExecutionContext.from_options(None))
    return result, time.perf_counter() - start_time


def run_baseline(store_path, result, **settings):
    """Return the AUC and seconds of gated attention on the folds of `result`."""
    import abmil

    start_time = time.perf_counter()
    store = FeatureStore(store_path)
    start_indices = store.samples.file_starts
    fold_indices = np.empty(len(result.test_indices), int)
    fold_indices[result.test_indices] = result.predictions.extra_columns["fold"]
    folds = [
        (np.flatnonzero(fold_indices != fold), np.flatnonzero(fold_indices == fold))
        for fold in np.unique(fold_indices)
    ]
    labels = store.samples.class_indices[start_indices]
    bags = np.split(store.features, start_indices[1:])
    scores = abmil.predict_held_out_scores(bags, labels, folds, **settings)
    return roc_auc_score(labels, scores), time.perf_counter() - start_time


def compute_tile_auc(result, instance_labels):
    y_true = []
    scores = []
    for model, indices in iter_test_blocks(result):
        scores.append(predict_test_block(result, model, indices).instances.probabilities[:, 1])
        y_true += [instance_labels[bag] for bag in result.test_indices[indices]]
    return roc_auc_score(np.concatenate(y_true), np.concatenate(scores))


def write_task_store(data, task, labels):
    sizes = list(map(len, task.bags))
    return write_bags(data.clear_path("bags.h5"), sizes, labels, task.bags, task.bags[0].shape[1])


def load_tasks(data):
    slices = featboost.extract(data.suite / "lgg_mri.csv", output=data.scratch / "lgg_mri.h5")
    tasks = {
        f"Generated, {fraction:.0%} positive": bag_tasks.generate_task(fraction, seed=101)
        for fraction in (0.01, 0.03, 0.1)
    }
    tasks["Musk1"] = bag_tasks.load_musk1(data.suite / "musk1.csv.gz")
    tasks["lgg_mri"] = bag_tasks.build_slice_task(slices, seed=101)
    return tasks


def compare_on_task(data, task):
    """Return the table's cells for one task."""
    store_path = write_task_store(data, task, task.labels)
    pooled_result, _ = run_featboost(store_path, slides="pooled")
    runs = [run_featboost(store_path) for _ in range(3)]
    result, seconds = sorted(runs, key=lambda run: run[1])[1]
    trials = [
        (*run_baseline(store_path, result, **settings), settings) for settings in BASELINE_SETTINGS
    ]
    baseline_auc, baseline_seconds, best_settings = max(
        trials, key=lambda trial: (round(trial[0], 3), -trial[1])
    )
    tile_auc = ""
    if task.instance_labels:
        tile_auc = f"{compute_tile_auc(result, task.instance_labels):.3f}"

    store_path = write_task_store(data, task, np.random.default_rng(0).permutation(task.labels))
    shuffled_result, _ = run_featboost(store_path)
    shuffled_baseline_auc, _ = run_baseline(store_path, shuffled_result, **best_settings)
    return {
        "Mean": f"{pooled_result.metrics.auc:.3f}",
        "Default": f"{result.metrics.auc:.3f}",
        "ABMIL": f"{baseline_auc:.3f}",
        "Default, s": f"{seconds:.2f}",
        "ABMIL, s": f"{baseline_seconds:.1f}",
        "Speed-up": f"{baseline_seconds / seconds:.1f}×",
        "Tile AUC": tile_auc,
        "Shuffled: default, ABMIL": f"{shuffled_result.metrics.auc:.2f}, {shuffled_baseline_auc:.2f}",
    }


def measure_against_attention(data):
    import torch

    # With one bag per step, more threads only add overhead.
    torch.set_num_threads(1)
    rows = []
    for name, task in load_tasks(data).items():
        rows.append({"Bags": name, **compare_on_task(data, task)})
        print(*rows[-1].values(), flush=True)
    return format_table(rows[0].keys(), *(row.values() for row in rows))


def measure_at_scale(data, slide_count=1000, tile_count=5000, feature_count=768):
    """1% of a positive slide's tiles are positive. The store takes 16 GB of scratch space."""
    path = data.scratch / "slides.h5"
    if not path.exists():
        bags = bag_tasks.generate_bags(
            0.01,
            slide_count,
            feature_count,
            (tile_count, tile_count),
            tissue_std=0.3,
            shift_std=0.3,
        )
        labels = np.arange(slide_count) % 2
        blocks = (features for features, _ in bags)
        write_bags(path, [tile_count] * slide_count, labels, blocks, feature_count)
    run_directory = data.clear_path("slides-run")
    run = time_featboost("classify", path, "-o", run_directory)
    metrics = featboost.load_run(run_directory).metrics
    cells = {
        "Slides × tiles × features": f"{slide_count:,} × {tile_count:,} × {feature_count}",
        "Store to report, s": f"{run.seconds:.0f}",
        "Of that, to scores": f"{metrics.seconds['evaluation']:.0f}",
        "Peak, MB": f"{run.megabytes:,.0f}",
        "AUC": f"{metrics.auc:.3f}",
        "Heat maps": f"{len(list(run_directory.glob('*/*.geojson'))):,}",
    }
    return format_table(cells.keys(), cells.values())
