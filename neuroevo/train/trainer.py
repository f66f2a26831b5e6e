"""The one gradient loop of the evolved nets and their rivals."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.core.ranks import Ranks
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.train.sampler import Sampler

Net = Callable[[Tensor], Tensor]  # scaled inputs [N, inputs] to outputs [P, N, outputs]
BETAS, PROBE_ROWS = (0.9, 0.99), 1024


class NodeStatistics(NamedTuple):
    """Over some training rows, for each input and then each node."""

    felt: np.ndarray  # the mean squared gradient at a node's sum
    mean: np.ndarray  # of the value
    variance: np.ndarray


@dataclass
class EvaluationCounter:
    """Counts the pairs of a net and a row that were run."""

    count: int = 0

    def run(self, net: Net, x: Tensor) -> Tensor:
        outputs = net(x)
        self.count += len(outputs) * len(x)
        return outputs

    def collect(self, ranks: Ranks) -> int:
        """Each rank counts its own. This moves all counts to rank 0, and gives their sum."""
        total = sum(ranks.gather(lambda: self.count))
        self.count = total if ranks.leads else 0
        return total


@dataclass(frozen=True)
class Trainer:
    sampler: Sampler
    loss: Callable[[Tensor, Tensor], Tensor]  # outputs and targets to a loss for each net and row, [P, N]
    counter: EvaluationCounter = field(default_factory=EvaluationCounter)

    @torch.enable_grad()
    def descend(
        self,
        net: Net,
        optimiser: torch.optim.Optimizer,
        rates: Iterable[float],
        batch_size: int,
        rng: np.random.Generator,
    ) -> None:
        """One step at each rate. Adam treats each number alone, so the summed loss trains each net apart."""
        for rate in rates:
            optimiser.param_groups[0]["lr"] = rate
            x, y = self.sampler.draw(batch_size, rng)
            optimiser.zero_grad()
            self.loss(self.counter.run(net, x), y).mean(1).sum().backward()
            optimiser.step()

    def backpropagated(self, net: PopulationNet, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The values of `Schedule.trace`, and the loss's gradient at each node's sum, `[nodes, N]`."""
        schedule, numbers = net.schedule, net.numbers.detach()
        values, sums = schedule.trace(numbers, x)
        with torch.enable_grad():
            outputs = values[schedule.outputs].requires_grad_()
            shaped = outputs.view(-1, net.n_outputs, len(x)).transpose(1, 2)
            (upstream,) = torch.autograd.grad(self.loss(shaped, y).sum(), outputs)
        return values, schedule.deltas(numbers, values, sums, upstream)

    @torch.no_grad()
    def statistics(self, graph: Graph, rng: np.random.Generator) -> NodeStatistics:
        net, (x, y) = PopulationNet([graph], self.sampler.device), self.sampler.draw(PROBE_ROWS, rng)
        schedule, (values, delta) = net.schedule, self.backpropagated(net, x, y)
        self.counter.count += len(x)
        felt = np.r_[np.zeros(schedule.first_node, np.float32), delta.square_().mean(1).cpu().numpy()]
        variance, mean = (one.cpu().numpy() for one in torch.var_mean(values, dim=1, correction=0))
        return NodeStatistics(*(one[schedule.row_of] for one in (felt, mean, variance)))


def rates_of(rate: float, steps: int, steady: float) -> np.ndarray:
    """A warm-up, the full rate until the share `steady` of the steps, and then a decline to 0."""
    step = np.arange(steps)
    return rate * np.minimum(np.minimum((step + 1) / 20, 1), (1 - step / steps) / (1 - steady))


@dataclass(frozen=True)
class AdamW:
    """Training from scratch, or after a cut."""

    trainer: Trainer
    learning_rate: float
    weight_decay: float
    batch_size: int

    def fit(self, net: nn.Module, steps: int, rng: np.random.Generator, steady: float = 0) -> None:
        optimiser = torch.optim.AdamW(
            net.parameters(), betas=BETAS, weight_decay=self.weight_decay, fused=True
        )
        rates = rates_of(self.learning_rate, steps, steady).tolist()
        self.trainer.descend(net, optimiser, rates, self.batch_size, rng)

    def trained(self, graph: Graph, steps: int, rng: np.random.Generator, steady: float = 0) -> Graph:
        self.fit(net := PopulationNet([graph], self.trainer.sampler.device), steps, rng, steady)
        return net.graphs[0]

    def statistics(self, graph: Graph, rng: np.random.Generator) -> NodeStatistics:
        return self.trainer.statistics(graph, rng)

    def focused(self, share: float) -> Self:
        """This share of each batch is then drawn from the views of which the teacher is least sure."""
        return replace(self, trainer=replace(self.trainer, sampler=self.trainer.sampler.focused(share)))
