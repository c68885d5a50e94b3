"""The resources that a computation may use."""

from dataclasses import dataclass, replace
from typing import Self

from featboost.system import Progress, discard_progress, resolve_thread_count


@dataclass(frozen=True)
class ExecutionContext:
    """Settings that affect how a computation runs, but not what it computes.

    Parameters
    ----------
    thread_count : int
    progress : callable
        Called with a stage's name, the completed count and the total count.
    use_gpu : bool
        Whether a GPU may be used if one is available.
    """

    thread_count: int = 1
    progress: Progress = discard_progress
    use_gpu: bool = True

    @classmethod
    def from_options(
        cls, threads: int | None, progress: Progress = discard_progress, device: str = "auto"
    ) -> Self:
        """Build a context from a recipe's `threads`, an upper bound, and its `device`."""
        return cls(resolve_thread_count(threads), progress, use_gpu=device != "cpu")

    def disable_progress(self) -> Self:
        """Return a context for nested work, whose stages would overwrite the caller's."""
        return replace(self, progress=discard_progress)
