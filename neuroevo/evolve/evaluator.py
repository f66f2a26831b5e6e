"""Where graphs meet rows: drawing batches, scoring populations, and counting that work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.errors import InputError
from neuroevo.core.ranks import Ranks
from neuroevo.data.augment import Augment, moved
from neuroevo.data.inputs import InputProfile
from neuroevo.data.rows import Rows
from neuroevo.evolve.objectives import Objective
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.modules import PopulationNet
from neuroevo.train.distillation import TeacherLogits

MAX_OUTPUT_VALUES = 2**21  # a larger population is scored in chunks
# So is one with much work, for ranks to share. A chunk copies the inputs, so it needs edges to repay that.
CHUNK_MACS, CHUNK_EDGES_PER_INPUT = 2**26, 16
CARD_OUTPUT_VALUES = 2**27  # a card takes far larger chunks, as each costs an upload
BLOCK_VALUES = 2**17  # rows are prepared in blocks that a CPU's cache holds
MAX_COPIED_VALUES = 2**26  # training rows up to this size may be kept a second time, by input


class Batch(NamedTuple):
    x: Tensor  # [N, inputs], scaled
    y: Tensor  # [N]; in a lesson, the fallback's scores [N, classes]


@dataclass(frozen=True, kw_only=True)
class Fitness:
    """What a search minimises: `objective` on training rows, plus a price on size."""

    objective: Objective
    judge: Objective  # chooses champions, on validation rows
    mac_price: float
    input_price: float = 0.0
    lessons: TeacherLogits | None = None  # what gradient steps imitate, in place of the labels


class RowEvaluator:
    """`rows` are the positions of the training rows in play. `evaluations` counts (net, row) pairs run.

    `losses`, `fitness` and `verdicts` are shared among `ranks`, and give the same on any number of them.
    """

    def __init__(
        self,
        train: Rows,
        validation: Rows,
        profile: InputProfile,
        augment: Augment,
        goal: Fitness,
        ranks: Ranks | None = None,
    ) -> None:
        self.train, self.profile, self.augment, self.goal = train, profile, augment, goal
        self.ranks = ranks or Ranks()
        self.device = train.x.device
        self._centre, self._scale = (
            torch.as_tensor(array, dtype=torch.float32, device=self.device)
            for array in (profile.centre, profile.scale)
        )
        self.validation = Batch(self._scaled(validation.x), validation.y)
        self.rows = np.arange(len(train))
        self.evaluations = 0
        self._memory = train.x.new_empty(0)

    def collect_evaluations(self) -> int:
        """Each rank counts its own. This moves all counts to rank 0, and gives their sum."""
        total = sum(self.ranks.gather(lambda: self.evaluations))
        self.evaluations = total if self.ranks.leads else 0
        return total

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

    def draws(
        self, batches: int, count: int, rng: np.random.Generator, readers: GraphBatch | None = None
    ) -> list[Batch]:
        """Like `draw`, several times, into memory that the next call reuses.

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
            return [Batch(memory.T, y) for memory, y in zip(memories, self.train.y[rows], strict=True)]

        size, drawn = max(16, BLOCK_VALUES // inputs) if on_cpu else count, []
        for memory in memories:
            chosen = self._some_rows(count, rng)
            maps = self.augment.maps(count, x, rng) if self.augment.active else None
            for start in range(0, count, size):
                span = slice(start, start + size)
                block = x.index_select(0, chosen[span])
                memory[:, span] = self._scaled(block if maps is None else moved(block, maps[span])).T
            drawn.append(Batch(memory.T, self.train.y.index_select(0, chosen)))
        return drawn

    @cached_property
    def _columns(self) -> np.ndarray:
        """`[inputs, rows]`: all training rows, scaled."""
        columns = self.train.x.new_empty(len(self._centre), len(self.train))
        for start in range(0, len(self.train), 256):
            columns[:, start : start + 256] = self._scaled(self.train.x[start : start + 256]).T
        return columns.numpy()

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

    def run(self, net: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        outputs = net(x)
        self.evaluations += len(outputs) * len(x)
        return outputs

    @torch.no_grad()
    def outputs(self, graphs: GraphBatch, x: Tensor) -> Iterator[Tensor]:
        """`[members, N, outputs]` for one chunk of the population after another."""
        for chunk in _chunks(graphs, len(x), self.device, 1):
            yield self.run(self.compiled(graphs, chunk), x)

    def compiled(self, graphs: GraphBatch, members: np.ndarray) -> PopulationNet:
        """`members` are positions in `graphs`, in order."""
        return PopulationNet(graphs if len(members) == len(graphs) else graphs.take(members), self.device)

    @torch.no_grad()
    def losses(self, graphs: GraphBatch, batch: Batch, objective: Objective | None = None) -> np.ndarray:
        chunks = _chunks(graphs, len(batch.x), self.device, self.ranks.size)

        def on_device(chunk: np.ndarray) -> Tensor:
            outputs = self.run(self.compiled(graphs, chunk), batch.x)
            return _sound_losses(objective or self.goal.objective, outputs, batch.y)

        def scored(share: list[int]) -> list[np.ndarray]:
            """The host waits once, for the whole share."""
            losses = [on_device(chunks[index]) for index in share]
            return np.split(torch.cat(losses).cpu().numpy(), np.cumsum(list(map(len, losses)))[:-1])

        sizes = sizes_of(graphs)
        return np.concatenate(self.ranks.map_shares(scored, [sizes[chunk].sum() for chunk in chunks]))

    def fitness(self, graphs: GraphBatch, batch: Batch) -> np.ndarray:
        losses = self.losses(graphs, batch) + self.goal.mac_price * graphs.macs
        return losses + self.goal.input_price * graphs.n_inputs_read if self.goal.input_price else losses

    def verdicts(self, graphs: GraphBatch) -> np.ndarray:
        return self.losses(graphs, self.validation, self.goal.judge)


def sizes_of(graphs: GraphBatch) -> np.ndarray:
    """`[P]`: each member's weights and biases, which is what running it costs."""
    return np.diff(graphs.edge_starts) + np.diff(graphs.node_starts)


def _chunks(graphs: GraphBatch, rows: int, device: torch.device, n_ranks: int) -> list[np.ndarray]:
    """On the CPU they never depend on the number of ranks, and so neither does any rounding."""
    on_cpu = device.type == "cpu"
    members = max(1, (MAX_OUTPUT_VALUES if on_cpu else CARD_OUTPUT_VALUES) // (rows * graphs.n_outputs))
    edges = max(CHUNK_MACS // rows, CHUNK_EDGES_PER_INPUT * graphs.n_inputs)
    count = max(-(-len(graphs) // members), len(graphs.weight) // edges if on_cpu else n_ranks)
    even = count + count % 2 if count > 1 and on_cpu else count
    return np.array_split(np.arange(len(graphs)), min(even, len(graphs)))


def _sound_losses(objective: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, targets: Tensor) -> Tensor:
    losses = objective(outputs, targets).double()
    if losses.shape != outputs.shape[:1]:
        raise InputError(
            f"Expected one loss for each of {len(outputs)} nets, not shape {tuple(losses.shape)}."
        )
    return losses.masked_fill(losses.isnan() | ~outputs.sum((1, 2)).isfinite(), torch.inf)


def score(objective: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, targets: Tensor) -> np.ndarray:
    """`[P]` losses, in which a net with a NaN loss or a non-finite output ranks last."""
    return _sound_losses(objective, outputs, targets).cpu().numpy()
