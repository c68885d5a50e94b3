"""`featboost audit`."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import msgspec

from featboost.api.extract import apply_study_window, load_samples
from featboost.api.options import Data, build_recipe
from featboost.api.output_directory import OutputDirectory, read_written_files
from featboost.api.output_paths import RUN_DIRECTORY, get_data_name
from featboost.api.run_writer import write_json
from featboost.auditing.checks import merge_class_aliases, run_checks
from featboost.auditing.finding import Finding
from featboost.auditing.inventory import build_inventory
from featboost.errors import FeatboostError, Option
from featboost.flags import format_as_flags
from featboost.images import compute_content_hash
from featboost.keywords import AuditKeywords
from featboost.report.audit import write_audit_page
from featboost.samples import Samples, compute_leakage_groups, write_csv
from featboost.samples.group_messages import list_group_notes
from featboost.samples.leakage_groups import compute_group_names
from featboost.system import (
    Progress,
    StrPath,
    discard_progress,
    get_library_versions,
    resolve_thread_count,
)

FORMAT = "featboost-audit"
_OUTPUT_FILES = ("audit.json", "audit.html", "groups.csv")


@dataclass(frozen=True, eq=False)
class Audit:
    """The results of an audit.

    Attributes
    ----------
    findings : dict of Finding
        By the keys of audit.json. Each has a `status`, a `summary` and `advice`.
    problems : list of Finding
    unreadable : dict
        The reason for each file that cannot be read.
    n_images, n_groups : int
    notes : list of str
    folder : Path

    Examples
    --------
    >>> featboost.audit("tiles").findings["duplicates"].status
    'note'
    """

    findings: dict[str, Finding]
    unreadable: dict[str, str]
    n_images: int
    n_groups: int
    notes: list[str]
    folder: Path

    @property
    def problems(self) -> list[Finding]:
        return [finding for finding in self.findings.values() if finding.status == "problem"]


def audit(
    data: Data,
    *,
    output: StrPath | None = None,
    progress: Progress = discard_progress,
    **options: Unpack[AuditKeywords],
) -> Audit:
    """Find duplicates, leaks, conflicting labels, shortcuts and bad files. No network is run.

    Parameters
    ----------
    data : path or DataFrame
        A directory or a manifest.
    output : path, optional
        The directory for audit.html, audit.json and groups.csv. The default is a new one in runs/.
    progress : callable, optional
        Called with each stage's name, completed count and total count.
    **options
        The flags of `featboost audit`.

    Returns
    -------
    Audit

    Examples
    --------
    >>> audit = featboost.audit("tiles")
    >>> audit.n_images, audit.n_groups, audit.problems
    (90, 30, [])
    """
    recipe = build_recipe(options, AuditKeywords, data)
    name = get_data_name(recipe)
    output_directory = OutputDirectory(
        Path(output or RUN_DIRECTORY / f"{name}-audit"), is_new=output is None
    )
    if output is not None:
        _check_can_overwrite(output_directory.path)
    samples = load_samples(recipe)
    recipe = apply_study_window(recipe, samples)
    thread_count = resolve_thread_count(recipe.threads)
    inventory = build_inventory(samples, recipe.pixels, thread_count, progress)
    samples = inventory.samples
    findings = run_checks(inventory, recipe.seed)
    group_count = int(compute_leakage_groups(samples).max()) + 1
    notes = [*samples.notes, *list_group_notes(samples)]
    # The directory may hold a run too.
    with output_directory.stage(read_written_files(output_directory.path)) as staging_directory:
        groups_path = staging_directory / "groups.csv"
        _write_groups(samples, groups_path, output_directory.path)
        groups_hash = compute_content_hash(str(groups_path))
        record = _build_record(samples, findings, group_count, notes, groups_hash)
        write_json(record, staging_directory / "audit.json")
        write_audit_page(inventory, findings, notes, recipe, name, staging_directory / "audit.html")
    return Audit(
        findings={finding.key: finding for finding in findings},
        unreadable=inventory.unreadable,
        n_images=len(samples),
        n_groups=group_count,
        notes=notes,
        folder=output_directory.path,
    )


def _check_can_overwrite(output_directory: Path) -> None:
    """Users correct labels in groups.csv, so one that has changed must not be replaced."""
    if output_directory.is_file():
        raise FeatboostError(
            f"{output_directory} is a file. Name a directory with {Option('output')}."
        )
    replaceable_names = set()
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = msgspec.json.decode((output_directory / "audit.json").read_bytes())
        if record["format"] == FORMAT:
            replaceable_names = {"audit.json", "audit.html"}
            groups_hash = compute_content_hash(str(output_directory / "groups.csv"))
            if record["groups_csv_hash"] == groups_hash:
                replaceable_names.add("groups.csv")
    for name in sorted(set(_OUTPUT_FILES) - replaceable_names):
        if (output_directory / name).exists():
            raise FeatboostError(
                f"{output_directory / name} is not an audit's unmodified output, and would be "
                f"overwritten. Choose another directory with {Option('output')}."
            )


def _write_groups(samples: Samples, path: Path, output_directory: Path) -> None:
    # ".." is resolved from a symbolic link's target, not from the link.
    root = os.path.realpath(samples.root)
    with suppress(ValueError):  # Windows has no relative path to another drive.
        root = os.path.relpath(root, output_directory.resolve())
    prefix = "" if root == "." else root.replace(os.sep, "/")
    columns = {
        "path": (os.path.join(prefix, name).replace(os.sep, "/") for name in samples.paths),
        "label": samples.labels,
        "group": compute_group_names(samples),
    }
    if samples.splits.any():
        columns["split"] = samples.splits
    columns |= {
        name: values
        for name, values in samples.columns.items()
        if name.lower() not in (*columns, "split")
    }
    write_csv(path, columns, zip(*columns.values(), strict=True))


def _build_record(
    samples: Samples, findings: list[Finding], group_count: int, notes: list[str], groups_hash: str
) -> dict[str, object]:
    return {
        "format": FORMAT,
        "root": samples.root,
        "n_images": len(samples),
        "n_groups": group_count,
        "classes": dict(sorted(Counter(merge_class_aliases(samples)).items())),
        "checks": {
            finding.key: {
                "status": finding.status,
                "summary": format_as_flags(finding.summary),
                "advice": format_as_flags(finding.advice),
                **(finding.figures or {}),
                "sets": [samples.paths[rows].tolist() for rows in finding.sets],
            }
            for finding in findings
        },
        "notes": [format_as_flags(note) for note in notes],
        "groups_csv_hash": groups_hash,
        "versions": get_library_versions(),
    }
