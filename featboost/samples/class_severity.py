"""Which class is positive and which is healthy, inferred from whole class names."""

import re
from collections.abc import Sequence
from enum import IntEnum


class Severity(IntEnum):
    """What a class name states, in increasing order of disease."""

    HEALTHY = 0
    BENIGN = 1
    LOW_RISK = 2  # The reference class of a biomarker or a grade; it is still a diagnosis.
    UNKNOWN = 3
    DIAGNOSIS = 4  # One disease among others.
    POSITIVE = 5


_NAMES = {
    Severity.HEALTHY: "n normal healthy control controls ctrl neg negative no none false absent 0 - "
    "unremarkable background normaltissue healthytissue healthycontrol normalcontrol "
    "solidtissuenormal adjacentnormal",
    Severity.BENIGN: "benign",
    Severity.LOW_RISK: "low lowgrade lowrisk lgg nevus naevus nevi nv mild indolent wt wild "
    "wildtype mss intact good alive",
    Severity.DIAGNOSIS: "carcinoma adenocarcinoma melanoma mel pneumonia covid covid19 tuberculosis "
    "tb glaucoma cataract gbm invasive",
    Severity.POSITIVE: "pos positive y yes true present 1 + tumor tumour tumors tumours cancer "
    "cancerous malignant malign malignancy metastasis metastatic abnormal infected parasitized "
    "parasitised disease diseased sick pathological pathology finding findings fracture fractured "
    "lesion high highgrade highrisk hgg msi msih mutant mutated mut case cases affected demented "
    "dead",
}
_SEVERITIES = {name: severity for severity, names in _NAMES.items() for name in names.split()}
# The negation of these is healthy. That of "invasive" or "metastatic" is another diagnosis.
_DISEASE_TERMS = re.compile(
    r"tumou?rs?|cancer(ous)?|malignan(t|cy)|infected|diseased?|pathology|findings?|fractured?"
    r"|lesions?|affected|demented|neoplastic|abnormality"
)
_NEGATION_PREFIXES = ("no", "non", "not", "un", "without")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[+-]$|\d+")


def get_severity(class_name: str) -> Severity:
    """Return the severity of the whole of `class_name`: "clear_cell" is `Severity.UNKNOWN`."""
    key = _normalize_name(class_name)
    if key in _SEVERITIES:
        return _SEVERITIES[key]
    negated_names = _list_negated_names(key)
    if any(map(_DISEASE_TERMS.fullmatch, negated_names)):
        return Severity.HEALTHY
    if negated_names & {"normal", "healthy"}:
        return Severity.POSITIVE
    return Severity.UNKNOWN


def has_class_word(name: str) -> bool:
    """Return whether a directory name has a word that is typical of class names."""
    words = [word for word in _WORD.findall(name) if not word.isdigit()]
    return any(get_severity(word) is not Severity.UNKNOWN for word in words)


def infer_positive_class(classes: Sequence[str]) -> tuple[str, bool]:
    """Return the positive one of two sorted classes, and whether the choice is only a guess."""
    for name, other_name in (classes, classes[::-1]):
        if _normalize_name(name) in _list_negated_names(_normalize_name(other_name)):
            return (other_name if get_severity(name) < Severity.UNKNOWN else name), False
    first, second = map(get_severity, classes)
    if first == second == Severity.UNKNOWN:
        first, second = map(get_severity, _strip_common_words(classes))
    is_guess = first == second or {first, second} == {Severity.UNKNOWN, Severity.DIAGNOSIS}
    return classes[first <= second], is_guess


def find_negative_class(classes: Sequence[str]) -> str | None:
    """Return the only class whose whole name means healthy (or else benign), if there is one."""
    keys = set(map(_normalize_name, classes))
    severities = {name: get_severity(name) for name in classes}
    for name in classes:
        key = _normalize_name(name)
        if key.startswith("no") and key[2:] in keys and severities[name] is Severity.UNKNOWN:
            severities[name] = Severity.HEALTHY  # "no_polyp" beside "polyp".
        elif key == "0" and keys != {"0", "1"}:
            severities[name] = Severity.UNKNOWN  # One of several numbered subtypes.
    lowest = min(severities.values(), default=Severity.UNKNOWN)
    candidates = [name for name, severity in severities.items() if severity == lowest]
    return candidates[0] if lowest <= Severity.BENIGN and len(candidates) == 1 else None


def _normalize_name(class_name: str) -> str:
    """Return the letters and digits of `class_name`, and a final sign as in "ER+"."""
    return re.sub(r"(?![+-]$)[\W_]", "", class_name).casefold()


def _list_negated_names(key: str) -> set[str]:
    """Return each name that `key` may negate: "notumor" negates "tumor" or "umor"."""
    names = {key.removeprefix(prefix) for prefix in _NEGATION_PREFIXES}
    return (names | {key.removesuffix("free")}) - {key}


def _strip_common_words(classes: Sequence[str]) -> list[str]:
    """Return what distinguishes two names: "aca" and "n" for "lung_aca" and "lung_n"."""
    word_lists = [[word.casefold() for word in _WORD.findall(name)] for name in classes]
    common_words = set(word_lists[0]) & set(word_lists[1])
    return ["".join(word for word in words if word not in common_words) for words in word_lists]
