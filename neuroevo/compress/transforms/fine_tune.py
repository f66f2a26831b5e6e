"""Ending a small network's training on the plain rows, because augmented samples can be too hard for it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Transform
from neuroevo.data.augment import Augment
from neuroevo.data.inputs import InputProfile
from neuroevo.nets.graph import Graph
from neuroevo.train.sampler import Sampler
from neuroevo.train.trainer import AdamW


@dataclass(frozen=True)
class FineTune(Transform):
    """Trains a student or a graph on the training rows and their labels, with the evolved nets' AdamW."""

    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float

    def apply(self, model: DenseNetwork | Graph, job: CompressionJob, rng: np.random.Generator) -> Any:
        assert job.trainer is not None
        sampler = job.trainer.sampler
        plain = replace(job.trainer, sampler=Sampler(sampler.train, sampler.profile, Augment()))
        training = AdamW(plain, self.learning_rate, self.weight_decay, self.batch_size)
        if isinstance(model, Graph):
            return training.trained(model, self.steps, rng)
        training.fit(_AsPopulation(model, sampler.profile), self.steps, rng)
        return model


class _AsPopulation(nn.Module):
    """Gives a dense network the trainer's interface: scaled `[N, inputs]` to `[1, N, classes]`."""

    def __init__(self, network: DenseNetwork, profile: InputProfile) -> None:
        super().__init__()
        self.network = network
        self._centre = network.centre.new_tensor(profile.centre)
        self._scale = network.scale.new_tensor(profile.scale)

    def forward(self, scaled: Tensor) -> Tensor:
        x = scaled * self._scale + self._centre
        return self.network(x.view(-1, *self.network.shape))[None]
