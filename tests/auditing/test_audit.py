import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from featboost.samples import find_samples

BENIGN, GLANDULAR, SOLID = "synthetic_benign", "synthetic_glandular", "synthetic_solid"


@pytest.fixture
def audit(cli):
    def run(data, *flags):
        cli("audit", data, "-o", "out", *flags)
        return json.loads(Path("out/audit.json").read_text())["checks"]

    return run


@pytest.fixture
def split_tiles(tiles, tmp_path):
    """Sources 0 to 6 of each class train, and the rest test."""
    for file in tiles.glob("*/*.jpg"):
        part = "train" if int(file.name.split("-")[1]) < 7 else "test"
        directory = tmp_path / "split" / part / file.parent.name
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, directory)
    return tmp_path / "split"


def get_problem_keys(checks):
    return {key for key, check in checks.items() if check["status"] == "problem"}


def test_audit_groups_near_duplicates_of_clean_data(audit, split_tiles):
    checks = audit(split_tiles)
    assert not get_problem_keys(checks)
    sources = [{path[:-6] for path in paths} for paths in checks["duplicates"]["sets"]]
    assert [len(names) for names in sources] == [1] * 30


def test_groups_csv_is_manifest_through_symlink(cli, split_tiles, tmp_path):
    (tmp_path / "far/away").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far/away")
    cli("audit", split_tiles, "-o", "link/out")
    actual, expected = find_samples("link/out/groups.csv"), find_samples(split_tiles)
    assert all(
        Path(actual.get_file_path(row)).samefile(expected.get_file_path(row))
        for row in range(len(expected))
    )
    assert (list(actual.labels), list(actual.splits)) == (
        list(expected.labels),
        list(expected.splits),
    )
    assert len(set(actual.groups)) == 30


def test_audit_counts_identical_and_rotated_leaks_separately(audit, split_tiles):
    first, second = sorted((split_tiles / "train" / SOLID).glob("*-0.jpg"))[:2]
    shutil.copy(first, split_tiles / "test" / SOLID / "same.jpg")
    Image.open(second).rotate(90).save(split_tiles / "test" / SOLID / "rotated.jpg", quality=90)
    checks = audit(split_tiles)
    assert get_problem_keys(checks) == {"copies_across_splits"}
    assert checks["copies_across_splits"]["test_in_train"] == {
        "identical": {SOLID: 1},
        "near_duplicates": {SOLID: 1},
    }
    assert checks["copies_across_splits"]["total"] == {"n_leaked": 2, "n_test": 29}


def test_audit_names_patients_in_two_splits(audit, split_tiles):
    checks = audit(split_tiles, "--group-pattern", r"synthetic_(\w+)-")
    assert "3 given groups" in checks["groups_across_splits"]["summary"]
    assert set(find_samples("out/groups.csv").groups) == {"benign", "glandular", "solid"}


def test_label_conflict_starts_with_differing_pair(audit, writable_tiles):
    shutil.copy(
        writable_tiles / SOLID / f"{SOLID}-003-1.jpg", writable_tiles / BENIGN / "stray.jpg"
    )
    (conflict,) = audit(writable_tiles)["conflicts"]["sets"]
    assert conflict[:2] == [f"{BENIGN}/stray.jpg", f"{SOLID}/{SOLID}-003-1.jpg"]


def test_misnamed_class_is_not_also_conflict(audit, split_tiles):
    renamed = (split_tiles / "test" / SOLID).rename(split_tiles / "test" / f"{SOLID}_T2")
    shutil.copy(next((split_tiles / "train" / SOLID).iterdir()), renamed / "same.jpg")
    checks = audit(split_tiles)
    assert get_problem_keys(checks) == {"class_names", "copies_across_splits"}
    assert f"--label-map {SOLID}_T2={SOLID}" in checks["class_names"]["advice"]


def test_unreadable_files_are_listed_and_excluded(audit, writable_tiles):
    (writable_tiles / SOLID / "empty.png").touch()
    content = next((writable_tiles / BENIGN).iterdir()).read_bytes()
    (writable_tiles / BENIGN / "truncated.jpg").write_bytes(content[: len(content) // 2])
    files = audit(writable_tiles)["unreadable"]["files"]
    assert set(files) == {f"{SOLID}/empty.png", f"{BENIGN}/truncated.jpg"}
    assert len(find_samples("out/groups.csv")) == 90


def test_audit_reports_class_imbalance(audit, writable_tiles):
    for file in sorted((writable_tiles / SOLID).iterdir())[6:]:
        file.unlink()
    imbalance = audit(writable_tiles)["imbalance"]
    assert (imbalance["status"], imbalance["ratio"]) == ("note", 5)


@pytest.mark.parametrize(
    ("feature", "size", "file_format"), [("image size", 200, "JPEG"), ("file format", 224, "PNG")]
)
def test_audit_detects_file_shortcut(audit, writable_tiles, feature, size, file_format):
    for file in (writable_tiles / SOLID).iterdir():
        Image.open(file).resize((size, size)).save(file, file_format)
    rows = audit(writable_tiles)["shortcuts"]["cues"]
    assert [row["cue"] for row in rows if row["found"] and row["cue"] != "header"] == [feature]


def test_group_specific_sizes_are_no_shortcut(audit, writable_tiles):
    for file in writable_tiles.glob("*/*.jpg"):
        source = int(file.name.split("-")[1])
        size = 190 + 3 * source + [BENIGN, GLANDULAR, SOLID].index(file.parent.name)
        Image.open(file).resize((size, size)).save(file, quality=90)
    assert audit(writable_tiles)["shortcuts"]["status"] == "ok"


def test_audit_finds_duplicates_without_labels(audit, tiles):
    checks = audit(tiles / SOLID)
    assert (checks["duplicates"]["n_distinct"], checks["conflicts"]["status"]) == (10, "skipped")


def test_audit_page_escapes_names_and_honours_no_pictures(audit, writable_tiles):
    (writable_tiles / SOLID).rename(writable_tiles / "<img src=x>")
    audit(writable_tiles)
    page = Path("out/audit.html").read_text()
    assert "<img src=x>" not in page and "&lt;img src=x&gt;" in page
    assert page.count("data:image/jpeg") == 90
    audit(writable_tiles, "--no-pictures")
    assert "data:image" not in Path("out/audit.html").read_text()


def test_audit_page_shows_duplicate_volumes(audit):
    import nibabel

    voxels = np.random.RandomState(0).randint(0, 500, (40, 40, 6)).astype(np.int16)
    for label in "ab":
        Path("scans", label).mkdir(parents=True)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), f"scans/{label}/scan.nii")
    assert audit("scans")["conflicts"]["status"] == "problem"
    assert Path("out/audit.html").read_text().count("data:image/jpeg") == 1


def test_audit_does_not_overwrite_edited_groups_csv(cli, tiles):
    cli("audit", tiles, "-o", "out")
    edited = Path("out/groups.csv").read_text().replace(f",{SOLID},", ",corrected,")
    Path("out/groups.csv").write_text(edited)
    assert "groups.csv" in cli("audit", tiles, "-o", "out", fails=True)
    assert Path("out/groups.csv").read_text() == edited
    Path("audit.html").write_text("mine")
    assert "would be overwritten" in cli("audit", tiles, "-o", ".", fails=True)


def test_audit_finds_known_leak_of_chest_ct(audit, real_data):
    checks = audit(real_data / "chest-ct-224", "--no-pictures")
    assert checks["copies_across_splits"]["test_in_train"]["identical"]["normal"] == 46
    assert checks["conflicts"]["identical_files"] == 1
    with open("out/groups.csv", newline="") as file:
        assert next(csv.reader(file)) == ["path", "label", "group", "split"]
