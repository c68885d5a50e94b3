"""A finished run, as `run`, `classify`, `train`, `evaluate` and `load_run` return it."""

import csv
import io
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from featboost.engines.archive import MODEL_FILE
from featboost.errors import FeatboostError, Option, suggest_name
from featboost.evaluation.results import Evaluation
from featboost.images import WHOLE
from featboost.images.formats import get_file_stamp
from featboost.lazy_types import Axes, DataFrame
from featboost.model import Model, Predictions, load_model
from featboost.report.formatting import get_metric_titles
from featboost.report.templates import render_template
from featboost.samples import Samples, make_string_array
from featboost.samples.csv_files import unescape_formula
from featboost.samples.normalization import is_duplicate_group
from featboost.samples.table import GroupIdSource, StringArray
from featboost.system import StrPath
from featboost.targets import TARGETS

_TABLES = ("predictions.csv", "review.csv")
_INTEGER_COLUMNS = ("leakage_group", "fold", "x", "y")


class Run:
    """The scores, test predictions and model of a run directory.

    Attributes
    ----------
    folder : Path
    metrics : Evaluation
        The fields of metrics.json, as attributes or by name.
    predictions, review : pandas.DataFrame
        The rows of predictions.csv and of review.csv.
    model : Model

    Examples
    --------
    >>> run = featboost.run("tiles", output="study")
    >>> run.metrics["n_images"], len(run.predictions), run.model.card.head
    (90, 90, 'lightgbm')
    >>> run.plot_roc().get_ylabel()
    'Sensitivity'
    """

    def __init__(self, folder: Path, metrics: Evaluation, model: Model | None = None) -> None:
        self.folder = folder
        self.metrics = metrics
        self._model = model
        # Read now, since a later run may replace the directory.
        self._tables = {
            name: (folder / name).read_bytes() for name in _TABLES if (folder / name).exists()
        }
        self._model_file = folder.absolute() / MODEL_FILE
        self._version = self._get_model_version()

    def __fspath__(self) -> str:
        """Let a run be passed wherever the path of its directory or model is accepted."""
        return os.fspath(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, {self.metrics!r})"

    def _repr_html_(self) -> str:
        return render_template(
            "report/summary.html",
            metrics=self.metrics,
            titles=get_metric_titles(self.metrics),
            directory=self.folder,
        )

    @property
    def model(self) -> Model:
        if self._model is None:
            if self._get_model_version() != self._version:
                raise FeatboostError(
                    f"{self.folder} has changed since it was loaded. Load it again."
                )
            self._model = load_model(self._model_file)
        return self._model

    @cached_property
    def predictions(self) -> DataFrame:
        return self._build_dataframe("predictions.csv")

    @cached_property
    def review(self) -> DataFrame:
        return self._build_dataframe("review.csv")

    @cached_property
    def tested(self) -> Predictions:
        """The test predictions as arrays."""
        self._check_has_one_label()
        columns = self._read_columns("predictions.csv")
        try:
            return _parse_predictions(columns, self.metrics)
        except (KeyError, ValueError) as error:
            raise self._make_modified_error("predictions.csv") from error

    def plot_roc(self, ax: Axes | None = None) -> Axes:
        """Plot ROC curves, with the operating point if there is one. See `plot`.

        Examples
        --------
        >>> ax = featboost.run("tiles").plot_roc()
        """
        return self.plot("roc", ax)

    def plot_precision_recall(self, ax: Axes | None = None) -> Axes:
        """Plot precision against sensitivity. See `plot`.

        Examples
        --------
        >>> ax = featboost.run("tiles").plot_precision_recall()
        """
        return self.plot("precision-recall", ax)

    def plot_calibration(self, ax: Axes | None = None) -> Axes:
        """Plot accuracy against confidence. See `plot`.

        Examples
        --------
        >>> ax = featboost.run("tiles").plot_calibration()
        """
        return self.plot("calibration", ax)

    def plot_confusion(self, ax: Axes | None = None) -> Axes:
        """Plot the confusion matrix. See `plot`.

        Examples
        --------
        >>> ax = featboost.run("tiles").plot_confusion()
        """
        return self.plot("confusion", ax)

    def plot(self, name: str, ax: Axes | None = None) -> Axes:
        """Draw any of the run's plots.

        Parameters
        ----------
        name : str
            Its name in figures/. A number has "agreement" and "bland-altman", and survival has
            "kaplan-meier".
        ax : matplotlib.axes.Axes, optional
            The default is a new figure.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> ax = featboost.run("tiles").plot("roc")
        """
        from featboost.report.figures import PLOTS
        from featboost.report.plots import draw_on_axes

        self._check_has_one_label()
        if name not in (plot_names := self.metrics.plot_names):
            raise FeatboostError(
                f"{self.folder} has no plot '{name}'. {suggest_name(name, plot_names)}"
            )
        if not self.metrics.n_test:
            raise FeatboostError(f"{self.folder} scored no image, so there is nothing to plot.")
        return draw_on_axes(ax, lambda axes: PLOTS[name](axes, self.metrics, self.tested))

    def _check_has_one_label(self) -> None:
        if self.metrics.labels:
            raise FeatboostError(
                f"{self.folder} has several labels, and plots and comparisons need one.\n"
                f"Run `classify` with one {Option('label_column')}, or read its predictions.csv."
            )

    def _build_dataframe(self, name: str) -> DataFrame:
        import pandas

        label_parsers = _build_label_parsers(self.metrics)

        def get_parser(header: str) -> Callable[[str], object]:
            if header in label_parsers:
                return label_parsers[header]
            numbers = ("confidence",) if self.metrics.classes else ("label", "prediction", "misfit")
            if header in numbers or header.startswith("p_"):
                return float
            if header == "event" and self.metrics.log_rank:
                return int
            if header == "unfamiliar":
                return "True".__eq__
            return int if header in _INTEGER_COLUMNS else str

        columns = self._read_columns(name).items()
        try:
            return pandas.DataFrame(
                {header: list(map(get_parser(header), cells)) for header, cells in columns}
            )
        except ValueError as error:
            raise self._make_modified_error(name) from error

    def _read_columns(self, name: str) -> dict[str, StringArray]:
        try:
            text = self._tables[name].decode("utf-8-sig")
            rows = list(csv.reader(io.StringIO(text, newline="")))
            if "'" in text:
                rows = [list(map(unescape_formula, row)) for row in rows]
            if not rows:
                raise ValueError("no header")
            return {column[0]: make_string_array(column[1:]) for column in zip(*rows, strict=True)}
        except (KeyError, ValueError, csv.Error) as error:
            raise self._make_modified_error(name) from error

    def _make_modified_error(self, name: str) -> FeatboostError:
        return FeatboostError(
            f"{self.folder / name} is missing or has been modified.\n"
            f"Repeat the run: featboost run {self.folder / 'recipe.toml'}"
        )

    def _get_model_version(self) -> object:
        return self._model_file.exists() and get_file_stamp(str(self._model_file))[:2]


def _build_label_parsers(metrics: Evaluation) -> dict[str, Callable[[str], object]]:
    """Return the parsers of the columns of several labels, where an empty cell is missing."""
    parsers: dict[str, Callable[[str], object]] = {}
    for name, label_metrics in metrics.labels.items():
        classes = label_metrics.classes
        for suffix in ("label", "prediction", "confidence", *(f"p_{item}" for item in classes)):
            is_text = bool(classes) and suffix in ("label", "prediction")
            parsers[f"{name}_{suffix}"] = (
                (lambda cell: cell or None) if is_text else (lambda cell: float(cell or "nan"))
            )
    return parsers


def _parse_predictions(columns: dict[str, StringArray], metrics: Evaluation) -> Predictions:
    """Invert `Predictions.get_columns`."""
    samples = Samples.from_paths("", columns["path"])
    samples = TARGETS[metrics.target].restore_labels(samples, columns)
    samples.hashes[:] = columns.get("hash", "")
    for axis, name in enumerate("xy"):
        samples.coords[:, axis] = np.array(columns.get(name, WHOLE), int)
    if "leakage_group" in columns:
        generated = set(filter(is_duplicate_group, set(columns["group"])))
        ids = ("" if name in generated else name for name in columns["group"])
        samples = samples.assign_ids(GroupIdSource.MANIFEST, ids)
    # Releases before 0.3.0 wrote the leakage group as "group".
    groups = columns.get("leakage_group", columns["group"])
    classes = metrics.classes
    output_names = [f"p_{name}" for name in classes] or ["prediction"]
    y_pred = np.zeros(len(samples), np.intp)
    if classes:
        y_pred[:] = [classes.index(name) for name in columns["prediction"]]
    return Predictions(
        samples,
        classes,
        np.array([columns[name] for name in output_names], float).T,
        y_pred,
        columns["unfamiliar"] == "True",
        {"leakage_group": groups.astype(int), "fold": columns["fold"].astype(int)},
        target=metrics.target,
    )


def load_run(folder: StrPath) -> Run:
    """Load a run directory.

    Parameters
    ----------
    folder : path
        What `run`, `classify`, `train` or `evaluate` wrote.

    Returns
    -------
    Run

    Examples
    --------
    >>> first = featboost.run("tiles", output="study")
    >>> featboost.load_run("study").metrics == first.metrics
    True
    """
    path = Path(folder, "metrics.json")
    if not path.is_file():
        raise FeatboostError(
            f"{folder} is not a run directory: it has no metrics.json.\n"
            "Name a directory that `featboost run`, `classify`, `train` or `evaluate` wrote."
        )
    try:
        return Run(Path(folder), msgspec.json.decode(path.read_bytes(), type=Evaluation))
    except msgspec.DecodeError as error:
        raise FeatboostError(
            f"{path} is not a valid metrics file: {error}.\nRepeat the run."
        ) from error
