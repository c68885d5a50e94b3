"""The checkpoint from which an interrupted training resumes, and a finished training's weights."""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from featboost.backbones import backbones
from featboost.config import Recipe
from featboost.errors import FeatboostError
from featboost.system import write_atomically
from featboost.training.data_split import TrainingSplit

WEIGHTS_FILE = "weights.npz"
CHECKPOINT_PATTERN = "checkpoint-{}.npz"
_METADATA_KEY = "about"
_REVISION = 3  # Increment when the same settings start to train differently.

type WeightArrays = list[NDArray[np.generic]]


@dataclass
class Checkpoint:
    """The state after the last complete epoch. `best_weights` are those after `best_epoch`."""

    history: dict[str, list[float]] = field(default_factory=dict)
    best_epoch: int = 0
    seconds: float = 0.0
    state: WeightArrays = field(default_factory=list)
    best_weights: WeightArrays = field(default_factory=list)

    @property
    def epoch_count(self) -> int:
        return len(self.history.get("loss", ()))

    def write(self, path: Path) -> None:
        metadata = [self.history, self.best_epoch, self.seconds, len(self.state)]
        _write_archive(path, metadata, [*self.state, *self.best_weights])

    @classmethod
    def read(cls, path: Path) -> Self:
        (history, best_epoch, seconds, state_count), arrays = _read_archive(
            path, tuple[dict[str, list[float]], int, float, int], "Delete it to restart training."
        )
        return cls(history, best_epoch, seconds, arrays[:state_count], arrays[state_count:])


def make_checkpoint_name(
    recipe: Recipe, data_split: TrainingSplit, source_hashes: Sequence[str]
) -> str:
    """Hash everything that determines the weights, so that only the same training resumes.

    `source_hashes` identify the teacher and the initial weights.
    """
    import keras

    backbone = backbones[recipe.extractor.backbone]
    is_development = np.isin(data_split.labelled_rows, data_split.development_rows)
    inputs = [
        _REVISION,
        recipe.train,
        recipe.pixels,
        recipe.seed,
        [backbone.name, backbone.revision, recipe.extractor.pooling],
        data_split.samples.hashes[data_split.train_rows].tolist(),
        data_split.samples.hashes[data_split.validation_rows].tolist(),
        data_split.target.name,
        data_split.labels[is_development].tolist() if data_split.split else [],
        list(source_hashes),
        keras.backend.backend(),  # Each backend stores its random state in its own format.
    ]
    return CHECKPOINT_PATTERN.format(xxhash.xxh3_64_hexdigest(msgspec.json.encode(inputs)))


def write_weights(arrays: WeightArrays, weights_id: str, directory: Path) -> None:
    _write_archive(directory / WEIGHTS_FILE, weights_id, arrays)


def read_weights(model_file: str, weights_id: str) -> WeightArrays:
    """Read the trainable weights beside `model_file`, whose own graph supports inference only."""
    path = Path(model_file).with_name(WEIGHTS_FILE)
    hint = f"To continue training from {model_file}, keep it in its run directory."
    stored_id, arrays = _read_archive(path, str, hint)
    if stored_id != weights_id:
        raise FeatboostError(f"{path} is from another run.\n{hint}")
    return arrays


def _write_archive(path: Path, metadata: object, arrays: WeightArrays) -> None:
    with write_atomically(path) as partial_path, partial_path.open("wb") as file:
        np.savez(file, *arrays, allow_pickle=False, **{_METADATA_KEY: json.dumps(metadata)})


def _read_archive[Metadata](
    path: Path, metadata_type: type[Metadata], hint: str
) -> tuple[Metadata, WeightArrays]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = [archive[f"arr_{index}"] for index in range(len(archive.files) - 1)]
            return msgspec.convert(json.loads(str(archive[_METADATA_KEY])), metadata_type), arrays
    except (FileNotFoundError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise FeatboostError(f"{path} is missing or corrupt.\n{hint}") from error
