"""The time of twenty labels in one run, against that of one label."""

from dataclasses import replace

import numpy as np
from common import format_table, time_featboost

from featboost.samples import Samples, make_string_array
from featboost.samples.table import GroupIdSource
from featboost.store import ExtractorCard, write_store

FEATURE_COUNT = 1216
LABEL_NAMES = [f"finding{index}" for index in range(20)]
MISSING_FRACTIONS = (0, 0.1, 0.3)


def write_findings(path, image_count):
    """Write a store with two images per patient, and binary labels that 8 to 50% of images have."""
    rng = np.random.default_rng(0)
    features = rng.standard_normal((image_count, FEATURE_COUNT), np.float32)
    columns = {}
    for index, name in enumerate(LABEL_NAMES):
        is_positive = rng.random(image_count) < rng.uniform(0.08, 0.5)
        features[:, rng.choice(FEATURE_COUNT, 32)] += 0.4 * is_positive[:, None]
        is_missing = rng.random(image_count) < MISSING_FRACTIONS[index % len(MISSING_FRACTIONS)]
        columns[name] = make_string_array(np.where(is_missing, "", np.where(is_positive, "1", "0")))
    names = [f"image{row}" for row in range(image_count)]
    samples = Samples.from_paths("", names, labels=list(columns[LABEL_NAMES[0]]), hashes=names)
    samples = samples.assign_ids(GroupIdSource.MANIFEST, map(str, np.arange(image_count) // 2))
    card = ExtractorCard.from_imported_features(FEATURE_COUNT)
    write_store(path, replace(samples, columns=columns), card, [features])
    return path


def measure_label_counts(data, image_counts=(1500, 15_000)):
    rows = []
    for image_count in image_counts:
        store = write_findings(data.clear_path("findings.h5"), image_count)
        runs = [
            time_featboost("classify", store, "--label-column", names, "-o", data.clear_path("run"))
            for names in (LABEL_NAMES[0], ",".join(LABEL_NAMES))
        ]
        cells = [f"{run.seconds:.1f} s, {run.megabytes:,.0f} MB" for run in runs]
        rows.append([f"{image_count:,}", *cells, f"{runs[1].seconds / runs[0].seconds:.1f}×"])
    return format_table(["Images", "One label", "Twenty", "Ratio of times"], *rows)
