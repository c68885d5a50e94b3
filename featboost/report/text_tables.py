"""Writes tables as Markdown and LaTeX. Users' names are escaped in both."""

import re
from pathlib import Path

from featboost.flags import format_as_flags

# Rows of cells, with the header first.
type TextTable = list[list[str]]

_LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        **{character: f"\\{character}" for character in "&%$#_{}"},
    }
)


def write_text_tables(tables: dict[str, TextTable], notes: list[str], stem: Path) -> None:
    """Write STEM.md and STEM.tex, with `tables` under their titles and then `notes`."""
    notes = [format_as_flags(note) for note in notes]
    markdown_blocks = [
        *(f"### {title}\n\n{format_markdown_table(table)}" for title, table in tables.items()),
        *map(_escape_markdown, notes),
    ]
    latex_blocks = [
        r"% Needs \usepackage{booktabs}.",
        *(_format_latex_table(title, table) for title, table in tables.items()),
        *map(_escape_latex, notes),
    ]
    for suffix, blocks in ((".md", markdown_blocks), (".tex", latex_blocks)):
        stem.with_suffix(suffix).write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def format_markdown_table(table: TextTable) -> str:
    header, *body = ("| " + " | ".join(map(_escape_markdown, row)) + " |" for row in table)
    return "\n".join([header, "|---" * len(table[0]) + "|", *body])


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\|*<>\[\]`])", r"\\\1", text)


def _escape_latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)


def _format_latex_table(title: str, table: TextTable) -> str:
    header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in table)
    lines = [
        r"\begin{table}",
        rf"\caption{{{_escape_latex(title)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}",
        r"\toprule",
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines)
