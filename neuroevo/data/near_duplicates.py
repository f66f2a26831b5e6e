"""Finding rows that are versions of one input, such as the frames of a clip or the edits of a message.

Such rows are one piece of evidence. If they fall into two parts of a split, a stage looks better than it will
be on new inputs. Each row is reduced to a short vector (see `sketches.py`), and the minimum spanning tree of
these points is searched for two signs:

- *Islands*: a few rows, anywhere in the log, that are much closer to each other than to any other row.
- *Drift*: rows whose nearest neighbours are next to them in the log, far more often than chance allows.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from neuroevo.core.seeds import generator
from neuroevo.data.log import Inputs
from neuroevo.data.sketches import sketches_of

MIN_ROWS = 50  # with fewer distinct rows, nothing is searched for

# Neighbours are found in the leaves of random projection trees.
LEAF_ROWS = 128
TREES = 8
LEAVES_AT_ONCE = 256
EDGES_AT_ONCE = 2**16
COVARIANCE_ROWS = 8192

# The most dimensions that a sketch is assumed to fill. Real measurements fill fewer than their covariance
# suggests, and categories lie on a grid, whose gaps mean nothing.
HASHED_DIMENSION = 24
MEASURED_DIMENSION = 10
CATEGORY_DIMENSION = 4

SURPRISE = np.log(1000)  # an island must be at least this unlikely (-log p) among evenly spread rows
SMALL_SHARE = 0.01  # an island with a larger share of the rows needs a wider gap around it
GAP_PER_SHARE = 150  # so an island of 5% of the rows needs a gap of six times its width
MODE_ROWS = 30  # so many noisy rows around one point are a mode of the distribution, such as a topic,
MODE_GAP = 2  # unless the gap around them is this many times their width

NEARBY_ROWS = 5  # rows are nearby if their positions in the log differ by at most this
DRIFT_SHARE = 0.15  # a log drifts if this share of the tree's edges, beyond chance, join nearby rows
UNRELATED_QUANTILE = 0.05  # rows that are closer than this quantile of the unrelated pairs are related
BLOCK_LAGS = 3  # a drifting log is cut into blocks of this many times the lag at which rows are unrelated


def near_duplicates(sources: Sequence[Inputs], first: np.ndarray) -> np.ndarray:
    """Return `[N]`: for each row, the position of the first row that is a version of the same input.

    Args:
        sources: The inputs. Their N rows are numbered end to end.
        first: `[N]`: the position of the first row with exactly the same input. Only those rows are searched.
    """
    distinct = np.flatnonzero(first == np.arange(len(first)))
    if len(distinct) < MIN_ROWS:
        return first
    labelings = [first]
    for sketch in sketches_of(sources):
        points = sketch.points[distinct]
        measured = ~sketch.is_category & (points.var(0) > 0)
        limit = MEASURED_DIMENSION if measured.any() else CATEGORY_DIMENSION
        dimension = min(_dimension(points, measured), HASHED_DIMENSION if sketch.is_hashed else limit)
        tree = _spanning_tree(points)
        islands = _islands(points, tree, dimension, measured, sketch.is_hashed)
        for labels in (islands, _drift(points, tree, dimension)):
            labeling = np.arange(len(first))
            labeling[distinct] = distinct[first_members(labels)]
            labelings.append(labeling)
    return merged(*labelings)


def first_members(labels: np.ndarray) -> np.ndarray:
    """Return `[N]`: the position of the first row that has each row's label."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first[inverse]


def merged(*labelings: np.ndarray) -> np.ndarray:
    """Join the rows that share a label in any of the `[N]` labelings. Return each cluster's first member."""
    n = len(labelings[0])
    rows = np.tile(np.arange(n), len(labelings))
    firsts = np.concatenate([first_members(labels) for labels in labelings])
    links = coo_matrix((np.ones(len(rows), bool), (rows, firsts)), (n, n))
    return first_members(connected_components(links, directed=False)[1])


def _dimension(points: np.ndarray, measured: np.ndarray) -> float:
    """Estimate in how many directions the `measured` columns vary: their covariance's participation ratio."""
    sample = points[:: -(-len(points) // COVARIANCE_ROWS)]
    covariance = np.atleast_2d(np.cov((sample[:, measured] if measured.any() else sample).T))
    return max(float(np.trace(covariance) ** 2 / max((covariance**2).sum(), 1e-300)), 1)


def _spanning_tree(points: np.ndarray) -> coo_matrix:
    """Approximate the minimum spanning tree, from the exact trees of many small sets of neighbouring rows."""
    n = len(points)
    tensor = torch.from_numpy(points)
    edges = [_leaf_edges(tensor, some) for leaves in _leaves(points) for some in leaves.split(LEAVES_AT_ONCE)]
    # Each edge is coded as one number, so that those which several leaves found are kept once.
    low, high = np.divmod(np.unique(torch.cat(edges).sort(1).values.numpy() @ [n, 1]), n)
    spans = (slice(start, start + EDGES_AT_ONCE) for start in range(0, len(low), EDGES_AT_ONCE))
    lengths = [np.linalg.norm(points[low[span]] - points[high[span]], axis=1) for span in spans]
    weights = np.concatenate(lengths).astype(np.float64) + 1e-12  # SciPy takes a weight of zero for no edge
    return minimum_spanning_tree(coo_matrix((weights, (low, high)), (n, n))).tocoo()


def _leaves(points: np.ndarray) -> Iterator[torch.Tensor]:
    """Yield `[leaves, rows]` positions: first consecutive rows of the log, then each random tree's leaves."""
    rng = generator(0, "near-duplicates")
    depth = max(int(np.ceil(np.log2(len(points) / LEAF_ROWS))), 0)
    size = -(-len(points) // 2**depth)
    order = np.arange(size * 2**depth) % len(points)  # a few rows appear twice, so all leaves have one size
    yield torch.from_numpy(order.reshape(-1, size))
    yield torch.from_numpy(np.roll(order, size // 2).reshape(-1, size))
    for _ in range(TREES if depth else 0):
        projected = points @ rng.standard_normal((points.shape[1], depth), np.float32)
        for level in range(depth):  # each node is halved at the median of a random direction
            nodes = order.reshape(2**level, -1)
            halves = np.argpartition(projected[nodes, level], nodes.shape[1] // 2)
            order = np.take_along_axis(nodes, halves, 1).ravel()
        yield torch.from_numpy(order.reshape(-1, size))


def _leaf_edges(points: torch.Tensor, leaves: torch.Tensor) -> torch.Tensor:
    """Return the `[edges, 2]` of each leaf's minimum spanning tree, by Prim's algorithm on all at once."""
    members = points[leaves]
    members = members - members[:, :1]  # near the origin, small distances lose less to rounding
    squares = members.square().sum(2)
    distances = (squares[:, :, None] + squares[:, None] - 2 * members @ members.mT).numpy()
    each_leaf = np.arange(len(leaves))
    newest = np.zeros(len(leaves), int)  # the member that last joined each tree
    outside = np.ones(leaves.shape, bool)  # the members that have not joined yet
    to_tree = np.full(leaves.shape, np.inf, np.float32)  # their distance to the tree
    parent = np.zeros(leaves.shape, int)  # and their nearest member of it
    for _ in range(leaves.shape[1] - 1):
        outside[each_leaf, newest] = False
        to_tree[each_leaf, newest] = np.inf
        to_newest = distances[each_leaf, newest]
        closer = outside & (to_newest < to_tree)
        np.copyto(to_tree, to_newest, where=closer)
        np.copyto(parent, newest[:, None], where=closer)
        newest = to_tree.argmin(1)
    return torch.stack([leaves, leaves.gather(1, torch.from_numpy(parent))], 2)[:, 1:].flatten(0, 1)


def _islands(
    points: np.ndarray, tree: coo_matrix, dimension: float, measured: np.ndarray, is_hashed: bool
) -> np.ndarray:
    """Return `[N]` labels that are equal within each island."""
    labels = np.arange(len(points))
    variance = points.var(0)
    has_both_kinds = measured.any() and (variance[~measured] > 0).any()
    for members, gap in _isolated_clusters(tree, dimension):  # a larger one comes later, and absorbs smaller
        within = points[members].var(0, ddof=1)
        # A large cluster is more likely a mode of the distribution, such as a class, unless it is very tight.
        width = np.sqrt(2 * within.sum())
        is_tight = gap >= GAP_PER_SHARE * (len(members) / len(points) - SMALL_SHARE) * width
        is_tight &= is_hashed or len(members) < MODE_ROWS or gap >= MODE_GAP * width
        # Rows that agree only in their categories are not versions of one input.
        is_alike = not has_both_kinds or np.mean((within > variance / 2)[measured]) < 0.25
        if is_tight and is_alike:
            labels[members] = members[0]
    return labels


def _isolated_clusters(tree: coo_matrix, dimension: float) -> Iterator[tuple[list[int], float]]:
    """Yield the rows of each cluster that is surprisingly far from all others, and its distance to them.

    Clusters are merged along the tree's edges from short to long, as in single-linkage clustering. The edge
    that merges a cluster is the gap around it, and is compared with the longest edge inside it.
    """
    n = tree.shape[0]
    cluster_of = list(range(n))
    members = {row: [row] for row in range(n)}
    longest_edge = [0.0] * n
    units = [1] * n  # the rows of each cluster, with each isolated cluster inside it counted once
    order = np.argsort(tree.data, kind="stable")
    edges = zip(tree.row[order].tolist(), tree.col[order].tolist(), tree.data[order].tolist(), strict=True)
    for start, end, length in edges:
        smaller, larger = sorted((cluster_of[start], cluster_of[end]), key=lambda key: len(members[key]))
        for cluster in (smaller, larger):
            ratio = length / longest_edge[cluster] if longest_edge[cluster] else 0
            if ratio >= 1 + 2 / dimension and (units[cluster] - 1) * dimension * np.log(ratio) >= SURPRISE:
                yield list(members[cluster]), length
                units[cluster] = 1
        for row in members[smaller]:
            cluster_of[row] = larger
        members[larger] += members.pop(smaller)
        longest_edge[larger] = length
        units[larger] += units[smaller]


def _drift(points: np.ndarray, tree: coo_matrix, dimension: float) -> np.ndarray:
    """Return `[N]` labels that are equal within each block of consecutive rows that resemble each other."""
    n = len(points)
    by_chance = 2 * NEARBY_ROWS / n
    # With few dimensions, a log that is merely sorted would look like one that drifts.
    if dimension < 2.5 or np.mean(np.abs(tree.row - tree.col) <= NEARBY_ROWS) < DRIFT_SHARE + by_chance:
        return np.arange(n)
    rng = generator(0, "drift")
    rows = rng.integers(n, size=4096)

    def distances(lag: int | np.ndarray) -> np.ndarray:
        return np.linalg.norm(points[rows] - points[(rows + lag) % n], axis=1)

    unrelated = np.quantile(distances(rng.integers(n // 4, 3 * n // 4, len(rows))), UNRELATED_QUANTILE)
    resembles_previous = np.append(False, np.linalg.norm(np.diff(points, axis=0), axis=1) < unrelated)
    rows = rows[resembles_previous[rows]]
    lag = 1
    while len(rows) and lag < n // 4 and np.median(distances(lag)) < unrelated:
        lag += 1 + lag // 4
    stretch_start = np.maximum.accumulate(np.where(resembles_previous, 0, np.arange(n)))
    return np.arange(n) - (np.arange(n) - stretch_start) % (BLOCK_LAGS * lag)
