"""The result type of an audit's checks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from featboost.samples.table import IndexArray


@dataclass(frozen=True, eq=False)
class Finding:
    """The result of one check.

    Attributes
    ----------
    key : str
        The check's key in audit.json.
    title, summary, advice : str
    status : {"problem", "note", "ok", "skipped"}
        "skipped" means that the data cannot show the problem.
    sets : sequence of arrays
        Row indices of the files to compare side by side.
    figures : mapping, optional
        Further fields of the check in audit.json.
    """

    key: str
    title: str
    status: Literal["problem", "note", "ok", "skipped"]
    summary: str
    advice: str = ""
    sets: Sequence[IndexArray] = ()
    figures: Mapping[str, object] | None = None
