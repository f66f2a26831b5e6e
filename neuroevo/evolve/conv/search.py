"""The search of `designer=conv`, in three phases.

- Train: one CNN learns the task, and is unrolled into a graph.
- Evolve, if there are generations: whole cascades are pruned from it on trial, and the cheapest gives the
  recipe.
- Prune: the graph is halved again and again. The results are the champions.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from neuroevo.cascade.compiled import cpu_kernels
from neuroevo.core.errors import InputError, check_range
from neuroevo.core.seeds import generator
from neuroevo.evolve.conv.architecture import widest
from neuroevo.evolve.conv.cascades import CascadeEvolution
from neuroevo.evolve.conv.ladder import FOCUS, Recipe, Rung
from neuroevo.evolve.conv.network import ConvNet
from neuroevo.evolve.objectives import TEMPERATURE
from neuroevo.evolve.search import Designer, Problem, RowSearch, SearchSettings
from neuroevo.evolve.tuners.base import SearchSize, Tuner
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.train.compiled import CompiledAdamW, Tiles
from neuroevo.train.trainer import AdamW

# The unrolled net has this many edges for each pixel, up to FIRST_EDGES in all.
EDGES_PER_PIXEL = 500
FIRST_EDGES = 400_000
# Pruning stops at this many edges for each output, or at this share of the fallback's cost if that is less.
LAST_EDGES_PER_OUTPUT = 100
LAST_SHARE = 0.02
# By default, `tuner.steps` is one and a half passes over the rows, within this range.
MIN_STEPS = 120
MAX_STEPS = 540
LEARNING_RATE = 0.01
DECAY = 0.04
# The training steps of each kind of work, as shares of `tuner.steps * tuner.polish`.
TRAINING = 0.2  # the CNN
PRUNING = 0.33  # a rung of the final ladder
QUICK = 0.04  # a rung of the ladder that trials start from
TRIAL = 0.008  # a stage in a short trial
FULL_STEPS_EDGES = 25_000  # a net of this size gets those steps; other sizes scale them by 1 / sqrt(size)
# A small net gets at most this many times those steps. Without the compiled kernel it gets no extra steps,
# because its steps in PyTorch are no faster than those of a large net.
MOST_STEPS = 3
SIZE = SearchSize(population=12, generations=8)


@dataclass(kw_only=True)
class ConvDesigner(Designer):
    """For images. Trains a small CNN, unrolls it, and prunes it to nets of many sizes."""

    max_edges: int | None = None  # the edges before pruning. None: 500 for each pixel, up to 400,000
    name = "conv"

    def __post_init__(self) -> None:
        check_range("designer.max_edges", self.max_edges, 1_000, 5_000_000)

    def check(self, tuner: Tuner, search: SearchSettings, shape: tuple[int, ...] | None = None) -> None:
        if not isinstance(tuner, HybridTuner):  # it reads that tuner's settings
            raise InputError("designer=conv trains by gradients. Use tuner=hybrid, or another designer.")
        has_penalties = search.input_cost or search.edge_cost != SearchSettings.edge_cost
        if search.instance_selection.enabled or has_penalties:
            raise InputError(
                "designer=conv has no use for search.instance_selection, input_cost or edge_cost. "
                "Drop them, or use another designer."
            )
        if shape is not None and len(shape) != 3:
            raise InputError("designer=conv is for images, and these inputs are vectors. Use designer=neat.")

    def search_size(self, problem: Problem) -> SearchSize:
        """Return no generations unless a setting asks for them. Evolution has not beaten the fixed recipe."""
        asked = problem.settings.population or problem.settings.selection == "random"
        return SIZE if asked else SIZE._replace(generations=0)

    def search(self, problem: Problem, size: SearchSize, index: int) -> RowSearch:
        return ConvSearch(self, problem, size, index)


class ConvSearch(RowSearch):
    """The search of a `ConvDesigner`. Its first generation is the training of the CNN."""

    tuner: HybridTuner

    def __init__(self, designer: ConvDesigner, problem: Problem, size: SearchSize, index: int) -> None:
        super().__init__(designer.name, problem, index)
        self._problem = problem
        self._size = size
        tuner = self.tuner
        self._shape = shape = tuple(problem.train.x.shape[1:])
        self._n_outputs = n_outputs = problem.fitness.objective.n_outputs
        self._max_edges = designer.max_edges or min(EDGES_PER_PIXEL * shape[1] * shape[2], FIRST_EDGES)
        self.architecture = widest(shape, n_outputs, self._max_edges)
        last = min(LAST_EDGES_PER_OUTPUT * max(n_outputs, 2), LAST_SHARE * problem.fallback_edges or math.inf)
        last = max(last, problem.least_edges)
        rounds = self.settings.halvings
        self.pruning_rounds = max(0, int(math.log2(self._max_edges / last))) if rounds is None else rounds
        # The cost of a cascade can be estimated only for nets that were distilled from its fallback.
        evolves = problem.certified and problem.teacher is not None and self.pruning_rounds > 0
        self.generations = 1 + size.generations * evolves
        self.only_trains = self.generations == 1
        if self.generations <= size.generations:
            self.remark = (
                "Nothing evolves: designer=conv does that only in a certified cascade, with distillation "
                "and pruning."
            )
        steps = math.ceil(1.5 * len(problem.train) / tuner.batch_size)
        self._unit = tuner.steps or min(max(steps, MIN_STEPS), MAX_STEPS)
        rate = tuner.learning_rate or LEARNING_RATE
        batch_size = max(tuner.batch_size, 2)  # BatchNorm needs two rows
        self._adamw = AdamW(self.evaluator.trainer, rate, DECAY * tuner.weight_decay, batch_size)
        self.graphs: list[Graph] = []  # largest first
        self._quick: list[Graph] = []  # the quickly trained ladder that the trials start from

    @cached_property
    def _training(self) -> AdamW:
        """The trainer of the unrolled nets.

        It uses the compiled CPU kernel even beside a GPU, where launching these small steps would take longer
        than running them.
        """
        if not self._compiles:
            return self._adamw
        tiles = Tiles.drawn(self.evaluator.sampler, TEMPERATURE, generator(self.seed, "tiles"))
        return CompiledAdamW(**vars(self._adamw), tiles=tiles)

    @property
    def _compiles(self) -> bool:
        teacher = self._problem.teacher
        distils = teacher is not None and teacher.scores.shape[2] == self._n_outputs
        return bool(self._problem.certified and distils and cpu_kernels())

    @cached_property
    def evolution(self) -> CascadeEvolution:
        """The search for the recipe. It exists only once the quick ladder has been built."""
        serving = self._problem.serving
        assert serving is not None
        return CascadeEvolution(
            self._quick,
            self._training,
            lambda edges: self._steps(TRIAL, edges),
            self.evaluator,
            serving,
            self._size.population,
            self._size.generations,
            self.settings.selection == "fitness",
            self.seed,
            self.settings.fitness_rows,
        )

    def _evolve(self, rng: np.random.Generator) -> dict[str, Any]:
        if self.steps:
            return {"phase": "evolve", **self.evolution.step(rng)}
        row = self._add("train", lambda: self.unrolled(rng)) | {"architecture": str(self.architecture)}
        if self.generations > 1:
            self._quick = self.ranks.first(lambda: self._quick_ladder(rng))
        return row

    def unrolled(self, rng: np.random.Generator) -> Graph:
        """Train the CNN, and return it as a graph within the limit on edges."""
        sampler = self.evaluator.sampler
        net = ConvNet(self.architecture, self._shape, self._n_outputs, sampler.profile.usable, rng)
        self._adamw.focused(FOCUS).fit(net.to(sampler.device), max(self._steps(TRAINING), self._unit), rng)
        graph = net.eval().unrolled()
        limit = self._max_edges  # even a single filter can exceed it
        return graph if graph.macs <= limit else self._cut(Recipe(), graph, Rung(limit), PRUNING, rng)

    def _quick_ladder(self, rng: np.random.Generator) -> list[Graph]:
        ladder = self.graphs[:1]
        for rung in Recipe().rungs(ladder[0].macs, self.pruning_rounds):
            ladder.append(self._cut(Recipe(), ladder[-1], rung, QUICK, rng))
        return ladder

    def _prune(self, rng: np.random.Generator) -> dict[str, Any]:
        recipe = self.evolution.winner if self.generations > 1 else Recipe()
        rung = recipe.rungs(self.graphs[0].macs, self.pruning_rounds)[self.steps - self.generations]
        return self._add("prune", lambda: self._cut(recipe, self.graphs[-1], rung, PRUNING, rng))

    def _cut(self, recipe: Recipe, graph: Graph, rung: Rung, share: float, rng: np.random.Generator) -> Graph:
        return recipe.cut(graph, rung, self._training, self._steps(share, max(rung.edges, 1)), rng)

    def _steps(self, share: float, edges: int = FULL_STEPS_EDGES) -> int:
        factor = min(math.sqrt(FULL_STEPS_EDGES / edges), MOST_STEPS if self._compiles else 1)
        return math.ceil(share * factor * self.tuner.polish * self._unit)

    def _add(self, phase: str, make: Callable[[], Graph]) -> dict[str, Any]:
        """Let rank 0 make the next graph, keep it as a champion, and return its row of the history."""
        graph = self.ranks.first(make)
        before = self.graphs[-1:]
        loss = self.ranks.first(lambda: self.evaluator.validation_losses(GraphBatch.of([graph])).item())
        if not math.isfinite(loss):
            raise InputError("The search's training diverged. Lower tuner.learning_rate, in another run_dir.")
        self.graphs.append(graph)
        mean = np.mean([net.macs for net in (*before, graph)]).item()
        return {
            "phase": phase,
            "population_size": 1,
            "validation_loss": loss,
            "best_macs": graph.macs,
            "mean_macs": mean,
        }

    def champions(self) -> list[Graph]:
        """Return the rungs of the ladder. Of two rungs of the same size, the later one is kept.

        If the recipe reads only some frames, the unpruned net is left out, because it would need all of them.
        """
        narrowed = self.generations > 1 and self.evolution.winner.inputs is not None
        graphs = list({graph.macs: graph for graph in self.graphs[bool(narrowed) :]}.values())[::-1]
        if not self.tuner.cma_evaluations:
            return graphs
        tuner = replace(self.tuner, polish=0)
        rng = generator(self.seed, "finish")
        return list(tuner.finish(GraphBatch.of(graphs), self.evaluator, rng))

    def state_dict(self) -> dict[str, Any]:
        graphs = [graph.state_dict() for graph in self.graphs]
        quick = [graph.state_dict() for graph in self._quick]
        cascades = self.evolution.state_dict() if min(self.steps, self.generations) > 1 else None
        return super().state_dict() | {"champions": graphs, "quick": quick, "cascades": cascades}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.graphs = [Graph(**graph) for graph in state["champions"]]
        self._quick = [Graph(**graph) for graph in state["quick"]]
        if state["cascades"]:
            self.evolution.load_state_dict(state["cascades"])
        super().load_state_dict(state)
