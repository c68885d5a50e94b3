"""Encodes images for pages, with and without heat maps."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from featboost.images.arrays import Pixels, import_opencv
from featboost.report.legend import load_font
from featboost.system import write_atomically

# A line under a figure: the colour of its key, if it has one, and its text.
type CaptionLine = tuple[str | tuple[int, int, int] | None, str]

POSITIVE_COLOUR = (240, 90, 0)
NEGATIVE_COLOUR = (0, 114, 220)
_MARGIN = 14
_LINE_HEIGHT = 22
_FONT_SIZE = 14
_OPACITY = 0.7
_LAYER_SIZE = 56


def encode_data_uri(content: bytes, subtype: str) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def encode_jpeg_uri(pixels: Pixels, quality: int = 88) -> str:
    """Return an image as a JPEG data URI."""
    import simplejpeg

    return encode_data_uri(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality), "jpeg")


def shrink_image(pixels: Pixels, max_edge_length: int) -> Pixels:
    """Downscale an image, with its aspect ratio, so that no edge exceeds `max_edge_length`."""
    cv2 = import_opencv()
    scale = min(max_edge_length / max(pixels.shape), 1)
    size = [max(round(length * scale), 1) for length in pixels.shape[1::-1]]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def overlay_heatmap(pixels: Pixels, heatmap: NDArray[np.floating]) -> Pixels:
    """Draw positive evidence in orange and negative in blue, scaled to the map's maximum."""
    return blend_colours(pixels, *_compute_heatmap_colours(heatmap, pixels.shape[1::-1]))


def encode_heatmap_layer(heatmap: NDArray[np.floating]) -> str:
    """Return the colours of `overlay_heatmap` as a small transparent PNG, which a page scales."""
    from PIL import Image

    colours, strength = _compute_heatmap_colours(heatmap, (_LAYER_SIZE, _LAYER_SIZE))
    layer = np.dstack([colours, np.rint(255 * _OPACITY * strength)]).astype(np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(layer).save(buffer, "PNG")
    return encode_data_uri(buffer.getvalue(), "png")


def blend_colours(
    pixels: Pixels, colours: NDArray[np.number], strength: NDArray[np.floating]
) -> Pixels:
    """Blend `colours` over the image in greyscale, since a stain's hues would read as evidence."""
    cv2 = import_opencv()
    grey = 64 + 0.75 * cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None].astype(np.float32)
    return np.rint(grey + _OPACITY * strength[..., None] * (colours - grey)).astype(np.uint8)


def write_panel_figure(path: Path, panels: Sequence[Pixels], lines: Sequence[CaptionLine]) -> None:
    """Write a PNG of `panels` side by side, above the caption `lines`."""
    from PIL import Image, ImageDraw

    lines = [*lines, (None, "For research use only.")]
    font = load_font(_FONT_SIZE)
    panels_width = sum(panel.shape[1] + _MARGIN for panel in panels) + _MARGIN
    text_width = max(int(font.getlength(text)) for _, text in lines) + _LINE_HEIGHT + 2 * _MARGIN
    caption_top = max(len(panel) for panel in panels) + 2 * _MARGIN
    height = caption_top + _LINE_HEIGHT * len(lines) + _MARGIN // 2
    canvas = Image.new("RGB", (max(panels_width, text_width), height), "white")
    left = _MARGIN
    for panel in panels:
        canvas.paste(Image.fromarray(panel), (left, _MARGIN))
        left += panel.shape[1] + _MARGIN
    draw = ImageDraw.Draw(canvas)
    for index, (key_colour, text) in enumerate(lines):
        x = _MARGIN
        y = caption_top + index * _LINE_HEIGHT
        if key_colour:
            draw.rectangle((x, y + 1, x + _FONT_SIZE, y + 1 + _FONT_SIZE), key_colour)
            x += _LINE_HEIGHT
        draw.text((x, y), text, "#1b2430", font)
    with write_atomically(path) as temporary_path:
        canvas.save(temporary_path, "PNG", compress_level=3)


def _compute_heatmap_colours(
    heatmap: NDArray[np.floating], size: Sequence[int]
) -> tuple[NDArray[np.integer], NDArray[np.floating]]:
    heatmap = np.nan_to_num(np.asarray(heatmap, np.float32), posinf=0, neginf=0)
    # The floor prevents rounding noise from being scaled up into a pattern.
    heatmap = heatmap / max(float(np.abs(heatmap).max()), 1e-6)
    cv2 = import_opencv()
    resized = cv2.resize(heatmap, size, interpolation=cv2.INTER_CUBIC).clip(-1, 1)
    return np.where(resized[..., None] >= 0, POSITIVE_COLOUR, NEGATIVE_COLOUR), np.abs(resized)
