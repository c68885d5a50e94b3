"""Separation of parallel DICOM slices into echoes, phases and time points."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

# With fewer slices per position than this, repeats are overlaps within one volume.
_MIN_REPEAT_RATIO = 1.5

# Numbers sort before text, and by value.
type SortKey = tuple[float, str]


class Acquisition(NamedTuple):
    """The header values that distinguish slices at one position.

    Slices with different `dimensions`, such as the echo, belong to different volumes. `counters`,
    such as the trigger time, may also vary within one volume.
    """

    dimensions: tuple[str, ...]
    counters: tuple[str, ...]


def split_acquisitions(
    depths: Sequence[float], get_acquisition: Callable[[int], Acquisition]
) -> list[list[int]]:
    """Partition slice indices into volumes, each sorted by depth.

    `depths` are positions along the slice normal, in instance order. Slices that share no position,
    and those that all share one, as in a cine loop, are a single volume.
    """
    indices = list(range(len(depths)))
    volumes = [indices]
    if 1 < len(set(depths)) < len(depths):
        acquisitions = [get_acquisition(index) for index in indices]
        counters = [_make_sort_keys(acquisition.counters) for acquisition in acquisitions]
        parts = _partition(indices, lambda index: _make_sort_keys(acquisitions[index].dimensions))
        volumes = [volume for part in parts for volume in _split_repeats(part, depths, counters)]
    return [sorted(volume, key=depths.__getitem__) for volume in volumes]


def _split_repeats(
    indices: list[int], depths: Sequence[float], counters: Sequence[tuple[SortKey, ...]]
) -> list[list[int]]:
    def count_positions(part: Iterable[int]) -> int:
        return len({depths[index] for index in part})

    position_count = count_positions(indices)
    if position_count == 1 or len(indices) < _MIN_REPEAT_RATIO * position_count:
        return [indices]
    for column in zip(*counters, strict=True):
        parts = _partition(indices, column.__getitem__)
        # A counter that identifies volumes is constant over most positions.
        if len(parts) > 1 and all(2 * count_positions(part) > position_count for part in parts):
            return [volume for part in parts for volume in _split_repeats(part, depths, counters)]
    # Otherwise volume k consists of the k-th slice at each position.
    occurrences: Counter[float] = Counter()
    ranks = {}
    for index in sorted(indices, key=counters.__getitem__):
        occurrences[depths[index]] += 1
        ranks[index] = occurrences[depths[index]]
    return _partition(indices, ranks.__getitem__)


def _partition(indices: Iterable[int], get_key: Callable[[int], Hashable]) -> list[list[int]]:
    """Group `indices` by key, in ascending key order."""
    parts = defaultdict(list)
    for index in indices:
        parts[get_key(index)].append(index)
    return [parts[key] for key in sorted(parts)]  # type: ignore[type-var]


def _make_sort_keys(values: Iterable[str]) -> tuple[SortKey, ...]:
    keys = []
    for value in values:
        is_number = value.replace(".", "", 1).removeprefix("-").isdecimal()
        keys.append((float(value), "") if is_number else (float("inf"), value))
    return tuple(keys)
