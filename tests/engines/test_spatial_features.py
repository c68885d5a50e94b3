"""Heat maps from a network's feature maps, checked against occlusion of the image."""

import lzma
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs
from PIL import Image

import featboost
from featboost import load_model
from featboost.backbones import make_probe_images
from featboost.engines import OpenVinoEngine
from featboost.engines.graph import serialize_model
from featboost.engines.spatial_features import SpatialFeatures
from featboost.images import read_pixels
from featboost.images.synthetic import generate_synthetic_tile

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version-1"
SPOT_CELLS = [(1, 5), (3, 3), (6, 2), (0, 0), (4, 6), (2, 1)]


def make_spot_image(random_state, cell):
    image = random_state.randint(120, 140, (224, 224, 3)).astype(np.uint8)
    if cell is not None:
        y, x = 32 * np.array(cell) + 4
        image[y : y + 24, x : x + 24] = (200, 30, 120)
    return image


@pytest.fixture(scope="module")
def spot_models(tmp_path_factory):
    """Two heads, fitted on few images that differ only in a spot."""
    directory = tmp_path_factory.mktemp("spots")
    random_state = np.random.RandomState(1)
    for index in range(24):
        path = directory / "data" / ["clear", "spot"][index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(
            make_spot_image(random_state, random_state.randint(7, size=2) if index % 2 else None)
        ).save(path)
    store = featboost.extract(directory / "data", output=directory / "s.h5", no_grouping=True)
    options = {"split": "random", "no_pictures": True}
    return {
        head: featboost.classify(store, output=directory / head, head=head, **options).model
        for head in ("linear", "lightgbm")
    }


def find_hottest_cell(model, cell):
    heat = model.explain(make_spot_image(np.random.RandomState(1), cell), "spot").heat
    return np.unravel_index(heat.argmax(), heat.shape)


@pytest.mark.parametrize("views", [1, 8])
def test_explain_locates_an_inserted_spot(spot_models, views):
    spot_model = spot_models["linear"]
    cards = (structs.replace(spot_model.card.extractors[0], views=views),)
    model = replace(spot_model, card=structs.replace(spot_model.card, extractors=cards))
    assert [find_hottest_cell(model, cell) for cell in SPOT_CELLS] == SPOT_CELLS


def test_explain_locates_the_spot_by_occlusion_without_spatial_features(spot_models, monkeypatch):
    monkeypatch.setattr(SpatialFeatures, "from_engine", lambda engine: None)
    model = replace(spot_models["lightgbm"])
    assert [find_hottest_cell(model, cell) for cell in SPOT_CELLS] == SPOT_CELLS


def test_masking_top_cells_lowers_probability_more_than_random_cells(trained_run):
    model = load_model(trained_run)
    random_state = np.random.RandomState(5)
    is_lower = []
    for index in range(30):
        explanation = model.explain(generate_synthetic_tile(random_state, index % 3, 224))
        image = explanation.pixels
        class_index = model.classes.index(explanation.prediction)
        fill = image.mean(axis=(0, 1)).astype(np.uint8)
        masked_images = []
        for heat in (explanation.heat, random_state.rand(7, 7)):
            mask = np.kron(heat >= np.sort(heat.ravel())[-10], np.ones((32, 32), bool))
            masked_images.append(np.where(mask[..., None], fill, image))
        unmasked, heat_masked, random_masked = model.predict([image, *masked_images]).probabilities[
            :, class_index
        ]
        if unmasked >= 0.8:
            is_lower.append(heat_masked < random_masked)
            assert explanation.heat.sum() == pytest.approx(
                np.log(2 * unmasked / (1 - unmasked)), 1e-4
            )
    assert len(is_lower) >= 20 and np.mean(is_lower) >= 0.9


def load_released_model():
    Path("m.featboost").write_bytes(
        lzma.decompress((VERSION_1 / "lightgbm.featboost.xz").read_bytes())
    )
    return load_model("m.featboost")


@pytest.mark.parametrize("is_released", [False, True])
def test_explain_takes_five_forward_passes(trained_run, tiles, monkeypatch, is_released):
    model = load_released_model() if is_released else load_model(trained_run)
    image = read_pixels(str(min(tiles.glob("*/*.jpg"))), 224, model.extractors[0].pixels)[0]
    assert model.explain(image).prediction == model.predict(image).prediction[0]
    embedded_images = []
    embed = OpenVinoEngine.__call__

    def record_and_embed(engine, pixels):
        embedded_images.extend(pixels)
        return embed(engine, pixels)

    monkeypatch.setattr(OpenVinoEngine, "__call__", record_and_embed)
    assert model.explain(image).heat.std() > 0
    assert len(embedded_images) == 5


@pytest.mark.parametrize(
    "output_kind",
    [
        "mean",
        "mean of channels last",
        "weighted mean",
        "mean of patches and a token",
        "maximum",
        "reversed",
    ],
)
def test_spatial_features_require_pooled_maps(trained_run, output_kind):
    import openvino
    from openvino import opset13 as ops

    pixels = ops.parameter([1, 224, 224, 3], np.uint8)
    values, probes = ops.convert(pixels, "f32"), make_probe_images(224)
    maps, axes = ops.transpose(values, np.array([0, 3, 1, 2])), np.array([2, 3])
    means = probes.mean(axis=(1, 2))
    reversing_slice = ([0, -1], [1, 0], [1, -1], [0, 0], [0, 1])
    column = ops.reduce_mean(ops.reshape(maps, np.array([1, 3, -1, 1]), False), axes)
    token = ops.reshape(ops.reduce_max(maps, np.array([1, 2, 3])), np.array([1, 1]), False)
    # A crop whose edge length is not a multiple of the grid's.
    crop = ops.slice(maps, [0, 0], [60, 60], [1, 1], [2, 3])
    locations = ops.reshape(ops.transpose(crop, np.array([0, 2, 3, 1])), np.array([-1, 3]), False)
    weights = np.linspace(0, 2 / 3600, 3600, dtype=np.float32)[None]
    weighted_means = weights[0] @ probes[:, :60, :60].reshape(4, -1, 3)
    output, expected = {
        "mean of patches and a token": (
            ops.concat([column, column, token], axis=1),
            np.column_stack([means, means, probes.max(axis=(1, 2, 3))]),
        ),
        "weighted mean": (ops.matmul(weights, locations, False, False), weighted_means),
        "mean": (ops.reduce_mean(maps, axes), means),
        "mean of channels last": (ops.reduce_mean(values, axes - 1), means),
        "maximum": (ops.reduce_max(maps, axes), probes.max(axis=(1, 2))),
        "reversed": (
            ops.strided_slice(ops.reduce_mean(maps, axes), *reversing_slice),
            means[:, ::-1],
        ),
    }[output_kind]
    graph = load_model(trained_run).graphs[0]
    xml, weights = serialize_model(openvino.Model([output], [pixels]))
    card = structs.replace(graph.card, n_features=expected.shape[1])
    graph = replace(graph, card=card, probes=expected.astype(np.float32), xml=xml, weights=weights)
    cells = SpatialFeatures.from_engine(OpenVinoEngine(graph, "f32", 1))
    assert (cells is not None) == ("mean" in output_kind)
    if output_kind.startswith("mean"):
        _, (moments,) = cells(probes[:1])
        expected_means = probes[0].reshape(7, 32, 7, 32, 3).mean(axis=(1, 3)).reshape(49, 3)
        np.testing.assert_allclose(moments[:, 0, :3], expected_means, rtol=1e-4)
