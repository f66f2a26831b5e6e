"""The default tuner: gradient steps for the whole population at once, then CMA-ES for the champions."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.errors import check_range
from neuroevo.evolve.components import EdgeGradients, Tuned
from neuroevo.evolve.evaluator import Batch, RowEvaluator, sizes_of
from neuroevo.evolve.tuners.black_box import CMATuner, Trial, better_of, run_cma, streams, variants_of
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.nets.schedule import sampled_products
from neuroevo.nets.topology import starts_of

MIN_STEPS, MAX_STEPS = 30, 400
SMALL_NET = 200  # CMA-ES tunes all the numbers of a net that has at most this many
PROBE_ROWS, HARD_ROWS = 4096, 512
AUGMENTED_ROWS = 3  # against the prior on weights, a row that is augmented counts as this many


class _Trained(NamedTuple):
    graphs: GraphBatch
    net: PopulationNet | None  # this rank's share of them, if it has one


@dataclass(kw_only=True)
class HybridTuner:
    steps: int | None = None  # in each generation; None: one pass over the rows, within 30 to 400 steps
    batch_size: int = 128
    learning_rate: float | None = None  # None: 0.01, and less where a generation has many steps
    weight_decay: float = 1.0  # the precision of a Gaussian prior on weights, so it fades as rows grow
    distil: bool = True  # in front of a fallback, learn its scores in place of the labels
    polish: int = 60  # the champions' last training, in generations' worth of steps
    cma_evaluations: int = 480  # for each champion; 0 leaves CMA-ES out

    def __post_init__(self) -> None:
        check_range("tuner.steps", self.steps, 1)
        check_range("tuner.batch_size", self.batch_size, 1)
        check_range("tuner.learning_rate", self.learning_rate, 1e-9, 10)
        for name in ("weight_decay", "polish", "cma_evaluations"):
            check_range(f"tuner.{name}", getattr(self, name), 0)

    def tune(
        self,
        graphs: GraphBatch,
        settled: np.ndarray,
        evaluator: RowEvaluator,
        progress: float,
        rng: np.random.Generator,
    ) -> Tuned:
        trained = self._train_shares(graphs, 1, 1 - 0.5 * progress, evaluator, rng)
        return Tuned(trained.graphs, _edge_gradients(trained, evaluator, evaluator.lesson(PROBE_ROWS, rng)))

    def finish(self, champions: GraphBatch, evaluator: RowEvaluator, rng: np.random.Generator) -> GraphBatch:
        polished = self._train_shares(champions, self.polish, 0.5, evaluator, rng).graphs
        champions = better_of(champions, polished, evaluator.verdicts)
        if not self.cma_evaluations:
            return champions
        trial = CMATuner(population_size=16, rows=PROBE_ROWS).trial(0.1, self.cma_evaluations, evaluator, rng)
        jobs, costs = list(zip(champions, streams(rng, len(champions)), strict=True)), sizes_of(champions)
        tuned = evaluator.ranks.map(
            lambda job: self._cma(job[0], trial, evaluator, job[1]), jobs, costs.tolist()
        )
        return better_of(champions, GraphBatch.of(tuned), evaluator.verdicts)

    def _train_shares(
        self,
        graphs: GraphBatch,
        generations: int,
        rate_share: float,
        evaluator: RowEvaluator,
        rng: np.random.Generator,
    ) -> _Trained:
        """Each rank trains its share of the members, and all draw the same minibatches."""
        net = None

        def train(share: list[int]) -> list[tuple[np.ndarray, np.ndarray]]:
            nonlocal net
            net = evaluator.compiled(graphs, np.array(share))
            self._train(net, generations, rate_share, evaluator, rng)
            own = net.graphs
            weights = np.split(own.weight, own.edge_starts[1:-1])
            return list(zip(weights, np.split(own.bias, own.node_starts[1:-1]), strict=True))

        numbers = evaluator.ranks.map_shares(train, sizes_of(graphs).tolist())
        # A rank without a share has drawn nothing.
        rng.bit_generator.state = evaluator.ranks.first(lambda: rng.bit_generator.state)
        weight, bias = map(np.concatenate, zip(*numbers, strict=True))
        return _Trained(replace(graphs, weight=weight, bias=bias), net)

    @torch.enable_grad()
    def _train(
        self,
        net: PopulationNet,
        generations: int,
        rate_share: float,
        evaluator: RowEvaluator,
        rng: np.random.Generator,
    ) -> None:
        """Adam treats each number alone, so one optimiser on the summed loss trains each member apart."""
        per_pass = math.ceil(len(evaluator.rows) / self.batch_size)
        per_generation = self.steps or min(max(per_pass, MIN_STEPS), MAX_STEPS)
        rate = rate_share * (self.learning_rate or min(0.01, 0.1 / math.sqrt(per_generation)))
        steps, rows = (
            generations * per_generation,
            len(evaluator.train) * AUGMENTED_ROWS**evaluator.augment.active,
        )
        is_weight = torch.as_tensor(net.schedule.order < len(net.graphs.weight), device=evaluator.device)
        decay = is_weight * (self.weight_decay / rows)
        optimiser = torch.optim.Adam(net.parameters(), betas=(0.9, 0.99), fused=True)
        for step in range(steps):
            # A warm-up, as Adam starts afresh; then a decline, so that members are judged at rest.
            optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 10, 1) * (1 - step / steps)
            x, y = evaluator.lesson(self.batch_size, rng)
            loss = evaluator.goal.objective.surrogate(evaluator.run(net, x), y).mean(1).sum()
            net.numbers.grad = torch.autograd.grad(loss, net.numbers)[0].addcmul_(net.numbers.detach(), decay)
            optimiser.step()

    def _cma(self, graph: Graph, trial: Trial, evaluator: RowEvaluator, rng: np.random.Generator) -> Graph:
        """All the numbers of a small net; the gain and bias of each output of a large one."""
        if len(graph.vector) <= SMALL_NET:
            run = variants_of(graph, trial.population_size, evaluator)
            return graph.with_vector(run_cma(graph.vector, run, trial._replace(sigma=0.02), rng))

        net = PopulationNet([graph], evaluator.device)

        def adjusted(vectors: np.ndarray, x: Tensor) -> Tensor:
            change = torch.as_tensor(vectors, dtype=torch.float32, device=evaluator.device)
            gain, offset = change[:, :, None].chunk(2, dim=1)
            return (evaluator.run(net, x).transpose(1, 2) * (1 + gain / 4) + offset).transpose(1, 2)

        found = run_cma(np.zeros(2 * graph.n_outputs), adjusted, trial, rng)
        gain, offset = np.split(found, 2)
        return graph.with_outputs(1 + gain / 4, offset)


def _edge_gradients(trained: _Trained, evaluator: RowEvaluator, probe: Batch) -> EdgeGradients:
    """The gradient at a weight of 0, for any edge. The hardest rows hold nearly all of it."""
    ranks, net, costs = evaluator.ranks, trained.net, sizes_of(trained.graphs).tolist()

    @torch.no_grad()
    def gradients(member: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        def row_losses(share: list[int]) -> list[np.ndarray]:
            assert net is not None
            return list(
                evaluator.goal.objective.surrogate(evaluator.run(net, probe.x), probe.y).cpu().numpy()
            )

        hardness = torch.as_tensor(np.stack(ranks.map_shares(row_losses, costs))).mean(0)
        hard = hardness.topk(min(HARD_ROWS, len(hardness))).indices.to(evaluator.device)

        def slopes(share: list[int]) -> list[np.ndarray]:
            assert net is not None
            own = np.isin(member, share)
            local = np.searchsorted(share, member[own])
            found = _slopes(
                net, evaluator, Batch(probe.x[hard], probe.y[hard]), local, source[own], target[own]
            )
            return [found[local == place] for place in range(len(share))]

        result = np.empty(len(member), dtype=np.float32)
        result[np.argsort(member, kind="stable")] = np.concatenate(ranks.map_shares(slopes, costs))
        return result

    return gradients


def _slopes(
    net: PopulationNet,
    evaluator: RowEvaluator,
    rows: Batch,
    member: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
) -> np.ndarray:
    if not len(member):
        return np.zeros(0, dtype=np.float32)
    graphs, schedule, numbers = net.graphs, net.schedule, net.numbers.detach()
    values, sums = schedule.trace(numbers, rows.x)
    with torch.enable_grad():
        outputs = values[schedule.outputs].requires_grad_()
        shaped = outputs.view(len(graphs), graphs.n_outputs, -1).transpose(1, 2)
        (upstream,) = torch.autograd.grad(evaluator.goal.objective.surrogate(shaped, rows.y).sum(), outputs)
    delta = schedule.deltas(numbers, values, sums, upstream)

    readers = schedule.row_of[graphs.joint(member, target)] - schedule.first_node
    pairs, pair = np.unique(
        readers * schedule.n_rows + schedule.row_of[graphs.joint(member, source)], return_inverse=True
    )
    offsets = starts_of(np.bincount(pairs // schedule.n_rows, minlength=len(delta)))
    pattern = [
        torch.as_tensor(array, device=evaluator.device) for array in (offsets, pairs % schedule.n_rows)
    ]
    # Over its standard error, or the outputs and the loudest nodes would take every edge.
    slope = sampled_products(pattern[0], pattern[1], delta, values).abs()
    spread = sampled_products(pattern[0], pattern[1], delta.square_(), values.square_()).sqrt()
    return (slope / spread.clamp(min=1e-12)).cpu().numpy()[pair]
