"""What stages are chosen to save: seconds, by a model of the clock, or MACs.

No clock is read here, so one seed gives one cascade. The seconds are those of one core with 512-bit vectors,
and only their ratios steer a choice. A model that has `seconds` of its own is priced by those.
benchmarks/serving.py and cost_model.py hold the prices against the clock.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from neuroevo.cascade.combination import Combination
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.routing import POOLING, Work, stage_macs
from neuroevo.cascade.signature import Signature
from neuroevo.core.batches import Batch, tensors_of
from neuroevo.core.errors import check_range
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.featurizer import Featurizer
from neuroevo.nets.activations import NAMES
from neuroevo.nets.graph import Graph
from neuroevo.nets.macs import MacCounter, counted
from neuroevo.runtimes.cost import NS, Cost
from neuroevo.runtimes.model import Bare, TorchModel, is_external

KINDS = ("time", "macs")
# Compiled code. A tile of 16 rows, for each edge, each node, and more for a node that needs exp or sin.
TILE_ROWS, EDGE, NODE = 16, 0.36 * NS, 1.0 * NS
SMOOTH = dict.fromkeys(
    ("sigmoid", "bipolar_sigmoid", "tanh", "gaussian", "gaussian_complement", "exp"), 4 * NS
)
CURVE = np.array([{**SMOOTH, "sine": 70 * NS}.get(name, 0) for name in NAMES])
PART_TILE = 0.6  # of a tile, for a stage that is reached at all: its last tile is seldom full
READ, SCORE, POOLED_PIXEL = 0.12 * NS, 3 * NS, 0.2 * NS  # for each row
CALL, ROW, GUARDED_VALUE = 4000 * NS, 10 * NS, 0.09 * NS  # whatever the stages
# PyTorch, for each call: handing rows on, an operator, more for a convolution, a weight, and a MAC of a row.
HAND_ON, OPERATOR, CONVOLUTION, WEIGHT, FIRST_MAC = 9000 * NS, 2700 * NS, 6200 * NS, 0.038 * NS, 0.017 * NS
MAC, VALUE = 0.0125 * NS, 0.47 * NS  # for each row; the latter for each value that an operator makes


@dataclass(kw_only=True)
class ServeSettings:
    batch_size: int = 32  # the rows that you will pass in one call; cost=time chooses the stages for it

    def __post_init__(self) -> None:
        check_range("serve.batch_size", self.batch_size, 1, 65_536)


class StageCost(NamedTuple):
    rows: Work
    calls: Work = Work({})
    eager: bool = False  # whether PyTorch runs it, and so every stage after it


def costs_in_turn(stages: Sequence[StageCost]) -> list[Cost]:
    """What an earlier stage has run is not paid for again."""
    return list(map(Cost, stage_macs(one.rows for one in stages), stage_macs(one.calls for one in stages)))


def reaching(stage: np.ndarray, count: int) -> list[float]:
    """From the `[N]` stages that answer, the share of the rows that reach each."""
    return (np.bincount(stage, minlength=count)[::-1].cumsum()[::-1] / len(stage)).tolist()


def mean_cost(prices: Sequence[Cost], stage: np.ndarray, batch_size: int) -> float:
    return sum(map(Cost.mean, prices, reaching(stage, len(prices)), [batch_size] * len(prices)))


class MacCost:
    batch_size = 1
    stage_gain = 0.1  # the share that a further stage must save, as routing is not counted
    unit = "compute"

    def of_model(self, model: Any, macs: int) -> Cost:
        return Cost(macs)

    def of_stage(self, combination: Combination, models: Sequence[Any], signature: Signature) -> StageCost:
        return StageCost(Work.of(combination, models, signature))

    def of_features(self, featurizer: Featurizer | None, macs: int) -> Cost:
        """Of making what the evolved nets read, with a featuriser or else by pooling."""
        return Cost(macs)

    def per_row(self) -> float:
        """What a row costs whatever the stages."""
        return 0

    def in_edges(self, fallback: Any, macs: int) -> int:
        """The size of a net that would cost as much."""
        return macs

    def to_beat(self, fallback: Any, macs: int) -> float:
        """What the stages and the fallback may cost for each row, if the cascade is to be of use."""
        return macs


class TimeCost(MacCost):
    """`example` is a batch of one row of the task."""

    stage_gain, unit = 0.03, "time"

    def __init__(self, batch_size: int, example: Batch) -> None:
        self.batch_size, self._example = batch_size, example
        self._prices: dict[int, tuple[Any, Cost]] = {}

    def of_model(self, model: Any, macs: int, example: Batch = None) -> Cost:
        if isinstance(model, Graph):
            return _of_graph(model)
        if own := _own_price(model):
            return own
        if id(model) not in self._prices:
            self._prices[id(model)] = (
                model,
                _of_module(model, macs, self._example if example is None else example),
            )
        return self._prices[id(model)][1]

    def of_stage(self, combination: Combination, models: Sequence[Any], signature: Signature) -> StageCost:
        work, pooled = Work.of(combination, models, signature), signature.pooled(self._example)
        prices = {
            number: self.of_features(signature.featurizer, macs)
            if number == POOLING
            else self.of_model(models[number], macs, None if is_external(models[number]) else pooled)
            for number, macs in work.models.items()
        }
        joining = (EDGE + NODE + SMOOTH["exp"] / 2) * work.combiner
        return StageCost(
            Work(
                {number: one.row for number, one in prices.items()},
                joining / TILE_ROWS + SCORE * signature.n_outputs,
            ),
            Work({number: one.call for number, one in prices.items()}, joining * PART_TILE),
            not all(isinstance(models[number], Graph) for number in combination.reads),
        )

    def of_features(self, featurizer: Featurizer | None, macs: int) -> Cost:
        return self.of_model(featurizer, 0) if featurizer else Cost(POOLED_PIXEL * macs)

    def in_edges(self, fallback: Any, macs: int) -> int:
        edge = Cost(EDGE / TILE_ROWS, EDGE * PART_TILE)
        return math.ceil(
            self.of_model(fallback, macs).mean(1, self.batch_size) / edge.mean(1, self.batch_size)
        )

    def seconds(self, cascade: Cascade, stage: np.ndarray) -> tuple[float, float]:
        """Of a batch, for the cascade and for its fallback alone. `stage` says who answers each row."""
        return self.through(cascade, stage), self._bare(cascade.fallback, cascade.fallback_macs)

    def through(self, cascade: Cascade, stage: np.ndarray) -> float:
        models, size = [model for _, model in cascade.members], self.batch_size
        prices = costs_in_turn(
            [self.of_stage(one.plan.combination, models, cascade.signature) for one in cascade.stages]
        )
        fallback = self.of_model(cascade.fallback, cascade.fallback_macs)
        return self._always() + size * mean_cost([*prices, fallback], stage, size)

    def to_beat(self, fallback: Any, macs: int) -> float:
        return (self._bare(fallback, macs) - self._always()) / self.batch_size

    def per_row(self) -> float:
        return self._always() / self.batch_size

    def _always(self) -> float:
        values = sum(one.numel() for one in tensors_of(self._example).values())
        return CALL + self.batch_size * (ROW + GUARDED_VALUE * values)

    def _bare(self, fallback: Any, macs: int) -> float:
        """A batch, as the user would run it without a cascade."""
        if own := _own_price(fallback):
            return own.mean(1, self.batch_size) * self.batch_size
        run, mode = fallback.bare(self._example) if isinstance(fallback, TorchModel) else Bare(fallback)
        with mode():
            row, call = _of_module(run, macs, self._example)
        return self.batch_size * row + call - HAND_ON


def _own_price(model: Any) -> Cost | None:
    """That of an ONNX model, which is summed over its operators, or one that was measured."""
    seconds = getattr(model, "seconds", None) if isinstance(model, TorchModel) else None
    return Cost(*seconds) if seconds else None


def _of_graph(graph: Graph) -> Cost:
    graph = graph.pruned()
    tile = EDGE * graph.macs + NODE * len(graph.bias) + CURVE[graph.activation].sum()
    return Cost(tile / TILE_ROWS + READ * len(graph.inputs_read), tile * PART_TILE)


def _of_module(module: Any, macs: int, x: Batch) -> Cost:
    """`macs` may be what the user stated, and so is not counted again."""
    work = MacCounter()
    with tolerating_errors():  # if the user's code raises, its MACs alone decide
        work = counted(module, x, 2)
    call = OPERATOR * work.calls + CONVOLUTION * work.convolutions + WEIGHT * work.weights + FIRST_MAC * macs
    return Cost(MAC * macs + VALUE * work.values / 2, HAND_ON + call)
