"""Joining a table of patients, such as a clinical table from the GDC, to the samples."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from featboost.errors import FeatboostError, Option, format_count, format_list
from featboost.samples.column_request import ColumnRequest, coalesce_columns
from featboost.samples.manifest_join import UNMATCHED, gather_cells
from featboost.samples.manifests import parse_splits
from featboost.samples.normalization import (
    normalize_column,
    normalize_id,
    normalize_key,
    normalize_spelling,
    normalize_text,
    parse_group_ids,
    parse_labels,
)
from featboost.samples.patient_ids import PatientMatch, match_patients
from featboost.samples.table import GroupIdSource, Samples, make_string_array
from featboost.samples.table_reader import Table, TableContent

# The GDC lists a patient's earlier and later cancers too, in rows where this column is false.
_PRIMARY_DIAGNOSIS_COLUMN = "diagnosis_is_primary_disease"


def join_patient_table(
    samples: Samples, table: Table, key_headers: Sequence[str], request: ColumnRequest
) -> Samples:
    """Give each sample the label, split and requested columns of its patient in `table`.

    Of `key_headers`, the column whose values match the most samples holds the patient ids.
    """
    label_headers = request.find_label_headers(table)
    split_header = table.find_header("split")
    primary_header = table.find_header(_PRIMARY_DIAGNOSIS_COLUMN)
    named_headers = request.find_named_headers(table)
    used_headers = list(filter(None, [*label_headers, split_header, *named_headers]))
    unnamed_headers = request.list_unnamed_headers(table, [*key_headers, *used_headers])
    content = table.read_columns(
        filter(None, [*key_headers, primary_header, *used_headers, *unnamed_headers])
    )
    key_header, rows_by_id, match = _match_best_key(samples, content, key_headers, table.name)
    table_ids = list(rows_by_id)

    # Only the patients that have images are parsed, so other rows cannot cause an error.
    matched_indices = np.unique(match.indices[match.indices != UNMATCHED])
    rows = np.where(
        match.indices == UNMATCHED, UNMATCHED, np.searchsorted(matched_indices, match.indices)
    )
    patient_rows = {table_ids[i]: rows_by_id[table_ids[i]] for i in matched_indices}
    if primary_header:
        patient_rows = _select_primary_rows(patient_rows, content.columns[primary_header])
    columns = {
        header: _merge_rows(content, header, patient_rows, table.name, header in used_headers)
        for header in (*used_headers, *unnamed_headers)
    }

    samples = _add_notes(samples, match, table_ids, table.name)
    samples = _assign_patient_ids(samples, match, table_ids)
    samples = samples.update_schema(group_column=samples.schema.group_column or key_header)
    if label_headers:
        labels = make_string_array(
            parse_labels(coalesce_columns(columns, label_headers), table.name)
        )
        if labels.any():
            samples = replace(samples, labels=gather_cells(labels, rows))
            samples = samples.update_schema(
                label_source="column", label_column="|".join(label_headers)
            )
    if split_header:
        row_numbers = [content.row_numbers[indices[0]] for indices in patient_rows.values()]
        splits = make_string_array(parse_splits(columns[split_header], row_numbers, table.name))
        if splits.any():
            samples = replace(samples, splits=gather_cells(splits, rows))
    return samples.assign_columns(
        {
            header: gather_cells(make_string_array(columns[header]), rows)
            for header in (*named_headers, *unnamed_headers)
        }
    )


def _match_best_key(
    samples: Samples, content: TableContent, key_headers: Sequence[str], table_name: str
) -> tuple[str, dict[str, list[int]], PatientMatch]:
    """Return the key column's header, the rows of each of its ids, and the samples' match."""
    candidates = []
    for header in key_headers:
        rows_by_id = _group_rows(content.columns[header])
        match = match_patients(samples, list(rows_by_id), table_name)
        candidates.append((header, rows_by_id, match))
        if match.matched_count == len(samples):
            break
    header, rows_by_id, match = max(candidates, key=lambda candidate: candidate[2].matched_count)
    if not match.matched_count:
        sample_ids = sorted(set(samples.patients) - {""}) or samples.paths
        if set(samples.schema.id_sources) == {GroupIdSource.DICOM}:
            sample_ids = ["DICOM PatientIDs, which are stored as hashes under FEATBOOST_KEY"]
        raise FeatboostError(
            f"{table_name} names none of the images' patients: its column '{header}' has "
            f"{format_list(rows_by_id, 3)} where the images have {format_list(sample_ids, 3)}.\n"
            f"Name the id column with {Option('group_column')}, take ids from file names with "
            f"{Option('group_pattern')}, or add a table of files that gives each file's patient."
        )
    return header, rows_by_id, match


def _group_rows(cells: Sequence[str]) -> dict[str, list[int]]:
    """Return the rows of each id. Spellings that differ in case or spaces share the first's."""
    first_spellings: dict[str, str] = {}
    rows_by_id = defaultdict(list)
    for row, patient_id in enumerate(parse_group_ids(cells)):
        if patient_id:
            key = normalize_spelling(patient_id)
            rows_by_id[first_spellings.setdefault(key, normalize_text(patient_id))].append(row)
    return rows_by_id


def _select_primary_rows(
    patient_rows: Mapping[str, list[int]], is_primary_cells: Sequence[str]
) -> dict[str, list[int]]:
    return {
        patient_id: [row for row in rows if normalize_key(is_primary_cells[row]) == "true"] or rows
        for patient_id, rows in patient_rows.items()
    }


def _merge_rows(
    content: TableContent,
    header: str,
    patient_rows: Mapping[str, list[int]],
    table_name: str,
    is_used: bool,
) -> list[str]:
    """Return each patient's value in a column. Its rows must agree, except for missing cells."""
    cells = content.columns[header]
    values = normalize_column(cells)
    merged_cells = []
    for patient_id, rows in patient_rows.items():
        rows_by_value = {normalize_key(values[cells[row]]): row for row in reversed(rows)}
        rows_by_value.pop("", None)
        first_row, *other_rows = sorted(rows_by_value.values()) or rows[:1]
        if other_rows and is_used:
            conflicts = (
                f"'{cells[row]}' in row {content.row_numbers[row]}"
                for row in (first_row, *other_rows)
            )
            raise FeatboostError(
                f"{table_name} has different values for {patient_id} in the column '{header}': "
                f"{format_list(conflicts, 3)}.\nKeep one value for each patient."
            )
        merged_cells.append("" if other_rows else normalize_text(cells[first_row]))
    return merged_cells


def _assign_patient_ids(samples: Samples, match: PatientMatch, table_ids: list[str]) -> Samples:
    """Give matched samples the table's id, in the spelling of a table of files if there is one."""
    if match.source is GroupIdSource.DIRECTORY:
        samples = samples.assign_ids(GroupIdSource.DIRECTORY, match.sample_ids)
    matched_ids = gather_cells(make_string_array(table_ids), match.indices)
    stated_ids = samples.get_preferred_ids([GroupIdSource.LABELS, GroupIdSource.MANIFEST])
    pairs = list(zip(stated_ids, matched_ids, strict=True))
    spellings = {
        (stated, matched): stated
        if not matched or normalize_id(stated) == normalize_id(matched)
        else matched
        for stated, matched in set(pairs)
    }
    return samples.assign_ids(GroupIdSource.LABELS, map(spellings.__getitem__, pairs))


def _add_notes(
    samples: Samples, match: PatientMatch, table_ids: list[str], table_name: str
) -> Samples:
    matched_indices = set(match.indices.tolist())
    if unused_ids := [i for index, i in enumerate(table_ids) if index not in matched_indices]:
        samples = samples.add_note(
            f"With no image: {format_count(len(unused_ids), 'patient')} of {table_name}, "
            f"{format_list(unused_ids, 3)}."
        )
    if absent_ids := sorted(set(match.sample_ids[match.indices == UNMATCHED]) - {""}):
        samples = samples.add_note(
            f"Not in {table_name}: {format_count(len(absent_ids), 'patient')}, "
            f"{format_list(absent_ids, 3)}."
        )
    return samples
