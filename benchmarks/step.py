"""One step of 1,000 nets of 15 edges, each on its own observation, against neat-python, on one thread."""

import argparse
import time

import numpy as np
import torch
from neat.activations import identity_activation, relu_activation, tanh_activation
from neat.nn import FeedForwardNetwork, RecurrentNetwork

from neuroevo import Graph, PopulationNet

NETS, EDGES, INPUTS, OUTPUTS = 1000, 15, 4, 2
# neat-python's tanh is of 2.5 times its sum, so its nodes get that much less response.
PEER = {0: (identity_activation, 1.0), 1: (relu_activation, 1.0), 4: (tanh_activation, 0.4)}


def random_net(rng, recurrent):
    """Each has a topology of its own, in which all edges count. Recurrent ones are of neat-python's kind."""
    while True:
        n_hidden = rng.integers(2, 5)
        rank = np.r_[np.zeros(INPUTS), np.full(OUTPUTS, 9), 1 + np.arange(n_hidden)]
        allowed = (rank > 0) & (recurrent | (rank[:, None] < rank))
        source, target = rng.permutation(np.argwhere(allowed))[:EDGES].T
        names, bias = list(rng.choice(["relu", "tanh"], n_hidden)), rng.normal(size=OUTPUTS + n_hidden)
        weight, delayed = rng.normal(0, 0.3, EDGES), recurrent & (source >= INPUTS)
        graph = Graph.from_edges(INPUTS, OUTPUTS, source, target, weight, names, bias, delayed)
        if graph.macs == EDGES and graph.pruned().n_hidden == n_hidden:
            return graph


def peer_net(graph, recurrent):
    outputs, steps = list(range(INPUTS, INPUTS + OUTPUTS)), []
    for node in [*range(INPUTS + OUTPUTS, INPUTS + len(graph.bias)), *outputs]:
        edges, (activation, gain) = graph.target == node, PEER[graph.activation[node - INPUTS]]
        links = list(zip(graph.source[edges].tolist(), graph.weight[edges].tolist(), strict=True))
        steps.append((node, activation, sum, gain * float(graph.bias[node - INPUTS]), gain, links))
    return (RecurrentNetwork if recurrent else FeedForwardNetwork)(list(range(INPUTS)), outputs, steps)


def microseconds(work, repeats):
    start = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - start) / repeats * 1e6


def compare(seed, recurrent):
    """Microseconds for neat-python, for tensors and for NumPy arrays, once their outputs have agreed."""
    rng, state = np.random.default_rng(seed), None
    graphs = [random_net(rng, recurrent) for _ in range(NETS)]
    nets, peers = PopulationNet(graphs).requires_grad_(False), [peer_net(one, recurrent) for one in graphs]
    for _ in range(5):
        x = torch.from_numpy(rng.standard_normal((NETS, 1, INPUTS), np.float32))
        rows, (y, state) = x[:, 0].tolist(), nets.step(x, state)
        expected = [peer.activate(row) for peer, row in zip(peers, rows, strict=True)]
        np.testing.assert_allclose(y[:, 0], expected, atol=1e-4)
    arrays = x.numpy(), state.numpy()
    arms = (
        (lambda: [peer.activate(row) for peer, row in zip(peers, rows, strict=True)], 3),
        (lambda: nets.step(x, state), 300),
        (lambda: nets.step(*arrays), 300),
    )
    return np.median([[microseconds(*arm) for arm in arms] for _ in range(3)], axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds = range(parser.parse_args().seeds)
    torch.set_num_threads(1)
    for recurrent in (False, True):
        peer, tensors, arrays = np.median([compare(seed, recurrent) for seed in seeds], axis=0)
        print(
            f"{'recurrent' if recurrent else 'feed-forward':12}  neat-python {peer:,.0f} µs;  "
            f"tensors {tensors:.1f} µs, {peer / tensors:.0f}x;  NumPy {arrays:.1f} µs, {peer / arrays:.0f}x"
        )


if __name__ == "__main__":
    main()
