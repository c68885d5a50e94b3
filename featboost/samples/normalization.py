"""Normalization of labels, ids, split names and missing values as users type them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from featboost.errors import FeatboostError, format_list

# The markers of R, pandas, Excel, SQL, Stata, SAS, the GDC and TCGA, without spaces or brackets.
MISSING_MARKERS = frozenset(
    {"", ".", "?", "--", "---", "'--", "na", "n/a", "n.a", "n.a.", "<na>", "nan", "null", "\\n"}
    | {"#n/a", "#value!", "#ref!", "#div/0!", "#num!", "#name?", "#null!"}
    | {"missing", "unknown", "nodata", "discrepancy", "notallowedtocollect", "notapplicable"}
    | {"notassessed", "notavailable", "notevaluated", "notknown", "notrecorded", "notreported"}
)
DASHES = frozenset("-–—−")

_INVISIBLE_CHARACTERS = str.maketrans("\u00a0\u202f", "  ", "\0\u200b\ufeff")
_FULL_WIDTH_FORMS = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_MARKER_PUNCTUATION = str.maketrans("", "", "[]()_")
_SPLIT_NAME = re.compile(
    r"(?:(?P<train>train|training)|(?P<valid>val|valid|validation|validate|dev)"
    r"|(?P<test>test|testing|hold[-_ ]?out))(?:[-_ ]?(?:set|data|images))?",
    re.IGNORECASE,
)
_WHOLE_NUMBER = re.compile(r"\A(-?\d+)[.,]0{1,2}\Z")
_THOUSANDS_GROUP = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_ID_SEPARATORS = str.maketrans(dict.fromkeys("_‐‑–—−", "-"))
_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
_PLACEHOLDER_ID = re.compile(
    r"[\W_]*|[\W_]*(anon|anonymous|anonymi[sz]ed|de-?identified|unknown|unk|none|removed|redacted"
    r"|no_?id|no_?name|x{3,}|patient|patient_?id|id)([\W_]*(patient)?[\W_]*(id)?)[\W_]*"
)


def normalize_text(text: str) -> str:
    """Return `text` in Unicode NFC, without invisible characters or outer whitespace."""
    if text.isascii():
        return text.replace("\0", "").strip()
    return unicodedata.normalize("NFC", text.translate(_INVISIBLE_CHARACTERS).strip())


def normalize_key(text: str) -> str:
    """Return a key that is equal for strings that differ only in case or whitespace."""
    return "".join(normalize_text(text).casefold().split())


def normalize_width(text: str) -> str:
    """Return `text` with ASCII in place of the full-width forms of East Asian keyboards."""
    return text if text.isascii() else text.translate(_FULL_WIDTH_FORMS)


def normalize_spelling(patient_id: str) -> str:
    """Return a key that ignores only case, whitespace and a spreadsheet's trailing `.0`."""
    return _WHOLE_NUMBER.sub(r"\1", normalize_key(patient_id))


@lru_cache(maxsize=2**16)
def normalize_id(patient_id: str) -> str:
    """Return the key by which ids of tables, directories, file names and DICOM are compared.

    Besides case and whitespace, it ignores leading zeros and the difference between `-` and `_`.

    Examples
    --------
    >>> normalize_id("P_007"), normalize_id("p-7")
    ('p-7', 'p-7')
    """
    spelling = normalize_spelling(normalize_width(patient_id))
    return _LEADING_ZEROS.sub("", spelling.translate(_ID_SEPARATORS))


def is_missing(cell: str) -> bool:
    """Return whether `cell` is a missing-value marker. This one list serves every column."""
    return normalize_key(cell).translate(_MARKER_PUNCTUATION) in MISSING_MARKERS


def normalize_label(label: str) -> str:
    """Return the class name of `label`: "1" for "1.0", and "" for a missing value."""
    return "" if is_missing(label) else _WHOLE_NUMBER.sub(r"\1", normalize_text(label))


def normalize_column(cells: Iterable[str]) -> dict[str, str]:
    """Return the normalized value of each distinct cell of a column, or "" if it is missing.

    A single dash is missing unless the column also has plus signs, as a test result does.
    """
    values = {cell: normalize_label(cell) for cell in set(cells)}
    if any(map(_THOUSANDS_GROUP.fullmatch, values.values())):
        # "950,0" may be the only evidence that "1.200" in the same column means 1200.
        values = {cell: value and normalize_text(cell) for cell, value in values.items()}
    if any(set(value) == {"+"} for value in values.values()):
        return values
    return {cell: "" if value in DASHES else value for cell, value in values.items()}


def parse_labels(labels: Sequence[str], source: str) -> list[str]:
    """Return the class name of each label, and reject names that differ only in case or spaces."""
    class_names = normalize_column(labels)
    spellings = defaultdict(list)
    for name in sorted(set(class_names.values())):
        spellings[normalize_key(name)].append(repr(name))
    if conflicts := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        raise FeatboostError(
            f"{source} has labels that differ only in case or spaces: {format_list(conflicts)}.\n"
            "Spell each class one way, or give different classes distinct names."
        )
    return [class_names[label] for label in labels]


def is_placeholder(patient_id: str) -> bool:
    """Return whether `patient_id` only states that the patient is unknown."""
    return is_missing(patient_id) or bool(_PLACEHOLDER_ID.fullmatch(normalize_key(patient_id)))


def parse_group_ids(group_ids: Sequence[str]) -> list[str]:
    """Return the ids as typed, with "" for each placeholder."""
    placeholders = set(filter(is_placeholder, set(group_ids)))
    return ["" if group_id in placeholders else group_id for group_id in group_ids]


def check_id_spellings(patient_ids: Iterable[str], labels: Iterable[str], source: str) -> None:
    """Reject ids such as "007" and "7" that share no label, since they may be two patients."""
    labels_by_id: dict[str, set[str]] = defaultdict(set)
    for patient_id, label in set(zip(patient_ids, labels, strict=True)):
        if patient_id and label:
            labels_by_id[patient_id].add(label)
    first_ids: dict[str, str] = {}
    for patient_id in sorted(labels_by_id):
        first_id = first_ids.setdefault(normalize_id(patient_id), patient_id)
        is_disjoint = labels_by_id[first_id].isdisjoint(labels_by_id[patient_id])
        if is_disjoint and normalize_spelling(first_id) != normalize_spelling(patient_id):
            raise make_ambiguous_id_error(source, (first_id, patient_id))


def make_ambiguous_id_error(source: str, patient_ids: Iterable[str]) -> FeatboostError:
    """Return the error for distinct `patient_ids` of `source` that have one normalized form."""
    return FeatboostError(
        f"{source} has the ids {' and '.join(map(repr, patient_ids))}, which differ only in leading "
        "zeros or in '-' against '_', and may be one patient or two.\n"
        "Spell one patient's id one way, and give different patients distinct ids."
    )


def parse_split(name: str) -> str | None:
    """Return "train", "valid" or "test", or None if `name` is not the name of a split."""
    match = _SPLIT_NAME.fullmatch(name.strip())
    return match.lastgroup if match else None


def fill_training_split(splits: list[str]) -> list[str]:
    """Assign the unmarked rows to "train" if only held-out rows are marked."""
    split_names = set(splits)
    if "train" in split_names or len(split_names) < 2:
        return splits
    return [split or "train" for split in splits]


def format_duplicate_group(number: int) -> str:
    """Return the group id that `audit` writes for a set of near-duplicates."""
    return f"picture-{number}"


def is_duplicate_group(group_id: str) -> bool:
    """Return whether `group_id` names a set of near-duplicates, and therefore no patient."""
    return re.fullmatch(r"picture-\d+", group_id) is not None
