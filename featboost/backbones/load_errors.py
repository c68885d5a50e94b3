"""Error messages for a pretrained torch network that cannot be loaded."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from featboost.errors import FeatboostError, format_count, format_list


def check_state_dict_keys(
    source: str,
    missing: Sequence[str],
    unexpected: Sequence[str],
    mismatched: Sequence[str],
    hint: str,
) -> None:
    """Reject weights that leave part of a network uninitialized, or that belong to a larger one."""
    keys_by_template = {
        "it lacks {}": missing,
        "the network does not use {}": unexpected,
        "it has the wrong shape for {}": mismatched,
    }
    problems = []
    for template, keys in keys_by_template.items():
        if keys:
            problem = template.format(format_count(len(keys), "array"))
            problems.append(f"{problem} ({format_list(sorted(keys), max_count=2)})")
    if problems:
        raise FeatboostError(f"{source} does not match the network: {'; '.join(problems)}.\n{hint}")


@contextmanager
def translate_load_errors(name: str, offline_hint: str) -> Iterator[None]:
    """Convert a library's exception to a FeatboostError that names the cause and the fix."""
    try:
        yield
    except FeatboostError:
        raise
    except Exception as error:  # The hub's clients raise dozens of unrelated types.
        raise FeatboostError(
            f"{name} cannot be loaded: {_describe_cause(error)}\n"
            f"Check the name. A gated model needs `hf auth login`. Offline, {offline_hint}"
        ) from error


def _describe_cause(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause:
        if type(cause).__name__ == "LocalEntryNotFoundError":
            return "its files are not on this machine, and no download was possible."
        cause = cause.__cause__
    message = str(error).strip()
    if re.search(r"custom code|trust_remote_code", message):
        return "it needs code from its repository, which featboost does not run."
    if "weights_only" in message:
        return (
            "its file is corrupt, or holds pickled Python objects, which featboost does not load."
        )
    return message.partition("\n")[0][:200]
