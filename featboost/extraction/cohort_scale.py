"""The intensity scale for a cohort with high-depth images, if a model's own study had none."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from featboost.extraction.extractor import Extractor
from featboost.images.intensity import infer_cohort_bit_depth
from featboost.samples import Samples


def adapt_extractors(
    extractors: Sequence[Extractor], samples: Samples, images: Iterable[object] | None = None
) -> list[Extractor]:
    """Return `extractors` with one bit depth for the files of `samples`, or else for `images`."""
    if images is None:
        images = list(map(samples.get_file_path, samples.file_starts.tolist()))
    adapted = []
    for extractor in extractors:
        pixels = infer_cohort_bit_depth(extractor.pixels, images)
        adapted.append(
            extractor if pixels == extractor.pixels else replace(extractor, pixels=pixels)
        )
    return adapted
