"""A registry of named backbones, heads and other components that users choose from."""

from collections.abc import Callable
from typing import Any

from featboost.errors import FeatboostError, suggest_name


class Registry[Entry](dict[str, Entry]):
    """A dict whose missing key raises an error that suggests the closest name."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def make_decorator[Builder: Callable[..., object]](
        self, entry_type: Callable[..., Entry], name: str, details: dict[str, Any]
    ) -> Callable[[Builder], Builder]:
        """Return a decorator that registers a builder, with its docstring's first line as the summary."""

        def register(build: Builder) -> Builder:
            summary = (build.__doc__ or "").strip().partition("\n")[0]
            self[name] = entry_type(name=name, build=build, **{"summary": summary} | details)
            return build

        return register

    def __missing__(self, name: str) -> Entry:
        raise FeatboostError(f"There is no {self.kind} '{name}'. {suggest_name(name, self)}")
