"""`featboost export`."""

import os
from pathlib import Path

from featboost.api.results import Run
from featboost.engines.archive import MODEL_FILE, is_model_file
from featboost.errors import FeatboostError, Option
from featboost.model import Model, load_model
from featboost.model.multi_label import select_labels
from featboost.store import FeatureStore
from featboost.store.slide_export import Layout, write_slide_files
from featboost.system import StrPath, require_new_path


def export(
    source: StrPath | FeatureStore | Model | Run,
    *,
    output: StrPath,
    layout: Layout = "clam",
    label_column: str | None = None,
) -> Path:
    """Write a model as ONNX, or a store as Parquet or as per-slide feature files.

    Parameters
    ----------
    source : path, Model, Run or FeatureStore
    output : path
        FILE.onnx for a model; FILE.parquet or a directory for a store.
    layout : {"clam", "trident", "stamp"}
        The tool whose loaders read the directory.
    label_column : str, optional
        The label to export, of a model with several.

    Returns
    -------
    Path
        `output`.

    Examples
    --------
    >>> featboost.export(featboost.run("tiles").model, output="model.onnx").name
    'model.onnx'
    """
    output = Path(output)
    if isinstance(source, Run):
        source = source.model
    elif isinstance(source, str | os.PathLike) and (
        is_model_file(os.fspath(source)) or Path(source, MODEL_FILE).is_file()
    ):
        source = load_model(source)
    if isinstance(source, Model) != (output.suffix.lower() == ".onnx"):
        raise FeatboostError(
            f"{Option('output', str(output))} has the wrong type: a model is exported to FILE.onnx, "
            "and a store to FILE.parquet or a directory."
        )
    if isinstance(source, Model):
        from featboost.model.export import export_onnx

        export_onnx(select_labels(source, label_column), require_new_path(output))
        return output
    store = source if isinstance(source, FeatureStore) else FeatureStore(source)
    if output.suffix.lower() == ".parquet":
        store.to_parquet(require_new_path(output))
    else:
        write_slide_files(store, output, layout)
    return output
