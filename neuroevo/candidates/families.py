"""Conventional models as candidates. scikit-learn fits them, and they are then converted to plain tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.models.families import Boosting, Forest, Neighbours
from neuroevo.data.inputs import subsample
from neuroevo.nets.graph import Graph
from neuroevo.runtimes.model import Model

MAX_REMEMBERED = 20_000  # the most rows that the nearest-neighbour model stores
FOREST = {"n_estimators": 100, "max_leaf_nodes": 2048, "random_state": 0}


def fit_family(name: str, x: Tensor, y: Tensor, n_classes: int, weights: np.ndarray | None = None) -> Model:
    """Fit a model of one of the `FAMILIES` to `[N, ...]` inputs and `[N]` targets.

    `n_classes` is 0 for a regression. `weights` has a weight for each row.
    """
    inputs, targets = x.flatten(1).cpu().numpy(), y.cpu().numpy()
    return FAMILIES[name](inputs, targets, n_classes, weights)


def _to_outputs(model: Any, n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix and the offset that turn scikit-learn's scores into a score for each class.

    scikit-learn gives only one score for two classes, and none for a class that was absent in training.
    """
    if not n_classes:
        return np.ones((1, 1)), np.zeros(1)
    mix = np.eye(n_classes)[model.classes_]
    return (mix[1:] - mix[:1]) / 2 if len(mix) == 2 else mix, -30 * (1 - mix.sum(axis=0))


def _standardiser(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return x.mean(axis=0, dtype=np.float64), np.where(np.ptp(x, axis=0), x.std(axis=0, dtype=np.float64), 1)


def _linear(x: np.ndarray, y: np.ndarray, n_classes: int, weights: np.ndarray | None) -> Graph:
    from sklearn.linear_model import LogisticRegression, Ridge

    centre, scale = _standardiser(x)
    model = LogisticRegression(max_iter=2000) if n_classes else Ridge()
    model.fit((x - centre) / scale, y, weights)
    mix, offset = _to_outputs(model, n_classes)
    weight = np.atleast_2d(model.coef_).T @ mix
    source, output = np.nonzero(weight)
    bias = np.atleast_1d(model.intercept_) @ mix + offset
    n_inputs, n_outputs = weight.shape
    target = output + n_inputs
    graph = Graph.from_edges(n_inputs, n_outputs, source, target, weight[source, output], bias=bias)
    return graph.reading_raw(centre, scale)


def _neighbours(x: np.ndarray, y: np.ndarray, n_classes: int, weights: np.ndarray | None) -> Neighbours:
    centre, scale = _standardiser(x)
    votes = np.eye(n_classes)[y] if n_classes else y[:, None]
    votes = votes if weights is None else votes * weights[:, None]
    kept = subsample(len(x), MAX_REMEMBERED)
    rows = (x[kept] - centre) / scale
    return Neighbours(**_tensors(centre=centre, scale=scale, rows=rows, votes=votes[kept]))


def _boosting(x: np.ndarray, y: np.ndarray, n_classes: int, weights: np.ndarray | None) -> Boosting:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    family = HistGradientBoostingClassifier if n_classes else HistGradientBoostingRegressor
    model = family(random_state=0, early_stopping=False).fit(x, y, weights)
    mix, offset = _to_outputs(model, n_classes)
    # scikit-learn has no public API for these trees, so a test compares the result with its predictions.
    trees = [tree.nodes for round_ in model._predictors for tree in round_]
    nodes = np.concatenate(trees)
    children = np.where(nodes["is_leaf"], -1, np.array([nodes["left"], nodes["right"]], dtype=np.int64))
    return Boosting(
        **_tree_table(list(map(len, trees)), nodes["feature_idx"], nodes["num_threshold"], children),
        **_tensors(
            value=nodes["value"],
            mix=np.tile(mix, (len(model._predictors), 1)),
            offset=model._baseline_prediction.ravel() @ mix + offset,
            depth=np.array([tree["depth"].max() for tree in trees]),
        ),
    )


def _forest(x: np.ndarray, y: np.ndarray, n_classes: int, weights: np.ndarray | None) -> Forest:
    from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

    model = (ExtraTreesClassifier if n_classes else ExtraTreesRegressor)(**FOREST).fit(x, y, weights)
    trees = [tree.tree_ for tree in model.estimators_]
    feature, threshold, left, right, value = (
        np.concatenate([getattr(tree, name) for tree in trees])
        for name in ("feature", "threshold", "children_left", "children_right", "value")
    )
    return Forest(
        **_tree_table([tree.node_count for tree in trees], feature, threshold, np.array([left, right])),
        **_tensors(
            value=value[:, 0] @ np.eye(n_classes)[model.classes_] if n_classes else value[:, 0],
            depth=np.array([tree.max_depth for tree in trees]),
        ),
    )


def _tree_table(
    sizes: list[int], feature: np.ndarray, threshold: np.ndarray, children: np.ndarray
) -> dict[str, Any]:
    """Return the tensors that describe the splits of all trees, whose nodes are given end to end.

    `sizes` has the number of nodes in each tree. `children` is `[2, nodes]`, with indices within a tree, and
    -1 for a leaf.
    """
    roots = np.cumsum([0, *sizes[:-1]])
    leaf = children[0] < 0
    single = threshold.astype(np.float32)
    return _tensors(
        roots=roots,
        feature=np.where(leaf, 0, feature),
        # Rounded down, so that float32 inputs fall on the same side as in float64.
        threshold=np.where(single > threshold, np.nextafter(single, -np.inf), single),
        children_of=np.where(leaf, np.arange(len(leaf)), children + np.repeat(roots, sizes)).T,
    )


def _tensors(**arrays: np.ndarray) -> dict[str, Any]:
    return {
        name: torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "f" else np.int64, order="C"))
        for name, array in arrays.items()
    }


FAMILIES: dict[str, Callable[..., Model]] = {
    "linear": _linear,
    "neighbours": _neighbours,
    "boosting": _boosting,
    "forest": _forest,
}
