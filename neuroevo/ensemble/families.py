"""Models of other families that may join the pool: fitted by scikit-learn, then held as plain tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuroevo.nets.graph import Graph

FAMILIES = ("linear", "neighbours", "boosting")
NEIGHBOURS, MAX_REMEMBERED = 16, 20_000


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
    """The nearest remembered rows vote, by inverse squared distance. Classes get centred log shares."""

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
        mean = (weight[..., None] * self.votes[nearest]).sum(1)
        if mean.shape[1] == 1:
            return mean
        logits = (mean + 0.03).log()
        return logits - logits.mean(1, keepdim=True)


class Boosting(TensorModel):
    """Decision trees in one table of nodes, where a leaf is its own child. A comparison counts as a MAC."""

    kind = "boosting"
    roots: Tensor  # [trees]
    feature: Tensor  # [nodes]
    threshold: Tensor
    children_of: Tensor  # [nodes, 2]
    value: Tensor
    mix: Tensor  # [trees, outputs]
    offset: Tensor  # [outputs]
    depth: Tensor  # [trees]

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.macs, self._steps = int(self.depth.sum()) + len(self.roots), int(self.depth.max())

    def _scores(self, x: Tensor) -> Tensor:
        node = self.roots.expand(len(x), -1)
        for _ in range(self._steps):
            node = self.children_of[node, (x.gather(1, self.feature[node]) > self.threshold[node]).long()]
        return self.value[node] @ self.mix + self.offset


KINDS: dict[str, type[TensorModel]] = {model.kind: model for model in (Neighbours, Boosting)}
Model = Graph | TensorModel


def fit_family(name: str, x: Tensor, y: Tensor, n_classes: int, weights: np.ndarray | None = None) -> Model:
    """`n_classes` is 0 for regression, and `weights` has one for each row."""
    inputs, targets = x.flatten(1).cpu().numpy(), y.cpu().numpy()
    fits: dict[str, Callable[..., Model]] = {
        "linear": _linear,
        "neighbours": _neighbours,
        "boosting": _boosting,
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
    kept = slice(None, None, -(-len(x) // MAX_REMEMBERED))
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
    nodes, roots = np.concatenate(trees), np.cumsum([0, *map(len, trees)])[:-1]
    children = (
        np.stack([nodes["left"], nodes["right"]], axis=1) + np.repeat(roots, list(map(len, trees)))[:, None]
    )
    threshold = nodes["num_threshold"].astype(np.float32)
    return Boosting(
        **_tensors(
            roots=roots,
            feature=nodes["feature_idx"],
            # Rounded down, so that float32 inputs fall on the same side as in float64.
            threshold=np.where(
                threshold > nodes["num_threshold"], np.nextafter(threshold, -np.inf), threshold
            ),
            children_of=np.where(nodes["is_leaf"][:, None], np.arange(len(nodes))[:, None], children),
            value=nodes["value"],
            mix=np.tile(mix, (len(model._predictors), 1)),
            offset=model._baseline_prediction.ravel() @ mix + offset,
            depth=np.array([tree["depth"].max() for tree in trees]),
        )
    )


def _tensors(**arrays: np.ndarray) -> dict[str, Any]:
    return {
        name: torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "f" else np.int64, order="C"))
        for name, array in arrays.items()
    }
