"""Renders the HTML templates. Every value is escaped."""

import base64
import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from featboost import __version__
from featboost.errors import format_count
from featboost.flags import format_as_flags
from featboost.report import formatting
from featboost.report.legend import get_class_colour
from featboost.system import write_atomically

if TYPE_CHECKING:
    import jinja2

_CODE_PATTERN = re.compile(r"(`[^`\n]+`)")
_FILTERS = (
    format_as_flags,
    format_count,
    get_class_colour,
    formatting.describe_covariate_ablation,
    formatting.describe_operating_point,
    formatting.describe_outcome,
    formatting.format_class_counts,
    formatting.format_interval,
    formatting.format_score,
    formatting.get_plain_notes,
)


def render_template(template: str, **context: object) -> str:
    """Render `template`, which is a path within the package."""
    return _create_environment().get_template(template).render(version=__version__, **context)


def write_page(path: Path, template: str, **context: object) -> None:
    """Render `template` and write it atomically to `path`."""
    with write_atomically(path) as temporary_path:
        # A file name need not be valid Unicode.
        temporary_path.write_text(render_template(template, **context), "utf-8", "backslashreplace")


def _split_message(text: str) -> Iterator[tuple[str, bool]]:
    """Yield the parts of a message, and whether each is a flag or a command."""
    for part in _CODE_PATTERN.split(text):
        formatted = format_as_flags(part)
        if formatted != part or part.startswith(("`--", "`featboost ")):
            yield formatted.strip("`"), True
        else:
            yield part, False


def _hash_script(script: str) -> str:
    """Return the content security policy source that allows this script and no other."""
    return "sha256-" + base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


@functools.cache
def _create_environment() -> jinja2.Environment:
    import jinja2

    from featboost.report.template_cache import open_template_cache

    environment = jinja2.Environment(
        bytecode_cache=open_template_cache(),
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        {function.__name__: function for function in _FILTERS},
        format_integer="{:,}".format,
        hash_script=_hash_script,
        split_message=_split_message,
    )
    return environment
