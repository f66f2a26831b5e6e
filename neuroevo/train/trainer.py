"""The gradient training loop that the evolved nets and their rivals share."""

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

Net = Callable[[Tensor], Tensor]  # maps scaled inputs [N, inputs] to the outputs of P nets, [P, N, outputs]
BETAS = (0.9, 0.99)  # Adam's decay rates
PROBE_ROWS = 1024  # the rows from which `NodeStatistics` are estimated
WARM_UP_STEPS = 20


class NodeStatistics(NamedTuple):
    """Statistics over some training rows, with an entry for each input and then each node."""

    felt: np.ndarray  # the mean squared gradient of the loss at the node's sum; 0 for an input
    mean: np.ndarray  # the mean of the node's value
    variance: np.ndarray  # the variance of the node's value


@dataclass
class EvaluationCounter:
    """Counts how many times a net was run on a row."""

    count: int = 0

    def run(self, net: Net, x: Tensor) -> Tensor:
        """Return the `[P, N, outputs]` of `net` on the rows `x`, and count P times N evaluations."""
        outputs = net(x)
        self.count += len(outputs) * len(x)
        return outputs

    def collect(self, ranks: Ranks) -> int:
        """Move the counts of all ranks to rank 0, and return their sum on every rank."""
        total = sum(ranks.gather(lambda: self.count))
        self.count = total if ranks.leads else 0
        return total


@dataclass(frozen=True)
class Trainer:
    """Takes gradient steps on batches from a sampler, for one net or for a whole population at once."""

    sampler: Sampler
    loss: Callable[[Tensor, Tensor], Tensor]  # maps outputs and targets to [P, N] losses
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
        """Take one optimiser step at each of the learning `rates`.

        The losses of the P nets are summed. Adam treats each parameter separately, so each net still trains
        as it would alone.
        """
        for rate in rates:
            optimiser.param_groups[0]["lr"] = rate
            x, y = self.sampler.draw(batch_size, rng)
            optimiser.zero_grad()
            self.loss(self.counter.run(net, x), y).mean(1).sum().backward()
            optimiser.step()

    def backpropagated(self, net: PopulationNet, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values of `Schedule.trace`, and the `[nodes, N]` gradients at the nodes' sums."""
        schedule = net.schedule
        numbers = net.numbers.detach()
        values, sums = schedule.trace(numbers, x)
        with torch.enable_grad():
            outputs = values[schedule.outputs].requires_grad_()
            shaped = outputs.view(-1, net.n_outputs, len(x)).transpose(1, 2)
            (upstream,) = torch.autograd.grad(self.loss(shaped, y).sum(), outputs)
        return values, schedule.deltas(numbers, values, sums, upstream)

    @torch.no_grad()
    def statistics(self, graph: Graph, rng: np.random.Generator) -> NodeStatistics:
        """Measure the values and gradients of the nodes of `graph` on a random batch."""
        net = PopulationNet([graph], self.sampler.device)
        x, y = self.sampler.draw(PROBE_ROWS, rng)
        values, gradients = self.backpropagated(net, x, y)
        self.counter.count += len(x)
        at_inputs = np.zeros(net.schedule.first_node, np.float32)
        felt = np.r_[at_inputs, gradients.square_().mean(1).cpu().numpy()]
        variance, mean = torch.var_mean(values, dim=1, correction=0)
        order = net.schedule.row_of
        return NodeStatistics(felt[order], mean.cpu().numpy()[order], variance.cpu().numpy()[order])


def rates_of(rate: float, steps: int, steady: float) -> np.ndarray:
    """Return `[steps]` learning rates: a warm-up, `rate` until the share `steady`, then a decline to 0."""
    step = np.arange(steps)
    return rate * np.minimum(np.minimum((step + 1) / WARM_UP_STEPS, 1), (1 - step / steps) / (1 - steady))


@dataclass(frozen=True)
class AdamW:
    """Trains one net with AdamW, either from scratch or after it was pruned."""

    trainer: Trainer
    learning_rate: float
    weight_decay: float
    batch_size: int

    def fit(self, net: nn.Module, steps: int, rng: np.random.Generator, steady: float = 0) -> None:
        """Train `net` in place. The learning rate starts to decline after the share `steady` of steps."""
        optimiser = torch.optim.AdamW(
            net.parameters(), betas=BETAS, weight_decay=self.weight_decay, fused=True
        )
        rates = rates_of(self.learning_rate, steps, steady).tolist()
        self.trainer.descend(net, optimiser, rates, self.batch_size, rng)

    def trained(self, graph: Graph, steps: int, rng: np.random.Generator, steady: float = 0) -> Graph:
        """Return `graph` with the weights that `fit` gives it."""
        net = PopulationNet([graph], self.trainer.sampler.device)
        self.fit(net, steps, rng, steady)
        return net.graphs[0]

    def statistics(self, graph: Graph, rng: np.random.Generator) -> NodeStatistics:
        """Return `Trainer.statistics` for `graph`."""
        return self.trainer.statistics(graph, rng)

    def focused(self, share: float) -> Self:
        """Return a trainer that draws this `share` of each batch from the teacher's least sure samples."""
        return replace(self, trainer=replace(self.trainer, sampler=self.trainer.sampler.focused(share)))
