"""The files of CLAM, TRIDENT and STAMP, in the layouts that those tools write and read."""

import csv
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pandas
import pytest

import featboost
from featboost import FeatboostError
from featboost.images.synthetic import write_synthetic_slide
from featboost.store import write_store

FEATURES = np.arange(24, dtype=np.float32).reshape(3, 8)
TRIDENT_DIRECTORY = "20x_256px_0px_overlap"


def write_slide_file(name, features=FEATURES, key="features", coords=None, **attributes):
    path = Path("in", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        if features is not None:
            file[key] = features
        file["coords"] = np.c_[256 * np.arange(3), np.zeros(3, int)] if coords is None else coords
        (file.attrs if key == "feats" else file["coords"].attrs).update(attributes)


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize("key", ["features", "feats"])
def test_imported_slides_are_classified(run_cross_validation, key):
    random = np.random.RandomState(0)
    lines = ["slide_id,label,case"]
    for index in range(12):
        features = random.normal(size=(3, 8)) + 5 * (index % 2)
        write_slide_file(f"TCGA.{index:02}.h5", features.astype(np.float16), key)
        lines.append(f"TCGA.{index:02},{'ab'[index % 2]},{index // 2}")
    Path("t.csv").write_text("\n".join(lines))
    store = featboost.import_features(
        "in", labels="t.csv", path_column="slide_id", group_column="case"
    )
    result = run_cross_validation(store.path)
    assert (result.metrics.n_images, result.metrics.n_groups) == (12, 6)
    assert list(result.model.predict(store.path).prediction) == list("ab" * 6)


def test_import_reads_arrays_and_reports_every_unused_file():
    write_slide_file("h5_files/a.h5")
    write_slide_file("blank.h5", FEATURES[:0])
    write_slide_file("patches/a_patches.h5", None, patch_size=512, patch_level=0)
    write_slide_file("patches/unfinished.h5", None)
    Path("in/pt_files").mkdir()
    Path("in/pt_files/a.pt").touch()
    Path("in/d.pkl").touch()
    np.save("in/b.npy", FEATURES + 1)
    np.savez("in/c.npz", feats=FEATURES + 2, coords=[[0, 0], [0, 9], [9, 9]])
    store = featboost.import_features("in")
    np.testing.assert_array_equal(store.features, np.vstack([FEATURES + 1, FEATURES + 2, FEATURES]))
    assert store.coords[5].tolist() == [9, 9]
    assert store.samples.tilings["h5_files/a.h5"].side == 512
    notes = " ".join(store.samples.notes)
    for name in ("blank.h5", "a_patches.h5", "unfinished.h5", "pt_files/a.pt", "d.pkl"):
        assert name in notes


def test_import_keeps_different_slides_of_equal_name():
    write_slide_file("site_a/slide.h5")
    for directory, features in (("site_b", FEATURES + 1), ("arrays", FEATURES)):
        Path("in", directory).mkdir()
        np.save(f"in/{directory}/slide.npy", features)
    store = featboost.import_features("in")
    assert set(store.paths) == {"site_a/slide.h5", "site_b/slide.npy"}
    assert "arrays/slide.npy" in store.samples.notes[0]


def test_import_rejects_directory_of_coordinates_only(cli):
    write_slide_file("one.h5", None)
    assert "no `features`: one.h5" in cli("import", "in", fails=True)


def test_import_reads_slide_embedding_as_one_row():
    write_slide_file(f"{TRIDENT_DIRECTORY}/slide_features_titan/a.h5", FEATURES[1])
    store = featboost.import_features("in")
    np.testing.assert_array_equal(store.features, FEATURES[1:2])
    assert store.card.network.weights == "titan"


@pytest.mark.parametrize(
    ("first", "second", "second_features", "message"),
    [
        ("a.h5", "b.h5", FEATURES[:, :4], "mixes extractors"),
        ("a.h5", "b.h5", FEATURES[0], "mixes slide embeddings"),
        (
            f"{TRIDENT_DIRECTORY}/features_uni/a.h5",
            f"{TRIDENT_DIRECTORY}/features_phikon/a.h5",
            FEATURES + 1,
            "mixes extractors",
        ),
    ],
)
def test_import_rejects_mixed_features(first, second, second_features, message):
    write_slide_file(first)
    write_slide_file(second, second_features)
    with pytest.raises(FeatboostError, match=message):
        featboost.import_features("in")


def test_import_rejects_mixed_named_extractors(cli):
    write_slide_file("a.h5", key="feats", extractor="uni")
    write_slide_file("b.h5", key="feats", extractor="ctranspath")
    assert "mixes extractors" in cli("import", "in", fails=True)


class SideEffectOnUnpickle:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_import_lists_all_bad_files_and_runs_no_code(cli):
    write_slide_file("good.h5")
    write_slide_file("nan.h5", FEATURES * np.nan)
    write_slide_file("coords.h5", FEATURES[:2])
    Path("in/truncated.h5").write_bytes(Path("in/good.h5").read_bytes()[:900])
    np.save("in/object.npy", np.array([SideEffectOnUnpickle()]))
    message = cli("import", "in", fails=True)
    assert all(name in message for name in ("nan.h5", "coords.h5", "truncated.h5", "object.npy"))
    cli("import", "in", "--skip-bad", "-o", "s.h5")
    assert set(featboost.FeatureStore("s.h5").paths) == {"good.h5"}
    assert not Path("ran").exists()


def test_import_reads_torch_files_and_runs_no_code():
    torch = pytest.importorskip("torch")
    contents = {
        "a": torch.tensor(FEATURES).bfloat16(),
        "b": FEATURES,
        "c": {"feats": FEATURES.astype(np.float16), "coords": np.zeros((3, 2), np.int32)},
        "object": SideEffectOnUnpickle(),
        "object_array": np.array([SideEffectOnUnpickle()]),
    }
    Path("in").mkdir()
    for name, content in contents.items():
        torch.save(content, f"in/{name}.pt")
    store = featboost.import_features("in", skip_bad=True)
    np.testing.assert_array_equal(store.features, np.vstack([FEATURES] * 3))
    assert not Path("ran").exists()


@pytest.mark.parametrize("names", [("a", "b"), ("007", "008")])
def test_clam_export_loads_as_clam_does(names):
    torch = pytest.importorskip("torch")
    for offset, name in enumerate(names):
        write_slide_file(f"{name}.h5", FEATURES + offset)
    Path("t.csv").write_text(f"path,label,patient\n{names[0]}.h5,x,p1\n{names[1]}.h5,y,p1\n")
    featboost.export(featboost.import_features("in", labels="t.csv"), output="out")
    table = pandas.read_csv("out/dataset.csv")
    assert (list(table["case_id"]), list(table["label"])) == (["p1", "p1"], ["x", "y"])
    for offset, slide_id in enumerate(table["slide_id"]):
        tensor = torch.load(f"out/pt_files/{slide_id}.pt", weights_only=True)
        np.testing.assert_array_equal(tensor.numpy(), FEATURES + offset)
        with h5py.File(f"out/h5_files/{slide_id}.h5") as file:
            np.testing.assert_array_equal(file["features"], FEATURES + offset)
            assert file["coords"][-1].tolist() == [512, 0]
    assert len(featboost.import_features("out", labels="out/labels.csv")) == 6


def test_stamp_export_has_one_clinical_row_per_patient():
    for offset, name in enumerate("abcd"):
        write_slide_file(f"{name}.h5", FEATURES + offset)
    Path("t.csv").write_text("path,label,patient\na,x,p1\nb,x,p1\nc,x,p2\nd,y,p2\n")
    store = featboost.import_features("in", labels="t.csv", slide_mpp=0.5)
    with pytest.warns(UserWarning, match="p2"):
        featboost.export(store, output="out", layout="stamp")
    assert read_rows("out/slide_table.csv")[1] == {"PATIENT": "p1", "FILENAME": "b.h5"}
    assert read_rows("out/clini_table.csv") == [
        {"PATIENT": "p1", "label": "x"},
        {"PATIENT": "p2", "label": ""},
    ]
    with h5py.File("out/a.h5") as file:
        assert (file.attrs["unit"], file.attrs["tile_size_um"]) == ("um", 128)
        assert file["coords"][-1].tolist() == [256, 0]


def test_stamp_export_rejects_pixel_coords_without_resolution():
    write_slide_file("a.h5")
    with pytest.raises(FeatboostError, match=r"(?s)a\.h5.*`slide_mpp`"):
        featboost.export(featboost.import_features("in"), output="out", layout="stamp")
    assert not Path("out").exists()


def test_export_invents_no_coords():
    Path("in").mkdir()
    np.save("in/a.npy", FEATURES)
    featboost.export(featboost.import_features("in"), output="trident", layout="trident")
    featboost.export(featboost.import_features("trident"), output="stamp", layout="stamp")
    with h5py.File("stamp/a.h5") as file:
        assert "coords" not in file
        np.testing.assert_array_equal(file["patch_embeddings"], FEATURES)


def test_import_converts_stamp_1_coords_to_microns():
    write_slide_file("a.h5", key="feats", coords=[[0, 0], [224, 0], [448, 0]])
    store = featboost.import_features("in")
    assert (store.coords[-1].tolist(), store.samples.tilings["a.h5"].unit) == ([512, 0], "um")


def test_stamp_microns_need_resolution_to_become_pixels(cli):
    write_slide_file(
        "a.h5", key="feats", unit="um", tile_size_um=256.0, tile_size_px=224, extractor="uni"
    )
    cli("import", "in", "-o", "s.h5")
    cli("export", "s.h5", "-o", "stamp", "--layout", "stamp")
    with h5py.File("in/a.h5") as original, h5py.File("stamp/a.h5") as exported:
        assert dict(original.attrs).items() <= dict(exported.attrs).items()
        np.testing.assert_array_equal(original["coords"], exported["coords"])
    assert "--slide-mpp" in cli("export", "s.h5", "-o", "clam", fails=True)
    store = featboost.import_features("in", slide_mpp=0.25)
    featboost.export(store, output="trident", layout="trident")
    with h5py.File("trident/a.h5") as file:
        assert file["coords"][1].tolist() == [1024, 0]
        assert file["coords"].attrs["patch_size_level0"] == 1024


def test_slide_export_states_tile_size_for_each_tool():
    write_synthetic_slide("a.tif", 1100, 1100)
    store = featboost.extract("a.tif")
    for layout in ("stamp", "trident"):
        featboost.export(store, output=layout, layout=layout)
    with h5py.File("stamp/a.h5") as stamp, h5py.File("trident/a.h5") as trident:
        assert (stamp.attrs["unit"], stamp.attrs["tile_size_um"]) == ("um", 128)
        np.testing.assert_array_equal(stamp["coords"], store.coords * 0.5)
        np.testing.assert_array_equal(trident["coords"], store.coords)
        names = "patch_size", "patch_size_level0", "level0_magnification", "target_magnification"
        assert [trident["coords"].attrs[name] for name in names] == [256, 256, 20, 20]


def test_unlabelled_export_imports_with_its_table():
    write_slide_file("a.h5")
    featboost.export(featboost.import_features("in"), output="out", layout="trident")
    assert list(featboost.import_features("out", labels="out/labels.csv").labels) == [""] * 3


def test_export_gives_no_label_to_slide_whose_tiles_differ():
    write_slide_file("a.h5")
    write_slide_file("b.h5", FEATURES + 1)
    store = featboost.import_features("in")
    samples = replace(store.samples, labels=np.array(list("xxyyyy"), object))
    write_store("regions.h5", samples, store.card, [store.features])
    featboost.export("regions.h5", output="out", layout="trident")
    assert [row["label"] for row in read_rows("out/labels.csv")] == ["", "y"]
