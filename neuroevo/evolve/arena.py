"""Where graphs meet rows: drawing batches, scoring populations, and counting that work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.data.augment import Augment
from neuroevo.data.inputs import InputProfile
from neuroevo.data.rows import Rows
from neuroevo.evolve.objectives import Objective
from neuroevo.evolve.teacher import Lessons
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.modules import PopulationNet
from neuroevo.optim.losses import as_losses

MAX_OUTPUT_VALUES = 2**21  # a larger population is scored in chunks


class Batch(NamedTuple):
    x: Tensor  # [N, inputs], scaled
    y: Tensor  # [N]; in a lesson, the fallback's scores [N, classes]


@dataclass(frozen=True, kw_only=True)
class Goal:
    """What a search minimises: `objective` on training rows, plus a price on size."""

    objective: Objective
    judge: Objective  # chooses champions, on validation rows
    mac_price: float
    input_price: float = 0.0
    lessons: Lessons | None = None  # what gradient steps imitate, in place of the labels


class Arena:
    """`rows` are the positions of the training rows in play. `evaluations` counts (net, row) pairs run."""

    def __init__(
        self, train: Rows, validation: Rows, profile: InputProfile, augment: Augment, goal: Goal
    ) -> None:
        self.train, self.profile, self.augment, self.goal = train, profile, augment, goal
        self.device = train.x.device
        self._centre, self._scale = (
            torch.as_tensor(array, dtype=torch.float32, device=self.device)
            for array in (profile.centre, profile.scale)
        )
        self.validation = Batch(self._scaled(validation.x), validation.y)
        self.rows = np.arange(len(train))
        self.evaluations = 0

    def _scaled(self, x: Tensor) -> Tensor:
        return (x.flatten(1) - self._centre).div_(self._scale)

    def plain(self, rows: np.ndarray) -> Batch:
        chosen = torch.as_tensor(rows, device=self.device)
        return Batch(self._scaled(self.train.x[chosen]), self.train.y[chosen])

    def draw(self, count: int, rng: np.random.Generator) -> Batch:
        """Up to `count` different rows of those in play, augmented."""
        chosen = self._some_rows(count, rng)
        x = self.augment(self.train.x.index_select(0, chosen), rng)
        return Batch(self._scaled(x), self.train.y.index_select(0, chosen))

    def lesson(self, count: int, rng: np.random.Generator) -> Batch:
        """Like `draw`, for an objective's surrogate."""
        if self.goal.lessons is None:
            return self.draw(count, rng)
        x, scores = self.goal.lessons.of(self.train.x, self._some_rows(count, rng), rng)
        return Batch(self._scaled(x), scores)

    def _some_rows(self, count: int, rng: np.random.Generator) -> Tensor:
        rows = self.rows if count >= len(self.rows) else rng.choice(self.rows, count, replace=False)
        return torch.as_tensor(rows, device=self.device)

    def draws_vary(self, count: int) -> bool:
        return self.augment.active or count < len(self.rows)

    def run(self, net: PopulationNet, x: Tensor) -> Tensor:
        outputs = net(x)
        self.evaluations += len(outputs) * len(x)
        return outputs

    @torch.no_grad()
    def outputs(self, graphs: GraphBatch, x: Tensor) -> Iterator[Tensor]:
        """`[members, N, outputs]` for one chunk of the population after another."""
        members = max(1, MAX_OUTPUT_VALUES // (len(x) * graphs.n_outputs))
        for start in range(0, len(graphs), members):
            chunk = np.arange(start, min(start + members, len(graphs)))
            yield self.run(
                PopulationNet(graphs if len(chunk) == len(graphs) else graphs.take(chunk), self.device), x
            )

    def losses(self, graphs: GraphBatch, batch: Batch, objective: Objective | None = None) -> np.ndarray:
        objective = objective or self.goal.objective
        return np.concatenate([score(objective, chunk, batch.y) for chunk in self.outputs(graphs, batch.x)])

    def fitness(self, graphs: GraphBatch, batch: Batch) -> np.ndarray:
        losses = self.losses(graphs, batch) + self.goal.mac_price * graphs.macs
        return losses + self.goal.input_price * graphs.n_inputs_read if self.goal.input_price else losses

    def verdicts(self, graphs: GraphBatch) -> np.ndarray:
        return self.losses(graphs, self.validation, self.goal.judge)


def score(objective: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, targets: Tensor) -> np.ndarray:
    """`[P]` losses, in which a net with a NaN loss or a non-finite output ranks last."""
    losses = as_losses(objective(outputs, targets).cpu().numpy(), len(outputs))
    return np.where(np.isnan(losses) | ~outputs.sum((1, 2)).isfinite().cpu().numpy(), np.inf, losses)
