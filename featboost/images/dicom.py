"""Rendering of DICOM frames, as a viewer displays them."""

import io
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from featboost.config import PixelOptions
from featboost.errors import Option
from featboost.images.arrays import (
    AIR_TO_BONE,
    CT_WINDOWS,
    Pixels,
    compute_value_range,
    compute_window_bounds,
    convert_to_uint8,
    parse_window,
    rescale_intensity,
)
from featboost.images.dicom_decoder import decode_stored_values
from featboost.images.dicom_headers import (
    get_frame_size,
    get_functional_group,
    get_header_window,
    get_number,
    is_in_hounsfield_units,
    is_slide_part,
)
from featboost.images.dicom_parser import (
    PIXEL_DATA,
    build_cached_dataset,
    parse_uncompressed_elements,
)
from featboost.images.formats import SlideInputError, UnsupportedImageError, VolumeInputError
from featboost.images.orientation import apply_radiological_view
from featboost.images.profiles import DecoderProfile, get_decoder_profile

if TYPE_CHECKING:
    from pydicom import Dataset

NO_PIXEL_DATA = "is a DICOM header with no pixels: it is truncated, or they were removed"

_PIXEL_DATA_TAGS = (PIXEL_DATA, 0x7FE00008, 0x7FE00009)
# The image pixel group, without each slice's own minimum and maximum, and a few other tags.
_DISPLAY_TAGS = {*range(0x00280002, 0x00283011)} - {0x00280106, 0x00280107}
_DISPLAY_TAGS |= {0x00080016, 0x00080060, 0x00200037, 0x20500020, 0x52009229, 0x52009230}


def decode_dicom(data: bytes, size: int, options: PixelOptions, is_slice: bool = False) -> Pixels:
    """Decode a single-frame file. With `is_slice`, it is rendered as part of a volume."""
    import pydicom

    parsed = parse_uncompressed_elements(data, _DISPLAY_TAGS, PIXEL_DATA)
    pixel_bytes = parsed[1] if parsed else None
    if parsed and pixel_bytes:
        dataset = build_cached_dataset(parsed[0])
    else:
        dataset = pydicom.dcmread(io.BytesIO(data), force=True)
    if is_slide_part(dataset) and get_decoder_profile(options.decoder).groups_dicom_files:
        raise SlideInputError
    get_frame_size(dataset)
    if (frame_count := int(get_number(dataset, "NumberOfFrames") or 1)) > 1:
        raise VolumeInputError(f"{frame_count:,} frames")
    if not (pixel_bytes or any(tag in dataset for tag in _PIXEL_DATA_TAGS)):
        raise UnsupportedImageError(NO_PIXEL_DATA)
    stored = decode_stored_values(dataset, pixel_bytes)
    return render_frame(stored, dataset, options, 0 if is_slice else None)


def render_frame(
    stored: NDArray[Any], dataset: Dataset, options: PixelOptions, frame: int | None
) -> Pixels:
    """Convert `stored` values to 8 bits. A `frame` of a volume is also reoriented."""
    from pydicom.pixels import apply_color_lut

    photometric = dataset.PhotometricInterpretation
    if photometric == "PALETTE COLOR":
        # A palette has 8-bit or 16-bit entries, whatever the study's bit depth.
        pixels = convert_to_uint8(apply_color_lut(stored, dataset), PixelOptions(decoder=2))
    elif stored.ndim == 3:
        pixels = rescale_intensity(stored, 0, 2**dataset.BitsStored - 1)
    else:
        pixels = _render_greyscale(stored, dataset, options, frame)
        has_inverse_shape = (
            get_decoder_profile(options.decoder).applies_display_tags
            and dataset.get("PresentationLUTShape") == "INVERSE"
        )
        # MONOCHROME1 requires the INVERSE shape, and together they mean one inversion.
        if photometric == "MONOCHROME1" or has_inverse_shape:
            pixels = 255 - pixels
    if frame is None:
        return pixels
    plane = get_functional_group(dataset, "PlaneOrientationSequence", frame)
    directions = np.array(plane.get("ImageOrientationPatient") or (), float)
    return (
        apply_radiological_view(pixels, directions[:3], directions[3:])
        if directions.size == 6
        else pixels
    )


def _render_greyscale(
    stored: NDArray[Any], dataset: Dataset, options: PixelOptions, frame: int | None
) -> Pixels:
    """Apply the first of: the given window, the study's CT window, the file's VOI, the value range.

    The VOI of a volume is ignored, so that the volume renders the same in every format.
    """
    from pydicom.pixels import apply_modality_lut, apply_voi_lut

    profile = get_decoder_profile(options.decoder)
    if dataset.get("ModalityLUTSequence"):
        stored = apply_modality_lut(stored, dataset)
        slope, intercept = 1.0, 0.0
    else:
        rescale = get_functional_group(dataset, "PixelValueTransformationSequence", frame or 0)
        slope = get_number(rescale, "RescaleSlope") or 1.0
        intercept = get_number(rescale, "RescaleIntercept") or 0.0

    window = options.window
    if window is None and profile.applies_study_ct_window and is_in_hounsfield_units(dataset):
        # Header windows differ by site and protocol, and can leak the label.
        window = options.ct_window or AIR_TO_BONE
    if window is not None:
        if window in CT_WINDOWS and dataset.get("Modality") != "CT":
            raise UnsupportedImageError(
                f"is not CT, so the {window} window does not apply: "
                f"omit {Option('window')}, or set it to CENTRE,WIDTH"
            )
        black, white = compute_window_bounds(*parse_window(window))
    elif frame is None and (voi := _get_header_voi(dataset, profile)):
        centre, width, function = voi
        if function == "SIGMOID":
            levels = np.tanh(2 * (stored * slope + intercept - centre) / width)
            return rescale_intensity(levels, -1, 1)
        black, white = compute_window_bounds(centre, width)
        if function == "LINEAR_EXACT":
            white += 1
    elif frame is None and (tables := dataset.get("VOILUTSequence")):
        levels = apply_voi_lut((stored * slope + intercept).astype(np.int32), dataset)
        return rescale_intensity(levels, 0, 2 ** tables[0].LUTDescriptor[2] - 1)
    elif stored.dtype == np.uint8 and dataset.BitsStored == 8:
        return stored
    else:
        bounds = compute_value_range(_replace_padding(stored, dataset, profile), options)
        black, white = sorted(float(bound) * slope + intercept for bound in bounds)
    # Converting the window to stored values avoids a floating-point pass over the image.
    return rescale_intensity(stored, (black - intercept) / slope, (white - intercept) / slope)


def _get_header_voi(dataset: Dataset, profile: DecoderProfile) -> tuple[float, float, str] | None:
    """Return the file's window centre, width and function. A linear window must be wider than 1."""
    window = get_header_window(dataset)
    function = get_functional_group(dataset, "FrameVOILUTSequence", 0).get("VOILUTFunction")
    if not function or not (profile.applies_display_tags or function == "SIGMOID"):
        function = "LINEAR"
    min_width = 0 if function != "LINEAR" and profile.applies_display_tags else 1
    return (*window, function) if window and window[1] > min_width else None


def _replace_padding(
    stored: NDArray[Any], dataset: Dataset, profile: DecoderProfile
) -> NDArray[Any]:
    """Replace the padding outside the field of view, which is far from any tissue, by the median."""
    padding = dataset.get("PixelPaddingValue")
    if not isinstance(padding, int):
        return stored
    bounds = [padding]
    if profile.applies_display_tags:
        if isinstance(limit := dataset.get("PixelPaddingRangeLimit"), int):
            bounds.append(limit)
        if stored.dtype.kind == "i":
            # Many files write a negative value as unsigned.
            bounds = [bound - 2**16 if bound >= 2**15 else bound for bound in bounds]
    is_valid = (stored < min(bounds)) | (stored > max(bounds))
    return np.where(is_valid, stored, np.median(stored[is_valid])) if is_valid.any() else stored
