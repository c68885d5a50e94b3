"""Multiple-instance tasks with known bag labels and, where possible, known instance labels."""

from typing import NamedTuple

import numpy as np
import pandas as pd


class BagTask(NamedTuple):
    bags: list
    labels: np.ndarray
    instance_labels: list | None = None


def generate_task(positive_fraction, **options):
    bags, instance_labels = zip(*generate_bags(positive_fraction, **options), strict=True)
    return BagTask(list(bags), np.arange(len(bags)) % 2, list(instance_labels))


def generate_bags(
    positive_fraction,
    bag_count=200,
    feature_count=96,
    size_range=(80, 300),
    tissue_std=1.0,
    shift_std=0.5,
    seed=0,
):
    """Yield (features, instance labels) for bags of ten tissues in varying proportions.

    In every second bag, `positive_fraction` of the tiles are of an eleventh tissue. Per feature,
    the tissue centres have standard deviation `tissue_std`, each bag's offset `shift_std`, and
    the noise 1.
    """
    random = np.random.default_rng(seed)
    centres = tissue_std * random.normal(size=(11, feature_count))
    for label in np.arange(bag_count) % 2:
        size = random.integers(size_range[0], size_range[1] + 1)
        tissues = random.choice(10, size, p=random.dirichlet(np.ones(10)))
        positive_count = label * max(round(positive_fraction * size), 1)
        tissues[random.choice(size, positive_count, replace=False)] = 10
        tiles = centres[tissues] + shift_std * random.normal(size=feature_count)
        noise = random.standard_normal((size, feature_count), "f4")
        yield tiles.astype("f4") + noise, tissues == 10


def load_musk1(file):
    bag_tables = [rows for _, rows in pd.read_csv(file).groupby("bag")]
    return BagTask(
        [rows.iloc[:, 2:].to_numpy("f4") for rows in bag_tables],
        np.array([rows["label"].iloc[0] for rows in bag_tables]),
    )


def build_slice_task(store, seed=0):
    """Build one bag of tumour-free slices per patient.

    In every second patient, one or two of them are replaced by slices with a tumour.
    """
    random = np.random.default_rng(seed)
    patients = random.permutation(sorted(set(store.groups)))
    labels = np.arange(len(patients)) % 2
    bags = []
    instance_labels = []
    for patient, label in zip(patients, labels, strict=True):
        negative_rows, positive_rows = (
            random.permutation(np.flatnonzero((store.groups == patient) & (store.labels == name)))
            for name in ("no_tumour", "tumour")
        )
        positive_count = label * random.integers(1, 3)
        rows = np.r_[negative_rows[positive_count:], positive_rows[:positive_count]]
        bags.append(store.features[rows])
        instance_labels.append(store.labels[rows] == "tumour")
    return BagTask(bags, labels, instance_labels)
