"""The two cost models by which stages are chosen: expected latency in seconds, or MACs.

Every time comes from the latency table, so that one seed and one table give one cascade.
`benchmarks/serving.py` compares the result with the time of whole cascades.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from neuroevo.cascade.combination import Combination
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.rates import Units, cost_of
from neuroevo.cascade.routing import POOLING, Work, stage_macs
from neuroevo.cascade.signature import Signature
from neuroevo.core.batches import tensors_of
from neuroevo.core.errors import check_choice, check_range
from neuroevo.data.featurizer import Featurizer
from neuroevo.data.log import Inputs, typical
from neuroevo.runtimes.cost import Cost
from neuroevo.runtimes.latency import LatencyTable
from neuroevo.runtimes.model import is_external
from neuroevo.runtimes.model_timer import ModelTimer, Reader
from neuroevo.runtimes.registry import runtime_of

KINDS = ("time", "macs")


@dataclass(kw_only=True)
class ServeSettings:
    """How the cascade will be used."""

    batch_size: int = 32  # the rows that you will pass in one call; cost=time chooses the stages for it
    # The folder or the latency.json of an earlier run, whose times replace those of this machine. With the
    # same seed and data, they give the same cascade.
    latency_table: str | None = None
    # Where compressed models run: openvino, onnxruntime or torch. With auto, each runs where it is fastest.
    runtime: str = "auto"

    def __post_init__(self) -> None:
        check_range("serve.batch_size", self.batch_size, 1, 65_536)
        check_choice("serve.runtime", self.runtime, ("auto", "openvino", "onnxruntime", "torch"))


class StageCost(NamedTuple):
    """The cost of a stage, split by model, so that a model which two stages share is counted once."""

    rows: Work  # per row
    calls: Work = Work({})  # per call
    eager: bool = False  # whether it is called from Python, outside the compiled program, like all after it


def costs_in_turn(stages: Sequence[StageCost]) -> list[Cost]:
    """Return the cost of each stage in this order. A model that has already run costs nothing more."""
    per_row = stage_macs(stage.rows for stage in stages)
    per_call = stage_macs(stage.calls for stage in stages)
    return list(map(Cost, per_row, per_call))


def reaching(stage: np.ndarray, count: int) -> list[float]:
    """From the `[N]` stage that answers each row, return the share that reaches each of `count` stages."""
    return (np.bincount(stage, minlength=count)[::-1].cumsum()[::-1] / len(stage)).tolist()


def mean_cost(costs: Sequence[Cost], stage: np.ndarray, batch_size: int) -> float:
    """Return the mean cost per row. `stage` is the `[N]` position in `costs` that answers each row."""
    shares = reaching(stage, len(costs))
    return sum(cost.mean(share, batch_size) for cost, share in zip(costs, shares, strict=False))


class MacCost:
    """The cost model that counts MACs.

    Attributes:
        batch_size: the rows in one call.
        stage_gain: the share of the cost that one more stage must save to be chosen.
        unit: what is saved, as a word for messages.
    """

    batch_size = 1
    stage_gain = 0.1  # high, because routing is not counted
    unit = "compute"

    def of_model(self, model: Any, macs: int) -> Cost:
        """Return the cost of a model that takes `macs` for one row."""
        return Cost(macs)

    def of_stage(self, combination: Combination, models: Sequence[Any], signature: Signature) -> StageCost:
        """Return the cost of a stage whose combination numbers the pool of `models`."""
        return StageCost(Work.of(combination, models, signature))

    def of_features(self, featurizer: Featurizer | None, macs: int) -> Cost:
        """Return the cost of the evolved nets' features, from a featuriser or else from pooling."""
        return Cost(macs)

    def per_row(self) -> float:
        """Return the overhead that every row has, whatever the stages are."""
        return 0

    def in_edges(self, fallback: Any, macs: int) -> int:
        """Return the number of edges of a sparse net that costs as much as this model."""
        return macs

    def to_beat(self, fallback: Any, macs: int) -> float:
        """Return the cost per row below which the stages and the fallback beat the fallback on its own."""
        return macs


class TimeCost(MacCost):
    """The cost model in seconds.

    Args:
        batch_size: the rows in one call.
        x: the training rows, on the device of serving. Models are timed on typical ones.
        latency: the table that holds all the times.
    """

    stage_gain = 0.03
    unit = "time"

    def __init__(self, batch_size: int, x: Inputs, latency: LatencyTable | None = None) -> None:
        self.batch_size = batch_size
        self._timer = ModelTimer(latency or LatencyTable(), x, batch_size)
        self._of_units = partial(cost_of, table=self._timer.table, device=x.device)
        self._row_values = sum(tensor.numel() for tensor in tensors_of(typical(x)).values())

    def of_model(self, model: Any, macs: int, reader: Reader | None = None) -> Cost:
        """Return the cost of a model. `reader` turns a batch into its input, if that is not the raw batch."""
        if runtime_of(model).fuses_stages:  # a search asks about thousands of graphs, so none is timed
            return self._of_units(Units.of(model))
        cost = self._timer.cost(model, reader)
        routing = self._of_units(Units(hand_ons=1))
        return Cost(cost.row + routing.row, cost.call + routing.call)

    def of_stage(self, combination: Combination, models: Sequence[Any], signature: Signature) -> StageCost:
        work = Work.of(combination, models, signature)
        costs = {}
        for number, macs in work.models.items():
            if number == POOLING:
                costs[number] = self.of_features(signature.featurizer, macs)
            else:
                costs[number] = self.of_model(
                    models[number], macs, None if is_external(models[number]) else signature.pooled
                )
        steps = work.combiner  # each is a node with one edge, and about half of them need exp
        own = Units(edges=steps, nodes=steps, exponentials=steps / 2, scores=signature.n_outputs)
        formula = self._of_units(own)
        return StageCost(
            rows=Work({number: cost.row for number, cost in costs.items()}, formula.row),
            calls=Work({number: cost.call for number, cost in costs.items()}, formula.call),
            eager=not all(runtime_of(models[number]).fuses_stages for number in combination.reads),
        )

    def of_features(self, featurizer: Featurizer | None, macs: int) -> Cost:
        return self._timer.cost(featurizer) if featurizer else self._of_units(Units(pixels=macs))

    def in_edges(self, fallback: Any, macs: int) -> int:
        edge = self._of_units(Units(edges=1)).mean(1, self.batch_size)
        return math.ceil(self.of_model(fallback, macs).mean(1, self.batch_size) / edge)

    def seconds(self, cascade: Cascade, stage: np.ndarray) -> tuple[float, float]:
        """Return the expected latency of one batch in the cascade, and in its fallback alone."""
        assert cascade.fallback is not None
        return self.through(cascade, stage), self._timer.bare_seconds(cascade.fallback)

    def through(self, cascade: Cascade, stage: np.ndarray) -> float:
        """Return the expected latency of one batch, given the `[N]` stage that answers each of some rows."""
        models = [model for _, model in cascade.members]
        combinations = (own.plan.combination for own in cascade.stages)
        costs = costs_in_turn([self.of_stage(reads, models, cascade.signature) for reads in combinations])
        costs.append(self.of_model(cascade.fallback, cascade.fallback_macs))
        return self._overhead() + self.batch_size * mean_cost(costs, stage, self.batch_size)

    def to_beat(self, fallback: Any, macs: int) -> float:
        return (self._timer.bare_seconds(fallback) - self._overhead()) / self.batch_size

    def per_row(self) -> float:
        return self._overhead() / self.batch_size

    def _overhead(self) -> float:
        """Return the latency of one batch before any model runs."""
        return self.batch_size * self._of_units(Units(predictions=1, values=self._row_values)).mean(
            1, self.batch_size
        )
