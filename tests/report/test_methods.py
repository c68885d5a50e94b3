"""Every count in the Methods is checked against predictions.csv, or against the input."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from msgspec import structs

import featboost
from featboost.images.synthetic import write_synthetic
from featboost.report.methods.settings import list_settings


@pytest.fixture
def read_methods(open_page):
    """Returns the paragraphs by heading, with the page under "page"."""

    def read(directory):
        page = open_page(Path(directory, "report.html"))
        paragraphs = page.locator(".methods").all_text_contents()
        return dict(paragraph.split(". ", 1) for paragraph in paragraphs) | {"page": page}

    return read


def find_integers(text):
    return [
        int(match.replace(",", "")) for match in re.findall(r"(?<![\w.])\d[\d,]*\b(?!\.\d)", text)
    ]


def test_methods_describe_steps_that_ran(read_methods, cli, writable_tiles):
    (writable_tiles / "synthetic_solid/empty.jpg").touch()
    flags = "--skip-bad --stain reinhard --label-map synthetic_solid=solid --folds 3 --seed 7"
    cli("run", writable_tiles, *flags.split(), "--no-pictures", "-o", "run")
    methods = read_methods("run")
    page = methods.pop("page")
    assert list(methods) == ["Data", "Features", "Model", "Evaluation", "Statistics"]
    assert find_integers(methods["Data"]) == [91, 1, 90, 90, 3, 30, 30, 30]
    text = " ".join(methods.values())
    for phrase in (
        *(
            "synthetic_solid to solid",
            "224 × 224 px",
            "convolutional network",
            "pretrained without",
        ),
        *("ridge classifier", "3-fold", "matching keypoints", "over the 30 independent groups"),
    ):
        assert phrase in text
    for phrase in ("subsample", "decoder", "LGBMClassifier", "copies", np.__version__):
        assert phrase not in text
    settings = page.inner_text("#settings")
    assert "LGBMClassifier(" in settings and f"numpy {np.__version__}" in settings
    assert "lightgbm" in settings and not re.search("tensorflow|torch|xgboost|keras", settings)
    cited = re.findall(r"\((\w+)(?: et al\.)? \d{4}\)", text)
    listed = [
        reference.split()[0] for reference in page.locator("#references li").all_inner_texts()
    ]
    assert sorted(cited) == listed == ["Guo", "Ke", "Oquab", "Reinhard", "Rubin"]


def test_methods_of_evaluate_have_flow_that_adds_up(read_methods, trained_run, tiles):
    write_synthetic(Path("cohort"), sources_per_class=4, copies=1, seed=5)
    Path("cohort/synthetic_solid").rename("cohort/unknown")
    Path("cohort/synthetic_benign/empty.jpg").touch()
    for file in sorted(tiles.glob("synthetic_benign/*-0.jpg"))[:2]:
        Path("cohort/synthetic_benign", f"training-{file.name}").write_bytes(file.read_bytes())
    run = featboost.evaluate(trained_run, "cohort", skip_bad=True, no_pictures=True)
    methods = read_methods(run.folder)
    given, *excluded, remaining, scored, _, benign, glandular, solid = find_integers(
        methods["Data"]
    )
    assert (given, sorted(excluded)) == (15, [1, 2, 4])
    assert remaining == scored == len(run.predictions) == given - sum(excluded)
    assert [benign, glandular, solid] == [*run.predictions["label"].value_counts().sort_index(), 0]
    assert "fitted earlier on 90 images" in methods["Model"]
    assert "fold" not in methods["Model"] + methods["Evaluation"]


def test_methods_state_unchecked_overlap(read_methods, make_store, generate_patients, tmp_path):
    features, labels, patients = generate_patients(20, signal=2)
    store = make_store(
        tmp_path / "a.h5", features, labels, groups=[f"p{index}" for index in patients]
    )
    model = featboost.classify(store, head="linear", folds=2, no_pictures=True).model
    hashes = [f"{row + 1000:032x}" for row in range(len(labels))]
    cohort = make_store(tmp_path / "b.h5", features + 1, labels, patients, hashes=hashes)
    run = featboost.evaluate(model, cohort, allow_unchecked_overlap=True, no_pictures=True)
    methods = read_methods(run.folder)
    assert "Patient overlap with its training set was not checked" in methods["Evaluation"]
    assert "NOT CHECKED" in methods["page"].inner_text("#warnings")


def test_methods_count_events_by_patient_and_name_unit(read_methods, make_store, tmp_path):
    random = np.random.RandomState(0)
    patients = np.repeat(np.arange(40), random.randint(2, 7, 40))
    features = random.normal(size=(len(patients), 6)).astype(np.float32)
    store = make_store(
        tmp_path / "s.h5",
        features,
        ["x"] * len(patients),
        groups=[f"p{index}" for index in patients],
    )
    table = pd.DataFrame(
        {
            "patient": [f"p{index}" for index in range(40)],
            "os": np.arange(40) + 0.5,
            "dead": np.arange(40) % 3 > 0,
        }
    )
    run = featboost.classify(
        store, labels=table, label_column="os", event_column="dead", unit="months", head="linear"
    )
    methods, predictions = read_methods(run.folder), run.predictions
    by_patient = predictions.groupby("group")["event"].first()
    assert find_integers(methods["Data"]) == [
        len(predictions),
        len(predictions),
        len(by_patient),
        by_patient.sum(),
    ]
    assert "(os), with follow-up of up to 39.5 months" in methods["Data"]
    assert "with 26 events" in methods["Statistics"] and "the 40 patients" in methods["Statistics"]
    assert "os (months)" in (run.folder / "figures/kaplan-meier.svg").read_text()
    assert re.search(r"(event|censored) at [\d.]+ months", methods["page"].inner_text("#errors"))


def test_methods_account_for_predefined_split(
    read_methods, make_store, generate_patients, tmp_path
):
    features, labels, patients = generate_patients(40, images=2, signal=2)
    splits = np.where(patients < 30, "train", "test").astype(object)
    splits[[0, 2]] = "test"
    splits[[10, 11]] = ""
    groups = [f"p{index}" for index in patients]
    store = make_store(tmp_path / "s.h5", features, labels, groups=groups, splits=splits)
    run = featboost.classify(store, head="linear", no_pictures=True)
    predictions = run.predictions
    test_counts = list(predictions["label"].value_counts().sort_index())
    assert find_integers(read_methods(run.folder)["Data"]) == [
        *(80, 2, 2, 76),
        *(run.model.card.n_images, 28, 26, len(predictions)),
        *(len(predictions), predictions["group"].nunique(), 2, *test_counts),
    ]


def test_number_has_name_and_unit(read_methods, cli, tiles_store, tiles):
    paths = sorted(str(path.relative_to(tiles)) for path in tiles.glob("*/*.jpg"))
    pd.DataFrame({"path": paths, "diameter": np.arange(90) // 3 + 0.5}).to_csv("t.csv", index=False)
    flags = "--labels t.csv --label-column diameter --target number --unit mm --head linear -o run"
    assert "Mean absolute error (mm)" in cli("classify", tiles_store, *flags.split())
    methods = read_methods("run")
    assert "diameter, which ranged from 0.5 to 29.5 mm" in methods["Data"]
    assert "Mean absolute error (mm)" in methods["page"].inner_text(".primary")
    assert "True diameter (mm)" in Path("run/figures/agreement.svg").read_text()
    assert "diameter (mm)" in cli("predict", "run", tiles / paths[0])


@pytest.mark.parametrize(
    ("backbone", "expected"),
    [
        ("hf:facebook/dinov2-small", "torch 1, transformers 1"),
        ("timm:resnet50+hf:facebook/dinov2-small", "torch 1, timm 1, transformers 1"),
        ("onnx:/models/own.onnx", ""),
        ("vgg16", "keras 1"),
    ],
)
def test_settings_list_the_libraries_of_the_backbone(shifted_result, backbone, expected):
    extractor = structs.replace(shifted_result.metrics.extractors[0], backbone=backbone)
    versions = dict.fromkeys(("keras", "torch", "timm", "transformers"), "1")
    result = shifted_result.update_metrics(extractors=[extractor], versions=versions)
    assert dict(list_settings(result))["Software"] == expected
