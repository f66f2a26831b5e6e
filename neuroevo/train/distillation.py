"""Distillation: training a small model to imitate the fallback's scores.

A cascade is harmed only where a stage and the fallback disagree. So a stage does best if it learns the
fallback's scores, including its doubts. The samples are scored once, before training, because the fallback
costs far more than a training step.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.outputs.labels import divergence
from neuroevo.core.batches import Batch
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.data.augment import Augment, moved
from neuroevo.data.log import Inputs
from neuroevo.train.augmented import augmented, scored

# Limits on the augmented samples that the fallback scores.
MAX_SAMPLES = 360_000
MAX_SAMPLES_PER_ROW = 64
MAX_SCORING_MACS = 10**12
# For training a dense model.
WEIGHT_DECAY = 0.02
WARM_UP_STEPS = 20
DECAYING_SHARE = 0.7  # the learning rate falls to zero over this last share of the steps


class TeacherLogits(NamedTuple):
    """The fallback's scores for several augmented variants of each training row.

    Attributes:
        scores: `[variants, rows, classes]`.
        maps: the `[variants, rows, 2, 3]` affine maps that make the variants. Without augmentation this is
            None, and the only variant is the row itself. The maps also fit a pooled image.
    """

    scores: Tensor
    maps: Tensor | None

    def samples(self, x: Tensor) -> Inputs:
        """Return all the variants of the training rows `x`, in the order of `scores.flatten(0, 1)`."""
        return x if self.maps is None else augmented(x, self.maps.flatten(0, 1))

    def at(self, x: Tensor, rows: Tensor, variants: Tensor) -> tuple[Tensor, Tensor]:
        """Return these `[N]` variants of these `[N]` rows of `x`, and their `[N, classes]` scores."""
        x = x.index_select(0, rows)
        return x if self.maps is None else moved(x, self.maps[variants, rows]), self.scores[variants, rows]


def teacher_logits(
    fallback: Callable[[Tensor], Tensor],
    macs: int,
    x: Tensor,
    augment: Augment,
    rng: np.random.Generator,
    progress: Progress,
    ranks: Ranks | None = None,
) -> TeacherLogits:
    """Score as many variants of the rows `x` as a fallback with these `macs` per row can afford."""
    parts: list[Inputs] = [x]
    maps = None
    if augment.active:
        affordable = min(MAX_SAMPLES, MAX_SCORING_MACS // macs) // len(x)
        n_variants = int(np.clip(affordable, 1, MAX_SAMPLES_PER_ROW))
        maps = augment.maps(n_variants * len(x), x, rng).view(n_variants, len(x), 2, 3)
        parts = [augmented(x, variant_maps) for variant_maps in maps]
    scores = scored(fallback, parts, progress, ranks or Ranks())
    return TeacherLogits(scores.view(len(parts), len(x), -1).to(x.device), maps)


def rate_factor(step: int, steps: int) -> float:
    """Return the factor on the learning rate at this step: a short warm-up, a plateau and a linear decay."""
    return min((step + 1) / WARM_UP_STEPS, 1, (1 - step / steps) / DECAYING_SHARE)


@torch.enable_grad()
def distil(
    model: nn.Module,
    batches: Iterable[tuple[Batch, Tensor]],
    steps: int,
    rate: float,
    weight_decay: float = WEIGHT_DECAY,
    loss: Callable[[Tensor, Tensor], Tensor] = divergence,
) -> None:
    """Train a dense model with AdamW on `steps` batches, each of which comes with its teacher's scores.

    Embeddings are not trained. By comparing them with the teacher's, anyone could see which ids the log held.
    """
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.requires_grad_(False)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True)
    for step, (x, teacher) in enumerate(batches):
        optimiser.param_groups[0]["lr"] = rate * rate_factor(step, steps)
        optimiser.zero_grad()
        loss(model(x), teacher).mean().backward()
        optimiser.step()
