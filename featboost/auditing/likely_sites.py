"""Testing whatever looks like a site as a shortcut, in a run that names no site column."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from featboost.auditing.shortcuts import ShortcutFeature, score_shortcuts, split_at_median
from featboost.errors import BadImageError, FeatboostError, Option
from featboost.evaluation.results import EvaluationWarning, WarningKind
from featboost.evaluation.run_result import RunResult
from featboost.images.formats import translate_read_errors
from featboost.samples import Samples, make_string_array
from featboost.samples.column_names import match_header_patterns, match_headers
from featboost.samples.normalization import normalize_column, normalize_key
from featboost.samples.stored_columns import get_column, list_column_names, reload_columns
from featboost.samples.table import GroupIdSource, IndexArray, StringArray, make_blank_array

_SITE_HEADERS = (
    "((tissue)?source|study|clinical|collection|acquisition|medical)?-?"
    "(site|cent(er|re)|hospital|institution|clinic|lab|laboratory|scanner)-?(id|name|code|model)?",
    "tss(code)?",
    "manufacturer(s?modelname)?",
)
_TCGA_SITE = re.compile(r"(?i)TCGA[-_]([A-Z0-9]{2})[-_][A-Z0-9]{4}")
_SCANNER_KEYWORDS = ["Manufacturer", "ManufacturerModelName"]
_MAX_DICOM_HEADERS = 300


class _Candidate(NamedTuple):
    """Each row's value, or "" where it is unknown, and the column that holds them, if any."""

    description: str
    values: StringArray
    column: str | None = None


def check_likely_sites(result: RunResult) -> RunResult:
    """Add a warning for each likely site that predicts the label, and a note for each other."""
    dataset = result.dataset
    samples = dataset.samples
    if samples.schema.site_column:
        return result
    rows = np.arange(len(samples)) if dataset.has_bags else samples.file_starts
    samples = samples.subset(rows)
    warnings = []
    notes = []
    for candidate in _iter_candidates(
        samples, _list_first_files(result, rows), result.metrics.seed
    ):
        site_count = len(set(candidate.values) - {""})
        if not 2 <= site_count <= np.count_nonzero(candidate.values != "") / 2:
            continue
        option = f"pass {Option('site_column', candidate.column)}"
        if candidate.column is None:
            option = f"put it in a column and name that with {Option('site_column')}"
        hint = f"To remove its effect and score each site, {option}."
        if candidate.column and match_headers(candidate.column, samples.schema.subgroups):
            # Subgroup columns have a shortcut test and a warning of their own.
            notes.append(f"A likely site is {candidate.description}. {hint}")
            continue
        labels = samples.labels if dataset.classes else split_at_median(samples.labels)
        shortcuts = score_shortcuts(
            np.where(candidate.values == "", "", labels),
            {candidate.description: ShortcutFeature(candidate.values)},
            dataset.groups[rows],
            result.metrics.seed,
        )
        for shortcut in shortcuts:
            if shortcut.found:
                text = f"{shortcut.summary} The model may have learned the site. {hint}"
                warnings.append(EvaluationWarning(kind=WarningKind.CONFOUNDER, text=text))
            else:
                notes.append(
                    f"A likely site, {candidate.description}, has {site_count} values. It was not "
                    f"found to predict the label. {hint}"
                )
    return result.update_metrics(warnings, notes)


def _list_first_files(result: RunResult, rows: IndexArray) -> Samples:
    """Return one file for each of `rows`, since a bag's own path may be a patient id."""
    reader = result.dataset.bag_statistics.reader
    if reader is None:
        return result.dataset.samples.subset(rows)
    return reader.bags.files.samples.subset(reader.bags.start_indices)


def _iter_candidates(samples: Samples, files: Samples, seed: int) -> Iterator[_Candidate]:
    headers = match_header_patterns(_SITE_HEADERS, list_column_names(samples))
    for header in dict.fromkeys(headers):
        # The run did not ask for this column, so a problem with it must not fail the run.
        with suppress(FeatboostError):
            column = get_column(reload_columns(files, [header]), header, samples.source)
            values = normalize_column(column)
            keys = make_string_array(normalize_key(values[cell]) for cell in column)
            yield _Candidate(f"the column '{header}'", keys, header)
    matches = map(_TCGA_SITE.search, files.patients + " " + files.paths)
    codes = make_string_array(match[1].upper() if match else "" for match in matches)
    yield _Candidate("the tissue source site in the TCGA barcode", codes)
    if GroupIdSource.DICOM in files.ids:
        yield _Candidate("the scanner model", _read_scanner_models(files, seed))


def _read_scanner_models(files: Samples, seed: int) -> StringArray:
    """Return the scanner model of a random sample of the DICOM files, and "" for all others."""
    import pydicom

    models = make_blank_array(len(files))
    rows = np.random.RandomState(seed).permutation(
        np.flatnonzero(files.ids[GroupIdSource.DICOM] != "")
    )
    for row in rows[:_MAX_DICOM_HEADERS]:
        path = files.get_file_path(row)
        with suppress(BadImageError), translate_read_errors(path):
            header = pydicom.dcmread(
                path, stop_before_pixels=True, specific_tags=_SCANNER_KEYWORDS, force=True
            )
            models[row] = " ".join(str(header.get(key, "")) for key in _SCANNER_KEYWORDS).strip()
    return models
