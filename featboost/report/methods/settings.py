"""The settings table: estimators' parameters, hashes and the versions of the libraries used."""

import inspect
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from featboost.evaluation.fitting import FittedPipeline
from featboost.evaluation.run_result import RunResult
from featboost.report.formatting import format_backbone_name
from featboost.store.card import IMPORTED

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

# These parameters change no prediction.
_IGNORED_PARAMETERS = {"n_jobs", "thread_count", "verbose", "allow_writing_files", "force_col_wise"}
_CORE_LIBRARIES = {"featboost", "python", "numpy", "scikit-learn"}
_IMAGE_LIBRARIES = {"opencv-python-headless", "simplejpeg", "openvino"}
_FAMILY_LIBRARIES = {"timm": ("torch", "timm"), "hf": ("torch", "transformers"), "onnx": ()}


def list_settings(result: RunResult) -> list[tuple[str, str]]:
    """Return the table's rows as names and values."""
    metrics = result.metrics
    rows = [("Split", metrics.split), ("Seed", str(metrics.seed))]
    for extractor in metrics.extractors:
        if extractor.backbone != IMPORTED:
            network = (
                f"{format_backbone_name(extractor)}, revision {extractor.revision}, weights "
                f"{extractor.weights_id}, {extractor.precision}, decoder {extractor.decoder}"
            )
            rows.append(("Network", network))
        rows.append(("Extractor fingerprint", extractor.fingerprint))
    folds_by_call: dict[str, list[str]] = {}
    for fold_index, fitted in enumerate(result.fitted_pipelines):
        if (estimator := get_library_estimator(fitted)) is not None:
            folds_by_call.setdefault(format_estimator_call(estimator), []).append(str(fold_index))
    for call, folds in folds_by_call.items():
        is_shared = len(folds) == len(result.fitted_pipelines)
        rows.append(("Estimator" if is_shared else f"Estimator of fold {', '.join(folds)}", call))
    if metrics.temperature is not None:
        rows.append(("Temperature of the final model", f"{metrics.temperature:.3g}"))
    libraries = _find_used_libraries(result)
    versions = (
        f"{name} {version}" for name, version in metrics.versions.items() if name in libraries
    )
    return [*rows, ("Software", ", ".join(versions))]


def get_library_estimator(fitted: FittedPipeline) -> BaseEstimator | None:
    """Return the library's estimator within a head, or None if the head is only a ridge model."""
    head = fitted.estimator
    return getattr(head, "trees_", None) if head.estimator_ is None else head.estimator_


def get_package_name(estimator: object) -> str:
    """Return the library that implements `estimator`, which featboost may have subclassed."""
    packages = (base.__module__.partition(".")[0] for base in type(estimator).__mro__)
    return next(package for package in packages if package != "featboost")


def format_estimator_call(value: object) -> str:
    """Format an estimator as a call with its non-default parameters, or a parameter's value."""
    if isinstance(value, type) or inspect.isroutine(value):
        return str(value.__name__)
    if hasattr(value, "get_params"):
        return f"{type(value).__name__}({', '.join(_iter_non_default_parameters(value))})"
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list):
        return f"[{', '.join(map(format_estimator_call, value))}]"
    # A memory address would differ in every report.
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


def _iter_non_default_parameters(estimator: BaseEstimator) -> Iterator[str]:
    defaults = {
        name: parameter.default
        for base in reversed(type(estimator).__mro__)
        for name, parameter in inspect.signature(base.__init__).parameters.items()  # type: ignore[misc]
    }
    for name, value in sorted(estimator.get_params(deep=False).items()):
        if name not in _IGNORED_PARAMETERS and repr(value) != repr(defaults.get(name)):
            yield f"{name}={format_estimator_call(value)}"


def _find_used_libraries(result: RunResult) -> set[str]:
    """Return the libraries behind the results. `Evaluation.versions` has all that are installed."""
    metrics = result.metrics
    libraries = set(_CORE_LIBRARIES)
    for extractor in metrics.extractors:
        if extractor.backbone == IMPORTED:
            continue
        libraries |= _IMAGE_LIBRARIES
        if families := re.findall(r"(?:^|\+)(timm|hf|onnx):", extractor.backbone):
            libraries.update(*(_FAMILY_LIBRARIES[family] for family in families))
        elif metrics.training or extractor.backbone != "proposed":  # That one ships converted.
            libraries |= {"keras", "tensorflow"}
    estimators = map(get_library_estimator, result.fitted_pipelines)
    libraries |= {get_package_name(estimator) for estimator in estimators if estimator is not None}
    libraries |= {head.name for head in metrics.heads[1:]}
    if "xgboost" in libraries:
        libraries.add("xgboost-cpu")
    return libraries
