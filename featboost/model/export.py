"""A model as one ONNX graph, from uint8 pixels to its outputs."""

import json
from pathlib import Path

import numpy as np
import onnx
from msgspec import structs, to_builtins
from numpy.typing import NDArray
from onnx import TensorProto, helper

from featboost import __version__
from featboost.backbones import make_probe_images
from featboost.bags.batch import Batch, Covariates
from featboost.engines.onnx_converter import OnnxGraphBuilder, convert_to_onnx
from featboost.errors import FeatboostError, Option
from featboost.images.synthetic import generate_synthetic_tile
from featboost.model.covariates import Covariate
from featboost.model.model import Model
from featboost.model.multi_label import MultiLabelModel
from featboost.model.onnx_pipeline import add_pipeline, check_is_convertible
from featboost.store.card import compute_relative_error
from featboost.system import write_atomically

_OPSET = 17
_IR_VERSION = 8
_TOLERANCE = 0.01
_MAX_ONNX_BYTES = 2e9
_CHECK_BAG_SIZE = 4


def export_onnx(model: Model, path: Path) -> None:
    """Write `model` to `path`, only if onnxruntime reproduces its outputs from the graph."""
    _check_is_exportable(model)
    card, builder = model.card, OnnxGraphBuilder()
    networks = [_add_extractor(builder, model, index) for index in range(len(model.graphs))]
    features = builder.add_node("Concat", *networks, axis=1)
    result = add_pipeline(builder, model.pipeline, features, "covariates", model.distribution)
    output_name = "probabilities" if model.classes else "prediction"
    builder.nodes.append(helper.make_node("Identity", [result], [output_name]))
    size = model.extractors[0].size
    row_count = 1 if card.takes_bags else "N"
    inputs = [helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["N", size, size, 3])]
    if card.covariates:
        shape = [row_count, len(card.covariates)]
        inputs.append(helper.make_tensor_value_info("covariates", TensorProto.FLOAT, shape))
    output_shape = [row_count, len(model.classes) or 1]
    outputs = [
        helper.make_tensor_value_info(output_name, TensorProto.FLOAT, output_shape),
        helper.make_tensor_value_info(features, TensorProto.FLOAT, ["N", None]),
    ]
    exported = helper.make_model(
        helper.make_graph(builder.nodes, "featboost", inputs, outputs, builder.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="featboost",
        producer_version=__version__,
        doc_string="For research use only: not a medical device, and not for diagnosis.",
    )
    _check_outputs(exported, model)
    del exported.graph.output[1:]
    helper.set_model_props(exported, _build_metadata(model))
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(exported.SerializeToString())


def _check_is_exportable(model: Model) -> None:
    if isinstance(model, MultiLabelModel):
        raise model.make_ambiguity_error("ONNX export")
    cards = model.card.extractors
    check_is_convertible(model.pipeline, model.card.head)
    if not model.graphs:
        cause, fix = "This model holds no network, so it cannot start from pixels", "from images"
    elif any(card.pixels.stain for card in cards):
        cause, fix = "Stain normalisation cannot be exported", f"without {Option('stain')}"
    elif len({(card.network.size, card.pixels) for card in cards}) > 1:
        cause, fix = "This model's networks take different pixels", "from one store"
    elif sum(len(graph.weights) for graph in model.graphs) > _MAX_ONNX_BYTES:
        cause, fix = "This network exceeds ONNX's limit of 2 GB per file", "with a smaller one"
    else:
        return
    raise FeatboostError(f"{cause}.\nFit the model again {fix}.")


def _add_extractor(builder: OnnxGraphBuilder, model: Model, index: int) -> str:
    """The network takes one image, as in OpenVINO, and is scanned over the batch for each view."""
    network = convert_to_onnx(model.graphs[index], builder)
    view_features = []
    for view in range(model.card.extractors[index].views):
        pixels = "pixels"
        if axes := [axis for axis, bit in ((2, 1), (1, 2)) if view & bit]:
            starts, ends = np.full(len(axes), -1), np.full(len(axes), -(2**62))
            pixels = builder.add_node("Slice", pixels, starts, ends, np.array(axes), starts)
        if view & 4:
            pixels = builder.add_node("Transpose", pixels, perm=[0, 2, 1, 3])
        view_features.append(builder.add_node("Scan", pixels, body=network, num_scan_inputs=1))
    return builder.add_node("Mean", *view_features)


def _check_outputs(exported: onnx.ModelProto, model: Model) -> None:
    import onnxruntime

    size, random = model.extractors[0].size, np.random.RandomState(0)
    tiles = [generate_synthetic_tile(random, index % 3, size) for index in range(12)]
    pixels = np.concatenate([make_probe_images(size), tiles])
    expected_features = np.hstack([extractor.embed(pixels) for extractor in model.extractors])
    bag_size = _CHECK_BAG_SIZE if model.card.takes_bags else 1
    bag_count = len(pixels) // bag_size
    covariates, covariate_input = _make_check_covariates(model.card.covariates, bag_count)
    batch = Batch.from_sizes(expected_features, np.full(bag_count, bag_size), covariates)
    expected = model.pipeline.predict(batch)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(
        exported.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    call_count = bag_count if model.card.takes_bags else 1
    results = []
    for images, rows in zip(
        np.split(pixels, call_count), np.split(covariate_input, call_count), strict=True
    ):
        inputs = {"pixels": images, "covariates": rows} if covariates else {"pixels": images}
        results.append(session.run(None, inputs))
    outputs, features = map(np.concatenate, zip(*results, strict=True))
    unit = 1 if model.classes else np.ptp(expected) or 1
    output_error = np.abs(outputs - expected).max() / unit
    # Features are compared too, since saturated probabilities would hide a defect.
    error = max(output_error, compute_relative_error(features, expected_features))
    if not error <= _TOLERANCE:
        is_quantized = any(card.precision != "f32" for card in model.card.extractors)
        fix = Option("precision", "f32") if is_quantized else "another backbone"
        raise FeatboostError(
            f"In ONNX this model differs from its own results by {error:.3f}, and the tolerance "
            f"is {_TOLERANCE}, so nothing was written.\nFit it again with {fix}."
        )


def _make_check_covariates(
    covariates: tuple[Covariate, ...], row_count: int
) -> tuple[Covariates, NDArray[np.float32]]:
    """Return varied covariates, with one missing row, for a `Batch` and as the graph's input."""
    columns = {}
    matrix = np.full((row_count, len(covariates)), np.nan, np.float32)
    for index, covariate in enumerate(covariates):
        if covariate.levels is None:
            matrix[1:, index] = np.linspace(*covariate.span, row_count - 1)
            columns[covariate.name] = matrix[:, index].astype(float)
        else:
            level_indices = np.arange(row_count) % covariate.width - 1
            matrix[:, index] = np.where(level_indices < 0, np.nan, level_indices)
            columns[covariate.name] = np.array([*covariate.levels, ""], object)[level_indices]
    return columns, matrix


def _build_metadata(model: Model) -> dict[str, str]:
    card, extractor = model.card, model.card.extractors[0]
    pixels, size = extractor.pixels, extractor.network.size
    preprocessing = {
        "input": "N × height × width × 3, uint8 RGB from 0 to 255, with no normalisation",
        "size": [size, size],
        "resize": "no crop; halve by 2 × 2 means while it is twice the size, then bilinear",
        **structs.asdict(pixels),
        "window": pixels.window or pixels.ct_window,
    }
    metadata = {
        "target": card.target,
        "classes": card.classes,
        "trained_on": card.trained_on,
        "min_bag_size": model.distribution.min_bag_size,
        "covariates": [
            {"name": covariate.name, "levels": covariate.levels} for covariate in card.covariates
        ],
        "preprocessing": preprocessing,
        "positive_class": card.positive,
        "threshold": card.threshold,
        "baseline_hazard": to_builtins(model.pipeline.postprocessor.baseline_hazard),
        "synthetic": card.synthetic,
    }
    return {name: json.dumps(value, ensure_ascii=False) for name, value in metadata.items()}
