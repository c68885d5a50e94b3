import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import featboost
from featboost import load_model
from featboost.images.synthetic import write_synthetic_slide
from featboost.report.thumbnails import overlay_heatmap


@pytest.fixture
def model(trained_run):
    return trained_run / "model.featboost"


@pytest.fixture
def slide(tmp_path):
    pytest.importorskip("openslide")
    return write_synthetic_slide(tmp_path / "slide.tif", 2048, 1536)


def test_overlay_colours_cells_by_sign():
    heat = np.zeros((7, 7))
    heat[0, 6], heat[6, 0] = 1, -1
    red, _, blue = (
        overlay_heatmap(np.full((70, 70, 3), 128, np.uint8), heat).astype(int).transpose(2, 0, 1)
    )
    red_minus_blue = red - blue
    assert (
        red_minus_blue[5, 65] > 100 and red_minus_blue[65, 5] < -100 and red_minus_blue[35, 35] == 0
    )


def test_explain_overwrites_no_heatmap_of_same_name(cli, model, tiles):
    for directory in tiles.iterdir():
        Path("new", directory.name).mkdir(parents=True)
        shutil.copy(next(directory.iterdir()), Path("new", directory.name, "x.jpg"))
    for _ in range(2):
        cli("predict", model, "new", "--explain", "-o", "out/p.csv")
    for directory in ("out/p-heat-maps", "out/p-heat-maps-2"):
        files = sorted(Path(directory).iterdir())
        assert [file.name for file in files] == ["1-x.png", "2-x.png", "3-x.png"]
        assert len({Image.open(file).tobytes() for file in files}) == 3


def test_explain_rejects_store(cli, model, tiles_store):
    assert "Name the images" in cli("predict", model, tiles_store, "--explain", fails=True)


def test_predict_writes_slide_map_and_geojson(cli, model, slide):
    from openslide import OpenSlide

    cli("predict", model, slide, "--mpp", 0.5)
    assert Image.open("predictions-heat-maps/1-slide.png").width > 2000
    tiles = json.loads(Path("predictions-heat-maps/1-slide.geojson").read_text())["features"]
    rings = np.array([tile["geometry"]["coordinates"][0] for tile in tiles])
    assert (rings[:, 0] == rings[:, -1]).all() and (np.ptp(rings, axis=1) == 256).all()
    with OpenSlide(slide) as source:
        regions = [source.read_region(corner, 0, (256, 256)) for corner in rings[:, 0].tolist()]
    expected = load_model(model).predict([region.convert("RGB") for region in regions]).prediction
    assert [tile["properties"]["classification"]["name"] for tile in tiles] == list(expected)
    assert len(set(expected)) > 1


def test_predict_maps_store_without_its_slide(cli, model, slide):
    cli("extract", slide, "-o", "slide.h5")
    with_slide = featboost.predict(model, "slide.h5", mpp=0.5, output="first.csv").heat_maps
    slide.unlink()
    assert "drawn without it" in " ".join(cli("predict", model, "slide.h5", "--mpp", 0.5).split())
    (expected,) = with_slide.glob("*.geojson")
    (actual,) = Path("predictions-heat-maps").glob("*.geojson")
    assert actual.read_text() == expected.read_text()
    assert len(Path("predictions.csv").read_text().splitlines()) == 2


def test_report_shows_tiles_of_misclassified_slides(cli, slide):
    # The same tissue under both labels must give misclassifications.
    for number in range(4):
        Path("slides", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        write_synthetic_slide(
            f"slides/{'ab'[number % 2]}/{number}.tif", 1024 + number // 2 * 256, 768 + number
        )
    cli("run", "slides", "--head", "linear", "--folds", "2", "-o", "run")
    page = Path("run/report.html").read_text()
    errors = page.partition('id="errors"')[2].partition("</section>")[0]
    assert errors.count('<figure><img src="data:image/jpeg') >= errors.count('alt="Heat map"') > 0


def test_predict_imports_no_report_library(model, tiles):
    script = (
        "import sys; from featboost.cli import main; main(sys.argv[1:], standalone_mode=False);"
        "assert not {'matplotlib', 'sklearn', 'jinja2'} & set(sys.modules)"
    )
    image = next(tiles.glob("*/*.jpg"))
    subprocess.run([sys.executable, "-c", script, "predict", model, image], check=True)
