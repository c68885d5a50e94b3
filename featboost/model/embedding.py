"""Embedding files and arrays with a model's extractors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from featboost.bags.reader import split_into_blocks
from featboost.bags.segments import Segments
from featboost.extraction import Extractor
from featboost.extraction.extractor import ImageLoader
from featboost.images import to_pixels
from featboost.samples import Samples, make_string_array
from featboost.samples.bags import concatenate_ranges
from featboost.samples.identity import assign_identities
from featboost.samples.table import IndexArray
from featboost.store import Features
from featboost.system import Progress


@dataclass(frozen=True, eq=False)
class EmbeddedRows:
    """The `features` of the requested rows that `is_read` marks, and the errors of the others."""

    features: Features
    is_read: NDArray[np.bool_]
    failures: list[str]


@dataclass(frozen=True, eq=False)
class EmbeddedSamples(EmbeddedRows):
    """`samples` are the rows that were read, with their content hashes."""

    samples: Samples


def embed_rows(
    samples: Samples,
    extractors: Sequence[Extractor],
    rows: IndexArray,
    progress: Progress,
    images: Sequence[NDArray[np.generic]] | None = None,
) -> EmbeddedSamples:
    """Embed the files of `rows`, or else those of `images`.

    A slide or a volume with an unreadable part is unreadable as a whole.
    """
    samples = samples.subset(rows)

    def make_loader(extractor: Extractor) -> ImageLoader:
        if images is None:
            return extractor.make_loader(samples)
        return lambda index: (to_pixels(images[rows[index]], extractor.size, extractor.pixels), "")

    batches = [
        extractor.embed_all(len(rows), make_loader(extractor), progress) for extractor in extractors
    ]
    files = Segments(np.diff(samples.file_starts, append=len(rows)))
    file_indices = files.repeat_rows(np.arange(len(files.sizes)))
    failures = {
        int(file_indices[index]): reason
        for batch in batches
        for index, reason in batch.failures.items()
    }
    is_read = ~np.isin(file_indices, list(failures))
    features = np.hstack([batch.features[is_read[batch.indices]] for batch in batches])
    hashes = make_string_array(batches[0].hashes)[is_read[batches[0].indices]]
    read_samples = replace(samples.subset(is_read), hashes=hashes)
    pixel_hashes = np.array(batches[0].pixel_hashes, np.uint64)[is_read[batches[0].indices]]
    read_samples = assign_identities(read_samples, pixel_hashes)
    return EmbeddedSamples(features, is_read, list(failures.values()), read_samples)


def embed_samples(
    samples: Samples, extractors: Sequence[Extractor], progress: Progress
) -> Iterator[EmbeddedSamples]:
    """Embed all of `samples`, in blocks of whole files."""
    files = Segments(np.diff(samples.file_starts, append=len(samples)))
    for file_indices in split_into_blocks(files.sizes):
        rows = concatenate_ranges(files.starts[file_indices], files.sizes[file_indices])

        def report_progress(stage: str, count: int, total: int, offset: int = rows[0]) -> None:
            progress(stage, offset + count, len(samples))

        yield embed_rows(samples, extractors, rows, report_progress)
