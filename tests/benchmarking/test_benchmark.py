import csv
import importlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import featboost
from featboost import FeatboostError

QUICK_OPTIONS = {"backbones": ["proposed"], "repeats": 1, "folds": 3, "output": "out"}


@pytest.fixture(scope="module")
def manifest(tiles):
    """Each source tile is a patient with three images, and labels that follow its mean intensity."""
    table = pd.DataFrame({"path": sorted(tiles.glob("*/*.jpg"))})
    table["group"] = [path.name.rpartition("-")[0] for path in table["path"]]
    table["intensity"] = [np.mean(Image.open(path)) for path in table["path"]]
    table["intensity"] = table.groupby("group")["intensity"].transform("mean").round(2)
    table["grade"] = pd.qcut(table["intensity"], 3, labels=["low", "mid", "high"]).astype(str)
    table["died"] = table["intensity"] < table["intensity"].quantile(0.8)
    table["age"] = 50 + table.groupby("group").ngroup() % 7
    return table


@pytest.fixture
def skip_charts(monkeypatch):
    module = importlib.import_module("featboost.api.benchmark")
    monkeypatch.setattr(module, "write_charts", lambda *arguments: None)


@pytest.mark.slow
def test_benchmark_marks_random_weights_records_failures_and_resumes(cli, tiles):
    command = ["benchmark", tiles, "-o", "out", "--repeats", 2, "--limit", 45, "--folds", 3]
    command += ["--backbones", "alexnet,onnx:no_such.onnx"]
    assert "no_such.onnx failed" in cli(*command, "--heads", "linear")
    first = json.loads(Path("out/benchmark.json").read_text())["cells"]
    cli(*command, "--heads", "linear,svm")
    second = json.loads(Path("out/benchmark.json").read_text())["cells"]
    assert {key: second[key] for key in first} == first

    linear, svm, failed, _ = csv.DictReader(Path("out/benchmark.csv").open())
    assert (linear["weights"], linear["parameters"], svm["head"]) == ("random", "3747200", "svm")
    assert 0 < float(linear["warm_s_min"]) <= float(linear["warm_s"]) < float(linear["cold_s"])
    assert float(svm["accuracy"]) > 0.4
    assert failed["error"] and not failed["accuracy"]
    assert "| alexnet\\* |" in Path("out/benchmark.md").read_text()
    assert "no\\_such" in Path("out/benchmark.tex").read_text()
    assert Path("out/timing.png").exists() and Path("out/accuracy-time.svg").exists()
    assert "other images, options" in cli(*command, "--seed", 1, fails=True)


@pytest.mark.parametrize(
    ("options", "metric_name"),
    [
        ({"label_column": "intensity", "target": "number", "covariates": ["age"]}, "mae"),
        ({"label_column": "intensity", "event_column": "died", "bags": "group"}, "c_index"),
    ],
    ids=["number", "patient-survival"],
)
@pytest.mark.usefixtures("skip_report", "skip_charts")
def test_benchmark_scores_match_run(manifest, options, metric_name):
    result = featboost.benchmark(manifest, heads=["linear", "xgboost"], **QUICK_OPTIONS, **options)
    run = featboost.run(manifest, head="linear,xgboost", folds=3, no_pictures=True, **options)
    assert result.metric_name == metric_name
    expected = [getattr(head, metric_name) for head in run.metrics.heads]
    assert result.table[metric_name].tolist() == pytest.approx(expected, rel=1e-3)


def test_benchmark_limit_samples_whole_patients(cli, tiles, manifest):
    manifest[["path", "group", "grade"]].to_csv("labels.csv", index=False)
    output = cli(
        *("benchmark", tiles, "--labels", "labels.csv", "--label-column", "grade"),
        *("--target", "ordinal", "--classes", "low,mid,high", "--bags", "group", "--limit", 18),
        *("--backbones", "proposed", "--repeats", 1, "--folds", 3, "-o", "out"),
    )
    assert "18 SYNTHETIC patients" in output
    assert len(featboost.FeatureStore("out/stores/groups.h5")) == 18 * 3
    rows = pd.read_csv("out/benchmark.csv", encoding="utf-8-sig")
    assert rows["head"].tolist() == ["svm", "rf", "adaboost", "xgboost", "lightgbm"]
    assert rows["kappa"].between(-1, 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repeats": 0}, "`repeats` must be an integer of at least 1; got 0"),
        ({"limit": 2.5}, "`limit` must be an integer"),
        ({"heads": "svm", "target": "survival"}, "does not support"),
        ({"heads": "attention"}, "takes bags"),
        ({"backbone": "proposed"}, "backbone"),
    ],
)
def test_benchmark_rejects_invalid_options_before_extraction(tiles, options, message):
    with pytest.raises(FeatboostError, match=message):
        featboost.benchmark(tiles, **QUICK_OPTIONS | options)
    assert not Path("out").exists()
