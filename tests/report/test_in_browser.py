import csv
import io
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import featboost
from featboost.evaluation.comparison import Difference
from featboost.evaluation.error_analysis import build_error_gallery
from featboost.report.comparison import describe_verdicts
from featboost.report.thumbnails import overlay_heatmap
from featboost.samples import make_string_array

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")

HTML = "<img src=x onerror=alert(1)>"
# A4 within the page's margins, in CSS pixels.
PAPER = {"width": 680, "height": 1009}


def capture_pixels(element, size=None):
    image = Image.open(io.BytesIO(element.screenshot())).convert("RGB")
    return np.array(image.resize((size, size)) if size else image)


def expand_details(page):
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")


@pytest.fixture(scope="module")
def pages(write_test_report, shifted_result, trained_run, tiles, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    featboost.audit(tiles, output=directory / "audit")
    other_run = shutil.copytree(trained_run, directory / HTML)
    featboost.compare(trained_run, other_run, output=directory / "compare")
    return {
        "report": write_test_report(shifted_result, directory, max_passes=150),
        "audit": directory / "audit/audit.html",
        "compare": directory / "compare/compare.html",
    }


def test_viewer_shows_full_size_image_and_heatmap(
    open_page, pages, shifted_result, tiles, monkeypatch
):
    monkeypatch.setattr("featboost.evaluation.error_analysis._MAX_PASSES", 10)
    page = open_page(pages["report"])
    gallery = build_error_gallery(shifted_result, True)
    page.locator("#top-errors .thumbnail").first.click()
    thumbnail = page.locator("#viewer .thumbnail")
    for index in gallery.top_error_indices[:2]:
        path = shifted_result.predictions.paths[index]
        pixels = np.array(Image.open(tiles / path))
        assert page.inner_text("#viewer .path") == path
        assert thumbnail.bounding_box()["width"] >= len(pixels)
        page.check("#viewer-heatmap")
        # CSS and OpenCV convert to grey with different weights, so only the hues must agree.
        overlays = (
            capture_pixels(thumbnail, len(pixels)),
            overlay_heatmap(pixels, gallery.heat_maps[index]),
        )
        actual, expected = (overlay[..., 0].astype(int) - overlay[..., 2] for overlay in overlays)
        assert np.abs(actual - expected).mean() < 0.15 * np.abs(expected).mean()
        page.uncheck("#viewer-heatmap")
        assert np.abs(capture_pixels(thumbnail, len(pixels)) - pixels.astype(int)).mean() < 6
        page.keyboard.press("ArrowRight")
    page.keyboard.press("Escape")
    assert not thumbnail.is_visible()


@pytest.mark.parametrize("has_script", [True, False])
def test_matrix_cell_links_to_its_errors(open_page, pages, shifted_result, has_script):
    page = open_page(pages["report"], java_script_enabled=has_script)
    predictions = shifted_result.predictions
    y_true, y_pred = predictions.y_true, predictions.y_pred
    for row, column in set(zip(y_true, y_pred, strict=True)):
        if row != column:
            page.locator(".matrix tbody tr").nth(row).locator("td").nth(column).click()
            playwright.expect(page.locator(":target")).to_be_in_viewport()
            expected = predictions.paths[(y_true == row) & (y_pred == column)]
            assert sorted(page.locator(":target .path").all_inner_texts()) == sorted(expected)
    layer = page.locator(":target .heatmap").first
    assert not layer.is_visible()
    page.check("#show-heatmaps")
    assert layer.is_visible()


@pytest.mark.parametrize("prefix", ["", "Gleason group "])
def test_matrix_has_grade_names_and_copies_as_separate_values(
    open_page, write_test_report, run_cross_validation, make_store, tmp_path, prefix
):
    grades = [f"{prefix}{grade}" for grade in range(6)]
    features = (np.arange(120) % 6 + np.random.RandomState(0).randn(4, 120)).T.astype(np.float32)
    store = make_store(tmp_path / "s.h5", features, grades * 20, np.arange(120))
    result = run_cross_validation(store, target="ordinal", classes=grades)
    page = open_page(write_test_report(result))
    assert page.locator(".matrix thead th + th").all_text_contents() == grades
    assert page.locator(".matrix tbody th").all_text_contents() == grades
    page.locator(".matrix tbody tr").first.select_text()
    copied = page.evaluate("getSelection().toString()")
    expected = [
        (str(count), f"{count / 20:.1%}") for count in result.metrics.confusion_matrix[0] if count
    ]
    assert re.findall(r"(\d+)\s+\(([\d.]+%)\)", copied) == expected


def test_error_cards_show_probability_and_fold_threshold(
    open_page, write_test_report, run_cross_validation, tiles_store, shift_predictions
):
    classes = ["synthetic_benign", "synthetic_solid"]
    result = shift_predictions(
        run_cross_validation(tiles_store, classes=classes, threshold="sensitivity=0.9")
    )
    predictions = result.predictions
    cards = open_page(write_test_report(result)).locator("#top-errors figcaption").all()
    assert cards
    for card in cards:
        row = list(predictions.paths).index(card.locator(".path").inner_text())
        pattern = r"probability of synthetic_solid >?([\d.]+)%, threshold >?([\d.]+)%"
        actual = map(float, re.search(pattern, card.inner_text()).groups())
        expected = predictions.outputs[row, 1], result.get_fold_model(row).card.threshold
        assert list(actual) == pytest.approx(100 * np.array(expected), abs=0.11)


def test_report_lists_100_000_errors_in_small_file(open_page, write_test_report, shifted_result):
    predictions = shifted_result.predictions
    rows = np.resize(np.flatnonzero(predictions.y_pred != predictions.y_true), 100_000)
    predictions = predictions.take(rows)
    paths = make_string_array(f"<b>scan-{index:06}.png" for index in range(len(rows)))
    predictions = replace(predictions, samples=replace(predictions.samples, paths=paths))
    test_indices = shifted_result.test_indices[rows]
    path = write_test_report(
        replace(shifted_result, predictions=predictions, test_indices=test_indices)
    )
    assert path.stat().st_size < 12_000_000
    page = open_page(path)
    assert sorted(re.findall(r"<b>scan-\d+\.png", page.text_content("#all-errors"))) == list(paths)
    page.locator(".matrix a").first.click()
    page.locator(":target summary").last.click()
    assert "<b>scan-" in page.locator(":target pre").last.inner_text()


def test_warnings_are_beside_primary_score_and_in_methods(open_page, cli, tiles):
    for class_index, directory in enumerate(sorted(tiles.iterdir())):
        for file in sorted(directory.glob("*.jpg")):
            is_test = file.name.endswith(("000-0.jpg", "001-0.jpg")) or "-002-" in file.name
            path = Path("given", "test" if is_test else "train", directory.name, file.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.open(file).resize((200 + 20 * class_index,) * 2).save(path, quality=92)
    output = cli("run", "given", "--split", "given", "--head", "linear", "-o", "run")
    assert "Image size alone predicts the label" in output
    page = open_page("run/report.html")
    for phrase in (
        "LEAK: 6 of the 15",
        "A shortcut",
        "Without the leaked images",
        "--split grouped",
    ):
        assert phrase in page.inner_text("#warnings")
    warnings, score = (page.locator(name).bounding_box() for name in ("#warnings", ".primary b"))
    assert warnings["x"] > score["x"]
    assert warnings["y"] <= score["y"] < warnings["y"] + warnings["height"]
    methods = page.inner_text("#methods")
    assert "75 formed the training set (synthetic_benign: 25" in methods
    assert "Image size alone predicted the label" in methods


def test_random_split_gets_warning(
    open_page, write_test_report, pages, shift_predictions, run_cross_validation, tiles_store
):
    result = shift_predictions(run_cross_validation(tiles_store, split="random"))
    page = open_page(write_test_report(result))
    assert "A random split can bias the score upwards" in page.inner_text("#warnings")
    assert "may hold a near-duplicate" in page.inner_text("#heatmap-legend")
    grouped_page = open_page(pages["report"])
    assert "Neither the image nor" in grouped_page.inner_text("#heatmap-legend")
    assert not grouped_page.locator("#warnings").count()


def test_figure_links_save_the_run_s_files(open_page, trained_run):
    page = open_page(trained_run / "report.html")
    for name in ("precision-recall.svg", "precision-recall.png", "confusion.png"):
        with page.expect_download() as download:
            page.click(f"a[download='{name}']")
        assert download.value.path().read_bytes() == (trained_run / "figures" / name).read_bytes()
    svg = page.get_by_alt_text("Precision and recall").evaluate(
        "image => image.naturalWidth && atob(image.src.split(',')[1])"
    )
    assert svg.count("(average precision ") == 3 and "AUC" not in svg


def test_copy_button_copies_methods_and_references(open_page, pages):
    page = open_page(pages["report"], permissions=["clipboard-read", "clipboard-write"])
    page.click("#copy-methods")
    playwright.expect(page.locator("#copy-status")).to_have_text("Copied.")
    paragraphs = page.evaluate("navigator.clipboard.readText()").split("\n\n")
    assert paragraphs[:5] == page.locator(".methods").all_text_contents()
    assert paragraphs[-1].startswith("Rubin DB (1981)")


@pytest.mark.parametrize(("max_count", "expected_count"), [(None, 30), (30, 10), (0, 0)])
def test_audit_page_lists_every_set(open_page, tiles, monkeypatch, max_count, expected_count):
    # The files beyond the previews must not take the thumbnails of later sets.
    monkeypatch.setattr("featboost.report.audit._MAX_OPTIONAL_THUMBNAILS", 10)
    if max_count:
        monkeypatch.setattr("featboost.report.audit._MAX_THUMBNAILS", max_count)
    featboost.audit(tiles, output="out", no_pictures=max_count == 0)
    sets = json.loads(Path("out/audit.json").read_text())["checks"]["duplicates"]["sets"]
    page = open_page("out/audit.html", java_script_enabled=False)
    for summary in page.locator("#duplicates .more > summary").all():
        summary.click()
    assert page.locator(".set:visible").count() == expected_count
    parts = re.split(r"Set (\d+) ·", page.text_content("#duplicates"))[1:]
    texts = dict(zip(map(int, parts[::2]), parts[1::2], strict=True))
    assert len(texts) == len(sets) == 30
    assert all(path in texts[number] for number, paths in enumerate(sets, 1) for path in paths)


def test_audit_set_can_be_enlarged(open_page, pages, tiles):
    page = open_page(pages["audit"])
    thumbnail = page.locator(".set .thumbnail").first
    small_width = thumbnail.bounding_box()["width"]
    thumbnail.click()
    enlarged = page.locator("#viewer .thumbnail").first
    assert enlarged.bounding_box()["width"] > 2 * small_width
    expected = np.array(Image.open(tiles / enlarged.get_attribute("aria-label")), int)
    assert np.abs(capture_pixels(enlarged, len(expected)) - expected).mean() < 8


def test_audit_class_table_agrees_with_checks(open_page, tiles):
    for file in tiles.glob("*/*-00[0-5]-*.jpg"):
        is_test = "-000-" in file.name or file.name.endswith("solid-001-0.jpg")
        suffix = "_T2" if "solid" in file.name and not is_test else ""
        directory = Path("data", "test" if is_test else "train", file.parent.name + suffix)
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, directory)
    featboost.audit("data", output="out", no_pictures=True)
    page = open_page("out/audit.html")
    rows = [row.locator("td").all_inner_texts() for row in page.locator("#counts tbody tr").all()]
    assert rows == [["15", "3", "18", "0"]] * 2 + [["14", "4", "18", "1"], ["44", "10", "54", "1"]]
    text = page.inner_text("main")
    assert "Classes have from 18 to 18 images" in text and "also named synthetic_solid_T2" in text
    assert "In all, 1 of the 10 test images (10.0%)" in text


def test_audit_illustrates_every_set_of_chest_ct(open_page, real_data):
    audit = featboost.audit(real_data / "chest-ct-224", output="out")
    set_count = sum(len(finding.sets) for finding in audit.findings.values())
    assert open_page("out/audit.html").locator(".set:has(.thumbnail)").count() == set_count > 200


@pytest.mark.parametrize("name", ["report", "audit", "compare"])
def test_page_fits_phone_and_is_dark_only_on_screen(open_page, pages, name):
    page = open_page(pages[name], 360, 700, color_scheme="dark")
    assert np.median(capture_pixels(page)) < 50 and capture_pixels(page.locator("h1")).max() > 200
    for plot in page.locator(".plot").all()[:1]:
        pixels = capture_pixels(plot)
        assert np.median(pixels) < 50 and pixels.max() > 200
    expand_details(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    overflows = page.locator(".scroll").evaluate_all(
        "tables => tables.map(table => table.scrollWidth - table.clientWidth)"
    )
    assert max(overflows) <= 1
    page.set_viewport_size(PAPER)
    page.emulate_media(media="print")
    page.evaluate("scrollTo(0, 0)")
    assert np.median(capture_pixels(page)) > 240 and capture_pixels(page.locator("h1")).min() < 60
    assert page.evaluate("document.documentElement.scrollWidth") <= PAPER["width"]


def test_comparison_page_shows_csv_and_verdict(open_page, pages):
    page = open_page(pages["compare"])
    rows = list(csv.DictReader(open(pages["compare"].with_suffix(".csv"))))
    assert page.inner_text("#differences h3") == HTML
    actual = page.locator("td[data-name=p]").all_inner_texts()
    assert actual == [f"{float(row['p_value']):.3f}" for row in rows]
    assert f"{HTML} does not differ significantly from" in page.inner_text("#verdicts")


@pytest.mark.parametrize(
    ("metric", "difference", "p_value", "expected"),
    [
        ("mae", -0.1, 0.01, "is better than a in mean absolute error, where lower is better"),
        ("mae", 0.1, 0.01, "is worse than"),
        ("c_index", 0.1, 0.01, "is better than a in Harrell’s C, where higher is better"),
        ("kappa", -0.1, 0.01, "is worse than"),
        ("balanced_accuracy", 0.1, 0.06, "does not differ significantly"),
    ],
)
def test_verdict_follows_metric_direction(metric, difference, p_value, expected):
    bounds = difference - 0.05, difference + 0.05
    row = Difference("b", "a", metric, difference, *bounds, p_value, 0.6 + difference, 0.6, 9, 9)
    assert expected in describe_verdicts([row])[0]


def test_comparison_plot_uses_unit_of_each_metric():
    from matplotlib.figure import Figure

    differences = [
        Difference("b", "a", metric, value, value - 0.01, value + 0.01, 0.5, 0.5, 0.5, 9, 9)
        for metric, value in {"mae": 3.5, "r2": -0.054, "accuracy": 0.02}.items()
    ]
    axes = featboost.Comparison(differences, [], Path()).plot(Figure().add_subplot())
    plotted = [panel.lines[-1].get_xdata()[1] for panel in axes.child_axes]
    assert plotted == pytest.approx([3.5, -0.054, 2])
    assert axes.child_axes[2].get_xlabel() == "Accuracy, in points (higher is better)"


@pytest.mark.parametrize("class_count", [8, 40])
def test_printed_matrix_is_never_split_across_pages(
    open_page, write_test_report, run_cross_validation, make_store, tmp_path, class_count
):
    names = [f"a class with a long name, {index}" for index in range(class_count)]
    features = np.random.RandomState(0).randn(10 * class_count, 8).astype(np.float32)
    store = make_store(tmp_path / "s.h5", features, names * 10, np.arange(10 * class_count))
    page = open_page(write_test_report(run_cross_validation(store)), **PAPER)
    page.emulate_media(media="print")
    assert page.locator(".matrix").bounding_box()["width"] <= PAPER["width"]
    # Columns break by the same rules as pages, and a script can observe their fragments.
    fragment_counts = page.evaluate(
        """({width, height}) => Array.from({length: 20}, (_, step) => {
            document.body.style.cssText = `columns: ${width}px; column-fill: auto; height: ${height}px`;
            document.querySelector("#classes h2").style.paddingTop = `${50 * step}px`;
            return document.querySelector("#confusion").getClientRects().length;
        })""",
        PAPER,
    )
    assert fragment_counts == [1] * 20


def test_every_misclassified_slide_has_heatmap_and_others_can_be_found(
    open_page, write_slide_files
):
    write_slide_files("slides", [0, 0.3] * 12, tiles=30)
    labels = ["normal", "tumour"] * 12
    labels[:8] = labels[1:9]
    table = pd.DataFrame({"slide_id": [f"s0x{index:03}" for index in range(24)], "label": labels})
    store = featboost.import_features("slides", labels=table)
    run = featboost.classify(store, head="linear", folds=3)
    predictions = run.predictions
    errors = predictions[predictions["label"] != predictions["prediction"]]
    page = open_page(run.folder / "report.html", 360, 700)
    panels = page.locator("#errors .bag:has(.slide-map img):has(.score) .path")
    assert sorted(panels.all_text_contents()) == sorted(errors["path"]) and len(errors) > 6
    expand_details(page)
    page.fill("#bag-search", "X023")
    row = page.locator("#bag-index tbody tr:visible")
    assert row.locator("th").inner_text() == "s0x023.h5"
    link = row.get_by_text("Heat map").get_attribute("href")
    assert link.endswith("s0x023.png") and (run.folder / link).is_file()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_bag_panel_attributes_prediction_to_covariate(open_page, make_store, tmp_path):
    random = np.random.RandomState(0)
    patients = np.repeat(np.arange(60), 3)
    ages = np.linspace(30, 80, 60).round()[patients]
    features = random.normal(random.normal(size=(60, 8))[patients], 0.1).astype(np.float32)
    features[:, :4] += 6 * (patients % 2)[:, None]
    values = (ages + 12 * (patients % 2)).astype(str)
    store = make_store(
        tmp_path / "s.h5",
        features,
        values,
        groups=[f"p{index}" for index in patients],
        columns={"age": ages.astype(str)},
    )
    run = featboost.classify(
        store, target="number", bags="group", covariates=["age"], head="linear", folds=3
    )
    predictions = run.predictions.set_index("path")["prediction"]
    page = open_page(run.folder / "report.html")
    opposed_count = 0
    for panel in page.locator(".bag").all():
        name = panel.locator(".path").inner_text()
        image_effect, age_effect = map(float, panel.locator(".effects b").all_inner_texts())
        deviation = predictions[name] - predictions.mean()
        assert image_effect + age_effect == pytest.approx(deviation, abs=0.02)
        assert age_effect == pytest.approx(ages[3 * int(name[1:])] - ages.mean(), rel=0.25, abs=3)
        scores = np.array(panel.locator(".score").all_inner_texts(), float)
        is_opposed = np.signbit(scores) != np.signbit(deviation)
        assert panel.inner_text().count("(against)") == is_opposed.sum()
        if is_opposed.all():
            opposed_count += 1
            assert "None of its 3 images supported" in panel.inner_text()
    assert opposed_count
