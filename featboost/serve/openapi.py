"""The OpenAPI description, which is the same for every model."""

import msgspec

from featboost import __version__
from featboost.serve.schemas import NOTICE, About, Answer, Refusal
from featboost.serve.uploads import MAX_BAG_FILES, MAX_FILES

type JsonObject = dict[str, object]

_ERRORS = {
    400: "The form is malformed or has no file or too many, or the Host header is not this server's.",
    401: "The token is missing or wrong.",
    403: "The request came from another site's page.",
    413: "The upload is larger than the limit.",
    415: "The body is not multipart/form-data.",
    422: "A file is not a readable image, or a covariate is absent or invalid. Nothing is predicted.",
}
_QUERY_PARAMETERS = [
    (
        "explain",
        "boolean",
        "Add `picture` and `heat_map`. The default network runs five more times.",
    ),
    ("pictures", "boolean", "Add `picture` alone or, for a patient or a volume, `instances`."),
    ("times", "string", "For a survival model, add `survival` at these times, such as 12,60."),
]
_FORM_SCHEMA = {
    "type": "object",
    "properties": {
        "files": {"type": "array", "items": {"type": "string", "format": "binary"}, "minItems": 1},
        "names": {"type": "string", "description": "A JSON list of the files' exact names."},
        "patient_id": {"type": "string", "description": "The name of a patient's prediction."},
    },
    "additionalProperties": {"type": "string", "description": "A covariate of the model."},
    "required": ["files"],
}


def build_openapi(needs_token: bool) -> JsonObject:
    (predict_schema, model_schema, error_schema), schemas = msgspec.json.schema_components(
        [Answer, About, Refusal], ref_template="#/components/schemas/{name}"
    )
    errors = {str(status): _build_response(text, error_schema) for status, text in _ERRORS.items()}
    predict_operation = {
        "summary": f"Predict for up to {MAX_FILES} images, sent as `files` in a multipart form. A "
        f"model of patients takes up to {MAX_BAG_FILES:,} as one patient, named by the field "
        "`patient_id`. A model of volumes takes as many, and predicts for each volume or series. "
        "Each covariate is a field too. A field `names` may give the files' exact "
        "names, as a JSON list.",
        "parameters": [
            {"name": name, "in": "query", "description": text, "schema": {"type": kind}}
            for name, kind, text in _QUERY_PARAMETERS
        ],
        "requestBody": {
            "required": True,
            "content": {"multipart/form-data": {"schema": _FORM_SCHEMA}},
        },
        "responses": {"200": _build_response("The predictions.", predict_schema), **errors},
    }
    model_operation = {
        "summary": "Describe the model.",
        "responses": {"200": _build_response("The model.", model_schema), "401": errors["401"]},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "featboost", "version": __version__, "description": NOTICE},
        "paths": {
            "/api/predict": {"post": predict_operation},
            "/api/model": {"get": model_operation},
        },
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}] if needs_token else [],
    }


def _build_response(description: str, schema: JsonObject) -> JsonObject:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
