import numpy as np
import torch

from neuroevo.data.inputs import profile_inputs
from neuroevo.evolve.coded import blocks, layers
from neuroevo.evolve.population import SearchSpace
from neuroevo.gp.tree import Node

SPACE = SearchSpace(
    profile=profile_inputs(torch.eye(3)), n_outputs=1, population=6, generations=5, fitted=True
)


def edges(blueprint):
    return set(zip(blueprint.source.tolist(), blueprint.target.tolist(), strict=True))


def inputs(*which):
    return Node(blocks.INPUTS, 0, which)


def neurons(count):
    return Node(blocks.NEURONS, 0, (count, 1, 7))


def test_a_bit_string_by_hand():
    # Features 0 and 2; a layer of two neurons, an empty layer, a layer of one.
    bits = np.array([bit == "1" for bit in "101" + "00011111" + "00000000" + "00000010"])
    blueprint = layers.decode(bits, 3, SPACE)
    assert edges(blueprint) == {(0, 4), (2, 4), (0, 5), (2, 5), (4, 6), (5, 6), (6, 3)}
    assert blueprint.activation.tolist() == [0, 14, 1]


def test_a_tree_by_hand():
    # (x0 > 2 neurons) + x2: x1 is dropped, and x2, which feeds nothing, goes straight to the output.
    blueprint = blocks.decode((blocks.BESIDE, blocks.INTO, inputs(0), neurons(2), inputs(2)), 3, 1)
    assert edges(blueprint) == {(0, 4), (0, 5), (4, 3), (5, 3), (2, 3)}


def test_into_reaches_only_neurons_that_no_neuron_feeds_and_unfed_ones_read_the_inputs():
    # Leaves are numbered from the right: x0 > (n5 > n4).
    chain = blocks.decode((blocks.INTO, inputs(0), blocks.INTO, neurons(1), neurons(1)), 3, 1)
    assert edges(chain) == {(0, 5), (5, 4), (4, 3)}
    assert len(set(chain.tag)) == 2
    assert edges(blocks.decode((blocks.BESIDE, neurons(1), inputs(0, 1)), 3, 1)) == {(0, 4), (1, 4), (4, 3)}


def test_offspring_inherit_the_champions_tuned_weights():
    designer = layers.LayersDesigner(layers=1).population(SPACE, np.random.default_rng(0))
    graphs = designer.ask()
    graphs.weight[:] = 42
    designer.tell(graphs, np.arange(6.0))
    *offspring, champion = designer.ask()
    assert (champion.weight == 42).all() and designer.settled[-1]
    assert any((graph.weight == 42).any() for graph in offspring)
