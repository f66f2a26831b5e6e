"""The rows on which a cascade is timed, and how long the timing goes on."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from neuroevo.cascade.module import Cascade, predict_batched
from neuroevo.data.log import TOKEN_VALUES, Inputs, as_log

LONG_VALUES = 512 * TOKEN_VALUES  # a very long row has more values than this
LONG_FACTOR = 16  # and it is this many times longer than the median row
RARE = 0.01  # such rows are not timed if they are at most this share of all rows


class Effort(NamedTuple):
    """How long to measure, and at which batch sizes. See `latency.py` for rounds and turns."""

    rounds: int  # the most rounds at each batch size
    turn: float  # the seconds that a turn should last
    longest_turn: float  # a batch size is left out if one batch would take longer
    energy_rounds: int
    window: float  # the seconds over which an energy counter is read
    batch_sizes: Sequence[int] = (1, 32, 256)
    served: int | None = None  # one more batch size, which is never left out


SHORT = Effort(rounds=5, turn=0.004, longest_turn=0.5, energy_rounds=2, window=0.5)
THOROUGH = Effort(rounds=21, turn=0.2, longest_turn=20.0, energy_rounds=5, window=3.0)


def sample_size(shape: Sequence[int]) -> int:
    """Return how many rows of this shape are enough to time a model on."""
    return int(np.clip(4_000_000 // math.prod(shape), 1, 2048))


class Workload(NamedTuple):
    """Rows to time, with the stage that answers each and its MACs, as a cascade's time depends on them."""

    x: Any  # `Inputs`
    stage: np.ndarray  # [N]
    macs: np.ndarray  # [N]

    @classmethod
    def of(cls, cascade: Cascade, x: Inputs) -> "Workload":
        """Run `cascade` on `x` to find where each row is answered."""
        predicted = predict_batched(cascade, x)
        return cls(x, predicted.stage.numpy(), predicted.macs.numpy())

    def without_rare_long_rows(self) -> "Workload":
        """Leave out rare, very long rows. The model that drew one would seem the slowest."""
        sizes = as_log(self.x).sizes
        long = sizes > max(LONG_VALUES, LONG_FACTOR * np.median(sizes))
        return self._take(np.flatnonzero(~long)) if 0 < long.mean() <= RARE else self

    def deferred_share(self, cascade: Cascade) -> float:
        """Return the share of the rows that no stage of `cascade` answers."""
        return float(np.mean(self.stage == len(cascade.stages)))

    def reaching(self, cascade: Cascade) -> np.ndarray:
        """Return the `[stages + 1]` shares of the rows on which each stage, and then the fallback, runs."""
        deferred = self.stage == len(cascade.stages)
        # A row that fails the range check skips the stages, and so costs only the fallback's MACs.
        entered = self.macs > cascade.fallback_macs * deferred
        masks = [entered & (self.stage >= number) for number in range(len(cascade.stages))]
        return np.mean([*masks, deferred], axis=1)

    def draw(self, count: int, rng: np.random.Generator) -> "Workload":
        """Draw `count` rows in random order, so that each stage answers its usual share to within a row.

        No row is drawn twice unless there are too few.
        """
        by_stage = np.lexsort((rng.random(len(self.stage)), self.stage))
        places = (np.arange(count) + rng.random()) * len(by_stage) / count
        return self._take(rng.permutation(by_stage[places.astype(int).clip(max=len(by_stage) - 1)]))

    def draw_deferring(self, count: int, deferred: int, rng: np.random.Generator) -> "Workload":
        """Draw `count` rows, of which exactly `deferred` go furthest through the cascade."""
        furthest = self.stage == self.stage.max()
        positions = self._replace(x=torch.arange(len(self.stage)))
        drawn = [
            positions._take(np.flatnonzero(among)).draw(wanted, rng).x.numpy()
            for among, wanted in ((furthest, deferred), (~furthest, count - deferred))
            if wanted
        ]
        return self._take(rng.permutation(np.concatenate(drawn)))

    def _take(self, rows: np.ndarray) -> "Workload":
        x = self.x[torch.as_tensor(rows, device=self.x.device)]
        return Workload(x, self.stage[rows], self.macs[rows])
