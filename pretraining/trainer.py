"""One student with its prediction heads, its loss and its optimizers."""

from collections.abc import Mapping

import torch
from candidates import Candidate
from muon import Muon
from student import Student
from targets import POOLED, Targets
from torch import Tensor, nn

_KERNEL_LEARNING_RATE = 0.007
_OTHER_LEARNING_RATE = 0.002


class Trainer:
    def __init__(self, candidate: Candidate, example: Targets, device: torch.device) -> None:
        self.candidate = candidate
        self.student = Student(candidate.stages).to(device)
        self.keys = [key for key in example if key[0] in candidate.teachers]
        widths = self.student.stage_widths
        self.heads = nn.ModuleList()
        for key in self.keys:
            input_width = 2 * sum(widths) if key[1] == POOLED else widths[key[1]]
            self.heads.append(nn.Linear(input_width, example[key].shape[-1], device=device))
            nn.init.zeros_(self.heads[-1].weight)
        self.pooled_norm = nn.BatchNorm1d(2 * sum(widths), affine=False, device=device)
        weights = [*self.student.parameters(), *self.heads.parameters()]
        self.muon = Muon([weight for weight in weights if weight.ndim == 4])
        self.adam = torch.optim.Adam(
            [weight for weight in weights if weight.ndim < 4], betas=(0.9, 0.98), fused=True
        )

    def step(self, pixels: Tensor, targets: Targets, rate_factor: float) -> Tensor:
        """Update the weights on one batch, and return its loss."""
        self.muon.param_groups[0]["lr"] = _KERNEL_LEARNING_RATE * rate_factor
        self.adam.param_groups[0]["lr"] = _OTHER_LEARNING_RATE * rate_factor
        with torch.autocast(pixels.device.type, torch.bfloat16):
            loss = self._compute_loss(pixels, targets)
        loss.backward()
        for optimizer in (self.muon, self.adam):
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    def get_state(self) -> dict[str, object]:
        return {name: getattr(self, name).state_dict() for name in _STATEFUL_ATTRIBUTES}

    def load_state(self, state: Mapping[str, object]) -> None:
        for name in _STATEFUL_ATTRIBUTES:
            getattr(self, name).load_state_dict(state[name])

    def _compute_loss(self, pixels: Tensor, targets: Targets) -> Tensor:
        block_maps = self.student(pixels)
        stage_maps = [block_maps[index] for index in self.student.stage_ends]
        moments = []
        for stage_map in stage_maps:
            variance, mean = torch.var_mean(stage_map, dim=(1, 2))
            moments += [(variance.float() + 1e-4).sqrt(), mean.float()]
        # Scaled down, so that Adam's steps suit this head's many inputs.
        pooled = self.pooled_norm(torch.cat(moments, dim=1)) / 4
        losses = []
        for key, head in zip(self.keys, self.heads, strict=True):
            if key[1] == POOLED:
                error = (head(pooled) - targets[key]).float()
                losses.append(self.candidate.pooled_weight * error.square().mean())
            else:
                error = (head(stage_maps[key[1]]) - targets[key]).float()
                # The error of the spatial mean counts again, since features are pooled.
                loss = error.square().mean() + error.mean((1, 2)).square().mean()
                # A transformer's map joins two depths.
                losses.append(2 * loss if key[0].startswith("dino") else loss)
        return torch.stack(losses).sum()


_STATEFUL_ATTRIBUTES = ("student", "heads", "pooled_norm", "muon", "adam")
