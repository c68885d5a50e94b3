"""Volume formats, files with several volumes, and the files that are excluded."""

from collections import Counter
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
import tifffile
from pydicom import uid

import featboost
from featboost.config import PixelOptions
from featboost.errors import BadImageError
from featboost.images import read_pixels
from featboost.samples import compute_leakage_groups, find_samples

AXIAL = [1, 0, 0, 0, 1, 0]
# Maps the values 0 to 255 to themselves.
IDENTITY_WINDOW = PixelOptions(window="128,256")


def make_voxels(seed=0, shape=(3, 16, 16)):
    """Return values along the superior, posterior and left axes."""
    return np.random.default_rng(seed).integers(0, 256, shape).astype(np.int16)


def write_itk(file, values, orientation="LPS", is_compressed=False):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    image = SimpleITK.GetImageFromArray(values, isVector=False)
    image.SetSpacing([1, 1, 5, 1][: values.ndim])
    if values.ndim == 3:
        image = SimpleITK.DICOMOrient(image, orientation)
    SimpleITK.WriteImage(image, file, is_compressed)


def write_nibabel(file, values, image_class=nibabel.Nifti1Image):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    image_class(values.T, np.diag([-1, -1, 5, 1])).to_filename(file)


def write_dicom(file, values, **fields):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.Modality = uid.MRImageStorage, "MR"
    dataset.set_pixel_data(np.ascontiguousarray(values), "MONOCHROME2", 16)
    dataset.update(fields)
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(file, enforce_file_format=True)


def read_volumes(source):
    samples = find_samples(source)
    volumes = {}
    for row, location in enumerate(samples.get_locations()):
        pixels = read_pixels(samples.get_file_path(row), 16, IDENTITY_WINDOW, location)[0]
        volumes.setdefault(samples.names[row], []).append(pixels[..., 0])
    return volumes


def assert_volumes_equal(source, expected):
    np.testing.assert_array_equal(list(read_volumes(source).values()), expected)


@pytest.mark.parametrize("orientation", ["LPS", "RAI", "IPR"])
@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("extension", ["nrrd", "nhdr", "mha", "mhd"])
def test_itk_formats_give_oriented_slices(extension, is_compressed, orientation):
    write_itk(f"data/a.{extension}", make_voxels(), orientation, is_compressed)
    assert_volumes_equal("data", [make_voxels()])
    assert not find_samples("data").notes


@pytest.mark.parametrize(
    ("name", "image_class"),
    [
        ("a.mgz", nibabel.MGHImage),
        ("a.mgh", nibabel.MGHImage),
        ("a.img", nibabel.Nifti1Pair),
        ("a.img.gz", nibabel.Nifti1Pair),
        ("A.IMG", nibabel.Nifti1Pair),
        ("a.img", nibabel.Spm2AnalyzeImage),
        ("a.nii.gz", nibabel.Nifti2Image),
    ],
)
def test_nibabel_formats_give_oriented_slices(name, image_class):
    write_nibabel(f"data/{name}", make_voxels(), image_class)
    assert_volumes_equal("data", [make_voxels()])


@pytest.mark.parametrize("name", ["a.hdr", "a.img", "a"])
def test_manifest_can_name_either_file_of_a_pair(name):
    write_nibabel("a.img", make_voxels(), nibabel.Nifti1Pair)
    Path("m.csv").write_text(f"path\n{name}\n")
    assert_volumes_equal("m.csv", [make_voxels()])


def test_invalid_sform_falls_back_to_qform():
    image = nibabel.Nifti1Image(make_voxels().T, None)
    image.header.set_qform(np.diag([-1, -1, 5, 1]), code=1)
    image.header.set_sform(np.zeros((4, 4)), code=1)
    image.to_filename("a.nii")
    assert_volumes_equal("a.nii", [make_voxels()])


@pytest.mark.parametrize("extension", ["mhd", "img"])
def test_store_detects_changed_data_file(extension):
    for name in ("a", "b"):
        write_itk(f"data/{name}/scan.{extension}", make_voxels(ord(name)))
    before = featboost.extract("data", output="s.h5").features
    assert not np.allclose(before[:3], before[3:])
    data_name = "scan.raw" if extension == "mhd" else "scan.img"
    Path("data/a", data_name).write_bytes(Path("data/b", data_name).read_bytes())
    np.testing.assert_array_equal(featboost.extract("data", output="s.h5").features[:3], before[3:])


@pytest.mark.parametrize("extension", ["nrrd", "mha"])
@pytest.mark.parametrize("damage", ["truncated", "truncated stream", "corrupt stream"])
def test_damaged_volume_is_rejected(extension, damage):
    file = Path(f"a.{extension}")
    write_itk(file.name, make_voxels(shape=(8, 16, 16)), is_compressed="stream" in damage)
    data = file.read_bytes()
    file.write_bytes(data[:-500] if "truncated" in damage else data[:-500] + bytes(9) + data[-491:])
    with pytest.raises(BadImageError, match="truncated or corrupt"):
        read_volumes(file)


@pytest.mark.parametrize(
    ("name", "removed", "message"),
    [("a.mhd", "a.raw", "needs the data file a.raw"), ("a.hdr", "a.img", "half of a .hdr/.img")],
)
def test_missing_companion_file_is_reported(name, removed, message):
    write_itk(f"data/{name}", make_voxels())
    Path("data", removed).unlink()
    with pytest.raises(BadImageError, match=message):
        read_volumes("data")


def test_data_file_outside_header_directory_is_rejected():
    write_itk("a.mhd", make_voxels())
    Path("data").mkdir()
    Path("data/a.mhd").write_text(Path("a.mhd").read_text().replace("a.raw", "../a.raw"))
    with pytest.raises(BadImageError, match="outside its directory"):
        read_volumes("data")


def write_vector_nrrd(file, values):
    image = SimpleITK.GetImageFromArray(np.moveaxis(values, 0, -1), isVector=True)
    SimpleITK.WriteImage(image, file)


def write_hyperstack(file, values):
    tifffile.imwrite(file, values.astype(np.uint16), imagej=True, metadata={"axes": "TZYX"})


def write_enhanced_dicom(
    file, values, sequence="FrameContentSequence", key="TemporalPositionIndex"
):
    def make_sequence(**fields):
        item = pydicom.Dataset()
        item.update(fields)
        return [item]

    indices = np.random.default_rng(0).permutation(list(np.ndindex(values.shape[:2]))).tolist()
    groups = [
        make_sequence(
            PlanePositionSequence=make_sequence(ImagePositionPatient=[0, 0, 5 * depth]),
            PlaneOrientationSequence=make_sequence(ImageOrientationPatient=AXIAL),
            **{sequence: make_sequence(**{key: 9 + volume})},
        )[0]
        for volume, depth in indices
    ]
    frames = np.stack([values[volume, depth] for volume, depth in indices])
    write_dicom(file, frames, PerFrameFunctionalGroupsSequence=groups)


MULTI_VOLUME_WRITERS = {
    "a.nii.gz": write_nibabel,
    "a.mha": write_itk,
    "a.nrrd": write_itk,
    "vector.nrrd": write_vector_nrrd,
    "a.tif": write_hyperstack,
    "time.dcm": write_enhanced_dicom,
    "echo.dcm": lambda *arguments: write_enhanced_dicom(
        *arguments, "MREchoSequence", "EffectiveEchoTime"
    ),
}


@pytest.mark.parametrize("name", MULTI_VOLUME_WRITERS)
def test_time_points_of_one_file_are_volumes_of_one_group(name):
    values = make_voxels(shape=(2, 3, 16, 16))
    MULTI_VOLUME_WRITERS[name](name, values)
    assert_volumes_equal(name, values)
    samples = find_samples(name)
    assert set(samples.names) == {f"{name}#1", f"{name}#2"}
    assert len(set(compute_leakage_groups(samples))) == 1


def test_time_points_are_scored_separately_in_one_fold(run_cross_validation):
    names = [f"{letter * 2}.nii" for letter in "abcdefghijkl"]
    for index, name in enumerate(names):
        write_nibabel(f"data/{name}", make_voxels(index, (2, 3, 16, 16)))
    rows = [f"{name},{'xy'[index % 2]}" for index, name in enumerate(names)]
    Path("m.csv").write_text("\n".join(["path,label", *rows]))
    run = run_cross_validation(featboost.extract("data").path, labels="m.csv")
    assert (run.metrics.n_images, run.metrics.n_groups) == (24, 12)
    assert len(run.model.predict("data/aa.nii")) == 2


@pytest.mark.parametrize(
    "get_fields",
    [
        lambda volume, depth: {"EchoNumbers": volume + 1},
        lambda volume, depth: {"EchoTime": 9 + volume},
        lambda volume, depth: {"TemporalPositionIdentifier": 9 + volume},
        lambda volume, depth: {"ImageType": ["ORIGINAL", "PRIMARY", "MP"[volume]]},
        lambda volume, depth: {"AcquisitionNumber": volume},
        lambda volume, depth: {"TriggerTime": 40 * volume + depth},
        lambda volume, depth: {"InstanceNumber": 2 * depth + volume},
    ],
)
def test_series_with_repeated_positions_is_split(get_fields):
    values = make_voxels(shape=(2, 3, 16, 16))
    names = np.random.default_rng(0).permutation(6)
    for name, (volume, depth) in zip(names, np.ndindex(2, 3), strict=True):
        geometry = {"ImageOrientationPatient": AXIAL, "ImagePositionPatient": [0, 0, depth]}
        fields = geometry | get_fields(volume, depth)
        write_dicom(f"data/{name}.dcm", values[volume, depth], SeriesInstanceUID="1.2", **fields)
    actual = [np.array(volume).tolist() for volume in read_volumes("data").values()]
    assert sorted(actual) == sorted(values.tolist())
    assert len(set(compute_leakage_groups(find_samples("data")))) == 1
    assert len(find_samples("data", pixels=PixelOptions(decoder=2)).file_starts) == 1


def test_series_acquired_in_overlapping_blocks_is_one_volume():
    for index, depth in enumerate([0, 1, 2, 2, 3, 4]):
        geometry = {"ImageOrientationPatient": AXIAL, "ImagePositionPatient": [0, 0, depth]}
        fields = {"SeriesInstanceUID": "1.2", "AcquisitionNumber": index // 3}
        write_dicom(f"data/{index}.dcm", make_voxels(index)[0], **geometry, **fields)
    assert len(read_volumes("data")) == 1


@pytest.mark.parametrize(
    ("fields", "is_excluded"),
    [
        ({"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}, True),
        ({"ImageType": ["DERIVED", "SECONDARY", "OTHER", "CT_SOM5 PROT"]}, True),
        ({"SeriesDescription": "Dose Report"}, True),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "StudyInstanceUID": "1.2"}, True),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "StudyInstanceUID": "1.3"}, False),
        ({"SeriesDescription": "Low dose chest"}, False),
        ({"Modality": "US", "ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}, False),
    ],
)
def test_screenshots_are_excluded_and_counted(fields, is_excluded):
    write_dicom("data/scan.dcm", make_voxels()[0], StudyInstanceUID="1.2")
    write_dicom("data/other.dcm", make_voxels()[1], **fields)
    samples = find_samples("data")
    assert ("other.dcm" not in samples.paths) == is_excluded
    assert any("1 DICOM file (screenshot" in note for note in samples.notes) == is_excluded


def make_label_map(label_count=2):
    return make_voxels(shape=(3, 4, 4)).repeat(4, 1).repeat(4, 2) % label_count


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("c1/c1_t1.nii.gz", "c1/c1_seg.nii.gz"),
        ("imagesTr/lung_1.nii.gz", "labelsTr/lung_1.nii.gz"),
        ("c1/imaging.nii.gz", "c1/segmentation.nii.gz"),
        ("volume-0.nii", "segmentation-0.nii"),
        ("ct.nrrd", "Segmentation.seg.nrrd"),
        ("ct.mha", "liver.mha"),
    ],
)
def test_masks_are_excluded_and_counted(image, mask):
    write_itk(f"data/{image}", make_voxels())
    write_itk(f"data/{mask}", make_label_map(9))
    samples = find_samples("data")
    assert set(samples.paths) == {image}
    assert samples.notes[0].startswith(f"Excluded 1 mask: {mask}")
    Path("m.csv").write_text(f"path\ndata/{image}\ndata/{mask}\n")
    assert len(set(find_samples("m.csv").paths)) == 2


def test_study_of_only_label_maps_is_retained():
    for name in ("a", "b"):
        write_itk(f"data/{name}.nii", make_label_map())
    assert Counter(find_samples("data").paths) == {"a.nii": 3, "b.nii": 3}


def test_unsupported_image_like_files_are_reported():
    write_itk("data/a.nii", make_voxels())
    write_dicom("data/b.img", make_voxels()[0])
    for name in ("c.npy", "d.zarr/0/0", "d.zarr/0/1", "e.mp4", "notes.txt"):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text("text")
    samples = find_samples("data")
    assert set(samples.paths) == {"a.nii", "b.img"}
    assert "3 files in unsupported formats: c.npy, e.mp4, d.zarr" in samples.notes[0]


def test_volume_that_fails_in_one_shard_is_dropped_by_merge():
    Path("data").mkdir()
    stack = make_voxels(shape=(4, 16, 16)).astype(np.float32) / 255
    for name in ("a", "c"):
        tifffile.imwrite(f"data/{name}.tif", stack, photometric="minisblack")
    stack[-1] = np.nan
    tifffile.imwrite("data/b.tif", stack, photometric="minisblack")
    shards = [featboost.extract("data", shard=f"{n}/2", skip_bad=True) for n in (1, 2)]
    store = featboost.merge(shards, output="s.h5", no_grouping=True)
    assert (set(store.paths), list(store.skipped)) == ({"a.tif", "c.tif"}, ["b.tif"])
