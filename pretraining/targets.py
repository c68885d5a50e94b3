"""Batches of pixels with the whitened teacher features that a student learns to predict."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from teachers import MapKey, compute_teacher_maps
from torch import Tensor

from featboost.system import write_atomically

# The stage index in the key of a teacher's pooled features.
POOLED = -1
_COMPONENT_COUNT = 256
_FIT_CROP_COUNT = 3840
_SHARD_SIZE = 960
_TEACHER_BATCH_SIZE = 48

type Targets = dict[MapKey, Tensor]


@dataclass(frozen=True)
class Whitening:
    """The leading principal components of a map, less the mean at each position.

    They have unit variance, since a head needs the weak components as much as the strong ones.
    """

    mean: Tensor
    projection: Tensor

    @classmethod
    def from_sample(cls, sample: Tensor) -> Self:
        mean = sample.float().mean(0)
        rows = (sample - mean).flatten(0, -2)
        std = rows.std(0) + 1e-3
        variances, axes = torch.linalg.eigh((rows / std).T.cov())
        variances = variances[-_COMPONENT_COUNT:].clamp(min=1e-4)
        projection = axes[:, -_COMPONENT_COUNT:] / variances.sqrt() / std[:, None]
        return cls(mean, projection.bfloat16())

    def transform(self, features: Tensor) -> Tensor:
        return (features - self.mean).bfloat16() @ self.projection


class OnlineTargets:
    """Runs the teachers on each batch, after augmentation. This needs a GPU to be practical."""

    def __init__(self, pixels: Tensor, teacher_names: Sequence[str]) -> None:
        self.pixels = pixels
        self.teacher_names = teacher_names
        batches = pixels[:_FIT_CROP_COUNT].split(_TEACHER_BATCH_SIZE)
        samples = [self._compute_features(batch) for batch in batches]
        self.whitenings = {
            key: Whitening.from_sample(torch.cat([sample[key] for sample in samples]))
            for key in samples[0]
        }

    def sample_batch(self, batch_size: int) -> tuple[Tensor, Targets]:
        device = self.pixels.device
        pixels = self.pixels[torch.randint(len(self.pixels), (batch_size,), device=device)]
        pixels[::2] = pixels[::2].flip(2)
        channel_gains = torch.empty(batch_size, 1, 1, 3, device=device).uniform_(0.92, 1.08)
        is_grey = (pixels[..., 0] == pixels[..., 2]).flatten(1).all(1)[:, None, None, None]
        gains = torch.where(is_grey, channel_gains[..., :1], channel_gains)
        pixels = (pixels * gains).clamp_(max=255).to(torch.uint8)
        return pixels, self.compute_targets(pixels)

    def compute_targets(self, pixels: Tensor) -> Targets:
        features = self._compute_features(pixels)
        return {key: self.whitenings[key].transform(values) for key, values in features.items()}

    def _compute_features(self, pixels: Tensor) -> Targets:
        features = compute_teacher_maps(pixels, self.teacher_names)
        for name in self.teacher_names:
            maps = [values for (teacher, _), values in features.items() if teacher == name]
            moments = [torch.std_mean(values, dim=(1, 2)) for values in maps]
            features[name, POOLED] = torch.cat([part for pair in moments for part in pair], dim=1)
        return features


class CachedTargets(OnlineTargets):
    """Runs the teachers once on each crop, and keeps the targets in `directory`. For a CPU."""

    def __init__(self, pixels: Tensor, teacher_names: Sequence[str], directory: Path) -> None:
        super().__init__(pixels, teacher_names)
        prefix = "+".join(teacher_names)
        shards = [
            self._load_shard(crops, directory / f"{prefix}-{index}-{len(crops)}.pt")
            for index, crops in enumerate(pixels.split(_SHARD_SIZE))
        ]
        self.targets = {
            key: torch.cat([shard.pop(key) for shard in shards]) for key in self.whitenings
        }

    def sample_batch(self, batch_size: int) -> tuple[Tensor, Targets]:
        indices = torch.randint(len(self.pixels), (batch_size,))
        return self.pixels[indices], {key: values[indices] for key, values in self.targets.items()}

    def _load_shard(self, crops: Tensor, path: Path) -> Targets:
        if not path.exists():
            parts = [self.compute_targets(batch) for batch in crops.split(_TEACHER_BATCH_SIZE)]
            with write_atomically(path) as partial_path:
                shard = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
                torch.save(shard, partial_path)
        return torch.load(path)
