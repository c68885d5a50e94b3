"""From the inputs of `predict` to a stream of whole bags."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from featboost.bags.batch import Batch
from featboost.bags.reader import split_into_blocks
from featboost.bags.segments import Segments
from featboost.config import DataOptions
from featboost.errors import FeatboostError
from featboost.extraction import Extractor
from featboost.extraction.cohort_scale import adapt_extractors
from featboost.extraction.concatenation import FeatureReader, make_concatenated_reader
from featboost.extraction.extractor import to_image_list
from featboost.model.card import ModelCard
from featboost.model.embedding import EmbeddedRows, embed_rows
from featboost.model.slide_scale import check_has_slide_scale
from featboost.samples import Samples, find_samples
from featboost.samples.bags import BagIndex, FileIndex, check_has_patients
from featboost.samples.clinical_tables import join_tables
from featboost.samples.filename_ids import assign_filename_ids
from featboost.samples.labels import apply_training_schema
from featboost.samples.table import IndexArray
from featboost.store import ExtractorCard, FeatureStore
from featboost.store.hdf5 import is_store_path
from featboost.system import Progress, StrPath

if TYPE_CHECKING:
    from pandas import DataFrame
    from PIL.Image import Image

type ImageInput = StrPath | NDArray[np.generic] | Image
type InputItem = str | FeatureStore | NDArray[np.generic] | Image
type Inputs = ImageInput | FeatureStore | DataFrame | Iterable[ImageInput | FeatureStore]


class _Source(NamedTuple):
    """One input's instances, and the function that reads or embeds some of them."""

    samples: Samples
    read: Callable[[IndexArray, Progress], EmbeddedRows]


class InputBlock(NamedTuple):
    """The readable bags of one block, their instances, and the errors of the unreadable files."""

    bag_indices: IndexArray
    instances: Samples
    batch: Batch
    failures: list[str]


@dataclass(frozen=True, eq=False)
class InputStream:
    """All inputs as one table, so that a bag can span several of them.

    `bags` has one row per prediction, and `bag_index` lists their rows of `instances`.
    """

    bags: Samples
    bag_index: BagIndex
    instances: Samples
    sources: Sequence[_Source]

    def iter_blocks(self, progress: Progress) -> Iterator[InputBlock]:
        """Read or embed the bags block by block, so that memory does not grow with their number."""
        sizes = self.bag_index.sizes
        total_count = int(sizes.sum())
        completed_count = 0

        def report_progress(stage: str, count: int, total: int) -> None:
            progress(stage, completed_count + count, total_count)

        for bag_indices in split_into_blocks(sizes):
            files = self.bag_index.get_files(bag_indices)
            rows, instances = files.rows, files.expand(self.instances)
            source_ends = np.cumsum([len(source.samples) for source in self.sources])
            source_indices = np.searchsorted(source_ends, rows, side="right")
            parts, positions = [], []
            for source_index in np.unique(source_indices):
                source = self.sources[source_index]
                positions.append(np.flatnonzero(source_indices == source_index))
                source_rows = rows[positions[-1]] - source_ends[source_index] + len(source.samples)
                parts.append(source.read(source_rows, report_progress))
                completed_count += len(source_rows)
            read_positions = np.concatenate(
                [indices[part.is_read] for indices, part in zip(positions, parts, strict=True)]
            )
            features = parts[0].features
            if len(parts) > 1:
                features = np.concatenate([part.features for part in parts])
                features = features[np.argsort(read_positions)]
                read_positions.sort()
            instance_bags = Segments(sizes[bag_indices]).repeat_rows(bag_indices)[read_positions]
            read_bags, read_sizes = np.unique(instance_bags, return_counts=True)
            yield InputBlock(
                read_bags,
                instances.subset(read_positions),
                Batch.from_sizes(features, read_sizes),
                [failure for part in parts for failure in part.failures],
            )


def open_inputs(
    inputs: Inputs,
    card: ModelCard,
    options: DataOptions,
    tables: Sequence[str],
    get_extractors: Callable[[], list[Extractor]],
) -> InputStream:
    """List the inputs, join `tables`, and group the instances as `card` says. Nothing is embedded.

    Bags keep the order of their first files.
    """
    needs_ids = card.takes_patients or bool(tables) or options.group_pattern is not None
    sources = list(_iter_sources(inputs, card, options, needs_ids, get_extractors))
    if not sources:
        raise FeatboostError("There is nothing to predict. Name an image, a directory or a store.")
    instances = _concatenate_sources([source.samples for source in sources])
    check_has_slide_scale(card, instances)
    files = FileIndex.from_samples(instances)
    file_samples = join_tables(files.samples, tables, options, (), is_label_optional=True)
    if card.takes_patients:
        check_has_patients(file_samples)
    bag_index = BagIndex.from_files(replace(files, samples=file_samples), card.takes_patients)
    source_name = " with ".join(tables) or instances.source
    covariate_names = [covariate.name for covariate in card.covariates]
    bags = bag_index.build_table(card.takes_patients, covariate_names, source_name)
    if not card.takes_patients:
        # A slide's or a volume's row is recognized by the coordinates of its first instance.
        bags = replace(bags, coords=bag_index.files.samples.coords[bag_index.start_indices])
    return InputStream(replace(bags, source=source_name), bag_index, instances, sources)


def list_inputs(inputs: Inputs) -> list[InputItem]:
    """Return `inputs` as a list of path strings, stores, arrays and Pillow images."""
    items = cast(Iterable[object], [inputs] if _is_single_input(inputs) else inputs)
    return cast(list[InputItem], to_image_list(items))


def open_matching_stores(
    inputs: Sequence[StrPath | FeatureStore], cards: Sequence[ExtractorCard]
) -> Iterator[list[FeatureStore]]:
    """Yield the stores in sets that have one for each of a model's extractor `cards`."""
    stores = [item if isinstance(item, FeatureStore) else FeatureStore(item) for item in inputs]
    if len(stores) % len(cards):
        names = ", ".join(card.network.backbone for card in cards)
        raise FeatboostError(f"This model needs one store from each of {names}, in that order.")
    for start in range(0, len(stores), len(cards)):
        store_set = stores[start : start + len(cards)]
        for store, card in zip(store_set, cards, strict=True):
            # Apart from the window, which is compared, decoders differ only on unusual files.
            store_card = structs.replace(store.card, decoder=card.decoder)
            if differences := store_card.describe_differences(card):
                raise FeatboostError(
                    f"{store.path} is from another extractor than the model: "
                    f"{'; '.join(differences)}.\nPredict from the images, or extract them "
                    "with the options that `featboost info` shows for the model."
                )
        yield store_set


def _iter_sources(
    inputs: Inputs,
    card: ModelCard,
    options: DataOptions,
    needs_ids: bool,
    get_extractors: Callable[[], list[Extractor]],
) -> Iterator[_Source]:
    def find_files(source: str | DataFrame, is_relative: bool) -> Samples:
        """Paths stay as the user gave them: relative to the working directory, or absolute."""
        pixels = card.extractors[0].pixels
        samples = find_samples(
            source,
            options,
            pixels,
            ids=needs_ids,
            needs_labels=False,
            columns=(),
            training_schema=card.training_schema,
        )
        root = os.path.relpath(samples.root).replace(os.sep, "/") if is_relative else samples.root
        return replace(
            samples, root="" if root == "." else root, previews={}
        ).merge_root_into_paths()

    if hasattr(inputs, "columns"):
        samples = find_files(inputs, is_relative=True)
        yield _Source(
            samples, partial(embed_rows, samples, adapt_extractors(get_extractors(), samples))
        )
        return
    items = list_inputs(inputs)
    for kind, group in groupby(enumerate(items), key=lambda pair: _get_input_kind(pair[1])):
        positions, values = zip(*group, strict=True)
        if kind == "store":
            for stores in open_matching_stores(values, card.extractors):
                samples = apply_training_schema(stores[0].samples, card.training_schema)
                if options.group_pattern:
                    samples = assign_filename_ids(samples, options.group_pattern)
                yield _Source(samples, partial(_read_store, make_concatenated_reader(stores)))
        elif kind == "path":
            parts = [find_files(path, not os.path.isabs(path)) for path in values]
            samples = _concatenate_sources(parts)
            yield _Source(
                samples, partial(embed_rows, samples, adapt_extractors(get_extractors(), samples))
            )
        else:
            samples = Samples.from_paths("", [f"image {position}" for position in positions])
            extractors = adapt_extractors(get_extractors(), samples, values)
            yield _Source(samples, partial(embed_rows, samples, extractors, images=values))


def _concatenate_sources(parts: Sequence[Samples]) -> Samples:
    if len(parts) == 1:
        return parts[0]
    if len({part.root for part in parts}) > 1:
        parts = [part.merge_root_into_paths() for part in parts]
    notes = dict.fromkeys(note for part in parts for note in part.notes)
    return replace(Samples.concatenate(parts), notes=tuple(notes))


def _read_store(read: FeatureReader, rows: IndexArray, progress: Progress) -> EmbeddedRows:
    features = read(rows)
    progress("Predicting", len(rows), len(rows))
    return EmbeddedRows(features, np.ones(len(rows), bool), [])


def _is_single_input(inputs: Inputs) -> bool:
    if isinstance(inputs, np.ndarray):
        return inputs.ndim == 3 and inputs.shape[2] <= 4
    # A Pillow image is recognized without importing Pillow.
    return isinstance(inputs, str | os.PathLike | FeatureStore) or hasattr(inputs, "getexif")


def _get_input_kind(item: object) -> str:
    if isinstance(item, FeatureStore) or (isinstance(item, str) and is_store_path(item)):
        return "store"
    return "path" if isinstance(item, str) else "pixels"
