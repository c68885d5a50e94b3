"""A fast parser for uncompressed DICOM. pydicom takes as long per slice as the network does."""

import functools
import struct
from collections.abc import Container
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydicom import Dataset

PIXEL_DATA = 0x7FE00010
_TRANSFER_SYNTAX = 0x00020010
_END_OF_SEQUENCE = 0xFFFEE0DD
_UNDEFINED_LENGTH = 0xFFFFFFFF
_IMPLICIT, _EXPLICIT = b"1.2.840.10008.1.2", b"1.2.840.10008.1.2.1"
_LONG_VRS = frozenset(b"OB OD OF OL OV OW SQ SV UC UN UR UT UV".split())
_unpack_header = struct.Struct("<HH2sH").unpack_from
_unpack_length = struct.Struct("<I").unpack_from

# A tag, its value representation (None if implicit) and its value.
type Element = tuple[int, bytes | None, bytes]


def parse_uncompressed_elements(
    data: bytes, requested_tags: Container[int], stop_tag: int
) -> tuple[tuple[Element, ...], memoryview] | None:
    """Return the requested top-level elements before `stop_tag`, and the value of `stop_tag`.

    The value is empty if the file lacks that tag. The result is None unless the file is
    uncompressed, little-endian and well formed up to there; pydicom reads all other files.
    """
    if data[128:132] != b"DICM":
        return None
    elements: list[Element] = []
    offset = 132
    depth = 0
    syntax = b""
    while offset + 12 <= len(data):
        group, element, vr, length = _unpack_header(data, offset)
        tag = group << 16 | element
        offset += 8
        if group != 2 and syntax != _EXPLICIT and syntax != _IMPLICIT:
            return None
        if group == 0xFFFE or (group != 2 and syntax == _IMPLICIT):
            vr = None
            (length,) = _unpack_length(data, offset - 4)
        elif vr in _LONG_VRS:
            (length,) = _unpack_length(data, offset)
            offset += 4
        elif not vr.isupper():
            return None
        if not depth and tag >= stop_tag:
            end = offset + length if tag == stop_tag else offset
            return tuple(elements), memoryview(data)[offset:end]
        if length == _UNDEFINED_LENGTH:
            if vr == b"UN" or (not depth and tag in requested_tags):
                return None
            if group != 0xFFFE:
                depth += 1
            continue
        if tag == _END_OF_SEQUENCE:
            depth -= 1
        elif tag == _TRANSFER_SYNTAX:
            syntax = data[offset : offset + length].rstrip(b"\0 ")
        elif tag in requested_tags and not depth:
            elements.append((tag, vr, data[offset : offset + length]))
        offset += length
    return None


def build_dataset(elements: tuple[Element, ...]) -> Dataset:
    """Wrap `elements` in a pydicom dataset, which converts each value on first access."""
    from pydicom import Dataset
    from pydicom.dataelem import RawDataElement
    from pydicom.tag import BaseTag

    raw_elements = (
        RawDataElement(
            BaseTag(tag), vr.decode() if vr else None, len(value), value, 0, not vr, True
        )
        for tag, vr, value in elements
    )
    dataset = Dataset({element.tag: element for element in raw_elements})
    dataset.set_original_encoding(any(not vr for _, vr, _ in elements), True)
    return dataset


# The slices of a series share their display elements, so those are converted once.
build_cached_dataset = functools.lru_cache(maxsize=16)(build_dataset)
