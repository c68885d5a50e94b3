"""Building a timm network, and checking that every weight is loaded. Importing this loads torch."""

import os
import re
from pathlib import Path
from types import ModuleType

import torch

from featboost.backbones.hub import HubNetwork, TimmNetwork
from featboost.backbones.load_errors import check_state_dict_keys, translate_load_errors
from featboost.backbones.model_overrides import (
    SIZE,
    ModelOverrides,
    find_overrides,
    read_model_config,
    split_revision,
)
from featboost.backbones.spec import HUB
from featboost.config import Pooling
from featboost.errors import FeatboostError, Option, import_extra

# The keys of classifiers and pretraining modules, which do not affect the features.
_HEAD_KEY = re.compile(r"(head|head_dist|fc|classifier|classif|last_linear|AuxLogits|mask_token)\b")


def timm_network(name: str, weights: str, pooling: Pooling) -> HubNetwork:
    """Build a model of timm's registry, or of a repository or directory in timm's format."""
    timm = import_extra("timm", "timm")
    overrides = find_overrides("timm", name)
    weights_path = None if weights in (HUB, "imagenet", "random") else weights
    torch.manual_seed(0)
    label = f"timm:{name} with {weights_path}" if weights_path else f"timm:{name}"
    offline_hint = f"pass its weights file: {Option('weights', 'FILE.safetensors')}"
    with translate_load_errors(label, offline_hint):
        source, options = _resolve_arguments(
            timm, name, overrides, weights_path, weights == "random"
        )
        body = _create_model_strictly(
            timm, name, weights_path, source, options | {"num_classes": 0}
        )
        config = timm.data.resolve_model_data_config(body)
        if pooling != "last" and not hasattr(body, "forward_intermediates"):
            body = timm.create_model(source, features_only=True, **options)
    scaling = (overrides and overrides.scaling) or (config["mean"], config["std"])
    embedding = overrides.embedding if overrides else None
    return TimmNetwork(body, config["input_size"][-1], scaling, pooling, embedding)


def _resolve_arguments(
    timm: ModuleType,
    name: str,
    overrides: ModelOverrides | None,
    weights_path: str | None,
    is_random: bool,
) -> tuple[str, dict[str, object]]:
    """Return the model name and the keyword arguments for `timm.create_model`."""
    repository, revision = split_revision(name)
    overlay: dict[str, object] = {}
    if weights_path:
        # Unless `source` is cleared, timm loads a repository's own weights and ignores the file.
        overlay = {"file": weights_path, "custom_load": False, "source": ""}
    configured_arguments: dict[str, float] = {}
    if os.path.isdir(name):
        source = f"local-dir:{name}"
        configured_arguments = read_model_config(Path(name)).get("model_args") or {}
    elif overrides and overrides.architecture and (weights_path or is_random):
        # The overrides define the whole architecture, so a gated repository is not accessed.
        source = overrides.architecture
        overlay["input_size"] = (3, SIZE, SIZE)
    elif "/" in repository and ":" not in repository:
        hub_id = f"{repository}@{revision}" if revision else repository
        source = f"hf-hub:{hub_id}"
        if overrides:
            configured_arguments = timm.models.load_model_config_from_hf(hub_id)[2]
    else:
        source = repository
        if revision:
            default_hub_id = getattr(timm.models.get_pretrained_cfg(source), "hf_hub_id", None)
            if not default_hub_id:
                raise FeatboostError(
                    f"timm:{source} has no repository on the hub. Check the name, or omit @{revision}."
                )
            overlay["hf_hub_id"] = f"{default_hub_id}@{revision}"
    options: dict[str, object] = {"pretrained": not is_random, "pretrained_cfg_overlay": overlay}
    if overrides:
        for key, value in overrides.arguments.items():
            if key not in configured_arguments:
                options[key] = value
        if overrides.swiglu:
            options |= {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
    return source, options


def _create_model_strictly(
    timm: ModuleType, name: str, weights_path: str | None, source: str, options: dict[str, object]
) -> torch.nn.Module:
    """timm loads with `strict=False` and discards the result, so hooks collect the unmatched keys."""
    load_results: list[tuple[list[str], list[str]]] = []
    mismatched_keys = []
    load_error = None

    def add_load_hook(parent: torch.nn.Module, *_: object) -> None:
        hooks.append(
            parent.register_load_state_dict_post_hook(lambda _, keys: load_results.append(keys))
        )

    hooks = [torch.nn.modules.module.register_module_module_registration_hook(add_load_hook)]
    try:
        body = timm.create_model(source, **options)
    except RuntimeError as error:
        load_error = error
        mismatched_keys = re.findall(r"size mismatch for (\S+):", str(error))
    finally:
        for hook in hooks:
            hook.remove()
    if load_results:
        missing_keys, unused_keys = load_results[-1]
        # Unused keys in timm's own files are intended.
        is_timm_file = not weights_path and ":" not in source
        unexpected_keys = [key for key in unused_keys if not (is_timm_file or _HEAD_KEY.match(key))]
        hint = f"Set {Option('backbone')} to the network that these weights were saved from."
        if os.path.isdir(name):
            hint = (
                "Its config.json must describe its weights. "
                "A copy of UNI or UNI2-h must be in a directory of that name."
            )
        label = f"The file of timm:{name}"
        if weights_path:
            label = f"{weights_path}, given for timm:{name},"
        check_state_dict_keys(label, missing_keys, unexpected_keys, mismatched_keys, hint)
    if load_error:
        raise load_error
    return body
