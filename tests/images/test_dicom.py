from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.pixels import apply_modality_lut, apply_voi_lut, convert_color_space

import featboost
from featboost.config import DataOptions, PixelOptions
from featboost.errors import BadImageError, FeatboostError
from featboost.images import check_pixel_options, describe_image, read_pixels
from featboost.images.dicom import decode_dicom
from featboost.images.volumes import open_volume
from featboost.samples import compute_leakage_groups, find_samples

HOUNSFIELD_UNITS = np.linspace(-1000, 1000, 1024).round().astype(np.int16).reshape(32, 32)


def make_ct_dataset(stored=HOUNSFIELD_UNITS + 1024, **fields):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.Modality = uid.CTImageStorage, "CT"
    dataset.RescaleSlope, dataset.RescaleIntercept = 1, -1024
    dataset.set_pixel_data(stored, "MONOCHROME2", 12)
    dataset.update(fields)
    return dataset


def save_dataset(dataset, file):
    dataset.save_as(file, enforce_file_format=True)
    return str(file)


def assert_window_applied(file, black, white, window=None):
    pixels = read_pixels(file, 32, PixelOptions(window=window))[0]
    expected = np.clip((HOUNSFIELD_UNITS - black) / (white - black), 0, 1) * 255
    np.testing.assert_allclose(pixels, np.dstack([expected] * 3), atol=1)


@pytest.mark.parametrize(
    ("window", "black", "white"),
    [
        (None, -1024, 1023),
        ("lung", -1350, 149),
        ("soft-tissue", -160, 239),
        ("-100, 400", -300, 99),
    ],
)
def test_window_is_applied_to_rescaled_values(tmp_path, window, black, white):
    dataset = make_ct_dataset(WindowCenter=[100, 500], WindowWidth=[200, 50])
    assert_window_applied(save_dataset(dataset, tmp_path / "x.dcm"), black, white, window)


def test_ct_window_is_inferred_per_study_and_stored_in_model(run_cross_validation):
    random = np.random.RandomState(0)
    for n in range(20):
        Path("ct", "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        stored = random.randint(900, 1300, (32, 32)).astype(np.int16)
        centre, width = (-600, 1500) if n % 4 == 1 else (40, 400)
        dataset = make_ct_dataset(stored, PatientID=str(n), WindowCenter=centre, WindowWidth=width)
        save_dataset(dataset, f"ct/{'ab'[n % 2]}/{n}.dcm")
    model = run_cross_validation(featboost.extract("ct").path).model
    assert model.card.extractors[0].pixels.ct_window == "40,400"
    files = [
        save_dataset(make_ct_dataset(WindowCenter=n, WindowWidth=900), f"{n}.dcm")
        for n in (-500, 300)
    ]
    np.testing.assert_array_equal(*(model.predict(file).probabilities for file in files))


def test_non_ct_dicom_uses_header_window(tmp_path):
    dataset = make_ct_dataset(Modality="MR", WindowCenter=[100, 500], WindowWidth=[200, 50])
    assert_window_applied(save_dataset(dataset, tmp_path / "x.dcm"), 0, 199)


def test_dicom_without_window_uses_value_range(tmp_path):
    assert_window_applied(
        save_dataset(make_ct_dataset(Modality="MR"), tmp_path / "x.dcm"), -1000, 1000
    )


def test_monochrome1_is_inverted(tmp_path):
    dataset = make_ct_dataset(Modality="CR", PhotometricInterpretation="MONOCHROME1")
    assert_window_applied(save_dataset(dataset, tmp_path / "x.dcm"), 1000, -1000)


def test_enhanced_file_is_rescaled_by_its_functional_groups(tmp_path):
    rescale, groups = pydicom.Dataset(), pydicom.Dataset()
    rescale.RescaleSlope, rescale.RescaleIntercept = 0.5, 0
    groups.PixelValueTransformationSequence = [rescale]
    dataset = make_ct_dataset(HOUNSFIELD_UNITS * 2, SharedFunctionalGroupsSequence=[groups])
    assert_window_applied(save_dataset(dataset, tmp_path / "x.dcm"), -1350, 149, "lung")


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLosslessSV1, lambda x: imagecodecs.ljpeg_encode(x & 0xFFF, bitspersample=12)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    ],
)
def test_compressed_signed_values_are_exact(tmp_path, syntax, encode):
    dataset = make_ct_dataset(HOUNSFIELD_UNITS, RescaleIntercept=0)
    dataset.PixelData = pydicom.encaps.encapsulate(
        [bytes(encode(HOUNSFIELD_UNITS.view(np.uint16)))]
    )
    dataset.file_meta.TransferSyntaxUID = syntax
    assert_window_applied(save_dataset(dataset, tmp_path / "x.dcm"), -1350, 149, "lung")


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (
            uid.JPEGLosslessSV1,
            lambda x: imagecodecs.jpeg8_encode(
                x, lossless=True, colorspace="YCbCr", outcolorspace="YCbCr", subsampling="444"
            ),
        ),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (
            uid.JPEG2000Lossless,
            lambda x: imagecodecs.jpeg2k_encode(x, codecformat="J2K", mct=False),
        ),
        (
            uid.HTJ2KLossless,
            lambda x: imagecodecs.htj2k_encode(x, reversible=True, rgb=False, planar=False),
        ),
    ],
)
def test_ybr_converts_to_rgb_in_every_lossless_syntax(tmp_path, sample_image, syntax, encode):
    dataset, ybr = (
        make_ct_dataset(Modality="OT"),
        convert_color_space(sample_image, "RGB", "YBR_FULL"),
    )
    dataset.set_pixel_data(ybr, "YBR_FULL", 8)
    dataset.PixelData = pydicom.encaps.encapsulate([bytes(encode(ybr))])
    dataset.file_meta.TransferSyntaxUID = syntax
    np.testing.assert_allclose(
        read_pixels(save_dataset(dataset, tmp_path / "x.dcm"), 96)[0],
        sample_image.astype(int),
        atol=1,
    )


@pytest.mark.parametrize(
    ("fields", "black", "white"),
    [
        ({"PresentationLUTShape": "INVERSE"}, 1000, -1000),
        (
            {"PresentationLUTShape": "INVERSE", "PhotometricInterpretation": "MONOCHROME1"},
            1000,
            -1000,
        ),
        (
            {
                "RescaleSlope": 0.001,
                "RescaleIntercept": -1.024,
                "WindowCenter": 0,
                "WindowWidth": 0.5,
                "VOILUTFunction": "LINEAR_EXACT",
            },
            -250,
            250,
        ),
    ],
)
def test_display_tags_are_applied(tmp_path, fields, black, white):
    assert_window_applied(
        save_dataset(make_ct_dataset(Modality="DX", **fields), tmp_path / "x.dcm"), black, white
    )


def test_padding_range_is_excluded_from_scale(tmp_path):
    dataset = make_ct_dataset(Modality="MR")
    dataset.add_new("PixelPaddingValue", "SS", 0)
    dataset.add_new("PixelPaddingRangeLimit", "SS", 523)
    assert_window_applied(save_dataset(dataset, tmp_path / "x.dcm"), -500, 1000)


def test_non_image_objects_are_excluded_and_counted(tmp_path):
    others = {"a": {"Modality": "SEG"}, "b": {"Modality": "RTDOSE"}, "c": {"Modality": "SR"}}
    others["d"] = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}
    for name, fields in {**others, "slice": {}}.items():
        save_dataset(make_ct_dataset(**fields), tmp_path / f"{name}.dcm")
    samples = find_samples(tmp_path)
    assert list(samples.paths) == ["slice.dcm"] and "4 DICOM files" in samples.notes[0]


def test_decoder_matches_pydicom_on_its_test_files():
    compared, options = 0, PixelOptions(window="300,1200")
    for file in sorted(Path(pydicom.__file__).parent.glob("data/test_files/*.dcm")):
        try:
            dataset = pydicom.dcmread(file, force=True)
            expected = pydicom.pixels.pixel_array(dataset, index=0)
        except Exception:
            continue
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            expected = pydicom.pixels.apply_color_lut(expected, dataset) / 257
        elif expected.ndim == 3:
            expected = expected / (2**dataset.BitsStored - 1) * 255
        else:
            expected = np.clip((apply_modality_lut(expected, dataset) + 300.0) / 1199, 0, 1) * 255
            expected = (
                255 - expected if dataset.PhotometricInterpretation == "MONOCHROME1" else expected
            )
        if int(dataset.get("NumberOfFrames") or 1) > 1:
            actual = open_volume(str(file)).read_slice(0, options)
        else:
            actual = decode_dicom(file.read_bytes(), 0, options)
        np.testing.assert_allclose(actual, expected, atol=1.01, err_msg=file.name)
        compared += 1
    assert compared > 40


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize("has_undefined_length", [False, True])
def test_parser_ignores_elements_in_sequences(tmp_path, syntax, has_undefined_length):
    dataset, inner = (
        make_ct_dataset(PatientID="own"),
        make_ct_dataset(HOUNSFIELD_UNITS[:8], PatientID="other", RescaleSlope=9),
    )
    dataset.SourceImageSequence, dataset.IconImageSequence = [inner], [inner]
    inner.is_undefined_length_sequence_item = has_undefined_length
    for name in ("SourceImageSequence", "IconImageSequence"):
        dataset[name].is_undefined_length = has_undefined_length
    dataset.file_meta.TransferSyntaxUID = syntax
    assert_window_applied(save_dataset(dataset, tmp_path / "a.dcm"), -1350, 149, "lung")
    save_dataset(make_ct_dataset(PatientID="own"), tmp_path / "b.dcm")
    assert len(set(find_samples(tmp_path).groups)) == 1


def test_file_with_no_extension_or_preamble_is_found_and_read(tmp_path):
    dataset = make_ct_dataset()
    del dataset.file_meta
    dataset.save_as(tmp_path / "1.2.840.7", implicit_vr=True)
    file = find_samples(tmp_path).get_file_path(0)
    assert describe_image(file)[:3] == ("DICOM", 32, 32)
    assert_window_applied(file, -1024, 1023)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (make_ct_dataset(np.stack([HOUNSFIELD_UNITS] * 3)), "contains 3 frames"),
        (make_ct_dataset(Modality="MR"), "is not CT"),
        (make_ct_dataset(Rows=60_000, Columns=60_000), "limit"),
        (make_ct_dataset(PixelData=bytes(100)), "truncated"),
    ],
)
def test_unsupported_dicom_is_rejected(tmp_path, dataset, message):
    with pytest.raises(BadImageError, match=message):
        read_pixels(save_dataset(dataset, tmp_path / "x.dcm"), 8, PixelOptions(window="lung"))


@pytest.mark.parametrize("window", ["lungs", "40", "40,0", "1,2,3", "nan,5", ""])
def test_invalid_window_is_rejected_before_reading(window):
    with pytest.raises(FeatboostError, match="soft-tissue"):
        check_pixel_options(PixelOptions(window=window))


def test_group_defaults_to_hashed_patient_id(tmp_path):
    for name, patient in {"a1": "SMITH", "a2": "JONES", "b3": "SMITH", "b4": ""}.items():
        save_dataset(make_ct_dataset(PatientID=patient), tmp_path / name)
    first, second, third, fourth = find_samples(tmp_path).groups
    assert first == third != second and fourth == "" and "SMITH" not in first
    given = find_samples(tmp_path, DataOptions(group_pattern="(.)"))
    assert list(given.groups) == ["a", "a", "b", "b"]


def test_pseudonym_depends_on_key(tmp_path, monkeypatch):
    save_dataset(make_ct_dataset(PatientID="1234"), tmp_path / "1.dcm")
    actual = []
    for key in ("one", "one", "other"):
        monkeypatch.setenv("FEATBOOST_KEY", key)
        actual += list(find_samples(tmp_path).groups)
    assert actual[0] == actual[1] != actual[2]


@pytest.mark.parametrize("patient", ["ANONYMOUS", "NA", " ", "Anonymized"])
def test_study_id_replaces_placeholder_patient_id(tmp_path, patient):
    for n in range(6):
        save_dataset(
            make_ct_dataset(PatientID=patient, StudyInstanceUID=f"1.2.{n // 2}"),
            tmp_path / f"{n}.dcm",
        )
    assert np.bincount(compute_leakage_groups(find_samples(tmp_path))).tolist() == [2, 2, 2]


def test_decoder_1_matches_pydicom_windowing_on_real_files(real_data):
    samples = find_samples(real_data / "formats/dicom")
    assert (len(samples), len(set(samples.groups))) == (8, 4)
    for file in map(samples.get_file_path, range(8)):
        dataset = pydicom.dcmread(file)
        values = apply_modality_lut(dataset.pixel_array, dataset)
        # Two values far outside any window show where its black and white lie.
        ends = [-1e6, 1e6] if "WindowCenter" in dataset else [values.min(), values.max()]
        black, white = apply_voi_lut(np.array(ends, float), dataset)
        expected = (apply_voi_lut(values, dataset) - black) / (white - black) * 255
        np.testing.assert_allclose(
            read_pixels(file, dataset.Rows, PixelOptions(decoder=1))[0][..., 0], expected, atol=1
        )
