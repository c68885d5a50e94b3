"""Reads uploaded volumes and DICOM series. Their readers need files, so these uploads are spooled."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from featboost.config import DataOptions
from featboost.errors import FeatboostError
from featboost.extraction.cohort_scale import adapt_extractors
from featboost.extraction.extractor import build_bad_files_error
from featboost.images import Pixels, read_pixels
from featboost.images.formats import (
    DICOM_SUFFIXES,
    HEAD_BYTES,
    MGH_SUFFIXES,
    NIFTI_SUFFIXES,
    detect_format,
)
from featboost.model import Model
from featboost.model.embedding import embed_rows
from featboost.report.formatting import format_instance_names
from featboost.samples import Samples, find_samples
from featboost.serve.uploads import Upload
from featboost.store import Features
from featboost.system import discard_progress

# The other volume formats have headers that can name any file on the server.
_SELF_CONTAINED_SUFFIXES = NIFTI_SUFFIXES + MGH_SUFFIXES
_SUFFIXES_BY_FORMAT = {"DICOM": DICOM_SUFFIXES, "JPEG": (".jpg", ".jpeg"), "PNG": (".png",)}
# In UTF-8, this many characters always fit in a file name.
_MAX_NAME_LENGTH = 50


@dataclass(frozen=True, eq=False)
class EmbeddedVolumes:
    """The slices of an upload, valid while its files exist. `upload_names` is keyed by their paths."""

    model: Model
    instances: Samples
    features: Features
    upload_names: dict[str, str]

    @property
    def volume_names(self) -> list[str]:
        """The uploaded name of each volume, or of a series' first slice."""
        return [
            self.upload_names[path] for path in self.instances.paths[self.instances.file_starts]
        ]

    def read_instance(self, row: int) -> tuple[str, Pixels]:
        """Return a slice's name and the network's input."""
        instance = self.instances.subset([row])
        path = instance.paths[0]
        (name,) = format_instance_names(instance)
        extractor = self.model.extractors[0]
        pixels, _ = read_pixels(
            instance.get_file_path(0), extractor.size, extractor.pixels, instance.get_locations()[0]
        )
        return name.replace(path, self.upload_names[path], 1), pixels


def has_volumes(upload: Upload) -> bool:
    return any(
        name.lower().endswith(_SELF_CONTAINED_SUFFIXES)
        or detect_format(content[:HEAD_BYTES]) == "DICOM"
        for name, content in zip(upload.names, upload.contents, strict=True)
    )


@contextmanager
def embed_volumes(model: Model, upload: Upload) -> Iterator[EmbeddedVolumes]:
    """Find and embed the slices as `predict` does, in a private directory that is then deleted."""
    with TemporaryDirectory(prefix="featboost-upload-") as directory:
        upload_names = _write_files(upload, Path(directory))
        try:
            instances = find_samples(
                directory,
                DataOptions(),
                model.card.extractors[0].pixels,
                ids=False,
                needs_labels=False,
                columns=(),
            )
            extractors = adapt_extractors(model.extractors, instances)
            embedded = embed_rows(
                instances, extractors, np.arange(len(instances)), discard_progress
            )
            if embedded.failures:
                raise build_bad_files_error(embedded.failures, "Replace {them}.")
        except FeatboostError as error:
            message = str(error).replace(directory + os.sep, "").replace(directory, "The upload")
            raise FeatboostError(message) from error
        yield EmbeddedVolumes(model, instances, embedded.features, upload_names)


def _write_files(upload: Upload, directory: Path) -> dict[str, str]:
    """Write the files, and return their uploaded names by their names in `directory`."""
    upload_names: dict[str, str] = {}
    for index, (name, content) in enumerate(zip(upload.names, upload.contents, strict=True)):
        # The base name is retained, since it can mark a file as a mask.
        file_name = re.sub(r"[^\w.-]", "_", re.split(r"[/\\]", name)[-1])
        file_name = file_name[-_MAX_NAME_LENGTH:].lstrip(".")
        if not file_name.lower().endswith(_SELF_CONTAINED_SUFFIXES):
            suffixes = _SUFFIXES_BY_FORMAT.get(detect_format(content[:HEAD_BYTES]) or "")
            if suffixes is None:
                raise FeatboostError(
                    f"{name} cannot be uploaded with volumes: it is not DICOM, NIfTI, MGZ, JPEG or "
                    "PNG.\nRemove it, or use `featboost predict`."
                )
            if not file_name.lower().endswith(suffixes):
                file_name += suffixes[0]
        while (directory / file_name).exists():
            file_name = f"{index}-{file_name}"
        (directory / file_name).write_bytes(content)
        upload_names[file_name] = name
    return upload_names
