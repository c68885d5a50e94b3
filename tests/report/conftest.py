from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from featboost.config import Recipe, ReportOptions
from featboost.evaluation.error_analysis import build_error_gallery
from featboost.report import figures
from featboost.report.run import write_report


@pytest.fixture(scope="session")
def shift_predictions():
    """Shifts every prediction by one class, so that there are misclassifications to show."""

    def shift(result):
        outputs = np.roll(result.predictions.probabilities, 1, axis=1)
        predictions = replace(result.predictions, outputs=outputs, called=outputs.argmax(axis=1))
        counts = np.roll(result.metrics.confusion_matrix, 1, axis=1).tolist()
        return replace(result, predictions=predictions).update_metrics(confusion_matrix=counts)

    return shift


@pytest.fixture(scope="session")
def shifted_result(shift_predictions, run_cross_validation, tiles_store):
    return shift_predictions(run_cross_validation(tiles_store))


@pytest.fixture(scope="session")
def write_test_report(shifted_result, tmp_path_factory):
    """Writes a result's report, and returns its path.

    Drawing is most of the time, so the figures of `shifted_result` are reused unless `draw`, and
    `max_passes` bounds the heat maps.
    """
    saved_figures = figures.write_figures(shifted_result, tmp_path_factory.mktemp("figures"))

    def write(result, directory=Path(), pictures=True, grad_cam=None, draw=False, max_passes=40):
        recipe = Recipe(report=ReportOptions(pictures=pictures))
        with pytest.MonkeyPatch.context() as patch:
            if max_passes:
                patch.setattr("featboost.evaluation.error_analysis._MAX_PASSES", max_passes)
            gallery = build_error_gallery(result, pictures, grad_cam)
            if not draw:
                patch.setattr(figures, "write_figures", lambda *_: saved_figures)
            write_report(result, gallery, recipe, directory)
        return directory / "report.html"

    return write


@pytest.fixture
def open_page(browser):
    """Opens pages that must raise no error, open no dialog and load no other file."""
    pages, errors = [], []

    def open_file(path, width=1100, height=800, **options):
        page = browser.new_page(viewport={"width": width, "height": height}, **options)
        url = Path(path).resolve().as_uri()
        page.on(
            "request",
            lambda request: request.url.startswith((url, "data:")) or errors.append(request),
        )
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.goto(url)
        pages.append(page)
        return page

    yield open_file
    for page in pages:
        page.close()
    assert not errors
