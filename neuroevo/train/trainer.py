"""The one gradient loop of the evolved nets and their rivals."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.core.ranks import Ranks
from neuroevo.nets.modules import PopulationNet
from neuroevo.train.sampler import Sampler

Net = Callable[[Tensor], Tensor]  # scaled inputs [N, inputs] to outputs [P, N, outputs]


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


@dataclass(frozen=True)
class AdamW:
    """Training from scratch, or after a cut: a warm-up, the full rate for a while, then a decline to 0."""

    trainer: Trainer
    learning_rate: float
    weight_decay: float
    batch_size: int

    def fit(self, net: nn.Module, steps: int, rng: np.random.Generator, steady: float = 0) -> None:
        """The decline begins after the share `steady` of the steps."""
        decay, rate = self.weight_decay, self.learning_rate
        optimiser = torch.optim.AdamW(net.parameters(), betas=(0.9, 0.99), weight_decay=decay, fused=True)
        rates = (rate * min((step + 1) / 20, 1, (1 - step / steps) / (1 - steady)) for step in range(steps))
        self.trainer.descend(net, optimiser, rates, self.batch_size, rng)
