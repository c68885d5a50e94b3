"""Volumes that consist of two files: .img with .hdr, and .mhd or .nhdr with a data file."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

_PAIR = re.compile(r"(?i)(.*\.)(hdr|img)(\.gz)?", re.DOTALL)
_TWO_FILE_SUFFIXES = (".img", ".img.gz", ".hdr", ".hdr.gz", ".mhd", ".nhdr", ".mha", ".nrrd")
_MAX_LINE_BYTES = 2**20


class TextHeader(NamedTuple):
    """The header of a NRRD or MetaImage file.

    `fields` has lower-case keys without spaces. `data_file` is as written, and None if the data
    follow the header, at the offset `length`.
    """

    fields: dict[str, str]
    data_file: str | None
    length: int


def read_text_header(file: str) -> TextHeader:
    """Read the fields of a NRRD or MetaImage header, of which ITK exposes only some."""
    fields: dict[str, str] = {}
    with open(file, "rb") as stream:
        is_nrrd = stream.read(4) == b"NRRD"
        stream.seek(0)
        while "elementdatafile" not in fields and (line := stream.readline(_MAX_LINE_BYTES)):
            if b"\0" in line or (is_nrrd and not line.strip()):
                break
            key, _, value = os.fsdecode(line).partition(":" if is_nrrd else "=")
            fields[key.replace(" ", "").lower()] = value.strip()
        data_file = fields.get("datafile" if is_nrrd else "elementdatafile")
        is_attached = not data_file or data_file.upper() == "LOCAL"
        return TextHeader(fields, None if is_attached else data_file, stream.tell())


def find_pair_partner(file: str) -> str | None:
    """Return the existing .hdr of an .img file, or the reverse."""
    match = _PAIR.fullmatch(file)
    if match is None:
        return None
    stem, extension, compression = match.groups("")
    partner = "img" if extension.lower() == "hdr" else "hdr"
    partner = stem + (partner.upper() if extension.isupper() else partner)
    return next(filter(os.path.isfile, (partner + compression, partner, f"{partner}.gz")), None)


def find_companion_file(file: str) -> str | None:
    """Return the existing second file of the volume `file`, or None if it has none."""
    if not file.lower().endswith(_TWO_FILE_SUFFIXES):
        return None
    if _PAIR.fullmatch(file):
        return find_pair_partner(file)
    with suppress(OSError, ValueError):
        if data_file := read_text_header(file).data_file:
            companion = os.path.normpath(os.path.join(os.path.dirname(file), data_file))
            return companion if os.path.isfile(companion) else None
    return None
