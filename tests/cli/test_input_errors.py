"""Input errors that new users make."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from featboost.samples import find_samples


def write_manifest(tiles, header, cells=lambda row, file: [file.parent.name, f"P{row % 7}"]):
    files = sorted(tiles.glob("*/*"))
    rows = [";".join([str(file), *cells(row, file)]) for row, file in enumerate(files)]
    Path("list.csv").write_text("\n".join([header, *rows]))
    return "list.csv"


@pytest.mark.parametrize("name", ["Patient ID", "patient", "PatientID", "subject_no", "case_id"])
def test_patient_column_defines_groups(tiles, name):
    groups = find_samples(write_manifest(tiles, f"Path;Label;{name}")).groups
    assert groups[:8].tolist() == ["P0", "P1", "P2", "P3", "P4", "P5", "P6", "P0"]


@pytest.mark.parametrize("name", ["case", "patient age", "inpatient"])
def test_other_columns_define_no_groups(tiles, name):
    assert "P0" not in find_samples(write_manifest(tiles, f"Path;Label;{name}")).groups


@pytest.mark.parametrize("header", ["path;patient;group", "path;case_id;Patient"])
def test_group_column_precedence_is_group_patient_case(tiles, header):
    manifest_path = write_manifest(tiles, header, lambda row, file: ["loses", "wins"])
    assert set(find_samples(manifest_path).groups) == {"wins"}


def test_missing_labels_stop_a_run_before_any_embedding(cli, tiles):
    output = cli("run", write_manifest(tiles, "Path;Diagnosis;Patient"), fails=True)
    assert "list.csv has no labels" in output and "--label-column" in output
    assert not Path("features").exists()


def test_audit_reports_blank_cells(cli, tiles):
    def make_cells(row, file):
        return [file.parent.name * (row != 0), "P1" * (row > 1)]

    cli(
        "audit",
        write_manifest(tiles, "path;label;group", make_cells),
        "-o",
        "audit",
        "--no-pictures",
    )
    actual = json.loads(Path("audit/audit.json").read_text())["checks"]["blanks"]
    first = [str(file) for file in sorted(tiles.glob("*/*"))[:2]]
    assert actual["status"] == "problem"
    assert actual["without"] == {"label": first[:1], "group": first}


def test_predict_preserves_the_test_predictions_of_a_run(cli, trained_run, tiles_store):
    run = Path(shutil.copytree(trained_run, "study"))
    before, command = (run / "predictions.csv").read_bytes(), ("predict", run / "model.featboost")

    output = cli(*command, tiles_store, "-o", run / "predictions.csv", fails=True)
    cli(*command, tiles_store, "-o", run)
    cli(*command, tiles_store, "-o", "new/")

    assert "test predictions" in output
    assert (run / "predictions.csv").read_bytes() == before
    assert (run / "predictions-2.csv").read_text() == Path("new/predictions.csv").read_text()
    assert "written as CSV" in cli(*command, tiles_store, "-o", "out.xlsx", fails=True)


def test_wrong_file_type_error_names_the_right_command(cli, trained_run, tiles, tiles_store):
    model, image = trained_run / "model.featboost", next(tiles.glob("*/*"))
    for command, hint in (
        (("predict", image, model), "before any images"),
        (("predict", tiles, model), "before any images"),
        (("run", tiles_store), "featboost classify"),
        (("run", model), "featboost predict"),
        (("classify", tiles), "featboost run"),
        (("classify", tiles_store, "--test-size", 20), "a number < 1"),
    ):
        assert hint in cli(*command, fails=True), command
    assert "Wrote" in cli("predict", trained_run, image)
    assert cli("info", trained_run) == cli("info", model)


def test_given_split_leak_is_printed_before_the_scores(cli, tiles, tiles_store):
    def make_cells(row, file):
        return [file.parent.name, "test" if row % 3 == 0 else "train"]

    manifest_path = write_manifest(tiles, "path;label;split", make_cells)
    command = (
        "classify",
        tiles_store,
        "--labels",
        manifest_path,
        "--split",
        "given",
        "-o",
        "run",
        "--no-pictures",
    )
    output = cli(*command)
    clean = json.loads(Path("run/metrics.json").read_text())["without_relatives"]

    assert output.index(f"LEAK: {clean['n_left_out']} of") < output.index("Balanced accuracy")
    assert sum(clean.get("n_per_class", {}).values()) == clean["n_test"]
    assert "earlier run" not in output
    assert "earlier run" in cli(*command, "--head", "absent", fails=True)


def test_make_rejects_a_lowercase_variable():
    command = ["make", "-n", "-C", Path(__file__).parents[2], "run", "data=mine"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and "data= in capitals" in done.stderr
