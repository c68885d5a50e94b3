import numpy as np
import pandas as pd
import pytest

import featboost

HTML_CLASS = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="session")
def model_file(cli, tiles_store, tmp_path_factory):
    """A model with HTML in a class's name."""
    pytest.importorskip("starlette", reason="needs the extra 'serve'")
    directory = tmp_path_factory.mktemp("served")
    (directory / "recipe-in.toml").write_text(
        f'stores = ["{tiles_store.as_posix()}"]\n[labels.map]\nsynthetic_solid = "{HTML_CLASS}"\n'
    )
    cli("run", directory / "recipe-in.toml", "-o", directory)
    return directory / "model.featboost"


@pytest.fixture(scope="session")
def images(tiles):
    """One image of each class. The last is of the class with HTML in its name."""
    return [min(directory.iterdir()) for directory in sorted(tiles.iterdir())]


@pytest.fixture(scope="session")
def patient_table(tiles):
    """30 patients of three images each, with a diagnosis, a size and two covariates."""
    paths = sorted(tiles.glob("*/*.jpg"))
    patients = pd.RangeIndex(len(paths)) // 3
    return pd.DataFrame(
        {
            "path": map(str, paths),
            "patient": [f"p{index}" for index in patients],
            "diagnosis": ["tumour" if index >= 15 else "normal" for index in patients],
            "size": patients + 0.5,
            "age": 40 + patients * 7 % 30 + patients,
            "sex": ["fm"[index % 2] for index in patients],
        }
    )


@pytest.fixture(scope="session")
def fit_clinical_model(tiles, tiles_store, patient_table, tmp_path_factory):
    """Returns the run of `tiles_store` with `patient_table` as its labels."""
    pytest.importorskip("starlette", reason="needs the extra 'serve'")
    labels = patient_table.assign(path=patient_table["path"].str.removeprefix(f"{tiles}/"))

    def fit(**options):
        output = tmp_path_factory.mktemp("clinical")
        labels.to_csv(output / "labels.csv", index=False)
        return featboost.classify(
            tiles_store,
            labels=output / "labels.csv",
            head="linear",
            folds=2,
            no_pictures=True,
            output=output / "run",
            **options,
        )

    return fit


@pytest.fixture(scope="session")
def patient_run(fit_clinical_model):
    return fit_clinical_model(label_column="diagnosis", bags="group", covariates=["age", "sex"])


@pytest.fixture(scope="session")
def number_run(fit_clinical_model):
    return fit_clinical_model(label_column="size", target="number", unit="mm", covariates=["age"])


def make_voxels(seed):
    return np.random.RandomState(seed).randint(100, 300 + 200 * (seed % 2), (32, 32, 4), np.int16)


@pytest.fixture(scope="session")
def volume_model(tmp_path_factory):
    import nibabel

    pytest.importorskip("starlette", reason="needs the extra 'serve'")
    directory = tmp_path_factory.mktemp("volumes")
    for seed in range(12):
        path = directory / "data" / ("normal", "tumour")[seed % 2] / f"{seed}.nii"
        path.parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(make_voxels(seed), np.eye(4)), path)
    options = {"head": "linear", "folds": 2, "no_pictures": True, "store": directory / "s.h5"}
    return featboost.run(directory / "data", output=directory / "run", **options).model


@pytest.fixture(scope="session")
def write_volumes():
    """Writes a NIfTI file and a DICOM series, and returns their paths."""
    import nibabel
    import pydicom

    def write(directory):
        (directory / "series").mkdir(parents=True)
        nibabel.save(nibabel.Nifti1Image(make_voxels(20), np.eye(4)), directory / "a.nii.gz")
        series_uid = pydicom.uid.generate_uid()
        for depth, pixels in enumerate(make_voxels(21).T):
            dataset = pydicom.Dataset()
            dataset.SOPClassUID = pydicom.uid.MRImageStorage
            dataset.Modality = "MR"
            dataset.SeriesInstanceUID = series_uid
            dataset.ImageOrientationPatient = [-1, 0, 0, 0, -1, 0]
            dataset.ImagePositionPatient = [0, 0, -3 * depth]
            dataset.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 16)
            dataset.save_as(directory / f"series/{depth}.dcm", enforce_file_format=True)
        return directory / "a.nii.gz", directory / "series"

    return write
