"""The default tuner: gradient steps for the whole population at once, then CMA-ES for the champions."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from neuroevo.errors import check_range
from neuroevo.evolve.arena import Arena, Batch
from neuroevo.evolve.roles import EdgeGradients, Tuned
from neuroevo.evolve.tuners.black_box import CMATuner, Trial, better_of, run_cma, variants_of
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.nets.schedule import sampled_products
from neuroevo.nets.topology import starts_of

MIN_STEPS, MAX_STEPS = 30, 400
SMALL_NET = 200  # CMA-ES tunes all the numbers of a net that has at most this many
PROBE_ROWS, HARD_ROWS = 4096, 512
AUGMENTED_ROWS = 3  # against the prior on weights, a row that is augmented counts as this many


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
        self, graphs: GraphBatch, settled: np.ndarray, arena: Arena, progress: float, rng: np.random.Generator
    ) -> Tuned:
        net = self._train(graphs, 1, 1 - 0.5 * progress, arena, rng)
        return Tuned(net.graphs, _edge_gradients(net, graphs, arena, arena.lesson(PROBE_ROWS, rng)))

    def finish(self, champions: GraphBatch, arena: Arena, rng: np.random.Generator) -> GraphBatch:
        polished = self._train(champions, self.polish, 0.5, arena, rng).graphs
        champions = better_of(champions, polished, arena.verdicts)
        if not self.cma_evaluations:
            return champions
        trial = CMATuner(population_size=16, rows=PROBE_ROWS).trial(0.1, self.cma_evaluations, arena, rng)
        tuned = GraphBatch.of(self._cma(graph, trial, arena, rng) for graph in champions)
        return better_of(champions, tuned, arena.verdicts)

    @torch.enable_grad()
    def _train(
        self, graphs: GraphBatch, generations: int, rate_share: float, arena: Arena, rng: np.random.Generator
    ) -> PopulationNet:
        """Adam treats each number alone, so one optimiser on the summed loss trains each member apart."""
        per_pass = math.ceil(len(arena.rows) / self.batch_size)
        per_generation = self.steps or min(max(per_pass, MIN_STEPS), MAX_STEPS)
        rate = rate_share * (self.learning_rate or min(0.01, 0.1 / math.sqrt(per_generation)))
        steps, rows = generations * per_generation, len(arena.train) * AUGMENTED_ROWS**arena.augment.active
        net = PopulationNet(graphs, arena.device)
        is_weight = torch.as_tensor(net.schedule.order < len(graphs.weight), device=arena.device)
        decay = is_weight * (self.weight_decay / rows)
        optimiser = torch.optim.Adam(net.parameters(), betas=(0.9, 0.99), fused=True)
        for step in range(steps):
            # A warm-up, as Adam starts afresh; then a decline, so that members are judged at rest.
            optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 10, 1) * (1 - step / steps)
            x, y = arena.lesson(self.batch_size, rng)
            loss = arena.goal.objective.surrogate(arena.run(net, x), y).mean(1).sum()
            net.numbers.grad = torch.autograd.grad(loss, net.numbers)[0].addcmul_(net.numbers.detach(), decay)
            optimiser.step()
        return net

    def _cma(self, graph: Graph, trial: Trial, arena: Arena, rng: np.random.Generator) -> Graph:
        """All the numbers of a small net; the gain and bias of each output of a large one."""
        if len(graph.vector) <= SMALL_NET:
            run = variants_of(graph, trial.population_size, arena)
            return graph.with_vector(run_cma(graph.vector, run, trial._replace(sigma=0.02), rng))

        net = PopulationNet([graph], arena.device)

        def adjusted(vectors: np.ndarray, x: Tensor) -> Tensor:
            change = torch.as_tensor(vectors, dtype=torch.float32, device=arena.device)
            gain, offset = change[:, :, None].chunk(2, dim=1)
            return (arena.run(net, x).transpose(1, 2) * (1 + gain / 4) + offset).transpose(1, 2)

        found = run_cma(np.zeros(2 * graph.n_outputs), adjusted, trial, rng)
        gain, offset = np.split(found, 2)
        return graph.with_outputs(1 + gain / 4, offset)


def _edge_gradients(net: PopulationNet, graphs: GraphBatch, arena: Arena, probe: Batch) -> EdgeGradients:
    """The gradient at a weight of 0, for any edge. The hardest rows hold nearly all of it."""

    @torch.no_grad()
    def gradients(member: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        objective, schedule, numbers = arena.goal.objective, net.schedule, net.numbers.detach()
        hardness = objective.surrogate(arena.run(net, probe.x), probe.y).mean(0)
        hard = hardness.topk(min(HARD_ROWS, len(hardness))).indices
        values, sums = schedule.trace(numbers, probe.x[hard])
        with torch.enable_grad():
            outputs = values[schedule.outputs].requires_grad_()
            shaped = outputs.view(len(graphs), graphs.n_outputs, -1).transpose(1, 2)
            (upstream,) = torch.autograd.grad(objective.surrogate(shaped, probe.y[hard]).sum(), outputs)
        delta = schedule.deltas(numbers, values, sums, upstream)

        rows = schedule.row_of[graphs.joint(member, target)] - schedule.first_node
        pairs, pair = np.unique(
            rows * schedule.n_rows + schedule.row_of[graphs.joint(member, source)], return_inverse=True
        )
        offsets = starts_of(np.bincount(pairs // schedule.n_rows, minlength=len(delta)))
        pattern = [
            torch.as_tensor(array, device=arena.device) for array in (offsets, pairs % schedule.n_rows)
        ]
        # Over its standard error, or the outputs and the loudest nodes would take every edge.
        slope = sampled_products(pattern[0], pattern[1], delta, values).abs()
        spread = sampled_products(pattern[0], pattern[1], delta.square_(), values.square_()).sqrt()
        return (slope / spread.clamp(min=1e-12)).cpu().numpy()[pair]

    return gradients
