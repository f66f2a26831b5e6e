"""The objective of evolved nets in front of a fallback whose answer is not its top class."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.harm import deferred_share
from neuroevo.cascade.outputs import Estimate, OutputSpec
from neuroevo.nets.graph import Graph

ERROR_WEIGHT = 0.2  # of the relative error in selection. It tells apart the nets that must defer every row
LEAST_ERROR = 1e-3  # as a share of the error of always giving the mean; a net gains nothing below it


@dataclass(frozen=True)
class Imitation:
    """An `Objective` whose `[N, k]` targets come from `OutputSpec.for_nets`.

    Where the kind has no margin, a net's last output is the logarithm of the relative error that it expects.
    Its training then follows a Laplace likelihood, so that it gives up the rows that it cannot fit, and
    spends its weights on the others.

    Attributes:
        spec: the kind of the targets.
        centre, scale: the `[k]` values that turn a net's outputs into scores.
        unit: the mean loss of always giving the mean.
        allowed: the share of the rows that a stage may answer differently.
    """

    spec: OutputSpec
    centre: Tensor
    scale: Tensor
    unit: float
    allowed: float

    @classmethod
    def of(cls, spec: OutputSpec, targets: Tensor, allowed: float, scaled: bool) -> Self:
        """Return the objective for these training targets. Nets that are `scaled` learn them standardised."""
        scale, centre = torch.std_mean(targets, 0, correction=0)
        unit = spec.loss(centre.expand_as(targets), targets).mean().item() or 1.0
        return cls(spec, centre * scaled, scale if scaled else torch.ones_like(scale), unit, allowed)

    @property
    def n_outputs(self) -> int:
        return self.spec.n_net_outputs

    def restored(self, graph: Graph) -> Graph:
        """Convert a net that has learnt standardised targets into one that gives the scores."""
        extra = (0, self.n_outputs - len(self.scale))
        gain = np.pad(self.scale.numpy(force=True), extra, constant_values=1)
        return graph.with_outputs(gain, np.pad(self.centre.numpy(force=True), extra))

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        error = self._relative_losses(outputs, targets).mean(1).sqrt()
        if isinstance(self.spec, Estimate):  # what it defers depends on the other documents of each query
            return error
        scores = torch.cat([self._scores(outputs), outputs[..., len(self.scale) :].flatten(0, 1)], 1)
        margins = self.spec.confidence(scores).view(outputs.shape[:2])
        return deferred_share(margins, ~self.right(outputs, targets), self.allowed) + ERROR_WEIGHT * error

    def surrogate(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = self._relative_losses(outputs, targets)
        if self.spec.has_margin:
            return losses
        expected = outputs[..., -1]
        return expected + (losses + LEAST_ERROR**2).sqrt() * (-expected).clamp(max=20).exp()

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (~self.right(outputs, targets)).float()

    def right(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if isinstance(self.spec, Estimate):
            losses = self._relative_losses(outputs, targets)
            return losses <= losses.median(1, keepdim=True).values
        decode = self.spec.decode
        differs = self.spec.differ(decode(self._scores(outputs)), decode(targets.repeat(len(outputs), 1)))
        return ~differs.view(outputs.shape[:2])

    def _scores(self, outputs: Tensor) -> Tensor:
        """Return the `[P x N, k]` scores of all the nets."""
        return (outputs[..., : len(self.scale)] * self.scale + self.centre).flatten(0, 1)

    def _relative_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = self.spec.loss(self._scores(outputs), targets.repeat(len(outputs), 1))
        return losses.view(outputs.shape[:2]).clamp(min=0) / self.unit
