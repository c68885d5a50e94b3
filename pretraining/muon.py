"""Momentum with orthogonalised steps (Muon), for convolutions. torch's own takes matrices only."""

import torch


class Muon(torch.optim.Optimizer):
    """Each filter is kept at unit length: batch normalisation follows, so only its direction counts."""

    def __init__(self, kernels):
        super().__init__(kernels, {"lr": 0.0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for kernel in group["params"]:
            filters, gradient = (
                tensor.permute(0, 2, 3, 1).flatten(1) for tensor in (kernel, kernel.grad)
            )
            momentum = self.state[kernel].setdefault("momentum", torch.zeros_like(gradient))
            momentum.lerp_(gradient, 0.1)
            rate = group["lr"] * max(1, filters.shape[0] / filters.shape[1]) ** 0.5
            filters = filters - rate * _orthogonalize(gradient.lerp(momentum, 0.9))
            filters = torch.nn.functional.normalize(filters).view(
                len(kernel), *kernel.shape[2:], -1
            )
            kernel.copy_(filters.permute(0, 3, 1, 2))


def _orthogonalize(matrix):
    """Newton-Schulz steps, which bring every singular value near to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    matrix = (matrix / (matrix.norm() + 1e-7)).bfloat16()
    for _ in range(4):
        gram = matrix @ matrix.T
        change = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, change, matrix, beta=3.4445)
    return matrix
