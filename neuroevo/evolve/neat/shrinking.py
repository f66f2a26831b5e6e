"""Proposing smaller versions of a tuned net, as Optimal Brain Surgeon does (Hassibi and Stork, 1993).

That method needs the inverse of the loss's Hessian, and the covariance that CMA-ES learns is close to a
multiple of it. So an edge is cheap to remove if its weight is few deviations from 0, and the covariance says
how the other weights should move to make up for it.
"""

import numpy as np

from neuroevo.nets.graph import Graph

RIDGE = 1e-9  # keeps the covariance invertible, as a share of its mean variance


def smaller_nets(graph: Graph, shape: np.ndarray, count: int) -> list[tuple[Graph, np.ndarray]]:
    """Return `count` versions of a net with fewer edges, each with the mask of the edges that it keeps.

    Some lack one edge, and the others lack more and more of the cheapest edges. The exception is version 0.
    It computes the same function as version 1 with all the edges, so their losses show whether size counts.

    Args:
        graph: A net that has edges.
        shape: A square root of the covariance of `graph.vector`, or its diagonal.
        count: The number of versions. They repeat if the net has few edges.
    """
    n_edges = len(graph.weight)
    covariance = shape @ shape.T if shape.ndim == 2 else shape**2
    vector = graph.vector.astype(np.float64)
    versions = []

    # Removing the edge out of a hidden node often removes that node's other edges too, so those come first.
    cheapest = np.lexsort((_costs(vector, covariance)[:n_edges], graph.source < graph.n_inputs)).tolist()
    versions.append((_without(cheapest[0], vector, covariance)[0], np.ones(n_edges, bool)))
    for edge in cheapest[: max(count // 3, 1)]:
        versions.append((_without(edge, vector, covariance)[0], np.arange(n_edges) != edge))

    kept = np.ones(n_edges, bool)
    stops = set(np.linspace(1, n_edges, max(count - len(versions), 0)).round().astype(int).tolist())
    for removed in range(1, n_edges + 1):
        edge = int(np.where(kept, _costs(vector, covariance)[:n_edges], np.inf).argmin())
        vector, covariance = _without(edge, vector, covariance)
        kept[edge] = False
        if removed in stops:
            versions.append((vector, kept.copy()))
    nets = [(graph.with_vector(vector).with_edges(kept), kept) for vector, kept in versions]
    return [nets[index % len(nets)] for index in range(count)]


def _variances(covariance: np.ndarray) -> np.ndarray:
    variances = np.diag(covariance) if covariance.ndim == 2 else covariance
    return np.maximum(variances, RIDGE * abs(variances.mean()) + np.finfo(np.float32).tiny)


def _costs(vector: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return a multiple of the expected rise in loss from setting each variable to 0."""
    return vector**2 / _variances(covariance)


def _without(edge: int, vector: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the covariance of the variables, given that one of them is 0."""
    if covariance.ndim == 1:  # the others are independent of it
        return np.where(np.arange(len(vector)) == edge, 0, vector), covariance
    response = covariance[edge] / _variances(covariance)[edge]
    response[edge] = 1
    return vector - vector[edge] * response, covariance - np.outer(response, covariance[edge])
