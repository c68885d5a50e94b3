"""Pooling the stages of a timm or transformers network. Importing this loads torch."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from featboost.backbones.model_overrides import Embedding
from featboost.backbones.spec import select_stages
from featboost.config import Pooling

_STAGE_COUNT = 4


class HubNetwork(torch.nn.Module):
    """Normalization, a pretrained body and pooling, from uint8 pixels to features.

    Parameters
    ----------
    body : torch.nn.Module
        The pretrained network.
    size : int
        The edge length of the input in pixels.
    scaling : tuple
        The mean and the standard deviation of each channel, on a scale of 0 to 1.
    pooling : Pooling
        How feature maps are reduced to a vector.
    embedding : Embedding or None
        None selects the body's own.
    """

    def __init__(
        self,
        body: torch.nn.Module,
        size: int,
        scaling: tuple[Sequence[float], Sequence[float]],
        pooling: Pooling,
        embedding: Embedding | None,
    ) -> None:
        super().__init__()
        self.body = body
        self.size = size
        self.pooling = pooling
        self.embedding = embedding
        mean, std = scaling
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(1, -1, 1, 1))
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        images = (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std
        stages, embedding = self.compute_stages(images)
        if self.pooling == "last":
            return embedding.float()
        statistics = []
        for stage in stages:
            stage = stage.float()
            mean = stage.mean((2, 3), keepdim=True)
            statistics += [mean.flatten(1), (stage - mean).square().mean((2, 3)).sqrt()]
        # A transformer's embedding is a separate token, which the maps' means do not contain.
        if self.is_transformer and self.pooling != "cut":
            statistics.append(embedding.float())
        return torch.cat(statistics, dim=1)

    @abstractmethod
    def compute_stages(self, images: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        """Return N×C×H×W maps at several depths, and the embedding if the pooling uses it."""


class TimmNetwork(HubNetwork):
    """A HubNetwork whose body is a timm model."""

    @property
    def is_transformer(self) -> bool:
        return bool(getattr(self.body, "num_prefix_tokens", 0))

    def compute_stages(self, images: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        body = self.body
        if self.pooling == "last":
            if self.embedding:
                return [], self.compute_embedding(body.forward_features(images))
            return [], body(images)
        if not hasattr(body, "forward_intermediates"):
            return select_stages(body(images)[-_STAGE_COUNT:], self.pooling), None
        if self.is_transformer and self.pooling == "multiscale":
            tokens, stages = body.forward_intermediates(images, indices=self.depths)
            return stages, self.compute_embedding(tokens)
        stages = body.forward_intermediates(
            images, indices=self.depths, intermediates_only=True, stop_early=True
        )
        return stages, None

    def compute_embedding(self, tokens: Tensor) -> Tensor:
        """Return the embedding of the last block's `tokens`, excluding register tokens."""
        if self.embedding == "class+mean":
            patch_mean = tokens[:, self.body.num_prefix_tokens :].mean(1)
            return torch.cat([tokens[:, 0], patch_mean], dim=1)
        return tokens[:, 0] if self.embedding else self.body.forward_head(tokens, pre_logits=True)

    @cached_property
    def depths(self) -> list[int]:
        """The indices of the blocks or stages that are pooled."""
        if self.is_transformer:
            indices = [depth - 1 for depth in _select_block_depths(len(self.body.blocks))]
        else:
            zeros = self.mean.new_zeros((1, 3, self.size, self.size))
            stages = self.body.forward_intermediates(zeros, intermediates_only=True)
            indices = list(range(len(stages)))[-_STAGE_COUNT:]
        return list(select_stages(indices, self.pooling))


class TransformersNetwork(HubNetwork):
    """A HubNetwork whose body is a transformers model."""

    @property
    def is_transformer(self) -> bool:
        return hasattr(self.body.config, "patch_size") and not hasattr(self.body.config, "depths")

    def compute_stages(self, images: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        output = self.body(pixel_values=images, output_hidden_states=True)
        hidden_states = output.hidden_states
        if not self.is_transformer:
            maps = getattr(output, "reshaped_hidden_states", None) or hidden_states
            stages = select_stages(maps[-_STAGE_COUNT:], self.pooling)
            return stages, output.pooler_output.flatten(1)
        patch_count = (self.size // self.body.config.patch_size) ** 2
        depths = select_stages(_select_block_depths(len(hidden_states) - 1), self.pooling)
        patch_tokens = [hidden_states[depth][:, -patch_count:] for depth in depths]
        last_tokens = output.last_hidden_state
        if self.embedding == "pooler":
            embedding = output.pooler_output
        elif last_tokens.shape[1] > patch_count:
            embedding = last_tokens[:, 0]
        else:
            embedding = last_tokens.mean(1)
        return [tokens.transpose(1, 2).unsqueeze(3) for tokens in patch_tokens], embedding


class ImageTower(torch.nn.Module):
    """The image encoder of a CLIP-style model, with its output projection if it has one."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.tower = getattr(model, "vision_model", model)
        self.projection = getattr(model, "visual_projection", torch.nn.Identity())
        self.config = self.tower.config

    def forward(self, **inputs: object) -> object:
        output = self.tower(**inputs)
        output.pooler_output = self.projection(output.pooler_output)
        return output


def _select_block_depths(block_count: int) -> list[int]:
    """Return the 1-based indices of the blocks that end each quarter of a transformer."""
    stage_numbers = range(1, _STAGE_COUNT + 1)
    return sorted({max(1, block_count * number // _STAGE_COUNT) for number in stage_numbers})
