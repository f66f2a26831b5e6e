"""Replacing the model by a small, untrained network, and folding that network's input scaling away."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from neuroevo.cascade.models.dense import DenseNetwork, LayerSpec
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Transform
from neuroevo.data.inputs import InputProfile
from neuroevo.data.log import typical
from neuroevo.nets.graph import Graph
from neuroevo.runtimes.runtime import NotApplicable


@dataclass(frozen=True)
class Student(Transform):
    """Replaces the model by a new dense network, which scales its inputs as the evolved nets do.

    Attributes:
        layers: the network's layers.
        max_macs: the plan is skipped if the network needs this many MACs per row, or more.
    """

    layers: Sequence[LayerSpec]
    max_macs: float = float("inf")
    edits_model = False

    def apply(self, model: Any, job: CompressionJob, rng: np.random.Generator) -> DenseNetwork:
        example = typical(job.x)
        shape = example.shape[1:]
        centre = example.new_tensor(_profile(job).centre).view(shape)
        scale = example.new_tensor(_profile(job).scale).view(shape)
        if self.layers[0]["type"] == "Conv2d":  # a filter meets every pixel, so a channel has one scaling
            centre = centre.mean((1, 2), keepdim=True)
            scale = scale[:, :1, :1].clone()
        network = DenseNetwork(self.layers, shape, centre, scale).to(example.device)
        if network.macs >= self.max_macs:
            raise NotApplicable
        return network


@dataclass(frozen=True)
class FoldScaling(Transform):
    """Folds a student's input scaling into its first layer, which must not pad. That costs no accuracy."""

    @torch.no_grad()
    def apply(self, model: DenseNetwork | Graph, job: CompressionJob, rng: np.random.Generator) -> Any:
        if isinstance(model, Graph):
            return model.reading_raw(_profile(job).centre, _profile(job).scale)
        first: Any = next(layer for layer in model.layers if isinstance(layer, nn.Conv2d | nn.Linear))
        centre, scale = model.centre, model.scale
        if isinstance(first, nn.Linear):
            centre, scale = (values.expand(model.shape).flatten() for values in (centre, scale))
        first.weight /= scale
        first.bias -= (first.weight * centre).flatten(1).sum(1)
        return model.layers


def _profile(job: CompressionJob) -> InputProfile:
    assert job.trainer is not None
    return job.trainer.sampler.profile
