"""Files that released versions wrote, from synthetic tiles. Never regenerate them."""

import json
import lzma
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

import featboost
from featboost import FeatureExtractor, FeatureStore, load_model
from featboost.backbones import make_probe_images
from featboost.images import compute_content_hash
from featboost.images.synthetic import write_synthetic
from featboost.recipes import read_recipe
from featboost.samples.identity import is_known_content

VERSION_1 = Path(__file__).parent / "fixtures" / "version-1"
VERSION_2 = VERSION_1.with_name("version-2")
VERSION_3 = VERSION_1.with_name("version-3")
RECORDED = json.loads((VERSION_1 / "probabilities.json").read_text())


def load_fixture_model(head, version=VERSION_1):
    Path("m.featboost").write_bytes(
        lzma.decompress((version / f"{head}.featboost.xz").read_bytes())
    )
    return load_model("m.featboost")


def test_version_1_store_opens_and_keeps_network(cli):
    store = FeatureStore(shutil.copy(VERSION_1 / "store.h5", "."))
    assert store.features.shape == (15, 960)
    assert store.paths[0] == "synthetic_benign/synthetic_benign-000-0.jpg"
    assert len(set(store.labels)) == 3 and len(set(store.duplicate_groups)) == 15
    assert "15 images" in cli("classify", "store.h5", "--head", "linear", "-o", "run")
    assert load_model("run/model.featboost").graphs[0].card.backbone == "proposed-untrained"


def test_version_1_store_resumes_and_run_uses_current_network(cli):
    write_synthetic("tiles", sources_per_class=6, copies=1)
    Path("features").mkdir()
    path = shutil.copy(VERSION_1 / "store.h5", "features/tiles-proposed.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["root"] = np.bytes_(os.path.abspath("tiles"))
    for _ in range(2):
        assert "now called proposed-untrained" in cli("extract", "tiles", "--backbone", "proposed")
    store = FeatureStore(path)
    expected = FeatureExtractor("proposed-untrained").transform(
        Path("tiles", name) for name in store.paths
    )
    np.testing.assert_allclose(store.features, expected, atol=1e-4)
    assert "18 images × 1,216 features" in cli("run", "tiles", "--no-pictures")
    assert FeatureStore(path).features.shape == (18, 960)


def test_version_1_model_accepts_new_store(cli, tiles):
    cli("extract", tiles, "--backbone", "proposed-untrained", "-o", "s.h5")
    model = load_fixture_model("lightgbm")
    np.testing.assert_allclose(
        model.predict("s.h5").probabilities, model.predict(tiles).probabilities, atol=1e-6
    )


@pytest.mark.parametrize("head", ["lightgbm", "svm"])
def test_version_1_model_reproduces_probabilities(head):
    actual = load_fixture_model(head).predict(VERSION_1 / "store.h5").probabilities
    np.testing.assert_allclose(actual[::5], RECORDED[head], atol=1e-5)


def test_version_1_model_runs_its_network():
    actual = load_fixture_model("lightgbm").predict(make_probe_images(224)[:1]).probabilities
    np.testing.assert_allclose(actual, RECORDED["probe"], atol=0.02)


def test_version_1_recipe_runs(cli, tiles):
    assert "3 folds" in cli("run", VERSION_1 / "recipe.toml", "--data", tiles, "-o", "run")
    model = load_model("run/model.featboost")
    assert (model.graphs[0].card.backbone, model.pipeline.predictor.kind) == (
        "proposed-untrained",
        "trees",
    )


def write_decoder_sensitive_files():
    """Files that later decoders read differently."""
    random = np.random.RandomState(0)
    colours = random.randint(0, 256, (64, 64, 4)).astype(np.uint8)
    colours[:30, :, 3] = 0
    Image.fromarray(colours).save("alpha.png")
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.Modality = pydicom.uid.CTImageStorage, "CT"
    dataset.WindowCenter, dataset.WindowWidth, dataset.PresentationLUTShape = 40, 400, "INVERSE"
    dataset.set_pixel_data(random.randint(-300, 300, (64, 64)).astype(np.int16), "MONOCHROME2", 16)
    dataset.save_as("ct.dcm", enforce_file_format=True)
    return ["alpha.png", "ct.dcm"]


def test_version_1_model_keeps_its_decoder():
    means = [
        load_fixture_model("lightgbm").explain(file).pixels.mean()
        for file in write_decoder_sensitive_files()
    ]
    assert means == pytest.approx([127.348, 108.365], abs=0.01)


def test_version_1_store_keeps_its_slide_detection():
    Path("data").mkdir()
    image = np.random.RandomState(0).randint(0, [256, 90, 200], (256, 2304, 3), np.uint8)
    scale = {"resolution": (20_000, 20_000), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite("data/flat.tif", image, tile=(256, 256), **scale)
    with h5py.File(shutil.copy(VERSION_1 / "store.h5", "."), "r+") as file:
        file.attrs["root"] = np.bytes_(os.path.abspath("data"))
    assert len(featboost.extract("data", output="store.h5", drop_missing=True)) == 1
    assert len(featboost.extract("data")) == 9


def test_version_2_store_opens_and_features_are_reproduced():
    store = FeatureStore(VERSION_2 / "store.h5")
    assert list(store.groups[:3]) == ["0", "1", "2"]
    assert list(store.samples.columns["sex"][:2]) == ["F", "M"]
    write_synthetic("tiles", sources_per_class=6, copies=1)
    # The generator's rounding depends on the CPU, so a regenerated tile can have other bytes.
    is_same_file = store.samples.hashes == [compute_content_hash(path) for path in store.paths]
    assert is_same_file.mean() > 0.5
    features = FeatureExtractor().transform(store.paths[is_same_file])
    np.testing.assert_allclose(features, store.features[is_same_file], atol=1e-3)


def test_version_2_model_reproduces_probabilities():
    actual = load_fixture_model("lightgbm", VERSION_2)
    expected = json.loads((VERSION_2 / "probabilities.json").read_text())
    np.testing.assert_allclose(
        actual.predict(VERSION_2 / "store.h5").probabilities[::3], expected, atol=1e-5
    )
    assert (actual.card.threshold, len(actual.provenance.patients)) == (0.3, 12)


def test_version_2_recipe_opens():
    recipe = read_recipe(VERSION_2 / "recipe.toml")
    assert (recipe.head.threshold, recipe.labels.subgroups, recipe.split.folds) == (
        0.3,
        ("sex",),
        3,
    )


@pytest.mark.parametrize("name", ["bags-survival", "bags-attention"])
def test_version_2_bag_model_reproduces_predictions(name):
    expected = json.loads((VERSION_2 / "bags.json").read_text())[name]
    actual = load_fixture_model(name, VERSION_2).predict(VERSION_2 / "bags.h5")
    np.testing.assert_allclose(actual.outputs[:6], expected["bags"], atol=1e-3)
    np.testing.assert_allclose(actual.tiles.outputs[:6], expected["tiles"], atol=1e-3)


def test_version_3_store_opens_with_schema_and_identities():
    store = FeatureStore(VERSION_3 / "store.h5")
    store.check()
    assert (store.features.shape, store.card.decoder) == ((6, 1216), 3)
    assert store.samples.schema.label_column == "diagnosis"
    assert {name: "".join(cells) for name, cells in store.samples.columns.items()} == {
        "sex": "FMFMFM"
    }
    assert len(set(store.samples.identities)) == 6
    np.testing.assert_array_equal(store.samples.identities, store.pixel_hashes)


def test_version_3_model_reproduces_predictions_and_recognises_training_slides():
    model = load_fixture_model("bags-survival", VERSION_3)
    expected = json.loads((VERSION_3 / "bags.json").read_text())
    actual = model.predict(VERSION_3 / "bags.h5")
    np.testing.assert_allclose(actual.outputs[:6], expected["bags"], atol=1e-3)
    np.testing.assert_allclose(actual.tiles.outputs[:6], expected["tiles"], atol=1e-3)
    assert model.card.schema.censor_column == "censored" and model.pipeline.covariate_baseline
    featboost.export(VERSION_3 / "bags.h5", output="slides")
    imported = featboost.import_features("slides")
    assert is_known_content(imported.samples, set(model.provenance.hashes.astype(str))).all()


def test_version_3_recipe_opens():
    recipe = read_recipe(VERSION_3 / "recipe.toml")
    assert (recipe.labels.censor_column, recipe.labels.covariates) == ("censored", ("age",))
