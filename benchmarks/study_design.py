"""Time and memory of sites, fold columns and repeats, at a usual size and at ten times that."""

import time
from dataclasses import replace

import numpy as np
from common import format_table, time_featboost

import featboost
from featboost.samples import Samples, make_string_array
from featboost.samples.table import GroupIdSource
from featboost.store import ExtractorCard, write_store

FEATURE_COUNT = 1216
SITE_COUNT = 4
DESIGNS = (
    {},
    {"site_column": "source"},
    {"site_column": "source", "split": "site"},
    {"fold_column": "fold"},
    {"repeats": 5},
)


def write_study(path, patient_count):
    """Write a store with two images per patient, a weak signal, and an offset for each site."""
    rng = np.random.default_rng(0)
    patients = np.repeat(np.arange(patient_count), 2)
    is_tumour = rng.integers(2, size=patient_count)[patients]
    sites = rng.integers(SITE_COUNT, size=patient_count)[patients]
    features = rng.standard_normal((len(patients), FEATURE_COUNT), np.float32)
    features += 0.3 * rng.standard_normal((SITE_COUNT, FEATURE_COUNT), np.float32)[sites]
    features[:, :32] += 0.4 * is_tumour[:, None]
    names = [f"image{row}" for row in range(len(patients))]
    labels = [("normal", "tumour")[value] for value in is_tumour]
    samples = Samples.from_paths("", names, labels=labels, hashes=names)
    samples = samples.assign_ids(GroupIdSource.MANIFEST, map(str, patients))
    columns = {"source": sites, "fold": patients % 5}
    samples = replace(
        samples,
        columns={name: make_string_array(map(str, cells)) for name, cells in columns.items()},
    )
    write_store(path, samples, ExtractorCard.from_imported_features(FEATURE_COUNT), [features])
    return path


def format_flags(options):
    return [
        item for name, value in options.items() for item in (f"--{name.replace('_', '-')}", value)
    ]


def measure_design(data, store, options):
    command = time_featboost(
        "classify", store, *format_flags(options), "-o", data.clear_path("run")
    )
    start_time = time.perf_counter()
    featboost.classify(store, output=data.clear_path("run"), **options)
    python_seconds = time.perf_counter() - start_time
    return f"{command.seconds:.1f} s, {command.megabytes:,.0f} MB", f"{python_seconds:.1f} s"


def measure_scaling(data, patient_counts=(150, 1500)):
    stores = [write_study(data.clear_path(f"study-{count}.h5"), count) for count in patient_counts]
    featboost.classify(stores[0], output=data.clear_path("run"))  # Imports the libraries.
    rows = [
        [
            " ".join(map(str, format_flags(options))) or "No option",
            *(cell for store in stores for cell in measure_design(data, store, options)),
        ]
        for options in DESIGNS
    ]
    header = [
        f"{count:,} patients: {name}" for count in patient_counts for name in ("CLI", "Python")
    ]
    return format_table(["", *header], *rows)
