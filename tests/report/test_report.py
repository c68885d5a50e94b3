import html
import json
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure
from msgspec import structs
from PIL import Image, ImageOps
from sklearn.base import clone
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.tree import DecisionTreeClassifier

from featboost.evaluation.results import Exclusions, LeakageFreeScores, TrainingRecord
from featboost.evaluation.source_images import load_source_image
from featboost.extraction import Extractor
from featboost.heads import make_head
from featboost.images import compute_content_hash
from featboost.report.advice import describe_training_overlap
from featboost.report.figures import PLOTS
from featboost.report.methods.settings import format_estimator_call

FIGURES = {"confusion", "roc", "precision-recall", "calibration", "feature-map"}


def read_text(path):
    body = path.read_text().partition("<body>")[2].partition("<script>")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def count_thumbnails(path):
    return path.read_text().count("data:image/jpeg")


def count_heatmaps(path):
    return path.read_text().count("url(data:image/png")


def test_report_states_scores_of_metrics_json(trained_run):
    metrics = json.loads((trained_run / "metrics.json").read_text())
    text = read_text(trained_run / "report.html")
    low, high = metrics["intervals"]["balanced_accuracy"]
    assert (
        f"Balanced accuracy {metrics['balanced_accuracy']:.1%} 95% CI {low:.1%} to {high:.1%}"
        in text
    )
    assert f"For comparison only. {metrics['random_split']['balanced_accuracy']:.1%}" in text
    for phrase in ("SYNTHETIC", "Research use only", "Study schema", "directory names"):
        assert phrase in text


def test_report_needs_no_other_file(trained_run):
    links = re.findall(r'(?:src|href)="([^"]*)"', (trained_run / "report.html").read_text())
    assert links and all(link.startswith(("data:", "#")) for link in links)


def test_figures_have_300_dpi_and_editable_text(trained_run):
    directory = trained_run / "figures"
    assert {path.stem for path in directory.iterdir()} == FIGURES
    for name in FIGURES:
        assert Image.open(directory / f"{name}.png").info["dpi"] == pytest.approx((300, 300), 1e-3)
    elements = ElementTree.parse(directory / "roc.svg").findall(".//{*}text")
    assert "Sensitivity" in [element.text for element in elements]


def test_gallery_starts_with_errors_of_different_groups(write_test_report, shifted_result):
    path = write_test_report(shifted_result)
    top_errors = read_text(path).partition("Every misclassification")[0]
    sources = re.findall(r"/(synthetic_\w+-\d+)-\d\.jpg", top_errors)
    assert len(set(sources)) == len(sources) == 6
    assert count_heatmaps(path) >= 6 and "contains thumbnails" in top_errors


def test_report_without_pictures_has_no_thumbnail_or_file_name(write_test_report, shifted_result):
    path = write_test_report(shifted_result, pictures=False)
    text = read_text(path)
    assert count_thumbnails(path) == count_heatmaps(path) == 0
    assert "contains no thumbnails" in text
    assert not any(name in text for name in shifted_result.predictions.paths)


def test_gallery_omits_changed_and_missing_files(write_test_report, shifted_result, writable_tiles):
    for file in writable_tiles.glob("*/*.jpg"):
        if "solid" in file.name:
            file.unlink()
        else:
            Image.open(file).rotate(90).save(file)
    samples = replace(shifted_result.dataset.samples, root=str(writable_tiles))
    dataset = replace(shifted_result.dataset, samples=samples)
    path = write_test_report(replace(shifted_result, dataset=dataset))
    assert not count_thumbnails(path)
    assert re.search(r"(\d+) of the \1 images cannot be shown", read_text(path))


def test_source_image_retains_aspect_ratio_and_orientation(shifted_result, writable_tiles):
    samples, row = shifted_result.dataset.samples, shifted_result.test_indices[0]
    file = writable_tiles / samples.paths[row]
    exif = Image.Exif()
    exif[274] = 6
    Image.open(file).resize((600, 300)).save(file, exif=exif)
    hashes = samples.hashes.copy()
    hashes[row] = compute_content_hash(str(file))
    samples = replace(samples, root=str(writable_tiles), hashes=hashes)
    actual = load_source_image(replace(shifted_result.dataset, samples=samples), row).pixels
    expected = np.array(ImageOps.exif_transpose(Image.open(file)), int)
    assert actual.shape == (600, 300, 3) and np.abs(actual - expected).mean() < 3


@pytest.mark.parametrize(
    "fields",
    [
        {"without_relatives": LeakageFreeScores(n_left_out=3)},
        {"duplicates_searched": False},
        {"split": "unseen"},
        {
            "left_out": Exclusions(
                n_trained_on=0, n_trained_patients=0, new_classes={}, with_them=None
            )
        },
    ],
)
def test_no_training_overlap_is_claimed_only_if_checked(shifted_result, fields):
    claim = "Neither the image nor any detected near-duplicate"
    assert claim in describe_training_overlap(shifted_result.metrics)
    assert claim not in describe_training_overlap(shifted_result.update_metrics(**fields).metrics)


@pytest.mark.parametrize("threshold", [None, "sensitivity=0.9"])
def test_curves_match_scikit_learn_and_mark_operating_point(
    run_cross_validation, make_store, generate_patients, tmp_path, threshold
):
    store = make_store(tmp_path / "s.h5", *generate_patients(signal=0.7))
    result = run_cross_validation(store, **({"threshold": threshold} if threshold else {}))
    predictions = result.predictions
    y_true, y_pred = predictions.y_true, predictions.y_pred
    recall = y_pred[y_true == 1].mean()
    for name, label, compute_area, point in (
        ("roc", "AUC", roc_auc_score, (y_pred[y_true == 0].mean(), recall)),
        (
            "precision-recall",
            "average precision",
            average_precision_score,
            (recall, y_true[y_pred == 1].mean()),
        ),
    ):
        axes = Figure().add_subplot()
        curve, marker = (text for _, text in PLOTS[name](axes, result.metrics, predictions))
        assert curve == f"tumour ({label} {compute_area(y_true, predictions.outputs[:, 1]):.3f})"
        assert "Operating point" in marker
        assert axes.lines[-1].get_xydata()[0] == pytest.approx(point)


@pytest.mark.parametrize("head", ["lightgbm", "xgboost", "adaboost", "mlp", "svm", "knn"])
def test_estimator_call_builds_same_estimator(generate_patients, head):
    features, labels, _ = generate_patients(20, signal=1)
    fitted = make_head(head).fit(features, labels).estimator_
    namespace = {cls.__name__: cls for cls in (type(fitted), DecisionTreeClassifier)}
    rebuilt = eval(format_estimator_call(fitted), namespace)
    method = "decision_function" if head == "svm" else "predict_proba"
    expected, actual = (
        getattr(clone(estimator).fit(features, labels == "tumour"), method)(features + 0.5)
        for estimator in (fitted, rebuilt)
    )
    assert actual == pytest.approx(expected)


def test_model_without_network_gives_thumbnails_only(write_test_report, shifted_result):
    model = replace(shifted_result.model, graphs=())
    path = write_test_report(replace(shifted_result, model=model))
    assert count_thumbnails(path) > 6 and not count_heatmaps(path)
    assert "holds no network" in read_text(path)


@pytest.mark.parametrize(
    ("parameter_count", "is_spatial", "expected_count"),
    [(60_000_000, True, 12), (15_000_000, False, 2), (300_000_000, True, 0)],
)
def test_large_network_gets_fewer_heatmaps(
    write_test_report, shifted_result, monkeypatch, parameter_count, is_spatial, expected_count
):
    if not is_spatial:
        monkeypatch.setattr(Extractor, "spatial_features", property(lambda self: None))
    (card,) = shifted_result.dataset.cards
    card = structs.replace(card, network=structs.replace(card.network, parameters=parameter_count))
    dataset = replace(shifted_result.dataset, cards=(card,))
    path = write_test_report(replace(shifted_result, dataset=dataset), max_passes=None)
    assert count_heatmaps(path) == expected_count
    assert ("Heat maps are slow" in read_text(path)) == (expected_count < 6)


def test_trained_network_gets_curves_methods_and_grad_cam(write_test_report, shifted_result):
    training = TrainingRecord(
        history={"loss": [1.0, 0.5], "val_macro_f1": [0.4, 0.6]},
        best_epoch=2,
        summary=[("Optimiser", "AdamW")],
        methods="The network was trained end to end.",
        options={},
        **dict.fromkeys(("network", "device", "backend"), "any"),
        **dict.fromkeys(("parameters", "n_train", "n_unlabelled", "n_valid", "seconds", "seed"), 1),
    )
    explained_classes = []

    def compute_grad_cam(pixels, class_name):
        explained_classes.append(class_name)
        return np.eye(3, 5)

    result = shifted_result.update_metrics(training=training)
    text = read_text(write_test_report(result, grad_cam=compute_grad_cam, draw=True))
    assert explained_classes == re.findall(r"Predicted (synthetic_\w+)", text)[:6]
    assert len(explained_classes) == 6
    assert "Grad-CAM" in text and "Optimiser AdamW" in text and training.methods in text
    assert "frozen" not in text and Path("figures/learning.png").exists()


@pytest.mark.filterwarnings("error:Glyph", "error:constrained_layout")
@pytest.mark.parametrize("class_count", [2, 30])
def test_class_names_stay_text_and_are_drawable(
    write_test_report, run_cross_validation, make_store, tmp_path, class_count
):
    names = ["<script>alert(1)</script>", r"_$\bad{$", "腺癌", "سرطان", "very long " * 12 + "name"]
    names = [*names, *(f"class {index}" for index in range(30))][:class_count]
    features = np.random.RandomState(0).randn(10 * class_count, 8).astype(np.float32)
    store = make_store(tmp_path / "s.h5", features, names * 10, np.arange(10 * class_count))
    path = write_test_report(run_cross_validation(store), draw=True)
    text = read_text(path)
    assert "<script>alert" not in path.read_text()
    assert all(name in text for name in names)
    assert "What to try next" in text and "SYNTHETIC" not in text


@pytest.mark.parametrize(
    ("split", "expected"),
    [("given", "Excludes the 2 with a near-duplicate"), ("auto", "As published, with the overlap")],
)
def test_predefined_split_shows_overlap_and_undefined_scores(
    write_test_report, run_cross_validation, make_store, tmp_path, split, expected
):
    labels = ["a", "b", "c"] * 20 + ["a"] * 8
    patients = [f"p{row % 30}" for row in range(60)] + ["p0", "p0", *"qqrrss"]
    features = np.eye(3, dtype=np.float32)[["abc".index(label) for label in labels]]
    splits = ["train"] * 60 + ["test"] * 8
    store = make_store(tmp_path / "s.h5", features, labels, groups=patients, splits=splits)
    text = read_text(write_test_report(run_cross_validation(store, split=split), draw=True))
    assert expected in text and "Each patient" in text
    assert "AUC –" in text and not re.search(r"\b(None|nan)\b", text)


def test_unclear_positive_class_withholds_dependent_scores(
    write_test_report, run_cross_validation, make_store, generate_patients, tmp_path
):
    features, _, patients = generate_patients(20, signal=1)
    labels = np.array(["luminal", "basal"])[patients % 2]
    columns = {"site": np.array(["north", "south"])[patients // 10]}
    store = make_store(tmp_path / "s.h5", features, labels, patients, columns=columns)
    text = read_text(write_test_report(run_cross_validation(store, subgroups=["site"])))
    overview = text.partition("Before you quote")[2].partition("Balanced accuracy is the")[0]
    assert "Macro F1" in overview and not re.search(r"Sensitivity \d", overview)
    assert "north" in text and "The positive class was" not in text
