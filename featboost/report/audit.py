"""Writes an audit's page."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import structs

from featboost.auditing.checks import merge_class_aliases
from featboost.auditing.finding import Finding
from featboost.auditing.inventory import Inventory
from featboost.auditing.overlap import mark_leaked_rows
from featboost.config import PixelOptions, Recipe
from featboost.images import read_pixels, read_slide_thumbnail
from featboost.report.templates import write_page
from featboost.report.thumbnails import encode_jpeg_uri
from featboost.samples import Samples, compute_leakage_groups
from featboost.samples.labels import is_synthetic
from featboost.samples.schema import describe_schema
from featboost.samples.table import GroupIdArray
from featboost.system import open_thread_pool, resolve_thread_count

_EXPANDED_SET_COUNT = 8
_PREVIEW_FILE_COUNT = 3
_MAX_FILES_PER_SET = 60
_JPEG_QUALITY = 75
# Thumbnails shrink as their number grows, so that every set has some and the page stays small.
_PIXEL_BUDGET = 24_000_000
_MIN_THUMBNAIL_SIZE = 64
_MAX_THUMBNAIL_SIZE = 320
# A browser no longer opens a page with more. Further sets are listed by their paths.
_MAX_THUMBNAILS = 30_000
# Files beyond a set's preview get thumbnails only up to these totals.
_MAX_OPTIONAL_THUMBNAILS = 600
_MAX_OPTIONAL_DECODED_PIXELS = 400_000_000


@dataclass(frozen=True, eq=False)
class _FileSet:
    """`number` is the 1-based index in audit.json. `lines` give each row's split, label and path."""

    number: int
    kind: str
    is_identical: bool
    is_problem: bool
    rows: list[int]
    lines: list[str]

    def __str__(self) -> str:
        return "\n  ".join([f"Set {self.number:,} · {self.kind}", *self.lines])


@dataclass(frozen=True)
class _ClassRow:
    name: str
    aliases: list[str]
    counts: list[int]


def write_audit_page(
    inventory: Inventory,
    findings: Sequence[Finding],
    notes: Sequence[str],
    recipe: Recipe,
    title: str,
    path: Path,
) -> None:
    """Write audit.html, which needs no other file."""
    samples = inventory.samples
    groups = compute_leakage_groups(samples)
    sets_by_key = {finding.key: _build_file_sets(finding, samples) for finding in findings}
    file_sets = [file_set for sets in sets_by_key.values() for file_set in sets]
    sizes = _select_thumbnail_sizes(file_sets, inventory) if recipe.report.pictures else {}
    pixel_options = structs.replace(recipe.pixels, stain=None)
    with open_thread_pool(resolve_thread_count(recipe.threads)) as pool:
        sources = list(
            pool.map(lambda row: _encode_thumbnail(samples, row, sizes[row], pixel_options), sizes)
        )
    css_classes = {samples.hashes[row]: f"p{row}" for row in sizes}
    write_page(
        path,
        "report/audit.html",
        title=title,
        samples=samples,
        unreadable=inventory.unreadable,
        findings=findings,
        notes=notes,
        group_count=int(groups.max()) + 1,
        is_synthetic=is_synthetic(samples),
        css_classes=css_classes,
        sources=dict(zip(css_classes.values(), sources, strict=True)),
        partitions={
            key: _partition_sets(sets, samples, css_classes) for key, sets in sets_by_key.items()
        },
        expanded_count=_EXPANDED_SET_COUNT,
        preview_count=_PREVIEW_FILE_COUNT,
        max_files_per_set=_MAX_FILES_PER_SET,
        class_table=_build_class_table(samples, groups),
        schema_rows=describe_schema(structs.replace(samples.schema, pixels=recipe.pixels)),
    )


def _build_file_sets(finding: Finding, samples: Samples) -> list[_FileSet]:
    """Return the sets, with both ends of the list first: the clearest and the least clear cases."""
    columns = samples.splits, samples.labels, samples.paths
    file_sets = []
    for number, rows in enumerate(finding.sets, 1):
        is_identical = samples.hashes[rows[0]] == samples.hashes[rows[1]]
        if finding.key == "groups_across_splits":
            kind = f"Group {samples.groups[rows[0]]}"
        elif is_identical:
            kind = "The first two are identical" if len(rows) > 2 else "Identical files"
        else:
            kind = "Near-duplicates"
        lines = [" · ".join(filter(None, (column[row] for column in columns))) for row in rows]
        is_problem = finding.status == "problem"
        file_sets.append(_FileSet(number, kind, is_identical, is_problem, rows.tolist(), lines))
    half = _EXPANDED_SET_COUNT // 2
    return [*file_sets[:half], *file_sets[half:][-half:], *file_sets[half:-half]]


def _select_thumbnail_sizes(file_sets: Sequence[_FileSet], inventory: Inventory) -> dict[int, int]:
    """Return a thumbnail's edge length by row index, for one row of each content hash.

    Every set's preview comes first. Sets of problems have a pixel budget of their own.
    """
    hashes = inventory.samples.hashes
    rows_by_hash: dict[str, int] = {}
    problem_count = 0
    for file_set in sorted(file_sets, key=lambda file_set: not file_set.is_problem):
        if len(rows_by_hash) >= _MAX_THUMBNAILS:
            break
        for row in file_set.rows[:_PREVIEW_FILE_COUNT]:
            rows_by_hash.setdefault(hashes[row], row)
        if file_set.is_problem:
            problem_count = len(rows_by_hash)
    pixel_counts = [info.width * info.height for info in inventory.infos]
    decoded_pixel_count = sum(pixel_counts[row] for row in rows_by_hash.values())
    max_count = min(_MAX_OPTIONAL_THUMBNAILS, _MAX_THUMBNAILS)
    for file_set in file_sets:
        for row in file_set.rows[_PREVIEW_FILE_COUNT:_MAX_FILES_PER_SET]:
            has_room = len(rows_by_hash) < max_count and (
                decoded_pixel_count < _MAX_OPTIONAL_DECODED_PIXELS
            )
            if has_room and hashes[row] not in rows_by_hash:
                rows_by_hash[hashes[row]] = row
                decoded_pixel_count += pixel_counts[row]
    sizes = {}
    for index, row in enumerate(rows_by_hash.values()):
        count = problem_count if index < problem_count else len(rows_by_hash) - problem_count
        size = min(math.isqrt(_PIXEL_BUDGET // count), math.isqrt(pixel_counts[row]))
        sizes[row] = min(max(size, _MIN_THUMBNAIL_SIZE), _MAX_THUMBNAIL_SIZE)
    return sizes


def _encode_thumbnail(samples: Samples, row: int, size: int, options: PixelOptions) -> str:
    sample = samples.subset([row])
    path = sample.get_file_path(0)
    if sample.is_tile[0] and not sample.is_slice[0]:
        pixels = read_slide_thumbnail(path, size)[0]
    else:
        pixels = read_pixels(path, size, options, sample.get_locations()[0])[0]
    return encode_jpeg_uri(pixels, _JPEG_QUALITY)


def _partition_sets(
    file_sets: Sequence[_FileSet], samples: Samples, css_classes: Mapping[str, str]
) -> tuple[list[_FileSet], list[str]]:
    """Return the sets whose preview has thumbnails, and the other sets as text."""
    illustrated, text_only = [], []
    for file_set in file_sets:
        if css_classes.keys() >= set(samples.hashes[file_set.rows[:_PREVIEW_FILE_COUNT]]):
            illustrated.append(file_set)
        else:
            text_only.append(str(file_set))
    return illustrated, text_only


def _build_class_table(samples: Samples, groups: GroupIdArray) -> dict[str, object]:
    """Count the images under the labels that the checks use, so that the two agree."""
    labels = merge_class_aliases(samples)
    aliases = defaultdict(list)
    for label, alias in sorted(set(zip(labels, samples.labels, strict=True))):
        if alias != label:
            aliases[label].append(alias)
    masks = {}
    if samples.splits.any():
        for split in ("train", "valid", "test", ""):
            masks[split.capitalize() or "No split"] = samples.splits == split
    masks["Total"] = np.ones(len(samples), bool)
    masks["Held out, but leaked"] = mark_leaked_rows(samples, groups)
    counts = {name: Counter(labels[mask]) for name, mask in masks.items() if mask.any()}
    rows = [
        _ClassRow(label or "No label", aliases[label], [count[label] for count in counts.values()])
        for label in sorted(set(labels))
    ]
    total_row = _ClassRow("All", [], [count.total() for count in counts.values()])
    return {"columns": list(counts), "rows": [*rows, total_row]}
