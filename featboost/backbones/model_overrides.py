"""Settings that published networks need beyond their configuration files, and unsupported ones."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, TypedDict

from featboost.errors import FeatboostError, Option

type ChannelValues = tuple[float, float, float]
type Embedding = Literal["class", "class+mean", "pooler"]

SIZE = 224
ONNX_BACKBONE = Option("backbone", "onnx:FILE")


class ModelConfig(TypedDict, total=False):
    """The keys of a timm or transformers config.json that identify a network."""

    architecture: str
    model_args: dict[str, float]
    model_type: str
    num_register_tokens: int


@dataclass(frozen=True)
class ModelOverrides:
    """How to build one network, or one type of networks, as its authors specify.

    Attributes
    ----------
    family : {"timm", "hf", ""}
        The library that loads it.
    architecture : str
        timm's model name, or transformers' model type.
    arguments : mapping
        Arguments of `timm.create_model`, used where the configuration omits them.
    swiglu : bool
        Whether the MLP is SwiGLU, which a configuration cannot express.
    scaling : tuple or None
        The mean and the standard deviation of each channel.
    embedding : {"class", "class+mean", "pooler"}
        The class token, that concatenated with the patch mean, or the projected pooler output.
    revision : int
        The backbone's revision.
    unsupported_reason : str
        If not empty, the network is rejected.
    """

    family: Literal["timm", "hf", ""] = ""
    architecture: str = ""
    arguments: Mapping[str, float] = field(default_factory=dict)
    swiglu: bool = False
    scaling: tuple[ChannelValues, ChannelValues] | None = None
    embedding: Embedding = "class"
    revision: int = 1
    unsupported_reason: str = ""


_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BIOPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
_HISTAI = (0.7068, 0.5755, 0.7220), (0.1950, 0.2316, 0.1816)
_LAYER_SCALE: dict[str, float] = {"init_values": 1e-5}
_REGISTERS = "dinov2_with_registers"
_CUSTOM_CODE = "it is defined by its authors' own code, which featboost does not run"
_OPEN_CLIP = "it is published in open_clip's format only"

# A key is a repository, or a transformers model type from any publisher.
# fmt: off
MODEL_OVERRIDES = {
    "MahmoodLab/UNI": ModelOverrides("timm", "vit_large_patch16_224", _LAYER_SCALE, scaling=_IMAGENET),
    "MahmoodLab/UNI2-h": ModelOverrides(
        "timm", "vit_giant_patch14_224",
        _LAYER_SCALE | {"embed_dim": 1536, "depth": 24, "num_heads": 24, "mlp_ratio": 2.66667 * 2,
                   "reg_tokens": 8, "no_embed_class": True},
        swiglu=True, scaling=_IMAGENET),
    "paige-ai/Virchow": ModelOverrides(
        "timm", "vit_huge_patch14_224", _LAYER_SCALE | {"mlp_ratio": 5.3375},
        swiglu=True, scaling=_IMAGENET, embedding="class+mean"),
    "paige-ai/Virchow2": ModelOverrides(
        "timm", "vit_huge_patch14_224", _LAYER_SCALE | {"mlp_ratio": 5.3375, "reg_tokens": 4},
        swiglu=True, scaling=_IMAGENET, embedding="class+mean"),
    "bioptimus/H0-mini": ModelOverrides(
        "timm", "vit_base_patch14_reg4_dinov2", _LAYER_SCALE | {"mlp_ratio": 5.33334, "reg_tokens": 4},
        swiglu=True, scaling=_BIOPTIMUS),
    "histai/hibou-b": ModelOverrides("hf", _REGISTERS, scaling=_HISTAI, revision=2),
    "histai/hibou-L": ModelOverrides("hf", _REGISTERS, scaling=_HISTAI, revision=2),
    "owkin/phikon": ModelOverrides("hf", "vit", scaling=_IMAGENET),
    "owkin/phikon-v2": ModelOverrides("hf", "dinov2", scaling=_IMAGENET),
    "clip": ModelOverrides("hf", "clip", embedding="pooler"),
    "siglip": ModelOverrides("hf", "siglip", embedding="pooler"),
    "clip_vision_model": ModelOverrides("hf", "clip_vision_model", embedding="pooler", revision=2),
    "siglip_vision_model": ModelOverrides("hf", "siglip_vision_model", embedding="pooler", revision=2),
    "MahmoodLab/CONCH": ModelOverrides(unsupported_reason=_CUSTOM_CODE),
    "MahmoodLab/conchv1_5": ModelOverrides(unsupported_reason=_CUSTOM_CODE),
    "xiangjx/musk": ModelOverrides(unsupported_reason=_CUSTOM_CODE),
    "Astaxanthin/KEEP": ModelOverrides(unsupported_reason=_CUSTOM_CODE),
    "microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224": ModelOverrides(unsupported_reason=_OPEN_CLIP),
}
# fmt: on
_REPOSITORIES = {name: overrides for name, overrides in MODEL_OVERRIDES.items() if "/" in name}
_REPOSITORIES_BY_KEY = {name.casefold(): overrides for name, overrides in _REPOSITORIES.items()}
# timm's DINOv3 transformers return the patch mean, and the authors' return the class token.
_DINOV3 = ModelOverrides("timm", embedding="class", revision=2)
_DINOV3_NAME = re.compile(r"vit_\w*dinov3", re.IGNORECASE)


def split_revision(name: str) -> tuple[str, str | None]:
    """Split NAME@REVISION. The path of a directory is not split."""
    if os.path.isdir(name):
        return name, None
    repository, _, revision = re.sub(r"^hf[-_]hub:", "", name).partition("@")
    return repository, revision or None


def find_overrides(family: str, name: str) -> ModelOverrides | None:
    """Return the overrides of the repository, or the local copy of one, that `name` refers to."""
    if os.path.isdir(name):
        return _find_directory_overrides(family, Path(name))
    repository, _ = split_revision(name)
    overrides = _REPOSITORIES_BY_KEY.get(repository.casefold())
    if overrides is None:
        return _DINOV3 if family == "timm" and _DINOV3_NAME.search(repository) else None
    if overrides.unsupported_reason:
        raise FeatboostError(
            f"{family}:{name} cannot be used: {overrides.unsupported_reason}.\n"
            f"Export its image encoder for {ONNX_BACKBONE}, or extract its features with its own "
            "tools and use `featboost import`."
        )
    if overrides.family != family:
        raise FeatboostError(
            f"{name} is not in the format that {family}: reads. "
            f"Use {Option('backbone', f'{overrides.family}:{name}')}"
        )
    return overrides


def resolve_model_type(config: ModelConfig) -> str:
    """Return the type to build. Hibou declares "dinov2", and adds its registers in custom code."""
    model_type = config.get("model_type", "")
    return (
        _REGISTERS if model_type == "dinov2" and config.get("num_register_tokens") else model_type
    )


def read_model_config(directory: Path) -> ModelConfig:
    """Return the contents of config.json in `directory`."""
    path = directory / "config.json"
    try:
        return ModelConfig(**json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        cause = "is not a JSON object" if path.exists() else "is missing"
        raise FeatboostError(
            f"{path} {cause}.\nCopy the model's entire repository into the directory. For only a "
            f"timm weights file, use {Option('backbone', 'timm:NAME')} {Option('weights', 'FILE')}."
        ) from error


def _find_directory_overrides(family: str, directory: Path) -> ModelOverrides | None:
    config = read_model_config(directory)
    if ("architecture" if family == "timm" else "model_type") not in config:
        other_family = "hf" if family == "timm" else "timm"
        raise FeatboostError(
            f"{directory / 'config.json'} is not in the format that {family}: reads. "
            f"Try {Option('backbone', f'{other_family}:{directory}')}"
        )
    architecture = config["architecture"] if family == "timm" else resolve_model_type(config)
    # The hub's cache stores a repository in models--OWNER--NAME/snapshots/COMMIT.
    root = directory.parents[1] if directory.parent.name == "snapshots" else directory
    directory_key = _normalize_name(root.name.split("--")[-1])
    for repository, overrides in _REPOSITORIES.items():
        if overrides.family != family or overrides.architecture != architecture:
            continue
        has_same_name = directory_key == _normalize_name(repository.partition("/")[2])
        if has_same_name or _has_matching_widths(overrides, config.get("model_args") or {}):
            return overrides
    if family == "timm":
        return _DINOV3 if _DINOV3_NAME.search(architecture) else None
    if architecture != config["model_type"]:
        # It has Hibou's layout, but possibly its own normalization.
        return replace(MODEL_OVERRIDES["histai/hibou-b"], scaling=None)
    return MODEL_OVERRIDES.get(architecture)


def _has_matching_widths(overrides: ModelOverrides, arguments: Mapping[str, float]) -> bool:
    """The MLP ratio and register count identify a SwiGLU network under any directory name."""
    expected = overrides.arguments
    return (
        overrides.swiglu
        and math.isclose(arguments.get("mlp_ratio", 0), expected["mlp_ratio"], rel_tol=1e-5)
        and arguments.get("reg_tokens", 0) == expected.get("reg_tokens", 0)
    )


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
