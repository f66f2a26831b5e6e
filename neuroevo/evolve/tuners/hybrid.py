"""The default tuner: gradient steps for the whole population at once, then CMA-ES for the champions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from neuroevo.core.errors import check_range
from neuroevo.evolve.evaluator import RowEvaluator, Sample
from neuroevo.evolve.tuners.base import EdgeGradients, Generation, SearchSize, Tuned, Tuner
from neuroevo.evolve.tuners.black_box import better_of, streams
from neuroevo.evolve.tuners.weight_search import CMASearch, Tunable, TuningEffort
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.nets.schedule import sampled_products
from neuroevo.nets.topology import starts_of
from neuroevo.train.sampler import Minibatch
from neuroevo.train.trainer import Trainer

# The range of the default number of Adam steps in a generation.
MIN_STEPS = 30
MAX_STEPS = 400
SMALL_NET = 200  # CMA-ES tunes all the weights and biases of a net that has at most this many
CMA_POPULATION = 16
CMA_EVALUATIONS = 480
DECAY_FACTORS = (1, 4, 0.25, 16)  # restarts differ in weight decay, so that validation can choose it
PROBE_ROWS = 4096  # the rows on which CMA-ES scores a net, and from which the hardest ones are picked
HARD_ROWS = 512  # the hardest rows, on which the gradients of new edges are computed
AUGMENTED_ROWS = 3  # for the strength of weight decay, a row that is augmented counts as this many


@dataclass(kw_only=True)
class HybridTuner(Tuner):
    """Trains all nets of a generation together with Adam, and refines the champions with CMA-ES."""

    # Adam steps in each generation. None: one pass over the rows, within 30 to 400 steps.
    steps: int | None = None
    batch_size: int = 128  # rows in each step
    learning_rate: float | None = None  # Adam's rate. None: 0.01, or less if a generation has many steps
    weight_decay: float = 1.0  # the precision of a Gaussian prior on weights; more rows weaken its effect
    distil: bool = True  # in front of a fallback, learn its logits instead of the labels
    polish: int = 60  # the champions' final training takes as many steps as this many generations
    # Evaluations of the last CMA-ES, for each champion; 0 leaves it out. None: 480, but 0 with designer=conv.
    cma_evaluations: int | None = None
    uses_gradients = True

    def __post_init__(self) -> None:
        check_range("tuner.steps", self.steps, 1)
        check_range("tuner.batch_size", self.batch_size, 1)
        check_range("tuner.learning_rate", self.learning_rate, 1e-9, 10)
        for name in ("weight_decay", "polish", "cma_evaluations"):
            check_range(f"tuner.{name}", getattr(self, name), 0)

    @property
    def distils(self) -> bool:
        return self.distil

    def search_size(self, large: bool, distilled: bool) -> SearchSize:
        return SearchSize(6, 50) if large else SearchSize(12, 60) if distilled else SearchSize(12, 24, 4)

    def for_restart(self, index: int) -> Self:
        return replace(self, weight_decay=self.weight_decay * DECAY_FACTORS[index % len(DECAY_FACTORS)])

    def tune(self, generation: Generation, evaluator: RowEvaluator, rng: np.random.Generator) -> Tuned:
        graphs, net = self._train_shares(generation.graphs, 1, 1 - 0.5 * generation.progress, evaluator, rng)
        probe = evaluator.sampler.draw(PROBE_ROWS, rng)
        return Tuned(graphs, _edge_gradients(graphs, net, evaluator, probe))

    def finish(self, champions: GraphBatch, evaluator: RowEvaluator, rng: np.random.Generator) -> GraphBatch:
        polished, _ = self._train_shares(champions, self.polish, 0.5, evaluator, rng)
        champions = better_of(champions, polished, evaluator.validation_losses)
        evaluations = CMA_EVALUATIONS if self.cma_evaluations is None else self.cma_evaluations
        if not evaluations:
            return champions
        samples = evaluator.samples(evaluations // CMA_POPULATION, PROBE_ROWS, rng)
        effort = TuningEffort(0.1, evaluations, CMA_POPULATION, len(samples))
        jobs = list(zip(champions, streams(rng, len(champions)), strict=True))
        costs = champions.sizes.tolist()
        tuned = evaluator.ranks.map(lambda job: _cma(*job, effort, samples, evaluator.device), jobs, costs)
        return better_of(champions, GraphBatch.of(tuned), evaluator.validation_losses)

    def _train_shares(
        self,
        graphs: GraphBatch,
        generations: int,
        rate_share: float,
        evaluator: RowEvaluator,
        rng: np.random.Generator,
    ) -> tuple[GraphBatch, PopulationNet | None]:
        """Train the graphs, each on one rank, and on the same minibatches.

        Returns:
            All the trained graphs, and the module that holds the share of this rank, if it had one.
        """
        net = None

        def train(share: list[int]) -> list[tuple[np.ndarray, np.ndarray]]:
            nonlocal net
            net = PopulationNet(graphs.take(np.array(share)), evaluator.device)
            self._train(net, generations, rate_share, evaluator.trainer, rng)
            own = net.graphs
            weights = np.split(own.weight, own.edge_starts[1:-1])
            return list(zip(weights, np.split(own.bias, own.node_starts[1:-1]), strict=True))

        numbers = evaluator.ranks.map_shares(train, graphs.sizes.tolist())
        # A rank that had no nets to train has drawn no minibatches, so its generator is behind.
        rng.bit_generator.state = evaluator.ranks.first(lambda: rng.bit_generator.state)
        weight, bias = map(np.concatenate, zip(*numbers, strict=True))
        return replace(graphs, weight=weight, bias=bias), net

    def _train(
        self,
        net: PopulationNet,
        generations: int,
        rate_share: float,
        trainer: Trainer,
        rng: np.random.Generator,
    ) -> None:
        """Run the steps of this many generations, at the share `rate_share` of the learning rate."""
        sampler = trainer.sampler
        per_pass = math.ceil(len(sampler.rows) / self.batch_size)
        per_generation = self.steps or min(max(per_pass, MIN_STEPS), MAX_STEPS)
        rate = rate_share * (self.learning_rate or min(0.01, 0.1 / math.sqrt(per_generation)))
        steps = generations * per_generation
        rows = len(sampler.train) * AUGMENTED_ROWS**sampler.augment.active
        is_weight = torch.as_tensor(net.schedule.order < len(net.graphs.weight), device=sampler.device)
        decay = is_weight * (self.weight_decay / rows)
        numbers = net.numbers.detach()
        prior = net.numbers.register_hook(lambda gradient: gradient.addcmul(numbers, decay))
        # The rate warms up because Adam starts anew, and decays so that the weights settle before scoring.
        rates = (rate * min((step + 1) / 10, 1) * (1 - step / steps) for step in range(steps))
        optimiser = torch.optim.Adam(net.parameters(), betas=(0.9, 0.99), fused=True)
        trainer.descend(net, optimiser, rates, self.batch_size, rng)
        prior.remove()


@torch.no_grad()
def _cma(
    graph: Graph,
    rng: np.random.Generator,
    effort: TuningEffort,
    samples: Sequence[Sample],
    device: torch.device,
) -> Graph:
    """Tune all the weights of a small net with CMA-ES, or the gain and bias of each output of a large one."""
    if len(graph.vector) <= SMALL_NET:
        tunable = Tunable.whole(graph, effort.population_size, device)
        effort = effort._replace(sigma=0.02)
    else:
        tunable = Tunable.outputs(graph, device)
    return tunable.tuned_by(CMASearch(tunable.start, effort, rng).run(), samples) or graph


def _edge_gradients(
    graphs: GraphBatch, net: PopulationNet | None, evaluator: RowEvaluator, probe: Minibatch
) -> EdgeGradients:
    """Return a function for the gradient that any new edge would have at a weight of 0.

    It uses only the hardest rows of `probe`, which give nearly all of the gradient.
    """
    ranks = evaluator.ranks
    costs = graphs.sizes.tolist()

    @torch.no_grad()
    def gradients(member: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        def row_losses(share: list[int]) -> list[np.ndarray]:
            assert net is not None
            return list(evaluator.trainer.loss(evaluator.counter.run(net, probe.x), probe.y).cpu().numpy())

        hardness = torch.as_tensor(np.stack(ranks.map_shares(row_losses, costs))).mean(0)
        hard = hardness.topk(min(HARD_ROWS, len(hardness))).indices.to(evaluator.device)
        hardest = Minibatch(probe.x[hard], probe.y[hard])

        def slopes(share: list[int]) -> list[np.ndarray]:
            assert net is not None
            own = np.isin(member, share)
            local = np.searchsorted(share, member[own])
            found = _slopes(net, evaluator.trainer, hardest, local, source[own], target[own])
            return [found[local == place] for place in range(len(share))]

        result = np.empty(len(member), dtype=np.float32)
        result[np.argsort(member, kind="stable")] = np.concatenate(ranks.map_shares(slopes, costs))
        return result

    return gradients


def _slopes(net: PopulationNet, trainer: Trainer, rows: Minibatch, *edges: np.ndarray) -> np.ndarray:
    """Return the size of the gradient of each new edge. `edges` are the members, sources and targets."""
    member, source, target = edges
    if not len(member):
        return np.zeros(0, dtype=np.float32)
    graphs = net.graphs
    schedule = net.schedule
    values, delta = trainer.backpropagated(net, *rows)
    readers = schedule.row_of[graphs.joint(member, target)] - schedule.first_node
    pairs, pair = np.unique(
        readers * schedule.n_rows + schedule.row_of[graphs.joint(member, source)], return_inverse=True
    )
    offsets = starts_of(np.bincount(pairs // schedule.n_rows, minlength=len(delta)))
    pattern = [torch.as_tensor(array, device=delta.device) for array in (offsets, pairs % schedule.n_rows)]
    # Dividing by the standard error keeps the outputs and the nodes with large values from taking every edge.
    slope = sampled_products(pattern[0], pattern[1], delta, values).abs()
    spread = sampled_products(pattern[0], pattern[1], delta.square_(), values.square_()).sqrt()
    return (slope / spread.clamp(min=1e-12)).cpu().numpy()[pair]
