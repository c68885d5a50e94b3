"""Decompression of the next volume while the slices of the current one are embedded."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from featboost.errors import BadImageError
from featboost.images.formats import is_voxel_file, translate_read_errors
from featboost.images.volumes import open_voxel_volume


def plan_prefetches(files: Sequence[str], start_rows: Sequence[int]) -> Mapping[int, str]:
    """Map the first row of each of the volume `files` to the next file, if that is a voxel file."""
    pairs = zip(start_rows, files, files[1:], strict=False)
    return {
        row: following
        for row, file, following in pairs
        if following != file and is_voxel_file(following)
    }


def start_prefetch(file: str) -> None:
    """Read `file` into the slab cache in a new thread.

    One file inflates on one core, so all other threads would otherwise wait for it.
    """

    def prefetch() -> None:
        # Reading the file's slices reports any error.
        with suppress(BadImageError), translate_read_errors(file):
            open_voxel_volume(file).prefetch()

    threading.Thread(target=prefetch, name="featboost-prefetch").start()
