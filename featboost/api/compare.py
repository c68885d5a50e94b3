"""`featboost compare`."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import cast

from featboost.api.options import check_argument_type
from featboost.api.output_directory import OutputDirectory, check_can_overwrite
from featboost.api.output_paths import RUN_DIRECTORY, make_slug
from featboost.api.results import Run, load_run
from featboost.errors import FeatboostError, Option
from featboost.evaluation.comparison import ComparedRun, Difference, compare_runs
from featboost.lazy_types import Axes, DataFrame
from featboost.report.comparison import (
    COMPARISON_FILES,
    build_comparison_table,
    describe_verdicts,
    draw_differences,
    write_comparison,
)
from featboost.report.templates import render_template
from featboost.store.card import IMPORTED
from featboost.system import StrPath


@dataclass(frozen=True, eq=False)
class Comparison:
    """Each later run's scores minus the first run's.

    Attributes
    ----------
    differences : list of Difference
        The rows of compare.csv: `run`, `against`, `metric`, `difference`, `low`, `high`, `p_value`.
    notes : list of str
        Where the runs' samples or folds differ.
    folder : Path

    Examples
    --------
    >>> runs = [featboost.run("tiles", head=head) for head in ("lightgbm", "linear")]
    >>> comparison = featboost.compare(*runs)
    >>> comparison.table["metric"].tolist()
    ['balanced_accuracy', 'accuracy', 'auc']
    >>> ax = comparison.plot()
    """

    differences: list[Difference]
    notes: list[str]
    folder: Path

    @property
    def table(self) -> DataFrame:
        import pandas

        return pandas.DataFrame(map(asdict, self.differences))

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the differences with their confidence intervals.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> ax = featboost.compare(featboost.run("tiles"), featboost.run("tiles", seed=1)).plot()
        """
        from featboost.report.plots import draw_on_axes

        return draw_on_axes(ax, lambda axes: draw_differences(axes, self.differences))

    def _repr_html_(self) -> str:
        table = build_comparison_table(self.differences)
        notes = [*describe_verdicts(self.differences), *self.notes]
        return render_template("report/table.html", table=table, notes=notes)


def compare(
    *runs: StrPath | Run | Iterable[StrPath | Run], output: StrPath | None = None
) -> Comparison:
    """Test each run against the first, in pairs, on the samples that they share.

    Parameters
    ----------
    *runs : Run or path
        Two or more.
    output : path, optional
        The directory for the tables and the plot. The default is a new one in runs/.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> run = featboost.run("tiles", output="study")
    >>> featboost.compare(run, featboost.load_run("study")).differences[0].p_value
    1.0
    """
    loaded = _load_runs(runs)
    if len(loaded) < 2:
        raise FeatboostError(
            f"A comparison needs two runs or more; got {len(loaded)}. Name the baseline first."
        )
    names = [run.folder.resolve().name for run in loaded]
    output_directory = _prepare_directory(output, names[0])
    if len(set(names)) < len(names):
        names = [str(run.folder) for run in loaded]
    differences, notes = compare_runs(
        [
            ComparedRun(name, run.tested, run.metrics.positive_class, _get_hash_scheme(run))
            for name, run in zip(names, loaded, strict=True)
        ]
    )
    if len({run.metrics.threshold_rule for run in loaded}) > 1:
        notes.append("The runs have different thresholds, which affect every score but AUC.")
    if any(run.metrics.repeats for run in loaded):
        notes.append("A run with repeats is compared by the predictions of its first repeat.")
    with output_directory.stage() as directory:
        write_comparison(differences, notes, loaded[0].metrics, directory)
    return Comparison(differences, notes, output_directory.path)


def _load_runs(arguments: Iterable[StrPath | Run | Iterable[StrPath | Run]]) -> list[Run]:
    runs = []
    for argument in arguments:
        is_collection = isinstance(argument, list | tuple | Iterator)
        for run in cast("Iterable[StrPath | Run]", argument if is_collection else [argument]):
            check_argument_type(run, "runs or their directories", name="runs")
            runs.append(run if isinstance(run, Run) else load_run(run))
    return runs


def _prepare_directory(output: StrPath | None, baseline_name: str) -> OutputDirectory:
    if output is None:
        return OutputDirectory(RUN_DIRECTORY / make_slug(f"compare-{baseline_name}"), is_new=True)
    path = Path(output)
    check_can_overwrite(path, (*COMPARISON_FILES, "metrics.json"))
    if (path / "metrics.json").exists():
        raise FeatboostError(
            f"{path} holds a run. Choose another directory with {Option('output')}."
        )
    return OutputDirectory(path, is_new=False)


def _get_hash_scheme(run: Run) -> Hashable | None:
    """Return the settings that the hashes of a run's rows depend on, besides the files."""
    metrics = run.metrics
    is_imported = any(extractor.backbone == IMPORTED for extractor in metrics.extractors)
    if is_imported or not run.tested.samples.hashes.all():
        return None
    instance_unit = metrics.bags.parts if metrics.bags else metrics.unit
    extractor = metrics.extractors[0]
    if instance_unit == "tiles":
        return metrics.unit, extractor.decoder, extractor.mpp, extractor.tile_size
    if instance_unit == "slices":
        return metrics.unit, extractor.decoder
    return metrics.unit
