import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

from featboost.duplicates import find_duplicates
from featboost.images import compute_content_hash, read_pixels


def find_groups(paths):
    files = [str(path) for path in paths]
    hashes = [compute_content_hash(file) for file in files]
    return find_duplicates(hashes, lambda i, side: read_pixels(files[i], side)[0], threads=2)


def test_lung_images_group_by_source_tile(real_data):
    reference = pd.read_csv(real_data / "lc25000-lung-groups.csv")
    reference = reference[reference["group"].isin(reference["group"].unique()[::15])]
    actual = pd.Series(
        find_groups(real_data / "lc25000-lung-224" / path for path in reference["path"])
    )
    assert adjusted_rand_score(reference["group"], actual) >= 0.97
    # One ungrouped duplicate leaks its source tile across a split, which barely affects the Rand index.
    assert actual.groupby(reference["group"].to_numpy()).nunique().max() == 1


def test_ct_duplicates_link_across_splits_and_labels_in_small_groups(real_data):
    paths = sorted((real_data / "chest-ct-224").glob("*/*/*"))
    groups = find_groups(paths)
    split = np.array([path.parts[-3] for path in paths])
    label = np.array([path.parts[-2].split("_")[0] for path in paths])
    normal_test = groups[(split == "test") & (label == "normal")]
    assert np.isin(normal_test, groups[split == "train"]).sum() >= 46
    assert pd.Series(label).groupby(groups).nunique().max() > 1
    assert np.bincount(groups).max() < 50
