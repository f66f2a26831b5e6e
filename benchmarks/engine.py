"""The speed of `PopulationNet` on one thread, beside neat-python on the same nets."""

from functools import partial

import numpy as np
import pandas as pd
import torch
from common import Seeds, Work, main, show, stopwatch, take_turns
from neat.activations import identity_activation, relu_activation, tanh_activation
from neat.nn import FeedForwardNetwork, RecurrentNetwork
from torch import Tensor

from neuroevo import Graph, PopulationNet
from neuroevo.core.torch_state import overridden

# The node numbers of each layer of a large net.
INPUTS, OUTPUTS, FIRST, SECOND = np.split(np.arange(944), np.cumsum([784, 10, 100]))
# The sources, the targets and the number of edges between them. There are 2,000 edges in all.
BLOCKS = [
    (INPUTS, FIRST, 1200),
    (FIRST, SECOND, 440),
    (INPUTS, SECOND, 110),
    (SECOND, OUTPUTS, 200),
    (INPUTS, OUTPUTS, 50),
]
PEER_ROWS = 32  # neat-python takes one row at a time, so its rate does not depend on the number of rows
# By activation code: neat-python's function, and a gain. Its tanh multiplies the sum by 2.5.
PEER_ACTIVATIONS = {0: (identity_activation, 1.0), 1: (relu_activation, 1.0), 4: (tanh_activation, 0.4)}


def peer_net(graph: Graph, recurrent: bool = False) -> FeedForwardNetwork | RecurrentNetwork:
    """Convert a graph to neat-python. Unused nodes are dropped, as neat-python's own `create` drops them."""
    graph = graph.pruned()
    inputs, outputs, hidden = np.split(
        np.arange(graph.n_inputs + len(graph.bias)), [graph.n_inputs, graph.n_inputs + graph.n_outputs]
    )
    steps = []
    for node in [*hidden.tolist(), *outputs.tolist()]:
        edges = graph.target == node
        links = list(zip(graph.source[edges].tolist(), graph.weight[edges].tolist(), strict=True))
        activation, gain = PEER_ACTIVATIONS[graph.activation[node - graph.n_inputs]]
        steps.append((node, activation, sum, gain * float(graph.bias[node - graph.n_inputs]), gain, links))
    return (RecurrentNetwork if recurrent else FeedForwardNetwork)(inputs.tolist(), outputs.tolist(), steps)


def large_graph(rng: np.random.Generator) -> Graph:
    edges = []
    for sources, targets, count in BLOCKS:
        pairs = rng.choice(len(sources) * len(targets), count, replace=False)
        edges.append([sources[pairs // len(targets)], targets[pairs % len(targets)]])
    source, target = np.hstack(edges)
    weight = rng.normal(0, 0.3, len(source))
    bias = rng.normal(0, 0.1, len(OUTPUTS) + len(FIRST) + len(SECOND))
    return Graph.from_edges(len(INPUTS), len(OUTPUTS), source, target, weight, bias=bias)


def padded_dense(graphs: list[Graph], x: Tensor) -> Work:
    """Return a function that runs the same nets on `x` as dense products, with a zero for each missing edge.

    Each layer is one product with the shared inputs, and one batched product with the layer before it.
    """
    bias = torch.tensor(np.stack([graph.bias for graph in graphs]), device=x.device)
    weight = bias.new_zeros(*bias.shape, len(INPUTS) + bias.shape[1])
    for matrix, graph in zip(weight, graphs, strict=True):
        matrix[graph.target - len(INPUTS), graph.source] = x.new_tensor(graph.weight)
    layers = []
    for nodes, before in ((FIRST, FIRST[:0]), (SECOND, FIRST), (OUTPUTS, SECOND)):
        rows = weight[:, nodes - len(INPUTS)]
        offset = bias[:, nodes - len(INPUTS)].reshape(-1, 1)
        layers.append((offset, rows[..., INPUTS].flatten(0, 1), rows[..., before]))

    def run(tile: Tensor) -> Tensor:
        total = None
        for offset, from_inputs, from_before in layers:
            direct = torch.addmm(offset, from_inputs, tile.T).view(len(graphs), -1, len(tile))
            total = direct if total is None else direct.baddbmm_(from_before, total.relu_())
        return total.mT

    return lambda: torch.cat([run(tile) for tile in x.split(256)], dim=1) if x.is_cpu else run(x)


@torch.no_grad()
def rates(seed: int, device: str, cpu_time: bool) -> pd.Series:
    """Return each arm's billions of MACs a second, after checking that the arms give the same outputs."""
    rng = np.random.default_rng(seed)
    graphs = [large_graph(rng) for _ in range(150)]
    x = torch.tensor(rng.random((2048, len(INPUTS))), dtype=torch.float32, device=device)
    net = PopulationNet(graphs, device)
    dense = padded_dense(graphs, x)
    peers = [peer_net(graph) for graph in graphs]
    rows = x[:PEER_ROWS].tolist()
    square = x.new_ones(2048, 2048)
    macs = net.macs * len(x)

    def run_peers() -> list:
        return [[peer.activate(row) for row in rows] for peer in peers]

    torch.testing.assert_close(net(x)[:, :PEER_ROWS], x.new_tensor(run_peers()), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(net(x), dense(), atol=1e-4, rtol=1e-4)
    calls = 1 if x.is_cpu else 20  # one call on a GPU is too short to time
    arms = {  # the work, its MACs and the calls in a round
        "PopulationNet": (partial(net, x), macs, calls),
        "padded dense": (dense, macs, calls),
        "float32 matmul": (lambda: square @ square, len(square) ** 3, calls),
        "neat-python": (run_peers, net.macs * PEER_ROWS, 1),
    }
    if not x.is_cpu:
        in_tf32 = overridden(torch.backends.cuda.matmul, allow_tf32=True)(dense)
        arms["padded dense in TF32"] = in_tf32, macs, calls
        arms["PopulationNet on one CPU core"] = partial(PopulationNet(graphs), x.cpu()), macs, 1
    return take_turns(arms, lambda arm: arm[1] / stopwatch(arm[0], cpu_time, arm[2]) / 1e9, rounds=5).median()


def population(*, device: str = "cpu", seeds: Seeds = range(3), cpu_time: bool = False) -> None:
    """Run 150 different nets of 2,000 edges on 2,048 rows of 784 inputs."""
    table = pd.DataFrame([rates(seed, device, cpu_time) for seed in seeds])
    speed_up = table.rdiv(table["PopulationNet"], axis=0)
    figures = {"billion MACs a second": table.median(), "PopulationNet's rate over this": speed_up.median()}
    show("Medians over the seeds", pd.DataFrame(figures), decimals=4)


def small_graph(rng: np.random.Generator, recurrent: bool) -> Graph:
    """Draw a net of 4 inputs, 2 outputs and 15 edges, in which every node and edge affects an output."""
    while True:
        n_hidden = rng.integers(2, 5)
        rank = np.r_[np.zeros(4), np.full(2, 9), 1 + np.arange(n_hidden)]
        allowed = (rank > 0) & (recurrent | (rank[:, None] < rank))
        source, target = rng.permutation(np.argwhere(allowed))[:15].T
        names = list(rng.choice(["relu", "tanh"], n_hidden))
        bias = rng.normal(size=2 + n_hidden)
        delayed = recurrent & (source >= 4)  # as in neat-python's recurrent nets
        graph = Graph.from_edges(4, 2, source, target, rng.normal(0, 0.3, 15), names, bias, delayed)
        if graph.macs == 15 and graph.pruned().n_hidden == n_hidden:
            return graph


def step_microseconds(seed: int, recurrent: bool) -> pd.Series:
    """Return each arm's CPU time for one step, after checking that five steps give the same outputs."""
    rng = np.random.default_rng(seed)
    graphs = [small_graph(rng, recurrent) for _ in range(1000)]
    nets = PopulationNet(graphs).requires_grad_(False)
    peers = [peer_net(graph, recurrent) for graph in graphs]

    def step_peers() -> list:
        return [peer.activate(row) for peer, row in zip(peers, rows, strict=True)]

    state = None
    for _ in range(5):
        x = torch.from_numpy(rng.standard_normal((len(graphs), 1, 4), np.float32))
        rows = x[:, 0].tolist()
        y, state = nets.step(x, state)
        np.testing.assert_allclose(y[:, 0], step_peers(), atol=1e-4)
    arms = {  # the work, and the calls in a round
        "neat-python": (step_peers, 3),
        "tensors": (partial(nets.step, x, state), 300),
        "NumPy arrays": (partial(nets.step, x.numpy(), state.numpy()), 300),
    }
    return 1e6 * take_turns(arms, lambda arm: stopwatch(arm[0], True, arm[1]), rounds=3).median()


def step(*, seeds: Seeds = range(20)) -> None:
    """Take one step of 1,000 nets of 15 edges, each on its own observation."""
    for title, recurrent in {"Feed-forward": False, "Recurrent": True}.items():
        times = pd.DataFrame([step_microseconds(seed, recurrent) for seed in seeds]).median()
        show(title, {"µs": times, "times faster than neat-python": times["neat-python"] / times}, decimals=1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(population, step)
