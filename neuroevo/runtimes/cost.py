"""The cost of running a model, and estimates of its latency in PyTorch and in the sparse kernels.

No clock is read here, so that one seed gives one cascade. The constants describe one CPU core with 512-bit
vectors, and only their ratios affect a choice. `benchmarks/serving.py` compares them with measured times.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from neuroevo.core.batches import Batch
from neuroevo.core.failures import tolerating_errors
from neuroevo.nets.activations import NAMES
from neuroevo.nets.graph import Graph
from neuroevo.nets.macs import MacCounter, counted

NS = 1e-9  # one nanosecond

# The sparse kernels process rows in tiles. These costs are for one tile.
TILE_ROWS = 16
EDGE = 0.36 * NS
NODE = 1.0 * NS
EXPONENTIAL = 4 * NS  # extra, for a node whose activation needs exp
SINE = 70 * NS
USES_EXP = ("sigmoid", "bipolar_sigmoid", "tanh", "gaussian", "gaussian_complement", "exp")
ACTIVATION = np.array([EXPONENTIAL if name in USES_EXP else SINE * (name == "sine") for name in NAMES])
UNUSED_TILE_SHARE = 0.6  # paid once per call, because the last tile is seldom full
INPUT_READ = 0.12 * NS  # per row, for each input that the net reads

# PyTorch, per call.
HAND_ON = 9000 * NS  # selecting the deferred rows, and passing them to the model
OPERATOR = 2700 * NS
CONVOLUTION = 6200 * NS  # extra, on top of OPERATOR
WEIGHT = 0.038 * NS
MAC_PER_CALL = 0.017 * NS  # a first row costs more than the later ones
# PyTorch, per row.
MAC = 0.0125 * NS
VALUE = 0.47 * NS  # for each value that an operator produces


class Cost(NamedTuple):
    """The cost of a model, in seconds or in MACs.

    Attributes:
        row: paid for each row that reaches the model.
        call: paid once for each batch in which at least one row reaches it.
    """

    row: float
    call: float = 0.0

    def mean(self, share: float, batch_size: int) -> float:
        """Return the mean cost per input row, if this `share` of the rows reaches the model."""
        return self.row * share + self.call * (1 - (1 - share) ** batch_size) / batch_size

    def marginal(self, share: float, batch_size: int) -> float:
        """Return the expected cost of sending the model one more row, if this `share` already reaches it."""
        return self.row + self.call * (1 - share) ** (batch_size - 1)


def graph_cost(graph: Graph) -> Cost:
    """Estimate the latency of a sparse net in the compiled kernels."""
    graph = graph.pruned()
    tile = EDGE * graph.macs + NODE * len(graph.bias) + ACTIVATION[graph.activation].sum()
    return Cost(tile / TILE_ROWS + INPUT_READ * len(graph.inputs_read), tile * UNUSED_TILE_SHARE)


def module_cost(module: Callable[[Batch], object], macs: int, example: Batch) -> Cost:
    """Estimate the latency of a PyTorch module from the operators that it calls on `example`.

    The MACs per row are passed in and not counted, because the user may have stated them.
    """
    work = MacCounter()
    with tolerating_errors():  # if the user's code raises, the MACs alone decide
        work = counted(module, example, 2)
    call = OPERATOR * work.calls + CONVOLUTION * work.convolutions + WEIGHT * work.weights
    call += MAC_PER_CALL * macs
    return Cost(MAC * macs + VALUE * work.values / 2, HAND_ON + call)
