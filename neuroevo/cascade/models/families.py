"""Nearest neighbours and decision trees, held as plain tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from neuroevo.runtimes.model import TorchModel

NEIGHBOURS = 16


class TensorModel(TorchModel):
    """`[N, ...]` to `[N, outputs]`. Its buffers are its constructor's arguments, and its whole state."""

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
    """The nearest remembered rows vote, by inverse squared distance."""

    kind = "neighbours"
    centre: Tensor
    scale: Tensor
    rows: Tensor
    votes: Tensor  # [rows, outputs]: one-hot classes, or the target

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.macs = self.rows.numel() + len(self.scale) + NEIGHBOURS * self.votes.shape[1]

    def _scores(self, x: Tensor) -> Tensor:
        x = (x - self.centre) / self.scale
        if torch.compiler.is_exporting():  # ONNX has no cdist, and in float32 these sums would cancel
            x, rows = x.double(), self.rows.double()
            gaps = (x.square().sum(1, True) - 2 * x @ rows.T + rows.square().sum(1)).float().relu().sqrt()
        else:
            gaps = torch.cdist(x, self.rows, compute_mode="donot_use_mm_for_euclid_dist")
        gap, nearest = gaps.topk(min(NEIGHBOURS, len(self.rows)), largest=False)
        weight = F.normalize(1 / (gap.square() + 1e-6), p=1, dim=1, eps=0)
        return _from_votes((weight[..., None] * self.votes[nearest]).sum(1))


def _from_votes(mean: Tensor) -> Tensor:
    """A mean target as it is; classes' shares as centred logarithms."""
    if mean.shape[1] == 1:
        return mean
    logits = (mean + 0.03).log()
    return logits - logits.mean(1, keepdim=True)


class Trees(TensorModel):
    """Decision trees in one table of nodes, where a leaf is its own child. A comparison counts as a MAC."""

    roots: Tensor  # [trees]
    feature: Tensor  # [nodes]
    threshold: Tensor
    children_of: Tensor  # [nodes, 2]
    value: Tensor
    depth: Tensor  # [trees]

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.macs = int(self.depth.sum()) + len(self.roots) * self.value[0].numel()
        self._steps = int(self.depth.max())

    def _leaves(self, x: Tensor) -> Tensor:
        """`[N, trees, ...]`: the value of the leaf that each row reaches."""
        node = self.roots.expand(x.shape[0], -1)
        for _ in range(self._steps):
            node = self.children_of[node, (x.gather(1, self.feature[node]) > self.threshold[node]).long()]
        return self.value[node]


class Boosting(Trees):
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
