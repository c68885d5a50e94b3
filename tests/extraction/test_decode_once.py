"""The near-duplicate search reuses the pixels that were decoded for the network."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import featboost
from featboost.images import pixels
from featboost.images.synthetic import write_synthetic


@pytest.fixture
def read_counts(monkeypatch, tmp_path):
    """Count the reads of each image file, with no groups in the cache."""
    monkeypatch.setenv("FEATBOOST_CACHE", str(tmp_path / "cache"))
    counts = Counter()
    read_image_bytes = pixels._read_image_bytes

    def count_read(file, options):
        counts[Path(file)] += 1
        return read_image_bytes(file, options)

    monkeypatch.setattr(pixels, "_read_image_bytes", count_read)
    return counts


@pytest.mark.parametrize("command", ["extract", "audit"])
def test_command_decodes_each_image_once(tiles, read_counts, command):
    getattr(featboost, command)(tiles, **({"no_pictures": True} if command == "audit" else {}))
    assert read_counts == dict.fromkeys(tiles.rglob("*.jpg"), 1)


def test_groups_are_independent_of_shared_decoding(tiles, tiles_store, read_counts):
    store = featboost.extract(tiles, stain="reinhard")
    assert set(read_counts.values()) == {2}
    assert len(set(store.duplicate_groups)) == 30
    expected = featboost.FeatureStore(tiles_store).duplicate_groups
    np.testing.assert_array_equal(store.duplicate_groups, expected)


def test_evaluate_decodes_each_image_once(trained_run, read_counts):
    write_synthetic("cohort", sources_per_class=2, copies=2, seed=7)
    metrics = featboost.evaluate(trained_run, "cohort", no_pictures=True).metrics
    assert (metrics.n_test, metrics.n_test_groups) == (12, 6)
    assert {read_counts[path.absolute()] for path in Path("cohort").rglob("*.jpg")} == {1}
