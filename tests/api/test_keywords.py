"""Python callers get keyword arguments, and the command line gets flags."""

import ast
import inspect
import re
from pathlib import Path
from typing import get_args

import pytest

import featboost
from featboost import FeatboostError
from featboost.cli import main
from featboost.errors import Option
from featboost.flags import FLAG_NAMES, format_as_flags

PACKAGE = Path(featboost.__file__).parent
COMMANDS = sorted(main.commands.keys() - {"list", "serve"})


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_a_typed_keyword_argument(command):
    function = getattr(featboost, {"import": "import_features"}.get(command, command))
    parameters = inspect.signature(function).parameters
    keywords = set(parameters)
    if "options" in parameters:
        (keyword_class,) = get_args(parameters["options"].annotation)
        keywords |= keyword_class.__annotations__.keys()
    assert {parameter.name for parameter in main.commands[command].params} <= keywords


def test_public_signatures_can_be_inspected():
    functions = []
    for name in featboost.__all__:
        value = getattr(featboost, name)
        members = vars(value).items() if inspect.isclass(value) else [(name, value)]
        functions += [item for key, item in members if inspect.isfunction(item) and key[0] != "_"]
    assert len([inspect.signature(function) for function in functions]) > 30


def test_error_names_a_keyword_in_python_and_a_flag_in_the_terminal(cli, tiles_store):
    with pytest.raises(FeatboostError, match="`folds` or `test_size`"):
        featboost.classify(tiles_store, folds=3, test_size=0.2)
    output = cli("classify", tiles_store, "--folds", 3, "--test-size", 0.2, fails=True)
    assert "--folds or --test-size" in output


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (Option("split", "grouped"), "--split grouped"),
        (Option("skip_bad", True), "--skip-bad"),
        (Option("output"), "-o"),
        (Option("classes", ["a", "b"]), "--classes a,b"),
        (Option("positive", "x; rm y"), "--positive 'x; rm y'"),
        ("`notes=a b`.png and `seed=a b`", "`notes=a b`.png and `seed=a b`"),
    ],
)
def test_format_as_flags_converts_only_options(text, expected):
    assert format_as_flags(str(text)) == expected


def test_library_messages_spell_no_flag():
    flags = "|".join(name.replace("_", "-") for name in FLAG_NAMES)
    violations = []
    for path in sorted(set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("cli/*.py"))):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            is_message = isinstance(node, ast.Constant) and node not in docstrings
            if is_message and re.search(rf"(?<![\w-])--({flags})\b", str(node.value)):
                violations.append(f"{path.relative_to(PACKAGE)}:{node.lineno}")
    assert not violations
