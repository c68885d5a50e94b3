"""The network definitions. A framework is imported only when a network is built."""

import os
import re
from dataclasses import replace
from functools import partial

from featboost.backbones import proposed  # isort: skip  # Registered first, for `featboost list`.
from featboost.backbones import applications, trainable, untrained_networks
from featboost.backbones.keras_import import import_keras
from featboost.backbones.model_overrides import find_overrides
from featboost.backbones.onnx import build_onnx_network
from featboost.backbones.probes import make_probe_images
from featboost.backbones.spec import HUB, Backbone, NativeModel, backbones, register_backbone
from featboost.config import Pooling
from featboost.errors import FeatboostError, import_extra

__all__ = [
    "FAMILIES",
    "Backbone",
    "applications",
    "backbones",
    "find_backbone",
    "import_keras",
    "make_probe_images",
    "proposed",
    "register_backbone",
    "trainable",
    "untrained_networks",
]

FAMILIES = {
    "timm:NAME": "Any timm model, or a hub repository in timm's format (extra: timm)",
    "hf:NAME": "A transformers image model such as facebook/dinov2-small (extra: timm)",
    "onnx:PATH": "Your own network",
    "A+B": "The concatenated features of timm: and hf: backbones with the same input size",
}
# Cut and quantized, these are as accurate and several times as fast (`make accuracy`).
_RESNET_NAME = re.compile(r"timm:resnet(18|50)(\.\w+)?(@.+)?")
_DINOV2_SMALL_NAME = re.compile(r"hf:facebook/dinov2-small(@.+)?")
_MEMBER_SEPARATOR = re.compile(r"\+(?=timm:|hf:)")


def find_backbone(name: str) -> Backbone:
    """Return the backbone with a registered `name`, with a timm:, hf: or onnx: prefix, or A+B."""
    if len(member_names := _MEMBER_SEPARATOR.split(name)) > 1:
        return _make_concatenated_backbone([find_backbone(member) for member in member_names])
    family, _, source = name.partition(":")
    if family == "onnx" and source:
        path = os.path.abspath(source)
        return Backbone(f"onnx:{path}", "", partial(build_onnx_network, path), "openvino")
    if family in ("timm", "hf") and source:
        return _make_hub_backbone(family, source)
    return backbones[name]


def _make_concatenated_backbone(members: list[Backbone]) -> Backbone:
    name = "+".join(member.name for member in members)
    if members[0].weights != HUB:
        raise FeatboostError(
            f"{name} cannot be used: only timm: and hf: backbones can be joined with '+'.\n"
            "Extract a store with each backbone, and pass them all to `classify`."
        )

    return Backbone(
        name,
        "",
        _reject_build,
        "openvino",
        HUB,
        revision=max(member.revision for member in members),
        quantise=all(member.quantise for member in members),
        members=tuple(members),
    )


def _reject_build(weights: str, pooling: Pooling) -> NativeModel:
    raise FeatboostError(
        "A backbone named A+B exists only as a converted graph. Build each member."
    )


def _make_hub_backbone(family: str, source: str) -> Backbone:
    source = os.path.abspath(source) if os.path.isdir(source) else source.removeprefix("timm/")
    build = partial(_build_hub_network, family, source)
    backbone = Backbone(f"{family}:{source}", "", build, "torch", HUB)
    if overrides := find_overrides(family, source):
        return replace(backbone, revision=overrides.revision)
    if _RESNET_NAME.fullmatch(backbone.name):
        return replace(backbone, pooling="cut", quantise=True)
    if _DINOV2_SMALL_NAME.fullmatch(backbone.name):
        return replace(backbone, quantise=True)
    if backbone.name.startswith("timm:convnext_"):
        return replace(backbone, pooling="cut")
    return backbone


def _build_hub_network(family: str, name: str, weights: str, pooling: Pooling) -> NativeModel:
    import_extra("torch", "timm")
    from featboost.backbones.from_timm import timm_network
    from featboost.backbones.from_transformers import build_transformers_network

    build = timm_network if family == "timm" else build_transformers_network
    return build(name, weights, pooling)
