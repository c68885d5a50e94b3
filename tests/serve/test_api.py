import base64
import csv
import io
import socket
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from msgspec import structs
from PIL import Image

from featboost import FeatboostError, load_model

pytest.importorskip("starlette", reason="needs the extra 'serve'")

from starlette.testclient import TestClient

from featboost.serve import AccessPolicy, create_app


@pytest.fixture(scope="module")
def model(model_file):
    return load_model(model_file)


def make_client(model, access=None, **options):
    """Calls the application in this process, with no socket."""
    return TestClient(
        create_app(model, access or AccessPolicy(), **options), "http://127.0.0.1:8000"
    )


@pytest.fixture(scope="module")
def client(model):
    return make_client(model, max_upload_mb=4)


def build_form(*files):
    return [("files", (file.name, file.read_bytes())) for file in files]


def encode_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_uploads_agree_with_predict(client, model, images):
    body = client.post("/api/predict", files=build_form(*images)).json()
    actual = [list(prediction["probabilities"].values()) for prediction in body["predictions"]]
    np.testing.assert_allclose(actual, model.predict(images).probabilities, atol=1e-6)
    rows = list(csv.DictReader(io.StringIO(body["csv"])))
    assert [row["path"] for row in rows] == [image.name for image in images]
    assert "heat_map" not in body["predictions"][0]


def test_explain_adds_heatmap(client, images):
    (prediction,) = client.post("/api/predict?explain=true", files=build_form(images[0])).json()[
        "predictions"
    ]
    heat_map = Image.open(io.BytesIO(base64.b64decode(prediction["heat_map"].partition(",")[2])))
    assert heat_map.format == "JPEG" and prediction["heat_map"] != prediction["picture"]


def test_quote_in_file_name_is_unescaped(client, images):
    files = {"files": ('a "b" 5%.jpg', images[0].read_bytes())}
    (prediction,) = client.post("/api/predict", files=files).json()["predictions"]
    assert prediction["name"] == 'a "b" 5%.jpg'


def test_model_id_depends_on_head(model, model_file, images):
    predictor = replace(model.pipeline.predictor, bias=model.pipeline.predictor.bias + np.arange(3))
    other_model = replace(model, pipeline=replace(model.pipeline, predictor=predictor))
    original_id, reloaded_id, other_id = (
        make_client(served).post("/api/predict", files=build_form(images[0])).json()["model_id"]
        for served in (model, load_model(model_file), other_model)
    )
    assert original_id == reloaded_id != other_id


@pytest.mark.parametrize("fields", [{"age": "71", "sex": "F"}, {"Age": "", "sex": "m"}])
def test_patient_model_agrees_with_predict(patient_run, patient_table, fields):
    # More files than an image model takes in one request.
    table = patient_table[20:].assign(patient="new", age=fields.get("age", ""), sex=fields["sex"])
    expected = patient_run.model.predict(table)
    response = make_client(patient_run.model).post(
        "/api/predict?pictures=true",
        files=build_form(*map(Path, table["path"])),
        data={"patient_id": "new", **fields},
    )
    (actual,) = response.json()["predictions"]
    assert list(actual["probabilities"].values()) == pytest.approx(expected.outputs[0], abs=1e-5)
    assert (actual["name"], actual["unfamiliar"]) == ("new", expected.unfamiliar[0])
    assert ("age" in " ".join(response.json()["notes"])) == ("Age" in fields)
    scores = [instance["score"] for instance in actual["instances"]]
    assert len(scores) == 6 and scores == sorted(scores, reverse=True)


@pytest.mark.parametrize("takes_patients", [False, True])
def test_volumes_agree_with_predict(volume_model, write_volumes, monkeypatch, takes_patients):
    nifti, series = write_volumes(Path("scans"))
    files = [nifti, *series.iterdir()]
    model, inputs = volume_model, [nifti, series]
    if takes_patients:
        model = replace(model, card=structs.replace(model.card, trained_on="patients"))
        inputs = pd.DataFrame({"path": map(str, inputs), "patient": "p"})
    expected = model.predict(inputs).outputs[:, 1]
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("temporary").resolve()))
    form = [("files", (f"../{path.name}", path.read_bytes())) for path in files]
    body = make_client(model).post("/api/predict?pictures=true", files=form).json()
    actual = [prediction["probabilities"]["tumour"] for prediction in body["predictions"]]
    assert sorted(actual) == pytest.approx(sorted(expected), abs=1e-5)
    assert all(row["instances"][0]["name"].startswith("../") for row in body["predictions"])
    assert not list(Path("temporary").iterdir())


@pytest.mark.parametrize(
    ("name", "cause"), [("b.mhd", "b.mhd cannot be uploaded"), ("b.nii", "b.nii")]
)
def test_bad_volume_is_rejected(volume_model, write_volumes, name, cause):
    nifti, _ = write_volumes(Path("scans"))
    form = [*build_form(nifti), ("files", (name, b"ObjectType = Image"))]
    response = make_client(volume_model).post("/api/predict", files=form)
    assert response.status_code == 422 and cause in response.json()["error"]
    assert "featboost-upload" not in response.text


def test_covariate_model_agrees_with_predict(number_run, patient_table):
    table = patient_table[::40].assign(age=66)
    client = make_client(number_run.model)
    files = build_form(*map(Path, table["path"]))
    response = client.post("/api/predict?explain=true", files=files, data={"age": "66"}).json()
    actual = [prediction["prediction"] for prediction in response["predictions"]]
    assert actual == pytest.approx(number_run.model.predict(table).prediction, abs=1e-4)
    assert all(prediction["heat_map"] for prediction in response["predictions"])
    assert client.get("/api/model").json()["covariates"] == [{"name": "age", "categories": []}]


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"age": "50"}, 422, "the form lacks sex"),
        ({"age": "old", "sex": "f"}, 422, "old"),
        ({"age": ["50", "60"], "sex": "f"}, 400, "two values"),
    ],
)
def test_invalid_covariates_are_rejected(patient_run, images, fields, status, cause):
    client = make_client(patient_run.model)
    response = client.post("/api/predict", files=build_form(images[0]), data=fields)
    assert response.status_code == status and cause in response.json()["error"]


def test_large_upload_is_not_spooled_to_disk(client, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: pytest.fail("spooled to disk"))
    noise = encode_png(np.random.RandomState(0).randint(256, size=(1000, 1000, 3), dtype=np.uint8))
    (prediction,) = client.post("/api/predict", files={"files": noise}).json()["predictions"]
    assert prediction["unfamiliar"]


MULTIPART = {"content-type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="files"; filename="a.png"\r\n\r\n'


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        (
            {"files": {"files": ("notes.txt", b"hello")}},
            422,
            "notes.txt is not in a supported format",
        ),
        ({"files": {"files": ("a.png", b"")}}, 422, "a.png is empty"),
        ({"files": {"files": ("a.jpg", b"\xff\xd8\xff\xe0")}}, 422, "a.jpg is truncated"),
        ({"files": {"files": ("a.png", bytes(4_000_001))}}, 413, "4 MB"),
        ({"content": iter([PART, bytes(4_000_001)]), "headers": MULTIPART}, 413, "4 MB"),
        ({"files": [("files", ("a.png", b"x"))] * 65}, 400, "Too many files"),
        ({"content": PART + b"cut", "headers": MULTIPART}, 400, "no complete file"),
        ({"content": b"not a form", "headers": MULTIPART}, 400, "cannot be read"),
        ({"files": {"files": ("a", b"x")}, "data": {"names": "a"}}, 400, "JSON list"),
        ({"files": {"files": ("a", b"x")}, "data": {"names": "[]"}}, 400, "for each file"),
        ({"content": b"raw"}, 415, "curl -F"),
        ({"params": {"explain": "maybe"}}, 400, "true or false"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_upload_is_rejected_with_cause(client, request_, status, cause):
    response = client.post("/api/predict", **request_)
    assert response.status_code == status and cause in response.json()["error"]


@pytest.mark.parametrize("path", ["/", "/docs", "/upload.js", "/openapi.json", "/api/model"])
def test_server_rejects_other_host_names(client, path):
    hosts = {"localhost:1": 200, "[::1]:1": 200, "other.test": 400, "localhost.other.test": 400}
    assert {host: client.get(path, headers={"host": host}).status_code for host in hosts} == hosts


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://127.0.0.1:8000"}, 200),
        ({"origin": "http://127.0.0.1:9000"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "other.test", "origin": "http://other.test"}, 400),
    ],
)
def test_server_rejects_cross_site_posts(client, images, headers, status):
    assert (
        client.post("/api/predict", files=build_form(images[0]), headers=headers).status_code
        == status
    )


@pytest.mark.parametrize("arguments", [("0.0.0.0", []), ("127.0.0.1", ["proxy.test"])])
def test_reachable_server_requires_token(model, images, arguments):
    access = AccessPolicy.from_host(*arguments)
    client = make_client(model, access)
    for token, status in (("", 401), ("wrong", 401), (access.token, 200)):
        headers = {"authorization": f"Bearer {token}"}
        assert client.get("/api/model", headers=headers).status_code == status
        response = client.post("/api/predict", files=build_form(images[0]), headers=headers)
        assert response.status_code == status
    assert "synthetic_benign" not in client.get("/").text


def test_short_token_is_rejected():
    with pytest.raises(FeatboostError, match="16 or more"):
        AccessPolicy.from_host("0.0.0.0", token="1234")


def test_openapi_lists_every_response_field(client, images):
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    body = client.post("/api/predict?explain=true", files=build_form(images[0])).json()
    assert set(body) == set(schemas["Answer"]["properties"])
    other_model_fields = {"instances", "labels", "survival"}
    assert set(body["predictions"][0]) | other_model_fields == set(
        schemas["Prediction"]["properties"]
    )


def test_serve_reports_port_in_use(cli, model_file):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "--port" in cli("serve", model_file, "--port", listener.getsockname()[1], fails=True)
