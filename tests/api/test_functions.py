import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure

import featboost
from featboost import FeatboostError


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in Path(directory).rglob("*"))


def load_metrics_without_timings(directory):
    metrics = json.loads(Path(directory, "metrics.json").read_text())
    return {key: value for key, value in metrics.items() if key not in ("seconds", "heads")}


def test_functions_write_the_same_files_as_commands(cli, tiles, trained_run):
    store = featboost.extract(tiles, output="python.h5")
    cli("extract", tiles, "-o", "cli.h5")
    assert store.samples.is_equal(featboost.FeatureStore("cli.h5").samples)
    assert (store.features == featboost.FeatureStore("cli.h5").features).all()

    featboost.classify(store, output="python", head="linear", folds=3, seed=2)
    cli("classify", "python.h5", "-o", "cli", "--head", "linear", "--folds", 3, "--seed", 2)
    assert load_metrics_without_timings("python") == load_metrics_without_timings("cli")

    featboost.compare("python", trained_run, output="python/compared")
    cli("compare", "python", trained_run, "-o", "cli/compared")
    featboost.audit(tiles, output="python/audited")
    cli("audit", tiles, "-o", "cli/audited")
    assert list_files("python") == list_files("cli")
    for name in list_files("cli"):
        if name.endswith((".csv", ".toml", ".md", ".tex")):
            assert Path("python", name).read_bytes() == Path("cli", name).read_bytes(), name


def test_load_run_restores_metrics_model_and_plots(trained_run):
    run = featboost.load_run(trained_run)
    is_correct = run.predictions["prediction"] == run.predictions["label"]
    assert run.metrics.accuracy == pytest.approx(is_correct.mean())
    assert run.model.classes == run.metrics.classes
    assert f"{run.metrics.balanced_accuracy:.1%}" in run._repr_html_()
    plots = run.plot_roc, run.plot_precision_recall, run.plot_calibration, run.plot_confusion
    for plot, ax in zip(plots, Figure().subplots(1, 4), strict=True):
        assert plot(ax=ax) is ax and ax.has_data()


def test_run_accepts_a_dataframe_as_manifest(tiles):
    paths = sorted(tiles.rglob("*.jpg"))
    frame = pd.DataFrame({"path": paths, "label": [float("solid" in path.name) for path in paths]})
    frame.loc[0, "label"] = None
    frame["patient"] = [number // 6 for number in range(90)]
    metrics = featboost.run(frame, head="linear", no_pictures=True).metrics
    assert (metrics.classes, metrics.n_images, metrics.patients.n) == (("0", "1"), 89, 15)


def test_run_rejects_a_misspelled_option(tiles):
    with pytest.raises(FeatboostError, match="Did you mean 'folds'"):
        featboost.run(tiles, fold=3)


def test_import_is_lazy_and_leaves_logging_unchanged(tiles_store):
    script = """if True:
        import logging, sys
        import featboost
        assert not {"numpy", "click", "msgspec"} & set(sys.modules)
        names = "", "matplotlib", "PIL", "tifffile", "pydicom", "lightgbm", "sklearn"
        state = lambda: [(log.level, log.disabled) for log in map(logging.getLogger, names)]
        import pydicom  # It sets its own level.
        before = state()
        [getattr(featboost, name) for name in featboost.__all__]
        featboost.classify(sys.argv[1], head="linear")
        assert state() == before and not logging.root.handlers
    """
    assert not subprocess.check_output([sys.executable, "-c", script, tiles_store])


def test_functions_check_argument_types(trained_run, tiles):
    run, frame = (
        featboost.load_run(trained_run),
        pd.DataFrame({"n": 1, "Path": [*tiles.glob("*/*-000-0.jpg")]}),
    )
    assert len(featboost.predict(run, frame).predictions) == 3
    for call in (
        lambda: featboost.evaluate(frame, run),
        lambda: featboost.compare(run, run.predictions),
        lambda: featboost.classify(frame),
        lambda: featboost.run(tiles, labels=frame["n"]),
    ):
        with pytest.raises(FeatboostError, match=r"Argument '\w+' must be"):
            call()
