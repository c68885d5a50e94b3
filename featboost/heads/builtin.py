"""The built-in heads and their hyperparameters. Each builder imports its own library."""

import os

from featboost.errors import import_extra, import_with_openmp
from featboost.heads.spec import HEAD_TARGETS, LINEAR_HEAD, Estimator, HeadContext, register_head

# OpenMP threads busy-wait for each other. When another process shares one of their cores, the
# default spin count makes a fit a hundred times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")

_UNCENSORED_TARGETS = ("class", "ordinal", "number")
_TREE_TYPES = ("sklearn.tree._tree.Tree",)


def _make_lightgbm_estimator(context: HeadContext, **params: float) -> Estimator:
    lightgbm = import_with_openmp("lightgbm")
    is_classifier = context.target == "class"
    estimator_class = lightgbm.LGBMClassifier if is_classifier else lightgbm.LGBMRegressor
    return estimator_class(
        # With the default of 20, a small data set cannot be split at all, and scores at chance.
        min_child_samples=min(max(context.n_images // 20, 1), 20),
        min_data_in_bin=3 if context.n_images >= 60 else 1,
        random_state=context.seed,
        n_jobs=context.threads,
        # By default LightGBM chooses the histogram layout by timing, which is not reproducible.
        deterministic=True,
        force_col_wise=True,
        verbose=-1,
        **params,
    )


@register_head("lightgbm", targets=HEAD_TARGETS, ridge=True)
def build_lightgbm(context: HeadContext) -> Estimator:
    """Gradient-boosted trees that start from a ridge-penalized linear model."""
    params = {"n_estimators": 150, "learning_rate": 0.15, "num_leaves": 15}
    if context.ridge:
        # The trees fit the linear model's residuals, and need many rows to separate them from noise.
        round_count = min(max(context.n_images // 400, 40), 150)
        params = {
            "n_estimators": round_count,
            "learning_rate": 0.08,
            "num_leaves": 7 if round_count == 40 else 15,
            "reg_lambda": min(context.n_images / 50, 10),
        }
    return _make_lightgbm_estimator(
        context,
        max_bin=31,
        # Binning sorts each feature, and 31 quantiles need few rows.
        subsample_for_bin=1500,
        # About 200 features per tree, for any `n_features`.
        colsample_bytree=min(1.0, 200 / context.n_features),
        extra_trees=True,
        **params,
    )


@register_head("lightgbm-default", targets=_UNCENSORED_TARGETS, most_images=300_000)
def build_default_lightgbm(context: HeadContext) -> Estimator:
    """LightGBM with the library's default hyperparameters."""
    return _make_lightgbm_estimator(context)


@register_head(
    "xgboost",
    targets=HEAD_TARGETS,
    most_images=600_000,
    trusted=(
        "xgboost.core.Booster",
        "xgboost.sklearn.XGBClassifier",
        "xgboost.sklearn.XGBRegressor",
        "featboost.heads.xgboost_cox.XGBCoxRegressor",
    ),
)
def build_xgboost(context: HeadContext) -> Estimator:
    """Gradient-boosted trees from XGBoost."""
    xgboost = import_with_openmp("xgboost")
    params = {
        "n_estimators": 100,
        "max_bin": 32,
        "colsample_bytree": min(1.0, 100 / context.n_features),
        "random_state": context.seed,
        "n_jobs": context.threads,
    }
    if context.target == "class":
        min_child_weight = min(1.0, context.n_images / 200)
        return xgboost.XGBClassifier(
            learning_rate=0.25, max_depth=5, min_child_weight=min_child_weight, **params
        )
    # Residuals of a continuous label never vanish, so large steps and small leaves fit noise.
    params["min_child_weight"] = min(5.0, context.n_images / 40)
    if context.target == "survival":
        from featboost.heads.xgboost_cox import XGBCoxRegressor

        return XGBCoxRegressor(objective="survival:cox", learning_rate=0.05, max_depth=2, **params)
    return xgboost.XGBRegressor(learning_rate=0.1, max_depth=4, **params)


@register_head("svm", targets=_UNCENSORED_TARGETS, scaled=True, parallel=False, most_images=50_000)
def build_svm(context: HeadContext) -> Estimator:
    """RBF support-vector machine on standardized features."""
    from sklearn.svm import SVC, SVR

    if context.target == "class":
        return SVC(C=10, random_state=context.seed)
    return SVR(C=3)


def _choose_max_features(context: HeadContext) -> str | None:
    """Subsample features for speed, except on small data, where any subset can fit by chance."""
    return "sqrt" if context.n_images >= 200 else None


def _count_regression_features(context: HeadContext) -> int:
    """Return `max_features` for a regression tree. scikit-learn's default, all, is slow."""
    return min(context.n_features, max(round(context.n_features**0.5), 32))


@register_head(
    "rf", targets=_UNCENSORED_TARGETS, votes=True, most_images=200_000, trusted=_TREE_TYPES
)
def build_random_forest(context: HeadContext) -> Estimator:
    """Random forest."""
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    if context.target == "class":
        return RandomForestClassifier(random_state=context.seed)
    return RandomForestRegressor(
        max_features=_count_regression_features(context),
        min_samples_leaf=min(max(context.n_images // 100, 1), 5),
        random_state=context.seed,
    )


@register_head(
    "adaboost",
    targets=_UNCENSORED_TARGETS,
    parallel=False,
    most_images=100_000,
    trusted=_TREE_TYPES,
)
def build_adaboost(context: HeadContext) -> Estimator:
    """AdaBoost on shallow trees."""
    from sklearn.ensemble import AdaBoostClassifier, AdaBoostRegressor
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    if context.target != "class":
        tree = DecisionTreeRegressor(max_depth=5, max_features=_count_regression_features(context))
        return AdaBoostRegressor(tree, n_estimators=100, random_state=context.seed)
    # `max_depth` allows one leaf per class: a tree at chance level stops the boosting.
    tree = DecisionTreeClassifier(
        max_depth=max(3, context.n_classes.bit_length()),
        max_features=_choose_max_features(context),
    )
    return AdaBoostClassifier(tree, n_estimators=100, random_state=context.seed)


@register_head(LINEAR_HEAD, targets=HEAD_TARGETS, scaled=True, most_images=600_000)
def build_linear(context: HeadContext) -> Estimator:
    """Penalized logistic, ridge or Cox regression on standardized features.

    Only classes use this builder: `Regression` solves the ridge and Cox models itself.
    """
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(alpha=max(1.0, context.n_features / 100), max_iter=300, tol=1e-3)


@register_head(
    "mlp",
    targets=_UNCENSORED_TARGETS,
    scaled=True,
    most_images=300_000,
    trusted=("sklearn.neural_network._stochastic_optimizers.AdamOptimizer",),
)
def build_mlp(context: HeadContext) -> Estimator:
    """A neural network with one hidden layer, on standardized features."""
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    # About 1,000 steps for any `n_images`. Early stopping would need a grouped split.
    params = {
        "hidden_layer_sizes": (256,),
        "max_iter": min(max(200_000 // context.n_images, 10), 200),
        "random_state": context.seed,
    }
    if context.target == "class":
        return MLPClassifier(alpha=0.01, **params)
    return MLPRegressor(alpha=3.0, **params)


@register_head("knn", targets=_UNCENSORED_TARGETS, scaled=True, votes=True, most_images=200_000)
def build_knn(context: HeadContext) -> Estimator:
    """Distance-weighted nearest neighbours on standardized features."""
    from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

    estimator_class = KNeighborsClassifier if context.target == "class" else KNeighborsRegressor
    # A number has no classes; its neighbourhood is a tenth of the rows at most.
    neighbour_count = min(max(context.n_images // (2 * context.n_classes or 10), 1), 20)
    return estimator_class(neighbour_count, weights="distance", algorithm="brute")


@register_head(
    "catboost",
    targets=_UNCENSORED_TARGETS,
    most_images=600_000,
    extra="catboost",
    trusted=("catboost.core.CatBoostClassifier", "catboost.core.CatBoostRegressor"),
)
def build_catboost(context: HeadContext) -> Estimator:
    """Gradient-boosted symmetric trees from CatBoost."""
    catboost = import_extra("catboost", "catboost")
    is_classifier = context.target == "class"
    estimator_class = catboost.CatBoostClassifier if is_classifier else catboost.CatBoostRegressor
    return estimator_class(
        iterations=200,
        learning_rate=0.2 if is_classifier else 0.08,
        border_count=31,
        rsm=min(1.0, 100 / context.n_features),
        random_seed=context.seed,
        thread_count=context.threads,
        verbose=False,
        allow_writing_files=False,
    )


@register_head(
    "ngboost",
    parallel=False,
    most_images=50_000,
    extra="ngboost",
    trusted=(*_TREE_TYPES, "ngboost.api.NGBClassifier", "ngboost.scores.LogScore"),
)
def build_ngboost(context: HeadContext) -> Estimator:
    """Natural-gradient boosting from NGBoost."""
    from sklearn.tree import DecisionTreeRegressor

    ngboost = import_extra("ngboost", "ngboost")
    return ngboost.NGBClassifier(
        Dist=ngboost.distns.k_categorical(context.n_classes),
        Base=DecisionTreeRegressor(
            max_depth=4, max_features=_choose_max_features(context), random_state=context.seed
        ),
        n_estimators=100,
        learning_rate=0.1,
        verbose=False,
        random_state=context.seed,
    )
