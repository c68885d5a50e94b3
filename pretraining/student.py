"""`proposed` as it is trained: in torch, in floating point, with batch normalization."""

import numpy as np
import torch
from candidates import Stages
from numpy.typing import NDArray
from torch import Tensor, nn


class Student(nn.Module):
    def __init__(self, stages: Stages) -> None:
        super().__init__()
        self.blocks = nn.ModuleList()
        self.stage_ends: list[int] = []
        self.stage_widths = [stage[-1][2] for stage in stages]
        width = 3
        for stage in stages:
            for kernel_size, stride, filter_count in stage:
                padding = int(kernel_size == 3)
                convolution = nn.Conv2d(
                    width, filter_count, kernel_size, stride, padding, bias=False
                )
                block = nn.Sequential(convolution, nn.BatchNorm2d(filter_count), nn.ReLU(True))
                self.blocks.append(block)
                width = filter_count
            self.stage_ends.append(len(self.blocks) - 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return every block's N × H × W × C map of uint8 `pixels`."""
        sample = pixels[:, 1::4, 1::4].float()
        mean = sample.mean((1, 2, 3), keepdim=True).round()
        contrast = (sample - mean).abs().mean((1, 2, 3), keepdim=True) + (mean + 4) / 16
        values = ((pixels - mean) / contrast).permute(0, 3, 1, 2)
        maps = []
        for block in self.blocks:
            values = block(values)
            maps.append(values.permute(0, 2, 3, 1))
        return maps

    @torch.no_grad()
    def quantize_weights(self, pixels: Tensor, unit: int) -> list[NDArray[np.float32]]:
        """Return the Keras network's kernels and biases, with ranges calibrated on `pixels`."""
        self.eval()
        peaks = [[values.amax((1, 2)) for values in self(batch)] for batch in pixels.split(32)]
        arrays = []
        input_scale = torch.full((3,), 1 / unit, device=pixels.device)
        for (convolution, norm, _), *block_peaks in zip(self.blocks, *peaks, strict=True):
            # Headroom above the pool's strongest responses, for real images.
            maximum = 1.25 * torch.cat(block_peaks).quantile(0.995, dim=0)
            output_scale = maximum.clamp(min=0.25 * maximum.median()) / 255
            gain = norm.weight / (norm.running_var + norm.eps).sqrt()
            kernel = convolution.weight.permute(2, 3, 1, 0) * input_scale[:, None]
            # At stride 2 torch pads before and Keras after. Rotated by 180°, the two agree.
            arrays.append((kernel * gain / output_scale).flip(0, 1))
            arrays.append((norm.bias - norm.running_mean * gain) / output_scale / unit)
            input_scale = output_scale
        return [np.ascontiguousarray(array.cpu().numpy()) for array in arrays]
