"""Solving for the output weights in closed form, as in Evolino, so that evolution only has to find good
hidden nodes.
"""

import numpy as np
import torch
import torch.nn.functional as F

from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.train.sampler import Minibatch

RIDGE = 10.0  # the ridge penalty is as strong as this many rows
SCORE = 4.0  # the target for the right class, at the scale of a logit; the other classes get -SCORE


@torch.no_grad()
def with_fitted_outputs(graph: Graph, rows: Minibatch) -> Graph:
    """Fit the weights and the bias of each output by ridge regression on the values of its sources."""
    net = PopulationNet([graph], rows.x.device)
    first = graph.n_inputs
    x, y = rows
    into_output = (graph.target >= first) & (graph.target < first + graph.n_outputs)
    sources, column = np.unique(graph.source[into_output], return_inverse=True)
    schedule = net.schedule
    numbers = net.numbers.detach()
    places = torch.as_tensor(schedule.row_of[sources], device=x.device)
    values = torch.cat([schedule.trace(numbers, part)[0][places] for part in x.split(schedule.tile)], 1)
    wanted = y[:, None] if y.is_floating_point() else SCORE * (2.0 * F.one_hot(y, graph.n_outputs) - 1)
    means = values.nan_to_num_(0, 0, 0).mean(1)
    values -= means[:, None]
    gram, moments, centre, offset = (
        part.double().cpu().numpy() for part in (values @ values.T, values @ wanted, means, wanted.mean(0))
    )
    gram[np.diag_indices_from(gram)] = gram.diagonal() * (1 + RIDGE / len(x)) + 1e-6 * len(x)

    weight = graph.weight.copy()
    bias = graph.bias.copy()
    edges = np.flatnonzero(into_output)
    for output in range(graph.n_outputs):
        own = graph.target[edges] == first + output
        read = column[own]
        weight[edges[own]] = solved = np.linalg.solve(gram[np.ix_(read, read)], moments[read, output])
        bias[output] = offset[output] - solved @ centre[read]
    return graph.with_vector(np.r_[weight, bias])
