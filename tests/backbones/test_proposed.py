import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from featboost import FeatureExtractor
from featboost.backbones import make_probe_images, proposed
from featboost.config import ExtractorOptions
from featboost.engines import Network, find_graph
from featboost.engines.gpu import GpuEngine
from featboost.engines.keras_model import KerasModel
from featboost.images import read_pixels
from featboost.store.card import compute_relative_error


@pytest.fixture
def images(tiles):
    return np.stack([read_pixels(str(file), 224)[0] for file in sorted(tiles.rglob("*.jpg"))[::9]])


def test_probe_images_never_change():
    assert hashlib.sha256(make_probe_images(224)).hexdigest()[:16] == "f392bf4994f4ef4b"


@pytest.mark.slow
# Every released store holds features of these weights.
@pytest.mark.parametrize(
    ("name", "parameters", "expected_sums"),
    [
        ("proposed-untrained", 398_688, [104.708, 94.104, 196.473, 61.256]),
        ("proposed-paper", 3_284_288, [86.113, 82.594, 68.728, 77.127]),
    ],
)
def test_untrained_weights_never_change(name, parameters, expected_sums):
    card = find_graph(ExtractorOptions(backbone=name)).card
    assert card.parameters == parameters
    np.testing.assert_allclose(
        [part.sum() for part in np.split(np.array(card.probe), 4)], expected_sums, rtol=1e-3
    )


@pytest.mark.parametrize("name", ["proposed", "proposed-untrained"])
def test_int8_matches_f32_on_dark_and_bright_images(name, images):
    for pixels in (images, images // 32, 255 - images // 32):
        int8, f32 = (
            FeatureExtractor(name, precision=value).transform(pixels) for value in ("int8", "f32")
        )
        assert compute_relative_error(int8, f32) < 0.002
        assert np.median(np.abs(int8 - f32)) < 1e-6


def test_features_are_nearly_invariant_to_brightness(images):
    bright, dim = (
        FeatureExtractor().transform(np.rint(images * gain).astype(np.uint8)) for gain in (1, 0.9)
    )
    assert (
        compute_relative_error(dim, bright) < 0.04 < compute_relative_error(bright[0], bright[-1])
    )


def test_shipped_graph_matches_keras_and_fits_in_3_mb():
    shipped = find_graph(ExtractorOptions())
    network = Network.from_options(ExtractorOptions())
    keras_engine = GpuEngine([KerasModel.build(network, gpu=False)], network, "f32", 1)
    assert compute_relative_error(keras_engine(make_probe_images(224)), shipped.probes) < 1e-4
    assert keras_engine.card.weights_id == shipped.card.weights_id
    assert proposed.WEIGHTS.stat().st_size + proposed.GRAPH.stat().st_size < 3_000_000


def test_first_run_converts_nothing_and_imports_no_framework(tiles):
    script = (
        "import sys; from featboost.cli import main; main(standalone_mode=False);"
        "print({'keras', 'tensorflow', 'torch'} & set(sys.modules))"
    )
    env = os.environ | {"FEATBOOST_CACHE": "cache"}
    output = subprocess.check_output(
        [sys.executable, "-c", script, "run", tiles], env=env, text=True
    )
    assert output.endswith("set()\n") and not Path("cache/graphs").exists()


@pytest.mark.slow
def test_cut_pooling_is_a_prefix_of_multiscale(images):
    multiscale, cut = (FeatureExtractor(pooling=value).transform(images) for value in (None, "cut"))
    np.testing.assert_allclose(cut, multiscale[:, : 2 * (32 + 64 + 256)], atol=1e-5)


@pytest.mark.slow
def test_corrupt_cache_entry_is_rebuilt(monkeypatch, tmp_path):
    options = ExtractorOptions(backbone="proposed-untrained")
    expected = find_graph(options).card
    name = f"graphs/{Network.from_options(options).cache_key}.zip"
    corrupt = bytearray(Path(os.environ["FEATBOOST_CACHE"], name).read_bytes())
    corrupt[corrupt.rindex(b"PK\x01\x02") + 10] ^= 1  # The compression method.
    monkeypatch.setenv("FEATBOOST_CACHE", "cache")
    Path("cache/graphs").mkdir(parents=True)
    Path("cache", name).write_bytes(corrupt)
    assert find_graph(options).card == expected
