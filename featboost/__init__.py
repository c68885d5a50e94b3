"""Fast, honest classifiers for medical images. For research, not diagnosis."""

import importlib
import os
from typing import TYPE_CHECKING

__version__ = "0.3.0"

# These libraries send usage data unless told otherwise before they are imported.
os.environ.update(
    OPENVINO_TELEMETRY_OPTOUT="1",
    NNCF_CI="1",
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)

# Each public name loads on first use, so that `featboost --help` imports none of them.
_MODULES = {
    "api.classify": ("run", "classify"),
    "api.extract": ("extract", "merge"),
    "api.evaluate": ("evaluate",),
    "api.compare": ("compare", "Comparison"),
    "api.audit": ("audit", "Audit"),
    "api.predict": ("predict",),
    "api.bag_estimator": ("BagEstimator", "load_bags"),
    "api.train": ("train",),
    "api.info": ("info",),
    "api.benchmark": ("benchmark", "Benchmark"),
    "api.export": ("export",),
    "api.import_features": ("import_features",),
    "api.results": ("load_run", "Run"),
    "evaluation.results": ("Evaluation",),
    "model": ("load_model", "Model", "Predictions"),
    "store": ("FeatureStore",),
    "extraction.transformer": ("FeatureExtractor",),
    "heads": ("make_head", "register_head"),
    "backbones": ("register_backbone",),
    "errors": ("FeatboostError",),
}
_PUBLIC = {name: f"featboost.{module}" for module, names in _MODULES.items() for name in names}
__all__ = list(_PUBLIC)

if TYPE_CHECKING:
    from featboost.api.audit import Audit as Audit
    from featboost.api.audit import audit as audit
    from featboost.api.bag_estimator import BagEstimator as BagEstimator
    from featboost.api.bag_estimator import load_bags as load_bags
    from featboost.api.benchmark import Benchmark as Benchmark
    from featboost.api.benchmark import benchmark as benchmark
    from featboost.api.classify import classify as classify
    from featboost.api.classify import run as run
    from featboost.api.compare import Comparison as Comparison
    from featboost.api.compare import compare as compare
    from featboost.api.evaluate import evaluate as evaluate
    from featboost.api.export import export as export
    from featboost.api.extract import extract as extract
    from featboost.api.extract import merge as merge
    from featboost.api.import_features import import_features as import_features
    from featboost.api.info import info as info
    from featboost.api.predict import predict as predict
    from featboost.api.results import Run as Run
    from featboost.api.results import load_run as load_run
    from featboost.api.train import train as train
    from featboost.backbones import register_backbone as register_backbone
    from featboost.errors import FeatboostError as FeatboostError
    from featboost.evaluation.results import Evaluation as Evaluation
    from featboost.extraction.transformer import FeatureExtractor as FeatureExtractor
    from featboost.heads import make_head as make_head
    from featboost.heads import register_head as register_head
    from featboost.model import Model as Model
    from featboost.model import Predictions as Predictions
    from featboost.model import load_model as load_model
    from featboost.store import FeatureStore as FeatureStore


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'featboost' has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC[name]), name)
