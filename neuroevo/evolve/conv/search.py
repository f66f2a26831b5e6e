"""The search of `designer=conv`, in three phases.

Design: blueprints evolve, each judged after a short training. Train: the best learns for long, and is
unrolled. Prune: it is halved again and again, and every size is a champion.

Selection is spent on the blueprints, where it matters. Choosing among differently pruned or rewired copies
of one net did worse than training a single copy for that time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from neuroevo.core.errors import InputError, check_range
from neuroevo.core.seeds import generator
from neuroevo.evolve.conv.blueprints import GENES, Architecture, Blueprints
from neuroevo.evolve.conv.network import ConvNet
from neuroevo.evolve.evaluator import score
from neuroevo.evolve.search import Designer, Problem, Search, SearchSettings
from neuroevo.evolve.tuners.base import SearchSize, Tuner
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.train.pruning import can_halve, prune_with_adamw
from neuroevo.train.trainer import AdamW

EDGES_PER_PIXEL, FIRST_EDGES = 500, 400_000
LAST_EDGES_PER_OUTPUT, LAST_SHARE = 100, 0.02  # pruning stops at the lesser; the share is of the fallback
MIN_STEPS, MAX_STEPS = 120, 540  # of a trial: a pass and a half over the rows, within these
LEARNING_RATE, DECAY = 0.01, 0.04
TRAINING, PRUNING = 0.4, 0.33  # shares of `tuner.polish`: the best blueprint's training, and each round's
FULL_STEPS_EDGES = 25_000  # a larger net is pruned in fewer steps, by the square root of its size
SCORED_AT_ONCE = 512
SIZE = SearchSize(population=6, generations=3)


@dataclass(kw_only=True)
class ConvDesigner(Designer):
    max_edges: int | None = None  # edges before pruning; None: 500 for each pixel, up to 400,000
    name = "conv"

    def __post_init__(self) -> None:
        check_range("designer.max_edges", self.max_edges, 1_000, 5_000_000)

    def check(self, tuner: Tuner, search: SearchSettings, shape: tuple[int, ...] | None = None) -> None:
        if not isinstance(tuner, HybridTuner):  # it reads that tuner's settings
            raise InputError("designer=conv trains by gradients. Use tuner=hybrid, or another designer.")
        priced = search.input_cost or search.edge_cost != SearchSettings.edge_cost
        if search.instance_selection.enabled or priced:
            raise InputError(
                "designer=conv has no use for search.instance_selection, input_cost or edge_cost. "
                "Drop them, or use another designer."
            )
        if shape is not None and len(shape) != 3:
            raise InputError("designer=conv is for images, and these inputs are vectors. Use designer=neat.")

    def search_size(self, problem: Problem) -> SearchSize:
        return SIZE

    def search(self, problem: Problem, size: SearchSize, index: int) -> Search:
        return ConvSearch(self, problem, size, index)


class ConvSearch(Search):
    """Its last generation is the long training."""

    tuner: HybridTuner

    def __init__(self, designer: ConvDesigner, problem: Problem, size: SearchSize, index: int) -> None:
        super().__init__(designer.name, problem, index)
        self.population, self.generations, tuner = size.population, size.generations + 1, self.tuner
        shape, n_outputs = tuple(problem.train.x.shape[1:]), problem.fitness.objective.n_outputs
        max_edges = designer.max_edges or min(EDGES_PER_PIXEL * shape[1] * shape[2], FIRST_EDGES)
        self.blueprints = Blueprints(shape, n_outputs, max_edges)
        last = min(LAST_EDGES_PER_OUTPUT * max(n_outputs, 2), LAST_SHARE * problem.fallback_edges or math.inf)
        rounds, last = self.settings.halvings, max(last, problem.least_edges)
        self.pruning_rounds = max(0, int(math.log2(max_edges / last))) if rounds is None else rounds
        steps = math.ceil(1.5 * len(problem.train) / tuner.batch_size)
        self.trial_steps = tuner.steps or min(max(steps, MIN_STEPS), MAX_STEPS)
        rate, batch_size = tuner.learning_rate or LEARNING_RATE, max(tuner.batch_size, 2)  # for BatchNorm
        self.training = AdamW(self.evaluator.trainer, rate, DECAY * tuner.weight_decay, batch_size)
        # Every blueprint tried, best first, with its fitness and its loss on the validation rows.
        self.ranked, self.losses = np.zeros((0, len(GENES)), dtype=np.int64), np.zeros((0, 2))
        self.graphs: list[Graph] = []  # largest first

    def _evolve(self, rng: np.random.Generator) -> dict[str, Any]:
        if self.steps + 1 == self.generations:
            return self._add("train", lambda: self._unrolled(rng))
        offspring = self.blueprints.offspring(self.ranked, self.population, rng)
        layouts = [self.blueprints.layout(blueprint) for blueprint in offspring]
        sizes = [layout.edges for layout in layouts]
        losses = np.concatenate([self.losses, self.ranks.map(self.trial, layouts, sizes)])
        order = np.argsort(losses[:, 0], kind="stable")
        self.ranked, self.losses = np.concatenate([self.ranked, offspring])[order], losses[order]
        best = self.blueprints.layout(self.ranked[0])
        return self._row("design", self.losses[0], best.edges, sizes) | {"blueprint": str(best)}

    def trial(self, layout: Architecture) -> tuple[float, float]:
        """Every blueprint of a search learns from, and is judged on, the same rows."""
        return self._losses(self._trained(layout, self.trial_steps, generator(self.seed, "trial")))

    def _prune(self, rng: np.random.Generator) -> dict[str, Any]:
        graph = self.graphs[-1]
        return self._add(
            "prune", lambda: self._pruned(graph, graph.macs // 2, rng) if can_halve(graph) else graph
        )

    def _add(self, phase: str, make: Callable[[], Graph]) -> dict[str, Any]:
        before, device = [graph.macs for graph in self.graphs[-1:]], self.evaluator.device
        graph, losses = self.ranks.first(
            lambda: (made := make(), self._losses(PopulationNet([made], device)))
        )
        if not np.isfinite(losses).all():
            raise InputError("The search's training diverged. Lower tuner.learning_rate, in another run_dir.")
        if [graph.macs] != before:
            self.graphs.append(graph)
        return self._row(phase, np.array(losses), graph.macs, [np.mean([*before, graph.macs]).item()])

    def _unrolled(self, rng: np.random.Generator) -> Graph:
        steps = max(self._steps(TRAINING), self.trial_steps)
        graph = self._trained(self.blueprints.layout(self.ranked[0]), steps, rng).unrolled()
        limit = self.blueprints.max_edges  # which even a single filter can exceed
        return graph if graph.macs <= limit else self._pruned(graph, limit, rng)

    def _pruned(self, graph: Graph, edges: int, rng: np.random.Generator) -> Graph:
        steps = self._steps(PRUNING * min(1, math.sqrt(FULL_STEPS_EDGES / edges)))
        return prune_with_adamw(graph, edges, self.training, steps, rng)

    def _steps(self, share: float) -> int:
        return math.ceil(share * self.tuner.polish * self.trial_steps)

    def _trained(self, layout: Architecture, steps: int, rng: np.random.Generator) -> ConvNet:
        sampler, (shape, n_outputs, _) = self.evaluator.sampler, self.blueprints
        net = ConvNet(layout, shape, n_outputs, sampler.profile.usable, rng).to(sampler.device)
        self.training.fit(net, steps, rng)
        return net.eval()

    @torch.no_grad()
    def _losses(self, net: nn.Module) -> tuple[float, float]:
        """Fitness and validation loss. Where there is a teacher, its logits rank with least noise."""
        evaluator, fitness, validation = self.evaluator, self.evaluator.fitness, self.evaluator.validation

        def outputs(x: torch.Tensor) -> torch.Tensor:
            return torch.cat([evaluator.counter.run(net, part) for part in x.split(SCORED_AT_ONCE)], dim=1)

        def imitation(outputs: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            return fitness.objective.surrogate(outputs, logits).mean(1)

        x, y = evaluator.sampler.draw(self.settings.fitness_rows, generator(self.seed, "fitness"))
        loss = score(fitness.objective if evaluator.sampler.teacher is None else imitation, outputs(x), y)
        return loss.item(), score(fitness.judge, outputs(validation.x), validation.y).item()

    @staticmethod
    def _row(phase: str, losses: np.ndarray, best_macs: int, sizes: list[Any]) -> dict[str, Any]:
        return {
            "phase": phase,
            "population_size": len(sizes),
            "fitness": float(losses[0]),
            "validation_loss": float(losses[1]),
            "best_macs": best_macs,
            "mean_macs": float(np.mean(sizes)),
        }

    def champions(self) -> list[Graph]:
        tuner, rng = replace(self.tuner, polish=0), generator(self.seed, "finish")
        return list(tuner.finish(GraphBatch.of(self.graphs[::-1]), self.evaluator, rng))

    def state_dict(self) -> dict[str, Any]:
        graphs = [graph.state_dict() for graph in self.graphs]
        return super().state_dict() | {"ranked": self.ranked, "losses": self.losses, "champions": graphs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.ranked, self.losses = state["ranked"], state["losses"]
        self.graphs = [Graph(**graph) for graph in state["champions"]]
