"""The behaviour of each decoder version.

A change to the pixels or the rows that a file yields needs a new version. Stores and models record
their version, and are always read with it.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class DecoderProfile:
    """The rules by which one decoder version converts files to rows and pixels.

    Attributes
    ----------
    ignores_outlier_pixels
        Dead and hot pixels do not affect the intensity range.
    whitens_transparency
        Fully transparent pixels are white.
    applies_study_ct_window
        All CT images share one window, whatever their headers state.
    applies_display_tags
        DICOM's presentation shape, exact linear windows and padding ranges apply.
    groups_dicom_files
        DICOM series are volumes, DICOM pyramids are slides, and non-image objects are excluded.
    detects_flat_slides
        A large TIFF without a pyramid is a slide.
    rejects_coarse_slides
        A slide that would be upsampled more than 1.5 times is an error.
    estimates_slide_background
        Tissue is detected relative to the slide's own background colour.
    uses_study_intensity
        Bit depth and modality come from the study, not from each file.
    splits_acquisitions
        Echoes, phases and time points are separate volumes.
    excludes_screenshots
        DICOM screenshots, such as dose reports, are excluded.
    detects_slides_by_content
        A scanner's TIFF is a slide even if its first page is a label.
    converts_ycbcr
        YCbCr components in JPEG 2000 TIFF and lossless JPEG are converted to RGB.
    excludes_artifacts
        A slide's pen-marked and blurred tiles are excluded.
    """

    ignores_outlier_pixels: bool = False
    whitens_transparency: bool = False
    applies_study_ct_window: bool = False
    applies_display_tags: bool = False
    groups_dicom_files: bool = False
    detects_flat_slides: bool = False
    rejects_coarse_slides: bool = False
    estimates_slide_background: bool = False
    uses_study_intensity: bool = False
    splits_acquisitions: bool = False
    excludes_screenshots: bool = False
    detects_slides_by_content: bool = False
    converts_ycbcr: bool = False
    excludes_artifacts: bool = False


_VERSION_1 = DecoderProfile()
_VERSION_2 = replace(
    _VERSION_1,
    ignores_outlier_pixels=True,
    whitens_transparency=True,
    applies_study_ct_window=True,
    applies_display_tags=True,
    groups_dicom_files=True,
    detects_flat_slides=True,
    rejects_coarse_slides=True,
    estimates_slide_background=True,
)
_VERSION_3 = replace(
    _VERSION_2,
    uses_study_intensity=True,
    splits_acquisitions=True,
    excludes_screenshots=True,
    detects_slides_by_content=True,
    converts_ycbcr=True,
    excludes_artifacts=True,
)
_PROFILES = {1: _VERSION_1, 2: _VERSION_2, 3: _VERSION_3}
LATEST_DECODER = max(_PROFILES)


def get_decoder_profile(version: int) -> DecoderProfile:
    """Return the profile of the decoder `version`, as in `PixelOptions.decoder`."""
    return _PROFILES[version]
