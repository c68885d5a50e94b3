"""The labelled prediction units of a run, with their features."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from featboost.bags.aggregator import FittedAggregator
from featboost.bags.batch import Batch, Covariates, select_covariates
from featboost.bags.reader import BagReader, BagStatistics
from featboost.config import Recipe, SplitOptions
from featboost.evaluation.results import Unit
from featboost.evaluation.selection import SampleSelection, read_sample_table, select_samples
from featboost.execution import ExecutionContext
from featboost.extraction.concatenation import FeatureReader, make_concatenated_reader
from featboost.extraction.slide_candidates import summarize_slides
from featboost.metrics.classification import FloatArray
from featboost.model import Predictions
from featboost.model.postprocessor import predict_class_indices
from featboost.samples import Samples, compute_leakage_groups
from featboost.samples.bags import FileIndex
from featboost.samples.design_columns import Levels, read_sites
from featboost.samples.splits import Split, make_split
from featboost.samples.table import GroupIdArray, IndexArray
from featboost.store import ExtractorCard, Features, FeatureStore
from featboost.targets import TARGETS, Target
from featboost.targets.protocol import LabelArray


@dataclass(frozen=True, eq=False)
class Dataset:
    """One row per prediction unit: an image, a tile, a slide, a volume or a patient.

    Every row is a bag of instances. An image or a tile is a bag of one.

    Attributes
    ----------
    samples : Samples
        Paths, labels, ids and columns.
    bag_statistics : BagStatistics
        Access to the features of the instances.
    groups : array of int
        Rows with equal values are not independent, and stay in one fold.
    cards : tuple of ExtractorCard
    unit : {"images", "tiles", "slides", "patients"}
    target : Target
    covariates : mapping of str to array
    excluded_file_counts : mapping of str to int
        The input files that are in no row, by reason.
    aggregation_cache : dict
        Fitted aggregators and their fit times. Copies made by `dataclasses.replace` share it.
    """

    samples: Samples
    bag_statistics: BagStatistics
    groups: GroupIdArray
    cards: tuple[ExtractorCard, ...]
    unit: Unit
    target: Target
    covariates: Covariates = field(default_factory=dict)
    excluded_file_counts: Mapping[str, int] = field(default_factory=dict)
    aggregation_cache: dict[object, tuple[FittedAggregator, float]] = field(default_factory=dict)

    @classmethod
    def from_features(
        cls,
        samples: Samples,
        features: Features,
        cards: tuple[ExtractorCard, ...],
        target: Target = TARGETS["class"],
    ) -> Self:
        """Build a dataset of single images or tiles, with one row of `features` for each."""
        unit: Unit = "tiles" if samples.is_tile.any() else "images"
        statistics = BagStatistics.from_instances(features)
        return cls(samples, statistics, compute_leakage_groups(samples), cards, unit, target)

    @classmethod
    def from_selection(
        cls,
        selection: SampleSelection,
        read_features: FeatureReader,
        cards: tuple[ExtractorCard, ...],
        context: ExecutionContext,
    ) -> Self:
        """Read the features of `selection`. Bags are streamed, so memory use is bounded."""
        if selection.has_bags:
            statistics = BagStatistics.from_reader(
                BagReader(selection.bags, selection.table, read_features),
                sum(card.network.n_features for card in cards),
                context.thread_count,
                context.progress,
            )
        else:
            statistics = BagStatistics.from_instances(read_features(selection.bags.files.rows))
        return cls(
            selection.samples,
            statistics,
            compute_leakage_groups(selection.samples),
            cards,
            selection.unit,
            selection.target,
            selection.covariates,
            selection.excluded_file_counts,
        )

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def features(self) -> Features:
        """The mean of each row's instances."""
        return self.bag_statistics.means

    @property
    def has_bags(self) -> bool:
        """Whether rows are slides, volumes or patients."""
        return self.bag_statistics.has_bags

    @property
    def classes(self) -> tuple[str, ...]:
        return self.samples.classes if self.target.has_classes else ()

    @cached_property
    def labels(self) -> LabelArray:
        """The `y` of an estimator: class indices, numbers, or times and events."""
        return self.target.encode_labels(self.samples)

    @cached_property
    def strata(self) -> IndexArray:
        return self.target.compute_strata(self.samples)

    @cached_property
    def sites(self) -> Levels | None:
        """The site of each row, if `site_column` was given."""
        return read_sites(self.samples)

    def subset(self, indices: IndexArray) -> Self:
        """Return the rows at `indices`, without reading the store again."""
        return replace(
            self,
            samples=self.samples.subset(indices),
            bag_statistics=self.bag_statistics.subset(indices),
            groups=self.groups[indices],
            covariates=select_covariates(self.covariates, indices),
            aggregation_cache={},
        )

    def read_batch(self, indices: IndexArray) -> Batch:
        """Return the instances and covariates of the rows at `indices`."""
        batch = self.bag_statistics.read_batch(indices)
        return batch.with_covariates(select_covariates(self.covariates, indices))

    def map_batches[Result](
        self, function: Callable[[Samples, Batch], Result], stage: str, context: ExecutionContext
    ) -> Iterator[Result]:
        """Apply `function` to all rows, in order and in batches of bounded size."""

        def process_block(indices: IndexArray) -> Result:
            return function(self.samples.subset(indices), self.read_batch(indices))

        return self.bag_statistics.map_blocks(
            process_block, context.thread_count, stage, context.progress
        )

    def replace_features(self, features: Features, covariates: Covariates) -> Self:
        """Return the same rows with other inputs, as for a baseline."""
        statistics = BagStatistics.from_instances(features)
        return replace(self, bag_statistics=statistics, covariates=covariates, aggregation_cache={})

    def get_files(self, indices: IndexArray) -> Samples:
        """Return one sample for each file of the rows at `indices`."""
        if reader := self.bag_statistics.reader:
            return reader.bags.get_files(indices).samples
        return self.samples.subset(indices)

    def get_images(self) -> Samples:
        """Return the images and slices of all rows, and one summary row for each slide."""
        reader = self.bag_statistics.reader
        table = self.samples if reader is None else reader.table
        files = FileIndex.from_samples(table) if reader is None else reader.bags.files
        is_slide = files.samples.is_tile & ~files.samples.is_slice
        images = files.subset(np.flatnonzero(~is_slide)).expand(table)
        if not is_slide.any():
            return images
        slides = summarize_slides(files.subset(np.flatnonzero(is_slide)), table)
        return Samples.concatenate([images, slides])

    def make_split(self, options: SplitOptions, seed: int) -> Split:
        """Split the rows with `samples.splits.make_split`."""
        strata = None if self.target.has_classes else self.strata
        # A patient's row has the ids of only one of the patient's files.
        files = self.get_files(np.arange(len(self))) if self.unit == "patients" else None
        return make_split(self.samples, options, seed, strata, self.groups, files)

    def build_predictions(
        self,
        indices: IndexArray,
        outputs: FloatArray,
        positive_index: int | None,
        thresholds: float | FloatArray | None,
    ) -> Predictions:
        """Wrap the `outputs` for the rows at `indices`. None is marked out-of-distribution."""
        return Predictions(
            self.samples.subset(indices),
            self.classes,
            outputs,
            predict_class_indices(outputs, positive_index, thresholds),
            np.zeros(len(indices), bool),
            target=self.target.name,
        )


def load_dataset(
    stores: Sequence[FeatureStore],
    recipe: Recipe,
    context: ExecutionContext | None = None,
    validate: Callable[[SampleSelection], object] | None = None,
) -> Dataset:
    """Load the labelled rows of one store, or of several stores of the same images.

    Parameters
    ----------
    stores : sequence of FeatureStore
        Their features are concatenated.
    recipe : Recipe
        Its `data` and `labels` select the rows, the labels and the prediction unit.
    context : ExecutionContext, optional
    validate : callable, optional
        Called before any features are read, so that it can reject the options quickly.

    Returns
    -------
    Dataset
    """
    selection = select_samples(
        read_sample_table(stores),
        recipe,
        str(stores[0].path),
        unreadable_count=len(stores[0].skipped),
    )
    if validate:
        validate(selection)
    return Dataset.from_selection(
        selection,
        make_concatenated_reader(stores),
        tuple(store.card for store in stores),
        context or ExecutionContext.from_options(recipe.threads),
    )
