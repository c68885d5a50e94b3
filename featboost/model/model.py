"""The one kind of model: extractors, a pipeline and a card."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from featboost.bags.aggregator import Aggregator, IdentityAggregator, MeanAggregator
from featboost.bags.batch import Batch, Covariates, select_covariates
from featboost.config import DataOptions
from featboost.engines import Graph, Pixels, open_model_engine
from featboost.engines.engine import Device
from featboost.errors import FeatboostError, Option, format_list, suggest_name
from featboost.extraction import Extractor
from featboost.extraction.extractor import build_bad_files_error
from featboost.heads.scoring import Probabilities, softmax
from featboost.images import Location, read_pixels, to_pixels
from featboost.model.card import ModelCard
from featboost.model.explain import Explanation, compute_heat_map
from featboost.model.inputs import ImageInput, Inputs, open_inputs
from featboost.model.out_of_distribution import OutOfDistributionDetector, TrainingDistribution
from featboost.model.pipeline import Pipeline
from featboost.model.predictions import Predictions
from featboost.model.provenance import Provenance
from featboost.model.slide_scale import set_slide_scale
from featboost.model.survival import Times, resolve_times
from featboost.samples import Samples
from featboost.samples.normalization import normalize_key
from featboost.store import Features
from featboost.system import Progress, discard_progress, resolve_thread_count
from featboost.targets import TARGETS

# One row's covariates as a user has them: a dict, or a row of a DataFrame.
type CovariateValues = Mapping[str, object]

_CHECK_ROW_COUNT = 8


@dataclass(frozen=True, eq=False)
class Model:
    """A fitted model. `load_model` reads one from a run's model.featboost.

    Attributes
    ----------
    card : ModelCard
        What it predicts and was fitted on.
    graphs : tuple of Graph
        Its networks. With none, as for another tool's features, it predicts from stores only.
    pipeline : Pipeline
        From features to predictions: aggregator, covariate encoder, predictor and postprocessor.
    classes : tuple of str
        Empty for a number or survival.
    summary : Aggregator or None
        The pipeline's aggregator, unless the head receives single instances or their mean.
    tile_familiarity : OutOfDistributionDetector or None
        For a model of bags, the detector of out-of-distribution instances.

    Examples
    --------
    >>> model = featboost.run("tiles").model
    >>> len(model.predict("tiles")), model.card.head
    (90, 'lightgbm')
    """

    card: ModelCard
    graphs: tuple[Graph, ...] = field(repr=False)
    pipeline: Pipeline = field(repr=False)
    distribution: TrainingDistribution = field(repr=False)
    provenance: Provenance | None = field(default=None, repr=False)
    threads: int | None = None
    device: Device = "auto"

    def __post_init__(self) -> None:
        card = structs.replace(
            self.card,
            temperature=self.pipeline.postprocessor.temperature or 1.0,
            threshold=self.pipeline.postprocessor.threshold,
            covariates=self.pipeline.covariate_encoder.covariates,
        )
        object.__setattr__(self, "card", card)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.card.classes

    @property
    def summary(self) -> Aggregator | None:
        aggregator = self.pipeline.aggregator
        return (
            None
            if aggregator.kind in (IdentityAggregator.kind, MeanAggregator.kind)
            else aggregator
        )

    @property
    def tile_familiarity(self) -> OutOfDistributionDetector | None:
        return self.distribution.instance_detector

    @cached_property
    def extractors(self) -> list[Extractor]:
        if not self.graphs:
            raise FeatboostError(
                "This model holds no network, so it predicts from stores only: its features came "
                "from another tool, or its weights were unavailable when it was fitted."
            )
        thread_count = resolve_thread_count(self.threads)
        return [
            Extractor(
                open_model_engine(graph, card.precision, thread_count, self.device),
                card.pixels,
                card.views,
            )
            for graph, card in zip(self.graphs, self.card.extractors, strict=True)
        ]

    def predict(
        self,
        inputs: Inputs,
        options: DataOptions | None = None,
        progress: Progress = discard_progress,
        tables: Sequence[str] = (),
        times: Times | None = None,
    ) -> Predictions:
        """Predict for images, slides or patients. Nothing is written.

        Parameters
        ----------
        inputs : path, DataFrame, FeatureStore, array or Pillow image, or a list of them
            A path is a file, a directory, a manifest or a store.
        options : DataOptions, optional
            How to read them. Columns and id patterns default to those of training.
        progress : callable, optional
            Called with each stage's name, completed count and total count.
        tables : list of paths
            Clinical tables with the covariates and patient ids that `inputs` lack.
        times : list of numbers, optional
            For survival: each adds a column `survival_TIME`, the probability of no event until then.

        Returns
        -------
        Predictions

        Examples
        --------
        >>> featboost.run("tiles").model.predict("other-tiles").probabilities.shape
        (45, 3)
        """
        options = options or DataOptions()
        stated_times = self.resolve_times(times)
        stream = open_inputs(inputs, self.card, options, tables, lambda: self.extractors)
        encoder = self.pipeline.covariate_encoder
        # Parsed before any image is embedded, so that an error in a table is reported at once.
        covariates = encoder.read(stream.bags)
        parts, failures = [], []
        for block in stream.iter_blocks(progress):
            failures += block.failures
            if len(block.bag_indices):
                bags = stream.bags.subset(block.bag_indices)
                batch = block.batch.with_covariates(
                    select_covariates(covariates, block.bag_indices)
                )
                parts.append(self._predict_with_instances(bags, block.instances, batch))
        if failures and not (options.skip_bad and parts):
            raise build_bad_files_error(failures)
        predictions = type(parts[0]).concatenate(parts)
        samples = predictions.samples
        notes = (
            *samples.notes,
            *encoder.describe_issues(covariates, stream.bags.paths),
            *self.distribution.describe_small_bags(stream.bag_index.sizes, stream.bags.paths),
        )
        ids = {"group": samples.patients} if samples.patients.any() else {}
        predictions = replace(
            predictions, samples=replace(samples, notes=notes), extra_columns=ids, skipped=failures
        )
        return predictions.add_survival(self.pipeline.postprocessor.baseline_hazard, stated_times)

    def resolve_times(self, times: Times | None) -> list[float]:
        """Parse `times`, and check that this model can predict survival probabilities at them."""
        return resolve_times(times, self.card.target, self.pipeline.postprocessor.baseline_hazard)

    def with_slide_scale(self, mpp: float | None, tile_size: int | None = None) -> Self:
        """Return this model with the scale of its training images, which it needs to tile slides.

        Parameters
        ----------
        mpp : float
            The training images' microns per pixel.
        tile_size : int, optional
            Their side in pixels. The default is 256.

        Returns
        -------
        Model

        Examples
        --------
        >>> model = featboost.run("tiles").model.with_slide_scale(0.25, 768)
        >>> model.card.extractors[0].pixels.tile_size
        768
        """
        card = set_slide_scale(self.card, mpp, tile_size)
        return self if card is self.card else replace(self, card=card)

    def predict_batch(self, bags: Samples, batch: Batch) -> Predictions:
        """Predict for each bag of `batch`, which has one row in `bags`."""
        pipeline = self.pipeline
        if pipeline.takes_instances:
            is_marked = self.distribution.detect_in_instances(batch)
        else:
            is_marked = self.distribution.detect_in_bags(batch, pipeline.aggregator.is_mean)
        is_marked |= pipeline.covariate_encoder.is_out_of_distribution(batch.covariates, len(batch))
        return self._build_predictions(bags, pipeline.predict(batch), is_marked)

    def predict_instances(self, instances: Samples, batch: Batch) -> Predictions:
        """Score each instance of `batch`, which has one row in `instances`. None is marked.

        An aggregator's evidence for classes is converted to probabilities as if it were log-odds.
        """
        outputs, is_evidence = self.pipeline.score_instances(batch)
        is_marked = np.zeros(len(outputs), bool)
        if not is_evidence:
            return self._build_predictions(instances, outputs, is_marked)
        if self.card.target == "class":
            classes, target, outputs = self.classes, "class", softmax(outputs)
        else:
            classes, target = (), "number"
        class_indices = outputs.argmax(axis=1)
        return Predictions(
            instances, classes, outputs, class_indices, is_marked, target=target, is_evidence=True
        )

    def predict_images(
        self, names: Sequence[str], features: Features, covariates: CovariateValues | None = None
    ) -> Predictions:
        """Predict from the `features` of images that share their `covariates`.

        A model of patients takes all of them as one bag, named as the first. Others give one row each.
        """
        instances = Samples.from_paths("", names)
        if self.card.takes_patients:
            bags, sizes = instances.subset([0]), np.array([len(names)])
        else:
            bags, sizes = instances, np.ones(len(names), np.intp)
        row_indices = np.zeros(len(bags), np.intp)
        bag_covariates = select_covariates(self.parse_covariates(covariates), row_indices)
        batch = Batch.from_sizes(features, sizes, bag_covariates)
        return self._predict_with_instances(bags, instances, batch)

    def probabilities(self, features: Features) -> Probabilities:
        """Compute the calibrated probabilities of single images from their features.

        Parameters
        ----------
        features : ndarray of shape (image_count, feature_count)

        Returns
        -------
        ndarray
            One column for each of `classes`.

        Examples
        --------
        >>> store = featboost.extract("tiles")
        >>> featboost.classify(store).model.probabilities(store.features[:2]).shape
        (2, 3)
        """
        if not self.classes or self.card.covariates:
            target = Option("target", self.card.target)
            cause = "needs covariates" if self.classes else f"is for {target}"
            raise FeatboostError(
                f"This model {cause}, so features alone give no probabilities. Use `predict`."
            )
        return self.pipeline.predict(Batch.from_instances(features))

    def explain(
        self,
        image: ImageInput,
        target: str | None = None,
        coords: Location | None = None,
        covariates: CovariateValues | None = None,
    ) -> Explanation:
        """Compute a heat map of the evidence in one image.

        Parameters
        ----------
        image : path, array or Pillow image
        target : str, optional
            The class to explain. The default is the class that `predict` gives.
        coords : (int, int), optional
            The level-0 position of a tile, if `image` is a slide.
        covariates : dict or row of a DataFrame, optional
            The image's covariates, which a model with covariates requires. None means missing.

        Returns
        -------
        Explanation

        Examples
        --------
        >>> image = "tiles/synthetic_solid/synthetic_solid-000-0.jpg"
        >>> featboost.run("tiles").model.explain(image).heat.shape
        (7, 7)
        """
        images = []
        for extractor in self.extractors:
            if isinstance(image, str | os.PathLike):
                pixels, _ = read_pixels(os.fspath(image), extractor.size, extractor.pixels, coords)
            else:
                pixels = to_pixels(image, extractor.size, extractor.pixels)
            images.append(pixels)
        return self.explain_pixels(images, target, covariates)

    def explain_pixels(
        self,
        images: Sequence[Pixels],
        target: str | None = None,
        covariates: CovariateValues | None = None,
    ) -> Explanation:
        """As `explain`, for an image that is already preprocessed for each of `extractors`."""
        if target is not None and target not in self.classes:
            raise FeatboostError(
                f"There is no class '{target}'. {suggest_name(target, self.classes)}"
            )
        heat, class_index = compute_heat_map(
            self.pipeline,
            self.extractors,
            images,
            None if target is None else self.classes.index(target),
            self.parse_covariates(covariates),
        )
        if self.classes:
            return Explanation(images[0], self.classes[class_index], heat)
        return Explanation(images[0], TARGETS[self.card.target].output_description, heat)

    def compute_check_outputs(self) -> NDArray[np.float64]:
        """Predict a few rows like the training data's, by which a loaded pipeline is verified."""
        detector = self.distribution.detector
        features = detector.references[:_CHECK_ROW_COUNT] * detector.scale + detector.mean
        covariates = self.pipeline.covariate_encoder.make_missing(len(features))
        return self.pipeline.predict(Batch.from_instances(features.astype(np.float32), covariates))

    def _build_predictions(
        self, samples: Samples, outputs: NDArray[np.float64], is_marked: NDArray[np.bool_]
    ) -> Predictions:
        class_indices = self.pipeline.postprocessor.predict_class_indices(outputs)
        target = self.card.target
        return Predictions(samples, self.classes, outputs, class_indices, is_marked, target=target)

    def _predict_with_instances(
        self, bags: Samples, instances: Samples, batch: Batch
    ) -> Predictions:
        """Predict for the bags, and score the instances that are parts of a larger row."""
        predictions = self.predict_batch(bags, batch)
        is_part = instances.is_tile | self.card.takes_patients
        if not is_part.any():
            return predictions
        tiles = self.predict_instances(instances, batch)
        distribution = self.distribution
        detector = distribution.instance_detector if self.card.takes_bags else distribution.detector
        if detector:
            tiles = replace(tiles, unfamiliar=detector.is_out_of_distribution(batch.features))
        bag_indices = batch.segments.repeat_rows(np.arange(len(batch)))
        return replace(predictions, tiles=tiles.take(is_part), bag_of_tile=bag_indices[is_part])

    def parse_covariates(self, values: CovariateValues | None) -> Covariates:
        """Parse one row's covariates as those of a table are parsed."""
        items = () if values is None else values.items()
        by_key = {normalize_key(str(name)): value for name, value in items}
        encoder = self.pipeline.covariate_encoder
        if absent := [name for name in encoder.names if normalize_key(name) not in by_key]:
            raise FeatboostError(
                f"This model needs the covariates {format_list(encoder.names)}, and `covariates` "
                f"lacks {format_list(absent)}.\nGive each one, with an empty value if it is unknown."
            )
        return {
            covariate.name: covariate.parse_value(by_key[normalize_key(covariate.name)])
            for covariate in encoder.covariates
        }
