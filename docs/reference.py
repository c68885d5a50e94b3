"""Write reference.md from the docstrings of featboost's public names."""

import inspect
import re
from pathlib import Path

import featboost

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """# API reference

`make reference` writes this page from the docstrings. In the examples, `tiles` and `other-tiles` are
directories of 90 and 45 synthetic images in three classes. [The Python page](python.md) is the guide.
"""


def iter_public_names():
    """Yield each public function and class, and each class's methods that have an example."""
    for name in featboost.__all__:
        yield name, (value := getattr(featboost, name))
        for member, method in vars(value).items() if inspect.isclass(value) else ():
            if inspect.isfunction(method) and "Examples" in (method.__doc__ or ""):
                yield f"{name}.{member}", method


def format_signature(name, value):
    def strip_parameter(parameter):
        is_plain = isinstance(parameter.default, str | int | float | None)
        default = parameter.default if is_plain or parameter.default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(value).parameters.values()
    signature = inspect.Signature(
        [strip_parameter(item) for item in parameters if item.name != "self"]
    )
    return f"    {name}{signature}\n".replace("Ellipsis", "...")


def format_entry(name, value):
    summary, *sections = re.split(r"(?m)^(\w+)\n-{3,}\n", inspect.getdoc(value))
    parts = [f"{'###' if '.' in name else '##'} {name}\n"]
    if inspect.isfunction(value) or "Parameters" in sections:
        parts.append(format_signature(name, value))
    parts.append(f"{summary.strip()}\n")
    for title, text in zip(sections[::2], sections[1::2], strict=True):
        if title == "Examples":
            parts.append(f"```pycon\n{text.strip()}\n```\n")
            continue
        items = re.findall(r"(?m)^(\S.*?)(?: : (.*))?\n((?: +.*\n)*)", text)
        cells = (
            (f"`{names}`", kind, " ".join(description.split()))
            for names, kind, description in items
        )
        rows = "".join(f"| {' | '.join(item)} |\n" for item in cells)
        parts.append(f"| {title} | Type | |\n|---|---|---|\n{rows}")
    return "\n".join(parts)


def render_page():
    return "\n".join([INTRODUCTION, *(format_entry(*item) for item in iter_public_names())])


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
