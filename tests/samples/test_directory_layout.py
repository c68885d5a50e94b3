import os
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from featboost.config import DataOptions
from featboost.errors import BadImageError, FeatboostError
from featboost.images import read_pixels
from featboost.samples import find_samples

# Each file, with the label, group and split that it should get.
LAYOUTS = {
    "classes": {"a/1.jpg": "a||", "a/2.PNG": "a||", "b/1.jpeg": "b||"},
    "flat": {"1.jpg": "||", "2.jpg": "||"},
    "one wrapper": {"images/1.jpg": "||", "images/2.jpg": "||"},
    "wrapped classes": {"cover.png": "||", "x/v1.2/a/1.jpg": "a||", "x/v1.2/b/1.jpg": "b||"},
    "splits": {
        "TEST/a/1.jpg": "a||test",
        "Training/b/1.jpg": "b||train",
        "val/a/1.jpg": "a||valid",
    },
    "one split": {"test/a/1.jpg": "a||", "test/b/1.jpg": "b||"},
    "doubled splits": {"test/test/a/1.jpg": "a||test", "train/train/b/1.jpg": "b||train"},
    "doubled classes": {"a/a/1.jpg": "a||", "b/b/1.jpg": "b||"},
    "unlabelled test": {
        "test/1.jpg": "||test",
        "train/a/1.jpg": "a||train",
        "train/b/1.jpg": "b||train",
    },
    "splits in classes": {"a/test/1.jpg": "a||test", "b/train/1.jpg": "b||train"},
    "wrappers in classes": {"a/images/1.jpg": "a||", "b/images/1.jpg": "b||"},
    "patients": {"a/p1/40x/1.jpg": "a|p1|", "a/p2/1.jpg": "a|p2|", "b/P1/1.jpg": "b|P1|"},
    "patient in two splits": {
        "test/a/p1/1.jpg": "a|p1|test",
        "train/b/p1/1.jpg": "b|p1|train",
        "train/b/p2/1.jpg": "b|p2|train",
    },
    "magnifications": {"a/100x/1.jpg": "a||", "a/40x/1.jpg": "a||", "b/40x/1.jpg": "b||"},
    "patients under magnifications": {"a/40x/p1/1.jpg": "a|p1|", "b/100x/p2/1.jpg": "b|p2|"},
    "patients first": {
        "10253/0/1.jpg": "0|10253|",
        "10253/1/1.jpg": "1|10253|",
        "10254/0/1.jpg": "0|10254|",
        "10255/1/1.jpg": "1|10255|",
    },
    "class named valid": {"invalid/1.jpg": "invalid||", "valid/1.jpg": "valid||"},
    "non-ASCII": {"be\u0301nin/é.jpg": "b\u00e9nin||", "腺癌/1.jpg": "腺癌||"},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_directory_levels_become_labels_groups_and_splits(tmp_path, touch_files, layout):
    samples = find_samples(touch_files(tmp_path, *reversed(layout)))
    columns = zip(samples.labels, samples.groups, samples.splits, strict=True)
    assert list(zip(samples.paths, map("|".join, columns), strict=True)) == list(layout.items())


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("patient{p:02}_x{n}_y9.png", 8),
        ("TCGA-A{p}-00B{p}-01Z-00-DX{n}_tile.png", 8),
        ("case-{p}-400-00{n}.png", 8),
        ("SOB_B_A-14-2254{p}AB-40-00{n}.png", 8),
        ("2023010{n}_P00{p}_1.png", 8),
        ("2023-01-0{n}/P00{p}_1.png", 8),
        ("scan{n}_P00{p}.png", 8),
        ("H{p}K77_{n}.png", 8),
        ("img_{p}{n}.png", 0),
        ("P53_{p}{n}.png", 0),
        ("P10100{p}{n}.png", 0),
        ("case ({p}{n}).png", 0),
        ("tile_x{p}_y{n}.png", 0),
    ],
)
def test_ids_in_names_are_groups_and_running_numbers_are_not(tmp_path, touch_files, name, count):
    touch_files(
        tmp_path, *(f"{'ab'[p % 2]}/{name.format(p=p, n=n)}" for p in range(8) for n in range(3))
    )
    assert len(set(find_samples(tmp_path).groups) - {""}) == count
    assert "/" in name or not find_samples(tmp_path, DataOptions(group_pattern="none")).groups.any()


def test_masks_are_not_samples(tmp_path, touch_files):
    images = ["a/1.png", "a/2.png", "b/3.png"]
    touch_files(tmp_path, *images, "a/1_mask.png", "a/1_mask_1.png", "b/masks/3.png")
    samples = find_samples(tmp_path)
    assert list(samples.paths) == images and "3 masks" in samples.notes[0]


def test_tree_past_the_depth_limit_is_rejected(tmp_path, touch_files):
    with pytest.raises(FeatboostError, match="100"):
        find_samples(touch_files(tmp_path, "a/" * 120 + "1.jpg"))


def test_traversal_skips_hidden_and_system_files(tmp_path, touch_files, monkeypatch):
    ignored_paths = [
        "a/._1.jpg",
        "a/Thumbs.db",
        "a/notes.txt",
        "__MACOSX/a/1.jpg",
        "a/.ipynb_checkpoints/1.jpg",
    ]
    monkeypatch.chdir(touch_files(tmp_path / ".cache", "a/1.jpg", "b/1.jpg", *ignored_paths))
    samples = find_samples(".")
    assert list(samples.paths) == ["a/1.jpg", "b/1.jpg"]
    assert samples.root == str(tmp_path / ".cache")


def test_unreadable_image_files_retain_their_rows(tmp_path, touch_files, sample_image):
    touch_files(tmp_path, "brain.nii.gz", "cut.dcm", "cut.svs", "cut.tif")
    Image.fromarray(sample_image).save(tmp_path / "unnamed.001", "PNG")
    (tmp_path / "gone").symlink_to("nowhere")
    samples = find_samples(tmp_path)
    assert list(samples.paths) == [
        "brain.nii.gz",
        "cut.dcm",
        "cut.svs",
        "cut.tif",
        "gone",
        "unnamed.001",
    ]
    for row in range(5):
        with pytest.raises(BadImageError, match=samples.paths[row]):
            read_pixels(samples.get_file_path(row), 8)


def test_traversal_follows_symlinks_except_cycles(tmp_path, touch_files):
    touch_files(tmp_path, "data/a/1.jpg", "elsewhere/2.jpg", "private/3.jpg")
    (tmp_path / "data/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/a/loop").symlink_to("..")
    (tmp_path / "data/a/top").symlink_to(tmp_path)
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    assert list(find_samples(tmp_path / "data").paths) == ["a/1.jpg", "b/2.jpg"]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["notes.txt"], "holds no images"),
        (["train/Normal/1.jpg", "test/normal/1.jpg"], "'Normal' and 'normal'"),
        (["train/a/1.jpg", "test/a/1.jpg", "extra/1.jpg"], r"do not \(extra\)"),
        pytest.param(
            [os.fsdecode(b"caf\xe9.jpg")] if sys.platform == "linux" else [],
            "not valid UTF-8",
            marks=pytest.mark.skipif(
                sys.platform != "linux", reason="other systems refuse the name"
            ),
        ),
    ],
)
def test_ambiguous_directory_is_rejected(tmp_path, touch_files, paths, message):
    with pytest.raises(FeatboostError, match=message):
        find_samples(touch_files(tmp_path, *paths))


def test_find_samples_accepts_an_image_and_rejects_other_paths(tmp_path, touch_files):
    touch_files(tmp_path, "1.jpg", "all.zip")
    assert find_samples(tmp_path / "1.jpg").get_file_path(0) == str(tmp_path / "1.jpg")
    with pytest.raises(FeatboostError, match="Unpack"):
        find_samples(tmp_path / "all.zip")
    with pytest.raises(FeatboostError, match="does not exist"):
        find_samples(tmp_path / "2.jpg")


def test_group_pattern_reads_the_file_name_and_overrides_directories(tmp_path, touch_files):
    touch_files(tmp_path, "P9/x/P007_1.jpg", "b/y/P12_1.jpg")
    samples = find_samples(tmp_path, DataOptions(group_pattern=r"P(\d+)"))
    assert list(samples.groups) == ["007", "12"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"P(\d+)", r"1 of 2 file names: other\.jpg"),
        (r"P\d+", "no capture group"),
        ("(", "not a regular"),
    ],
)
def test_unusable_group_pattern_is_rejected(tmp_path, touch_files, pattern, message):
    with pytest.raises(FeatboostError, match=message):
        find_samples(
            touch_files(tmp_path, "P1.jpg", "other.jpg"), DataOptions(group_pattern=pattern)
        )


DIRECTORY_LEVELS = st.lists(
    st.sampled_from(["a", "b c", " ", "train", "val", "é", "p.1", ".git"]), max_size=4
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(DIRECTORY_LEVELS, min_size=1, max_size=6))
def test_any_tree_gives_each_visible_image_once_or_a_message(
    tmp_path_factory, touch_files, directories
):
    paths = ["/".join([*directory, f"{index}.jpg"]) for index, directory in enumerate(directories)]
    try:
        samples = find_samples(touch_files(tmp_path_factory.mktemp("tree"), *paths))
    except FeatboostError as error:
        assert "name a split" in str(error) or all(".git" in path for path in paths)
    else:
        assert sorted(samples.paths) == sorted(path for path in paths if ".git" not in path)


def test_chest_ct_has_its_predefined_split(real_data):
    splits = list(find_samples(real_data / "chest-ct-224").splits)
    assert [splits.count(name) for name in ("train", "valid", "test")] == [613, 72, 315]
