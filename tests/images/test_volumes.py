from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from pydicom import uid
from scipy.ndimage import gaussian_filter

import featboost
from featboost.config import PixelOptions
from featboost.errors import BadImageError
from featboost.images import read_pixels
from featboost.samples import find_samples

AXIAL = [1, 0, 0, 0, 1, 0]


def make_voxels(seed=0, slices=6, blur=1):
    """Return values along the superior, posterior and left axes."""
    noise = gaussian_filter(
        np.random.RandomState(seed).normal(size=(slices, 40, 48)), (0, blur, blur)
    )
    return (noise / noise.std() * 400).clip(-1000, 1000).astype(np.int16)


def make_dataset(values, modality, **fields):
    data = pydicom.Dataset()
    data.SOPClassUID, data.Modality = uid.CTImageStorage, modality
    data.set_pixel_data(np.ascontiguousarray(values), "MONOCHROME2", 16)
    data.update(fields)
    return data


def write_series(directory, values, modality="CT", **fields):
    """Write the slices of a prone patient, under shuffled file names."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    series = uid.generate_uid()
    for name, depth in enumerate(np.random.RandomState(1).permutation(len(values))):
        data = make_dataset(values[depth, ::-1, ::-1], modality, SeriesInstanceUID=series, **fields)
        data.ImageOrientationPatient, data.ImagePositionPatient = (
            [-1, 0, 0, 0, -1, 0],
            [0, 0, 3 * int(depth)],
        )
        data.save_as(f"{directory}/{name}.dcm", enforce_file_format=True)
    return directory


def write_frames(file, values, modality="CT", syntax=None):
    def make_group(sequence, **fields):
        outer, inner = pydicom.Dataset(), pydicom.Dataset()
        inner.update(fields)
        outer.update({sequence: [inner]})
        return outer

    data = make_dataset(values[::-1], modality)
    data.SharedFunctionalGroupsSequence = [
        make_group("PlaneOrientationSequence", ImageOrientationPatient=AXIAL)
    ]
    data.PerFrameFunctionalGroupsSequence = [
        make_group("PlanePositionSequence", ImagePositionPatient=[0, 0, -3 * n])
        for n in range(len(values))
    ]
    if syntax:
        data.compress(syntax)
        frames = pydicom.encaps.generate_frames(data.PixelData, number_of_frames=len(values))
        data.PixelData = pydicom.encaps.encapsulate(list(frames), has_bot=False)
    data.save_as(file, enforce_file_format=True)
    return file


def write_nifti(file, values, axes="LPS"):
    image = nibabel.Nifti1Image(values.T, np.diag([-1, -1, 3, 1]))
    orientations = map(nibabel.orientations.axcodes2ornt, ("LPS", axes))
    image.as_reoriented(nibabel.orientations.ornt_transform(*orientations)).to_filename(file)
    return file


def read_all_pixels(source):
    samples = find_samples(source)
    return [
        read_pixels(samples.get_file_path(row), 48, location=location)[0]
        for row, location in enumerate(samples.get_locations())
    ]


@pytest.mark.parametrize("modality", ["CT", "MR"])
def test_volume_slices_are_equal_in_every_format(modality):
    values = make_voxels() if modality == "CT" else make_voxels() + 1000
    first = read_all_pixels(write_series("series", values, modality))
    black, white = (-1024, 1023) if modality == "CT" else (values[2].min(), values[2].max())
    np.testing.assert_allclose(
        first[2][[0, -1], :, 0], (values[2, [0, -1]] - black) / (white - black) * 255, atol=1
    )
    for source in (
        write_frames("frames.dcm", values, modality),
        write_frames("packed.dcm", values, modality, uid.RLELossless),
        *(write_nifti(f"{axes}.nii.gz", values, axes) for axes in ("LPS", "RAS", "IAL", "PIR")),
        write_nifti("plain.nii", values),
    ):
        np.testing.assert_array_equal(read_all_pixels(source), first, source)


def test_nifti_larger_than_slab_is_read_in_order(monkeypatch):
    expected = read_all_pixels(write_nifti("a.nii.gz", make_voxels(slices=7), "RAI"))
    monkeypatch.setattr("featboost.images.voxels.SLAB_BYTES", 3 * 40 * 48 * 2)
    np.testing.assert_array_equal(
        read_all_pixels(write_nifti("b.nii.gz", make_voxels(slices=7), "RAI")), expected
    )


def test_tiff_stack_is_volume_and_channels_are_rejected():
    values = np.random.RandomState(0).randint(0, 256, (5, 48, 48), np.uint8)
    tifffile.imwrite("z.tif", values, imagej=True, metadata={"axes": "ZYX"})
    np.testing.assert_array_equal(np.array(read_all_pixels("z.tif"))[..., 0], values)
    tifffile.imwrite("c.tif", values, imagej=True, metadata={"axes": "CYX"})
    with pytest.raises(BadImageError, match="5 separate channels"):
        read_all_pixels("c.tif")


def test_decoder_2_rejects_4d_nifti():
    nibabel.Nifti1Image(np.zeros((4, 4, 4, 3), np.int16), np.eye(4)).to_filename("t.nii")
    with pytest.raises(BadImageError, match="contains 3 volumes"):
        read_pixels("t.nii", 4, PixelOptions(decoder=2))


def test_volume_gets_one_prediction_and_groups_with_duplicate(cli):
    for n in range(14):
        directory, values = (
            Path("data", ["fine", "coarse"][n % 2]),
            make_voxels(n % 12, 3, 1 + n % 2),
        )
        directory.mkdir(parents=True, exist_ok=True)
        name = "abcdefghijklmn"[n] * 2
        write_nifti(directory / f"{name}.nii.gz", values) if n > 5 else write_series(
            directory / name, values
        )
    run = featboost.run("data", head="linear", output="run")
    assert (run.metrics.unit, run.metrics.n_images, run.metrics.n_groups) == ("volumes", 14, 12)
    assert run.metrics.accuracy == 1 and "fine/aa" in set(run.predictions["path"])
    assert list(run.model.predict(["data/fine/aa", "data/coarse/hh.nii.gz"]).prediction) == [
        "fine",
        "coarse",
    ]
    assert "Embedded 0" in cli("extract", "data")
    Path("m.csv").write_text("path,label\ndata/fine/aa,fine\ndata/coarse/bb,coarse\n")
    assert featboost.evaluate(run, "m.csv").metrics.left_out.n_trained_on == 2
    # The same scans in another format have other hashes, and are recognized by their pixels.
    Path("other/fine").mkdir(parents=True)
    for name, seed in (("a", 0), ("b", 2), ("c", 20)):
        write_nifti(Path(f"other/fine/{name}.nii.gz"), make_voxels(seed, 3, 1))
    # The series' directories were patient ids, and these files have none.
    evaluation = featboost.evaluate(run, "other", allow_unchecked_overlap=True)
    assert evaluation.metrics.left_out.n_trained_on == 2


def test_individually_labelled_slices_are_scored_as_images(run_cross_validation):
    for n in range(6):
        write_series(f"data/{'abcdef'[n] * 2}", make_voxels(n, 4))
    store = featboost.extract("data")
    rows = [f"{path},{'ab'[row % 2]}" for row, path in enumerate(store.paths)]
    Path("m.csv").write_text("\n".join(["path,label", *rows]))
    metrics = run_cross_validation(store.path, labels="m.csv").metrics
    assert (metrics.unit, metrics.n_images, metrics.n_groups) == ("images", 24, 6)
