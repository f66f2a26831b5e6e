"""Turning a policy into one network from raw observations to actions, which can then be exported."""

import numpy as np

from neuroevo.control.policy import Policy
from neuroevo.control.spaces import BoxCodec, DiscreteCodec
from neuroevo.core.errors import InputError
from neuroevo.nets.graph import Graph
from neuroevo.nets.operations import NAMES


def whole_graph(policy: Policy) -> tuple[Graph, str]:
    """Return a graph that includes the policy's scaling, and a phrase for what its outputs mean.

    The scaling gets nodes of its own. Folded into the weights, it would change what a delayed edge reads in
    the first step. The centre is subtracted before the division, as float32 would otherwise lose the small
    changes of a large value.
    """
    graph, actions = policy.net.graph, policy.actions
    centre, scale = policy.scaling
    n_inputs, n_outputs = graph.n_inputs, graph.n_outputs
    if isinstance(actions, BoxCodec) and actions.only_squashes:
        squash, middle, reach = "tanh", actions.middle, actions.reach
        meaning = "the action"
    elif isinstance(actions, DiscreteCodec):
        squash, middle, reach = "identity", np.zeros(n_outputs), np.ones(n_outputs)
        meaning = "a score for each action, of which the first largest is taken"
    else:
        raise InputError(
            "Only a policy whose actions are Discrete, MultiDiscrete or a bounded Box of floats can be "
            "exported; use this one in Python with neuroevo.load(run_dir).act(observation, state)."
        )
    # The hidden nodes are all of the net's own nodes, its inputs included, then the squashing ones, and
    # then those that centre the inputs.
    inputs, outputs = np.arange(n_inputs), n_inputs + np.arange(n_outputs)
    shift = n_inputs + n_outputs
    squashing = shift + len(graph.bias) + outputs
    centring = squashing[-1] + 1 + inputs
    whole = Graph.from_edges(
        n_inputs,
        n_outputs,
        source=np.r_[inputs, centring, shift + graph.source, shift + outputs, squashing],
        target=np.r_[centring, shift + inputs, shift + graph.target, squashing, outputs],
        weight=np.r_[np.ones(n_inputs), 1 / scale, graph.weight, np.ones(n_outputs), reach],
        activation=["identity"] * n_inputs
        + [NAMES[code] for code in graph.activation]
        + [squash] * n_outputs
        + ["identity"] * n_inputs,
        bias=np.r_[middle, np.zeros(n_inputs), graph.bias, np.zeros(n_outputs), -centre],
        delayed=np.r_[np.zeros(2 * n_inputs, bool), graph.delayed, np.zeros(2 * n_outputs, bool)],
    )
    return whole.pruned(), meaning
