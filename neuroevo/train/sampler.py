"""Minibatches of the training rows, scaled and augmented as the evolved nets read them.

With a teacher, a *sample* is one augmented variant of one row, and has the number `variant * rows + row`.
"""

from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.outputs import Classification
from neuroevo.data.augment import Augment, moved
from neuroevo.data.inputs import InputProfile
from neuroevo.data.rows import Rows
from neuroevo.nets.batch import GraphBatch
from neuroevo.train.distillation import TeacherLogits

BLOCK_VALUES = 2**17  # rows are prepared in blocks that fit in a CPU's cache
MAX_TRANSPOSED_VALUES = 2**26  # training rows up to this size may be stored a second time, transposed
HARD_SHARE = 0.2  # this share of the samples, with the teacher's lowest margins, counts as hard


class Minibatch(NamedTuple):
    """The rows of one training step or one evaluation."""

    x: Tensor  # [N, inputs], scaled
    y: Tensor  # [N] targets, or a teacher's logits [N, classes]


class Sampler:
    """Draws minibatches from the training rows.

    Attributes:
        rows: the positions that it draws from. Instance selection may narrow them.
    """

    def __init__(
        self,
        train: Rows,
        profile: InputProfile,
        augment: Augment,
        teacher: TeacherLogits | None = None,
        of_classes: bool = True,
    ) -> None:
        self.train = train
        self.profile = profile
        self.augment = augment
        self.teacher = teacher
        self._knows_hardness = of_classes and teacher is not None
        self.device = train.x.device
        self.rows = np.arange(len(train))
        self._centre = torch.as_tensor(profile.centre, dtype=torch.float32, device=self.device)
        self._scale = torch.as_tensor(profile.scale, dtype=torch.float32, device=self.device)
        self._memory = train.x.new_empty(0)
        self._hard_share = 0.0  # of each draw; 0 draws all the samples evenly

    def scaled(self, x: Tensor) -> Tensor:
        """Turn `[N, ...]` rows into the standardised `[N, inputs]` that the nets read."""
        return (x.flatten(1) - self._centre).div_(self._scale)

    def plain(self, rows: np.ndarray) -> Minibatch:
        """Return the rows at these positions with their true targets, and without augmentation."""
        chosen = torch.as_tensor(rows, device=self.device)
        return Minibatch(self.scaled(self.train.x[chosen]), self.train.y[chosen])

    def draw(self, count: int, rng: np.random.Generator) -> Minibatch:
        """Return up to `count` rows for a gradient step, with the teacher's logits if there is one."""
        if self._hard_share:
            is_hard = rng.random(count) < self._hard_share
            return self.samples(
                self.by_hardness[hard_or_easy(is_hard, self.n_hard, len(self.by_hardness), rng)]
            )
        chosen = self._some_rows(count, rng)
        if self.teacher is None:
            x = self.augment(self.train.x.index_select(0, chosen), rng)
            y = self.train.y.index_select(0, chosen)
        else:
            variants = rng.integers(len(self.teacher.scores), size=len(chosen))
            x, y = self.teacher.at(self.train.x, chosen, torch.as_tensor(variants, device=self.device))
        return Minibatch(self.scaled(x), y)

    @cached_property
    def by_hardness(self) -> np.ndarray:
        """The numbers of all the samples, from the teacher's lowest margin to its highest."""
        assert self.teacher is not None
        scores = self.teacher.scores.flatten(0, 1)
        return Classification(scores.shape[1]).confidence(scores).cpu().numpy().argsort(kind="stable")

    @property
    def n_hard(self) -> int:
        """The number of samples, at the start of `by_hardness`, that count as hard."""
        return max(round(HARD_SHARE * len(self.by_hardness)), 1)

    def samples(self, numbers: np.ndarray) -> Minibatch:
        """Return the samples with these numbers, and the teacher's logits for them."""
        assert self.teacher is not None
        variants, rows = torch.as_tensor(np.array(np.divmod(numbers, len(self.train))), device=self.device)
        x, y = self.teacher.at(self.train.x, rows, variants)
        return Minibatch(self.scaled(x), y)

    def focused(self, share: float) -> "Sampler":
        """Return a sampler that draws this share from the hard samples, which decide a cascade's cost."""
        if not self._knows_hardness:
            return self
        other = copy(self)
        other.by_hardness = self.by_hardness  # so that it is sorted only once
        other._hard_share = share
        return other

    def draws(
        self, batches: int, count: int, rng: np.random.Generator, readers: GraphBatch | None = None
    ) -> list[Minibatch]:
        """Return several minibatches of up to `count` rows, with their true targets.

        Every rank draws the same rows, so this work is not shared and must be cheap. For that reason the
        next call overwrites the result, and inputs that none of the `readers` reads may hold stale values.
        """
        x = self.train.x
        inputs = len(self._centre)
        count = min(count, len(self.rows))
        values = batches * inputs * count
        if len(self._memory) < values:
            self._memory = x.new_zeros(values)
        memories = self._memory[:values].view(batches, inputs, count)  # transposed, as the nets read them
        on_cpu = self.device.type == "cpu"
        if readers is not None and on_cpu and not self.augment.active and x.numel() <= MAX_TRANSPOSED_VALUES:
            rows = torch.stack([self._some_rows(count, rng) for _ in range(batches)])
            places = rows.numpy()
            filled = memories.numpy()
            for read in np.flatnonzero(np.bincount(readers.source)[:inputs]):
                filled[:, read] = self._columns[read].take(places)
            return [Minibatch(memory.T, y) for memory, y in zip(memories, self.train.y[rows], strict=True)]

        size = max(16, BLOCK_VALUES // inputs) if on_cpu else count
        drawn = []
        for memory in memories:
            chosen = self._some_rows(count, rng)
            maps = self.augment.maps(count, x, rng) if self.augment.active else None
            for start in range(0, count, size):
                span = slice(start, start + size)
                block = x.index_select(0, chosen[span])
                memory[:, span] = self.scaled(block if maps is None else moved(block, maps[span])).T
            drawn.append(Minibatch(memory.T, self.train.y.index_select(0, chosen)))
        return drawn

    @cached_property
    def _columns(self) -> np.ndarray:
        """All the training rows, scaled and transposed to `[inputs, rows]`."""
        columns = self.train.x.new_empty(len(self._centre), len(self.train))
        for start in range(0, len(self.train), 256):
            columns[:, start : start + 256] = self.scaled(self.train.x[start : start + 256]).T
        return columns.numpy()

    def _some_rows(self, count: int, rng: np.random.Generator) -> Tensor:
        rows = self.rows if count >= len(self.rows) else rng.choice(self.rows, count, replace=False)
        return torch.as_tensor(rows, device=self.device)

    def draws_vary(self, count: int) -> bool:
        """Return whether two draws of `count` rows can differ."""
        return self.augment.active or count < len(self.rows)


def hard_or_easy(is_hard: np.ndarray, n_hard: int, total: int, rng: np.random.Generator) -> np.ndarray:
    """Draw a position below `n_hard` where `is_hard`, and elsewhere one from there up to `total`."""
    low = np.where(is_hard, 0, n_hard)
    high = np.where(is_hard, n_hard, total)
    return rng.integers(np.minimum(low, high - 1), high)
