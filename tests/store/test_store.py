import errno
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import featboost
from featboost import FeatboostError, FeatureStore
from featboost.store import read_store_header
from featboost.store.hdf5 import FORMAT_VERSION
from featboost.store.hdf5_io import create_hdf5

seeded = settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


def test_store_opens_in_h5py(tiles_store):
    with h5py.File(tiles_store) as file:
        assert (file["features"].shape, file["features"].dtype) == ((90, 1216), np.float32)
        assert file["labels"].asstr()[0] == "synthetic_benign"
        assert {"paths", "groups", "duplicate_groups", "splits", "hashes"} <= set(file)
        assert file.attrs["format_version"] == FORMAT_VERSION == 3


def test_read_returns_rows_in_requested_order(make_store, tmp_path):
    features = np.arange(9000, dtype=np.float32)[:, None]
    store = FeatureStore(make_store(tmp_path / "s.h5", features, ["肺", "é"] * 4500))
    rows = np.array([8999, 0, 4096, 4095, 0, 300])
    np.testing.assert_array_equal(store.read(rows)[:, 0], rows)
    assert list(store.labels[:2]) == ["肺", "é"]


@seeded
@given(position=st.floats(0, 0.999), is_truncated=st.booleans())
def test_corrupt_store_is_rejected_or_reads_unchanged(
    tiles_store, tmp_path, position, is_truncated
):
    data = bytearray(tiles_store.read_bytes())
    expected = FeatureStore(tiles_store)
    offset = int(position**3 * len(data))  # Mostly near the start, where the metadata is.
    if is_truncated:
        del data[offset:]
    else:
        data[offset] ^= 0x55
    (tmp_path / "bad.h5").write_bytes(data)
    try:
        store = FeatureStore(tmp_path / "bad.h5")
        np.testing.assert_array_equal(store.features, expected.features)
    except FeatboostError as error:
        assert "bad.h5" in str(error)
    else:
        assert store.samples.is_equal(expected.samples) and store.card == expected.card


def test_changed_digit_in_extractor_card_is_detected(tiles_store):
    data = bytearray(tiles_store.read_bytes())
    data[data.index(b",0.0", data.index(b'"probe"')) + 3] = ord("1")
    Path("s.h5").write_bytes(data)
    with pytest.raises(FeatboostError, match="corrupt"):
        FeatureStore("s.h5")


@pytest.mark.parametrize("command", ["info", "extract"])
def test_commands_detect_corrupt_features(cli, tiles, tiles_store, command):
    data = bytearray(tiles_store.read_bytes())
    data[len(data) // 2] ^= 0x55
    Path("s.h5").write_bytes(data)
    flags = [tiles, "-o"] if command == "extract" else []
    assert "corrupt" in cli(command, *flags, "s.h5", fails=True)


def test_store_is_readable_while_open_in_h5py(tiles_store):
    with h5py.File(tiles_store) as file:
        np.testing.assert_array_equal(FeatureStore(tiles_store).features, file["features"])


def test_store_of_newer_version_is_rejected(make_store, tmp_path):
    path = make_store(tmp_path / "s.h5", np.ones((2, 1), np.float32), "ab")
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(FeatboostError, match="newer featboost"):
        FeatureStore(path)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_create_hdf5_raises_on_full_disk():
    with pytest.raises(OSError) as error_info, create_hdf5(Path("/dev/full")) as file:
        file["features"] = np.ones(100_000)
    assert error_info.value.errno == errno.ENOSPC


def test_export_writes_parquet(cli, tiles_store):
    pandas = pytest.importorskip("pandas")
    cli("export", tiles_store, "-o", "tiles.parquet")
    frame, store = pandas.read_parquet("tiles.parquet"), FeatureStore(tiles_store)
    assert list(frame["path"]) == list(store.paths)
    np.testing.assert_array_equal(frame.loc[:, "f0":], store.features)


def test_header_matches_store(tiles, tiles_store):
    header = read_store_header(tiles_store)
    assert (header.root, header.shard, header.card.network.n_features) == (str(tiles), (1, 1), 1216)


def test_folds_rejects_store_that_classify_rejects(make_store, tmp_path):
    features = np.random.RandomState(0).normal(size=(20, 4)).astype(np.float32)
    path = make_store(tmp_path / "s.h5", features, "a" * 10 + "b" * 10, groups="x" * 10 + "y" * 10)
    with pytest.raises(FeatboostError) as classify_error:
        featboost.classify(path)
    with pytest.raises(FeatboostError) as folds_error:
        FeatureStore(path).folds()
    assert str(folds_error.value) == str(classify_error.value)
