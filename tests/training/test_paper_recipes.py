"""Each paper's complete recipe, on a few small images."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from featboost import load_model
from featboost.backbones.applications import APPLICATIONS
from featboost.recipes import read_recipe

pytestmark = pytest.mark.slow

PIPELINES = Path(__file__).parents[2] / "pipelines"
SMALL = ("--size", 32, "--epochs", 1, "-o", "run")


@pytest.fixture(scope="module")
def lung(tiles, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lung")
    for name, synthetic in zip(
        ("lung_n", "lung_aca", "lung_scc"), sorted(tiles.iterdir()), strict=True
    ):
        (directory / name).mkdir()
        for file in sorted(synthetic.iterdir())[::3]:
            shutil.copy(file, directory / name)
    return directory


def build_small_efficientnet(**arguments):
    """Four of the family's seven block types, once each and at a quarter of the width."""
    from keras.src.applications.efficientnet import DEFAULT_BLOCKS_ARGS, EfficientNet

    return EfficientNet(0.25, 0.25, 32, blocks_args=DEFAULT_BLOCKS_ARGS[:4], **arguments)


def build_small_mobilenet(**arguments):
    """Four blocks, with and without each of expansion, squeeze-and-excitation and a shortcut."""
    from keras.src.applications.mobilenet_v3 import MobileNetV3, _inverted_res_block, relu

    def stack_blocks(maps, kernel_size, activation, se_ratio):
        maps = _inverted_res_block(maps, 1, 16, 3, 2, None, relu, 0)
        maps = _inverted_res_block(maps, 3, 24, 3, 2, None, relu, 1)
        maps = _inverted_res_block(maps, 3, 24, 3, 1, None, relu, 2)
        return _inverted_res_block(maps, 3, 40, kernel_size, 2, se_ratio, activation, 3)

    return MobileNetV3(stack_blocks, 1024, name="mobilenet", **arguments)


@pytest.fixture
def fewer_blocks(monkeypatch):
    """Tracing all the blocks of these networks takes minutes. FEATBOOST_SLOW_TESTS=1 keeps them."""
    builders = {
        "efficientnet-b5": build_small_efficientnet,
        "efficientnet-b7": build_small_efficientnet,
        "mobilenet-v3-small": build_small_mobilenet,
        "mobilenet-v3-large": build_small_mobilenet,
    }
    if not os.environ.get("FEATBOOST_SLOW_TESTS"):
        for name, build in builders.items():
            monkeypatch.setattr(f"keras.applications.{APPLICATIONS[name].constructor_name}", build)
            monkeypatch.setitem(
                APPLICATIONS, name, replace(APPLICATIONS[name], stage_layer_names=())
            )


@pytest.mark.usefixtures("fewer_blocks", "skip_report")
@pytest.mark.parametrize(
    ("recipe", "backbone", "n_classes"),
    [
        ("efficientnet-b7", "efficientnet-b7", 3),
        ("cnn-bilstm", "mobilenet-bilstm", 2),
        ("cnn-bilstm", "vgg16", 2),
        ("cnn-bilstm", "mobilenet-v3-large", 2),
        ("cnn-bilstm", "efficientnet-b5", 2),
    ],
)
def test_large_network_runs_its_recipe(cli, lung, read_output, recipe, backbone, n_classes):
    network = ("--backbone", backbone, "--weights", "random", "--no-pictures")
    # On a map of one pixel, a deep random network magnifies rounding errors.
    size = ("--size", 96 if backbone == "efficientnet-b7" else 32)
    output = cli("train", PIPELINES / f"{recipe}.toml", "--data", lung, *network, *SMALL, *size)
    assert "says nothing of its pretrained form" in output
    model = load_model("run/model.featboost")
    assert len(model.classes) == n_classes
    row = read_output(Path("run/predictions.csv"))[0]
    confidence = model.predict([lung / row["path"]]).probabilities.max()
    assert confidence == pytest.approx(float(row["confidence"]), abs=5e-3)


@pytest.mark.parametrize("recipe", ["lite-cnns", "miniconvnet-ct", "distil"])
def test_other_recipes_are_valid(recipe):
    assert read_recipe(PIPELINES / f"{recipe}.toml").train


def test_run_reproduces_training_from_recipe(cli, lung, read_output):
    cli("train", PIPELINES / "miniconvnet-lung.toml", "--data", lung, "--dropout", 0.5, *SMALL)
    cli("run", "run/recipe.toml", "--no-pictures", "-o", "again")
    first, second = (read_output(Path(run, "training.json")) for run in ("run", "again"))
    assert first["history"] == second["history"]
    assert Path("run/figures/learning.png").exists()
    assert "Grad-CAM" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("name", "parameters"),
    # From the layers: 9·in·out + out per convolution, and 4·out per batch normalization.
    [("lite-v2", 978_496 + 2_944 + 65_792), ("miniconvnet", 134_368 + 1_216 + 401_472)],
)
def test_network_has_documented_parameter_count(name, parameters):
    from featboost.backbones import find_backbone

    assert find_backbone(name).build("random", "last").count_params() == parameters
