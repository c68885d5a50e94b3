"""The pretrained teachers, and their feature maps of a batch."""

from collections.abc import Iterable
from functools import cache

import timm
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

# A teacher's name, and the index of the student's stage that predicts the map.
type MapKey = tuple[str, int]

_CONVOLUTIONAL = {
    "resnet50": ("resnet50.a1_in1k", (2, 3)),
    "mobilenet": ("mobilenetv3_small_100.lamb_in1k", (2, 3, 4)),
}
_MEAN, _STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


@cache
def load_teacher(name: str, device: torch.device) -> nn.Module:
    if name in _CONVOLUTIONAL:
        hub_name, stage_indices = _CONVOLUTIONAL[name]
        network = timm.create_model(hub_name, True, features_only=True, out_indices=stage_indices)
    else:
        network = transformers.AutoModel.from_pretrained(f"facebook/{name}")
    return network.eval().to(device, torch.bfloat16, memory_format=torch.channels_last)


@torch.no_grad()
def compute_teacher_maps(pixels: Tensor, names: Iterable[str]) -> dict[MapKey, Tensor]:
    """Return the teachers' N × H × W × C maps of uint8 `pixels`, on the student's grids."""
    mean, std = (
        _MEAN.to(pixels.device, non_blocking=True),
        _STD.to(pixels.device, non_blocking=True),
    )
    values = (pixels.permute(0, 3, 1, 2) / 255 - mean) / std
    maps = {}
    for name in names:
        network = load_teacher(name, pixels.device)
        if name in _CONVOLUTIONAL:
            stage_maps = dict(enumerate(network(values.bfloat16()), start=1))
        else:
            stage_maps = _compute_transformer_maps(network, values)
        for stage_index, stage_map in stage_maps.items():
            maps[name, stage_index] = stage_map.permute(0, 2, 3, 1)
    return maps


def _compute_transformer_maps(network: nn.Module, values: Tensor) -> dict[int, Tensor]:
    grid_size = values.shape[-1] // 16
    # Resized so that each 14 px patch covers one of the student's 16 px cells.
    resized = F.interpolate(values, 14 * grid_size, mode="bilinear").bfloat16()
    states = network(resized, output_hidden_states=True).hidden_states
    tokens = {
        depth: F.layer_norm(states[depth], states[depth].shape[-1:]) for depth in (3, 6, 9, 12)
    }

    def join_patches(*depths: int) -> Tensor:
        patches = torch.cat([tokens[depth][:, 1:] for depth in depths], dim=2)
        return patches.mT.unflatten(2, (grid_size, grid_size))

    late_map = F.avg_pool2d(join_patches(9, 12), 2)
    class_map = tokens[12][:, 0, :, None, None].expand(-1, -1, *late_map.shape[2:])
    return {2: join_patches(3, 6), 3: torch.cat([late_map, class_map], dim=1)}
