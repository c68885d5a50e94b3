"""Grouping of DICOM files into volumes and slides. `headers` map a row to its file's header."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from featboost.images.acquisitions import Acquisition, split_acquisitions
from featboost.images.dicom_headers import DicomHeader
from featboost.images.orientation import compute_slice_normal
from featboost.images.profiles import DecoderProfile
from featboost.samples.table import Samples

# Beside their own slices, these scanners write reports and viewer pages as secondary captures.
_TOMOGRAPHIC_MODALITIES = {"CT", "MR", "PT"}


def find_non_images(headers: Mapping[int, DicomHeader], profile: DecoderProfile) -> dict[int, str]:
    """Return the type of each object that is not an image to classify."""
    scanned_studies = {
        header.ids[1]
        for header in headers.values()
        if header.modality in _TOMOGRAPHIC_MODALITIES and not header.is_secondary_capture
    } - {""}
    reasons = {}
    for row, header in headers.items():
        is_capture_of_scan = (
            header.is_secondary_capture
            and not header.geometry
            and header.modality in {*_TOMOGRAPHIC_MODALITIES, "OT", "SC"}
            and header.ids[1] in scanned_studies
        )
        if header.exclusion_reason:
            reasons[row] = header.exclusion_reason
        elif profile.excludes_screenshots and (header.is_screenshot or is_capture_of_scan):
            reasons[row] = "screenshot or dose report"
    return reasons


def group_slide_levels(samples: Samples, headers: Mapping[int, DicomHeader]) -> list[list[int]]:
    """Return the rows of each slide's pyramid levels, largest first."""
    slides = defaultdict(list)
    for row, header in headers.items():
        if header.is_slide:
            slides[posixpath.dirname(samples.paths[row]), header.series].append(row)
    return [sorted(rows, key=lambda row: -headers[row].frame_count) for rows in slides.values()]


def group_series(
    samples: Samples, headers: Mapping[int, DicomHeader], profile: DecoderProfile
) -> list[list[list[int]]]:
    """Return, for each series of parallel slices, the rows of its volumes in anatomical order.

    Slices that differ in label or split, or that all have one position, are not a volume.
    """
    stacks = defaultdict(list)
    for row, header in headers.items():
        is_slice = header.frame_count == 1 and len(header.geometry) == 9 and not header.is_slide
        if header.series and is_slice:
            orientation = np.round(header.geometry[3:], 2).tolist()
            stacks[header.ids[0], header.series, *orientation].append(row)
    series = (_split_stack(samples, headers, rows, profile) for rows in stacks.values())
    return [volumes for volumes in series if volumes]


def _split_stack(
    samples: Samples, headers: Mapping[int, DicomHeader], rows: list[int], profile: DecoderProfile
) -> list[list[int]]:
    orientation = headers[rows[0]].geometry[3:]
    rows = sorted(rows, key=lambda row: headers[row].instance_number)
    positions = np.array([headers[row].geometry[:3] for row in rows])
    depths = (positions @ compute_slice_normal(orientation[:3], orientation[3:])).round(3).tolist()
    if len(set(depths)) == 1:
        return []

    def get_acquisition(index: int) -> Acquisition:
        dimensions, counters = headers[rows[index]].acquisition
        # The directory separates two copies of one series.
        return Acquisition(dimensions, (posixpath.dirname(samples.paths[rows[index]]), *counters))

    if profile.splits_acquisitions:
        parts = split_acquisitions(depths, get_acquisition)
    else:
        parts = [np.argsort(depths, kind="stable").tolist()]
    volumes = []
    for part in parts:
        part_rows = [rows[index] for index in part]
        if len(set(zip(samples.labels[part_rows], samples.splits[part_rows], strict=True))) == 1:
            volumes.append(part_rows)
    return volumes


def make_volume_names(samples: Samples, volumes: Sequence[list[int]]) -> list[str]:
    """Name each volume after its directory or, if that contains several, after its first file."""
    first_paths = [samples.paths[rows[0]] for rows in volumes]
    directories = list(map(posixpath.dirname, first_paths))
    volume_counts = Counter(directories)
    return [
        directory if directory and volume_counts[directory] == 1 else path
        for directory, path in zip(directories, first_paths, strict=True)
    ]
