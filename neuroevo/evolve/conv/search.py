"""The search of `designer=conv`, in two phases. Nothing evolves in it.

- Train: one CNN learns the task, and is unrolled into a graph.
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
from neuroevo.evolve.conv.network import ConvNet
from neuroevo.evolve.objectives import TEMPERATURE
from neuroevo.evolve.search import Designer, Problem, RowSearch, SearchSettings
from neuroevo.evolve.tuners.base import SearchSize, Tuner
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.train.compiled import CompiledAdamW, Tiles
from neuroevo.train.pruning import can_halve, prune_and_grow, prune_with_adamw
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
FOCUS = 0.5  # the share of a batch that is drawn from the hardest augmented samples
# The training steps of each kind of work, as shares of `tuner.steps * tuner.polish`.
TRAINING = 0.2  # the CNN
PRUNING = 0.33  # one halving
GROWING = 0.8  # one halving in which new edges grow
FULL_STEPS_EDGES = 25_000  # a net of this size gets those steps; other sizes scale them by 1 / sqrt(size)
# A small net gets at most this many times those steps. Without the compiled kernel it gets no extra steps,
# because its steps in PyTorch are no faster than those of a large net.
MOST_STEPS = 3
# New edges grow in nets of up to this size. Larger ones have edges to spare, and gain nothing.
GROWING_EDGES = 25_000
ROUND_STEPS = 600  # new edges need about so many steps to show their worth
MIN_ROUNDS = 12
MAX_ROUNDS = 64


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
        return SearchSize(population=1, generations=1)

    def search(self, problem: Problem, size: SearchSize, index: int) -> RowSearch:
        return ConvSearch(self, problem, index)


class ConvSearch(RowSearch):
    """The search of a `ConvDesigner`. Its only generation is the training of the CNN."""

    tuner: HybridTuner
    generations = 1
    only_trains = True

    def __init__(self, designer: ConvDesigner, problem: Problem, index: int) -> None:
        super().__init__(designer.name, problem, index)
        self._problem = problem
        tuner = self.tuner
        self._shape = shape = tuple(problem.train.x.shape[1:])
        self._n_outputs = n_outputs = problem.fitness.objective.n_outputs
        self._max_edges = designer.max_edges or min(EDGES_PER_PIXEL * shape[1] * shape[2], FIRST_EDGES)
        self.architecture = widest(shape, n_outputs, self._max_edges)
        last = min(LAST_EDGES_PER_OUTPUT * max(n_outputs, 2), LAST_SHARE * problem.fallback_edges or math.inf)
        last = max(last, problem.least_edges)
        rounds = self.settings.halvings
        self.pruning_rounds = max(0, int(math.log2(self._max_edges / last))) if rounds is None else rounds
        steps = math.ceil(1.5 * len(problem.train) / tuner.batch_size)
        self._unit = tuner.steps or min(max(steps, MIN_STEPS), MAX_STEPS)
        rate = tuner.learning_rate or LEARNING_RATE
        batch_size = max(tuner.batch_size, 2)  # BatchNorm needs two rows
        self._adamw = AdamW(self.evaluator.trainer, rate, DECAY * tuner.weight_decay, batch_size)
        self.graphs: list[Graph] = []  # largest first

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
        distils = (
            self._problem.of_classes and teacher is not None and teacher.scores.shape[2] == self._n_outputs
        )
        return bool(self._problem.certified and distils and cpu_kernels())

    def _evolve(self, rng: np.random.Generator) -> dict[str, Any]:
        return self._add("train", lambda: self.unrolled(rng)) | {"architecture": str(self.architecture)}

    def unrolled(self, rng: np.random.Generator) -> Graph:
        """Train the CNN, and return it as a graph within the limit on edges."""
        sampler = self.evaluator.sampler
        net = ConvNet(self.architecture, self._shape, self._n_outputs, sampler.profile.usable, rng)
        self._adamw.focused(FOCUS).fit(net.to(sampler.device), max(self._steps(TRAINING), self._unit), rng)
        graph = net.eval().unrolled()
        limit = self._max_edges  # even a single filter can exceed it
        return graph if graph.macs <= limit else self._cut(graph, limit, rng)

    def _prune(self, rng: np.random.Generator) -> dict[str, Any]:
        edges = self.graphs[0].macs >> self.steps
        return self._add("prune", lambda: self._cut(self.graphs[-1], edges, rng))

    def _cut(self, graph: Graph, edges: int, rng: np.random.Generator) -> Graph:
        """Prune the graph to this many edges and retrain it, unless it is too small for that."""
        if not can_halve(graph):
            return graph
        edges = min(max(edges, 1), graph.macs)
        training = self._training.focused(FOCUS)
        steps = self._steps(GROWING, edges)
        rounds = min(steps // ROUND_STEPS, MAX_ROUNDS)
        if self._compiles and edges <= GROWING_EDGES and rounds >= MIN_ROUNDS:
            return prune_and_grow(graph, edges, training, steps, rounds, rng)
        return prune_with_adamw(graph, edges, training, self._steps(PRUNING, edges), rng)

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
        """Return the nets of every size. Of two nets of the same size, the later one is kept."""
        graphs = list({graph.macs: graph for graph in self.graphs}.values())[::-1]
        if not self.tuner.cma_evaluations:
            return graphs
        tuner = replace(self.tuner, polish=0)
        rng = generator(self.seed, "finish")
        return list(tuner.finish(GraphBatch.of(graphs), self.evaluator, rng))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"champions": [graph.state_dict() for graph in self.graphs]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.graphs = [Graph(**graph) for graph in state["champions"]]
        super().load_state_dict(state)
