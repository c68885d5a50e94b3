import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from featboost import FeatureStore, load_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("skip_report")]


def test_distilled_compact_network_is_exact_in_int8(cli, tiles, tiles_store, read_output):
    cli("train", tiles, "--teacher", tiles_store, "--epochs", 2, "--no-pictures", "-o", "run")
    assert "teacher" in read_output(Path("run/metrics.json"))["training"]["methods"]
    for precision in ("int8", "f32"):
        weights = ("--weights", "run/model.featboost")
        cli("extract", tiles, *weights, "--precision", precision, "-o", f"{precision}.h5")
    fast, exact, untrained = (
        FeatureStore(path).features for path in ("int8.h5", "f32.h5", tiles_store)
    )
    assert np.linalg.norm(fast - exact) < 1e-3 * np.linalg.norm(exact)
    assert np.linalg.norm(untrained - exact) > 1e-2 * np.linalg.norm(exact)


def test_student_trained_in_torch_runs_in_int8(cli, tiles, tiles_store):
    pytest.importorskip("timm")
    flags = ("--teacher", tiles_store, "--epochs", "1", "--device", "cpu", "--no-pictures")
    command = [sys.executable, "-m", "featboost", "train", tiles, *flags, "-o", "run"]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "torch"}, check=True)
    assert ", int8, " in cli("extract", tiles, "--weights", "run/model.featboost", "-o", "store.h5")


def test_distillation_without_labels_writes_backbone(cli, tiles, quick_flags, read_output):
    Path("flat").mkdir()
    for file in tiles.rglob("*.jpg"):
        shutil.copy(file, "flat")
    assert "no labels" in cli("train", "flat", *quick_flags, fails=True)
    fast_flags = ("--epochs", 6, "--learning-rate", 0.01, "--dropout", 0, "--no-augment")
    cli("train", "flat", *quick_flags, *fast_flags, "--teacher", "proposed", "-o", "run")
    losses = read_output(Path("run/training.json"))["history"]["loss"]
    # The targets have unit variance and a weight of 5, so a student that learns nothing stays at 5.
    assert losses[0] == pytest.approx(5, abs=0.1) and losses[-1] < 4.8
    cli("extract", tiles, "--weights", "run/backbone.featboost", "-o", "store.h5")
    assert FeatureStore("store.h5").samples.seen.all()


def test_distillation_excludes_unlabelled_images_of_held_out_patients(
    cli, tiles, tiles_store, quick_flags, read_output
):
    # Only the manifest groups each three files, and the third has no label.
    files = sorted(tiles.rglob("*.jpg"))
    rows = [
        f"{path},{path.parent.name * (row % 3 < 2)},p{row // 3}" for row, path in enumerate(files)
    ]
    Path("partial.csv").write_text("\n".join(["path,label,group", *rows]))
    flags = ("--teacher", tiles_store, "--no-labels", "--epochs", 1)
    cli(
        "train",
        tiles,
        "--labels",
        "partial.csv",
        "--no-grouping",
        *quick_flags,
        *flags,
        "-o",
        "run",
    )
    record, n_test = (
        read_output(Path("run/training.json")),
        read_output(Path("run/metrics.json"))["n_test"],
    )
    assert record["n_unlabelled"] == 30 - (n_test + record["n_valid"]) // 2
    assert (
        len(load_model("run/model.featboost").graphs[0].training_hashes)
        == 3 * record["n_unlabelled"] + record["n_valid"]
    )


def test_distillation_rejects_teacher_trained_on_test_images(cli, tiles, lite_run):
    flags = ("--teacher", lite_run / "model.featboost", "--seed", 5)
    assert "--split unseen" in cli("train", tiles, *flags, fails=True)
