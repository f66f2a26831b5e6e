"""The time of routing and of the sparse kernels, as a formula whose rates are fitted to a few timed cascades.

A search asks for the cost of thousands of graphs, which is far too many to time.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import ANSWERS_ALL, StageSpec
from neuroevo.data.pooling import Pooling
from neuroevo.nets.graph import Graph
from neuroevo.nets.operations import NAMES
from neuroevo.runtimes.cost import Cost
from neuroevo.runtimes.latency import LatencyTable

BATCH_ROWS = 256  # each probe is timed on one row, and on so many
LEAST_SECONDS = 1e-13  # per row and unit, so that no work looks free
USES_EXP = np.isin(NAMES, ("sigmoid", "bipolar_sigmoid", "tanh", "gaussian", "gaussian_complement", "exp"))
IS_SINE = np.isin(NAMES, "sine")
POOLED_SIDE = 8


class Units(NamedTuple):
    """The amounts of each kind of work that the kernels and the routing do for one row."""

    predictions: float = 0  # 1 for the call of `predict` itself
    values: float = 0  # in the range check
    pixels: float = 0  # that are pooled
    reads: float = 0  # the inputs that a net reads
    edges: float = 0
    nodes: float = 0
    exponentials: float = 0  # the nodes whose activation needs exp
    sines: float = 0
    scores: float = 0  # the outputs of a stage, in which the margin is found
    hand_ons: float = 0  # 1 for a model that is called from Python

    @classmethod
    def of(cls, graph: Graph) -> "Units":
        """Count the work of a sparse net."""
        graph = graph.pruned()
        return cls(
            reads=len(graph.inputs_read),
            edges=graph.macs,
            nodes=len(graph.bias),
            exponentials=int(USES_EXP[graph.activation].sum()),
            sines=int(IS_SINE[graph.activation].sum()),
        )


class KernelProbe(NamedTuple):
    """A cascade with one net of one hidden layer. Each hidden node has an edge to one output."""

    values: int = 256
    reads: int = 4
    hidden: int = 4
    fan_in: int = 4
    outputs: int = 2
    activation: str = "relu"
    pools: bool = False
    defers: bool = False  # whether every row goes on to a fallback that does nothing

    @property
    def units(self) -> Units:
        return Units(
            predictions=1,
            values=self.values,
            pixels=self.values * self.pools,
            reads=self.reads,
            edges=self.hidden * (self.fan_in + 1),
            nodes=self.hidden + self.outputs,
            exponentials=self.hidden * (self.activation == "tanh"),
            sines=self.hidden * (self.activation == "sine"),
            scores=self.outputs,
            hand_ons=int(self.defers),
        )

    def work(self, n_rows: int, device: torch.device) -> Callable[[], object]:
        """Build the cascade, and return its prediction of `n_rows` rows."""
        side = math.isqrt(self.values)
        signature = Signature(
            shape=(1, side, side) if self.pools else (self.values,),
            classes=tuple(map(str, range(self.outputs))),
            n_outputs=self.outputs,
            pooling=Pooling(height=POOLED_SIDE, width=POOLED_SIDE, kind="mean") if self.pools else None,
        )
        rng = np.random.default_rng(0)
        n_inputs = signature.n_inputs
        hidden = n_inputs + self.outputs + np.arange(self.hidden)
        source = np.r_[np.arange(self.hidden * self.fan_in) % self.reads, hidden]
        target = np.r_[hidden.repeat(self.fan_in), n_inputs + np.arange(self.hidden) % self.outputs]
        weight = rng.normal(size=len(source))
        graph = Graph.from_edges(n_inputs, self.outputs, source, target, weight, self.activation)
        spec = StageSpec("probe", Combination((0,)), math.inf if self.defers else ANSWERS_ALL)
        guard = Guard(torch.zeros(1), torch.ones(1)).to(device)
        fallback = nn.Identity() if self.defers else None
        cascade = Cascade(signature, guard, [Member("probe", graph)], [spec], fallback)
        x = torch.from_numpy(rng.random((n_rows, *signature.shape), np.float32)).to(device)
        return partial(cascade.predict, x)


# Each probe has much more of one kind of work than the first.
PROBES = (
    KernelProbe(values=4),
    KernelProbe(values=4096),
    KernelProbe(values=1024, pools=True),
    KernelProbe(reads=256, hidden=16, fan_in=16),
    KernelProbe(reads=64, hidden=128, fan_in=48),
    KernelProbe(hidden=512, fan_in=1),
    KernelProbe(hidden=512, fan_in=1, activation="tanh"),
    KernelProbe(hidden=64, fan_in=1, activation="sine"),
    KernelProbe(outputs=64),
    KernelProbe(values=4, defers=True),
)
_AMOUNTS = np.array([probe.units for probe in PROBES], float)  # [probes, kinds of work]
_ENTRIES = [
    (
        ", ".join(
            [f"kernels: {rows} rows", *(f"{n} {name}" for name, n in probe.units._asdict().items() if n)]
        ),
        probe,
        rows,
    )
    for rows in (1, BATCH_ROWS)
    for probe in PROBES
]


def cost_of(units: Units, table: LatencyTable, device: torch.device) -> Cost:
    """Return the seconds of this work on `device`, at the rates that follow from the table."""
    seconds = (
        table.seconds(key, partial(probe.work, rows, device), device=device) for key, probe, rows in _ENTRIES
    )
    return Cost(*(_rates(tuple(seconds)) @ units).tolist())


@lru_cache(maxsize=8)
def _rates(seconds: tuple[float, ...]) -> np.ndarray:
    """Return `[2, kinds of work]`: the seconds of one unit for each row, and for each call."""
    from scipy.optimize import nnls  # it is slow to import

    one_row, batch = (
        nnls(_AMOUNTS / times[:, None], np.ones(len(PROBES)))[0] for times in np.reshape(seconds, (2, -1))
    )
    row = np.maximum((batch - one_row) / (BATCH_ROWS - 1), LEAST_SECONDS)
    return np.stack([row, np.maximum(one_row - row, 0)])
