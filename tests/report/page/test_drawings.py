import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image

from neuroevo.nets.graph import Graph
from neuroevo.nets.wiring import layers, strongest_paths, wiring
from neuroevo.report.page.networks import input_map, strengths


def drawn(graph):
    return wiring(graph, np.abs(graph.weight), [f"n{n}" for n in range(graph.n_inputs + graph.n_outputs)])


def test_strength_does_not_depend_on_an_inputs_unit():
    graph = Graph.from_edges(2, 1, [0, 1, 3], [2, 3, 2], [0.001, -2, 5], "relu")
    x = torch.tensor([[1000.0, 1], [-1000, -1]])  # the hidden node gives 0 and 2
    assert strengths(graph, x) == pytest.approx([1, 2, 5])


def test_the_map_marks_the_pixels_that_are_read():
    graph = Graph.from_edges(12, 1, [1, 11], [12, 12], [1, 1])  # row 0, column 1; and 1, 2 of channel two
    address = input_map(graph, np.array([1.0, 3.0]), (2, 2, 3), [])["picture"]
    red, _, blue, _ = np.array(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))), int).T
    assert np.argwhere(blue.T - red.T > 30).tolist() == [[0, 1], [1, 2]]
    assert red.T[1, 2] < red.T[0, 1]
    bars = input_map(graph, np.array([1.0, 3.0]), None, list("abcdefghijkl"))["bars"]
    assert bars[:3] == [("l", 0.75), ("b", 0.25), ("a", None)]


@pytest.mark.parametrize("levels", [1, 3, 12])
def test_the_bands_account_for_every_edge_and_node(random_graph, levels):
    plan = layers(random_graph(100, 10, 300, 20_000, levels))
    assert sum(band.edges for band in plan.bands) + sum(layer.inner for layer in plan.layers) == 20_000
    assert sum(layer.nodes for layer in plan.layers) == 410 and len(plan.layers) == 2 + min(levels, 3)


def test_bands_join_the_right_depths():
    plan = layers(Graph.from_edges(3, 1, [0, 1, 0, 4, 4, 5], [4, 4, 3, 5, 3, 3], np.ones(6)))
    assert [layer.nodes for layer in plan.layers] == [2, 1, 1, 1]
    assert {(band.source.name, band.target.name): band.edges for band in plan.bands} == {
        ("input", "depth 1"): 2,
        ("input", "output"): 1,
        ("depth 1", "depth 2"): 1,
        ("depth 1", "output"): 1,
        ("depth 2", "output"): 1,
    }


def test_paths_are_whole_and_take_the_strongest_edge_into_each_of_their_nodes(random_graph):
    graph = random_graph(100, 10, 300, 20_000)
    strength = np.abs(graph.weight)
    edges = strongest_paths(graph, strength)
    sources, targets = set(graph.source[edges]), set(graph.target[edges])
    assert targets - sources == set(range(100, 110)) and max(sources - targets) < 100
    for node in targets:
        assert np.where(graph.target == node, strength, 0).argmax() in edges


def test_a_small_graph_keeps_every_weight_and_runs_left_to_right(random_graph):
    graph = random_graph(6, 2, 4, 20)
    picture = drawn(graph)
    assert sorted(edge.weight for edge in picture.edges) == sorted(graph.weight)
    assert all(edge.source.x < edge.target.x for edge in picture.edges)
    assert len({(node.x, node.y) for node in picture.nodes}) == len(picture.nodes)


def test_a_node_with_only_a_bias_stands_before_the_one_that_it_feeds():
    picture = drawn(Graph.from_edges(1, 1, [0, 2, 3], [3, 3, 1], [1, 2, 3]))
    assert len({node.x for node in picture.nodes}) == 4


def test_a_skip_edge_goes_round_the_node_that_it_skips():
    edges = drawn(Graph.from_edges(1, 1, [0, 2, 0], [2, 1, 1], [1, 2, 3])).edges
    assert {edge.weight: abs(edge.bend) > 10 for edge in edges} == {1: False, 2: False, 3: True}


@pytest.mark.parametrize("n_outputs", [1, 100])
def test_a_network_without_edges_is_drawn_as_its_outputs(n_outputs):
    picture = drawn(Graph.from_edges(3, n_outputs, [], [], []))
    assert not picture.edges and {node.role for node in picture.nodes} == {"output"}
