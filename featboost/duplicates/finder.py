"""The entry point of the search: exact duplicates, a canonical order and the result cache."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from featboost.duplicates.thumbnail_cache import SOURCE_SIDE, ThumbnailCache
from featboost.system import Progress, discard_progress, get_cache_directory, write_atomically

# Increment this with any change that can alter the groups: it is part of the cache key.
GROUPING_VERSION = 4


def find_duplicates(
    hashes: Sequence[str],
    load: Callable[[int, int], NDArray[np.uint8]],
    *,
    threads: int,
    progress: Progress = discard_progress,
    loading: str = "",
    thumbnails: ThumbnailCache | None = None,
) -> NDArray[np.int64]:
    """Group near-duplicate images: rotated, flipped, cropped, resized or re-encoded copies.

    Parameters
    ----------
    hashes : sequence of str
        Each image's content hash. Only one image per hash is loaded.
    load : callable
        `load(i, side)` returns all of image `i` as side × side × 3 RGB. It is called from several
        threads, and not at all if the result for `hashes` is cached.
    threads : int
        The number of threads.
    progress : callable, optional
        Called with a stage name, the completed count and the total.
    loading : str, optional
        Any other input that determines the pixels of `load`. It is part of the cache key.
    thumbnails : ThumbnailCache, optional
        Images that it holds are not loaded. The search clears it.

    Returns
    -------
    ndarray of int64
        One group id per image, consecutive from 0. An image's id depends on neither the input order
        nor the thread count.

    Examples
    --------
    >>> image, other = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), dtype=np.uint8)
    >>> images = [image, other, np.rot90(image)]
    >>> def load(i, side):
    ...     return images[i].repeat(side // 16, axis=0).repeat(side // 16, axis=1)
    >>> find_duplicates(["0a", "0b", "0c"], load, threads=1).tolist()
    [0, 1, 0]
    """
    # Processing in hash order makes the result independent of the input order.
    input_index_by_hash = {content: i for i, content in enumerate(hashes)}
    distinct = sorted(input_index_by_hash)
    if len(distinct) < 2:
        return np.zeros(len(hashes), np.int64)

    key = hashlib.sha256(
        "\n".join([str(GROUPING_VERSION), loading, *distinct]).encode()
    ).hexdigest()
    groups = _load_cached_groups(key)
    if groups is None:
        from featboost.duplicates.clustering import cluster_duplicates
        from featboost.duplicates.thumbnails import make_thumbnail

        cache = thumbnails or ThumbnailCache()

        def load_thumbnail(index: int) -> NDArray[np.uint8]:
            thumbnail = cache.get(distinct[index])
            if thumbnail is None:
                return make_thumbnail(load(input_index_by_hash[distinct[index]], SOURCE_SIDE))
            return thumbnail

        groups = cluster_duplicates(len(distinct), load_thumbnail, cache.clear, threads, progress)
        _save_cached_groups(key, groups)
    index_by_hash = {content: i for i, content in enumerate(distinct)}
    return groups[[index_by_hash[content] for content in hashes]]


def _compute_checksum(key: str, ids: bytes) -> bytes:
    return hashlib.sha256(key.encode() + ids).digest()


def _load_cached_groups(key: str) -> NDArray[np.int64] | None:
    try:
        entry = (get_cache_directory("groups") / key).read_bytes()
    except OSError:
        return None
    checksum, ids = entry[:32], entry[32:]
    return np.frombuffer(ids, "<i8") if checksum == _compute_checksum(key, ids) else None


def _save_cached_groups(key: str, groups: NDArray[np.int64]) -> None:
    ids = groups.astype("<i8").tobytes()
    # A full or read-only cache must not fail this run.
    with suppress(OSError), write_atomically(get_cache_directory("groups") / key) as partial:
        partial.write_bytes(_compute_checksum(key, ids) + ids)
