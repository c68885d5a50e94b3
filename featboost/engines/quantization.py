"""Post-training int8 quantization: twice as fast, with a feature error of several percent."""

import io
import logging
from contextlib import redirect_stdout
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from featboost.backbones import make_probe_images
from featboost.engines.dynamic_quantization import quantize_linear_layers
from featboost.engines.graph import Graph, serialize_model
from featboost.errors import import_extra
from featboost.images import Pixels

if TYPE_CHECKING:
    import openvino


def select_scheme(graph: Graph) -> Literal["int8", "dynamic-int8"]:
    """Return how `graph` is quantized.

    Static ranges put DINOv2 50% away from f32. Other transformers keep them, as their stores do.
    """
    return "dynamic-int8" if "dinov2" in graph.card.backbone.lower() else "int8"


def quantize_graph(graph: Graph) -> Graph:
    """Return an int8 copy of `graph`.

    It is calibrated on the probe images, so an image's features never depend on the user's data.
    """
    model = graph.load_model()
    probe_images = make_probe_images(graph.card.size)
    if select_scheme(graph) == "dynamic-int8":
        quantize_linear_layers(model, probe_images)
    else:
        # With 7-bit weights no sum saturates on a CPU without VNNI, so all CPUs agree. Released
        # stores with another pooling hold the features of 8-bit weights.
        model = _quantize_statically(model, probe_images, use_7_bits=graph.card.pooling == "cut")
    xml, weights = serialize_model(model)
    return replace(graph, xml=xml, weights=weights)


def _quantize_statically(model: openvino.Model, images: Pixels, use_7_bits: bool) -> openvino.Model:
    nncf = import_extra("nncf", "int8")
    nncf.set_log_level(logging.ERROR)
    # The pooling is cheap, and stays in f32.
    ignored_scope = nncf.Scope(types=["Subtract", "Power", "Sqrt", "Divide"], validate=False)
    settings = {"overflow_fix": nncf.OverflowFix.ENABLE} if use_7_bits else {}
    with redirect_stdout(io.StringIO()):
        return nncf.quantize(
            model,
            nncf.Dataset(list(images[:, None])),
            subset_size=len(images),
            ignored_scope=ignored_scope,
            advanced_parameters=nncf.AdvancedQuantizationParameters(**settings),
        )
