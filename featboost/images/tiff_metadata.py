"""The resolution that a TIFF file states, in microns per pixel (mpp)."""

from contextlib import suppress
from typing import Any

# A coarser value is a printer's or a screen's resolution, which some writers use by default.
PLAUSIBLE_MPP = (0.05, 20)

_MICRONS_PER_UNIT = {
    "nm": 1e-3,
    **dict.fromkeys(("µm", "μm", "um", "micron", "microns"), 1),
    "mm": 1e3,
    "cm": 1e4,
    "m": 1e6,
}
_MICRONS_PER_RESOLUTION_UNIT = {2: 25_400, 3: 1e4, 4: 1e3, 5: 1}


def is_plausible_mpp(mpp: float) -> bool:
    return PLAUSIBLE_MPP[0] <= mpp < PLAUSIBLE_MPP[1]


def read_tiff_mpp(page: Any) -> float:
    """Return the mpp of `page` from its OME-XML or its resolution tags; 0 unless it is plausible."""
    if page.is_ome and is_plausible_mpp(mpp := _parse_ome_mpp(page.description)):
        return mpp
    pixel_count, length = page.tags.valueof("XResolution", (0, 1))
    unit = _MICRONS_PER_RESOLUTION_UNIT.get(page.tags.valueof("ResolutionUnit", 2), 0)
    if page.is_imagej:
        unit_name = str(page.parent.imagej_metadata.get("unit")).replace("\\u00B5", "µ")
        unit = _MICRONS_PER_UNIT.get(unit_name, unit)
    mpp = unit * length / pixel_count if pixel_count else 0
    return mpp if is_plausible_mpp(mpp) else 0


def _parse_ome_mpp(xml: str) -> float:
    import tifffile

    # The resolution tags remain if the XML is malformed or incomplete.
    with suppress(SyntaxError, KeyError, TypeError, ValueError):
        images = tifffile.xml2dict(xml)["OME"]["Image"]
        pixels = (images[0] if isinstance(images, list) else images)["Pixels"]
        unit = _MICRONS_PER_UNIT[pixels.get("PhysicalSizeXUnit", "um")]
        return float(pixels["PhysicalSizeX"]) * unit
    return 0
