import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from configparser import ConfigParser
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]

# Loaded by every Python process of a run, its children too. It stops a call before it is made.
NETWORK_GUARD = """
import os, sys

def guard(event, args):
    is_lookup = event in ("socket.getaddrinfo", "socket.gethostbyname", "urllib.Request")
    if is_lookup or (event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple)):
        with open(os.environ["GUARD_LOG"], "a") as log:
            log.write("network\\n")
        raise OSError("The network is closed.")

sys.addaudithook(guard)
with open(os.environ["GUARD_LOG"], "a") as log:
    log.write("watching\\n")
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the files that a clone would have."""
    directory = tmp_path_factory.mktemp("source")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, directory)
    shutil.copytree(
        ROOT / "featboost", directory / "featboost", ignore=shutil.ignore_patterns("__pycache__")
    )
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "all", "--no-gpg-sign"]):
        subprocess.run([*git, *step], cwd=directory, check=True)
    return directory


def run_pip(*args):
    subprocess.run(
        [sys.executable, "-m", "pip", *args, "-q", "--no-deps", "--no-build-isolation"], check=True
    )


@pytest.mark.slow
def test_wheel_runs_without_network_access(source, tmp_path):
    run_pip("wheel", source, "-w", "dist")
    (wheel,) = Path("dist").iterdir()
    files = (path for path in (source / "featboost").rglob("*") if path.is_file())
    assert {file.relative_to(source).as_posix() for file in files} <= set(
        zipfile.ZipFile(wheel).namelist()
    )
    run_pip("install", wheel, "--target", "site")
    Path("site/sitecustomize.py").write_text(NETWORK_GUARD)
    log = tmp_path / "guard.log"
    # No CI variable, which switches some libraries' telemetry off by itself.
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "home"), "GUARD_LOG": str(log)}
    env["PYTHONPATH"] = str(tmp_path / "site")
    output = subprocess.check_output(
        [sys.executable, "site/bin/featboost", "run"], env=env, text=True
    )
    (metrics,) = (json.loads(path.read_text()) for path in Path("runs").glob("*/metrics.json"))
    assert "SYNTHETIC" in output and metrics["accuracy"] > 0.6
    # One process: the default network comes converted, so no framework is started for it.
    assert log.read_text().split() == ["watching"]

    lookup = (
        "import socket, featboost; print(featboost.__file__); socket.getaddrinfo('127.0.0.1', 1)"
    )
    control = subprocess.run(
        [sys.executable, "-c", lookup], env=env, capture_output=True, text=True
    )
    assert "network" in log.read_text() and control.stdout.startswith(str(tmp_path / "site"))


@pytest.mark.slow
def test_git_url_install_runs(source, tiles, tmp_path):
    run_pip("install", f"git+{source.as_uri()}", "--target", "site")
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run(
        [sys.executable, "site/bin/featboost", "run", tiles, "-o", "run"], env=env, check=True
    )
    assert Path("run/report.html").stat().st_size > 10_000


def test_help_imports_no_large_library():
    script = "import sys, featboost.cli; print({'numpy', 'rich', 'h5py'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_missing_extra_error_names_the_install_command(cli, tiles_store, monkeypatch):
    monkeypatch.setitem(sys.modules, "catboost", None)
    assert "pip install '.[catboost]'" in cli(
        "classify", tiles_store, "--head", "catboost", fails=True
    )


def test_make_classifies_the_store_that_it_extracted_last(tiles, tiles_store):
    Path("venv").mkdir()
    Path("venv/bin").symlink_to(sysconfig.get_path("scripts"))
    Path("setup.cfg").touch()
    Path("venv/.installed-").touch()
    shutil.copytree(tiles, "Anna's $cans")

    def make(*args):
        command = ["make", "-f", ROOT / "Makefile", "VENV=venv", *args]
        return subprocess.check_output(command, text=True, env=os.environ | {"MAKEFLAGS": ""})

    make("extract", f"DATA={tiles / 'synthetic_solid'}")
    make("extract", "BACKBONE=proposed", "DATA=Anna's $cans")
    assert "linear on 90 images" in make("classify", "HEAD=linear", "THREADS=4")


def write_script(path, body):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"#!/bin/sh\n{body}\n")
    Path(path).chmod(0o755)


def run_make(*args):
    """Run make with an installer that only logs its calls, and return the process and that log."""
    Path("setup.cfg").touch()
    write_script("uv", 'echo "$1" $(cat venv/excluded.txt 2>/dev/null) >> uv.log')
    command = ["make", "-f", ROOT / "Makefile", "VENV=venv", "UV=./uv", *args]
    environment = os.environ | {"MAKEFLAGS": ""}
    process = subprocess.run(command, text=True, capture_output=True, env=environment)
    return process, Path("uv.log").read_text().splitlines()


@pytest.mark.parametrize(
    ("version", "expected"), [("3.14", ["pip tensorflow"]), ("3.15", ["venv", "pip tensorflow"])]
)
def test_make_rebuilds_only_an_environment_of_another_python(version, expected):
    write_script("venv/bin/python", f"echo {version}")
    write_script("venv/bin/featboost", "true")
    process, installer_calls = run_make("run")
    assert (process.returncode, installer_calls) == (0, expected)


def test_make_installs_tensorflow_for_a_command_that_needs_it():
    write_script("venv/bin/python", "echo 3.14")
    write_script("venv/bin/featboost", '[ -e venv/.installed-tensorflow ] || exit 3; echo "ran $*"')
    process, installer_calls = run_make("extract", "BACKBONE=vgg16")
    assert installer_calls == ["pip tensorflow", "pip"]
    assert "ran extract --backbone vgg16" in process.stdout


def test_lock_file_satisfies_every_requirement_and_names_no_registry():
    lock = (ROOT / "requirements.lock").read_text()
    pins = [Requirement(line) for line in lock.splitlines() if not line.startswith("#")]
    versions = {canonicalize_name(pin.name): next(iter(pin.specifier)).version for pin in pins}
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    sections = [setup["options"]["install_requires"], *setup["options.extras_require"].values()]
    for requirement in map(Requirement, filter(None, "\n".join(sections).splitlines())):
        assert versions[canonicalize_name(requirement.name)] in requirement.specifier, requirement
    assert "://" not in lock
