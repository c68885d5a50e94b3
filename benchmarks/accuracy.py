"""Score backbones and heads on the suite's seven data sets. No setting is tuned here."""

from dataclasses import replace

import numpy as np
from common import format_table

import featboost
from featboost.api.options import build_recipe
from featboost.api.output_paths import build_store_name
from featboost.config import PRESET_BACKBONES
from featboost.evaluation.dataset import load_dataset
from featboost.evaluation.fitting import predict_folds
from featboost.evaluation.pipeline_spec import PipelineSpec
from featboost.execution import ExecutionContext
from featboost.keywords import ClassifyKeywords, ExtractKeywords
from featboost.metrics.classification import ClassificationMetrics
from featboost.samples.splits import make_split

DESIGN_SETS = ("ct", "herlev", "ham10000", "prostate_panda")
HELD_OUT_SETS = ("lung", "lgg_mri", "busi")
HEADS = {
    "lightgbm": ("lightgbm", {}),
    "lightgbm, plain": ("lightgbm", {"ridge": False}),
    "linear": ("linear", {}),
}
DEFAULT_HEADS = ("lightgbm",)
CONFIGURATIONS = (
    ("proposed", None, HEADS),
    ("proposed-untrained", None, HEADS),
    ("timm:resnet18.a1_in1k", "last", ("linear",)),
    ("timm:resnet18.a1_in1k", "cut", HEADS),
    ("timm:resnet18.a1_in1k", "multiscale", DEFAULT_HEADS),
    ("timm:resnet50.a1_in1k", "cut", DEFAULT_HEADS),
    ("timm:resnet50.a1_in1k", "multiscale", DEFAULT_HEADS),
    ("timm:mobilenetv3_small_100.lamb_in1k", "cut", DEFAULT_HEADS),
    ("timm:mobilenetv3_small_100.lamb_in1k", "multiscale", HEADS),
    ("timm:tf_efficientnetv2_b0.in1k", "cut", DEFAULT_HEADS),
    ("timm:tf_efficientnetv2_b0.in1k", "multiscale", DEFAULT_HEADS),
    ("timm:convnext_atto.d2_in1k", "cut", DEFAULT_HEADS),
    ("timm:convnext_atto.d2_in1k", "multiscale", DEFAULT_HEADS),
    ("hf:facebook/dinov2-small", None, DEFAULT_HEADS),
    (PRESET_BACKBONES["accurate"], None, DEFAULT_HEADS),
)

# The baseline runs in its usual precision.
PRECISIONS = {("timm:resnet18.a1_in1k", "last"): "f32"}


def load_benchmark_dataset(data, source, labels=None, **options):
    """Return the Dataset of `source`, whose store is cached in the scratch directory."""
    name = build_store_name(build_recipe(options, ExtractKeywords, source))
    if "no_grouping" in options:
        name += "-ungrouped"
    store = featboost.extract(source, output=data.scratch / f"{name}.h5", **options)
    return load_dataset([store], build_recipe(labels or {}, ClassifyKeywords))


def make_benchmark_split(dataset, **options):
    return make_split(dataset.samples, build_recipe(options, ClassifyKeywords).split, 0)


def run_cross_validation(dataset, split, head, params=None, in_parallel=True):
    """Return the out-of-fold predictions and their scores."""
    spec = PipelineSpec(head, params=params or {})
    context = ExecutionContext.from_options(None)
    dataset = replace(dataset, groups=split.groups)
    predictions = predict_folds(dataset, split.folds, spec, context, in_parallel)
    positive_index = 1 if len(dataset.samples.classes) == 2 else None
    y_true = dataset.samples.class_indices[split.test_indices]
    metrics = ClassificationMetrics.from_probabilities(y_true, predictions.outputs, positive_index)
    return predictions, metrics.compute_scores()


def measure_balanced_accuracy(dataset, head):
    _, scores = run_cross_validation(dataset, make_benchmark_split(dataset), *HEADS[head])
    return 100 * scores["balanced_accuracy"]


def measure_suite(data):
    rows = []
    for backbone, pooling, heads in CONFIGURATIONS:
        precision = PRECISIONS.get((backbone, pooling))
        options = {"backbone": backbone, "pooling": pooling, "precision": precision}
        datasets = [
            load_benchmark_dataset(data, data.suite / f"{name}.csv", **options)
            for name in DESIGN_SETS + HELD_OUT_SETS
        ]
        card = datasets[0].cards[0]
        short_name = " + ".join(name.split(":")[-1].split(".")[0] for name in backbone.split("+"))
        description = f"{short_name}, {card.network.pooling}, {card.precision}"
        for head in heads:
            scores = [measure_balanced_accuracy(dataset, head) for dataset in datasets]
            means = np.mean(scores[len(DESIGN_SETS) :]), np.mean(scores)
            rows.append([description, head, *(f"{score:.1f}" for score in (*scores, *means))])
            print(*rows[-1], flush=True)
    header = ["Backbone", "Head", *DESIGN_SETS, *HELD_OUT_SETS, "Last three", "Mean"]
    return format_table(header, *rows)
