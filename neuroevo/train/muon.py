"""The Muon optimiser (Jordan et al., 2024) for the weights of convolutions and dense layers.

PyTorch's own takes only matrices, one at a time, and always in bfloat16, which many processors lack.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.85
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # the coefficients of the iteration
ITERATIONS = 5


class Muon:
    """Moves each weight along its momentum, after bringing all singular values of that close to 1.

    Args:
        weights: each is `[outputs, ...]`, and counts as a matrix with one row for each output.
        weight_decay: the share of the weights that a step removes, divided by its rate.
    """

    def __init__(self, weights: Iterable[Tensor], weight_decay: float) -> None:
        self._weight_decay = weight_decay
        self._by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)  # these share their products
        self._sizes = {}
        for weight in weights:
            self._by_shape[weight.shape].append(weight)
            self._sizes[weight] = weight.detach().square().mean().sqrt().item()
        self._momenta: dict[torch.Size, Tensor] = {}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Take a step whose size is `rate` times that of the first weights. Under autocast it is faster."""
        for shape, weights in self._by_shape.items():
            # With the input channels last, the gradients of a channels-last network need no reordering.
            gradients = torch.stack([weight.grad.movedim(1, -1) for weight in weights])  # type: ignore[union-attr]
            if shape not in self._momenta:
                self._momenta[shape] = torch.zeros_like(gradients)
            momentum = self._momenta[shape].lerp_(gradients, 1 - MOMENTUM)
            matrices = gradients.lerp_(momentum, MOMENTUM).flatten(2)
            updates = orthogonalised(matrices).reshape(gradients.shape).movedim(-1, 2)
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - rate * self._weight_decay)
                weight.add_(update, alpha=-rate * self._sizes[weight] * max(matrices.shape[1:]) ** 0.5)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Return `[B, rows, columns]` matrices with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-30)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
