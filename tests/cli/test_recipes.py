import json
from pathlib import Path

import pytest

from featboost.recipes import read_recipe

PIPELINES = sorted((Path(__file__).parents[2] / "pipelines").glob("*.toml"))


@pytest.mark.parametrize("path", PIPELINES, ids=lambda path: path.name)
def test_published_recipes_are_valid_and_require_data(cli, path):
    assert read_recipe(path).title
    assert "--data" in cli("run", path, fails=True)


@pytest.mark.slow
def test_paper_recipe_runs_its_protocol(cli, writable_tiles):
    for old, new in (("synthetic_benign", "lung_n"), ("synthetic_solid", "lung_scc")):
        (writable_tiles / old).rename(writable_tiles / new)
    cli("run", PIPELINES[0].with_name("cnn-lightgbm.toml"), "--data", writable_tiles, "-o", "run")
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert (metrics["split"], metrics["n_images"], metrics["n_test"]) == ("random", 60, 36)
    assert {row["name"] for row in metrics["heads"]} == {
        "svm",
        "rf",
        "adaboost",
        "xgboost",
        "lightgbm",
    }
    assert metrics["extractors"][0]["backbone"] == "proposed-paper"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[split]\nfold = 3", "unknown key 'split.fold'. Did you mean 'split.folds'?"),
        ("backbone = 'vgg16'", "Did you mean 'extractor.backbone'?"),
        ("[Extractor]\nviews = 2", "Did you mean 'extractor'?"),
        ("[split]\nkind = 'Grouped'", "Did you mean 'grouped'?"),
        ("[extractor]\nviews = 3", "1, 2, 4, 8"),
        ("[split]\ntest_size = 20", "split.test_size"),
        ("head = 'svm'", "head: "),
        ('[data]\npath = "C:\\scans"', "not valid TOML"),
        ("format_version = 99", "newer featboost"),
    ],
)
def test_recipe_error_names_the_key(cli, text, words):
    Path("r.toml").write_text(text)
    message = cli("run", "r.toml", fails=True)
    assert "r.toml" in message and words in message


def test_recipe_with_bom_resolves_paths_against_its_directory(tmp_path):
    Path("study").mkdir()
    Path("study/r.toml").write_bytes(b"\xef\xbb\xbf[data]\r\npath = 'tiles'\r\n")
    assert read_recipe("study/r.toml").data.path == str(tmp_path / "study" / "tiles")


def test_info_and_list_describe_files_and_choices(cli, tiles_store, trained_run):
    assert "synthetic_solid 30" in cli("info", tiles_store)
    assert "lightgbm, temperature" in cli("info", trained_run / "model.featboost")
    assert "split.folds" in cli("info", trained_run / "recipe.toml")
    assert all(name in cli("list") for name in ("proposed-paper", "timm:NAME", "lightgbm-default"))


def test_another_backbone_does_not_inherit_the_recipes_precision_or_pooling(
    cli, tiles, trained_run
):
    cli(
        "run",
        trained_run / "recipe.toml",
        "--data",
        tiles,
        "--backbone",
        "proposed-paper",
        "-o",
        "run",
    )
    (extractor,) = json.loads(Path("run/metrics.json").read_text())["extractors"]
    assert extractor["pooling"] == "last" and extractor["precision"] != "int8"
