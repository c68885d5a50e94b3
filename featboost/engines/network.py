"""A backbone with its weights and pooling resolved."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from featboost.backbones import Backbone, find_backbone
from featboost.backbones.spec import BUILT_IN, HUB, NativeModel
from featboost.config import ExtractorOptions, Pooling
from featboost.errors import FeatboostError, Option
from featboost.images import Pixels, compute_content_hash
from featboost.store import Features, NetworkCard

type Forward = Callable[[Pixels], Features]

# Increase this when weights files are validated more strictly, so that the cache cannot bypass it.
_FILE_VALIDATION_VERSION = 1


@dataclass(frozen=True)
class Network:
    """Everything that determines a network's features.

    Attributes
    ----------
    backbone : Backbone
        The architecture and its builder.
    weights : str
        An absolute path, or "built-in", "hub", "imagenet" or "random".
    pooling : Pooling
        How feature maps are reduced to a vector.
    files_id : str
        The content hashes of the local files that it is built from; empty if there are none.
    """

    backbone: Backbone
    weights: str
    pooling: Pooling
    files_id: str

    @classmethod
    def from_options(cls, options: ExtractorOptions) -> Self:
        """Resolve the backbone's defaults, and hash the local files."""
        backbone = find_backbone(options.backbone)
        weights = options.weights or backbone.weights
        files: list[Path] = []
        if weights not in (BUILT_IN, HUB, "imagenet", "random"):
            weights = os.path.abspath(weights)
            files.append(Path(weights))
        files += _list_backbone_files(backbone)
        for file in files:
            if not file.is_file():
                raise FeatboostError(
                    f"There is no file {file}. Check its path; {Option('weights')} also takes "
                    "'imagenet' and 'random'."
                )
        files_id = "+".join(compute_content_hash(str(file)) for file in files)
        return cls(backbone, weights, options.pooling or backbone.pooling, files_id)

    @property
    def members(self) -> list[Network]:
        """The networks whose features it concatenates, or only itself.

        Under the default pooling, each member has its own default.
        """
        pooling = None if self.pooling == self.backbone.pooling else self.pooling
        member_options = (
            ExtractorOptions(backbone=member.name, weights=self.weights, pooling=pooling)
            for member in self.backbone.members
        )
        return [Network.from_options(options) for options in member_options] or [self]

    @property
    def is_default(self) -> bool:
        """Whether it has its backbone's default weights and pooling."""
        return self.weights == self.backbone.weights and self.pooling == self.backbone.pooling

    @property
    def shipped_graph(self) -> Path | None:
        """The path of its graph, if the package includes one."""
        return self.backbone.graph if self.is_default else None

    @property
    def cache_key(self) -> str:
        files_key = self.files_id and f"{self.files_id}/{_FILE_VALIDATION_VERSION}"
        fields = (self.backbone.name, self.backbone.revision, self.weights, files_key, self.pooling)
        return xxhash.xxh3_128_hexdigest(repr(fields).encode())

    def build(self) -> NativeModel:
        """Build the network in its own framework."""
        return self.backbone.build(self.weights, self.pooling)

    def build_card(
        self, size: int, weight_arrays: Iterable[NDArray[np.generic]], probes: Features
    ) -> NetworkCard:
        """Return the metadata of the built network, given its features of the probe images."""
        digest = xxhash.xxh3_64()
        parameter_count = 0
        for array in weight_arrays:
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            parameter_count += array.size
        if probes.ndim != 2 or not np.isfinite(probes).all():
            raise FeatboostError(
                f"{self.backbone.name} does not return one row of finite numbers per image. "
                "Check its weights and its last layer."
            )
        weights_id = digest.hexdigest()
        if self.files_id:
            weights_id = xxhash.xxh3_64_hexdigest(self.files_id.encode())
        elif (
            self.backbone.is_built_in
            and self.weights in (BUILT_IN, "random")
            and not self.shipped_graph
        ):
            # Computed weights differ between machines in the last bit; `probe` identifies them.
            weights_id = self.weights
        return NetworkCard(
            named=self.backbone.name,
            revision=self.backbone.revision,
            weights=self.weights,
            weights_id=weights_id,
            pooling=self.pooling,
            size=size,
            n_features=probes.shape[1],
            parameters=parameter_count,
            probe=tuple(probes[0].tolist()),
        )


def _list_backbone_files(backbone: Backbone) -> list[Path]:
    """Return the files of an onnx:PATH, timm:DIRECTORY or hf:DIRECTORY backbone."""
    if backbone.members:
        return [file for member in backbone.members for file in _list_backbone_files(member)]
    family, _, source = backbone.name.partition(":")
    path = Path(source)
    if family == "onnx":
        # A large ONNX network keeps its weights in a second file, named after the first.
        return [path, *sorted(path.parent.glob(f"{path.name}?data"))]
    if not path.is_absolute():
        return []
    if not path.is_dir():
        raise FeatboostError(
            f"There is no directory {source}. Check its path; pass a single file as "
            f"{Option('weights')}."
        )
    return sorted(file for file in path.iterdir() if file.is_file())
