"""The search of `designer=conv`, in three phases.

Design: blueprints evolve, each judged after a short training. Train: the best learns for long, and is
unrolled. Prune: it is halved again and again, and every size is a champion.

Selection is spent on the blueprints, where it matters. Choosing among differently pruned or rewired copies
of one net did worse than training a single copy for that time.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from neuroevo.core.errors import InputError, check_range
from neuroevo.core.seeds import generator
from neuroevo.evolve.conv.blueprints import GENES, Architecture, Blueprints
from neuroevo.evolve.conv.network import ConvNet
from neuroevo.evolve.evaluator import RowEvaluator, score
from neuroevo.evolve.pruning import can_halve, cut_sizes, strongest
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet

EDGES_PER_PIXEL, FIRST_EDGES = 500, 400_000
LAST_EDGES_PER_OUTPUT, LAST_SHARE = 100, 0.02  # halving stops at the lesser; the share is of the fallback
MIN_STEPS, MAX_STEPS = 120, 540  # of a trial: a pass and a half over the rows, within these
LEARNING_RATE, DECAY = 0.01, 0.04
# Shares of `tuner.polish`: the best blueprint's training, and each halving's.
TRAINING, HALVING = 0.4, 0.33
RESTING = 0.4  # the part of a halving's steps that follows its last cut
# A net larger than these gets fewer steps, and a lower rate, by the square root of its size.
FULL_STEPS_EDGES, FULL_RATE_EDGES = 25_000, 4_000
SCORED_AT_ONCE = 512


@dataclass(kw_only=True)
class ConvSettings:
    max_edges: int | None = None  # of the net before pruning; None: 500 for each pixel, up to 400,000

    def __post_init__(self) -> None:
        check_range("designer.max_edges", self.max_edges, 1_000, 5_000_000)


class ConvEvolution:
    """Stands in for `Evolution`. Its `generations` count the steps of all three phases."""

    def __init__(
        self,
        settings: ConvSettings,
        tuner: HybridTuner,
        evaluator: RowEvaluator,
        *,
        population: int,
        generations: int,
        fitness_rows: int,
        seed: int,
        halvings: int | None,
        fallback_macs: int,
    ) -> None:
        self.tuner, self.evaluator, self.seed = tuner, evaluator, seed
        self.population, self.designs, self.fitness_rows = population, generations, fitness_rows
        shape, n_outputs = tuple(evaluator.train.x.shape[1:]), evaluator.goal.objective.n_outputs
        max_edges = settings.max_edges or min(EDGES_PER_PIXEL * shape[1] * shape[2], FIRST_EDGES)
        self.blueprints = Blueprints(shape, n_outputs, max_edges)
        if halvings is None:
            last = min(LAST_EDGES_PER_OUTPUT * max(n_outputs, 2), LAST_SHARE * fallback_macs or math.inf)
            halvings = max(0, int(math.log2(max_edges / last)))
        self.generations, self.generation = generations + 1 + halvings, 0
        steps = math.ceil(1.5 * len(evaluator.train) / tuner.batch_size)
        self.trial_steps = tuner.steps or min(max(steps, MIN_STEPS), MAX_STEPS)
        # Every blueprint tried, best first, with its fitness and its loss on the validation rows.
        self.ranked, self.losses = np.zeros((0, len(GENES)), dtype=np.int64), np.zeros((0, 2))
        self.champions: list[Graph] = []

    def step(self) -> dict[str, Any]:
        """Run one generation, the long training or one halving, and give its row of the history."""
        rng = generator(self.seed, "generation", self.generation)
        row = self._design(rng) if self.generation < self.designs else self._descend(rng)
        self.generation += 1
        return {"step": self.generation, **row, "row_evaluations": self.evaluator.collect_evaluations()}

    def _design(self, rng: np.random.Generator) -> dict[str, Any]:
        offspring = self.blueprints.offspring(self.ranked, self.population, rng)
        layouts = [self.blueprints.layout(blueprint) for blueprint in offspring]
        sizes = [layout.edges for layout in layouts]
        losses = np.concatenate([self.losses, self.evaluator.ranks.map(self.trial, layouts, sizes)])
        order = np.argsort(losses[:, 0], kind="stable")
        self.ranked, self.losses = np.concatenate([self.ranked, offspring])[order], losses[order]
        best = self.blueprints.layout(self.ranked[0])
        return self._row("design", self.losses[0], best.edges, sizes) | {"blueprint": str(best)}

    def trial(self, layout: Architecture) -> tuple[float, float]:
        """Every blueprint of a search learns from, and is judged on, the same rows."""
        return self._losses(self._trained(layout, self.trial_steps, generator(self.seed, "trial")))

    def _descend(self, rng: np.random.Generator) -> dict[str, Any]:
        before = [graph.macs for graph in self.champions[-1:]]
        phase, make = ("prune", self._halved) if before else ("train", self._founder)

        def work() -> tuple[Graph, tuple[float, float]]:
            graph = make(rng)
            return graph, self._losses(PopulationNet([graph], self.evaluator.device))

        graph, losses = self.evaluator.ranks.first(work)
        if not np.isfinite(losses).all():
            raise InputError("The search's training diverged. Lower tuner.learning_rate, in another run_dir.")
        if [graph.macs] != before:
            self.champions.append(graph)
        return self._row(phase, np.array(losses), graph.macs, [np.mean([*before, graph.macs]).item()])

    def _founder(self, rng: np.random.Generator) -> Graph:
        steps = max(self._steps(TRAINING), self.trial_steps)
        graph = self._trained(self.blueprints.layout(self.ranked[0]), steps, rng).unrolled()
        limit = self.blueprints.max_edges  # which even a single filter can exceed
        return graph if graph.macs <= limit else self._pruned(graph, limit, rng)

    def _halved(self, rng: np.random.Generator) -> Graph:
        graph = self.champions[-1]
        return self._pruned(graph, graph.macs // 2, rng) if can_halve(graph) else graph

    def _pruned(self, graph: Graph, edges: int, rng: np.random.Generator) -> Graph:
        steps = self._steps(HALVING * min(1, math.sqrt(FULL_STEPS_EDGES / edges)))
        rate_share, sizes = min(1, math.sqrt(FULL_RATE_EDGES / edges)), cut_sizes(graph.macs, edges)

        def mended(graph: Graph, steps: float, steady: float) -> Graph:
            net = PopulationNet([graph], self.evaluator.device)
            self._fit(net, math.ceil(steps), rate_share, rng, steady)
            return net.graphs[0]

        for size in sizes:
            graph = mended(
                strongest(graph, size, self.evaluator, rng), (1 - RESTING) * steps / len(sizes), 0.7
            )
        return mended(graph, RESTING * steps, 0)

    def _steps(self, share: float) -> int:
        return math.ceil(share * self.tuner.polish * self.trial_steps)

    def _trained(self, layout: Architecture, steps: int, rng: np.random.Generator) -> ConvNet:
        evaluator, (shape, n_outputs, _) = self.evaluator, self.blueprints
        net = ConvNet(layout, shape, n_outputs, evaluator.profile.usable, rng).to(evaluator.device)
        self._fit(net, steps, 1, rng)
        return net.eval()

    @torch.enable_grad()
    def _fit(
        self, net: nn.Module, steps: int, rate_share: float, rng: np.random.Generator, steady: float = 0
    ) -> None:
        """AdamW: a warm-up, the full rate until the share `steady` of the steps, then a decline to 0."""
        evaluator, tuner = self.evaluator, self.tuner
        rate, decay = rate_share * (tuner.learning_rate or LEARNING_RATE), DECAY * tuner.weight_decay
        optimiser = torch.optim.AdamW(net.parameters(), betas=(0.9, 0.99), weight_decay=decay, fused=True)
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = rate * min(
                (step + 1) / 20, 1, (1 - step / steps) / (1 - steady)
            )
            x, y = evaluator.lesson(max(tuner.batch_size, 2), rng)  # batch normalisation needs two
            optimiser.zero_grad()
            evaluator.goal.objective.surrogate(evaluator.run(net, x), y).mean().backward()
            optimiser.step()

    @torch.no_grad()
    def _losses(self, net: nn.Module) -> tuple[float, float]:
        """Fitness and validation loss. Where the fallback teaches, its scores rank with least noise."""
        evaluator, goal = self.evaluator, self.evaluator.goal

        def outputs(x: torch.Tensor) -> torch.Tensor:
            return torch.cat([evaluator.run(net, part) for part in x.split(SCORED_AT_ONCE)], dim=1)

        def imitation(outputs: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            return goal.objective.surrogate(outputs, scores).mean(1)

        x, y = evaluator.lesson(self.fitness_rows, generator(self.seed, "fitness"))
        fitness = score(goal.objective if goal.lessons is None else imitation, outputs(x), y)
        return fitness.item(), score(
            goal.judge, outputs(evaluator.validation.x), evaluator.validation.y
        ).item()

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

    def finish(self) -> list[Graph]:
        """The champions, smallest first, after the tuner's CMA-ES. They read scaled inputs."""
        tuner, rng = replace(self.tuner, polish=0), generator(self.seed, "finish")
        return list(tuner.finish(GraphBatch.of(self.champions[::-1]), self.evaluator, rng))

    def state_dict(self) -> dict[str, Any]:
        return {
            "generation": self.generation,
            "evaluations": self.evaluator.evaluations,
            "ranked": self.ranked,
            "losses": self.losses,
            "champions": [graph.state_dict() for graph in self.champions],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.generation, self.ranked, self.losses = state["generation"], state["ranked"], state["losses"]
        self.champions = [Graph(**graph) for graph in state["champions"]]
        self.evaluator.evaluations = state["evaluations"] if self.evaluator.ranks.leads else 0
