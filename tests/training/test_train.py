import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from featboost import FeatboostError, FeatureStore, load_model
from featboost.backbones import find_backbone
from featboost.images import compute_content_hash

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("skip_report")]


def get_source_name(path):
    """Synthetic files are named CLASS-SOURCE-COPY."""
    return Path(path).name.rpartition("-")[0]


def list_training_files(model_file, directory):
    training_set = set(load_model(model_file).graphs[0].training_hashes)
    return [
        file for file in directory.rglob("*.jpg") if compute_content_hash(str(file)) in training_set
    ]


def test_train_learns_and_selects_best_epoch(lite_run, read_output):
    record = read_output(lite_run / "training.json")
    losses = record["history"]["loss"]
    assert len(losses) == 12 and losses[-1] < 0.7 * losses[0]
    assert record["best_epoch"] == 1 + np.argmin(record["history"]["val_loss"])
    assert read_output(lite_run / "metrics.json")["accuracy"] > 0.5
    assert b"val_macro_f1" in next((lite_run / "tensorboard").iterdir()).read_bytes()
    assert not list(lite_run.glob("checkpoint*"))


def test_grad_cam_localizes_class_evidence():
    import keras

    from featboost.training.network_spec import NetworkParts
    from featboost.training.student import Student

    # Each colour channel is the evidence for one class.
    base = keras.Sequential([keras.layers.Rescaling(1 / 255), keras.layers.AvgPool2D(4)])
    classifier = keras.layers.Dense(3, kernel_initializer="identity")
    classifier.build((None, 3))
    parts = NetworkParts(None, base, keras.layers.GlobalAvgPool2D())
    student = Student(parts, None, classifier, learning_rate=0, inherits_statistics=False)
    pixels = np.zeros((8, 8, 3), np.uint8)
    pixels[:4, 4:, 0] = pixels[4:, :4, 2] = 255
    assert student.compute_grad_cam(pixels, 0).tolist() == [[0, 0.25], [0, 0]]
    assert student.compute_grad_cam(pixels, 2).tolist() == [[0, 0], [0.25, 0]]


def test_train_excludes_near_duplicates_of_test_images(lite_run, tiles, read_output):
    test_samples = {
        get_source_name(row["path"]) for row in read_output(lite_run / "predictions.csv")
    }
    training_set = list_training_files(lite_run / "model.featboost", tiles)
    record = read_output(lite_run / "training.json")
    assert len(training_set) == record["n_train"] + record["n_valid"] == 90 - 3 * len(test_samples)
    assert not test_samples & {get_source_name(file) for file in training_set}


def test_predict_reproduces_test_outputs(cli, lite_run, tiles, read_output):
    cli("predict", lite_run / "model.featboost", tiles, "-o", "again.csv")
    rows_by_name = {Path(row["path"]).name: row for row in read_output(Path("again.csv"))}
    for row in read_output(lite_run / "predictions.csv"):
        repeated_row = rows_by_name[Path(row["path"]).name]
        assert repeated_row["prediction"] == row["prediction"]
        assert float(repeated_row["confidence"]) == pytest.approx(
            float(row["confidence"]), abs=2e-3
        )


def test_classify_scores_only_images_outside_training_set(cli, lite_run, tiles, read_output):
    cli("extract", tiles, "--weights", lite_run / "model.featboost", "-o", "store.h5")
    assert "--split unseen" in cli("classify", "store.h5", fails=True)
    cli("classify", "store.h5", "--split", "unseen", "--no-pictures", "-o", "run")
    test_samples = [
        {row["path"] for row in read_output(run / "predictions.csv")}
        for run in (Path("run"), lite_run)
    ]
    assert test_samples[0] == test_samples[1]
    assert len(load_model("run/model.featboost").predict([tiles]).prediction) == 90


def test_extract_marks_rotated_training_image(cli, lite_run, tiles, read_output):
    from PIL import Image

    model = lite_run / "model.featboost"
    Path("new").mkdir()
    Image.open(list_training_files(model, tiles)[0]).rotate(90).save("new/copy.png")
    Image.open(tiles / read_output(lite_run / "predictions.csv")[0]["path"]).save("new/other.png")
    cli("extract", "new", "--weights", model, "-o", "store.h5")
    assert FeatureStore("store.h5").samples.seen.tolist() == [True, False]


def test_train_resumes_identically_after_sigkill(cli, lite_run, tiles, quick_flags, read_output):
    command = [sys.executable, "-u", "-m", "featboost", "train", tiles, *map(str, quick_flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("Epoch 3"))
        process.send_signal(signal.SIGKILL)
    (directory,) = Path("runs").iterdir()
    assert "unfinished training" in cli(
        "train", tiles, *quick_flags, "--seed", 1, "-o", directory, fails=True
    )

    output = cli("train", tiles, *quick_flags)
    assert "Epoch 3:" not in output and "Epoch 12:" in output
    resumed, uninterrupted = (read_output(run / "training.json") for run in (directory, lite_run))
    assert 3 <= resumed["resumed_after"] < 12
    assert resumed["history"]["val_loss"] == pytest.approx(
        uninterrupted["history"]["val_loss"], rel=1e-3
    )


def test_continued_training_inherits_training_hashes(
    cli, lite_run, tiles, quick_flags, read_output
):
    resume_flags = ("--weights", lite_run / "model.featboost", "--epochs", 9, "--freeze")
    assert "--split unseen" in cli("train", tiles, *quick_flags, *resume_flags, fails=True)
    # At this learning rate no epoch improves on the first.
    stalled_flags = ("--learning-rate", 1e-9, "--patience", 2)
    cli(
        "train",
        tiles,
        *quick_flags,
        *resume_flags,
        *stalled_flags,
        "--split",
        "unseen",
        "-o",
        "more",
    )
    record = read_output(Path("more/training.json"))
    assert (record["best_epoch"], len(record["history"]["loss"])) == (1, 3)
    before, after = (
        load_model(run / "model.featboost").graphs[0] for run in (lite_run, Path("more"))
    )
    assert (
        np.allclose(before.probes, after.probes, atol=1e-3)
        and before.training_hashes == after.training_hashes
    )

    shutil.copy(lite_run / "model.featboost", "alone.featboost")
    assert "weights.npz" in cli(
        "train", tiles, *quick_flags, "--weights", "alone.featboost", fails=True
    )


def test_train_lists_all_unreadable_files(cli, writable_tiles, quick_flags):
    files = sorted(writable_tiles.rglob("*.jpg"))[:2]
    for file in files:
        file.write_bytes(file.read_bytes()[:900])
    output = cli("train", writable_tiles, *quick_flags, fails=True)
    assert all(file.name in output for file in files) and "--skip-bad" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backbone lite-v3", "Did you mean"),
        ("--backbone timm:resnet18", "--teacher"),
        ("--backbone lite-v2 --weights imagenet", "no pretrained weights"),
        ("--backbone alexnet", "--weights random"),
        ("--backbone lite-v2 --freeze", "Omit --freeze"),
        ("--backbone lite-v4 --size 32", "larger --size"),
        ("--size 64", "one size"),
        ("--no-labels", "--teacher"),
        ("--classes synthetic_solid,other", "no class 'other'"),
        ("--fold 6", "only 5"),
        ("--validation-size 0.9", "Lower --validation-size"),
        ("--epochs 0", "train.epochs"),
        ("--backbone lite-v0 --size 16 --learning-rate 1e30", "diverged"),
    ],
)
def test_train_rejects_invalid_option(cli, tiles, flags, message):
    assert message in cli("train", tiles, *flags.split(), fails=True)


def test_untrained_network_is_rejected_as_extractor():
    backbone = find_backbone("lite-v2")
    with pytest.raises(FeatboostError, match="featboost train"):
        backbone.build(backbone.weights, backbone.pooling)
