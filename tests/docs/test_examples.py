import re
import shlex
import shutil
from pathlib import Path

import pytest
from starlette.testclient import TestClient

import featboost
from featboost.cli import main
from featboost.serve import AccessPolicy, create_app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_examples(page):
    return re.findall(r"(?ms)^```(sh|python|toml)\n(.*?)^```", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", list(filter(find_examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, cli, tiles, restored_registries):
    shutil.copytree(tiles, "tiles")
    names = {}
    for language, code in find_examples(page):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            Path("example.toml").write_text(code)
            cli("run" if "[data]" in code else "info", "example.toml")
        else:
            for line in code.splitlines():
                program, *args = shlex.split(line, comments=True)
                assert program == "featboost"
                cli(*args)


@pytest.mark.parametrize("name", ["tutorial.md", "multi-site.md"])
def test_the_tutorial_is_under_40_lines(name):
    ((_, code),) = find_examples(ROOT / "docs" / name)
    assert len(code.splitlines()) < 40


@parametrize_pages
def test_commands_use_only_flags_that_exist(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", "")
    for name, rest in re.findall(r"(?m)(?:^ *|`)featboost ([a-z]+)( [^`\n]*)?(?:`|$)", text):
        if name in main.commands or "--" in rest:
            known = {flag for option in main.commands[name].params for flag in option.opts}
            assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", rest)) <= known | {"--help"}, (
                f"{name}{rest}"
            )


@parametrize_pages
def test_links_resolve(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text(encoding="utf-8").lower())
            assert anchor in {re.sub(r"[^\w -]", "", line).replace(" ", "-") for line in headings}


def test_multi_site_tutorial_ends_in_a_served_model():
    ((_, code),) = find_examples(ROOT / "docs" / "multi-site.md")
    names = {}
    exec(code, names)
    assert set(names["run"].metrics.sites) == set("ABC")
    app = create_app(featboost.load_model("study/model.featboost"), AccessPolicy())
    files = [("files", (path.name, path.read_bytes())) for path in Path("patients/P00").iterdir()]
    response = TestClient(app, "http://127.0.0.1:8000").post(
        "/api/predict", files=files, data={"age": "50"}
    )
    (actual,) = response.json()["predictions"]
    expected = next(iter(names["result"].predictions))
    assert actual["probabilities"]["tumour"] == pytest.approx(expected["p_tumour"], abs=1e-5)
