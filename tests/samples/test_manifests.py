import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from featboost.config import DataOptions
from featboost.errors import FeatboostError
from featboost.samples import find_samples, format_csv, write_csv

CLEAN = "path,label,group,split\nb/2.jpg,nevus,007,train\na/1.jpg,bénin,7,valid\n"
ROWS = [("b/2.jpg", "nevus", "007", "train"), ("a/1.jpg", "bénin", "7", "valid")]
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def root(tmp_path_factory, touch_files):
    return touch_files(tmp_path_factory.mktemp("manifests"), "a/1.jpg", "b/2.jpg")


def read_rows(root, text, /, name="manifest.csv", **options):
    (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    samples = find_samples(root / name, DataOptions(**options))
    return list(zip(samples.paths, samples.labels, samples.groups, samples.splits, strict=True))


SHEET = {
    "A1": "Study 4",
    "B3": "Path",
    "C3": "label",
    "B4": "a/1.jpg",
    "C4": 1.0,
    "B6": "b/2.jpg",
    "C6": "007",
}

VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "header case and spaces": CLEAN.replace("path,label", " Path ,LABEL"),
    "spaces after commas": CLEAN.replace(",", ", ").replace("nevus", '"nevus"'),
    "padded with NUL": CLEAN.replace("nevus", "nevus\0"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Lung study; second round, final\n\n" + CLEAN,
    "Windows paths": CLEAN.replace("b/", ".\\b\\"),
    "split aliases": CLEAN.replace("train", "Training").replace("valid", "VAL"),
    "two files joined": CLEAN.replace("a/1", "path,label,group,split\na/1"),
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_manifest_variant_equals_the_clean_manifest(root, text):
    assert read_rows(root, text) == ROWS


@pytest.mark.parametrize(
    ("typed", "label"),
    [
        *((missing, "") for missing in ("NA", "NaN", "n/a", "#N/A", " ", "NULL")),
        ("1.0", "1"),
        ("none", "none"),
    ],
)
def test_manifest_normalizes_labels(root, typed, label):
    assert read_rows(root, CLEAN.replace("nevus", typed))[0][1] == label


def test_manifest_path_matches_any_unicode_normal_form(tmp_path, touch_files):
    touch_files(tmp_path, "be\u0301nin/e\u0301.jpg")
    ((path, label, *_),) = read_rows(tmp_path, "path,label\nb\u00e9nin/\u00e9.jpg,be\u0301nin\n")
    assert (tmp_path / path).exists() and label == "b\u00e9nin"


def test_manifest_id_resolves_to_a_unique_image(tmp_path, touch_files):
    touch_files(tmp_path, "train/B12.png", "train/B12.2.png", "7.jpg", "7.png")
    assert [row[0] for row in read_rows(tmp_path, "path\nB12.2\ntrain/B12\n")] == [
        "train/B12.2.png",
        "train/B12.png",
    ]
    with pytest.raises(FeatboostError, match=r"could be any of 7\.jpg, 7\.png"):
        read_rows(tmp_path, "path\n7\n")


def test_workbook_is_read_from_the_sheet_that_has_the_paths(root, make_workbook):
    rows = read_rows(root, make_workbook({"A1": "notes"}, SHEET), "m.xlsx")
    assert rows == [("a/1.jpg", "1", "", ""), ("b/2.jpg", "007", "", "")]


def test_label_merged_over_rows_applies_to_each(root, make_workbook):
    sheet = {"A1": "path", "B1": "label", "A2": "a/1.jpg", "B2": "x", "A3": "b/2.jpg"}
    assert [row[1] for row in read_rows(root, make_workbook(sheet, merged="B2:B3"), "m.xlsx")] == [
        "x",
        "x",
    ]


@pytest.mark.parametrize(
    ("sheets", "byte_count", "message"),
    [
        ([SHEET, SHEET], None, "several sheets: S0, S1"),
        ([SHEET], 300, "cannot be opened as a workbook"),
        ([SHEET | {"XFD1048576": "stray"}], None, "stray cells"),
    ],
    ids=["two sheets", "truncated", "stray cell"],
)
def test_unusable_workbook_is_rejected(root, make_workbook, sheets, byte_count, message):
    with pytest.raises(FeatboostError, match=message):
        read_rows(root, make_workbook(*sheets)[:byte_count], "m.xlsx")


def test_manifest_columns_follow_the_options(root, tmp_path):
    text = "File name,Diagnosis,Patient\n1.jpg,x,p1\n"
    columns = {"path_column": "file name", "label_column": "Diagnosis", "group_column": "Patient"}
    assert read_rows(tmp_path, text, root=str(root / "a"), **columns) == [("1.jpg", "x", "p1", "")]
    with pytest.raises(FeatboostError, match=r"(?s)no 'Case' column.*group_column"):
        read_rows(tmp_path, text, **columns | {"group_column": "Case"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "no rows"),
        ("scan;label\n1.jpg;a\n", "no 'path' column, only 'scan', 'label'"),
        ("path,label,Label\na/1.jpg,x,y\n", "more than one 'label'"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("nevus", "Bénin"), "'Bénin' and 'bénin'"),
        (CLEAN.replace("valid", "fold2"), r"'fold2' \(row 3\)"),
        (CLEAN.replace("b/2.jpg", "/"), r"do not exist: / \(row 2\)"),
        (CLEAN.replace("b/2.jpg", "/2"), r"do not exist: /2 \(row 2\)"),
        (CLEAN.replace("b/2.jpg", ""), "no path in row 2"),
        (CLEAN.replace("nevus", "grade 1, low"), "5 cells in row 2"),
        (CLEAN.replace("nevus", '"nevus'), "never closed"),
        (
            CLEAN + "x.jpg\ny.jpg\n./a/1.jpg\n",
            r"(?s)x.jpg \(row 4\), y.jpg.*more than once: a/1.jpg",
        ),
    ],
)
def test_invalid_manifest_is_rejected_with_its_cause(root, text, message):
    with pytest.raises(FeatboostError, match=message):
        read_rows(root, text)


def test_manifest_past_the_row_limit_is_rejected(root):
    with pytest.raises(FeatboostError, match="limit of 5,000,000 rows"):
        read_rows(root, "path\n" + "a/1.jpg\n" * 5_000_001)


def test_format_csv_escapes_formulas_but_not_numbers():
    text = format_csv(["=h"], [["=1+1", "+x", "-2+3", "@a", "a=b", -1.5, "-0.25", 3]])
    assert list(csv.reader(io.StringIO(text))) == [
        ["'=h"],
        ["'=1+1", "'+x", "'-2+3", "'@a", "a=b", "-1.5", "-0.25", "3"],
    ]


def test_write_csv_is_atomic(tmp_path):
    write_csv(tmp_path / "out.csv", ["a"], [[1]])
    with pytest.raises(ZeroDivisionError):
        write_csv(tmp_path / "out.csv", ["a"], ([1 / n] for n in (1, 0)))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["a\n1\n"]


NAMES = st.text("=+-@'\",; \\é1", min_size=1, max_size=5)


@seeded
@given(NAMES.map("{}.jpg".format), NAMES.map("a{}b".format))
def test_written_manifest_reads_back_the_same(tmp_path_factory, touch_files, path, label):
    root = touch_files(tmp_path_factory.mktemp("written"), path)
    write_csv(root / "m.csv", ["path", "label"], [[path, label]])
    samples = find_samples(root / "m.csv")
    assert [*samples.paths, *samples.labels] == [path, label]


@seeded
@given(st.sampled_from(["m.csv", "m.xlsx"]), st.data())
def test_corrupt_manifest_gives_existing_files_or_a_message(root, make_workbook, name, data):
    content = CLEAN.encode() if name == "m.csv" else make_workbook(SHEET)
    offset, deleted_count = data.draw(st.integers(0, len(content))), data.draw(st.integers(0, 4))
    patch = data.draw(st.binary(max_size=4) | st.text('",;\n\r\0/\\', max_size=4).map(str.encode))
    try:
        rows = read_rows(root, content[:offset] + patch + content[offset + deleted_count :], name)
    except FeatboostError as error:
        assert name in str(error)
    else:
        assert rows and all((root / path).is_file() for path, *_ in rows)
