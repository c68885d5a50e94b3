"""The default head for grades, numbers and survival, beside a tuned ridge or Cox model."""

import time
from functools import partial

import numpy as np
import pandas as pd
from accuracy import load_benchmark_dataset
from common import format_table
from sklearn.linear_model import Ridge
from sklearn.metrics import cohen_kappa_score, mean_absolute_error
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from featboost import make_head
from featboost.samples.folds import make_k_folds

SEEDS = range(3)


def fit_default_head(target, features, y, groups):
    return make_head(target=target).fit(features, y, groups).predict


def fit_tuned_ridge(features, y, groups):
    grid = {"ridge__alpha": np.logspace(0, 6, 13)}
    model = make_pipeline(StandardScaler(), Ridge())
    search = GridSearchCV(model, grid, cv=GroupKFold(5), scoring="neg_mean_squared_error")
    return search.fit(features, y, groups=groups).predict


def fit_tuned_cox(features, y, groups):
    from lifelines import CoxPHFitter

    frame = pd.DataFrame(features).rename(columns=str).assign(time=y[:, 0], event=y[:, 1])

    def fit_rows(rows, penalty):
        return CoxPHFitter(penalizer=penalty).fit(rows, "time", "event")

    def score_penalty(penalty):
        folds = GroupKFold(3).split(frame, groups=groups)
        return sum(
            fit_rows(frame.iloc[train], penalty).score(frame.iloc[test]) for train, test in folds
        )

    model = fit_rows(frame, max((0.01, 0.1, 1, 10), key=score_penalty))
    return lambda X: model.predict_log_partial_hazard(pd.DataFrame(X).rename(columns=str))


def make_survival_data(row_count, feature_count, nonlinear_weight, seed):
    """The log hazard is linear in five features and V-shaped in a sixth. About a third are censored."""
    random = np.random.default_rng(seed + 50)
    features = random.standard_normal((row_count, feature_count), "f4")
    log_hazards = 0.45 * features[:, :5].sum(1) + nonlinear_weight * abs(features[:, 5])
    event_times = random.exponential(np.exp(-log_hazards))
    censoring_times = random.exponential(3 * np.median(event_times), row_count)
    y = np.column_stack([np.minimum(event_times, censoring_times), event_times < censoring_times])
    return features, y, np.arange(row_count), y[:, 1].astype(int)


def make_suite_loader(data, name, **options):
    dataset = load_benchmark_dataset(data, data.suite / f"{name}.csv", options)
    return lambda seed: (dataset.features, dataset.labels, dataset.groups, dataset.strata)


def compute_kappa(y_true, y_pred):
    return cohen_kappa_score(y_true, y_pred.round().clip(0, y_true.max()), weights="quadratic")


def compute_c_index(y_true, risks):
    from lifelines.utils import concordance_index

    return concordance_index(y_true[:, 0], -risks, y_true[:, 1])


def cross_validate_estimator(fit, compute_score, features, y, groups, strata, seed):
    """Return the out-of-fold score and the CPU seconds."""
    start_time = time.process_time()
    y_pred = np.empty(len(y))
    for train, test in make_k_folds(strata, groups, 5, seed):
        y_pred[test] = fit(features[train], y[train], groups[train])(features[test])
    return compute_score(y, y_pred), time.process_time() - start_time


def measure_other_targets(data):
    grades = ["benign", "gleason_3", "gleason_4"]
    tasks = {
        "hc18, MAE in mm": ("number", make_suite_loader(data, "hc18", target="number")),
        "prostate_panda, kappa": (
            "ordinal",
            make_suite_loader(data, "prostate_panda", target="ordinal", classes=grades),
        ),
        "Survival, 300 × 20, C": ("survival", partial(make_survival_data, 300, 20, 0)),
        "Survival, 400 × 100, C": ("survival", partial(make_survival_data, 400, 100, 0)),
        "The same, not linear": ("survival", partial(make_survival_data, 400, 100, 1.2)),
    }
    metrics = {"number": mean_absolute_error, "ordinal": compute_kappa, "survival": compute_c_index}
    rows = []
    for name, (target, load_task) in tasks.items():
        fit_baseline = fit_tuned_cox if target == "survival" else fit_tuned_ridge
        score_cells, time_cells = [], []
        for fit in (partial(fit_default_head, target), fit_baseline):
            results = [
                cross_validate_estimator(fit, metrics[target], *load_task(seed), seed)
                for seed in SEEDS
            ]
            score, seconds = np.mean(results, axis=0)
            score_cells.append(f"{score:.3f}")
            time_cells.append(f"{seconds:.1f}")
        rows.append([name, *score_cells, *time_cells])
        print(rows[-1], flush=True)
    header = ["Task", "Default", "Tuned ridge or Cox", "Default, CPU s", "Baseline, CPU s"]
    return format_table(header, *rows)
