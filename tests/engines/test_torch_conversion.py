"""Torch networks, from files to a model, through torch.export and an empty graph cache."""

import numpy as np
import pytest

import featboost
from featboost.backbones import make_probe_images
from featboost.config import ExtractorOptions
from featboost.engines import Network, OpenVinoEngine
from featboost.engines.cache import export_network
from featboost.engines.torch_model import TorchModel
from featboost.store.card import compute_relative_error

pytest.importorskip("timm")


def test_timm_backbone_runs_with_an_empty_cache(tiles, monkeypatch):
    monkeypatch.setenv("FEATBOOST_CACHE", "empty-cache")
    options = {"backbone": "timm:test_resnet", "weights": "random", "device": "cpu"}
    run = featboost.run(tiles, head="linear", no_pictures=True, folds=2, **options)
    predictions = featboost.load_model(run.folder).predict(sorted(tiles.rglob("*.jpg"))[:2])
    np.testing.assert_allclose(predictions.probabilities.sum(axis=1), [1, 1], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["test_vit", "test_convnext", "test_efficientnet", "vit_tiny_patch16_dinov3_qkvb"]
)
def test_exported_graph_matches_torch_in_both_engines(name):
    from featboost.engines.torch_graph import GraphModule

    options = ExtractorOptions(backbone=f"timm:{name}", weights="random")
    graph = export_network(Network.from_options(options))
    images = make_probe_images(graph.card.size)
    assert compute_relative_error(OpenVinoEngine(graph, "f32", 1)(images), graph.probes) < 1e-3
    for precision, tolerance in (("f32", 1e-3), ("bf16", 0.05)):
        forward = TorchModel(GraphModule(graph)).make_forward(precision)
        assert compute_relative_error(forward(images[:2]), graph.probes[:2]) < tolerance
