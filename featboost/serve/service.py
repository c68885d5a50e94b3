"""Predicts for uploads, through the same decoders and pipeline as `featboost predict`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import msgspec
import numpy as np
import xxhash

from featboost.bags.batch import Batch, select_covariates
from featboost.engines import Pixels
from featboost.errors import FeatboostError
from featboost.flags import format_as_flags
from featboost.images import decode_pixels
from featboost.model import Model, Predictions
from featboost.model.attribution import compute_instance_scores
from featboost.model.multi_label import MultiLabelModel, MultiLabelPredictions
from featboost.report.formatting import get_outcome_name
from featboost.report.thumbnails import encode_jpeg_uri, overlay_heatmap
from featboost.samples import Samples, make_string_array
from featboost.samples.table import IndexArray
from featboost.serve.schemas import NOTICE, About, Answer, CovariateField, Instance, Prediction
from featboost.serve.uploads import MAX_BAG_FILES, MAX_FILES, Upload
from featboost.serve.volumes import embed_volumes, has_volumes
from featboost.store import Features
from featboost.targets import TARGETS

_TOP_INSTANCE_COUNT = 6


class MapFunction(Protocol):
    """The built-in `map`, or an executor's."""

    def __call__[Result](
        self, function: Callable[[int], Result], indices: Iterable[int], /
    ) -> Iterable[Result]: ...


def describe_model(model: Model, max_bytes: int) -> About:
    card = model.card
    labels = model.labels if isinstance(model, MultiLabelModel) else {}
    no_predictions = _build_empty_predictions(model)
    if labels:
        no_predictions = MultiLabelPredictions.from_labels(
            {name: _build_empty_predictions(label_model) for name, label_model in labels.items()}
        )
    return About(
        model_id=_compute_model_id(model),
        target=card.target,
        classes=list(model.classes),
        labels=list(labels),
        outcome=", ".join(labels)
        or get_outcome_name(card.training_schema.label_column)
        or "the label",
        unit=card.training_schema.unit,
        prediction_unit=card.trained_on,
        covariates=[
            CovariateField(covariate.name, list(covariate.levels or ()))
            for covariate in card.covariates
        ],
        head=card.head,
        n_images=card.n_images,
        synthetic=card.synthetic,
        max_upload_bytes=max_bytes,
        max_files=MAX_BAG_FILES if card.takes_bags else MAX_FILES,
        csv_header=no_predictions.format_csv(),
        positive_class=None if labels else card.positive,
        threshold=None if labels else card.threshold,
    )


def _build_empty_predictions(model: Model) -> Predictions:
    return Predictions(
        Samples.from_paths("", []),
        model.classes,
        np.empty((0, len(model.classes) or 1)),
        np.empty(0, np.intp),
        np.empty(0, bool),
        target=model.card.target,
    )


@dataclass(frozen=True)
class PredictionJob:
    """The work of one request. `run` spreads its files over `map_function`."""

    model: Model
    model_id: str
    upload: Upload
    include_images: bool
    explain: bool
    times: str | None = None

    def run(self, map_function: MapFunction) -> Answer:
        model, upload = self.model, self.upload
        # Parsed first, so that an invalid value is rejected before any image is embedded.
        try:
            covariates = model.parse_covariates(upload.fields)
        except FeatboostError as error:
            raise FeatboostError(str(error).replace("`covariates`", "the form")) from error
        model.resolve_times(self.times)
        if model.card.takes_bags and has_volumes(upload):
            with embed_volumes(model, upload) as volumes:
                starts = volumes.instances.file_starts
                bag_sizes = np.diff(starts, append=len(volumes.features))
                table, predictions, notes = self._predict_bags(
                    volumes.volume_names, bag_sizes, volumes.features, volumes.read_instance
                )
            notes += volumes.instances.notes
        elif model.card.takes_patients:
            file_indices = range(len(upload.names))
            # A patient can have thousands of images, so the few that are shown are decoded again.
            features = map_function(
                lambda index: self._embed(self._decode_file(index)), file_indices
            )
            table, predictions, notes = self._predict_bags(
                upload.names,
                np.ones(len(upload.names), np.intp),
                np.vstack(list(features)),
                lambda index: (upload.names[index], self._decode_file(index)[0]),
            )
        else:
            table, predictions = self._predict_images(map_function)
            notes = []
        row_name = table.paths if len(table) == 1 else make_string_array(["these images"])
        notes += model.pipeline.covariate_encoder.describe_issues(covariates, row_name)
        notes = [format_as_flags(note) for note in notes]
        return Answer(predictions, table.format_csv(), NOTICE, self.model_id, notes)

    @property
    def _shows_images(self) -> bool:
        return self.include_images or self.explain

    def _predict_images(self, map_function: MapFunction) -> tuple[Predictions, list[Prediction]]:
        """Predict one row for each file."""
        if len(self.upload.names) > MAX_FILES:
            raise FeatboostError(f"Send at most {MAX_FILES} separate images in one request.")

        def embed_file(index: int) -> tuple[list[Pixels], Features]:
            images = self._decode_file(index)
            return images, self._embed(images)

        file_indices = range(len(self.upload.names))
        images, features = zip(*map_function(embed_file, file_indices), strict=True)
        table = self.model.predict_images(
            self.upload.names, np.vstack(features), self.upload.fields
        )
        table, predictions = self._build_rows(table)
        if not self._shows_images:
            return table, predictions
        illustrated = map_function(
            lambda index: self._add_images(predictions[index], images[index]), file_indices
        )
        return table, list(illustrated)

    def _predict_bags(
        self,
        names: list[str],
        sizes: IndexArray,
        features: Features,
        read_instance: Callable[[int], tuple[str, Pixels]],
    ) -> tuple[Predictions, list[Prediction], list[str]]:
        """Predict for bags of `sizes` instances. A model of patients takes all as one bag."""
        model, fields = self.model, self.upload.fields
        if model.card.takes_patients:
            names, sizes = [fields.get("patient_id") or "patient"], sizes.sum(keepdims=True)
        covariates = select_covariates(
            model.parse_covariates(fields), np.zeros(len(sizes), np.intp)
        )
        batch = Batch.from_sizes(features, sizes, covariates)
        table, predictions = self._build_rows(
            model.predict_batch(Samples.from_paths("", names), batch)
        )
        if self._shows_images and not isinstance(model, MultiLabelModel):
            instances = model.predict_instances(Samples.from_paths("", [""] * len(features)), batch)
            scores = compute_instance_scores(model, instances, table.called, batch)
            relevance = scores if TARGETS[model.card.target].is_nominal else np.abs(scores)
            for prediction, (start, end) in zip(predictions, pairwise(batch.offsets), strict=True):
                order = np.argsort(-relevance[start:end], kind="stable")
                prediction.instances = []
                for row in (start + order[:_TOP_INSTANCE_COUNT]).tolist():
                    name, pixels = read_instance(row)
                    prediction.instances.append(
                        Instance(name, float(scores[row]), encode_jpeg_uri(pixels))
                    )
        return table, predictions, model.distribution.describe_small_bags(sizes, table.paths)

    def _build_rows(self, table: Predictions) -> tuple[Predictions, list[Prediction]]:
        baseline_hazard = self.model.pipeline.postprocessor.baseline_hazard
        table = table.add_survival(baseline_hazard, self.model.resolve_times(self.times))
        return table, [_build_prediction(table, row) for row in range(len(table))]

    def _decode_file(self, index: int) -> list[Pixels]:
        content, name = self.upload.contents[index], self.upload.names[index]
        return [
            decode_pixels(content, name, extractor.size, extractor.pixels)
            for extractor in self.model.extractors
        ]

    def _embed(self, images: list[Pixels]) -> Features:
        pairs = zip(self.model.extractors, images, strict=True)
        return np.hstack([extractor.embed(pixels[None]) for extractor, pixels in pairs])

    def _add_images(self, prediction: Prediction, images: list[Pixels]) -> Prediction:
        prediction.picture = encode_jpeg_uri(images[0])
        if self.explain and not prediction.labels:
            class_name = str(prediction.prediction) if self.model.classes else None
            explanation = self.model.explain_pixels(images, class_name, self.upload.fields)
            prediction.heat_map = encode_jpeg_uri(overlay_heatmap(images[0], explanation.heat))
        return prediction


def _build_prediction(table: Predictions, row: int) -> Prediction:
    name, is_out_of_distribution = table.paths[row], bool(table.unfamiliar[row])
    if isinstance(table, MultiLabelPredictions):
        labels = {label: _build_prediction(part, row) for label, part in table.labels.items()}
        for prediction in labels.values():
            prediction.name = name
        summary = ", ".join(f"{label}: {item.prediction}" for label, item in labels.items())
        return Prediction(name, summary, None, is_out_of_distribution, {}, labels=labels)
    if not table.classes:
        value, survival = float(table.outputs[row, 0]), table.get_survival(row) or None
        return Prediction(name, value, None, is_out_of_distribution, {}, survival=survival)
    probabilities = dict(zip(table.classes, table.outputs[row].round(8).tolist(), strict=True))
    class_name = table.classes[table.called[row]]
    confidence = probabilities[class_name]
    return Prediction(name, class_name, confidence, is_out_of_distribution, probabilities)


def _compute_model_id(model: Model) -> str:
    """Hash the card and some outputs, since a head's serialized bytes are not reproducible."""
    models = model.labels.values() if isinstance(model, MultiLabelModel) else [model]
    contents = [(item.card, item.compute_check_outputs().round(6).tolist()) for item in models]
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(contents))
