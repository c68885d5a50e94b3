"""From the rows of several labels to each label's test predictions, scores and model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from featboost.config import Recipe
from featboost.errors import FeatboostError, Option, format_list
from featboost.evaluation.baselines import score_instance_count, score_published_split
from featboost.evaluation.covariate_ablation import run_covariate_ablation
from featboost.evaluation.cross_validation import cross_validate
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.experiment import build_model, find_graphs
from featboost.evaluation.fitting import CrossValidationResult, fit_pipelines, prepare_aggregators
from featboost.evaluation.multi_label.selection import (
    LabelRows,
    MultiLabelSelection,
    attribute_errors,
)
from featboost.evaluation.multi_label.shared_fit import can_share_fits, cross_validate_jointly
from featboost.evaluation.pipeline_spec import PipelineSpec, build_pipeline_spec, resolve_head_names
from featboost.evaluation.repeats import add_repeats
from featboost.evaluation.run_result import RunResult, build_run_result
from featboost.evaluation.sites import add_site_baseline
from featboost.execution import ExecutionContext
from featboost.heads.multi_label import MISSING_CLASS
from featboost.model import Model
from featboost.model.pipeline import Pipeline
from featboost.samples.folds import Fold
from featboost.samples.splits import Split, make_split
from featboost.samples.table import IndexArray
from featboost.targets import TARGETS

type JointFits = dict[str, tuple[CrossValidationResult, Pipeline]]


class _SharedModel(NamedTuple):
    """The networks, training distribution and provenance of all labels, and the marked test rows."""

    model: Model
    is_out_of_distribution: NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class MultiLabelExperiment:
    """The recipe's head for each label, on the same folds.

    `dataset` holds the rows of `selection.union`.
    """

    dataset: Dataset
    selection: MultiLabelSelection
    recipe: Recipe
    context: ExecutionContext
    _repeats: dict[int, tuple[Split, JointFits | None]] = field(default_factory=dict)

    def iter_results(self) -> Iterator[tuple[str, RunResult]]:
        """Yield each label's result. Its dataset may hold a copy of the features."""
        shared = None
        notes: list[str] = []
        stage = f"Scoring {len(self.selection.labels)} labels"
        self._get_repeat(self.recipe.seed)
        for index, name in enumerate(self.selection.labels):
            self.context.progress(stage, index, len(self.selection.labels))
            with attribute_errors(name):
                dataset = self._build_label_dataset(name)
                split, result, pipeline, head_name = self._fit_label(name, dataset)
                if shared is None:
                    shared = self._build_shared_model(pipeline, notes)
                model = _build_label_model(
                    shared.model,
                    dataset,
                    split,
                    replace(self._specs[name], name=head_name),
                    pipeline,
                )
                run_result = self._build_result(name, dataset, split, result, model, shared)
            yield name, run_result.update_metrics(notes=notes)

    @cached_property
    def _label_strata(self) -> list[IndexArray]:
        """For each label, the stratum of every row. Those of a nominal label are its classes."""
        return [_expand_strata(rows, len(self.dataset)) for rows in self.selection.labels.values()]

    @cached_property
    def _specs(self) -> dict[str, PipelineSpec]:
        head = self.recipe.head
        (head_name,), _ = resolve_head_names(head, target=self.recipe.labels.target_name)
        specs = {}
        for name, rows in self.selection.labels.items():
            # A spec depends on the samples and the kind of bag, and not on the features.
            dataset = replace(self.dataset, samples=rows.samples, target=rows.target)
            specs[name] = build_pipeline_spec(dataset, rows.recipe, head_name, head.params)
        return specs

    def _get_repeat(self, seed: int) -> tuple[Split, JointFits | None]:
        """Return the split of all rows for `seed`, and the labels' fits if they share their work."""
        if seed in self._repeats:
            return self._repeats[seed]
        dataset = self.dataset
        strata = _combine_strata(self._label_strata)
        files = dataset.get_files(np.arange(len(dataset))) if dataset.unit == "patients" else None
        split = make_split(dataset.samples, self.recipe.split, seed, strata, dataset.groups, files)
        for name, rows in self.selection.labels.items():
            with attribute_errors(name):
                _restrict_split(split, rows, len(dataset))
        specs = [replace(spec, seed=seed) for spec in self._specs.values()]
        fits = None
        if can_share_fits(TARGETS[self.recipe.labels.target_name], split, specs):
            results = cross_validate_jointly(
                dataset, self._label_strata, strata, split, specs, self.context
            )
            fits = dict(zip(self._specs, results, strict=True))
        self._repeats[seed] = split, fits
        return split, fits

    def _build_label_dataset(self, name: str) -> Dataset:
        rows = self.selection.labels[name]
        return replace(self.dataset.subset(rows.indices), samples=rows.samples, target=rows.target)

    def _cross_validate(
        self, name: str, dataset: Dataset, seed: int
    ) -> tuple[Split, list[CrossValidationResult]]:
        union_split, fits = self._get_repeat(seed)
        split = _restrict_split(union_split, self.selection.labels[name], len(self.dataset))
        if fits:
            return split, [fits[name][0]]
        spec = replace(self._specs[name], seed=seed)
        context = self.context.disable_progress()
        if seed == self.recipe.seed:
            # The final pipeline's aggregator shares the folds' passes over the bags.
            train_indices = [*(train for train, _ in split.folds), split.train_indices]
            prepare_aggregators(dataset, train_indices, spec, context)
        return split, [cross_validate(dataset, split, spec, context)]

    def _fit_label(
        self, name: str, dataset: Dataset
    ) -> tuple[Split, CrossValidationResult, Pipeline, str]:
        """Return a label's split, test outputs, final pipeline, and the name of that one's head."""
        split, (result,) = self._cross_validate(name, dataset, self.recipe.seed)
        _, fits = self._get_repeat(self.recipe.seed)
        if fits:
            return split, result, fits[name][1], result.name
        final = result.fitted_pipelines[0]
        if len(split.folds) > 1:
            context = self.context.disable_progress()
            (final,) = fit_pipelines(dataset, [split.train_indices], self._specs[name], context)
        pipeline = replace(final.pipeline, postprocessor=result.postprocessor)
        return split, result, pipeline, final.head_name

    def _build_shared_model(self, pipeline: Pipeline, notes: list[str]) -> _SharedModel:
        dataset = self.dataset
        split, _ = self._get_repeat(self.recipe.seed)
        spec = replace(next(iter(self._specs.values())), positive_index=None)
        graphs = find_graphs(dataset.cards, notes, self.context.progress)
        model, is_test_row_marked = build_model(
            dataset, split, pipeline, spec, graphs, self.context
        )
        is_marked = np.zeros(len(dataset), bool)
        is_marked[split.test_indices] = is_test_row_marked
        return _SharedModel(model, is_marked)

    def _build_result(
        self,
        name: str,
        dataset: Dataset,
        split: Split,
        validation: CrossValidationResult,
        model: Model,
        shared: _SharedModel,
    ) -> RunResult:
        rows = self.selection.labels[name]
        spec = self._specs[name]
        context = self.context.disable_progress()
        is_marked = shared.is_out_of_distribution[rows.indices[split.test_indices]]
        result = build_run_result(dataset, split, [validation], model, is_marked, rows.recipe)
        result = run_covariate_ablation(result, split, spec, context).update_metrics(
            as_published=score_published_split(dataset, split, spec, context),
            instance_count_baseline=score_instance_count(dataset, split, spec, context),
        )
        result = add_site_baseline(result, split, spec, context)
        run_repeat = partial(self._cross_validate, name, dataset)
        return add_repeats(result, [spec], rows.recipe, context, run_repeat)


def _expand_strata(rows: LabelRows, row_count: int) -> IndexArray:
    strata = np.full(row_count, MISSING_CLASS, np.intp)
    strata[rows.indices] = rows.target.compute_strata(rows.samples)
    return strata


def _combine_strata(label_strata: Iterable[IndexArray]) -> IndexArray:
    """Give each row the rarest of its labels' strata, so that rare classes reach every fold."""
    keys, sizes = [], []
    offset = 0
    for strata in label_strata:
        is_labelled = strata != MISSING_CLASS
        counts = np.bincount(strata[is_labelled])
        keys.append(strata + offset)
        sizes.append(np.where(is_labelled, counts[strata], len(strata) + 1))
        offset += len(counts)
    rarest = np.take_along_axis(np.array(keys), np.argmin(sizes, axis=0)[None], axis=0)[0]
    return np.unique(rarest, return_inverse=True)[1]


def _restrict_split(split: Split, rows: LabelRows, row_count: int) -> Split:
    """Convert a split of all `row_count` rows to one of `rows.samples`, in the same order."""
    positions = np.full(row_count, -1)
    positions[rows.indices] = np.arange(len(rows.indices))

    def restrict_fold(fold: Fold) -> Fold:
        train, test = positions[fold[0]], positions[fold[1]]
        return train[train >= 0], test[test >= 0]

    folds = list(map(restrict_fold, split.folds))
    classes = set(rows.samples.classes) if rows.target.has_classes else set()
    for train, test in folds:
        if missing_classes := classes - set(rows.samples.labels[train]):
            problem = f"no training sample of the class {format_list(sorted(missing_classes))}"
        elif len(train) < 2 or not len(test):
            problem = "too few training or test samples with this label"
        else:
            continue
        raise FeatboostError(
            f"The split leaves a fold with {problem}.\nRemove the label from "
            f"{Option('label_column')}, or lower {Option('folds')}."
        )
    published_fold = split.published_fold and restrict_fold(split.published_fold)
    if published_fold and not all(map(len, published_fold)):
        published_fold = None
    return replace(
        split, folds=folds, groups=split.groups[rows.indices], published_fold=published_fold
    )


def _build_label_model(
    shared_model: Model, dataset: Dataset, split: Split, spec: PipelineSpec, pipeline: Pipeline
) -> Model:
    has_slide_scale = shared_model.card.training_schema.has_slide_scale
    schema = structs.replace(dataset.samples.schema, has_slide_scale=has_slide_scale)
    card = structs.replace(
        shared_model.card,
        classes=dataset.classes,
        head=spec.name,
        n_images=len(split.train_indices),
        positive=None if spec.positive_index is None else dataset.classes[spec.positive_index],
        target=dataset.target.name,
        label_column=schema.label_column,
        schema=schema.to_model_schema(),
    )
    return replace(shared_model, card=card, pipeline=pipeline)
