"""Minibatches of the training rows, scaled and augmented as the evolved nets read them."""

from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.data.augment import Augment, moved
from neuroevo.data.inputs import InputProfile
from neuroevo.data.rows import Rows
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.margin import top_two
from neuroevo.train.distillation import TeacherLogits

BLOCK_VALUES = 2**17  # rows are prepared in blocks that a CPU's cache holds
MAX_COPIED_VALUES = 2**26  # training rows up to this size may be kept a second time, by input
HARD_SHARE = 0.2  # of all views: those with the least margin in the teacher's scores


class Minibatch(NamedTuple):
    x: Tensor  # [N, inputs], scaled
    y: Tensor  # [N] targets, or a teacher's logits [N, classes]


class Sampler:
    """It draws from the positions `rows`, which instance selection may narrow."""

    def __init__(
        self, train: Rows, profile: InputProfile, augment: Augment, teacher: TeacherLogits | None = None
    ) -> None:
        self.train, self.profile, self.augment, self.teacher = train, profile, augment, teacher
        self.device, self.rows = train.x.device, np.arange(len(train))
        self._centre, self._scale = (
            torch.as_tensor(array, dtype=torch.float32, device=self.device)
            for array in (profile.centre, profile.scale)
        )
        self._memory, self._focus = train.x.new_empty(0), 0.0

    def scaled(self, x: Tensor) -> Tensor:
        return (x.flatten(1) - self._centre).div_(self._scale)

    def plain(self, rows: np.ndarray) -> Minibatch:
        chosen = torch.as_tensor(rows, device=self.device)
        return Minibatch(self.scaled(self.train.x[chosen]), self.train.y[chosen])

    def draw(self, count: int, rng: np.random.Generator) -> Minibatch:
        """Up to `count` different rows for a gradient step, with the teacher's logits if there is one."""
        if self._focus:
            order, hard = self.by_hardness, rng.random(count) < self._focus
            low, high = np.where(hard, 0, self.n_hard), np.where(hard, self.n_hard, len(order))
            return self.views(order[rng.integers(np.minimum(low, high - 1), high)])
        chosen = self._some_rows(count, rng)
        if self.teacher is None:
            x = self.augment(self.train.x.index_select(0, chosen), rng)
            y = self.train.y.index_select(0, chosen)
        else:
            x, y = self.teacher.of(self.train.x, chosen, rng)
        return Minibatch(self.scaled(x), y)

    @cached_property
    def by_hardness(self) -> np.ndarray:
        """The teacher's views, numbered view after view, from the least sure to the surest."""
        assert self.teacher is not None
        return torch.sub(*top_two(self.teacher.scores.flatten(0, 1))).cpu().numpy().argsort(kind="stable")

    @property
    def n_hard(self) -> int:
        return max(round(HARD_SHARE * len(self.by_hardness)), 1)

    def views(self, numbers: np.ndarray) -> Minibatch:
        assert self.teacher is not None
        view, rows = (torch.as_tensor(one, device=self.device) for one in np.divmod(numbers, len(self.train)))
        x, y = self.teacher.at(self.train.x, rows, view)
        return Minibatch(self.scaled(x), y)

    def focused(self, share: float) -> "Sampler":
        """One that draws this share of its views from the hardest, as a cascade's cost hangs on those."""
        if self.teacher is None:
            return self
        (other := copy(self)).by_hardness, other._focus = self.by_hardness, share
        return other

    def draws(
        self, batches: int, count: int, rng: np.random.Generator, readers: GraphBatch | None = None
    ) -> list[Minibatch]:
        """Several draws with their true targets, into memory that the next call reuses.

        Every rank draws the same rows, so this must be cheap: fresh pages cost more than filling them,
        and inputs that none of `readers` has an edge from may be left with stale values.
        """
        x, inputs, count = self.train.x, len(self._centre), min(count, len(self.rows))
        if len(self._memory) < (values := batches * inputs * count):
            self._memory = x.new_zeros(values)
        # Stored as the nets read them, one input's values after another.
        memories, on_cpu = self._memory[:values].view(batches, inputs, count), self.device.type == "cpu"
        if readers is not None and on_cpu and not self.augment.active and x.numel() <= MAX_COPIED_VALUES:
            rows = torch.stack([self._some_rows(count, rng) for _ in range(batches)])
            places, columns, filled = rows.numpy(), self._columns, memories.numpy()
            for read in np.flatnonzero(np.bincount(readers.source)[:inputs]):
                filled[:, read] = columns[read].take(places)
            return [Minibatch(memory.T, y) for memory, y in zip(memories, self.train.y[rows], strict=True)]

        size, drawn = max(16, BLOCK_VALUES // inputs) if on_cpu else count, []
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
        """`[inputs, rows]`: all training rows, scaled."""
        columns = self.train.x.new_empty(len(self._centre), len(self.train))
        for start in range(0, len(self.train), 256):
            columns[:, start : start + 256] = self.scaled(self.train.x[start : start + 256]).T
        return columns.numpy()

    def _some_rows(self, count: int, rng: np.random.Generator) -> Tensor:
        rows = self.rows if count >= len(self.rows) else rng.choice(self.rows, count, replace=False)
        return torch.as_tensor(rows, device=self.device)

    def draws_vary(self, count: int) -> bool:
        return self.augment.active or count < len(self.rows)
