"""PopulationNet against neat-python on the same nets, one thread, both in one run.

python benchmarks/evaluator.py [--device cuda]
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import torch
from neat.activations import identity_activation, relu_activation
from neat.nn import FeedForwardNetwork

from neuroevo import Graph, PopulationNet

NETS, ROWS, INPUTS, OUTPUTS, EDGES = 150, 2_048, 784, 10, 2_000
PEER_ROWS = 32  # neat-python takes one row at a time, so its rate does not depend on their number


def benchmark_graph(rng: np.random.Generator) -> Graph:
    """100 + 50 hidden nodes and 1,200 + 550 + 250 edges; a fifth of the later ones read inputs."""
    inputs, outputs, first, second = np.split(
        np.arange(INPUTS + OUTPUTS + 150), np.cumsum([INPUTS, OUTPUTS, 100])
    )
    blocks = [(inputs, first, 1_200), (first, second, 440), (inputs, second, 110)]
    blocks += [(second, outputs, 200), (inputs, outputs, 50)]
    source, target = [], []
    for sources, targets, count in blocks:
        pairs = rng.choice(len(sources) * len(targets), count, replace=False)
        source.append(sources[pairs // len(targets)])
        target.append(targets[pairs % len(targets)])
    weight, bias = rng.normal(0, 0.3, EDGES), rng.normal(0, 0.1, OUTPUTS + 150)
    return Graph.from_edges(
        INPUTS, OUTPUTS, np.concatenate(source), np.concatenate(target), weight, bias=bias
    )


def peer_net(graph: Graph) -> FeedForwardNetwork:
    """Only live nodes, as neat-python's own `create` would keep."""
    graph = graph.pruned()
    outputs = list(range(INPUTS, INPUTS + OUTPUTS))
    steps = []
    for node in [*range(INPUTS + OUTPUTS, INPUTS + len(graph.bias)), *outputs]:
        edges = graph.target == node
        links = list(zip(graph.source[edges].tolist(), graph.weight[edges].tolist(), strict=True))
        activation = identity_activation if node in outputs else relu_activation
        steps.append((node, activation, sum, float(graph.bias[node - INPUTS]), 1.0, links))
    return FeedForwardNetwork(list(range(INPUTS)), outputs, steps)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    graphs = [benchmark_graph(rng) for _ in range(NETS)]
    x = torch.tensor(rng.random((ROWS, INPUTS)), dtype=torch.float32, device=device)
    net, peers, rows = PopulationNet(graphs, device), [peer_net(g) for g in graphs], x[:PEER_ROWS].tolist()
    square = torch.ones(2_048, 2_048, device=device)

    def run_peer() -> list:
        return [[peer.activate(row) for row in rows] for peer in peers]

    torch.testing.assert_close(net(x)[:, :PEER_ROWS].cpu(), torch.tensor(run_peer()), atol=1e-4, rtol=1e-4)
    arms = {
        "PopulationNet": (lambda: net(x), net.macs * ROWS),
        "neat-python": (run_peer, net.macs * PEER_ROWS),
        "float32 matmul": (lambda: square @ square, len(square) ** 3),
    }
    rounds = np.array([[macs / seconds(work) for work, macs in arms.values()] for _ in range(9)])
    ours, peer, dense = rates = np.median(rounds, axis=0)
    for name, rate in zip(arms, rates, strict=True):
        print(f"{name:16}{rate / 1e9:9.4f} G live edge-samples (MACs) per second")
    print(f"{ours / peer:.0f}x neat-python; {ours / dense:.0%} of the matmul rate (medians of 9 rounds)")


if __name__ == "__main__":
    main()
