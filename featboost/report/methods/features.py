"""The Methods' paragraph on preprocessing and the network."""

from collections.abc import Iterator

from featboost.config import PRESET_BACKBONES
from featboost.evaluation.results import Evaluation, ExtractorMetadata
from featboost.images import get_decoder_profile
from featboost.report.formatting import format_backbone_name, is_untrained
from featboost.store.card import IMPORTED, UNKNOWN

_POOLINGS = {
    "multiscale": ", pooled at several depths",
    "cut": ", pooled at several depths before its last stage",
}
_STAIN_CITATIONS = {"macenko": "Macenko et al. 2009", "reinhard": "Reinhard et al. 2001"}
_DEFAULT_PRETRAINING = (
    "pretrained without labels, on generated images and public-domain photographs, to reproduce "
    "the feature maps of DINOv2 (Oquab et al. 2023), MobileNetV3 and ResNet-18"
)


def describe_features(metrics: Evaluation) -> Iterator[str]:
    instance = (metrics.bags.parts if metrics.bags else metrics.unit).removesuffix("s")
    for extractor in metrics.extractors:
        if extractor.backbone == IMPORTED:
            origin = "" if extractor.weights == UNKNOWN else f" ({extractor.weights})"
            yield (
                f"For each {instance}, {extractor.n_features:,} features were imported from "
                f"another tool{origin}."
            )
            continue
        if instance == "tile":
            yield f"Slides were cut into {extractor.tile_size} px tiles of tissue at {extractor.mpp} µm/px."
            has_filter = get_decoder_profile(extractor.decoder).excludes_artifacts
            if has_filter and not extractor.keep_artifacts:
                yield "Tiles with pen marks or blur were excluded."
            if metrics.schema and metrics.schema.has_annotated_regions:
                yield "Only tiles within the annotated regions were used."
        if extractor.mask_column and instance == "slice":
            yield "Only slices that intersected the segmentation mask were used."
        elif extractor.mask_column:
            yield "Each image was set to black outside its mask, and cut to the mask's bounding box."
        yield _describe_preprocessing(extractor, instance)
        yield metrics.training.methods if metrics.training else _describe_network(extractor)
    if len(metrics.extractors) > 1:
        yield "These features were concatenated."


def _describe_preprocessing(extractor: ExtractorMetadata, instance: str) -> str:
    window = extractor.window or extractor.ct_window
    windowing = f" with the intensity window {window}" if window else ""
    sentence = (
        f"Each {instance} was converted to 8-bit RGB{windowing} and resized, without cropping, to "
        f"{extractor.size} × {extractor.size} px"
    )
    if extractor.stain:
        sentence += f", and its stain was normalised ({_STAIN_CITATIONS[extractor.stain]})"
    return f"{sentence}."


def _describe_network(extractor: ExtractorMetadata) -> str:
    name = format_backbone_name(extractor)
    size = f"{extractor.parameters / 1e6:.1f} million parameters"
    if extractor.parameters < 100_000:
        size = f"{extractor.parameters:,} parameters"
    if extractor.backbone == PRESET_BACKBONES["accurate"]:
        network = f"a concatenation of two networks ({size})"
    elif name.startswith("proposed"):
        network = f"featboost's convolutional network ('{name}', {size})"
    else:
        network = f"the network {name} ({size})"
    views = (
        f" and averaged over {extractor.views} flipped or rotated views"
        if extractor.views > 1
        else ""
    )
    return (
        f"Features were extracted with {network}, {_describe_pretraining(extractor)}. Its weights "
        f"were frozen, and it gave {extractor.n_features:,} features"
        f"{_POOLINGS.get(extractor.pooling, '')}{views}."
    )


def _describe_pretraining(extractor: ExtractorMetadata) -> str:
    if is_untrained(extractor):
        return "whose weights were not learned from data"
    if extractor.weights == "built-in" and extractor.backbone == "proposed":
        return _DEFAULT_PRETRAINING
    if extractor.weights == "imagenet":
        return "pretrained on ImageNet"
    if extractor.weights != "hub":
        return "with weights that we supplied"
    if extractor.backbone == PRESET_BACKBONES["accurate"]:
        return (
            "ResNet-50, pretrained on ImageNet, and DINOv2-small, a vision transformer pretrained "
            "by self-supervision (Oquab et al. 2023)"
        )
    if "dinov2" in extractor.backbone.lower() and "+" not in extractor.backbone:
        return "a vision transformer pretrained by self-supervision (Oquab et al. 2023)"
    return "with its published pretrained weights"
