"""The scale at which a model sees slides. It is recorded or stated, and never assumed."""

from msgspec import structs

from featboost.config import PixelOptions, Recipe
from featboost.errors import FeatboostError, Option, format_list
from featboost.model.card import ModelCard
from featboost.recipes import update_recipe
from featboost.samples import Samples
from featboost.store.card import IMPORTED


def check_has_slide_scale(card: ModelCard, samples: Samples) -> None:
    """Reject slides among `samples` if the scale of the model's training images is unknown."""
    # Models of format versions 1 and 2 have no schema, and keep the scale that they assumed.
    if card.schema is None or _records_slide_scale(card):
        return
    slide_paths = samples.paths[samples.is_tile & ~samples.is_slice]
    if len(slide_paths) and card.extractors[0].network.backbone != IMPORTED:
        raise FeatboostError(
            f"{format_list(dict.fromkeys(slide_paths), 3)}: slides must be cut into tiles like the "
            "model's training images, whose scale it does not record.\n"
            f"Give those images' microns per pixel as {Option('mpp')}, and their side in pixels as "
            f"{Option('tile_size')}."
        )


def set_slide_scale(card: ModelCard, mpp: float | None, tile_size: int | None) -> ModelCard:
    """Return the card of the same model, which cuts slides into `tile_size` px tiles at `mpp`."""
    if mpp is None and tile_size is None:
        return card
    recorded = card.extractors[0].pixels
    stated = {"pixels.mpp": mpp, "pixels.tile_size": tile_size}
    changes = {key: value for key, value in stated.items() if value is not None}
    # A recipe checks the values' ranges.
    pixels = update_recipe(Recipe(pixels=recorded), changes).pixels
    scale = {"mpp": pixels.mpp, "tile_size": pixels.tile_size}
    if _records_slide_scale(card):
        if structs.replace(recorded, **scale) == recorded:
            return card
        raise FeatboostError(
            f"The model was fitted on {recorded.tile_size} px tiles at {recorded.mpp:g} µm per "
            f"pixel.\nOmit {Option('mpp')} and {Option('tile_size')}."
        )
    if mpp is None:
        raise FeatboostError(f"{Option('tile_size')} is no scale by itself. Add {Option('mpp')}.")
    extractors = tuple(
        structs.replace(extractor, pixels=structs.replace(extractor.pixels, **scale))
        for extractor in card.extractors
    )
    schema = structs.replace(
        card.training_schema, pixels=extractors[0].pixels, has_slide_scale=True
    )
    return structs.replace(card, extractors=extractors, schema=schema)


def _records_slide_scale(card: ModelCard) -> bool:
    pixels, defaults = card.extractors[0].pixels, PixelOptions()
    is_stated = (pixels.mpp, pixels.tile_size) != (defaults.mpp, defaults.tile_size)
    return is_stated or card.training_schema.has_slide_scale
