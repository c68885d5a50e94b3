"""What featboost requires of the machine: network access, a GPU and libraries."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from featboost import FeatboostError, FeatureStore, classify, make_head
from featboost.config import ExtractorOptions, Recipe
from featboost.store import write_store


@pytest.fixture
def requests(monkeypatch, tmp_path):
    """The paths requested from a local mock of the hub and of a proxy. The caches are empty."""
    requested_paths = []

    class NotFoundHandler(BaseHTTPRequestHandler):
        def send_not_found(self):
            requested_paths.append(self.path)
            self.send_error(404)

        do_GET = do_HEAD = do_CONNECT = send_not_found

    with HTTPServer(("127.0.0.1", 0), NotFoundHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("HF_ENDPOINT", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        for name in ("HF_HOME", "HF_HUB_CACHE", "KERAS_HOME", "FEATBOOST_CACHE"):
            monkeypatch.setenv(name, str(tmp_path))
        yield requested_paths
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "weights", "cause"),
    [
        ("timm:resnet18.a1_in1k", "hub", "not on this machine"),
        ("vgg16", "imagenet", "not in Keras's cache"),
        ("hf:/moved/phikon", "hub", "There is no directory"),
    ],
)
def test_classify_downloads_nothing(
    backbone, weights, cause, requests, make_store, generate_patients, tmp_path
):
    if backbone.startswith("timm:"):
        pytest.importorskip("timm")

    features, labels, _ = generate_patients(count=20, images=1)
    store = FeatureStore(make_store(tmp_path / "made.h5", features, labels, np.arange(20)))
    network = structs.replace(store.card.network, named=backbone, weights=weights)
    write_store(
        tmp_path / "s.h5", store.samples, structs.replace(store.card, network=network), [features]
    )
    notes = classify("s.h5", head="linear", folds=2).metrics.notes
    assert any("holds no network" in note and cause in note for note in notes), notes
    assert requests == []


@pytest.mark.parametrize(("initial_value", "expected"), [(None, "true"), ("false", "false")])
def test_tensorflow_memory_growth_defaults_to_true(initial_value, expected, monkeypatch):
    name = "TF_FORCE_GPU_ALLOW_GROWTH"
    monkeypatch.setenv(name, initial_value) if initial_value else monkeypatch.delenv(
        name, raising=False
    )
    script = f"import os, featboost.engines; print(os.environ['{name}'])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == expected


def test_training_on_cpu_hides_the_gpu(monkeypatch):
    from featboost.training.session import use_device

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with use_device(Recipe(extractor=ExtractorOptions(device="cpu")), 1) as device:
        assert (device, os.environ["CUDA_VISIBLE_DEVICES"]) == ("cpu", "-1")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "3"


@pytest.mark.parametrize(
    ("library", "error_type"), [("lightgbm", "OSError"), ("xgboost", "ValueError")]
)
def test_missing_libomp_error_names_the_install_line(library, error_type, monkeypatch, tmp_path):
    message = "dlopen(lib.dylib, 0x0006): Library not loaded: @rpath/libomp.dylib"
    Path(f"{library}.py").write_text(f"raise {error_type}({message!r})")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, library, raising=False)
    with pytest.raises(FeatboostError, match=f"^{library} needs .* brew install libomp$"):
        make_head(library).fit(np.eye(20), ["a", "b"] * 10)


@pytest.fixture
def run_without_tensorflow(tmp_path):
    """Run the command line where importing TensorFlow fails, in subprocesses too."""
    package = tmp_path / "site" / "tensorflow"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("raise ModuleNotFoundError(name='tensorflow')")
    search_path = os.pathsep.join([str(package.parent), *sys.path])
    environment = os.environ | {"PYTHONPATH": search_path, "FEATBOOST_CACHE": "empty-cache"}
    command = [sys.executable, "-c", "from featboost.cli import main; main()"]
    return lambda *arguments: subprocess.run(
        [*command, *arguments], env=environment, capture_output=True, text=True
    )


def test_keras_backbone_without_tensorflow_names_the_install_line(run_without_tensorflow, tiles):
    result = run_without_tensorflow("extract", tiles, "--backbone", "proposed-paper")
    assert result.returncode == 3
    assert "make install" in result.stderr
    assert "pip install tensorflow" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("options", [[], ["--explain"]])
def test_predict_does_not_need_tensorflow(run_without_tensorflow, trained_run, tiles, options):
    result = run_without_tensorflow("predict", trained_run, min(tiles.rglob("*.jpg")), *options)
    assert result.returncode == 0, result.stderr
