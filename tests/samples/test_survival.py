"""The coding of events, and missing times that would bias a survival model."""

import re

import pytest

from featboost import FeatboostError
from featboost.samples.survival import EVENT_COLUMN


@pytest.fixture
def read_outcomes(label_files, write_table):
    """Return each file's (time, event) from columns of cells, or None if it is excluded."""

    def read(columns, **options):
        paths = [f"{row:03}.png" for row in range(len(next(iter(columns.values()))))]
        rows = zip(paths, *columns.values(), strict=True)
        table = write_table("t.tsv", [("path", *columns), *rows], "\t")
        samples = label_files(paths, labels=table, **{"label_column": "time"} | options)
        pairs = zip(samples.labels, samples.columns[EVENT_COLUMN], strict=True)
        return [(float(time), int(event)) if time else None for time, event in pairs]

    return read


@pytest.mark.parametrize(
    ("option", "header", "cells"),
    [
        ("event_column", "OS", ["1", "0"]),
        ("event_column", "survival_status", ["1.0", "0.0"]),
        ("event_column", "uncensored", ["TRUE", "FALSE"]),
        ("event_column", "dead_or_alive", ["1", "0"]),
        ("event_column", "Status (0=alive, 1=dead)", ["1", "0"]),
        ("event_column", "event (0=censored, 1=death)", ["1", "0"]),
        ("event_column", "vital_status", ["Dead", "alive"]),
        ("event_column", "OS_STATUS", ["1:DECEASED", "0:LIVING"]),
        ("event_column", "DSS_STATUS", ["1:DEAD WITH TUMOR", "0:ALIVE OR DEAD TUMOR FREE"]),
        ("event_column", "DFS_STATUS", ["Recurred/Progressed", "DiseaseFree"]),
        ("event_column", "censoring", ["event", "censored"]),
        ("censor_column", "censorship", ["0", "1"]),
        ("censor_column", "CNSR", ["0", "1"]),
        ("censor_column", "alive", ["no", "yes"]),
        ("censor_column", "status", ["0:dead", "1:censored"]),
        ("censor_column", "vital_status", ["Dead", "Alive"]),
    ],
)
def test_event_coding_is_read(read_outcomes, option, header, cells):
    assert read_outcomes({"time": [5, 9], header: cells}, **{option: header}) == [(5, 1), (9, 0)]


@pytest.mark.parametrize(
    ("option", "header", "cells"),
    [
        ("event_column", "censorship", "01"),
        ("event_column", "OS Censored", ["no", "yes"]),
        ("event_column", "death_censor", "01"),
        ("event_column", "is_alive", ["False", "True"]),
        ("event_column", "survived", "01"),
        ("event_column", "event_free", "01"),
        ("event_column", "Status (1=alive, 0=dead)", "01"),
        ("event_column", "status", ["0:DECEASED", "1:LIVING"]),
        ("event_column", "status", "12"),
        ("censor_column", "event", "10"),
        ("censor_column", "died", "10"),
        ("censor_column", "not_censored", "10"),
        ("censor_column", "OS_STATUS", ["1:DECEASED", "0:LIVING"]),
    ],
)
def test_opposite_event_coding_names_both_options(read_outcomes, option, header, cells):
    with pytest.raises(FeatboostError, match=re.escape(header)) as error:
        read_outcomes({"time": [5, 9], header: cells}, **{option: header})
    assert "event_column" in str(error.value) and "censor_column" in str(error.value)


def test_event_and_censor_columns_are_exclusive(read_outcomes):
    with pytest.raises(FeatboostError, match="not both"):
        read_outcomes({"time": [5, 9], "a": "01", "b": "10"}, event_column="a", censor_column="b")


def test_two_time_columns_are_coalesced(read_outcomes):
    columns = {"death": [30, "'--", 7], "follow_up": ["'--", 900, 5], "event": "101"}
    outcomes = read_outcomes(columns, label_column="death|follow_up", target="survival")
    assert outcomes == [(30, 1), (900, 0), (7, 1)]
    with pytest.raises(FeatboostError, match="folow_up"):
        read_outcomes(columns, label_column="death|folow_up", target="survival")


@pytest.mark.parametrize(("censored_count", "event_count"), [(40, 0), (0, 40), (16, 1)])
def test_times_missing_by_outcome_are_rejected(read_outcomes, censored_count, event_count):
    times = [
        "" if row < count else 10 + row
        for count in (censored_count, event_count)
        for row in range(40)
    ]
    message = f"missing for {censored_count} of 40 censored times and {event_count} of 40 events"
    with pytest.raises(FeatboostError, match=message):
        read_outcomes({"time": times, "event": "0" * 40 + "1" * 40}, target="survival")


def test_isolated_invalid_times_are_excluded(read_outcomes):
    times = ["NA", "", "unknown", -7, *range(96)]
    outcomes = read_outcomes({"time": times, "event": "01" * 50}, target="survival")
    assert outcomes == [None] * 4 + [(time, time % 2) for time in range(96)]


def test_event_column_that_marks_only_events_is_rejected(read_outcomes):
    with pytest.raises(FeatboostError, match="marks only events"):
        read_outcomes({"time": [5, 9, 4], "died": ["1", "", "1"]}, event_column="died")


def test_covariate_named_event_keeps_its_values(label_files, write_table):
    rows = [("path", "time", "died", "event"), ("a.png", 5, 1, "x"), ("b.png", 9, 0, "y")]
    options = {"label_column": "time", "event_column": "died", "covariates": "event"}
    samples = label_files(["a.png", "b.png"], labels=write_table("t.csv", rows), **options)
    assert list(samples.columns["event"]) == ["x", "y"]
    assert list(samples.columns[EVENT_COLUMN]) == ["1", "0"]
