"""The GPU path's logic, with torch's CPU device in the role of each GPU."""

import threading
import warnings
from pathlib import Path

import numpy as np
import pytest

from featboost import FeatboostError, FeatureStore, extract, load_model, predict, register_backbone
from featboost.backbones import backbones, make_probe_images
from featboost.config import ExtractorOptions, PixelOptions
from featboost.engines import cuda, find_graph, gpu_factory, open_engine, open_model_engine
from featboost.engines.cuda import WorkerRank, is_out_of_memory
from featboost.engines.gpu import GpuEngine
from featboost.engines.torch_model import TorchModel
from featboost.errors import BadImageError, FeatboostWarning
from featboost.extraction import Extractor
from featboost.images.synthetic import write_synthetic
from featboost.store.card import compute_relative_error

torch = pytest.importorskip("torch")

SIZE = 8


@pytest.fixture
def cuda_driver(monkeypatch):
    monkeypatch.setattr(cuda, "has_cuda_driver", lambda: True)


@pytest.fixture
def two_gpus(cuda_driver, monkeypatch):
    monkeypatch.setattr(
        cuda, "find_torch_devices", lambda rank: rank.select_devices(["cpu", "cpu"])
    )


@pytest.fixture
def open_mean_engine(two_gpus, monkeypatch):
    """Open a GPU engine of each channel's mean times `gain`, which calls `hook(module, pixels)`."""

    def open_with_hook(hook=lambda module, pixels: None, gain=1.0, precision="f32", threads=1):
        class ChannelMean(torch.nn.Module):
            size = SIZE

            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(gain * torch.eye(3))

            def forward(self, pixels):
                hook(self, pixels)
                return pixels.float().mean((1, 2)) @ self.weight

        monkeypatch.setitem(backbones, "channel-mean", None)  # Removes the entry after the test.
        register_backbone("channel-mean", framework="torch")(lambda weights, pooling: ChannelMean())
        options = ExtractorOptions(backbone="channel-mean", device="gpu", precision=precision)
        return open_engine(options, threads)

    return open_with_hook


def make_constant_images(values):
    return np.broadcast_to(
        np.uint8(values)[:, None, None, None], (len(values), SIZE, SIZE, 3)
    ).copy()


def test_gpu_engine_gives_the_default_network_the_cpu_features(two_gpus):
    gpu_engine, cpu_engine = (
        open_engine(ExtractorOptions(device=device), 1) for device in ("gpu", "cpu")
    )
    images = make_probe_images(gpu_engine.card.size)[:, ::-1].copy()
    assert (gpu_engine.device, gpu_engine.precision) == ("gpu", "int8")
    assert gpu_engine.card == cpu_engine.card
    assert compute_relative_error(gpu_engine(images), cpu_engine(images)) < 1e-4


def test_extract_on_gpu_resumes_a_cpu_store(two_gpus, writable_tiles):
    expected = extract(writable_tiles, output="cpu.h5", device="cpu", no_grouping=True)
    new_file = min(writable_tiles.rglob("*.jpg"))
    content = new_file.read_bytes()
    new_file.unlink()
    extract(writable_tiles, output="mixed.h5", device="cpu", no_grouping=True)
    new_file.write_bytes(content)
    extract(writable_tiles, output="mixed.h5", device="gpu", no_grouping=True)
    rows = np.arange(len(expected))
    assert compute_relative_error(FeatureStore("mixed.h5").read(rows), expected.read(rows)) < 1e-4


def test_model_engine_runs_on_gpu_from_the_model_file_alone(two_gpus, trained_run):
    graph = load_model(trained_run).graphs[0]
    engine = open_model_engine(graph, "int8", 1, "gpu")
    assert engine.device == "gpu"
    assert compute_relative_error(engine(make_probe_images(graph.card.size)), graph.probes) < 1e-4


def test_auto_device_uses_gpu_for_long_jobs_only(two_gpus):
    engine = open_engine(ExtractorOptions(), 1)
    assert engine.select_engine(100).device == "cpu"
    long_job_engine = engine.select_engine(1_000_000)
    assert (long_job_engine.device, long_job_engine.precision) == ("gpu", engine.precision)
    assert engine.select_engine(1_000_000) is long_job_engine


@pytest.fixture
def gpu_without_kernels(cuda_driver, monkeypatch):
    """torch reports a GPU, as it does for an unsupported one, but cannot run a kernel on it."""

    def fail_to_launch(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail_to_launch)
    monkeypatch.setattr(gpu_factory.KerasModel, "has_gpu", lambda: False)


def test_unusable_gpu_is_an_error_for_device_gpu(gpu_without_kernels, cli, tiles):
    output = cli("extract", tiles, "--device", "gpu", fails=True)
    assert "cuda:0: CUDA error: no kernel image" in output
    assert "--device cpu" in output


def test_unusable_gpu_is_a_stated_fallback_for_device_auto(
    gpu_without_kernels, cli, tiles, monkeypatch
):
    monkeypatch.setattr(gpu_factory, "_MIN_CPU_SECONDS", 0)
    with pytest.warns(FeatboostWarning, match="Running on the CPU.*no kernel image"):
        assert open_engine(ExtractorOptions(), 1).select_engine(10).device == "cpu"
    output = cli("extract", tiles, "--no-grouping")
    assert output.count("warning: Running on the CPU") == 1
    assert "--device cpu" in output


def test_missing_driver_is_an_error_for_device_gpu_and_silent_for_auto(monkeypatch):
    monkeypatch.setattr(cuda, "has_cuda_driver", lambda: False)
    with pytest.raises(FeatboostError, match="NVIDIA driver"):
        open_engine(ExtractorOptions(device="gpu"), 1)
    with warnings.catch_warnings(action="error"):
        engine = open_model_engine(find_graph(ExtractorOptions()), "int8", 1)
        assert engine.select_engine(1_000_000).device == "cpu"


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1073741824 bytes"),
        type("ResourceExhaustedError", (Exception,), {})("OOM when allocating tensor"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate(handle)"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    ],
)
def test_out_of_memory_error_shrinks_the_batch(open_mean_engine, error):
    def limit_batch_size(module, pixels):
        if len(pixels) > 5:
            raise error

    engine = open_mean_engine(limit_batch_size)
    np.testing.assert_allclose(engine(make_constant_images(range(40)))[:, 0], range(40))
    assert engine.batch_size == 5


def test_out_of_memory_for_one_image_is_a_clear_error(open_mean_engine):
    def fail_to_allocate(module, pixels):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(FeatboostError, match="too little free memory to run channel-mean"):
        open_mean_engine(fail_to_allocate)
    assert not is_out_of_memory(RuntimeError("CUDA error: device-side assert triggered"))


def test_batch_size_fits_the_smallest_gpu(open_mean_engine, monkeypatch):
    estimates = iter([40, 24])
    monkeypatch.setattr(TorchModel, "estimate_batch_size", lambda self: next(estimates))
    assert open_mean_engine().batch_size == 24


@pytest.mark.parametrize(("gain", "expected"), [(1.0, "f16"), (1000.0, "f32")])
def test_auto_precision_is_f16_unless_it_overflows(open_mean_engine, gain, expected):
    engine = open_mean_engine(gain=gain, precision="auto")
    assert engine.precision == expected
    np.testing.assert_allclose(engine(make_constant_images([200])), 200 * gain, rtol=1e-3)


def test_batches_use_every_gpu_and_keep_their_order(open_mean_engine):
    modules = set()
    engine = open_mean_engine(lambda module, pixels: modules.add(module), threads=3)
    engine.batch_size = 40
    modules.clear()

    def load_image(index):
        if index % 7 == 3:
            raise BadImageError(f"{index}.jpg is truncated.")
        return make_constant_images([index])[0], f"hash{index}"

    result = Extractor(engine, PixelOptions(), views=2).embed_all(250, load_image)
    expected = [index for index in range(250) if index % 7 != 3]
    assert result.indices == expected
    assert result.hashes == [f"hash{index}" for index in expected]
    assert sorted(result.failures) == list(range(3, 250, 7))
    np.testing.assert_allclose(result.features[:, 0], expected)
    assert len(modules) == 2


def test_decoding_overlaps_inference_in_full_batches(open_mean_engine):
    batch_sizes = []
    is_armed = threading.Event()
    is_inference_running = threading.Event()
    has_decoded_during_inference = threading.Event()

    def wait_for_decoding(module, pixels):
        if is_armed.is_set():
            batch_sizes.append(len(pixels))
            is_inference_running.set()
            assert has_decoded_during_inference.wait(timeout=20)

    def load_image(index):
        if index == 40:
            assert is_inference_running.wait(timeout=20)
            has_decoded_during_inference.set()
        return make_constant_images([index])[0], ""

    engine = open_mean_engine(wait_for_decoding, threads=2)
    engine.batch_size = 32
    is_armed.set()
    Extractor(engine, PixelOptions(), views=1).embed_all(70, load_image)
    assert sorted(batch_sizes) == [6, 32, 32]


@pytest.mark.parametrize(
    ("worker_count", "expected"),
    [(1, ["abc"]), (2, ["ac", "b"]), (3, ["a", "b", "c"]), (5, ["a", "b", "c", "a", "b"])],
)
def test_workers_on_one_host_take_their_own_gpus(worker_count, expected):
    ranks = [WorkerRank(index, worker_count) for index in range(worker_count)]
    assert ["".join(rank.select_devices(list("abc"))) for rank in ranks] == expected


def test_predict_and_evaluate_run_on_gpu(two_gpus, cli, trained_run, monkeypatch):
    embedded_counts = []
    embed = GpuEngine.__call__

    def count_and_embed(engine, pixels):
        embedded_counts.append(len(pixels))
        return embed(engine, pixels)

    monkeypatch.setattr(GpuEngine, "__call__", count_and_embed)
    write_synthetic(Path("cohort"), sources_per_class=2, copies=1, seed=5)
    model = load_model(trained_run)
    actual = predict(model, "cohort", device="gpu").predictions
    assert 6 in embedded_counts
    np.testing.assert_allclose(
        actual.probabilities, model.predict("cohort").probabilities, atol=1e-3
    )
    embedded_counts.clear()
    cli("evaluate", trained_run, "cohort", "--device", "gpu", "--no-pictures")
    assert 6 in embedded_counts
