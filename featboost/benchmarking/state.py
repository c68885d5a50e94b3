"""The measurements so far, saved after each one so that an interrupted benchmark resumes."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

from featboost.benchmarking.measurements import Measurement
from featboost.errors import FeatboostError, Option
from featboost.system import write_atomically

STATE_FILE = "benchmark.json"


class BenchmarkState(Struct):
    """`cells` has the keys "BACKBONE" and "BACKBONE|HEAD". A failed cell holds only an `error`."""

    settings_id: str
    method: str = ""
    cells: dict[str, Measurement] = {}

    @classmethod
    def from_directory(cls, directory: Path, settings_id: str) -> Self:
        """Read the state in `directory`, which must be empty or have the same `settings_id`."""
        if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
            return cls(settings_id)
        hint = f"Choose another {Option('output')}."
        try:
            state = msgspec.json.decode((directory / STATE_FILE).read_bytes(), type=cls)
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError) as error:
            raise FeatboostError(f"{directory} exists, and holds no benchmark. {hint}") from error
        if state.settings_id != settings_id:
            raise FeatboostError(
                f"{directory} holds a benchmark of other images, options or hardware. {hint}"
            )
        return state

    def is_done(self, key: str) -> bool:
        return key in self.cells and "error" not in self.cells[key]

    def discard_backbone(self, backbone: str) -> None:
        self.cells = {
            key: cell for key, cell in self.cells.items() if key.split("|")[0] != backbone
        }

    def record(self, key: str, measure: Callable[[], Measurement], directory: Path) -> None:
        """Store the result of `measure`, or its error, and save the state."""
        try:
            self.cells[key] = measure()
        except OSError:
            raise
        except Exception as error:  # One cell's failure must not stop the other cells.
            self.cells[key] = {"error": " ".join(str(error).split()) or type(error).__name__}
        self.save(directory)

    def save(self, directory: Path) -> None:
        with write_atomically(directory / STATE_FILE) as partial_path:
            partial_path.write_bytes(msgspec.json.format(msgspec.json.encode(self)))

    def build_rows(self, backbones: Sequence[str], heads: Sequence[str]) -> list[Measurement]:
        """Return one row for each backbone and head."""
        rows = []
        for backbone in backbones:
            for head in heads:
                row: Measurement = {"backbone": backbone, "head": head, **self.cells[backbone]}
                if self.is_done(backbone):
                    row |= self.cells.get(f"{backbone}|{head}", {})
                rows.append(row)
        return rows
