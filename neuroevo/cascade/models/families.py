"""Nearest neighbours and decision trees, held as plain tensors so that they run like any model."""

import torch
import torch.nn.functional as F
from torch import Tensor

from neuroevo.runtimes.model import TorchModel

NEIGHBOURS = 16  # the stored rows that vote on each input


class TensorModel(TorchModel):
    """Maps `[N, ...]` inputs to `[N, outputs]`. Its constructor's tensors are its whole state."""

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # splitting the rows would fix their number
            return self._scores(x.flatten(1))
        return torch.cat([self._scores(rows) for rows in x.flatten(1).split(512)])

    def _scores(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class Neighbours(TensorModel):
    """A k-nearest-neighbours model, in which each vote is weighted by the inverse squared distance."""

    kind = "neighbours"
    centre: Tensor
    scale: Tensor
    rows: Tensor  # [rows, inputs]: the stored training rows, already scaled
    votes: Tensor  # [rows, outputs]: one-hot classes, or the target

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.macs = self.rows.numel() + len(self.scale) + NEIGHBOURS * self.votes.shape[1]

    def _scores(self, x: Tensor) -> Tensor:
        x = (x - self.centre) / self.scale
        if torch.compiler.is_exporting():  # ONNX has no cdist, and in float32 these sums would cancel
            x = x.double()
            rows = self.rows.double()
            squares = x.square().sum(1, True) - 2 * x @ rows.T + rows.square().sum(1)
            distances = squares.float().relu().sqrt()
        else:
            distances = torch.cdist(x, self.rows, compute_mode="donot_use_mm_for_euclid_dist")
        distance, nearest = distances.topk(min(NEIGHBOURS, len(self.rows)), largest=False)
        weight = F.normalize(1 / (distance.square() + 1e-6), p=1, dim=1, eps=0)
        return _from_votes((weight[..., None] * self.votes[nearest]).sum(1))


def _from_votes(mean: Tensor) -> Tensor:
    """Turn the `[N, classes]` shares of the votes into centred logits. A mean target stays as it is."""
    if mean.shape[1] == 1:
        return mean
    logits = (mean + 0.03).log()
    return logits - logits.mean(1, keepdim=True)


class Trees(TensorModel):
    """Decision trees in one table of nodes, in which a leaf is its own child.

    Each comparison is counted as one MAC.
    """

    roots: Tensor  # [trees]: the first node of each
    feature: Tensor  # [nodes]: the input that each node tests
    threshold: Tensor  # [nodes]: above this value, a row goes to the second child
    children_of: Tensor  # [nodes, 2]
    value: Tensor  # [nodes, ...]: the output of each leaf
    depth: Tensor  # [trees]

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.macs = int(self.depth.sum()) + len(self.roots) * self.value[0].numel()
        self._steps = int(self.depth.max())

    def _leaves(self, x: Tensor) -> Tensor:
        """Return `[N, trees, ...]`: the value of the leaf that each row reaches in each tree."""
        node = self.roots.expand(x.shape[0], -1)
        for _ in range(self._steps):
            node = self.children_of[node, (x.gather(1, self.feature[node]) > self.threshold[node]).long()]
        return self.value[node]


class Boosting(Trees):
    """Gradient-boosted trees. `value` is `[nodes]`, and `mix` adds each tree's leaf to the outputs."""

    kind = "boosting"
    mix: Tensor  # [trees, outputs]
    offset: Tensor  # [outputs]

    def _scores(self, x: Tensor) -> Tensor:
        return self._leaves(x) @ self.mix + self.offset


class Forest(Trees):
    """Extremely randomised trees. `value` is `[nodes, outputs]`."""

    kind = "forest"

    def _scores(self, x: Tensor) -> Tensor:
        return _from_votes(self._leaves(x).mean(1))
