"""Matching the column names in options to the headers of a table."""

import re
from collections.abc import Collection, Iterable

from featboost.samples.normalization import normalize_key

_ID_SUFFIX = r"-?(id|identifier|barcode|no|nr|number|code|#)"
# Patterns of `normalize_header` keys, in order of precedence. A bare "case" may be a label.
PATIENT_HEADERS = (
    f"(bcr)?patient({_ID_SUFFIX})?",
    f"(subject|participant)({_ID_SUFFIX})?",
    "(cases?)?submitterid",
    f"(cases)?case{_ID_SUFFIX}",
    "(patient|subject|participant|case)-?name",
)
RECORD_NUMBER_COLUMNS = ("mrn", "medical_record_number", "pid", "pat_id", "donor_id")
# These join a patient table if their values are the images' ids.
PATIENT_KEY_HEADERS = ("mrn|medicalrecordnumber|pid|patid|id|case|barcode|donor(id)?",)
FILE_HEADERS = ("file-?(name|path)?", f"slide({_ID_SUFFIX}|-?name)?")

# The GDC prefixes each header with its entity, as in "demographic.days_to_death".
_GDC_ENTITY = re.compile(
    r"^(cases|demographic|diagnoses|exposures|follow_ups|project|treatments)\."
)


def normalize_header(header: str) -> str:
    """Return a key that ignores case, whitespace, underscores and dots."""
    return normalize_key(header).replace("_", "").replace(".", "")


def strip_entity_prefix(header: str) -> str:
    """Return `normalize_header` of `header` without the prefix of a GDC entity."""
    return normalize_header(_GDC_ENTITY.sub("", normalize_key(header)))


def match_headers(name: str, headers: Collection[str]) -> list[str]:
    """Return the headers that match `name` most closely. More than one means it is ambiguous."""
    for normalize in (normalize_key, normalize_header, strip_entity_prefix):
        key = normalize(name)
        if key and (matches := [header for header in headers if normalize(header) == key]):
            return matches
    return []


def match_header_patterns(patterns: Iterable[str], headers: Collection[str]) -> list[str]:
    """Return the headers that match any of `patterns`, in the order of the patterns."""
    keys = [(header, normalize_header(header)) for header in headers]
    return [header for pattern in patterns for header, key in keys if re.fullmatch(pattern, key)]


def split_label_column(label_column: str, headers: Collection[str] = ()) -> list[str]:
    """Return the names in "a|b", unless one of `headers` is itself called that."""
    if match_headers(label_column, headers):
        return [label_column]
    return [name.strip() for name in label_column.split("|")]


def is_same_column(label_column: str, other: str | None) -> bool:
    """Return whether two values of `label_column` name the same columns."""
    if other is None:
        return False
    return list(map(strip_entity_prefix, split_label_column(label_column))) == list(
        map(strip_entity_prefix, split_label_column(other))
    )
