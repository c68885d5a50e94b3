"""A benchmark's rows as CSV, Markdown and LaTeX."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from featboost.report.formatting import METRIC_TITLES, format_score, get_metric_format
from featboost.report.text_tables import TextTable, write_text_tables
from featboost.samples import write_csv

# A row of benchmark.csv. Each column has its own type.
type Row = Mapping[str, Any]

_EXTRACTION_HEADER = [
    "Backbone",
    "Weights",
    "Params (M)",
    "Features",
    "Runs on",
    "Cold s",
    "Warm s",
]
_RANDOM_WEIGHTS_NOTE = (
    "* Random weights: the times are valid, but the score says nothing of the pretrained network."
)


def format_row_backbone(row: Row) -> str:
    """Return the backbone's name, with an asterisk if its weights are random."""
    return f"{row['backbone']}*" if row.get("weights") == "random" else str(row["backbone"])


def format_metric_title(metric_name: str) -> str:
    title = METRIC_TITLES[metric_name]
    return f"{title}, %" if get_metric_format(metric_name).is_percentage else title


def build_tables(rows: Sequence[Row], metric_name: str) -> dict[str, TextTable]:
    """Return tables by title. The first row of each is its header."""
    rows_by_backbone: dict[str, list[Row]] = {}
    for row in rows:
        rows_by_backbone.setdefault(row["backbone"], []).append(row)
    head_names = list(dict.fromkeys(row["head"] for row in rows))
    extraction_rows = [_format_extraction_row(group[0]) for group in rows_by_backbone.values()]

    def build_head_table(key: str) -> TextTable:
        return [["Backbone", *head_names]] + [
            [format_row_backbone(group[0]), *(_format_value(row, key) for row in group)]
            for group in rows_by_backbone.values()
        ]

    return {
        "Extraction: median (minimum to maximum)": [_EXTRACTION_HEADER, *extraction_rows],
        "Seconds to fit": build_head_table("fit_s"),
        "Seconds to predict": build_head_table("predict_s"),
        format_metric_title(metric_name): build_head_table(metric_name),
        "Threads that each head used": build_head_table("head_threads"),
    }


def build_footnotes(rows: Sequence[Row]) -> list[str]:
    notes = []
    if any(row.get("weights") == "random" for row in rows):
        notes.append(_RANDOM_WEIGHTS_NOTE)
    for row in rows:
        if "error" in row:
            head = f" with {row['head']}" if "warm_s" in row else ""
            notes.append(f"{row['backbone']}{head} failed: {row['error']}")
    return list(dict.fromkeys(notes))


def write_tables(rows: Sequence[Row], metric_name: str, method: str, directory: Path) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = (["" if row.get(key) is None else row[key] for key in columns] for row in rows)
    write_csv(directory / "benchmark.csv", columns, cells)
    notes = [method, *build_footnotes(rows)]
    write_text_tables(build_tables(rows, metric_name), notes, directory / "benchmark")


def _format_extraction_row(row: Row) -> list[str]:
    if "warm_s" not in row:
        return [row["backbone"], *["failed"] * (len(_EXTRACTION_HEADER) - 1)]
    return [
        format_row_backbone(row),
        Path(row["weights"]).name,
        f"{row['parameters'] / 1e6:.1f}",
        str(row["features"]),
        f"{row['device']}, {row['precision']}, {row['extract_threads']} threads",
        f"{row['cold_s']:.1f}",
        _format_value(row, "warm_s"),
    ]


def _format_value(row: Row, key: str) -> str:
    if key not in row:
        return "failed"
    if key in METRIC_TITLES:
        return format_score(row[key], key).removesuffix("%")
    if not key.endswith("_s"):
        return str(row[key])
    spec = ".3f" if key == "predict_s" else ".2f"
    return f"{row[key]:{spec}} ({row[f'{key}_min']:{spec}} to {row[f'{key}_max']:{spec}})"
