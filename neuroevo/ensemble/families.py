"""Models of other families that may join the pool: fitted by scikit-learn, then held as plain tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuroevo.data.inputs import thinned
from neuroevo.nets.graph import Graph

FAMILIES = ("linear", "neighbours", "boosting", "forest")
NEIGHBOURS, MAX_REMEMBERED = 16, 20_000
FOREST = {"n_estimators": 100, "max_leaf_nodes": 2048, "random_state": 0}


class TensorModel(nn.Module):
    """`[N, ...]` to `[N, outputs]`. Its buffers are its constructor's arguments, and its whole state."""

    kind: str
    macs: int

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self._scores(rows) for rows in x.flatten(1).split(512)])

    def _scores(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class Neighbours(TensorModel):
    """The nearest remembered rows vote, by inverse squared distance."""

    kind = "neighbours"
    centre: Tensor
    scale: Tensor
    rows: Tensor
    votes: Tensor  # [rows, outputs]: one-hot classes, or the target

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.macs = self.rows.numel() + len(self.scale) + NEIGHBOURS * self.votes.shape[1]

    def _scores(self, x: Tensor) -> Tensor:
        gaps = torch.cdist(
            (x - self.centre) / self.scale, self.rows, compute_mode="donot_use_mm_for_euclid_dist"
        )
        gap, nearest = gaps.topk(min(NEIGHBOURS, len(self.rows)), largest=False)
        weight = F.normalize(1 / (gap.square() + 1e-6), p=1, dim=1, eps=0)
        return _from_votes((weight[..., None] * self.votes[nearest]).sum(1))


def _from_votes(mean: Tensor) -> Tensor:
    """A mean target as it is; classes' shares as centred logarithms."""
    if mean.shape[1] == 1:
        return mean
    logits = (mean + 0.03).log()
    return logits - logits.mean(1, keepdim=True)


class Trees(TensorModel):
    """Decision trees in one table of nodes, where a leaf is its own child. A comparison counts as a MAC."""

    roots: Tensor  # [trees]
    feature: Tensor  # [nodes]
    threshold: Tensor
    children_of: Tensor  # [nodes, 2]
    value: Tensor
    depth: Tensor  # [trees]

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.macs, self._steps = (
            int(self.depth.sum()) + len(self.roots) * self.value[0].numel(),
            int(self.depth.max()),
        )

    def _leaves(self, x: Tensor) -> Tensor:
        """`[N, trees, ...]`: the value of the leaf that each row reaches."""
        node = self.roots.expand(len(x), -1)
        for _ in range(self._steps):
            node = self.children_of[node, (x.gather(1, self.feature[node]) > self.threshold[node]).long()]
        return self.value[node]


class Boosting(Trees):
    kind = "boosting"
    mix: Tensor  # [trees, outputs]
    offset: Tensor  # [outputs]

    def _scores(self, x: Tensor) -> Tensor:
        return self._leaves(x) @ self.mix + self.offset


class Forest(Trees):
    """Extremely randomised trees. `value` is `[nodes, outputs]`."""

    kind = "forest"

    def _scores(self, x: Tensor) -> Tensor:
        return _from_votes(self._leaves(x).mean(1))


KINDS: dict[str, type[TensorModel]] = {model.kind: model for model in (Neighbours, Boosting, Forest)}
Model = Graph | TensorModel


def fit_family(name: str, x: Tensor, y: Tensor, n_classes: int, weights: np.ndarray | None = None) -> Model:
    """`n_classes` is 0 for regression, and `weights` has one for each row."""
    inputs, targets = x.flatten(1).cpu().numpy(), y.cpu().numpy()
    fits: dict[str, Callable[..., Model]] = {
        "linear": _linear,
        "neighbours": _neighbours,
        "boosting": _boosting,
        "forest": _forest,
    }
    return fits[name](inputs, targets, n_classes, weights)


def _to_classes(present: np.ndarray, n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and offset from scikit-learn's scores (one, for two classes) to one for each class."""
    mix = np.eye(n_classes)[present]
    return (mix[1:] - mix[:1]) / 2 if len(present) == 2 else mix, -30 * (1 - mix.sum(axis=0))


def _standardiser(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return x.mean(axis=0, dtype=np.float64), np.where(np.ptp(x, axis=0), x.std(axis=0, dtype=np.float64), 1)


def _linear(x: np.ndarray, y: np.ndarray, n_classes: int, weights: np.ndarray | None) -> Graph:
    from sklearn.linear_model import LogisticRegression, Ridge

    centre, scale = _standardiser(x)
    model = (LogisticRegression(max_iter=2000) if n_classes else Ridge()).fit(
        (x - centre) / scale, y, weights
    )
    mix, offset = _to_classes(model.classes_, n_classes) if n_classes else (np.ones((1, 1)), np.zeros(1))
    weight = np.atleast_2d(model.coef_).T @ mix
    source, output = np.nonzero(weight)
    bias = np.atleast_1d(model.intercept_) @ mix + offset
    n_inputs, n_outputs = weight.shape
    graph = Graph.from_edges(
        n_inputs, n_outputs, source, output + n_inputs, weight[source, output], bias=bias
    )
    return graph.reading_raw(centre, scale)


def _neighbours(x: np.ndarray, y: np.ndarray, n_classes: int, weights: np.ndarray | None) -> Neighbours:
    centre, scale = _standardiser(x)
    votes = np.eye(n_classes)[y] if n_classes else y[:, None]
    votes = votes if weights is None else votes * weights[:, None]
    kept = thinned(len(x), MAX_REMEMBERED)
    return Neighbours(
        **_tensors(centre=centre, scale=scale, rows=(x[kept] - centre) / scale, votes=votes[kept])
    )


def _boosting(x: np.ndarray, y: np.ndarray, n_classes: int, weights: np.ndarray | None) -> Boosting:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    family = HistGradientBoostingClassifier if n_classes else HistGradientBoostingRegressor
    model = family(random_state=0, early_stopping=False).fit(x, y, weights)
    mix, offset = _to_classes(model.classes_, n_classes) if n_classes else (np.ones((1, 1)), np.zeros(1))
    # scikit-learn has no public view of these trees; a test holds this to its predictions.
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
    """From the trees' nodes end to end. `children`, `[2, nodes]`, count within a tree; a leaf's are -1."""
    roots, leaf, single = np.cumsum([0, *sizes[:-1]]), children[0] < 0, threshold.astype(np.float32)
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
