import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from featboost import FeatboostError, FeatureExtractor, load_model, register_backbone
from featboost.backbones import backbones, find_backbone
from featboost.backbones.probes import make_probe_images
from featboost.backbones.weights import load_weights_file
from featboost.store.card import compute_relative_error

pytestmark = pytest.mark.slow

IMAGES = make_probe_images(224)[:2]


@pytest.mark.parametrize(
    ("name", "module", "constructor_name"),
    [("vgg16", "vgg16", "VGG16"), ("mobilenet", "mobilenet", "MobileNet")],
)
def test_keras_weights_file_reproduces_keras_features(name, module, constructor_name):
    import keras

    library = getattr(keras.applications, module)
    reference_model = getattr(library, constructor_name)(
        include_top=False, weights=None, input_shape=(224, 224, 3), pooling="avg"
    )
    random_state = np.random.RandomState(0)
    for layer in reference_model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.gamma.assign(random_state.uniform(2, 6, layer.gamma.shape))
            layer.moving_variance.assign(np.full(layer.gamma.shape, 0.5))
    reference_model.save_weights("own.weights.h5")
    expected = np.asarray(reference_model(library.preprocess_input(IMAGES.astype(np.float32))))
    actual = find_backbone(name).build("own.weights.h5", "last")(IMAGES)
    assert (
        compute_relative_error(actual, expected)
        < 1e-3
        < compute_relative_error(expected[0], expected[1])
    )
    with pytest.raises(FeatboostError, match="does not hold weights for alexnet"):
        find_backbone("alexnet").build("own.weights.h5", "last")


@pytest.mark.parametrize("path", ["net.weights.h5", "net.keras"])
def test_keras_weights_file_must_match_every_layer(path):
    import keras
    from keras.layers import BatchNormalization, Conv2D, Dense

    def build_network(*layers):
        values = pixels = keras.Input((8, 8, 3))
        for layer in (Conv2D(4, 1), *layers):
            values = layer(values)
        return keras.Model(pixels, values)

    def save_and_load(saved):
        saved.save(path) if path.endswith(".keras") else saved.save_weights(path)
        load_weights_file(model := build_network(Conv2D(4, 1)), path)
        return model

    model_with_top = build_network(Conv2D(4, 1), keras.layers.Dropout(0.5), Dense(2))
    np.testing.assert_array_equal(
        save_and_load(model_with_top).get_weights()[2], model_with_top.get_weights()[2]
    )
    with pytest.raises(FeatboostError, match=f"{path} does not hold weights"):
        save_and_load(build_network())
    with pytest.raises(FeatboostError, match="does not use 4 of its arrays"):
        save_and_load(build_network(BatchNormalization(), Conv2D(4, 1)))


def test_failed_download_error_names_the_alternatives(monkeypatch, tmp_path):
    from keras.src.utils import file_utils

    def fail_download(*args, **kwargs):
        raise Exception("URL fetch failure")

    monkeypatch.setattr(file_utils, "get_file", fail_download)
    with pytest.raises(FeatboostError, match=r"(?s)weights=.FILE\.h5.*timm:vgg16\.tv_in1k"):
        find_backbone("vgg16").build("imagenet", "last")


def test_missing_weights_are_an_error(cli, tiles):
    assert "no ImageNet weights" in cli("extract", tiles, "--backbone", "alexnet", fails=True)
    assert "There is no file" in cli("extract", tiles, "--weights", "absent.h5", fails=True)
    assert "Did you mean 'resnet50'" in cli("extract", tiles, "--backbone", "ResNet-50", fails=True)


def test_registered_backbone_is_used_and_changes_are_detected(cli, tiles, monkeypatch):
    import keras

    def register_scaled(scale):
        @register_backbone("mean-colour")
        def build_mean_colour(weights, pooling):
            pixels = keras.Input((32, 32, 3), dtype="uint8")
            return keras.Model(
                pixels, keras.ops.mean(keras.ops.cast(pixels, "float32"), (1, 2)) * scale
            )

    monkeypatch.setitem(backbones, "mean-colour", None)  # So that it is removed afterwards.
    register_scaled(1.0)
    red = np.full((1, 8, 8, 3), (200, 10, 0), np.uint8)
    np.testing.assert_allclose(
        FeatureExtractor("mean-colour").transform(red), [[200, 10, 0]], rtol=1e-4
    )
    cli("extract", tiles, "--backbone", "mean-colour", "-o", "s.h5")
    register_scaled(2.0)
    assert "another extractor" in cli(
        "extract", tiles, "--backbone", "mean-colour", "-o", "s.h5", fails=True
    )


def test_onnx_network_receives_pixels_from_0_to_1(cli, tiles):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 3, 64, 64] x) => (float[N, 3, 64, 64] y) { y = Mul(x, x) }"""
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    images = make_probe_images(64)
    squares = (images / 255) ** 2
    expected = np.hstack([squares.mean(axis=(1, 2)), squares.std(axis=(1, 2))])
    np.testing.assert_allclose(
        FeatureExtractor("onnx:net.onnx").transform(images), expected, atol=1e-4
    )

    cli("extract", tiles, "--backbone", "onnx:net.onnx", "-o", "s.h5")
    cli("classify", "s.h5", "--head", "linear", "-o", "whole")
    Path("net.onnx").unlink()
    assert len(load_model("whole/model.featboost").predict(tiles)) == 90
    assert "predicts from stores only" in cli("classify", "s.h5", "--head", "linear", "-o", "bare")


@pytest.mark.skipif(
    not os.environ.get("FEATBOOST_TEST_HUB"), reason="set FEATBOOST_TEST_HUB to download"
)
class TestHub:
    @pytest.fixture
    def normalized_images(self):
        import torch

        mean, std = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
        return torch.from_numpy((IMAGES / np.float32(255) - mean) / std).permute(0, 3, 1, 2)

    def test_timm_features_match_timm_and_the_model_needs_no_torch(
        self, cli, tiles, normalized_images
    ):
        import timm

        name = "resnet18.a1_in1k"
        model = timm.create_model(name, pretrained=True, num_classes=0).eval()
        expected = model(normalized_images).detach()
        multiscale = FeatureExtractor(f"timm:{name}", pooling="multiscale")
        features = multiscale.transform(IMAGES)
        assert compute_relative_error(features[:, -1024:-512], expected) < 0.002
        cli(
            "run",
            tiles,
            "--backbone",
            f"timm:timm/{name}",
            "--head",
            "linear",
            "-o",
            "run",
            "--no-pictures",
        )
        script = "import sys; sys.modules['torch'] = None; from featboost.cli import main; main()"
        command = [
            sys.executable,
            "-c",
            script,
            "predict",
            "run/model.featboost",
            next(tiles.rglob("*.jpg")),
        ]
        assert "synthetic_" in subprocess.check_output(command, text=True)

    def test_resnet_defaults_to_cut_and_int8(self):
        name = "timm:resnet18.a1_in1k"
        multiscale = FeatureExtractor(name, pooling="multiscale").fit()
        default, exact = (FeatureExtractor(name, precision=p).fit() for p in ("auto", "f32"))
        assert (default.card_.precision, default.card_.network.pooling) == ("int8", "cut")
        assert multiscale.card_.precision != "int8"
        expected = multiscale.transform(IMAGES)[:, : 2 * (64 + 128 + 256)]
        assert compute_relative_error(exact.transform(IMAGES), expected) < 1e-4
        assert 0.002 < compute_relative_error(default.transform(IMAGES), expected) < 0.15

    def test_transformers_features_end_with_the_class_token(self, normalized_images):
        from transformers import AutoModel

        name = "facebook/dinov2-small"
        expected = AutoModel.from_pretrained(name)(normalized_images).pooler_output.detach()
        exact, default = (
            FeatureExtractor(f"hf:{name}", precision=precision).transform(IMAGES)[:, -384:]
            for precision in ("f32", "auto")
        )
        assert compute_relative_error(exact, expected) < 0.002
        assert 0.002 < compute_relative_error(default, expected) < 0.15
