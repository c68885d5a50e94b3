"""The bodies of the API's responses. Their class names are the OpenAPI components' names."""

from typing import Annotated

from msgspec import Meta, Struct

NOTICE = "For research use only: not a medical device, and not for diagnosis."


def _describe(description: str) -> Meta:
    return Meta(description=description)


class Instance(Struct, omit_defaults=True):
    """One of a bag's top-scoring images or slices."""

    name: Annotated[str, _describe("The file's name, as it was sent.")]
    score: Annotated[
        float, _describe("Positive if it is evidence for the predicted class, or a higher value.")
    ]
    picture: Annotated[str, _describe("The network's input, as a data URI.")]


class Prediction(Struct, omit_defaults=True):
    """The prediction for one image or patient."""

    name: Annotated[str, _describe("The file's name as it was sent, or the patient's id.")]
    prediction: Annotated[
        str | float, _describe("The predicted class, number or log relative hazard.")
    ]
    confidence: Annotated[float | None, _describe("The predicted class's probability.")]
    unfamiliar: Annotated[bool, _describe("True if out-of-distribution, and so not reliable.")]
    probabilities: Annotated[
        dict[str, float], _describe("The calibrated probability of each class.")
    ]
    picture: Annotated[str | None, _describe("On request: the network's input, as a data URI.")] = (
        None
    )
    heat_map: Annotated[str | None, _describe("On request: the evidence, as a data URI.")] = None
    instances: Annotated[
        list[Instance] | None,
        _describe("On request, for a patient or a volume: its top-scoring instances."),
    ] = None
    labels: Annotated[
        dict[str, Prediction] | None,
        _describe("For a model of several labels: each one's prediction. `prediction` lists them."),
    ] = None
    survival: Annotated[
        dict[str, float] | None, _describe("On request: the survival probability at each time.")
    ] = None


class Answer(Struct):
    """The response to POST /api/predict."""

    predictions: Annotated[
        list[Prediction],
        _describe("One for each image, in order; or for each volume; or for the patient."),
    ]
    csv: Annotated[str, _describe("The table that `featboost predict` writes.")]
    notice: Annotated[str, _describe(NOTICE)]
    model_id: Annotated[str, _describe("Combine only the responses in which this is equal.")]
    notes: Annotated[
        list[str], _describe("On excluded files, small bags, and missing or unusual covariates.")
    ]


class CovariateField(Struct):
    """A form field that the model requires. An empty value means missing."""

    name: Annotated[str, _describe("The field's name.")]
    categories: Annotated[list[str], _describe("Its values in training; empty for a number.")]


class About(Struct):
    """The response to GET /api/model."""

    model_id: Annotated[str, _describe("It changes when the server starts with another model.")]
    target: Annotated[str, _describe("class, ordinal, number or survival.")]
    classes: Annotated[list[str], _describe("The classes that the model can predict.")]
    labels: Annotated[list[str], _describe("The names of its labels, if it has several.")]
    outcome: Annotated[str, _describe("The name of what is predicted.")]
    unit: Annotated[str | None, _describe("The unit of a number or a time.")]
    prediction_unit: Annotated[
        str, _describe("What it was fitted on. If patients, one request is one patient.")
    ]
    covariates: Annotated[list[CovariateField], _describe("The form fields that it requires.")]
    head: Annotated[str, _describe("The name of the head.")]
    n_images: Annotated[int, _describe("The number of rows that it was fitted on.")]
    synthetic: Annotated[bool, _describe("True if those were synthetic.")]
    max_upload_bytes: Annotated[int, _describe("The size limit of one request.")]
    max_files: Annotated[int, _describe("The most files in one request.")]
    csv_header: Annotated[str, _describe("The first row of every response's `csv`.")]
    positive_class: Annotated[
        str | None, _describe("Of two classes, the one that `threshold` applies to.")
    ]
    threshold: Annotated[
        float | None, _describe("If set, the probability from which that class is predicted.")
    ]


class Refusal(Struct):
    """The response to a rejected request."""

    error: Annotated[str, _describe("The cause and the fix.")]
