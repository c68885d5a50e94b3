import subprocess
import sys
from pathlib import Path

import pytest

from featboost.api.output_directory import OutputDirectory

KILLED_RUN = """
import os, pathlib, sys
from featboost.api.output_directory import OutputDirectory
with OutputDirectory(pathlib.Path("runs/study"), is_new=False).stage() as directory:
    (directory / "metrics.json").write_text("{}")
    os._exit(1)
"""


def write_run(path="runs/study", is_new=False):
    with OutputDirectory(Path(path), is_new).stage() as directory:
        (directory / "metrics.json").write_text("{}")


def list_temporary_paths():
    return [*Path("runs").rglob("*.partial"), *Path("runs").rglob(".featboost-*.lock")]


@pytest.mark.parametrize("has_earlier_run", [False, True])
def test_rerun_removes_staging_directory_of_killed_run(has_earlier_run):
    if has_earlier_run:
        write_run()
    subprocess.run([sys.executable, "-c", KILLED_RUN], check=False)
    assert list_temporary_paths()
    write_run()
    assert not list_temporary_paths()


def test_rerun_removes_stale_mirror_but_not_user_directories():
    write_run()
    for name in (".study.0123abcd.partial", ".study-0123abcd.partial", "notes.partial"):
        Path("runs", name).mkdir()
    write_run()
    assert list_temporary_paths() == [Path("runs/notes.partial")]


def test_rerun_keeps_staging_directory_of_live_run():
    with OutputDirectory(Path("runs/first"), is_new=True).stage() as directory:
        (directory / "metrics.json").write_text("first")
        write_run("runs/second", is_new=True)
    assert Path("runs/first/metrics.json").read_text() == "first"
