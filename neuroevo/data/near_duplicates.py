"""Finding rows that are versions of one input, such as the frames of a clip or the edits of a message.

Such rows are one piece of evidence, and in two parts of a split they make a stage look better than it will be
on new inputs. Two signs are looked for, in the minimum spanning tree of the rows' sketches:

- *Islands*, in any order: a few rows that are much closer to each other than to any other row.
- *Drift*: rows whose nearest neighbours stand next to them in the log, far more often than chance allows.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from neuroevo.core.seeds import generator
from neuroevo.data.log import Inputs
from neuroevo.data.sketches import sketches_of

LEAST_ROWS = 50
LEAF_ROWS, TREES, LEAVES_AT_ONCE = 128, 8, 256  # of the search for neighbours
# The most dimensions that a sketch is taken to fill. Real values fill fewer than their covariance suggests,
# and categories lie on a grid, whose gaps are no sign of anything.
HASHED_DIMENSION, MEASURED_DIMENSION, CATEGORY_DIMENSION = 24, 10, 4
SURPRISE = np.log(1000)  # an island must be this unlikely among evenly spread rows
SMALL_SHARE, GAP_PER_SHARE = 0.01, 150  # an island of 5% of the rows needs a gap of six times its width
NEARBY_ROWS, DRIFT_SHARE = 5, 0.15  # a log drifts if this share of the tree's edges join rows so near in it
UNRELATED_QUANTILE = 0.05  # rows that are closer than this share of the unrelated pairs are related
BLOCK_LAGS = 3  # a drifting stream is cut into blocks of this many times the lag at which rows are unrelated


def near_duplicates(sources: Sequence[Inputs], first: np.ndarray) -> np.ndarray:
    """Return `[N]`: for each row, the position of the first row that is a version of the same input.

    `first` says the same of exact duplicates, which are looked at once. The sources are numbered end to end.
    """
    distinct = np.flatnonzero(first == np.arange(len(first)))
    if len(distinct) < LEAST_ROWS:
        return first
    labelings = [first]
    for sketch in sketches_of(sources):
        points = sketch.points[distinct]
        measured = ~sketch.is_category & (points.var(0) > 0)
        most = MEASURED_DIMENSION if measured.any() else CATEGORY_DIMENSION
        dimension = min(_dimension(points, measured), HASHED_DIMENSION if sketch.is_hashed else most)
        tree = _spanning_tree(points)
        for labels in (_islands(points, tree, dimension, measured), _drift(points, tree, dimension)):
            rows = np.arange(len(first))
            rows[distinct] = distinct[first_members(labels)]
            labelings.append(rows)
    return merged(*labelings)


def first_members(labels: np.ndarray) -> np.ndarray:
    """Return `[N]`: the position of the first row that has each row's label."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first[inverse]


def merged(*labelings: np.ndarray) -> np.ndarray:
    """Join the rows that share a label in any of the `[N]` labelings. Return each cluster's first member."""
    n = len(labelings[0])
    rows, firsts = np.tile(np.arange(n), len(labelings)), np.concatenate(list(map(first_members, labelings)))
    links = coo_matrix((np.ones(len(rows), bool), (rows, firsts)), (n, n))
    return first_members(connected_components(links, directed=False)[1])


def _dimension(points: np.ndarray, measured: np.ndarray) -> float:
    """About how many directions rows of one category vary in: the participation ratio of the covariance."""
    sample = points[:: -(-len(points) // 8192)]
    covariance = np.atleast_2d(np.cov((sample[:, measured] if measured.any() else sample).T))
    return max(float(np.trace(covariance) ** 2 / max((covariance**2).sum(), 1e-300)), 1)


def _spanning_tree(points: np.ndarray) -> coo_matrix:
    """An approximate minimum spanning tree, from the exact ones of many small sets of neighbouring rows."""
    n, tensor = len(points), torch.from_numpy(points)
    ends = [_tree_edges(tensor, part) for leaves in _leaves(points) for part in leaves.split(LEAVES_AT_ONCE)]
    low, high = np.divmod(np.unique(torch.cat(ends).sort(1).values.numpy() @ [n, 1]), n)
    parts = (slice(start, start + 2**16) for start in range(0, len(low), 2**16))
    lengths = np.concatenate(
        [np.linalg.norm(points[low[part]] - points[high[part]], axis=1) for part in parts]
    )
    # A length of zero would count as no edge.
    return minimum_spanning_tree(
        coo_matrix((lengths.astype(np.float64) + 1e-12, (low, high)), (n, n))
    ).tocoo()


def _leaves(points: np.ndarray) -> Iterator[torch.Tensor]:
    """`[leaves, rows]`: stretches of the log, and then the leaves of each of several random trees."""
    rng, n = generator(0, "near-duplicates"), len(points)
    depth = max(int(np.ceil(np.log2(n / LEAF_ROWS))), 0)
    size = -(-n // 2**depth)
    order = np.arange(size * 2**depth) % n  # a few rows stand twice, so that all leaves are alike
    yield torch.from_numpy(order.reshape(-1, size))
    yield torch.from_numpy(np.roll(order, size // 2).reshape(-1, size))
    for _ in range(TREES * bool(depth)):
        projected = points @ rng.standard_normal((points.shape[1], depth), np.float32)
        for level in range(depth):  # each node is halved at the median of a random direction
            nodes = order.reshape(2**level, -1)
            halves = np.argpartition(projected[nodes, level], nodes.shape[1] // 2)
            order = np.take_along_axis(nodes, halves, 1).ravel()
        yield torch.from_numpy(order.reshape(-1, size))


def _tree_edges(points: torch.Tensor, leaves: torch.Tensor) -> torch.Tensor:
    """`[edges, 2]`: the minimum spanning trees of all the leaves, by Prim's algorithm on all at once."""
    members = points[leaves]
    members = members - members[:, :1]  # which keeps small distances exact enough
    squares = members.square().sum(2)
    distances = (squares[:, :, None] + squares[:, None] - 2 * members @ members.mT).numpy()
    each, newest = np.arange(len(leaves)), np.zeros(len(leaves), int)
    nearest, parent = np.full(leaves.shape, np.inf, np.float32), np.zeros(leaves.shape, int)
    outside = np.ones(leaves.shape, bool)
    for _ in range(leaves.shape[1] - 1):
        outside[each, newest], nearest[each, newest] = False, np.inf
        closer = outside & ((to_newest := distances[each, newest]) < nearest)
        np.copyto(nearest, to_newest, where=closer)
        np.copyto(parent, newest[:, None], where=closer)
        newest = nearest.argmin(1)
    return torch.stack([leaves, leaves.gather(1, torch.from_numpy(parent))], 2)[:, 1:].flatten(0, 1)


def _islands(points: np.ndarray, tree: coo_matrix, dimension: float, measured: np.ndarray) -> np.ndarray:
    """`[N]` labels. Going through the tree's edges from short to long shows how isolated each cluster is."""
    n, order = len(points), np.argsort(tree.data, kind="stable")
    root, size, inner = list(range(n)), [1] * n, [0.0] * n  # `inner` is a cluster's longest edge
    # The members of a cluster form a linked list from its root, so they can be listed again afterwards.
    following, last = [-1] * n, list(range(n))
    units = [1] * n  # the rows of a cluster, with each island in it counted once
    least_ratio, candidates = 1 + 2 / dimension, []

    def root_of(row: int) -> int:
        while root[row] != row:
            root[row] = row = root[root[row]]
        return row

    for one_end, other_end, length in zip(
        *(a[order].tolist() for a in (tree.row, tree.col, tree.data)), strict=True
    ):
        head, tail = root_of(one_end), root_of(other_end)
        for cluster in (head, tail):
            ratio = length / inner[cluster] if size[cluster] > 1 else 0
            if ratio >= least_ratio and (units[cluster] - 1) * dimension * np.log(ratio) >= SURPRISE:
                candidates.append((cluster, size[cluster], length))
                units[cluster] = 1
        root[tail], following[last[head]], last[head] = head, tail, last[tail]
        size[head], inner[head] = size[head] + size[tail], length
        units[head] += units[tail]

    labels, variance = np.arange(n), points.var(0)
    is_mixed = measured.any() and (variance[~measured] > 0).any()
    for head, count, gap in candidates:  # a larger island comes later, and takes in those within it
        members = [head]
        while len(members) < count:
            members.append(following[members[-1]])
        within = points[members].var(0, ddof=1)
        # A large island is rather a mode of the distribution, such as a class, unless it is very tight.
        is_tight = gap >= GAP_PER_SHARE * (count / n - SMALL_SHARE) * np.sqrt(2 * within.sum())
        # Rows that agree in their categories alone are not versions of one input.
        is_alike = not is_mixed or np.mean((within > variance / 2)[measured]) < 0.25
        if is_tight and is_alike:
            labels[members] = head
    return labels


def _drift(points: np.ndarray, tree: coo_matrix, dimension: float) -> np.ndarray:
    """`[N]` labels of stretches of the log. In one dimension, a sorted log would look the same."""
    n = len(points)
    by_chance = 2 * NEARBY_ROWS / n
    if dimension < 2.5 or np.mean(np.abs(tree.row - tree.col) <= NEARBY_ROWS) < DRIFT_SHARE + by_chance:
        return np.arange(n)
    rng = generator(0, "drift")
    rows = rng.integers(n, size=4096)

    def distances(lag: int | np.ndarray) -> np.ndarray:
        return np.linalg.norm(points[rows] - points[(rows + lag) % n], axis=1)

    unrelated = np.quantile(distances(rng.integers(n // 4, 3 * n // 4, len(rows))), UNRELATED_QUANTILE)
    continues = np.append(False, np.linalg.norm(np.diff(points, axis=0), axis=1) < unrelated)
    rows, lag = rows[continues[rows]], 1
    while len(rows) and lag < n // 4 and np.median(distances(lag)) < unrelated:
        lag += 1 + lag // 4
    start = np.maximum.accumulate(np.where(continues, 0, np.arange(n)))
    return np.arange(n) - (np.arange(n) - start) % (BLOCK_LAGS * lag)
