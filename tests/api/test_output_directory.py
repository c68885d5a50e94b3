import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from featboost.api.output_directory import OutputDirectory

NAMES = ("metrics.json", "model.featboost", "figures/roc.png")

# Publishes a run, and sends itself a signal at the given step that changes the disk.
INTERRUPTED = f"""if True:
    import os, signal, sys
    from pathlib import Path
    from featboost.api.output_directory import OutputDirectory

    def step(event, _, steps=[]):
        if event in ("os.rename", "os.remove", "os.link", "os.rmdir", "ctypes.dlsym"):
            steps.append(event)
            if len(steps) == step.at:
                signal.raise_signal(int(sys.argv[1]))

    # A job in the background starts with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for step.at in range(1, 100):
        if not os.fork():
            with OutputDirectory(Path(str(step.at), "run"), is_new=False).stage() as stage:
                (stage / "figures").mkdir()
                for name in {NAMES}:
                    (stage / name).write_text("new")
                sys.addaudithook(step)
            os._exit(0)
        if not os.wait()[1]:
            break
    print(step.at)
"""


def publish(directory, text, names=NAMES, is_new=False):
    destination = OutputDirectory(Path(directory), is_new)
    with destination.stage() as stage:
        for name in names:
            (stage / name).parent.mkdir(exist_ok=True)
            (stage / name).write_text(text)
    return destination.path


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize("number", ["SIGINT", "SIGKILL"])
def test_output_directory_is_replaced_atomically(number):
    for step in range(1, 100):
        (publish(f"{step}/run", "old") / "notes.txt").write_text("mine")
    command = [sys.executable, "-c", INTERRUPTED, str(int(getattr(signal, number)))]
    steps = int(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    contents = [
        {Path(f"{step}/run", name).read_text() for name in NAMES} for step in range(1, steps + 1)
    ]
    assert 5 < steps < 99 and all(len(texts) == 1 for texts in contents) and contents[-1] == {"new"}
    assert all(Path(f"{step}/run/notes.txt").read_text() == "mine" for step in range(1, steps + 1))


def test_output_directory_preserves_edited_files():
    run = publish("run", "old", (*NAMES, "left-out.csv"))
    (run / "figures/mine.png").write_text("mine")
    (run / "figures/roc.png").write_text("retouched")
    publish(run, "new")
    contents = {path.name: path.read_text() for path in run.glob("figures/*")}
    assert contents == {"mine.png": "mine", "roc-kept.png": "retouched", "roc.png": "new"}
    assert not (run / "left-out.csv").exists()


def test_concurrent_runs_get_distinct_directories():
    with ThreadPoolExecutor(8) as pool:
        directories = list(pool.map(lambda n: publish("runs/a", str(n), is_new=True), range(8)))
    assert [(directory / NAMES[0]).read_text() for directory in directories] == list("01234567")


def test_failed_run_preserves_the_earlier_run(cli, trained_run, tiles_store):
    run = Path(shutil.copytree(trained_run, "run"))
    cli("classify", tiles_store, "--folds", 99, "-o", run, fails=True)
    assert json.loads((run / "metrics.json").read_text())["folds"] == 5


def test_discovery_skips_a_run_directory_inside_the_data(cli, writable_tiles, monkeypatch):
    monkeypatch.chdir(writable_tiles)
    cli("run", ".", "--head", "linear")
    cli("predict", "runs/tiles-proposed-linear", next(Path().glob("*/*.jpg")), "--explain")
    assert "90 images" in cli("extract", ".")
