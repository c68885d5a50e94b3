"""The batches that Keras trains on. Importing this imports Keras."""

from collections.abc import Callable

import keras
import numpy as np

from featboost.config import TrainOptions
from featboost.engines import Pixels
from featboost.samples.table import IndexArray
from featboost.training.augment import augment_images
from featboost.training.objectives import NamedArrays, Objectives, select_targets


class EpochDataset(keras.utils.PyDataset):
    """One pass over `rows`, prefetched by threads.

    A batch depends only on `seeds` and its index, so neither `thread_count` nor resuming changes it.
    """

    def __init__(
        self,
        pixels: Pixels,
        rows: IndexArray,
        objectives: Objectives,
        options: TrainOptions,
        seeds: tuple[int, int],
        thread_count: int,
    ) -> None:
        # Keras prefetches only with at least 2 workers; more than 8 contend for the GIL.
        super().__init__(workers=min(max(thread_count, 2), 8), max_queue_size=16)
        self.pixels = pixels
        self.objectives = objectives
        self.options = options
        self.seeds = seeds
        shuffled_rows = np.random.default_rng(seeds).permutation(rows)
        # Dropping the incomplete batch avoids a second compilation. Its rows differ in each epoch.
        step_count = count_epoch_steps(len(rows), options)
        self.batch_rows = shuffled_rows[: step_count * options.batch_size].reshape(step_count, -1)

    def __len__(self) -> int:
        return len(self.batch_rows)

    def __getitem__(self, index: int) -> tuple[Pixels, NamedArrays, NamedArrays]:
        rows = self.batch_rows[index]
        random = np.random.default_rng([*self.seeds, index + 1])
        images = augment_images(self.pixels, rows, self.options, random)
        return images, *select_targets(self.objectives, rows)


def count_epoch_steps(row_count: int, options: TrainOptions) -> int:
    return max(1, row_count // options.batch_size)


def predict_in_batches[Outputs](
    forward: Callable[[Pixels], Outputs], pixels: Pixels, rows: IndexArray, batch_size: int
) -> Outputs:
    """Return `forward(pixels[rows])`, computed in batches that are all padded to `batch_size`."""
    batch_outputs = [
        forward(pixels[np.resize(rows[start : start + batch_size], batch_size)])
        for start in range(0, len(rows), batch_size)
    ]
    return keras.tree.map_structure(
        lambda *arrays: np.concatenate(arrays)[: len(rows)], *batch_outputs
    )
