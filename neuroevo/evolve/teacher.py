"""The fallback's scores on views of the training rows, for gradient steps to imitate.

A cascade is harmed only where a stage and the fallback disagree, so a stage does best to learn the
fallback's opinion, doubts included. The views are scored once, as the fallback costs far more than a step.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.data.augment import Augment, moved

LESSONS, MAX_VIEWS = 360_000, 64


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
    fallback: Callable[[Tensor], Tensor], x: Tensor, augment: Augment, rng: np.random.Generator
) -> Lessons:
    batches = x.split(256)
    if not augment.active:
        return Lessons(torch.cat([fallback(batch) for batch in batches])[None], None)
    views = min(max(LESSONS // len(x), 1), MAX_VIEWS)
    maps = augment.maps(views * len(x), x, rng).view(views, len(x), 2, 3)
    scores = [fallback(moved(*pair)) for view in maps for pair in zip(batches, view.split(256), strict=True)]
    return Lessons(torch.cat(scores).view(views, len(x), -1), maps)
