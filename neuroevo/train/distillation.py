"""The fallback's scores on views of the training rows, for gradient steps to imitate.

A cascade is harmed only where a stage and the fallback disagree, so a stage does best to learn the
fallback's opinion, doubts included. The views are scored once, as the fallback costs far more than a step.
"""

from collections.abc import Callable, Iterable
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuroevo.core.batches import Batch
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.data.augment import Augment, moved
from neuroevo.data.log import batch_size_for

MAX_SCORED_ROWS, MAX_VIEWS, MAX_MACS = 360_000, 64, 10**12
TEMPERATURE, DECAY = 3.0, 0.02  # for a dense model
BATCHES_PER_ROUND = 16  # for each rank, between exchanges


class TeacherLogits(NamedTuple):
    scores: Tensor  # [views, rows, classes]
    maps: Tensor | None  # [views, rows, 2, 3]; None without augmentation

    def of(self, x: Tensor, rows: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """A random view of each of these rows of `x`, and the fallback's scores for it."""
        return self.at(
            x, rows, torch.as_tensor(rng.integers(len(self.scores), size=len(rows)), device=x.device)
        )

    def at(self, x: Tensor, rows: Tensor, view: Tensor) -> tuple[Tensor, Tensor]:
        x = x.index_select(0, rows)
        return x if self.maps is None else moved(x, self.maps[view, rows]), self.scores[view, rows]


@torch.no_grad()
def teacher_logits(
    fallback: Callable[[Tensor], Tensor],
    macs: int,
    x: Tensor,
    augment: Augment,
    rng: np.random.Generator,
    progress: Progress,
    ranks: Ranks | None = None,
) -> TeacherLogits:
    views = (
        int(np.clip(min(MAX_SCORED_ROWS, MAX_MACS // macs) // len(x), 1, MAX_VIEWS)) if augment.active else 1
    )
    maps = augment.maps(views * len(x), x, rng).view(views, len(x), 2, 3) if augment.active else None
    ranks, size = ranks or Ranks(), batch_size_for(x)
    batches, per_round = list(product(range(views), range(0, len(x), size))), BATCHES_PER_ROUND * ranks.size

    def scored(place: tuple[int, int]) -> Tensor:
        view, rows = place[0], slice(place[1], place[1] + size)
        return fallback(x[rows] if maps is None else moved(x[rows], maps[view, rows])).cpu()

    # One tensor for all: kept apart, each batch's few scores would pin the megabytes freed around them.
    scores, done = x.new_empty(0), 0
    with progress.phase("Teacher logits", len(batches)) as advance:
        for start in range(0, len(batches), per_round):
            for part in ranks.map(scored, batches[start : start + per_round]):
                scores = scores if done else part.new_empty(views * len(x), part.shape[1])
                scores[done : done + len(part)] = part
                done += len(part)
                advance("the fallback scores the training rows")
    return TeacherLogits(scores.view(views, len(x), -1).to(x.device), maps)


def divergence(scores: Tensor, teacher: Tensor) -> Tensor:
    own, wanted = (one.div(TEMPERATURE).log_softmax(1) for one in (scores, teacher))
    return TEMPERATURE**2 * F.kl_div(own, wanted, reduction="batchmean", log_target=True)


@torch.enable_grad()
def distil(model: nn.Module, batches: Iterable[tuple[Batch, Tensor]], steps: int, rate: float) -> None:
    """Train a dense model on `steps` batches, each with its teacher's scores.

    Embeddings stay as they are. Beside the teacher's, their changed rows would show which ids the log held.
    """
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.requires_grad_(False)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, betas=(0.9, 0.99), weight_decay=DECAY, fused=True)
    for step, (x, teacher) in enumerate(batches):
        optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 20, 1, (1 - step / steps) / 0.7)
        optimiser.zero_grad()
        divergence(model(x), teacher).backward()
        optimiser.step()
