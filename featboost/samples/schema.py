"""`StudySchema`: the facts about a study that are inferred once and reused by later commands."""

from collections.abc import Sequence
from typing import Literal, Self

from msgspec import Struct, structs

from featboost.config import PixelOptions, TargetName
from featboost.errors import format_list
from featboost.images import describe_intensity

# Stores and models of format versions 1 and 2 do not record where their labels came from.
type LabelSource = Literal["unrecorded", "none", "directories", "column", "regions"]

_ID_SOURCE_NAMES = {
    "dicom": "DICOM PatientID",
    "name": "file names",
    "folder": "directory names",
    "name-part": "file names",
}


class TableSet(Struct, frozen=True, kw_only=True):
    """Tables that were joined to the samples, with what is needed to read them again.

    `digests` maps each table's absolute path to the hash of its content. `root` is the directory
    that the samples' paths were relative to.
    """

    digests: dict[str, str]
    root: str
    path_column: str | None = None
    group_column: str | None = None
    sheet: str | None = None


class StudySchema(Struct, frozen=True, kw_only=True):
    """The columns of a study and their roles, its id sources, its label coding and its scales.

    Stores and models hold it, and a model's schema is reapplied to every later cohort.

    Attributes
    ----------
    label_source, label_column
        Where the labels come from. "a|b" is column a, or b where a is missing.
    path_column, group_column, sheet
        The headers of the file and patient columns, and the worksheet that holds them.
    group_pattern, filename_patterns
        The option as it was given, and the patterns that were inferred without it.
    id_sources
        The `GroupIdSource` values that gave patient ids, in order of precedence.
    target, bags, classes, label_map, unit
        What is predicted, for which kind of bag, and under which names.
    unmapped_classes
        The class names before `label_map`, if there is one.
    event_column, censor_column
        The event coding of a survival target. At most one is set.
    covariates, subgroups, site_column, fold_column
        The other columns that the run uses.
    table_sets
        The tables from which further columns can be read. A model holds none.
    pixels, has_slide_scale
        The intensity scale and the slide scale, and whether the latter is known for these images.
    has_annotated_regions
        Whether the tiles are restricted to GeoJSON regions.
    key_fingerprint
        Identifies the secret key of the DICOM pseudonyms, or is empty if there are none.

    Examples
    --------
    >>> describe_schema(StudySchema(label_source="column", label_column="grade"))[0]
    ('Label source', "column 'grade'")
    """

    label_source: LabelSource = "unrecorded"
    label_column: str | None = None
    path_column: str | None = None
    group_column: str | None = None
    sheet: str | None = None
    group_pattern: str | None = None
    filename_patterns: tuple[str, ...] = ()
    id_sources: tuple[str, ...] = ()
    target: TargetName | None = None
    bags: Literal["slide", "group"] = "slide"
    classes: tuple[str, ...] = ()
    label_map: dict[str, str] = {}
    unmapped_classes: tuple[str, ...] = ()
    unit: str | None = None
    event_column: str | None = None
    censor_column: str | None = None
    covariates: tuple[str, ...] = ()
    subgroups: tuple[str, ...] = ()
    site_column: str | None = None
    fold_column: str | None = None
    table_sets: tuple[TableSet, ...] = ()
    pixels: PixelOptions | None = None
    has_slide_scale: bool = False
    has_annotated_regions: bool = False
    key_fingerprint: str = ""

    def to_model_schema(self) -> Self:
        """Return this schema without the paths of its tables, since models are shared."""
        return structs.replace(self, table_sets=())


def merge_schemas(schemas: Sequence[StudySchema]) -> StudySchema:
    """Return the schema of concatenated samples: the first, with the tables and ids of all."""
    table_sets: list[TableSet] = []
    for schema in schemas:
        table_sets += [table_set for table_set in schema.table_sets if table_set not in table_sets]
    patterns = (pattern for schema in schemas for pattern in schema.filename_patterns)
    id_sources = (source for schema in schemas for source in schema.id_sources)
    fingerprints = (schema.key_fingerprint for schema in schemas)
    return structs.replace(
        schemas[0],
        table_sets=tuple(table_sets),
        filename_patterns=tuple(dict.fromkeys(patterns)),
        id_sources=tuple(dict.fromkeys(id_sources)),
        key_fingerprint=next(filter(None, fingerprints), ""),
    )


def describe_schema(schema: StudySchema) -> list[tuple[str, str]]:
    """Return the rows of a short table of `schema`, as (name, value) pairs."""
    label_map = (f"{old} → {new or 'excluded'}" for old, new in schema.label_map.items())
    rows = [
        ("Label source", _describe_labels(schema)),
        ("Label map", format_list(label_map)),
        ("Events", _describe_events(schema)),
        ("Patient ids", _describe_id_sources(schema)),
        ("Covariates", format_list(schema.covariates)),
        ("Subgroups", format_list(schema.subgroups)),
        ("Sites", f"column '{schema.site_column}'" if schema.site_column else ""),
        ("Folds", f"column '{schema.fold_column}'" if schema.fold_column else ""),
        ("Sheet", schema.sheet or ""),
        ("Intensity", describe_intensity(schema.pixels) if schema.pixels else ""),
    ]
    if schema.pixels and schema.pixels.mask_column:
        column = schema.pixels.mask_column
        is_column = column != "auto" and schema.path_column is not None
        rows.append(("Masks", f"column '{column}'" if is_column else "beside the images"))
    if schema.pixels and schema.has_slide_scale:
        scale = f"{schema.pixels.tile_size} px tiles at {schema.pixels.mpp:g} µm per pixel"
        rows.append(("Slide scale", scale))
    return [(name, value) for name, value in rows if value]


def _describe_labels(schema: StudySchema) -> str:
    if schema.label_column:
        return "column " + ", or else ".join(map(repr, schema.label_column.split("|")))
    return {"directories": "directory names", "regions": "GeoJSON classes", "none": "none"}.get(
        schema.label_source, ""
    )


def _describe_events(schema: StudySchema) -> str:
    if schema.censor_column:
        return f"column '{schema.censor_column}', where 1 is censored"
    if schema.event_column:
        return f"column '{schema.event_column}', where 1 is an event"
    return ""


def _describe_id_sources(schema: StudySchema) -> str:
    column = f"column '{schema.group_column}'" if schema.group_column else "a table"
    pattern = (
        f"the pattern {schema.group_pattern}" if schema.group_pattern else "the model's pattern"
    )
    names = _ID_SOURCE_NAMES | {"pattern": f"file names, by {pattern}"}
    descriptions = dict.fromkeys(names.get(source, column) for source in schema.id_sources)
    return ", ".join(descriptions) or ("" if schema.label_source == "unrecorded" else "none")
