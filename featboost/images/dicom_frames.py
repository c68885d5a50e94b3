"""Multi-frame DICOM files as volumes."""

import io
import os
import struct
import threading
from collections import defaultdict
from itertools import chain
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from featboost.config import PixelOptions
from featboost.images.acquisitions import Acquisition, split_acquisitions
from featboost.images.arrays import Pixels
from featboost.images.dicom import NO_PIXEL_DATA, render_frame
from featboost.images.dicom_decoder import decode_frame, get_transfer_syntax
from featboost.images.dicom_headers import get_frame_size, get_functional_group
from featboost.images.formats import UnsupportedImageError, check_slice_count
from featboost.images.orientation import compute_slice_normal
from featboost.images.profiles import DecoderProfile

if TYPE_CHECKING:
    from pydicom import Dataset

_PIXEL_KEYWORDS = {0x10: "PixelData", 0x08: "FloatPixelData", 0x09: "DoubleFloatPixelData"}
# The functional group and the keyword of each value of an `Acquisition`.
_DIMENSIONS = (
    ("FrameContentSequence", "StackID"),
    ("FrameContentSequence", "TemporalPositionIndex"),
    ("MREchoSequence", "EffectiveEchoTime"),
    ("MRImageFrameTypeSequence", "FrameType"),
    ("MRImageFrameTypeSequence", "ComplexImageComponent"),
    ("MRDiffusionSequence", "DiffusionBValue"),
)
_COUNTERS = (
    ("FrameContentSequence", "FrameAcquisitionNumber"),
    ("CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime"),
    ("FrameContentSequence", "FrameAcquisitionDateTime"),
)


class MultiFrameDicom:
    """A `VolumeFile` that reads only the requested frame."""

    def __init__(self, file: str, profile: DecoderProfile) -> None:
        import pydicom
        from pydicom.pixels import as_pixel_options

        self._file = file
        self._inflated = None
        with open(file, "rb") as stream:
            self._dataset = pydicom.dcmread(stream, stop_before_pixels=True, force=True)
            self.size = get_frame_size(self._dataset)
            self._syntax = get_transfer_syntax(self._dataset)
            self._frame_count = int(self._dataset.NumberOfFrames)
            check_slice_count(self._frame_count)
            self._options = as_pixel_options(self._dataset, pixel_keyword="PixelData")
            if self._syntax.is_transfer_syntax and self._syntax.is_deflated:
                self._inflated = pydicom.dcmread(file).PixelData
            else:
                self._locate_pixel_data(stream)
        volumes = self._split_frames() if profile.splits_acquisitions else [self._sort_frames()]
        self.slice_counts = list(map(len, volumes))
        self._order = list(chain(*volumes))
        # pydicom converts header values in place on first access.
        self._lock = threading.Lock()

    def read_slice(self, index: int, options: PixelOptions) -> Pixels:
        frame = self._order[index]
        with io.BytesIO(self._inflated) if self._inflated else open(self._file, "rb") as stream:
            stream.seek(0 if self._inflated else self._pixel_offset)
            stored = decode_frame(self._syntax, stream, frame, self._options)
        with self._lock:
            return render_frame(stored, self._dataset, options, frame)

    def _locate_pixel_data(self, stream: BinaryIO) -> None:
        from pydicom import encaps

        is_implicit, is_little_endian = self._dataset.original_encoding
        head = stream.read(8 if is_implicit else 12)
        if len(head) < 8:
            raise UnsupportedImageError(NO_PIXEL_DATA)
        self._pixel_offset = stream.tell()
        element = struct.unpack_from("<H" if is_little_endian else ">H", head, 2)[0]
        self._options["pixel_keyword"] = _PIXEL_KEYWORDS[element]
        self._options["pixel_vr"] = "OW" if head[4:6] == b"OW" else "OB"
        if self._syntax.is_transfer_syntax and self._syntax.is_encapsulated:
            # Without an offset table, pydicom would search for every frame from the first.
            has_table = encaps.parse_basic_offsets(stream)
            first_offset = stream.tell()
            fragment_count, starts = encaps.parse_fragments(stream)
            if fragment_count == self._frame_count and not has_table:
                lengths: list[int] = []
                for start in starts:
                    stream.seek(start + 4)
                    lengths += struct.unpack("<I", stream.read(4))
                offsets = [start - first_offset for start in starts]
                self._options["extended_offsets"] = offsets, lengths
        elif self._frame_count * self.size[0] * self.size[1] > 8 * os.path.getsize(self._file):
            raise EOFError

    def _sort_frames(self) -> list[int]:
        frames = list(range(self._frame_count))
        depths = self._compute_depths(frames)
        return frames if depths is None else np.argsort(depths, kind="stable").tolist()

    def _split_frames(self) -> list[list[int]]:
        stacks = defaultdict(list)
        for frame in range(self._frame_count):
            stacks[tuple(np.round(self._get_orientation(frame), 2))].append(frame)
        # The frames of a rotational or freehand sweep each have their own orientation.
        if min(map(len, stacks.values())) == 1:
            return [self._sort_frames()]
        return [volume for frames in stacks.values() for volume in self._split_stack(frames)]

    def _split_stack(self, frames: list[int]) -> list[list[int]]:
        depths = self._compute_depths(frames)
        if depths is None:
            contents = (self._get_group("FrameContentSequence", frame) for frame in frames)
            depths = [content.get("InStackPositionNumber") or 0 for content in contents]

        def get_acquisition(index: int) -> Acquisition:
            dimensions, counters = (
                tuple(str(self._get_group(group, frames[index]).get(key)) for group, key in fields)
                for fields in (_DIMENSIONS, _COUNTERS)
            )
            return Acquisition(dimensions, counters)

        volumes = split_acquisitions(np.round(depths, 3).tolist(), get_acquisition)
        return [[frames[index] for index in volume] for volume in volumes]

    def _compute_depths(self, frames: list[int]) -> list[float] | None:
        """Return each frame's position along the first frame's normal, if all state one."""
        orientation = self._get_orientation(frames[0])
        planes = (self._get_group("PlanePositionSequence", frame) for frame in frames)
        positions = [plane.get("ImagePositionPatient") for plane in planes]
        if not (orientation and all(positions)):
            return None
        normal = compute_slice_normal(orientation[:3], orientation[3:])
        return (np.array(positions, float) @ normal).tolist()

    def _get_orientation(self, frame: int) -> list[float]:
        plane = self._get_group("PlaneOrientationSequence", frame)
        return list(map(float, plane.get("ImageOrientationPatient") or ()))

    def _get_group(self, name: str, frame: int) -> Dataset:
        return get_functional_group(self._dataset, name, frame)
