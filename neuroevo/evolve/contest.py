"""Which net is the best, when a loss may be luck.

The best net and one challenger are scored again with every generation. While the best net's loss repeats
itself, the lowest loss wins. Once it varies, a net must beat the best one over several later generations, so
the loss that made it a challenger counts for nothing.
"""

import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np

from neuroevo.evolve.estimate import LossEstimate
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.optim.losses import is_better, is_same

ENTRIES = 2
REPEATS = 3  # a loss that came out the same so often in a row counts as free of noise again
MEMORY = 10  # the best net's loss is a mean over about so many generations, as a fitness may drift
MAX_TRIALS = 6


@dataclass
class Contest:
    best: Graph | None = None
    loss: float = math.nan
    last_loss: float = math.nan
    rescored: int = 0  # generations since it became the best
    doubt: int = 0  # the repeats that are still missing
    challenger: Graph | None = None
    lead: float = 0.0  # how much lower than the best net's its losses are, in all
    total: float = 0.0  # of its losses
    trials: int = 0
    challenges: int = 0
    estimate: LossEstimate = field(default_factory=LossEstimate)

    def entries(self, members: GraphBatch, favourite: Graph | None) -> GraphBatch:
        """The best net and the challenger. Under noise the favourite takes turns with the last winner."""
        if favourite and not self.trials and (not self.doubt or self.challenges % 2 == 0):
            self.challenger = favourite
        self.challenger = self.challenger or members[-1]
        return GraphBatch.of([self.best or members[0], self.challenger])

    def update(self, graphs: GraphBatch, losses: np.ndarray) -> None:
        """`graphs` end with the entries."""
        if self.best:
            self.estimate.observe(self.last_loss, float(losses[-ENTRIES]), losses[:-ENTRIES])
        self._choose(graphs, losses)
        self.estimate.update(self.loss, self.doubt > 0)

    def _choose(self, graphs: GraphBatch, losses: np.ndarray) -> None:
        winner, (own, rival) = int(losses.argsort(kind="stable")[0]), losses[-ENTRIES:].tolist()
        untried = not (self.doubt or self.rescored)
        if self.best and not math.isnan(own):
            self._rescore(own)
        if untried or not self.doubt:
            if self.best is None or is_better(losses[winner], self.loss):
                self._crown(graphs[winner], float(losses[winner]), 0)
        elif rival == own or math.isfinite(rival):
            self.lead += 0.0 if rival == own else own - rival if math.isfinite(own) else math.inf
            self.total, self.trials = self.total + rival, self.trials + 1
            if self.lead >= 0:
                # The longer a net has held out, the more it takes to replace it.
                if self.trials < min(2 + self.rescored // 4, MAX_TRIALS):
                    return
                self._crown(graphs[-1], self.total / self.trials, self.trials)
                self.last_loss = rival
        self.challenger, self.challenges = graphs[winner], self.challenges + 1
        self.lead, self.total, self.trials = 0.0, 0.0, 0

    def _rescore(self, loss: float) -> None:
        same = math.isnan(self.last_loss) or is_same(loss, self.last_loss)
        self.doubt = max(self.doubt - 1, 0) if same else REPEATS
        self.rescored, self.last_loss = self.rescored + 1, loss
        averages = self.doubt and self.rescored > 1 and math.isfinite(self.loss)
        self.loss = self.loss + (loss - self.loss) / min(self.rescored, MEMORY) if averages else loss

    def _crown(self, graph: Graph, loss: float, rescored: int) -> None:
        self.best, self.loss, self.last_loss, self.rescored = graph, loss, loss, rescored
        self.estimate.losses = [loss] * rescored

    def state_dict(self) -> dict[str, Any]:
        state = {one.name: getattr(self, one.name) for one in fields(self)}
        state["estimate"] = asdict(self.estimate)
        return state | {name: state[name] and state[name].state_dict() for name in ("best", "challenger")}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Contest":
        graphs: Any = {name: state[name] and Graph(**state[name]) for name in ("best", "challenger")}
        if "estimate" in state:
            estimate = LossEstimate(**state["estimate"])
        else:  # neuroevo 0.3.0 saved none
            noise_free = state["challenges"] > 1 and not state["doubt"]
            estimate = LossEstimate(coincidence=0.0 if noise_free else 1.0)
            estimate.update(state["loss"], state["doubt"] > 0)
        return cls(**state | graphs | {"estimate": estimate})
