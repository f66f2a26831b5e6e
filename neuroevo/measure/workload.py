"""The rows to measure on, and how long to go on."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from neuroevo.cascade.module import Cascade, predict_batched
from neuroevo.data.log import TOKEN_VALUES, Inputs, as_log

LONG_VALUES, LONG_FACTOR, RARE = 512 * TOKEN_VALUES, 16, 0.01  # the factor is over the median row


class Effort(NamedTuple):
    rounds: int  # at each batch size; in a round each arm has a turn
    turn: float  # the seconds that a turn should last
    longest_turn: float  # a batch size is left out if one batch would take longer
    energy_rounds: int
    window: float  # the seconds over which an energy counter is read
    batch_sizes: Sequence[int] = (1, 32, 256)
    served: int | None = None  # one more batch size, which is never left out


SHORT = Effort(rounds=5, turn=0.004, longest_turn=0.5, energy_rounds=2, window=0.5)
THOROUGH = Effort(rounds=21, turn=0.2, longest_turn=20.0, energy_rounds=5, window=3.0)


def sample_size(shape: Sequence[int]) -> int:
    """Rows enough to time a model on."""
    return int(np.clip(4_000_000 // math.prod(shape), 1, 2048))


class Workload(NamedTuple):
    """A cascade's time depends on where its rows are answered, so each row comes with that."""

    x: Any  # `Inputs`
    stage: np.ndarray  # [N]
    macs: np.ndarray  # [N]

    @classmethod
    def of(cls, cascade: Cascade, x: Inputs) -> "Workload":
        predicted = predict_batched(cascade, x)
        return cls(x, predicted.stage.numpy(), predicted.macs.numpy())

    def in_memory(self, most_values: int) -> "Workload":
        """A log's rows are drawn thousands of times over, so if they fit they are fetched only once."""
        return self._replace(x=as_log(self.x).prefetched(most_values))

    def without_rare_long_rows(self) -> "Workload":
        """Leave out rows that are both very long and rare, as the arm that drew one would seem slowest."""
        sizes = as_log(self.x).sizes
        long = sizes > max(LONG_VALUES, LONG_FACTOR * np.median(sizes))
        return self._take(np.flatnonzero(~long)) if 0 < long.mean() <= RARE else self

    def deferred_share(self, cascade: Cascade) -> float:
        return float(np.mean(self.stage == len(cascade.stages)))

    def draw(self, count: int, rng: np.random.Generator) -> "Workload":
        """Rows in random order, of which each stage answers its share to within one row.

        No row comes twice unless there are too few.
        """
        by_stage = np.lexsort((rng.random(len(self.stage)), self.stage))
        places = (np.arange(count) + rng.random()) * len(by_stage) / count
        return self._take(rng.permutation(by_stage[places.astype(int).clip(max=len(by_stage) - 1)]))

    def draw_deferring(self, count: int, deferred: int, rng: np.random.Generator) -> "Workload":
        """Like `draw`, with exactly `deferred` of the rows that go furthest."""
        furthest = self.stage == self.stage.max()
        positions = self._replace(x=torch.arange(len(self.stage)))
        drawn = [
            positions._take(np.flatnonzero(among)).draw(wanted, rng).x.numpy()
            for among, wanted in ((furthest, deferred), (~furthest, count - deferred))
            if wanted
        ]
        return self._take(rng.permutation(np.concatenate(drawn)))

    def _take(self, rows: np.ndarray) -> "Workload":
        return Workload(
            self.x[torch.as_tensor(rows, device=self.x.device)], self.stage[rows], self.macs[rows]
        )
