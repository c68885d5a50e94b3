"""The colours and names under which classes are drawn."""

import functools
import unicodedata
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.ImageFont import FreeTypeFont

# Okabe and Ito's colours, which colour-blind readers can distinguish, and four more.
COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9"),
    *("#d55e00", "#332288", "#999933", "#882255", "#e5d52e"),
)
_MAX_NAME_LENGTH = 24


def get_class_colour(class_index: int) -> str:
    return COLOURS[class_index % len(COLOURS)]


def abbreviate_class_names(classes: Sequence[str]) -> list[str]:
    """Return names that fit in a figure. If any is too long or not drawable, all are numbered."""
    names = [abbreviate_name(name) for name in classes]
    if names == list(classes):
        return names
    return [
        f"{number}. {name}" if name else f"Class {number}" for number, name in enumerate(names, 1)
    ]


def abbreviate_name(name: str) -> str:
    """Return `name` truncated to fit in a figure, or "" if the font cannot draw it."""
    if not _is_drawable(name):
        return ""
    # Long names often share a prefix, so the suffix is retained too.
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 9]}…{name[-6:]}"


@functools.cache
def load_font(size: int) -> FreeTypeFont:
    """Load matplotlib's font for Pillow without importing matplotlib, which takes 0.5 s."""
    from PIL import ImageFont

    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


def _is_drawable(name: str) -> bool:
    if name.isascii() or not name.isprintable():
        return name.isprintable()
    missing_glyph = bytes(load_font(12).getmask("\uffff"))
    # The font has right-to-left scripts, but not every build shapes and orders them.
    return all(
        unicodedata.bidirectional(character) not in ("R", "AL")
        and bytes(load_font(12).getmask(character)) != missing_glyph
        for character in set(name)
    )
