"""PopulationNet against neat-python and a padded dense product of the same nets, one thread, in one run.

python benchmarks/evaluator.py [--device cuda]
"""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from neat.activations import identity_activation, relu_activation
from neat.nn import FeedForwardNetwork
from timing import add_timing_arguments, stopwatch
from torch import Tensor

from neuroevo import Graph, PopulationNet

NETS, ROWS, INPUTS, OUTPUTS, EDGES = 150, 2_048, 784, 10, 2_000
PEER_ROWS = 32  # neat-python takes one row at a time, so its rate does not depend on their number
ROUNDS = 5
CARD_CALLS = 20  # in a round, as one call on a card is too short to time


def layers(widening: int = 1) -> list[np.ndarray]:
    """The nodes of the inputs, the outputs, and the first and second hidden layers."""
    ends = np.cumsum([INPUTS, OUTPUTS, 100 * widening, 50 * widening])
    return np.split(np.arange(ends[-1]), ends[:-1])


def benchmark_graph(rng: np.random.Generator, more_edges: int = 1, widening: int = 1) -> Graph:
    """100 + 50 hidden nodes and 1,200 + 550 + 250 edges; a fifth of the later ones read inputs.

    `more_edges` multiplies the edges, and `widening` the hidden nodes.
    """
    inputs, outputs, first, second = layers(widening)
    blocks = [(inputs, first, 1_200), (first, second, 440), (inputs, second, 110)]
    to_outputs = min(200 * more_edges, len(second) * OUTPUTS)
    blocks = [(sources, targets, count * more_edges) for sources, targets, count in blocks]
    blocks += [(second, outputs, to_outputs), (inputs, outputs, 250 * more_edges - to_outputs)]
    source, target = [], []
    for sources, targets, count in blocks:
        pairs = rng.choice(len(sources) * len(targets), count, replace=False)
        source.append(sources[pairs // len(targets)])
        target.append(targets[pairs % len(targets)])
    weight, bias = rng.normal(0, 0.3, EDGES * more_edges), rng.normal(0, 0.1, OUTPUTS + 150 * widening)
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


def padded_dense(graphs: list[Graph], device: torch.device) -> Callable[[Tensor], Tensor]:
    """The same nets with a zero for each missing edge.

    Each layer is one product with the shared inputs, and one batched product with the layer before.
    """
    inputs, outputs, first, second = layers()
    weight = np.zeros((len(graphs), len(graphs[0].bias), INPUTS + len(graphs[0].bias)), dtype=np.float32)
    for matrix, graph in zip(weight, graphs, strict=True):
        matrix[graph.target - INPUTS, graph.source] = graph.weight
    bias = np.stack([graph.bias for graph in graphs])
    steps = []
    for nodes, before in ((first, first[:0]), (second, first), (outputs, second)):
        rows = weight[:, nodes - INPUTS]
        arrays = (
            bias[:, nodes - INPUTS].reshape(-1, 1),
            rows[..., inputs].reshape(-1, INPUTS),
            rows[..., before],
        )
        steps.append([torch.as_tensor(np.ascontiguousarray(array), device=device) for array in arrays])

    def run(x: Tensor) -> Tensor:
        total = None
        for offset, from_inputs, from_before in steps:
            direct = torch.addmm(offset, from_inputs, x.T).view(len(graphs), -1, len(x))
            total = direct if total is None else direct.baddbmm_(from_before, total.relu_())
        assert total is not None
        return total.mT

    return run if device.type != "cpu" else lambda x: torch.cat([run(tile) for tile in x.split(256)], dim=1)


def in_tf32(work: Callable[[], object]) -> None:
    """With factors cut to 10 bits of mantissa, which PyTorch's matrix products do not use by default."""
    torch.backends.cuda.matmul.allow_tf32 = True
    work()
    torch.backends.cuda.matmul.allow_tf32 = False


def repeated(work: Callable[[], object], macs: int) -> tuple[Callable[[], object], int]:
    def run() -> None:
        for _ in range(CARD_CALLS):
            work()

    run()  # to warm up
    return run, macs * CARD_CALLS


@torch.no_grad()
def rates(seed: int, device: torch.device, cpu_time: bool) -> dict[str, float]:
    """Each arm's live edge-samples (MACs) per second, as the median of some rounds."""
    rng = np.random.default_rng(seed)
    graphs = [benchmark_graph(rng) for _ in range(NETS)]
    x_here = torch.tensor(rng.random((ROWS, INPUTS)), dtype=torch.float32)
    x, rows, square = x_here.to(device), x_here[:PEER_ROWS].tolist(), torch.ones(2_048, 2_048, device=device)
    net, dense, peers = (
        PopulationNet(graphs, device),
        padded_dense(graphs, device),
        list(map(peer_net, graphs)),
    )

    def run_peer() -> list:
        return [[peer.activate(row) for row in rows] for peer in peers]

    torch.testing.assert_close(net(x)[:, :PEER_ROWS].cpu(), torch.tensor(run_peer()), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(net(x), dense(x), atol=1e-4, rtol=1e-4)
    arms: dict[str, tuple[Callable[[], object], int]] = {
        "PopulationNet": (lambda: net(x), net.macs * ROWS),
        "padded dense": (lambda: dense(x), net.macs * ROWS),
        "float32 matmul": (lambda: square @ square, len(square) ** 3),
    }
    if device.type != "cpu":
        arms["dense in TF32"] = (lambda: in_tf32(lambda: dense(x)), net.macs * ROWS)
        arms = {name: repeated(*arm) for name, arm in arms.items()}
        on_cpu = PopulationNet(graphs)
        arms["one CPU core"] = (lambda: on_cpu(x_here), net.macs * ROWS)
    arms["neat-python"] = (run_peer, net.macs * PEER_ROWS)
    rounds = [[macs / stopwatch(work, cpu_time) for work, macs in arms.values()] for _ in range(ROUNDS)]
    return dict(zip(arms, np.median(rounds, axis=0).tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = add_timing_arguments(parser).parse_args()
    torch.set_num_threads(1)
    seeds = [rates(seed, arguments.device, arguments.cpu_time) for seed in arguments.seeds]
    for name in seeds[0]:
        each = "".join(f"{seed[name] / 1e9:12.4f}" for seed in seeds)
        print(f"{name:16}{each} G live edge-samples (MACs) per second")

    def ratio(name: str) -> float:
        return float(np.median([seed["PopulationNet"] / seed[name] for seed in seeds]))

    print(
        f"{ratio('neat-python'):.0f}x neat-python; {ratio('float32 matmul'):.0%} of the matmul rate; "
        f"{ratio('padded dense'):.1f}x padded dense (medians of {len(seeds)} seeds)"
    )
    if "one CPU core" in seeds[0]:
        print(f"{ratio('dense in TF32'):.1f}x padded dense in TF32")
        print(f"{ratio('one CPU core'):.1f}x PopulationNet on one CPU core (target 30x)")


if __name__ == "__main__":
    main()
