"""The fallback's scores on views of the training rows, for gradient steps to imitate.

A cascade is harmed only where a stage and the fallback disagree, so a stage does best to learn the
fallback's opinion, doubts included. The views are scored once, as the fallback costs far more than a step.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.data.augment import Augment, moved
from neuroevo.data.inputs import batch_size_for
from neuroevo.progress import Progress

LESSONS, MAX_VIEWS, MAX_MACS = 360_000, 64, 10**12


class Lessons(NamedTuple):
    scores: Tensor  # [views, rows, classes]
    maps: Tensor | None  # [views, rows, 2, 3]; None without augmentation

    def of(self, x: Tensor, rows: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """A random view of each of these rows of `x`, and the fallback's scores for it."""
        view = torch.as_tensor(rng.integers(len(self.scores), size=len(rows)), device=x.device)
        x = x.index_select(0, rows)
        return x if self.maps is None else moved(x, self.maps[view, rows]), self.scores[view, rows]


@torch.no_grad()
def prepare_lessons(
    fallback: Callable[[Tensor], Tensor],
    macs: int,
    x: Tensor,
    augment: Augment,
    rng: np.random.Generator,
    progress: Progress,
) -> Lessons:
    views = int(np.clip(min(LESSONS, MAX_MACS // macs) // len(x), 1, MAX_VIEWS)) if augment.active else 1
    maps = augment.maps(views * len(x), x, rng).view(views, len(x), 2, 3) if augment.active else None
    size, scores = batch_size_for(x), []
    starts = range(0, len(x), size)
    with progress.phase("Lessons", views * len(starts)) as advance:
        for view, start in product(range(views), starts):
            batch = x[start : start + size]
            scores.append(fallback(batch if maps is None else moved(batch, maps[view, start : start + size])))
            advance("the fallback scores the training rows")
    return Lessons(torch.cat(scores).view(views, len(x), -1), maps)
