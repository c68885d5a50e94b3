"""Building a transformers network, and checking that every weight is loaded. Importing this loads torch."""

from collections.abc import Collection
from typing import TypedDict

import torch

from featboost.backbones.hub import HubNetwork, ImageTower, TransformersNetwork
from featboost.backbones.load_errors import check_state_dict_keys, translate_load_errors
from featboost.backbones.model_overrides import (
    MODEL_OVERRIDES,
    ONNX_BACKBONE,
    find_overrides,
    resolve_model_type,
    split_revision,
)
from featboost.backbones.spec import HUB
from featboost.config import Pooling
from featboost.errors import FeatboostError, Option, import_extra


class _LoadingReport(TypedDict):
    missing_keys: Collection[str]
    unexpected_keys: Collection[str]
    mismatched_keys: Collection[tuple[str, torch.Size, torch.Size]]


def build_transformers_network(name: str, weights: str, pooling: Pooling) -> HubNetwork:
    """Build an image model of the transformers library, from the hub or from a directory."""
    transformers = import_extra("transformers", "timm")
    if weights != HUB:
        raise FeatboostError(
            f"hf:{name} includes its weights. Omit {Option('weights')}; for local weights use "
            "hf:DIRECTORY."
        )
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    repository, revision = split_revision(name)
    hub_options = {"revision": revision, "trust_remote_code": False}
    offline_hint = f"pass a directory that holds it: {Option('backbone', 'hf:DIRECTORY')}"
    with translate_load_errors(f"hf:{name}", offline_hint):
        config = transformers.AutoConfig.from_pretrained(repository, **hub_options)
        model_type = resolve_model_type(config.to_dict())
        if model_type != config.model_type:
            config = transformers.CONFIG_MAPPING[model_type].from_dict(
                config.to_dict() | {"model_type": model_type}
            )
        overrides = find_overrides("hf", name) or MODEL_OVERRIDES.get(model_type)
        if not overrides and hasattr(config, "vision_config"):
            raise FeatboostError(
                f"hf:{name} is a vision-language model of type '{model_type}', and of those only "
                f"CLIP and SigLIP are supported.\nExport its image encoder for {ONNX_BACKBONE}."
            )
        processor = transformers.AutoImageProcessor.from_pretrained(repository, **hub_options)
        model_class = transformers.AutoModel
        if "CLIPVisionModelWithProjection" in (config.architectures or ()):
            model_class = transformers.CLIPVisionModelWithProjection
        body, report = model_class.from_pretrained(
            repository,
            config=config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # So that the report lists them.
            dtype=torch.float32,
            **hub_options,
        )
        _check_loading_report(name, body, report)
        has_center_crop = getattr(processor, "do_center_crop", False)
        dimensions = dict(processor.crop_size if has_center_crop else processor.size)
        size = dimensions.get("height") or dimensions["shortest_edge"]
        scaling = (overrides and overrides.scaling) or (processor.image_mean, processor.image_std)
    embedding = overrides.embedding if overrides else None
    if embedding == "pooler":
        body = ImageTower(body)
    return TransformersNetwork(body, size, scaling, pooling, embedding)


def _check_loading_report(name: str, body: torch.nn.Module, report: _LoadingReport) -> None:
    # A classifier's file has no pooler, and a transformer's embedding does not use one.
    pooler_keys = {key for key in report["missing_keys"] if key.startswith("pooler.")}
    for key in pooler_keys:
        # Random values would give each build a different `weights_id`.
        torch.nn.init.zeros_(body.get_parameter(key))
    body_prefixes = {body.base_model_prefix, *dict(body.named_children())}
    # A head's keys have a prefix of their own.
    unexpected_keys = [
        key
        for key in report["unexpected_keys"]
        if key.partition(".")[0] in (*body_prefixes, key) and not key.endswith("mask_token")
    ]
    check_state_dict_keys(
        f"The file of hf:{name}",
        [key for key in report["missing_keys"] if key not in pooler_keys],
        unexpected_keys,
        [key for key, *_ in report["mismatched_keys"]],
        "Its config.json must describe its weights. If it needs custom code, export it for "
        f"{ONNX_BACKBONE}.",
    )
