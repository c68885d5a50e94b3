"""The sections of docs/performance.md on large inputs and on recovery from a kill."""

import random
import subprocess
import time

import numpy as np
from common import FEATBOOST, list_jpegs, time_featboost

from featboost import FeatureStore
from featboost.samples import Samples
from featboost.samples.table import GroupIdSource
from featboost.store import ExtractorCard, write_store


def measure_kill_recovery(data, kill_count=30):
    """Send SIGKILL at random times while a one-image store is updated to 1,920 images."""
    directory = data.make_distinct_copies(data.lung, 1920)
    flags = ("--no-grouping", "-o")
    complete_path = data.clear_path("complete.h5")
    duration = time_featboost("extract", directory, *flags, complete_path).seconds
    expected = FeatureStore(complete_path)
    generator = random.Random(0)
    intact_count = equal_count = 0
    for _ in range(kill_count):
        path = data.clear_path("killed.h5")
        time_featboost("extract", list_jpegs(directory)[0], *flags, path)
        command = [*FEATBOOST, "extract", directory, *flags, path]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            time.sleep(generator.uniform(0.2, duration))
            process.kill()
        features = FeatureStore(path).features
        intact_count += np.array_equal(features, expected.features[: len(features)])
        time_featboost("extract", directory, *flags, path)
        resumed = FeatureStore(path)
        if resumed.samples.is_equal(expected.samples):
            equal_count += np.array_equal(resumed.features, expected.features)
    return (
        f"Of {kill_count} kills, {intact_count} left the store intact, and {equal_count} resumed "
        "to an equal store."
    )


def measure_memory(data, image_count=150_000):
    directory = data.make_distinct_copies(data.lung, image_count)
    run = time_featboost("extract", directory, "-o", data.clear_path("memory.h5"))
    data.clear_path("memory.h5")
    data.clear_path(directory.name)
    return f"`extract` of {image_count:,} images, with grouping, peaked at {run.megabytes:,.0f} MB."


def measure_million_rows(data, row_count=1_000_000, group_size=50):
    """Classify noisy repeats of the lung features."""
    lung_path = data.scratch / f"{data.lung.name}-proposed.h5"
    time_featboost("extract", data.lung, "-o", lung_path)
    lung = FeatureStore(lung_path)
    feature_count = lung.features.shape[1]
    rows = np.repeat(np.arange(row_count // group_size) % len(lung), group_size)
    names = [str(row) for row in range(row_count)]
    samples = Samples.from_paths("", names, labels=lung.labels[rows], hashes=names)
    samples = samples.assign_ids(GroupIdSource.MANIFEST, map(str, lung.duplicate_groups[rows]))
    generator = np.random.default_rng(0)
    noise_std = lung.features.std(axis=0) / 3
    blocks = (
        lung.features[block_rows]
        + noise_std * generator.standard_normal((len(block_rows), feature_count), np.float32)
        for block_rows in np.array_split(rows, 125)
    )
    path = data.clear_path("million.h5")
    write_store(path, samples, ExtractorCard.from_imported_features(feature_count), blocks)
    run = time_featboost("classify", path, "--test-size", 0.2, "-o", data.clear_path("million"))
    path.unlink()
    return (
        f"`classify --test-size 0.2` on {row_count:,} × {feature_count:,} took {run.seconds:.0f} s, "
        f"and peaked at {run.megabytes / 1000:.1f} GB."
    )
