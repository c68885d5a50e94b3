"""The sections of docs/performance.md that time whole commands, through every interface."""

import sys
from functools import partial

import numpy as np
from common import (
    BENCHMARK_DIRECTORY,
    format_table,
    list_jpegs,
    measure_median_seconds,
    run_script,
    time_command,
    time_featboost,
)

from featboost import FeatureStore
from featboost.images.synthetic import write_synthetic
from featboost.samples import write_csv

LIBRARIES = (
    "cv2, h5py, jinja2, lightgbm, matplotlib.figure, openvino, simplejpeg, sklearn.linear_model"
)
LOAD_RUN_SCRIPT = "import sys, featboost; featboost.load_run(sys.argv[1]).predictions"
PREDICT_SCRIPT = "import sys, featboost; featboost.load_model(sys.argv[1]).predict(sys.argv[2])"
FIT_SCRIPT = """
import pathlib, sys, featboost, sklearn.pipeline
files = sorted(pathlib.Path(sys.argv[1]).glob("*/*"))
pipeline = sklearn.pipeline.make_pipeline(featboost.FeatureExtractor(), featboost.make_head())
pipeline.fit(files, [file.parent.name for file in files])
"""

time_python = partial(time_command, sys.executable, "-c")


def measure_commands(data):
    store = data.clear_path("lung.h5")
    run_directory = data.clear_path("run")
    cache = {"FEATBOOST_CACHE": str(data.clear_path("cache"))}
    time_featboost("extract", list_jpegs(data.lung)[0], "-o", data.clear_path("one.h5"), env=cache)
    full_run = time_featboost("run", data.lung, "--store", store, "-o", run_directory, env=cache)
    small_directory = data.make_distinct_copies(data.lung, 15)

    def run_small_study():
        outputs = "--store", data.clear_path("small.h5"), "-o", data.clear_path("small")
        return time_featboost("run", small_directory, *outputs)

    model = run_directory / "model.featboost"
    image = list_jpegs(data.large)[0]
    short_commands = {
        "featboost --help": ["--help"],
        "extract, 15,000 images, nothing new": ["extract", data.lung, "-o", store],
        "predict, one image": ["predict", model, image, "-o", run_directory / "p.csv"],
    }
    rows = [
        [name, f"{measure_median_seconds(partial(time_featboost, *args)):.2f}"]
        for name, args in short_commands.items()
    ]
    import_seconds = measure_median_seconds(partial(time_python, f"import {LIBRARIES}"), 3)
    rows += [
        ["run, 15,000 images, files to report", f"{full_run.seconds:.1f}"],
        ["run, 15 images", f"{measure_median_seconds(run_small_study, 3):.2f}"],
        ["... importing the libraries that it uses", f"{import_seconds:.2f}"],
    ]
    return format_table(["Whole command", "Seconds"], *rows)


def measure_downstream_commands(data):
    """Time the commands that use a model, on images that are not in its training set."""
    source = data.scratch / "synthetic-lung"
    if not source.exists():
        write_synthetic(source, sources_per_class=100, copies=1, seed=5)
        pairs = zip(sorted(source.iterdir()), sorted(data.lung.iterdir()), strict=True)
        for synthetic_class, lung_class in pairs:
            synthetic_class.rename(source / lung_class.name)
    run_directory = data.clear_path("model")
    time_featboost("run", source, "--store", data.clear_path("model.h5"), "-o", run_directory)
    model = run_directory / "model.featboost"
    empty_cache = {"FEATBOOST_CACHE": str(data.clear_path("cache"))}
    evaluation = data.clear_path("evaluated")
    time_evaluate = partial(time_featboost, "evaluate", model, data.lung, "-o")
    runs = {
        "predict, 15,000 images": time_featboost(
            "predict", model, data.lung, "-o", run_directory / "p.csv"
        ),
        "evaluate, the same": time_evaluate(evaluation, env=empty_cache),
        "evaluate --no-grouping": time_evaluate(data.clear_path("ungrouped"), "--no-grouping"),
        "compare, five such runs": time_featboost(
            "compare", *[evaluation] * 5, "-o", data.clear_path("compared")
        ),
        "export to ONNX": time_featboost("export", model, "-o", data.clear_path("model.onnx")),
    }
    rows = ([name, f"{run.seconds:.1f}", f"{run.megabytes:,.0f}"] for name, run in runs.items())
    return format_table(["Whole command", "Seconds", "Peak MB"], *rows)


def write_survival_table(store_path, table_path):
    store = FeatureStore(store_path)
    random = np.random.default_rng(0)
    ages = random.normal(60, 10, len(store))
    times = random.exponential(np.exp(-store.samples.class_indices - ages / 20))
    events = (ages % 1 < 0.7).astype(int)
    rows = zip(store.paths, times, events, ages, strict=True)
    write_csv(table_path, ["path", "label", "event", "age"], rows)


def time_interfaces(data, directory, other_run):
    """Return the CommandResult of each command on the images in `directory`."""
    store = data.clear_path("interfaces.h5")
    run = data.clear_path("run")
    model = run / "model.featboost"
    survival_table = data.scratch / "survival.csv"

    def time_with_new_output(name, *args):
        return time_featboost(*args, "-o", data.clear_path(name))

    results = {}
    results["extract"] = time_featboost("extract", directory, "-o", store)
    results["extract again"] = time_featboost("extract", directory, "-o", store)
    results["make extract again"] = time_command(
        "make", "-sC", BENCHMARK_DIRECTORY.parent, "extract", f"DATA={directory}", f"STORE={store}"
    )
    results["classify"] = time_featboost("classify", store, "-o", run)
    write_survival_table(store, survival_table)
    for target in ("number", "survival"):
        results[f"classify --target {target}"] = time_with_new_output(
            "outcome", "classify", store, "--labels", survival_table, "--target", target
        )
    commands = {
        "predict a store": ("predictions.csv", "predict", model, store),
        "evaluate a store, --no-grouping": ("e", "evaluate", other_run, store, "--no-grouping"),
        "compare": ("compared", "compare", run, run),
        "audit": ("audit", "audit", directory),
        "merge --no-grouping": ("merged.h5", "merge", store, "--no-grouping"),
        "export to Parquet": ("interfaces.parquet", "export", store),
    }
    results |= {name: time_with_new_output(*args) for name, args in commands.items()}
    results["info"] = time_featboost("info", store)
    results["Python: load_run, predictions"] = time_python(LOAD_RUN_SCRIPT, run)
    results["Python: predict a directory"] = time_python(PREDICT_SCRIPT, model, directory)
    results["Python: fit a pipeline"] = time_python(FIT_SCRIPT, directory)
    results["HTTP: start, and predict a directory"] = run_script(
        "serving.py", model, "--folder", directory
    )
    return results


def measure_interfaces(data, image_counts=(10, 1000, 100_000)):
    """Time each command through each interface, on synthetic tiles that nothing was tuned to."""
    source = data.scratch / "synthetic"
    other_source = data.scratch / "synthetic-other"
    for directory, count, seed in ((source, 334, 99), (other_source, 20, 98)):
        if not directory.exists():
            write_synthetic(directory, sources_per_class=count, copies=1, seed=seed)
    other_run = data.clear_path("other-run")
    time_featboost("run", other_source, "--store", data.clear_path("other.h5"), "-o", other_run)
    columns = []
    for count in image_counts:
        results = time_interfaces(data, data.make_distinct_copies(source, count), other_run)
        columns.append(
            {name: f"{run.seconds:.1f} s, {run.megabytes:,.0f} MB" for name, run in results.items()}
        )
        print(count, columns[-1], flush=True)
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    return format_table(["", *(f"{count:,} images" for count in image_counts)], *rows)
