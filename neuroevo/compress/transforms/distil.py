"""Recovering a changed model's accuracy, by training it on the fallback's scores."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Transform
from neuroevo.core.batches import Batch
from neuroevo.core.progress import Advance
from neuroevo.data.log import as_log, collated, short_rows
from neuroevo.train.distillation import WEIGHT_DECAY, distil

MAX_TRAINING_MACS = 8e12  # for all the steps together; training on a row takes three times its MACs
MAX_EPOCHS = 12
STEP_MULTIPLE = 20  # the default number of steps is rounded up to a multiple of this
BATCH_NORM_RATE = 0.008  # a model with batch normalisation can take a high learning rate
PLAIN_RATE = BATCH_NORM_RATE / 25


@dataclass(frozen=True)
class Distil(Transform):
    """Trains all the weights but the embeddings. Dropout stays off.

    Attributes:
        steps: the number of steps. By default, 12 epochs or as many as the compute budget allows.
        batch_size: the rows in one step. By default up to 64, and fewer for large inputs.
        learning_rate: the peak rate of AdamW. By default it depends on whether the model has batch norm.
        weight_decay: that of AdamW.
    """

    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    weight_decay: float = WEIGHT_DECAY
    stream = "slim copy"  # the name is part of what a seed gives

    def apply(self, model: nn.Module, job: CompressionJob, rng: np.random.Generator) -> nn.Module:
        batch_size = self.batch_size or job.sample_size
        steps = self.steps or _default_steps(model, job, batch_size)
        norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
        rate = self.learning_rate or (BATCH_NORM_RATE if norms else PLAIN_RATE)
        for module in model.modules():
            module.training = isinstance(module, _BatchNorm)
        with job.progress.phase("Distilling", steps) as advance:
            batches = _batches(job, rng.integers(len(job.x), size=(steps, batch_size)), advance)
            distil(model.requires_grad_(True), batches, steps, rate, self.weight_decay, job.loss)
        for norm in norms:
            norm.training = False
        return model


def _default_steps(model: nn.Module, job: CompressionJob, batch_size: int) -> int:
    rows = min(MAX_TRAINING_MACS / (3 * max(job.count_macs(model), 1)), MAX_EPOCHS * len(job.x))
    return STEP_MULTIPLE * max(math.ceil(rows / batch_size / STEP_MULTIPLE), 1)


def _batches(job: CompressionJob, draws: np.ndarray, advance: Advance) -> Iterator[tuple[Batch, Tensor]]:
    """Yield the samples at the `[steps, batch size]` positions, with their scores."""
    sizes_vary = as_log(job.x).layout.is_ragged
    for drawn in draws:
        rows = drawn[short_rows(job.x[drawn])] if sizes_vary else drawn
        yield collated(job.x[rows]), job.scores[rows]
        advance("learning the fallback's scores")
