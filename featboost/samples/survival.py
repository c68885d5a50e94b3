"""Survival outcomes: times, the coding of events, and missing values that would bias a fit."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from featboost.errors import FeatboostError, Option, format_count, format_list
from featboost.samples.normalization import normalize_key, normalize_label
from featboost.samples.number_parsing import is_missing_number, parse_numbers
from featboost.samples.stored_columns import get_column
from featboost.samples.table import Samples, StringArray, make_string_array

# The key in `Samples.columns` of the parsed events: "1", "0", or "" if unknown.
EVENT_COLUMN = "(event)"

# The meaning of a flag depends on the option that names its column. That of a word does not.
_FLAGS = dict.fromkeys(("1", "true", "t", "yes", "y"), True)
_FLAGS |= dict.fromkeys(("0", "false", "f", "no", "n"), False)
_EVENT_WORDS = re.compile(
    r"dead|died|death|deceased|expired|event|(un|not)censored|deadwithtumou?r"
    r"|progress(ed|ion)|recurr(ed|ence)|relapsed?|recurred/progressed"
)
_CENSORING_WORDS = re.compile(
    r"alive|living|censor(ed)?|noevent|losttofollow-?up|aliveordeadtumou?rfree"
    r"|(disease|progression|recurrence|event)-?free|no(progression|recurrence|relapse)"
)
_EVENT_HEADER = re.compile(
    r"event|dead|death|died|deceased|mortality|relapse|recur|progress|(un|not?n?)_?censor"
)
_CENSORING_HEADER = re.compile(
    r"(?<!un)(?<!not)(?<!non)(?<!not_)(?<!non_)cens(or|ur|$|_)|cnsr|alive|living|surviv(ed|or)"
)
# These contain a word for an event, but 1 is its absence: "event_free", "status (1=alive, 0=dead)".
_CENSORING_LEGEND = re.compile(
    r"free$|^noevent|1[=:](alive|living|censor)|0[=:](dead|death|deceased|event)"
    r"|(alive|living|censored)[=(]1|(dead|death|deceased|event)(=0|\(0\))"
)
# Missing times are rejected if their rates for events and censored times differ by this much,
# and by more than chance. In TCGA-CDR the rates differ by 0.005.
_MAX_MISSING_RATE_DIFFERENCE = 0.1
_SIGNIFICANCE_LEVEL = 0.01
# Registries have isolated negative times. More than this fraction suggests the wrong column.
_MAX_NEGATIVE_FRACTION = 0.02


def read_survival(samples: Samples, source: str) -> Samples:
    """Parse the labels as times, and the schema's event or censor column into `EVENT_COLUMN`.

    Samples with no valid time or no event get no label. Reading the result again changes nothing.

    Parameters
    ----------
    samples : Samples
        As `apply_label_options` returns them.
    source : str
        The name of the data in error messages.

    Returns
    -------
    Samples
    """
    schema = samples.schema
    time_description = f"The column '{schema.label_column or 'label'}' of {source}"
    values = parse_numbers(samples.labels, time_description)
    times = np.array([values.get(label, np.nan) for label in samples.labels])
    if (events := samples.columns.get(EVENT_COLUMN)) is None:
        name = schema.censor_column or schema.event_column or "event"
        cells = get_column(samples, name, source)
        events_by_cell = parse_events(cells, name, source, is_censoring=bool(schema.censor_column))
        events = make_string_array(map(events_by_cell.__getitem__, cells))
        _check_missing_events(times, events, f"The column '{name}' of {source}")
        _check_missing_times(samples, times, events, time_description)
    samples = _check_negative_times(samples, times, source)
    is_valid = (times >= 0) & (events != "")
    labels = np.where(is_valid, make_string_array(f"{time:.15g}" for time in times), "")
    return replace(samples, labels=labels, columns={**samples.columns, EVENT_COLUMN: events})


def parse_events(
    cells: Iterable[str], header: str, source: str, *, is_censoring: bool = False
) -> dict[str, str]:
    """Return, for each distinct cell, "1" for an event, "0" for a censored time, or "" if missing.

    With `is_censoring`, a flag of 1 means censored. A `header` or a value that states the opposite
    coding is an error.
    """
    description = f"The column '{header}' of {source}"
    events, invalid_cells = {}, []
    has_bare_flags = False
    for cell in sorted(set(cells)):
        # cBioPortal writes a flag and a word, as in "1:DECEASED".
        code, _, word = normalize_key(normalize_label(cell)).replace("_", "").partition(":")
        flag = _FLAGS.get(code)
        stated_event = _parse_event_word(word if flag is not None else code)
        flagged_event = None if flag is None else flag != is_censoring
        if None not in (stated_event, flagged_event) and stated_event != flagged_event:
            raise _make_coding_error(f"{description} holds '{cell}'", header, is_censoring)
        has_bare_flags |= flag is not None and stated_event is None
        is_event = flagged_event if stated_event is None else stated_event
        if is_event is None and not is_missing_number(cell):
            invalid_cells.append(cell)
        events[cell] = "" if is_event is None else str(int(is_event))
    if invalid_cells:
        raise FeatboostError(
            f"{description} holds {format_list(map(repr, invalid_cells), 5)}, which does not state "
            f"whether the event occurred.\nUse 0 and 1: with {Option('event_column')}, 1 is an "
            f"event, and with {Option('censor_column')}, 1 is a censored time."
        )
    if has_bare_flags and _infer_is_censoring(header) is (not is_censoring):
        raise _make_coding_error(f"{description} has a name", header, is_censoring)
    return events


def _parse_event_word(word: str) -> bool | None:
    if _EVENT_WORDS.fullmatch(word):
        return True
    return False if _CENSORING_WORDS.fullmatch(word) else None


def _infer_is_censoring(header: str) -> bool | None:
    """Return whether `header` states that 1 means censored, or None if it states neither coding."""
    key = "_".join(header.casefold().replace("-", " ").replace(".", " ").split())
    if _CENSORING_LEGEND.search(key.replace("_", "")):
        return True
    names_censoring = bool(_CENSORING_HEADER.search(key))
    if names_censoring and "cens" in key and not re.search(r"\d|_or_|/", key):
        return True  # "death_censored" names the endpoint, then the flag.
    return None if names_censoring == bool(_EVENT_HEADER.search(key)) else names_censoring


def _make_coding_error(evidence: str, header: str, is_censoring: bool) -> FeatboostError:
    options, meanings = ["event_column", "censor_column"], ["an event", "a censored time"]
    if is_censoring:
        options.reverse()
        meanings.reverse()
    return FeatboostError(
        f"{evidence}, which indicates that 1 is {meanings[1]}, but {Option(options[0])} reads 1 as "
        f"{meanings[0]}.\nUse {Option(options[1], header)} instead. If 1 is {meanings[0]}, correct "
        "the column's name or values."
    )


def _check_missing_events(
    times: NDArray[np.float64], events: StringArray, description: str
) -> None:
    """Reject a column that marks only the events, since every censored time would be excluded."""
    timed_events = events[~np.isnan(times)]
    unknown_count = int((timed_events == "").sum())
    if unknown_count and set(timed_events) == {"", "1"}:
        raise FeatboostError(
            f"{description} marks only events, and is missing in {format_count(unknown_count, 'row')} "
            "with a time, so only the events would be fitted.\nMark the censored times too."
        )


def _check_missing_times(
    samples: Samples, times: NDArray[np.float64], events: StringArray, description: str
) -> None:
    """Reject times whose absence depends on the outcome, counting each patient once."""
    unit_names = np.where(samples.patients == "", samples.names, samples.patients)
    outcomes = set(zip(unit_names, events, np.isnan(times).tolist(), strict=True))
    counts = np.zeros((2, 2), int)  # By (is an event, has no time).
    for _, event, is_time_missing in outcomes:
        if event:
            counts[int(event), int(is_time_missing)] += 1
    totals = counts.sum(axis=1)
    if not totals.all():
        return
    missing_rates = counts[:, 1] / totals
    difference = abs(missing_rates[0] - missing_rates[1])
    if difference < _MAX_MISSING_RATE_DIFFERENCE:
        return
    from scipy.stats import fisher_exact

    if difference >= 0.5 or fisher_exact(counts).pvalue < _SIGNIFICANCE_LEVEL:
        example = Option("label_column", "days_to_death|days_to_last_follow_up")
        raise FeatboostError(
            f"{description} is missing for {counts[0, 1]:,} of {totals[0]:,} censored times and "
            f"{counts[1, 1]:,} of {totals[1]:,} events. Excluding them would bias the model.\n"
            f"Fill in the times, or name a second column for them, as in {example}."
        )


def _check_negative_times(samples: Samples, times: NDArray[np.float64], source: str) -> Samples:
    """Reject many negative times, and add a note about isolated ones."""
    is_negative = times < 0
    if not is_negative.any():
        return samples
    examples = format_list(sorted(set(samples.labels[is_negative])), 5)
    if is_negative.sum() > _MAX_NEGATIVE_FRACTION * np.isfinite(times).sum():
        raise FeatboostError(
            f"{source} has survival times below 0: {examples}.\n"
            "Correct them, or leave those cells empty."
        )
    count = format_count(int(is_negative.sum()), "image")
    return samples.add_note(f"Excluded, with a survival time below 0 ({examples}): {count}.")
