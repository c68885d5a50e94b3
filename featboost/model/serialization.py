"""model.featboost: a zip archive of JSON, arrays and graphs, with no pickle."""

import io
import json
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from featboost.bags.aggregator import IdentityAggregator, SiteShiftedAggregator
from featboost.bags.registry import aggregators
from featboost.bags.site_adjustment import SiteAdjuster
from featboost.bags.size_normalization import SizeNormalizedAggregator, SizeNormalizer
from featboost.engines import Graph
from featboost.engines.archive import open_model_archive, read_graphs, write_graphs
from featboost.engines.engine import Device
from featboost.errors import FeatboostError, Option, format_list
from featboost.model.card import ModelCard
from featboost.model.covariates import CovariateEncoder
from featboost.model.migrations import migrate_fields, migrate_header
from featboost.model.model import Model
from featboost.model.multi_label import MultiLabelModel
from featboost.model.out_of_distribution import OutOfDistributionDetector, TrainingDistribution
from featboost.model.pipeline import CovariateBaseline, Pipeline
from featboost.model.postprocessor import Postprocessor
from featboost.model.predictors import PREDICTOR_TYPES
from featboost.model.provenance import Provenance
from featboost.model.survival import BaselineHazard
from featboost.system import StrPath, write_atomically

FORMAT = "featboost-model"
FORMAT_VERSION = 3

_HEADER_MEMBER = "model.json"
_PREDICTOR_MEMBER = "head.bin"
_BASELINE_MEMBER = "covariate-head.bin"
_DETECTOR_MEMBER = "familiarity.npz"
_INSTANCE_DETECTOR_MEMBER = "tile-familiarity.npz"
_NORMALIZER_MEMBER = "size-normalizer.npz"
_SITE_ADJUSTER_MEMBER = "site-adjuster.npz"
_BAG_ADJUSTER_MEMBER = "bag-site-adjuster.npz"
_PROVENANCE_MEMBER = "provenance.npz"
# With several labels, the top-level pipeline is the first one's, and the others have this prefix.
_LABEL_PREFIX = "labels/{}/"

type _MemberReader = Callable[[str], bytes]


class _BaselineHeader(Struct, kw_only=True):
    head: str
    predictor: str
    postprocessor: Postprocessor


class _Header(Struct, kw_only=True):
    """model.json. `expected` are the model's check outputs, and `parts` its members of arrays."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    predictor: str = msgspec.field(name="scorer")
    aggregator: str
    graph_count: int = msgspec.field(name="graphs")
    min_bag_size: int
    expected: list[list[float]]
    card: ModelCard
    parts: list[str]
    baseline_hazard: BaselineHazard | None = None
    covariate_baseline: _BaselineHeader | None = None
    labels: list[str] = []


def save_model(model: Model, path: StrPath) -> None:
    """Write `model` to `path` atomically."""
    labels = model.labels if isinstance(model, MultiLabelModel) else {}
    first_model, *other_models = labels.values() or [model]
    shared_parts = {
        _DETECTOR_MEMBER: model.distribution.detector,
        _INSTANCE_DETECTOR_MEMBER: model.distribution.instance_detector,
        _PROVENANCE_MEMBER: model.provenance,
    }
    with write_atomically(path) as partial_path, zipfile.ZipFile(partial_path, "w") as archive:
        _write_members(archive, "", first_model, shared_parts, list(labels))
        for index, label_model in enumerate(other_models, 1):
            _write_members(archive, _LABEL_PREFIX.format(index), label_model, {}, [])
        write_graphs(model.graphs, archive)


def _write_members(
    archive: zipfile.ZipFile,
    prefix: str,
    model: Model,
    shared_parts: Mapping[str, object],
    label_names: list[str],
) -> None:
    """Write the header, pipeline and `shared_parts` of `model` under names that start with `prefix`."""
    pipeline = model.pipeline
    aggregator = pipeline.aggregator
    normalizer = bag_adjuster = None
    if isinstance(aggregator, SizeNormalizedAggregator):
        normalizer = aggregator.normalizer
        aggregator = aggregator.aggregator
    if isinstance(aggregator, SiteShiftedAggregator):
        bag_adjuster = aggregator.adjuster
        aggregator = aggregator.aggregator
    optional_parts: dict[str, Any] = {
        **shared_parts,
        f"{aggregator.kind}.npz": aggregator,
        _BAG_ADJUSTER_MEMBER: bag_adjuster,
        _NORMALIZER_MEMBER: normalizer,
        _SITE_ADJUSTER_MEMBER: pipeline.site_adjuster,
    }
    parts = {
        name: fields for name, part in optional_parts.items() if part and (fields := asdict(part))
    }
    header = _Header(
        predictor=pipeline.predictor.kind,
        aggregator=aggregator.kind,
        graph_count=len(model.graphs),
        min_bag_size=model.distribution.min_bag_size,
        expected=model.compute_check_outputs().tolist(),
        card=model.card,
        parts=list(parts),
        labels=label_names,
        baseline_hazard=pipeline.postprocessor.baseline_hazard,
    )
    if baseline := pipeline.covariate_baseline:
        predictor = baseline.pipeline.predictor
        archive.writestr(prefix + _BASELINE_MEMBER, predictor.to_bytes())
        header.covariate_baseline = _BaselineHeader(
            head=baseline.head,
            predictor=predictor.kind,
            postprocessor=baseline.pipeline.postprocessor,
        )
    archive.writestr(prefix + _HEADER_MEMBER, msgspec.json.encode(header))
    archive.writestr(prefix + _PREDICTOR_MEMBER, pipeline.predictor.to_bytes())
    for name, fields in parts.items():
        with archive.open(prefix + name, "w") as file:
            np.savez(file, allow_pickle=False, **fields)


def save_backbone(graph: Graph, path: StrPath) -> None:
    """Write a model file that holds a network and no pipeline."""
    with write_atomically(path) as partial_path, zipfile.ZipFile(partial_path, "w") as archive:
        write_graphs([graph], archive)


def load_model(path: StrPath, threads: int | None = None, device: Device = "auto") -> Model:
    """Read a model.featboost. It runs no code from the file, and downloads nothing.

    Parameters
    ----------
    path : path
        The file, or its run directory.
    threads : int, optional
        An upper bound for its predictions.
    device : {"auto", "cpu", "gpu"}
        Where its networks run. "auto" moves only long jobs to a GPU.

    Returns
    -------
    Model

    Examples
    --------
    >>> run = featboost.run("tiles", output="study")
    >>> featboost.load_model("study/model.featboost").classes
    ('synthetic_benign', 'synthetic_glandular', 'synthetic_solid')
    """
    with open_model_archive(path) as archive:
        graphs = read_graphs(archive)
        if graphs and _HEADER_MEMBER not in archive.namelist():
            raise FeatboostError(
                f"{path} holds a backbone but no classifier, or is damaged.\n"
                f"Fit one on labelled images: `featboost run` with {Option('weights', str(path))}."
            )
        header = _read_header(archive.read, path)
        if header.graph_count != len(graphs):
            raise KeyError("graphs")
        distribution = TrainingDistribution(
            _read_part(archive.read, _DETECTOR_MEMBER, OutOfDistributionDetector),
            _read_optional_part(
                archive.read, header, _INSTANCE_DETECTOR_MEMBER, OutOfDistributionDetector
            ),
            header.min_bag_size,
        )
        provenance = _read_optional_part(archive.read, header, _PROVENANCE_MEMBER, Provenance)
        models = []
        is_reproduced = True
        for index in range(len(header.labels) or 1):
            read = _make_member_reader(archive, _LABEL_PREFIX.format(index) if index else "")
            label_header = _read_header(read, path) if index else header
            pipeline = _read_pipeline(read, label_header)
            baseline = _read_covariate_baseline(read, label_header)
            pipeline = replace(pipeline, covariate_baseline=baseline)
            card = label_header.card
            models.append(Model(card, graphs, pipeline, distribution, provenance, threads, device))
            outputs = models[-1].compute_check_outputs()
            is_reproduced &= np.allclose(outputs, label_header.expected, atol=1e-3)
    if not is_reproduced:
        versions = format_list(map(" ".join, header.card.versions.items()), 20)
        raise FeatboostError(
            f"The head in {path} gives other outputs here than where it was fitted.\n"
            f"Fit it again with `featboost classify`, or install these versions: {versions}."
        )
    if header.labels:
        return MultiLabelModel.from_labels(dict(zip(header.labels, models, strict=True)))
    return models[0]


def _make_member_reader(archive: zipfile.ZipFile, prefix: str) -> _MemberReader:
    return lambda name: archive.read(prefix + name)


def _read_header(read: _MemberReader, path: StrPath) -> _Header:
    header = json.loads(read(_HEADER_MEMBER))
    if header["format"] != FORMAT:
        raise KeyError(FORMAT)
    if header["format_version"] > FORMAT_VERSION:
        raise FeatboostError(f"{path} was made by a newer featboost. Upgrade to read it.")
    return msgspec.convert(migrate_header(header), _Header)


def _read_pipeline(read: _MemberReader, header: _Header) -> Pipeline:
    card = header.card
    aggregator_type = aggregators[header.aggregator].aggregator_type
    member_name = f"{header.aggregator}.npz"
    aggregator = (
        _read_optional_part(read, header, member_name, aggregator_type) or aggregator_type()
    )
    if bag_adjuster := _read_optional_part(read, header, _BAG_ADJUSTER_MEMBER, SiteAdjuster):
        aggregator = SiteShiftedAggregator(aggregator, bag_adjuster)
    if normalizer := _read_optional_part(read, header, _NORMALIZER_MEMBER, SizeNormalizer):
        aggregator = SizeNormalizedAggregator(aggregator, normalizer)
    site_adjuster = _read_optional_part(read, header, _SITE_ADJUSTER_MEMBER, SiteAdjuster)
    predictor_type = PREDICTOR_TYPES[header.predictor]
    postprocessor = Postprocessor(
        temperature=card.temperature if card.classes else None,
        positive_index=card.classes.index(card.positive) if card.positive else None,
        threshold=card.threshold,
        baseline_hazard=header.baseline_hazard,
    )
    return Pipeline(
        aggregator,
        CovariateEncoder(card.covariates),
        predictor_type.from_bytes(read(_PREDICTOR_MEMBER), card.head),
        postprocessor,
        site_adjuster,
    )


def _read_covariate_baseline(read: _MemberReader, header: _Header) -> CovariateBaseline | None:
    baseline = header.covariate_baseline
    if baseline is None:
        return None
    predictor_type = PREDICTOR_TYPES[baseline.predictor]
    pipeline = Pipeline(
        IdentityAggregator(),
        CovariateEncoder(header.card.covariates),
        predictor_type.from_bytes(read(_BASELINE_MEMBER), baseline.head),
        baseline.postprocessor,
    )
    return CovariateBaseline(baseline.head, pipeline)


def _read_optional_part[T](
    read: _MemberReader, header: _Header, member_name: str, part_type: type[T]
) -> T | None:
    return _read_part(read, member_name, part_type) if member_name in header.parts else None


def _read_part[T](read: _MemberReader, member_name: str, part_type: type[T]) -> T:
    arrays = np.load(io.BytesIO(read(member_name)), allow_pickle=False)
    fields = {name: array if array.ndim else array.item() for name, array in arrays.items()}
    return part_type(**migrate_fields(member_name, fields))
