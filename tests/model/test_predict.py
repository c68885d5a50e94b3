import csv
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

import featboost
from featboost import FeatboostError, FeatureStore, load_model
from featboost.images.synthetic import generate_synthetic_tile
from featboost.model.multi_label import MultiLabelModel


def test_files_directories_manifests_and_stores_agree(model, tiles, tiles_store):
    expected = model.predict(tiles_store).probabilities
    paths = sorted(tiles.rglob("*.jpg"))
    Path("m.csv").write_text("\n".join(["path", *map(str, paths)]))
    for inputs in (tiles, paths, "m.csv", FeatureStore(tiles_store), sorted(tiles.iterdir())):
        np.testing.assert_array_equal(model.predict(inputs).probabilities, expected)
    mixed = model.predict([Image.open(paths[-1]), tiles_store, paths[0]])
    np.testing.assert_allclose(mixed.probabilities, expected[[-1, *range(90), 0]], atol=1e-6)
    assert [row["prediction"] for row in mixed] == mixed.prediction.tolist()


def test_warm_predict_imports_no_framework(model_path, tiles):
    script = (
        "import sys; from featboost.cli import main; main(standalone_mode=False);"
        "print({'keras', 'torch', 'sklearn', 'lightgbm', 'matplotlib', 'scipy'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, "predict", model_path, next(tiles.rglob("*.jpg"))]
    assert subprocess.check_output(command, text=True).endswith("set()\n")
    assert len(list(csv.DictReader(Path("predictions.csv").read_text().splitlines()))) == 1


def test_concatenated_stores_give_one_model(cli, tiles, tiles_store, run_cross_validation):
    cli("extract", tiles, "-o", "stained.h5", "--stain", "reinhard")
    cli("classify", tiles_store, "stained.h5", "--head", "linear", "--no-pictures", "-o", "run")
    model = load_model("run/model.featboost")
    expected = model.predict([tiles_store, "stained.h5"]).probabilities
    np.testing.assert_array_equal(model.predict(tiles).probabilities, expected)
    with pytest.raises(FeatboostError, match="another extractor than the model: stain"):
        model.predict(["stained.h5", tiles_store])


def test_predict_does_not_overwrite_a_manifest(cli, model_path, tiles):
    Path("m.csv").write_text("path,label\n")
    assert "overwritten" in cli("predict", model_path, tiles, "-o", "m.csv", fails=True)


def test_predict_streams_features_in_bounded_memory(make_store, run_cross_validation, tmp_path):
    features = np.random.default_rng(0).standard_normal((30_000, 1000), np.float32)
    labels = ["a", "b"] * 15_000
    small_store = make_store(tmp_path / "small.h5", features[:40], labels[:40], range(40))
    model = run_cross_validation(small_store).model
    large_store = make_store(tmp_path / "large.h5", features, labels)
    tracemalloc.start()
    assert len(model.predict(large_store)) == 30_000
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 0.7 * features.nbytes


def test_predict_reuses_the_training_columns_and_shows_patient_ids(
    tiles, tiles_store, run_cross_validation
):
    paths = sorted(tiles.glob("*/*"))
    table = pd.DataFrame({"scan": paths, "mrn": [f"{900 - index // 3:05}" for index in range(90)]})
    table["diagnosis"] = [path.parent.name for path in paths]
    columns = {"path_column": "scan", "group_column": "mrn", "label_column": "diagnosis"}
    model = run_cross_validation(tiles_store, labels=table, **columns).model
    table[["scan", "mrn"]].head(6).to_csv("new.csv", index=False)
    featboost.predict(model, "new.csv", output="p.csv")
    assert pd.read_csv("p.csv", dtype=str)["group"].tolist() == ["00900"] * 3 + ["00899"] * 3


def test_patient_in_several_stores_gets_one_row(make_store, run_cross_validation, tmp_path):
    patient_ids = np.tile(np.arange(20), 4)
    features = (np.random.RandomState(0).normal(size=(80, 6)) + patient_ids[:, None] % 2).astype(
        "f4"
    )
    labels = np.array(["normal", "tumour"])[patient_ids % 2]

    def write_store(name, rows):
        (tmp_path / name).mkdir()
        groups = (f"P{index}" for index in patient_ids[rows])
        return make_store(tmp_path / name / "s.h5", features[rows], labels[rows], groups=groups)

    complete_store = write_store("complete", slice(None))
    model = run_cross_validation(complete_store, bags="group").model
    expected = model.predict(complete_store)
    actual = model.predict(
        [write_store("first", slice(30)), write_store("second", slice(30, None))]
    )
    assert actual.paths.tolist() == [f"P{index}" for index in range(20)]
    np.testing.assert_allclose(actual.outputs, expected.outputs, atol=1e-5)


def test_patient_directories_predict_with_a_clinical_table(tiles, run_cross_validation):
    names = [f"{first}{second}son" for first in "bcdfg" for second in "aeiouy"]
    for index, path in enumerate(sorted(tiles.glob("*/*"))):
        for directory in (Path("train", path.parent.name), Path("new")):
            (directory / names[index // 3]).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, directory / names[index // 3] / f"{index % 3}.jpg")
    pd.DataFrame({"patient": names, "age": 40 + np.arange(30) % 7}).to_csv("c.csv", index=False)
    store = featboost.extract("train", no_grouping=True)
    model = run_cross_validation(store.path, bags="group", labels="c.csv", covariates=["age"]).model
    expected = model.predict(store, tables=["c.csv"]).to_dataframe().sort_values("path")
    assert expected["path"].tolist() == names
    for inputs in ("new", sorted(Path("new").iterdir())):
        actual = featboost.predict(model, inputs, labels="c.csv").predictions.to_dataframe()
        pd.testing.assert_frame_equal(actual, expected.reset_index(drop=True), atol=1e-5)
    with pytest.raises(FeatboostError, match="no column 'age'"):
        model.predict("new")


@pytest.fixture
def slide_path():
    """512 × 512 px of tissue at 0.5 µm per pixel."""
    random = np.random.RandomState(0)
    pixels = np.vstack(
        [np.hstack([generate_synthetic_tile(random, 2, 256) for _ in range(2)]) for _ in range(2)]
    )
    description = "Aperio Image Library|MPP = 0.5"
    tifffile.imwrite("slide.svs", pixels, tile=(256, 256), description=description, metadata=None)
    return "slide.svs"


def test_image_model_requires_the_scale_of_slides(cli, model_path, slide_path):
    message = cli("predict", model_path, slide_path, fails=True)
    assert "slide.svs" in message and "--mpp" in message and "--tile-size" in message
    assert not Path("predictions.csv").exists()
    cli("extract", slide_path, "-o", "slide.h5")
    assert "--mpp" in cli("predict", model_path, "slide.h5", fails=True)
    for mpp, tile_size, tile_count in ((0.5, 256, 4), (0.5, 128, 16), (1, 256, 1)):
        result = featboost.predict(model_path, slide_path, mpp=mpp, tile_size=tile_size)
        assert len(result.predictions.tiles) == tile_count
    Path("t.csv").write_text("path,label\nslide.svs,synthetic_solid\n")
    assert "--mpp" in cli("evaluate", model_path, "t.csv", fails=True)
    cli("evaluate", model_path, "t.csv", "--mpp", 0.5, "--tile-size", 256, "--no-pictures")


@pytest.mark.parametrize(("tile_size", "tile_count"), [(256, 4), (128, 16)])
def test_model_records_a_scale_that_was_stated_in_training(
    tiles, run_cross_validation, slide_path, tile_size, tile_count
):
    store = featboost.extract(tiles, mpp=0.5, tile_size=tile_size, no_grouping=True)
    model = run_cross_validation(store.path, split="random", folds=2).model
    assert len(model.predict(slide_path).tiles) == tile_count
    with pytest.raises(FeatboostError, match=f"fitted on {tile_size} px tiles at 0.5"):
        featboost.predict(model, slide_path, mpp=0.25)


def test_slide_scale_is_validated_and_applies_to_every_label(model, slide_path):
    with pytest.raises(FeatboostError, match="mpp"):
        model.with_slide_scale(0)
    scaled = MultiLabelModel.from_labels({"a": model, "b": model}).with_slide_scale(0.5, 128)
    assert len(scaled.labels["b"].predict(slide_path).tiles) == 16
