"""The attributes that carry a slide's patient and group through `export` and `import`."""

from collections.abc import Mapping
from dataclasses import replace

import msgspec
import numpy as np

from featboost.samples.table import STATED_SOURCES, GroupIdSource, Samples
from featboost.store.feature_files import decode_attribute

_IDENTITY_ATTRIBUTE = "featboost_identity"
# `import` infers the ids of the other sources from the file's name again.
_EXPORTED_SOURCES = (
    GroupIdSource.DICOM,
    GroupIdSource.DICOM_NORMALIZED,
    GroupIdSource.DICOM_FILES,
    GroupIdSource.DIRECTORY,
    GroupIdSource.RECORDED_LINKS,
)


class SlideIdentity(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What an exported file records about its slide, as one JSON attribute.

    Attributes
    ----------
    ids : dict
        The slide's id from each source.
    group_name : str
        Its group in the exported tables. That can be another patient's id, or a slide's name.
    key_fingerprint : str
        Identifies the key of the DICOM pseudonyms in `ids`.
    seen : bool
        Whether the extractor's weights were trained on it.
    """

    ids: dict[GroupIdSource, str] = {}
    group_name: str = ""
    key_fingerprint: str = ""
    seen: bool = False

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, object]) -> SlideIdentity:
        """Read a file's HDF5 attributes. Other tools' files give an empty identity."""
        if text := decode_attribute(attributes.get(_IDENTITY_ATTRIBUTE)):
            return msgspec.json.decode(text, type=cls)
        # Exports of format version 2 have separate attributes.
        ids = {
            GroupIdSource.MANIFEST: decode_attribute(attributes.get("featboost_patient")),
            GroupIdSource.RECORDED_LINKS: decode_attribute(attributes.get("featboost_group")),
        }
        return cls(ids=ids, seen=bool(attributes.get("featboost_seen")))

    def to_attributes(self) -> dict[str, str]:
        return {_IDENTITY_ATTRIBUTE: msgspec.json.encode(self).decode()}

    def apply_to_rows(self, slide: Samples) -> Samples:
        """Return the rows of one slide with this identity."""
        for source, value in self.ids.items():
            slide = slide.assign_ids(source, [value] * len(slide))
        slide = replace(slide, seen=np.full(len(slide), self.seen))
        return slide.update_schema(key_fingerprint=self.key_fingerprint)


def list_slide_identities(slides: Samples, group_names: list[str]) -> list[SlideIdentity]:
    """Return the identity of each row of `slides`, whose links must have been recorded."""
    columns = {source: slides.ids[source] for source in _EXPORTED_SOURCES if source in slides.ids}
    # A pattern is not exported, so its ids become stated ones. So do ids from names that have
    # precedence, since the exported name of a DICOM series or a prefixed slide can lose them.
    name_ids = slides.get_preferred_ids([GroupIdSource.NAME])
    name_ids = np.where(slides.get_preferred_ids([GroupIdSource.DICOM]) == "", name_ids, "")
    stated_ids = slides.get_preferred_ids(STATED_SOURCES)
    columns[GroupIdSource.MANIFEST] = np.where(stated_ids == "", name_ids, stated_ids)
    return [
        SlideIdentity(
            ids={source: column[row] for source, column in columns.items() if column[row]},
            group_name=group_name,
            key_fingerprint=slides.schema.key_fingerprint,
            seen=bool(slides.seen[row]),
        )
        for row, group_name in enumerate(group_names)
    ]
