"""DICOM headers: the patient, the type of object, the geometry and the display settings."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from featboost.errors import BadImageError
from featboost.images.acquisitions import Acquisition
from featboost.images.arrays import AIR_TO_BONE, parse_window
from featboost.images.dicom_parser import build_dataset, parse_uncompressed_elements
from featboost.images.formats import UnsupportedImageError, check_size, translate_read_errors

if TYPE_CHECKING:
    from pydicom import Dataset

_CHARACTER_SET = 0x00080005
_IMAGE_TYPE = 0x00080008
_SOP_CLASS = 0x00080016
_SOP_INSTANCE = 0x00080018
_MODALITY = 0x00080060
_SERIES_DESCRIPTION = 0x0008103E
_PATIENT = 0x00100020
_STUDY = 0x0020000D
_SERIES = 0x0020000E
_INSTANCE_NUMBER = 0x00200013
_POSITION = 0x00200032
_ORIENTATION = 0x00200037
_FRAME_COUNT = 0x00280008
_SHARED_GROUPS = 0x52009229
_PER_FRAME_GROUPS = 0x52009230
# TemporalPositionIdentifier, EchoNumbers, EchoTime, InversionTime, DiffusionBValue and ImageType,
# which distinguishes magnitude from phase and water from fat.
_DIMENSION_TAGS = (0x00200100, 0x00180086, 0x00180081, 0x00180082, 0x00189087, _IMAGE_TYPE)
# AcquisitionNumber, TriggerTime and AcquisitionTime.
_COUNTER_TAGS = (0x00200012, 0x00181060, 0x00080032)
_TAGS = {
    *(_CHARACTER_SET, _SOP_CLASS, _SOP_INSTANCE, _MODALITY, _SERIES_DESCRIPTION, _PATIENT, _STUDY),
    *(_SERIES, _INSTANCE_NUMBER, _POSITION, _ORIENTATION, _FRAME_COUNT),
    *_DIMENSION_TAGS,
    *_COUNTER_TAGS,
}
_TYPICAL_HEADER_BYTES = 32_768

_SLIDE_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
_SECONDARY_CAPTURE_CLASS = re.compile(r"1\.2\.840\.10008\.5\.1\.4\.1\.1\.7(\.\d)?")
_NON_IMAGE_MODALITIES = {
    "SEG": "segmentation",
    "RTDOSE": "dose map",
    **dict.fromkeys(("RTSTRUCT", "RTPLAN", "RTRECORD", "PLAN"), "treatment record"),
    **dict.fromkeys(("SR", "DOC", "KO"), "report"),
    **dict.fromkeys(("PR", "REG", "FID", "RWV"), "annotation"),
    **dict.fromkeys(("ECG", "HD", "AU", "EPS", "RESP"), "waveform"),
}
_SCREENSHOT_TYPE = re.compile(r"SCREEN[ _]?(SAVE|SHOT|CAP)|DOSE|CT_SOM\d PROT|PROTOCOL|EXAM REPORT")
_SCREENSHOT_DESCRIPTION = re.compile(
    r"(?i)dose[-_ ]?(report|info|record|summary|sheet|page)|dosisbericht|screen[-_ ]?(save|shot|cap)"
    r"|patient(en)?[-_ ]?proto[ck]ol|exam[-_ ]?(report|summary)|^summary$"
)
_ACQUISITION_KEYWORDS = (
    *("Modality", "Manufacturer", "ManufacturerModelName", "ConvolutionKernel", "SliceThickness"),
    *("ViewPosition", "PhotometricInterpretation", "BitsStored"),
)


class DicomHeader(NamedTuple):
    """The header values that decide which rows a file yields.

    `ids` are those of the patient, the study and the instance, with "" for a missing one.
    `exclusion_reason` names the type of a non-image object. `geometry` is the position followed by
    the orientation.
    """

    ids: tuple[str, str, str]
    series: str
    modality: str
    exclusion_reason: str | None
    is_slide: bool
    is_screenshot: bool
    is_secondary_capture: bool
    frame_count: int
    instance_number: float
    geometry: tuple[float, ...]
    acquisition: Acquisition


def read_dicom_header(file: str) -> DicomHeader:
    from pydicom.filereader import read_partial

    with open(file, "rb") as stream:
        head = stream.read(_TYPICAL_HEADER_BYTES)
        if parsed := parse_uncompressed_elements(head, _TAGS, _FRAME_COUNT + 1):
            dataset = build_dataset(parsed[0])
        else:
            stream.seek(0)
            dataset = read_partial(stream, _is_past_frame_count, force=True, specific_tags=[*_TAGS])

    texts = dict.fromkeys(_TAGS, "")
    texts.update((int(element.tag), _decode_text(element.value)) for element in dataset.values())
    image_type = texts[_IMAGE_TYPE].upper()
    image_type_values = set(image_type.split("\\"))
    modality = texts[_MODALITY].upper()
    geometry = (*_parse_numbers(texts[_POSITION]), *_parse_numbers(texts[_ORIENTATION]))
    is_slide = texts[_SOP_CLASS] == _SLIDE_CLASS
    is_secondary_capture = _SECONDARY_CAPTURE_CLASS.fullmatch(texts[_SOP_CLASS]) is not None

    exclusion_reason = _NON_IMAGE_MODALITIES.get(modality)
    if image_type_values & {"LOCALIZER", "SCOUT"}:
        exclusion_reason = "localizer"
    if is_slide and image_type_values & {"LABEL", "OVERVIEW", "THUMBNAIL", "LOCALIZER"}:
        exclusion_reason = "slide label or overview"
    # Ultrasound images are screenshots by nature.
    is_screenshot = (
        modality != "US"
        and (is_secondary_capture or "SECONDARY" in image_type_values or not geometry)
        and bool(
            _SCREENSHOT_TYPE.search(image_type)
            or _SCREENSHOT_DESCRIPTION.search(texts[_SERIES_DESCRIPTION])
        )
    )
    return DicomHeader(
        ids=(str(dataset.get("PatientID") or "").strip(), texts[_STUDY], texts[_SOP_INSTANCE]),
        series=texts[_SERIES],
        modality=modality,
        exclusion_reason=exclusion_reason,
        is_slide=is_slide,
        is_screenshot=is_screenshot,
        is_secondary_capture=is_secondary_capture,
        frame_count=int(max([1, *_parse_numbers(texts[_FRAME_COUNT])])),
        instance_number=sum(_parse_numbers(texts[_INSTANCE_NUMBER])),
        geometry=geometry,
        acquisition=Acquisition(
            tuple(texts[tag] for tag in _DIMENSION_TAGS), tuple(texts[tag] for tag in _COUNTER_TAGS)
        ),
    )


def _is_past_frame_count(tag: int, vr: str | None, length: int) -> bool:
    # pydicom's comparison of tags costs more than reading them.
    return int(tag) > _FRAME_COUNT


def _parse_numbers(text: str) -> list[float]:
    with suppress(ValueError):
        return [float(value) for value in text.split("\\")]
    return []


def _decode_text(value: object) -> str:
    """Decode a raw value directly: pydicom's validated conversion takes ten times as long."""
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value or "")).strip(" \0")


def _get_text(dataset: Dataset, tag: int) -> str:
    return _decode_text(getattr(dataset.get_item(tag), "value", None))


def is_slide_part(dataset: Dataset) -> bool:
    return _get_text(dataset, _SOP_CLASS) == _SLIDE_CLASS


def describe_dicom(stream: BinaryIO) -> tuple[int, int, str]:
    """Return the width, the height and a description of the scanner and its settings."""
    import pydicom

    dataset = pydicom.dcmread(stream, stop_before_pixels=True, force=True)
    settings = [dataset.get(keyword) for keyword in _ACQUISITION_KEYWORDS]
    if window := get_header_window(dataset):
        # One significant digit, since a radiograph's window may differ for every image.
        centre, width = (float(f"{value:.1g}") for value in window)
        settings.append(f"window {centre:g},{width:g}")
    return *get_frame_size(dataset), ", ".join(str(setting) for setting in settings if setting)


def find_most_common_ct_window(files: Iterable[str]) -> str | None:
    """Return the most common window in the CT headers of `files`. The widest wins a tie."""
    counts: Counter[tuple[float, float]] = Counter()
    for file in files:
        # Extraction reports an unreadable file.
        with suppress(BadImageError), translate_read_errors(file):
            import pydicom

            dataset = pydicom.dcmread(file, stop_before_pixels=True, force=True)
            if is_in_hounsfield_units(dataset):
                window = get_header_window(dataset)
                counts[window if window and window[1] > 1 else parse_window(AIR_TO_BONE)] += 1
    if not counts:
        return None
    centre, width = max(counts, key=lambda window: (counts[window], window[::-1]))
    return f"{centre:g},{width:g}"


def is_in_hounsfield_units(dataset: Dataset) -> bool:
    """Return whether `dataset` is CT of more than 8 bits. 8-bit CT is already windowed."""
    return _get_text(dataset, _MODALITY) == "CT" and dataset.get("BitsStored", 0) > 8


def get_header_window(dataset: Dataset, frame: int = 0) -> tuple[float, float] | None:
    """Return the centre and width of the first window of `frame`, if it has a valid one."""
    group = get_functional_group(dataset, "FrameVOILUTSequence", frame)
    centre = get_number(group, "WindowCenter")
    width = get_number(group, "WindowWidth")
    return (centre, width) if centre is not None and width is not None and width > 0 else None


def get_frame_size(dataset: Dataset) -> tuple[int, int]:
    if not dataset.get("Rows"):
        raise UnsupportedImageError(
            "is a DICOM file with no image: it is truncated, or is a report or a plan"
        )
    width, height = dataset.Columns, dataset.Rows
    check_size(width, height)
    return width, height


def get_functional_group(dataset: Dataset, name: str, frame: int) -> Dataset:
    """Return the per-frame or shared group `name` of enhanced DICOM, or else `dataset` itself."""
    for tag, index in ((_PER_FRAME_GROUPS, frame), (_SHARED_GROUPS, 0)):
        items = dataset[tag].value if tag in dataset else ()
        if index < len(items) and (group := items[index].get(name)):
            return group[0]
    return dataset


def get_number(dataset: Dataset, keyword: str) -> float | None:
    """Return the first value of the numeric element `keyword`, if it has one."""
    value = dataset.get(keyword)
    if value is None or value == "":
        return None
    return float(value if isinstance(value, int | float) else np.ravel(value)[0])
