"""Parsing of numeric columns. All cells of a column are read in one number format."""

import re
from collections.abc import Collection, Iterable, Mapping
from statistics import median
from typing import NamedTuple

from featboost.errors import FeatboostError, format_list
from featboost.samples.normalization import DASHES, is_missing, normalize_key, normalize_width

# A column with more distinct numbers than this holds measurements, not class names or levels.
MAX_NUMERIC_LEVELS = 12

# These can be levels of a categorical column, but state "no value" in a numeric one.
_NULL_LEVELS = DASHES | {"none", "nd"}
_SIGN_AND_GROUPING = str.maketrans({"−": "-", "–": "-", "’": "'"})
_SWISS_THOUSANDS = re.compile(r"(?<=\d)'(?=\d{3})")
# A number with a bound or a unit, such as ">10", "90+" or "3 mm". "4a" and "3+" are levels.
_QUALIFIED_NUMBER = re.compile(
    r"([<>≤≥~≈]=?|ca\.?|approx\.?)[-+]?[\d.,]*\d[^\W\d]*%?|[-+]?[\d.,]*\d(%|[^\W\d]{2,}.*)|\d\d+\+"
)


class _NumberFormat(NamedTuple):
    decimal_mark: str
    thousands_mark: str
    pattern: re.Pattern[str]

    def parse(self, texts: Mapping[str, str]) -> dict[str, float]:
        """Return the value of each cell whose text is valid in this format."""
        return {
            cell: float(text.replace(self.thousands_mark, "").replace(self.decimal_mark, "."))
            for cell, text in texts.items()
            if self.pattern.fullmatch(text)
        }


def _make_format(decimal_mark: str, thousands_mark: str) -> _NumberFormat:
    integer = rf"(\d+|[1-9]\d{{0,2}}([{thousands_mark}]\d{{3}})+)"
    mantissa = rf"({integer}([{decimal_mark}]\d*)?|[{decimal_mark}]\d+)"
    pattern = re.compile(rf"[-+]?{mantissa}(e[-+]?\d{{1,2}})?")
    return _NumberFormat(decimal_mark, thousands_mark, pattern)


_DECIMAL_POINT = _make_format(".", ",")
_DECIMAL_COMMA = _make_format(",", ".")


def find_numbers(cells: Iterable[str]) -> dict[str, float]:
    """Return the value of each cell that is a number, in the format that fits the most cells."""
    texts = _normalize_cells(cells)
    return max(_DECIMAL_POINT.parse(texts), _DECIMAL_COMMA.parse(texts), key=len)


def parse_numbers(cells: Iterable[str], description: str) -> dict[str, float]:
    """Return the value of each cell that is not missing.

    Parameters
    ----------
    cells : iterable of str
        The cells of one column.
    description : str
        The column's name in error messages.

    Returns
    -------
    dict of str to float

    Examples
    --------
    >>> parse_numbers(["950,5", "1.200", "NA"], "volume")["1.200"]
    1200.0
    """
    texts = _normalize_cells(cells)
    point_values = _DECIMAL_POINT.parse(texts)
    comma_values = _DECIMAL_COMMA.parse(texts)
    if invalid_cells := sorted(texts.keys() - point_values.keys() - comma_values.keys()):
        raise FeatboostError(
            f"{description} holds text that is not a number: "
            f"{format_list(map(repr, invalid_cells), 5)}.\n"
            "Write plain numbers without units or bounds, and leave a cell empty if it is unknown."
        )
    if len(point_values) < len(texts):
        if len(comma_values) == len(texts):
            return comma_values
        raise FeatboostError(
            f"{description} mixes two number formats: '{min(texts.keys() - comma_values.keys())}' "
            f"and '{min(texts.keys() - point_values.keys())}'.\n"
            "Write all numbers with a decimal point, or all with a decimal comma."
        )
    if len(comma_values) == len(texts):
        _check_unambiguous(point_values, comma_values, description)
    return point_values


def parse_numeric_column(cells: Collection[str], description: str) -> dict[str, float] | None:
    """Return `parse_numbers` of a numeric column, or None if the column is categorical.

    A few cells of text among numbers are input errors, so they do not make a column categorical.
    """
    texts = _normalize_cells(cells)
    numbers = _find_numeric_cells(texts)
    qualified_count = sum(1 for text in texts.values() if _QUALIFIED_NUMBER.fullmatch(text))
    has_many_values = len(numbers) + qualified_count > MAX_NUMERIC_LEVELS
    # With no number at all, "none" and "-" are levels.
    is_all_numbers = len(numbers) == len(texts) and (bool(numbers) or all(map(is_missing, cells)))
    if is_all_numbers or has_many_values or find_stray_cells(cells):
        return parse_numbers(cells, description)
    return None


def find_stray_cells(cells: Iterable[str]) -> list[str]:
    """Return the cells such as ">10" or "3 mm", if most distinct cells are plain numbers."""
    texts = _normalize_cells(cells)
    if 2 * len(_find_numeric_cells(texts)) <= len(texts):
        return []
    return sorted(cell for cell, text in texts.items() if _QUALIFIED_NUMBER.fullmatch(text))


def is_missing_number(cell: str) -> bool:
    """Return whether `cell` has no value in a column of numbers or events."""
    return is_missing(cell) or normalize_key(cell) in _NULL_LEVELS


def _find_numeric_cells(texts: Mapping[str, str]) -> set[str]:
    return _DECIMAL_POINT.parse(texts).keys() | _DECIMAL_COMMA.parse(texts).keys()


def _check_unambiguous(
    point_values: Mapping[str, float], comma_values: Mapping[str, float], description: str
) -> None:
    """Reject a column that is valid in both formats, unless its points are plausibly decimal."""
    ambiguous = {cell: value for cell, value in point_values.items() if value != comma_values[cell]}
    if not ambiguous:
        return
    integers = [abs(value) for cell, value in point_values.items() if cell not in ambiguous]
    # "950" beside "1.200" suggests thousands; "2" beside "1.200" suggests three decimals.
    has_larger_integers = bool(integers) and (
        10 * median(map(abs, ambiguous.values())) < median(integers)
    )
    if has_larger_integers or any("," in cell for cell in ambiguous):
        raise FeatboostError(
            f"{description} holds '{min(ambiguous)}', whose separator may mark thousands or "
            "decimals.\nWrite the numbers with a decimal point and no thousands separator."
        )


def _normalize_cells(cells: Iterable[str]) -> dict[str, str]:
    return {
        cell: _SWISS_THOUSANDS.sub(
            "", normalize_key(normalize_width(cell)).translate(_SIGN_AND_GROUPING)
        )
        for cell in set(cells)
        if not is_missing_number(cell)
    }
