"""The metadata of a model."""

from typing import Literal

from msgspec import Struct

from featboost.config import TargetName
from featboost.model.covariates import Covariate
from featboost.samples.schema import StudySchema
from featboost.store import ExtractorCard


class ModelCard(Struct, frozen=True, kw_only=True):
    """What a model predicts, and what it was fitted on.

    `trained_on` is the prediction unit. With a `threshold`, the class `positive` is predicted
    wherever its probability reaches it. `temperature`, `threshold` and `covariates` are those of
    the model's pipeline, from which `Model` copies them.
    """

    classes: tuple[str, ...]
    head: str
    extractors: tuple[ExtractorCard, ...]
    temperature: float = 1.0
    trained_on: Literal["images", "slides", "patients", "tiles"]
    n_images: int
    synthetic: bool
    versions: dict[str, str]
    positive: str | None = None
    is_positive_guessed: bool = False
    threshold: float | None = None
    threshold_rule: str | None = None
    target: TargetName = "class"
    label_column: str = "label"
    event_column: str | None = None
    covariates: tuple[Covariate, ...] = ()
    schema: StudySchema | None = None

    @property
    def training_schema(self) -> StudySchema:
        """`schema`, or the part of it that format versions 1 and 2 record."""
        return self.schema or StudySchema(
            label_column=self.label_column,
            target=self.target,
            bags="group" if self.takes_patients else "slide",
            classes=self.classes,
            event_column=self.event_column,
            covariates=tuple(covariate.name for covariate in self.covariates),
        )

    @property
    def takes_bags(self) -> bool:
        return self.trained_on in ("slides", "patients")

    @property
    def takes_patients(self) -> bool:
        return self.trained_on == "patients"
