"""Structured pruning: removing whole channels and units from a dense network."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.models.dense import DenseNetwork, LayerSpec
from neuroevo.cascade.outputs.labels import divergence
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Transform
from neuroevo.data.log import collated

PROBE_ROWS = 1024


@dataclass(frozen=True)
class PruneChannels(Transform):
    """Narrows a `DenseNetwork`, keeping the channels that matter most to its loss.

    Attributes:
        layers: the layers of the result. They differ from the network's only in their widths.
    """

    layers: Sequence[LayerSpec]

    def apply(self, model: DenseNetwork, job: CompressionJob, rng: np.random.Generator) -> DenseNetwork:
        rows = rng.integers(len(job.x), size=PROBE_ROWS)
        importances = _importances(model.requires_grad_(True), collated(job.x[rows]), job.scores[rows])
        rankings = [importance.argsort(descending=True, stable=True) for importance in importances]
        narrow = DenseNetwork(self.layers, model.shape, model.centre, model.scale).to(model.scale.device)
        _transfer_weights(model, narrow, rankings)
        return narrow


@torch.enable_grad()
def _importances(network: DenseNetwork, x: Tensor, teacher: Tensor) -> list[Tensor]:
    """For each hidden layer, return `[channels]`: the mean squared change of a row's loss without each.

    The change is estimated to first order, as the channel's values times their gradients.
    """
    activations = []
    outputs = (x - network.centre) / network.scale
    for layer in network.layers:
        outputs = layer(outputs)
        if isinstance(layer, nn.ReLU):
            activations.append(outputs)
    gradients = torch.autograd.grad(divergence(outputs, teacher).sum(), activations)
    changes = (values.detach() * gradient for values, gradient in zip(activations, gradients, strict=True))
    return [change.reshape(*change.shape[:2], -1).sum(2).square().mean(0) for change in changes]


@torch.no_grad()
def _transfer_weights(wide: DenseNetwork, narrow: DenseNetwork, rankings: list[Tensor]) -> None:
    """Give `narrow` the weights of the channels that come first in each hidden layer's ranking."""
    kept_inputs: Tensor | slice = slice(None)
    n_inputs = wide.shape[0]
    for source, target, ranking in zip(_weighted(wide), _weighted(narrow), [*rankings, None], strict=True):
        assert source.bias is not None and target.bias is not None
        kept = slice(None) if ranking is None else ranking[: len(target.bias)]
        by_input = source.weight.reshape(len(source.bias), n_inputs, -1)
        target.weight.copy_(by_input[kept][:, kept_inputs].reshape(target.weight.shape))
        target.bias.copy_(source.bias[kept])
        kept_inputs = kept
        n_inputs = len(source.bias)


def _weighted(network: DenseNetwork) -> list[nn.Conv2d | nn.Linear]:
    return [layer for layer in network.layers if isinstance(layer, nn.Conv2d | nn.Linear)]
