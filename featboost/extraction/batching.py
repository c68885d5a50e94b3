"""Scheduling the decoding and the inference of images on threads, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import numpy as np

from featboost.engines import Engine, Pixels
from featboost.errors import BadImageError
from featboost.samples.identity import hash_pixels
from featboost.store import Features
from featboost.system import open_thread_pool

# Returns the pixels and the file hash of the image at an index, or raises BadImageError.
type ImageLoader = Callable[[int], tuple[Pixels, str]]

# Enough that no thread is idle while the caller writes a shard.
_PENDING_BATCHES_PER_THREAD = 16
_IMAGES_PER_DECODING_TASK = 16


@dataclass(frozen=True)
class EmbeddingBatch:
    """The result of embedding a range of images.

    `hashes`, `pixel_hashes` and `features` have one entry for each of `indices`. `failures` maps
    every other index of the range to the reason why it could not be read.
    """

    indices: list[int]
    hashes: list[str]
    pixel_hashes: list[int]
    features: Features
    failures: dict[int, str]

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return cls(
            [index for batch in batches for index in batch.indices],
            [file_hash for batch in batches for file_hash in batch.hashes],
            [pixel_hash for batch in batches for pixel_hash in batch.pixel_hashes],
            np.concatenate([batch.features for batch in batches]),
            {index: reason for batch in batches for index, reason in batch.failures.items()},
        )


def iter_embedding_batches(
    engine: Engine, embed: Callable[[Pixels], Features], count: int, load: ImageLoader
) -> Iterator[EmbeddingBatch]:
    """Yield the features of images 0 to `count`, in order.

    On a CPU, each thread decodes and embeds a batch of its own. For a GPU, all threads decode
    into one large batch, while other batches transfer and compute.
    """
    with ExitStack() as stack:
        if engine.device == "cpu":
            decoders = None
            batch_size = max(1, min(engine.batch_size, count // engine.threads))
            worker_count = engine.concurrency
        else:
            decoders = stack.enter_context(open_thread_pool(engine.threads))
            batch_size = engine.batch_size
            decoding_batch_count = 1 + engine.threads * _IMAGES_PER_DECODING_TASK // batch_size
            worker_count = engine.concurrency + min(decoding_batch_count, engine.threads + 1)
        workers = stack.enter_context(open_thread_pool(worker_count))
        pending: deque[Future[EmbeddingBatch]] = deque()
        for indices in _split_range(range(count), batch_size):
            pending.append(workers.submit(_embed_batch, engine, embed, load, indices, decoders))
            if len(pending) > _PENDING_BATCHES_PER_THREAD * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _embed_batch(
    engine: Engine,
    embed: Callable[[Pixels], Features],
    load: ImageLoader,
    indices: range,
    decoders: Executor | None,
) -> EmbeddingBatch:
    pixels = engine.allocate_pixels(len(indices))
    hashes: dict[int, str] = {}
    pixel_hashes: dict[int, int] = {}
    failures: dict[int, str] = {}

    def decode_images(task_indices: range) -> None:
        for index in task_indices:
            try:
                pixels[index - indices.start], hashes[index] = load(index)
            except BadImageError as error:
                failures[index] = str(error)
            else:
                pixel_hashes[index] = hash_pixels(pixels[index - indices.start])

    if decoders:
        list(decoders.map(decode_images, _split_range(indices, _IMAGES_PER_DECODING_TASK)))
    else:
        decode_images(indices)
    decoded_indices = sorted(hashes)
    if failures:
        pixels = pixels[[index - indices.start for index in decoded_indices]]
    return EmbeddingBatch(
        decoded_indices,
        [hashes[index] for index in decoded_indices],
        [pixel_hashes[index] for index in decoded_indices],
        embed(pixels),
        dict(sorted(failures.items())),
    )


def _split_range(indices: range, length: int) -> Iterator[range]:
    return (indices[start : start + length] for start in range(0, len(indices), length))
