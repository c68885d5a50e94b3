import doctest
import runpy
import shutil
from pathlib import Path

import pytest

import featboost
from featboost.images.synthetic import write_synthetic

DOCS = Path(__file__).parents[2] / "docs"
REFERENCE = runpy.run_path(str(DOCS / "reference.py"))
NAMES = dict(REFERENCE["iter_public_names"]())


def test_reference_matches_the_docstrings():
    assert (DOCS / "reference.md").read_text(encoding="utf-8") == REFERENCE["render_page"]()


@pytest.mark.parametrize("name", NAMES)
def test_public_name_has_a_passing_example(name, tiles, restored_registries):
    shutil.copytree(tiles, "tiles")
    write_synthetic("other-tiles", sources_per_class=15, copies=1, seed=2)
    names = {"featboost": featboost}
    example = doctest.DocTestParser().get_doctest(NAMES[name].__doc__, names, name, None, 0)
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert tried and not failed
