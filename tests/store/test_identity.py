"""A sample is identified by its pixels or features, whatever file holds them."""

import shutil
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image

import featboost
from featboost.samples import compute_leakage_groups


def generate_features(seed):
    return np.random.RandomState(seed).normal(size=(6, 16)).astype(np.float32)


def generate_image(seed):
    return np.random.RandomState(seed).randint(0, 256, (32, 32), np.uint8)


def list_groups(store):
    """Return the sets of paths that share a leakage group."""
    groups = compute_leakage_groups(store.samples)
    return sorted(sorted(set(store.paths[groups == group])) for group in set(groups))


def write_dicom(path, seed, patient_id):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.Modality = "DX"
    dataset.PatientID = patient_id
    dataset.set_pixel_data(generate_image(seed), "MONOCHROME2", 8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def test_equal_imported_features_are_one_group():
    Path("in").mkdir()
    features = generate_features(0)
    np.save("in/a.npy", features)
    np.savez("in/half.npz", feats=features.astype(np.float16))
    with h5py.File("in/reordered.h5", "w") as file:
        file["features"] = features[::-1]
    np.save("in/shares_tile.npy", np.vstack([features[:1], generate_features(1)]))
    for seed in (2, 3):  # float16 would round both to zero.
        np.save(f"in/tiny{seed}.npy", 1e-10 * generate_features(seed))
    assert list_groups(featboost.import_features("in")) == [
        ["a.npy", "half.npz", "reordered.h5"],
        ["shares_tile.npy"],
        ["tiny2.npy"],
        ["tiny3.npy"],
    ]


def test_resaved_images_and_volumes_are_one_group_without_search():
    Path("data").mkdir()
    for name, seed in (("a.png", 0), ("b.bmp", 0), ("c.png", 1)):
        Image.fromarray(generate_image(seed)).save(f"data/{name}")
    for name, seeds in (("u.nii", (2, 3, 4)), ("v.nii.gz", (2, 3, 4)), ("w.nii", (2, 3, 5))):
        voxels = np.stack([generate_image(seed) for seed in seeds], axis=-1)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), f"data/{name}")
    assert list_groups(featboost.extract("data", no_grouping=True)) == [
        ["a.png", "b.bmp"],
        ["c.png"],
        ["u.nii", "v.nii.gz"],
        ["w.nii"],
    ]


def test_blank_images_do_not_join_patients():
    for seed, patient in enumerate(("p1", "p2")):
        Image.fromarray(generate_image(seed)).save(f"{patient}-a.png")
        Image.new("L", (32, 32)).save(f"{patient}-b.png")
    rows = [f"{patient}-{suffix}.png,{patient}" for patient in ("p1", "p2") for suffix in "ab"]
    Path("m.csv").write_text("\n".join(["path,patient", *rows]))
    assert len(list_groups(featboost.extract("m.csv"))) == 2


def test_evaluate_excludes_resaved_training_slides():
    for directory in ("train", "cohort"):
        Path(directory).mkdir()
    for seed in range(12):
        np.save(f"train/{'abcdefghijkl'[seed]}.npy", generate_features(seed))
    for seed in range(8, 16):
        np.savez(f"cohort/{'mnopqrst'[seed - 8]}.npz", generate_features(seed).astype(np.float16))
    rows = [f"{name},{'xy'[index % 2]}" for index, name in enumerate("abcdefghijklmnopqrst")]
    Path("t.csv").write_text("\n".join(["path,label", *rows]))
    train, cohort = (
        featboost.import_features(name, labels="t.csv") for name in ("train", "cohort")
    )
    model = featboost.classify(train, head="linear", folds=2, no_pictures=True).model
    evaluation = featboost.evaluate(model, cohort, no_pictures=True)
    assert set(evaluation.predictions["path"]) == {f"{name}.npz" for name in "qrst"}


def test_evaluate_excludes_resaved_images_without_training_files():
    for seed in range(12):
        for directory, suffix, is_included in (
            ("train", "png", seed < 8),
            ("new", "bmp", seed > 3),
        ):
            path = Path(directory, "xy"[seed % 2], f"{'abcdefghijkl'[seed]}.{suffix}")
            path.parent.mkdir(parents=True, exist_ok=True)
            if is_included:
                Image.fromarray(generate_image(seed)).save(path)
    model = featboost.run("train", head="linear", folds=2, no_pictures=True).model
    shutil.rmtree("train")
    evaluation = featboost.evaluate(model, "new", no_pictures=True)
    assert {Path(path).stem for path in evaluation.predictions["path"]} == set("ijkl")


@pytest.mark.parametrize("layout", ["clam", "stamp"])
def test_patient_ids_survive_export_and_import(layout):
    for index, name in enumerate("abcdef"):
        write_dicom(f"data/{name}.dcm", seed=min(index, 4), patient_id=f"MRN{index}")
    rows = [f"data/{name}.dcm,x,case-{name}" for name in "abcdef"]
    Path("m.csv").write_text("\n".join(["path,label,patient", *rows]))
    original = featboost.extract("m.csv")
    featboost.export(original, output="out", layout=layout)
    imported = featboost.import_features("out", labels="out/labels.csv")
    # The last two patients share an image, and so a group, but keep their own ids.
    assert len(list_groups(imported)) == 5
    assert list(imported.groups) == [f"case-{name}" for name in "abcdef"]
    assert list(imported.samples.ids["dicom"]) == list(original.samples.ids["dicom"])
    assert imported.samples.schema.key_fingerprint == original.samples.schema.key_fingerprint != ""
    assert not any(b"MRN" in path.read_bytes() for path in Path("out").rglob("*.*"))
