import csv
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image

from featboost import load_model
from featboost.images.synthetic import generate_synthetic_tile

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
uvicorn = pytest.importorskip("uvicorn", reason="needs the extra 'serve'")

from featboost.serve import AccessPolicy, create_app  # noqa: E402

HTML = "<img src=x onerror=alert(1)>"
TOKEN = "a-token-for-this-test"
PREDICT_ROUTE = "**/api/predict*"
expect = playwright.expect
expect.set_options(timeout=60_000)


@contextmanager
def run_server(model, port=0, token=TOKEN):
    """Yields the URL of a loopback server in this process, which starts faster than the command."""
    app = create_app(model, AccessPolicy(token=token), max_upload_mb=1)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/#token={token}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def model(model_file):
    return load_model(model_file)


@pytest.fixture(scope="module")
def url(browser, model_file):
    """The URL that `featboost serve` prints."""
    command = [sys.executable, "-m", "featboost", "serve", model_file, "--port=0", "--max-upload=1"]
    environment = os.environ | {"FEATBOOST_TOKEN": TOKEN}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\S+", server.stdout.readline())[0]
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


@pytest.fixture
def page(browser):
    """A phone's page that must raise no error, open no alert and load nothing from elsewhere."""
    context = browser.new_context(viewport={"width": 360, "height": 700})
    page = context.new_page()
    errors = []
    local_prefixes = ("http://127.0.0.1:", "data:", "blob:", "file:")

    def handle_dialog(dialog):
        if dialog.type != "beforeunload":
            errors.append(dialog.message)
        dialog.accept()

    page.on(
        "request",
        lambda request: request.url.startswith(local_prefixes) or errors.append(request.url),
    )
    page.on(
        "console", lambda message: "Security Policy" in message.text and errors.append(message.text)
    )
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", handle_dialog)
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    context.close()
    assert not errors


@pytest.fixture
def batch(images):
    """A directory of six images."""
    Path("batch").mkdir()
    for index in range(6):
        shutil.copy(images[index % 3], f"batch/{index}.jpg")
    return Path("batch")


def open_page(page, url):
    page.goto(url)
    expect(page.locator("#files")).to_be_enabled()


def wait_for_status(page, status):
    expect(page.locator("#status")).to_have_text(status)


def upload_files(page, contents, status):
    files = [{"name": name, "mimeType": "image/jpeg", "buffer": data} for name, data in contents]
    page.set_input_files("#files", files)
    wait_for_status(page, status)


def download_csv(page):
    with page.expect_download() as download:
        page.click("#download")
    with open(download.value.path(), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def get_result_names(page):
    return page.locator(".result .name").all_text_contents()


def get_class_counts(page):
    cells = page.locator("#counts button > *").all_text_contents()
    return dict(zip(cells[::2], map(int, cells[1::2]), strict=True))


def drop_path(page, path):
    """Drops as a file manager does: a script cannot put a directory into a drop."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path.resolve())], "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": step, "x": 99, "y": 99, "data": data})


def fail_requests(page, fail, after=2):
    """Passes every prediction request but the first `after` to `fail`, until `state` is cleared."""
    state = {"count": 0}

    def handle(route):
        if state:
            state["count"] += 1
        return fail(route) if state.get("count", 0) > after else route.continue_()

    page.route(PREDICT_ROUTE, handle)
    return state


def test_page_shows_results_rejections_and_csv(page, url, images):
    open_page(page, url)
    contents = {
        "=first.jpg": images[0].read_bytes(),
        "notes.txt": b"hello",
        "huge.png": bytes(1_100_000),
        f"{HTML}.jpg": images[2].read_bytes(),
    }
    upload_files(page, contents.items(), "2 of 4 classified, 2 rejected")
    assert page.locator(".result h2").all_text_contents() == ["synthetic_benign", HTML]
    expect(page.locator(".result h2").first).to_be_in_viewport(ratio=1)
    assert get_result_names(page)[-1] == f"{HTML}.jpg"
    widths = page.locator("#results img").evaluate_all(
        "images => images.map(image => image.naturalWidth)"
    )
    assert widths == [224] * 4
    not_an_image, too_large = page.locator(".rejected").all_text_contents()
    assert "not in a supported format" in not_an_image and "1 MB" in too_large
    rows = [(row["path"], row["prediction"]) for row in download_csv(page)]
    assert rows == [("'=first.jpg", "synthetic_benign"), (f"{HTML}.jpg", HTML)]


@pytest.mark.slow
def test_page_counts_sorts_filters_and_stores_200_results(page, url, model):
    random = np.random.RandomState(2)
    Path("batch/deeper").mkdir(parents=True)
    Path("batch/.DS_Store").touch()
    tiles = [generate_synthetic_tile(random, index % 3, 224) for index in range(24)]
    for index in range(200):
        # Blends of two classes are uncertain, and flat images are out-of-distribution.
        edge = 224 - 12 * (index % 11)
        image = np.vstack([tiles[index % 24][:edge], tiles[(index + 1) % 24][edge:]])
        directory = "batch/deeper" if index < 30 else "batch"
        Image.fromarray(image if index % 25 else image // 128).save(f"{directory}/{index}.jpg")
    expected = {row["path"]: row for row in model.predict("batch")}
    uncertain = {name for name, row in expected.items() if row["confidence"] < 0.9}
    outliers = {name for name, row in expected.items() if row["unfamiliar"]}
    assert uncertain - outliers and outliers - uncertain and len(uncertain | outliers) < 200

    open_page(page, url)
    drop_path(page, Path("batch"))
    wait_for_status(page, "200 of 200 classified")
    assert get_class_counts(page) == Counter(
        "Out-of-distribution" if row["unfamiliar"] else row["prediction"]
        for row in expected.values()
    )
    for order, sign in (("descending", -1), ("ascending", 1)):
        page.select_option("#sort", f"confidence-{order}")
        values = [sign * expected[name]["confidence"] for name in get_result_names(page)]
        assert len(values) == 200 and np.diff(values).min() > -1e-6
    page.click("#counts button >> nth=0")
    assert set(page.locator(".result h2").all_text_contents()) == {HTML}
    assert not outliers.intersection(get_result_names(page))
    page.click("#counts button >> nth=0")
    page.fill("#confidence", "90")
    filters = {
        "uncertain": uncertain,
        "out-of-distribution": outliers,
        "flagged": uncertain | outliers,
    }
    for name, expected_names in filters.items():
        page.select_option("#filter", name)
        assert set(get_result_names(page)) == expected_names
    rows = download_csv(page)
    assert [row["path"] for row in rows] == get_result_names(page)

    page.reload()
    assert download_csv(page) == rows
    page.select_option("#filter", "all")
    assert page.locator(".result img").count() == 400


def test_page_has_one_row_per_file(page, url, batch, images):
    shutil.copytree(batch, "parent/batch")
    Path("parent/.hidden").mkdir()
    shutil.copy(images[0], "parent/.hidden/0.jpg")
    Path("batch/6.jpg").write_bytes(b"truncated")
    open_page(page, url)
    page.set_input_files("#directory", batch)
    wait_for_status(page, "6 of 7 classified, 1 rejected")
    shutil.copy(images[0], "batch/6.jpg")
    page.set_input_files("#directory", batch)
    wait_for_status(page, "7 of 7 classified")
    expect(page.locator("#repeated")).to_contain_text("6 of the added files")
    page.set_input_files("#directory", "parent")
    expect(page.locator(".result .name", has_text="parent/")).to_have_count(6)
    assert len(download_csv(page)) == 7
    # Different files may share a name.
    upload_files(page, [("x.jpg", images[0].read_bytes())], "8 of 8 classified")
    upload_files(page, [("x.jpg", images[1].read_bytes())], "9 of 9 classified")


def test_page_retains_exact_file_names(page, url, images):
    names = ['a "b", c.jpg', "100%22.jpg", "back\\slash\\\\.jpg", "two\nlines.jpg", "肺 é.jpg"]
    open_page(page, url)
    upload_files(page, [(name, images[0].read_bytes()) for name in names], "5 of 5 classified")
    assert get_result_names(page) == [row["path"] for row in download_csv(page)] == names


@pytest.mark.parametrize("status", [None, 200, 503])
def test_queue_pauses_on_server_failure_and_resumes(page, url, batch, status):
    open_page(page, url)
    state = fail_requests(
        page, lambda route: route.fulfill(status=status, body="x") if status else route.abort()
    )
    drop_path(page, batch)
    expect(page.locator("#connection")).to_contain_text("Paused with 4 waiting")
    wait_for_status(page, "2 of 6 classified")
    assert len(download_csv(page)) == 2
    state.clear()
    wait_for_status(page, "6 of 6 classified")
    expect(page.locator("#connection")).to_be_hidden()


def test_hung_server_is_reported_and_results_can_be_saved(page, url, batch):
    page.clock.install()
    open_page(page, url)
    state = fail_requests(page, lambda route: None)
    drop_path(page, batch)
    wait_for_status(page, "2 of 6 classified")
    page.clock.fast_forward(9000)
    expect(page.locator("#connection")).to_contain_text("has not answered")
    assert len(download_csv(page)) == 2
    state.clear()
    page.click("#retry")
    wait_for_status(page, "6 of 6 classified")


def test_file_that_crashes_server_does_not_block_queue(page, url, batch):
    def fail_one_file(route):
        is_failing = b"batch/1.jpg" in route.request.post_data_buffer
        return route.fulfill(status=500, body="x") if is_failing else route.continue_()

    open_page(page, url)
    page.route(PREDICT_ROUTE, fail_one_file)
    drop_path(page, batch)
    wait_for_status(page, "5 of 6 classified")
    page.click("text=Skip batch/1.jpg")
    wait_for_status(page, "5 of 6 classified, 1 rejected")


def test_queue_resumes_after_restart_with_new_token(page, model, batch):
    with run_server(model) as url:
        open_page(page, url)
    drop_path(page, batch)
    expect(page.locator("#connection")).to_contain_text("did not answer")
    with run_server(model, urlsplit(url).port, "the-token-of-a-later-start") as url:
        page.fill("#token", url)
        page.click("text=Connect")
        wait_for_status(page, "6 of 6 classified")


def test_api_link_and_clear_lose_no_waiting_file(page, url, batch):
    open_page(page, url)
    state = fail_requests(page, lambda route: route.abort())
    drop_path(page, batch)
    wait_for_status(page, "2 of 6 classified")
    with page.expect_popup() as popup:
        page.click("#api-link")
    assert "POST /api/predict" in popup.value.inner_text("main")
    popup.value.close()
    page.click("#clear")
    assert not get_result_names(page)
    state.clear()
    page.click("#undo")
    wait_for_status(page, "6 of 6 classified")
    assert get_result_names(page) == [f"batch/{index}.jpg" for index in range(6)]
    assert page.locator(".result img").count() == 12


def test_reload_asks_first_and_reports_unsent_files(page, url, batch):
    open_page(page, url)
    page.click("h1")  # A browser asks only after a user's gesture.
    state = fail_requests(page, lambda route: route.abort())
    drop_path(page, batch)
    wait_for_status(page, "2 of 6 classified")
    with page.expect_event("dialog") as dialog:
        page.reload()
    assert dialog.value.type == "beforeunload"
    expect(page.locator("#unsent")).to_contain_text("with 4 waiting")
    state.clear()
    expect(page.locator("#files")).to_be_enabled()
    drop_path(page, batch)
    wait_for_status(page, "6 of 6 classified")


def test_results_and_token_survive_navigation(page, url, images):
    open_page(page, url)
    upload_files(page, [("a.jpg", images[0].read_bytes())], "1 of 1 classified")
    assert "token" not in page.url
    page.reload()
    page.click("#api-link")
    page.click("text=upload page")
    expect(page.locator("#files")).to_be_enabled()
    upload_files(page, [("b.jpg", images[1].read_bytes())], "2 of 2 classified")
    assert get_result_names(page) == ["b.jpg", "a.jpg"]


@pytest.mark.parametrize("cause", ["cleared", "expired"])
def test_page_discards_stored_results(page, url, images, cause):
    open_page(page, url)
    upload_files(page, [("patient.jpg", images[0].read_bytes())], "1 of 1 classified")
    read_storage = "JSON.stringify(sessionStorage)"
    assert "patient.jpg" in page.evaluate(read_storage)
    assert not page.evaluate(
        "async () => localStorage.length + (await indexedDB.databases()).length"
    )
    if cause == "cleared":
        page.click("#clear")
    else:
        page.add_init_script("const now = Date.now; Date.now = () => now() + 61 * 60_000")
    page.reload()
    assert not get_result_names(page)
    assert not re.search("patient|data:image", page.evaluate(read_storage))


def test_page_works_and_warns_without_storage(page, url, images):
    page.add_init_script("Storage.prototype.setItem = () => { throw new Error('full'); }")
    open_page(page, url)
    upload_files(page, [("a.jpg", images[0].read_bytes())], "1 of 1 classified")
    expect(page.locator("#unsaved")).to_be_visible()


def test_page_without_token_asks_for_it(page, url):
    page.goto(url.partition("#")[0])
    expect(page.locator("#connection")).to_contain_text("needs its token")


def test_page_follows_restart_with_number_model(page, model, number_run, images, patient_table):
    with run_server(model) as url:
        open_page(page, url)
        upload_files(page, [("first.jpg", images[0].read_bytes())], "1 of 1 classified")
        earlier_rows = download_csv(page)
        expect(page.locator("#confidence")).to_be_visible()
    with run_server(number_run.model, urlsplit(url).port):
        expect(page.locator("#model-description")).to_contain_text("It predicts size, in mm.")
        table = patient_table[::80].assign(age=55)
        page.set_input_files("#files", list(table["path"]))
        page.get_by_label("age", exact=True).fill("55")
        page.click("#submit")
        wait_for_status(page, "2 of 2 predicted")
        expect(page.locator("#confidence")).to_be_hidden()
        assert not any(
            "confident" in text for text in page.locator("option:enabled").all_text_contents()
        )
        page.select_option("#sort", "value-descending")
        actual = [
            float(text.removesuffix(" mm"))
            for text in page.locator(".result h2").all_text_contents()
        ]
        expected = sorted(number_run.model.predict(table).prediction, reverse=True)
        assert actual == pytest.approx(expected, rel=1e-3)
        page.reload()
        page.select_option("#model", index=0)
        assert download_csv(page) == earlier_rows


def test_patient_form_agrees_with_predict(page, patient_run, patient_table):
    table = patient_table[-6:].assign(patient="P-17", age=63, sex="m")
    for path in table["path"]:
        Path("P-17").mkdir(exist_ok=True)
        shutil.copy(path, "P-17")
    expected = patient_run.model.predict(table)
    with run_server(patient_run.model) as url:
        open_page(page, url)
        expect(page.locator("#submit")).to_be_disabled()
        drop_path(page, Path("P-17"))
        expect(page.locator("#staged")).to_have_text("6 files added.")
        page.get_by_label("age", exact=True).fill("63")
        page.locator("#covariates select").select_option("m")
        page.click("#submit")
        wait_for_status(page, "1 of 1 classified")
    (row,) = download_csv(page)
    assert row["path"] == "P-17"
    assert float(row["p_tumour"]) == pytest.approx(expected.outputs[0, 1], abs=1e-5)
    assert "6 files · age: 63 · sex: m" in page.inner_text(".result")
    assert page.locator(".result .instances img").count() == 6
    assert page.input_value("#covariates input") == ""


def test_page_sends_dicom_series_as_one_volume(page, volume_model, write_volumes):
    paths = write_volumes(Path("scans"))
    expected = volume_model.predict(list(paths)).outputs[:, 1]
    with run_server(volume_model) as url:
        open_page(page, url)
        drop_path(page, Path("scans"))
        wait_for_status(page, "2 of 2 classified")
        drop_path(page, Path("scans"))
        expect(page.locator("#repeated")).to_be_visible()
    actual = [float(row["p_tumour"]) for row in download_csv(page)]
    assert actual == pytest.approx(expected, abs=1e-5)
    assert page.locator(".result .instances img").count() == 8


def test_report_escapes_class_names(page, model_file):
    page.goto(model_file.with_name("report.html").as_uri())
    assert HTML in page.inner_text("#classes")
    assert page.locator("img").evaluate_all("images => images.every(image => image.naturalWidth)")
