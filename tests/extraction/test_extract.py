import json
import os
import random
import shutil
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path

import h5py
import numpy as np
import pytest

from featboost import FeatureStore
from featboost.images.synthetic import write_synthetic_slide

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")

LARGE_FILE_COUNT = 540
# Shards are written after every batch, so that a short run can be interrupted between two.
MAIN_WITH_FREQUENT_SHARDS = """
import runpy
from featboost.extraction import update
update._MIN_SHARD_SECONDS = 0
runpy.run_module("featboost", run_name="__main__")
"""


def start_extract(*args, **options):
    command = [sys.executable, "-c", MAIN_WITH_FREQUENT_SHARDS, "extract", *map(str, args)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def assert_stores_equal(path, other):
    actual = FeatureStore(path)
    expected = FeatureStore(other)
    np.testing.assert_array_equal(actual.features, expected.features)
    np.testing.assert_array_equal(actual.samples.identities, expected.samples.identities)
    for column in ("paths", "labels", "groups", "duplicate_groups"):
        np.testing.assert_array_equal(getattr(actual, column), getattr(expected, column))


@pytest.fixture(scope="session")
def large_directory(tiles, tmp_path_factory):
    """Enough distinct files for several Dask tasks. Bytes after a JPEG's end are ignored."""
    directory = tmp_path_factory.mktemp("large")
    for index, file in zip(range(LARGE_FILE_COUNT), cycle(sorted(tiles.rglob("*.jpg")))):
        (directory / f"{index:04}.jpg").write_bytes(file.read_bytes() + b"%d" % index)
    return directory


@pytest.fixture(scope="session")
def large_store(cli, large_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "large.h5"
    cli("extract", large_directory, "-o", path, "--no-grouping")
    return path


def test_update_embeds_only_changed_files(cli, writable_tiles):
    cli("extract", writable_tiles, "-o", "s.h5")
    assert "Embedded 0, reused 90, dropped 0" in cli("extract", writable_tiles, "-o", "s.h5")
    deleted, moved, changed, source, *_ = sorted((writable_tiles / "synthetic_benign").iterdir())
    deleted.unlink()
    moved.rename(writable_tiles / "synthetic_solid" / moved.name)
    changed.write_bytes(source.read_bytes() + b"changed")
    (writable_tiles / "synthetic_solid" / "new.jpg").write_bytes(source.read_bytes() + b"new")
    output = cli("extract", writable_tiles, "-o", "s.h5")
    assert "Embedded 2 " in output and "reused 88" in output
    cli("extract", writable_tiles, "-o", "fresh.h5")
    assert_stores_equal("s.h5", "fresh.h5")


def test_update_detects_replaced_file_with_equal_size_and_mtime(cli, writable_tiles):
    first, *_, last = sorted(writable_tiles.rglob("*.jpg"))
    contents = [file.read_bytes().ljust(99_999, b"\0") for file in (first, last)]
    for content in contents:
        first.write_bytes(content)
        os.utime(first, (1e9, 1e9))
        cli("extract", writable_tiles, "-o", "s.h5", "--no-grouping")
    features = FeatureStore("s.h5").features
    np.testing.assert_array_equal(features[0], features[-1])


def test_update_refreshes_labels_without_embedding(cli, tiles):
    files = sorted(tiles.rglob("*.jpg"))[:4]
    for label in ("old", "new"):
        Path("m.csv").write_text("path,label\n" + "".join(f"{file},{label}\n" for file in files))
        output = cli("extract", "m.csv", "-o", "s.h5")
    assert "Embedded 0" in output
    assert set(FeatureStore("s.h5").labels) == {"new"}


def test_features_are_independent_of_thread_count_and_batch(cli, tiles, tiles_store):
    cli("extract", tiles / "synthetic_solid", "-o", "part.h5", "--threads", 1)
    np.testing.assert_array_equal(
        FeatureStore("part.h5").features, FeatureStore(tiles_store).features[60:]
    )


@pytest.mark.parametrize(
    ("option", "value"),
    [("views", 2), ("stain", "reinhard"), ("precision", "f32"), ("pooling", "multiscale")],
)
def test_update_rejects_store_of_another_extractor(cli, tiles, option, value):
    args = ("extract", next(tiles.rglob("*.jpg")), "-o", "s.h5")
    cli(*args, "--precision", "int8")
    if option == "pooling":  # Only the default pooling runs without converting the network.
        with h5py.File("s.h5", "r+") as file:
            card = json.loads(file.attrs["extractor"])
            card["network"]["pooling"] = "last"
            file.attrs["extractor"] = np.bytes_(json.dumps(card))
            del file.attrs["checksum"]
    original_bytes = Path("s.h5").read_bytes()
    assert f" {option} " in cli(*args, f"--{option}", value, fails=True)
    assert Path("s.h5").read_bytes() == original_bytes


def test_update_keeps_store_precision(cli, tiles):
    first, second, *_ = sorted(tiles.rglob("*.jpg"))
    Path("images").mkdir()
    shutil.copy(first, "images")
    cli("extract", "images", "-o", "s.h5", "--precision", "f32")
    shutil.copy(second, "images")
    assert "f32" in cli("extract", "images", "-o", "s.h5")


def test_extract_does_not_overwrite_unrelated_files(cli, tiles):
    Path("notes.h5").write_text("my notes")
    with h5py.File("other.h5", "w") as file:
        file["features"] = [1.0]
    cli("extract", tiles / "synthetic_solid", "-o", "solid.h5")
    for name in ("notes.h5", "other.h5", "solid.h5"):
        original_bytes = Path(name).read_bytes()
        assert "-o" in cli("extract", tiles / "synthetic_benign", "-o", name, fails=True)
        assert Path(name).read_bytes() == original_bytes


def test_default_store_differs_for_directories_of_equal_name(cli, tiles):
    for parent, name in (("a", "synthetic_benign"), ("b", "synthetic_solid")):
        cli("extract", shutil.copytree(tiles / name, Path(parent, "images")))
    assert len(list(Path("features").glob("*.h5"))) == 2


def test_extract_lists_all_bad_files_and_keeps_completed_work(cli, writable_tiles):
    truncated, empty, *_ = sorted(writable_tiles.rglob("*.jpg"))
    truncated.write_bytes(truncated.read_bytes()[:3000])
    empty.write_bytes(b"")
    message = cli("extract", writable_tiles, "-o", "s.h5", fails=True)
    assert truncated.name in message and empty.name in message and "--skip-bad" in message
    assert not Path("s.h5").exists()
    assert "Embedded 0, reused 88" in cli("extract", writable_tiles, "-o", "s.h5", "--skip-bad")
    assert [Path(path).name for path in FeatureStore("s.h5").skipped] == [
        truncated.name,
        empty.name,
    ]
    assert not Path("s.h5.parts").exists()


def test_extract_rejects_absent_gpu(tiles):
    run = start_extract(tiles, "--device", "gpu", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert "error: --device gpu: there is no GPU" in run.communicate()[0]


@requires_posix
def test_killed_run_resumes_without_corrupting_store(cli, large_directory, large_store):
    cli("extract", large_directory / "0000.jpg", "-o", "s.h5", "--no-grouping")
    run = start_extract(large_directory, "-o", "s.h5", "--no-grouping", "--threads", 1)
    while not list(Path("s.h5.parts").glob("shard-*")) and run.poll() is None:
        time.sleep(0.01)
    run.kill()
    run.communicate()
    completed_count = sum(len(FeatureStore(shard)) for shard in Path("s.h5.parts").glob("shard-*"))
    assert 0 < completed_count < LARGE_FILE_COUNT
    for delay_ms in random.Random(0).sample(range(300, 1000), 4):
        run = start_extract(large_directory, "-o", "s.h5", "--no-grouping", "--threads", 1)
        time.sleep(delay_ms / 1000)
        run.kill()
        run.communicate()
        assert len(FeatureStore("s.h5").features) in (1, LARGE_FILE_COUNT)
    output = cli("extract", large_directory, "-o", "s.h5", "--no-grouping")
    assert int(output.split("reused ")[1].split(", ")[0].replace(",", "")) > completed_count
    assert_stores_equal("s.h5", large_store)


def test_concurrent_runs_write_one_store(tiles, tiles_store):
    runs = [start_extract(tiles, "-o", "s.h5") for _ in range(2)]
    outputs = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    assert sum("Embedded 0" in output for output in outputs) == 1
    assert_stores_equal("s.h5", tiles_store)


@requires_posix
def test_full_disk_raises_clear_error_and_keeps_completed_work(cli, large_directory, large_store):
    import resource

    # The limit admits each shard, but not the complete store.
    limit = large_store.stat().st_size - 100_000
    run = start_extract(
        *(large_directory, "-o", "s.h5", "--no-grouping", "--threads", 1),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    output = run.communicate()[0]
    assert run.returncode == 1 and "Finished work is kept" in output and "Traceback" not in output
    assert "Embedded 0" in cli("extract", large_directory, "-o", "s.h5", "--no-grouping")
    assert_stores_equal("s.h5", large_store)


def test_merged_shards_equal_unsharded_store(cli, tiles, tiles_store):
    for index in (1, 2, 3):
        cli("extract", tiles, "--shard", f"{index}/3", "-o", f"{index}.h5")
    assert "missing: 2" in cli("merge", "1.h5", "3.h5", "-o", "all.h5", fails=True)
    assert "merge" in cli("classify", "1.h5", fails=True)
    cli("merge", "3.h5", "1.h5", "2.h5", "-o", "all.h5")
    assert_stores_equal("all.h5", tiles_store)


@pytest.mark.slow
@requires_posix
def test_dask_run_survives_killed_worker(large_directory, large_store):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(dashboard_address="127.0.0.1:0", **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        worker_pid = next(iter(client.run(os.getpid).values()))
        run = start_extract(
            large_directory, "-o", "s.h5", "--no-grouping", "--scheduler", cluster.scheduler_address
        )
        while not list(Path("s.h5.parts").glob("shard-*")) and run.poll() is None:
            time.sleep(0.01)
        assert run.poll() is None, run.communicate()[0]
        os.kill(worker_pid, 9)
        assert f"Embedded {LARGE_FILE_COUNT}" in run.communicate()[0]
    assert_stores_equal("s.h5", large_store)


def test_slide_is_stored_as_tiles_of_one_group(cli):
    pytest.importorskip("openslide")
    write_synthetic_slide("one.tif", 2048, 1024)
    cli("extract", "one.tif", "-o", "s.h5")
    store = FeatureStore("s.h5")
    assert len({tuple(coordinates) for coordinates in store.coords}) == len(store) > 8
    assert set(store.groups) == {"one.tif"} and not (store.coords % 256).any()
    assert "Embedded 0" in cli("extract", "one.tif", "-o", "s.h5")
    for index in (1, 2):
        cli("extract", "one.tif", "--shard", f"{index}/2", "-o", f"{index}.h5")
    cli("merge", "1.h5", "2.h5", "-o", "merged.h5")
    assert_stores_equal("merged.h5", "s.h5")


@pytest.mark.slow
def test_dask_worker_with_empty_cache_receives_graph(cli, tiles, tmp_path):
    distributed = pytest.importorskip("distributed")
    args = ("extract", tiles / "synthetic_solid", "--backbone", "proposed-untrained")
    cli(*args, "-o", "local.h5")
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        env={"FEATBOOST_CACHE": str(tmp_path / "empty")},
    ) as cluster:
        cli(*args, "-o", "cluster.h5", "--scheduler", cluster.scheduler_address)
    assert_stores_equal("cluster.h5", "local.h5")
