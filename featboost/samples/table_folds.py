"""Folds over the rows of a store's table, as `classify` makes them."""

from dataclasses import replace

import numpy as np

from featboost.config import DataOptions, LabelOptions, SplitOptions
from featboost.errors import FeatboostError, Option
from featboost.samples.bags import BagIndex, FileIndex
from featboost.samples.folds import Fold, compute_quantile_strata
from featboost.samples.labels import apply_label_options, select_labelled_rows
from featboost.samples.leakage_groups import record_links
from featboost.samples.numeric_labels import find_numeric_labels
from featboost.samples.splits import make_split
from featboost.samples.table import IndexArray, Samples


def make_table_folds(table: Samples, fold_count: int, seed: int, source: str) -> list[Fold]:
    """Return the folds of a grouped run with default options, as indices of the rows of `table`.

    A slide's tiles are in that slide's fold, and an unlabelled row is in none. Labels that are
    measurements are stratified by quantile. `source` names the table in error messages.
    """
    if fold_count < 2:
        raise FeatboostError(f"{Option('folds')} must be at least 2; got {fold_count}.")
    options = LabelOptions()
    files = FileIndex.from_samples(table)
    labelled = record_links(apply_label_options(files.samples, options, DataOptions(), source))
    indices = np.array(select_labelled_rows(labelled, options, source))
    bags = BagIndex.from_files(replace(files, samples=labelled).subset(indices), by_patient=False)
    samples = bags.build_table(False, (), source)
    numbers = find_numeric_labels(samples)
    strata = None
    if len(numbers) == len(samples.classes):
        strata = compute_quantile_strata(np.array([numbers[label] for label in samples.labels]))
    split = make_split(samples, SplitOptions(kind="grouped", folds=fold_count), seed, strata)

    def expand_to_rows(bag_indices: IndexArray) -> IndexArray:
        return np.sort(bags.get_files(bag_indices).rows)

    return [(expand_to_rows(train), expand_to_rows(test)) for train, test in split.folds]
