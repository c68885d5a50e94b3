"""Missing values, number formats and class names."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from featboost import FeatboostError
from featboost.samples.class_severity import find_negative_class, infer_positive_class
from featboost.samples.normalization import parse_group_ids, parse_labels
from featboost.samples.number_parsing import parse_numbers, parse_numeric_column
from featboost.samples.survival import parse_events

MARKERS = [
    *("", " ", "NA", "n/a", "NaN", "#N/A", "NULL", ".", "?", "-", "--", "'--", "Unknown"),
    *("not reported", "Not_Reported", "[Not Available]", "[Not Applicable]", "[Discrepancy]"),
]


@pytest.mark.parametrize("marker", MARKERS)
def test_missing_marker_serves_every_column(marker):
    assert parse_labels(["a", marker], "t") == parse_group_ids(["a", marker]) == ["a", ""]
    assert parse_numbers(["1", marker], "t") == parse_numeric_column(["1", marker], "t") == {"1": 1}
    assert parse_events(["1", marker], "event", "t") == {"1": "1", marker: ""}


@pytest.mark.parametrize("labels", [["+", "-"], ["none", "mild"], ["NAT", "tumour"]])
def test_class_that_resembles_a_marker_is_retained(labels):
    assert parse_labels(labels, "t") == labels


@pytest.mark.parametrize(
    "expected",
    [
        {"950,5": 950.5, "1.234,5": 1234.5, "1.200": 1200},
        {"950,0": 950, "1.200": 1200},
        {"950.5": 950.5, "1,234.5": 1234.5, "1,200": 1200},
        {"0,125": 0.125, "1,200": 1.2},
        {"1.200": 1.2, "2.375": 2.375, "3": 3},
        {"1 200": 1200, "1'350": 1350, "−3": -3, "1e2": 100},
    ],
)
def test_column_is_parsed_in_one_number_format(expected):
    values = parse_numbers(labels := parse_labels(list(expected), "t"), "t")
    assert [values[label] for label in labels] == list(expected.values())


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2,5"], "mixes two number formats: '1.5' and '2,5'"),
        (["1,200", "900"], "'1,200', whose separator"),
        (["1.200", "900", "850"], "'1.200', whose separator"),
        (["1", "2", "4", ">10"], "not a number: '>10'"),
        (["0.5", "2", "<0.1"], "not a number: '<0.1'"),
        (["12", "15", "30 mm"], "not a number: '30 mm'"),
        ([*map(str, range(20)), "old"], "not a number: 'old'"),
        ([f"{number}%" for number in range(20)], "not a number: '0%'"),
    ],
)
def test_invalid_numeric_column_is_rejected(cells, message):
    with pytest.raises(FeatboostError, match=message):
        parse_numeric_column(cells, "size")


@pytest.mark.parametrize(
    "cells",
    [["<50", ">=50"], ["0", "1+", "2+", "3+"], ["1", "2", "4a"], ["0", "1-5", ">5"], ["none"]],
)
def test_levels_are_categorical(cells):
    assert parse_numeric_column(cells, "t") is None


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(-(10**9), 10**9), min_size=1), st.booleans(), st.booleans())
def test_formatted_numbers_are_read_back(hundredths, has_decimal_comma, has_grouping):
    marks = str.maketrans(",.", ".," if has_decimal_comma else ",.")
    cells = [
        format(n / 100, ",.2f" if has_grouping else ".2f").translate(marks) for n in hundredths
    ]
    values = parse_numbers(cells, "t")
    assert [values[cell] for cell in cells] == [n / 100 for n in hundredths]


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (("adenocarcinoma", "normal", "squamous"), "normal"),
        (("No Finding", "effusion"), "No Finding"),
        (("glioma", "notumor"), "notumor"),
        (("no_polyp", "polyp"), "no_polyp"),
        (("benign", "malignant", "normal"), "normal"),
        (("benign", "malignant"), "benign"),
        (("0", "1"), "0"),
        (("0", "1", "2"), None),
        (("clear_cell", "papillary"), None),
        (("luminal", "triple_negative"), None),
        (("basal", "normal_like"), None),
        (("non_small_cell", "small_cell"), None),
        (("invasive", "non-invasive"), None),
        (("high", "low"), None),
        (("MSI", "MSS"), None),
        (("HER2_negative", "HER2_positive"), None),
    ],
)
def test_negative_class_matches_whole_names(classes, expected):
    assert find_negative_class(classes) == expected


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (("ER negative", "ER positive"), "ER positive"),
        (("ER+", "ER-"), "ER+"),
        (("high_grade", "low_grade"), "high_grade"),
        (("IDH-mutant", "IDH-wildtype"), "IDH-mutant"),
        (("stroma", "tumour"), "tumour"),
        (("healthy", "unhealthy"), "unhealthy"),
        (("clear_cell", "papillary"), None),
        (("luminal", "triple_negative"), None),
        (("adenocarcinoma", "squamous"), None),
    ],
)
def test_positive_class_is_certain_only_for_clear_names(classes, expected):
    positive, is_guess = infer_positive_class(classes)
    assert (None if is_guess else positive) == expected
