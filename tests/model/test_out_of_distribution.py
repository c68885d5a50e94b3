from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image, ImageFilter

from featboost import load_model
from featboost.model import save_model


def test_blank_and_grayscale_images_are_marked_and_tiles_are_not(model, tiles):
    grayscale = Image.open(next(tiles.rglob("*.jpg"))).convert("L")
    blanks = [np.full((64, 64, 3), level, np.uint8) for level in (0, 128, 255)]
    assert model.predict([*blanks, grayscale]).unfamiliar.all()
    assert not model.predict(tiles).unfamiliar.any()


@pytest.mark.parametrize("backbone", ["proposed", "proposed-untrained"])
def test_flat_and_blurred_tiles_are_marked(cli, run_cross_validation, tiles, backbone):
    cli("extract", tiles, "--backbone", backbone, "-o", "s.h5")
    images = [Image.open(path) for path in sorted(tiles.rglob("*.jpg"))[::3]]
    flat = [image.resize((1, 1), Image.Resampling.BOX).resize((224, 224)) for image in images]
    blurred = [image.filter(ImageFilter.GaussianBlur(4)) for image in images]
    assert run_cross_validation("s.h5").model.predict(flat + blurred).unfamiliar.all()


@pytest.mark.parametrize("slides", ["pooled", "tiles"])
def test_slide_is_marked_if_half_of_its_tiles_are(cli, run_cross_validation, slides):
    random = np.random.RandomState(0)

    def write_slide(path, shifts):
        Path(path).parent.mkdir(exist_ok=True)
        with h5py.File(path, "w") as file:
            file["features"] = 0.2 * random.normal(size=(40, 8)) + np.resize(shifts, 40)[:, None]
            file["coords"] = np.arange(80).reshape(40, 2)

    for index in range(20):
        write_slide(f"known/{index}.h5", index % 2)
    Path("t.csv").write_text("path,label\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(20)))
    # The outliers cancel in the slide's mean, which alone would be in-distribution.
    write_slide("new/half.h5", [0, 9, 0, -9])
    cli("import", "known", "--labels", "t.csv", "-o", "known.h5")
    cli("import", "new", "-o", "new.h5")
    model = run_cross_validation("known.h5", slides=slides).model
    assert model.predict("new.h5").unfamiliar.tolist() == [True]
    assert model.predict("known.h5").unfamiliar.sum() <= 1


@pytest.fixture
def make_patient_store(make_store, tmp_path):
    """Bags whose instances are nearly equal, so that only their number can mark them."""

    def make(name, sizes):
        patient_ids = np.repeat(np.arange(len(sizes)), sizes)
        features = np.random.RandomState(len(sizes)).normal(size=(len(patient_ids), 6)) / 1000
        features += np.random.RandomState(0).normal(size=(30, 6))[patient_ids]
        labels = np.array(["normal", "tumour"])[patient_ids % 2]
        groups = (f"{name}{index}" for index in patient_ids)
        return make_store(tmp_path / f"{name}.h5", features.astype("f4"), labels, groups=groups)

    return make


@pytest.mark.parametrize("slides", ["summary", "pooled"])
def test_bag_far_smaller_than_any_in_training_is_marked(
    make_patient_store, run_cross_validation, slides
):
    store = make_patient_store("train", 20 + np.arange(30))
    save_model(run_cross_validation(store, bags="group", slides=slides).model, "m.featboost")
    predictions = load_model("m.featboost").predict(make_patient_store("new", [1, 9, 10, 200]))
    assert predictions.unfamiliar.tolist() == [True, True, False, False]
    assert "fewer than 10" in " ".join(predictions.samples.notes)


def test_cross_validation_marks_a_bag_far_smaller_than_the_others(
    make_patient_store, run_cross_validation
):
    store = make_patient_store("P", [2, *[20] * 29])
    predictions = run_cross_validation(store, bags="group").predictions
    assert predictions.paths[predictions.unfamiliar].tolist() == ["P0"]
