"""Narrower sublayers with inherited weights, as in ZipLM (Kurtic et al., 2023).

Heads and neurons are ranked once, by how much of the sublayer's output they explain in the directions that
the scores depend on. For any number of them, the sublayer's last dense layer is refitted by least squares.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.compress.encoders.layers import Attention, FeedForward, linear
from neuroevo.compress.encoders.statistics import LayerMoments, WeightedMoments, metric_root
from neuroevo.runtimes.runtime import NotApplicable

RIDGE = 0.01  # added to each variance, as a share of it. It pulls a refit towards the model's own weights
LEAST_VARIANCE = 1e-3  # as a share of the mean variance, for a neuron that the sample never activates
MAX_RIDGE_DOUBLINGS = 10
NEURONS_PER_STEP = 32  # that the ranking adds at once
SHORTLIST = 4  # it chooses those among so many times more


def _with_ridge(covariance: Tensor) -> Tensor:
    """Return the covariance with a ridge that is high enough to outweigh the rounding errors in it."""
    variances = covariance.diagonal().clamp(min=0)
    ridge = torch.diag(RIDGE * variances + LEAST_VARIANCE * variances.mean() + 1e-20)
    for _ in range(MAX_RIDGE_DOUBLINGS):
        if not torch.linalg.cholesky_ex(covariance + ridge / 2).info:
            return covariance + ridge
        ridge *= 2
    raise NotApplicable("its inner values are not finite")


def _ranking(covariance: Tensor, cross: Tensor, group_size: int, step: int, count: int) -> Tensor:
    """Choose `count` groups of features greedily, `step` at a time, to predict some targets.

    Args:
        covariance: that of the `[features, features]`. A group is `group_size` neighbours. Only groups of one
            may be chosen several at a time.
        cross: the `[features, targets]` covariance with the targets.

    Returns:
        The `[count]` numbers of the groups, the most useful first.
    """
    n_groups = len(covariance) // group_size
    members = torch.arange(len(covariance), device=cross.device).view(n_groups, group_size)
    unexplained = covariance[members[:, :, None], members[:, None]]  # [groups, size, size]
    cross = cross.clone()
    factor = covariance.new_empty(count * group_size, len(covariance))  # a Cholesky factor, row by row
    is_chosen = torch.zeros(n_groups, dtype=torch.bool, device=cross.device)
    order = []
    for start in range(0, count, step):
        by_group = cross.view(n_groups, group_size, -1)
        if group_size == 1:
            gains = torch.linalg.vector_norm(cross, dim=1).square() / unexplained.flatten()
        else:
            gains = (torch.linalg.solve_ex(unexplained, by_group).result * by_group).sum((1, 2))
        gains = gains.nan_to_num(0).masked_fill(is_chosen, -torch.inf)
        done = factor[: start * group_size]
        groups = gains.argmax(0, keepdim=True)
        if step > 1:  # the best few may explain the same thing, so they are ranked again one by one
            best = gains.topk(min(SHORTLIST * step, n_groups - start)).indices
            left = covariance[best[:, None], best] - done[:, best].T @ done[:, best]
            groups = best[_ranking(left, cross[best], 1, 1, min(step, count - start))]
        is_chosen[groups] = True
        order.append(groups)

        # Remove what the new features explain from all the others, and from the targets.
        new = members[groups].flatten()
        rows = covariance[new] - done[:, new].T @ done
        root = torch.linalg.cholesky(rows[:, new])
        rows = torch.linalg.solve_triangular(root, rows, upper=False)
        factor[len(done) : len(done) + len(new)] = rows
        cross.addmm_(rows.T, torch.linalg.solve_triangular(root, cross[new], upper=False), alpha=-1)
        rows = rows.view(len(new), n_groups, group_size)
        unexplained -= torch.einsum("kgi,kgj->gij", rows, rows)
    return torch.cat(order)


class _Refits:
    """Least-squares replacements for a dense layer, which read only the first of some ranked features.

    Args:
        mean_output: the layer's `[W]` mean output.
        mean, covariance: those of the ranked features.
        cross: their `[features, W]` covariance with the layer's output.
    """

    def __init__(self, mean_output: Tensor, mean: Tensor, covariance: Tensor, cross: Tensor) -> None:
        self._mean_output = mean_output
        self._mean = mean
        # The factor of the first features is a corner of this one, so it serves every width.
        self._root = torch.linalg.cholesky(covariance)
        self._whitened = torch.linalg.solve_triangular(self._root, cross, upper=False)

    def layer(self, count: int) -> nn.Linear:
        """Return the dense layer that reads the first `count` features."""
        root = self._root[:count, :count]
        weight = torch.linalg.solve_triangular(root.T, self._whitened[:count], upper=True).T
        return linear(weight, self._mean_output - weight @ self._mean[:count])

    def explained(self, metric: Tensor) -> np.ndarray:
        """Return the `[features + 1]` squared effects on the scores of the first 0, 1, ... features."""
        return np.append(0, (self._whitened @ metric).square().sum(1).cumsum(0).numpy(force=True))


def _whole_effect(dense: nn.Linear, cross: Tensor, metric: Tensor) -> float:
    """Return the squared effect on the scores of all that varies in the output of a dense layer."""
    return ((dense.weight @ cross @ metric) * metric).sum().item()


class NeuronLevels:
    """The feed-forward network of one layer: whole, or with any number of neurons up to `most`."""

    def __init__(self, whole: FeedForward, moments: WeightedMoments, most: int) -> None:
        self._whole = whole
        covariance = _with_ridge(moments.covariance)
        cross = covariance @ whole.down.weight.T
        metric = metric_root(moments.gradients)
        order = _ranking(covariance, cross @ metric, 1, NEURONS_PER_STEP, max(most, 1))
        self._order = order
        mean = moments.mean
        self._refits = _Refits(whole.down(mean), mean[order], covariance[order][:, order], cross[order])
        self._errors = _whole_effect(whole.down, cross, metric) - self._refits.explained(metric)

    def error(self, count: int) -> float:
        """Return the predicted squared error of the scores with `count` neurons, summed over the sample."""
        return 0.0 if count == self._whole.n_neurons else self._errors[count]

    def with_neurons(self, count: int) -> FeedForward:
        """Return the network with the best `count` neurons."""
        whole = self._whole
        if count == whole.n_neurons:
            return whole
        kept = self._order[:count]
        up = linear(whole.up.weight[kept], whole.up.bias[kept])
        return FeedForward(up, whole.activation, self._refits.layer(count))


class _RankedHeads(NamedTuple):
    """The heads of one size, the best first, with the `[heads + 1]` errors of keeping the first 0, 1, ..."""

    order: Tensor
    refits: _Refits
    errors: np.ndarray


class HeadLevels:
    """The attention of one layer, with any number of heads of one of the `sizes`.

    A smaller head keeps the directions of its queries and of its values that matter most.
    """

    def __init__(self, whole: Attention, moments: LayerMoments, sizes: Iterable[int]) -> None:
        self._whole = whole
        queries = moments.queries
        second_moments = _with_ridge(queries.covariance) + queries.mean.outer(queries.mean)
        effects = metric_root(self._of_each_head(queries.gradients))
        self._query_basis, query_effects = _directions(self._of_each_head(second_moments), effects)
        self._key_basis = torch.linalg.inv(self._query_basis).mT  # so that the products stay the same

        mean = moments.heads.mean
        covariance = _with_ridge(moments.heads.covariance)
        cross = covariance @ whole.output.weight.T
        metric = metric_root(moments.heads.gradients)
        effects = (whole.output.weight.T @ metric).unflatten(0, (whole.n_heads, -1))
        self._value_basis, _ = _directions(self._of_each_head(covariance), effects)

        self._ranked = {}
        for size in sizes:
            basis = torch.block_diag(*self._value_basis[:, :size])
            order = _ranking(basis @ covariance @ basis.T, basis @ cross @ metric, size, 1, whole.n_heads)
            basis = basis.unflatten(0, (whole.n_heads, size))[order].flatten(0, 1)
            refits = _Refits(whole.output(mean), basis @ mean, basis @ covariance @ basis.T, basis @ cross)
            errors = _whole_effect(whole.output, cross, metric) - refits.explained(metric)[::size]
            errors[1:] += query_effects[order, size:].sum(1).cumsum(0).numpy(force=True)
            self._ranked[size] = _RankedHeads(order, refits, errors)

    def _of_each_head(self, matrix: Tensor) -> Tensor:
        """Return the `[heads, size, size]` blocks on the diagonal."""
        shape = (self._whole.n_heads, self._whole.head_size)
        return matrix.view(*shape, *shape).diagonal(0, 0, 2).permute(2, 0, 1)

    def error(self, count: int, size: int) -> float:
        """Return the predicted squared error of the scores with these heads, summed over the sample."""
        return self._ranked[size].errors[count]

    def with_heads(self, count: int, size: int) -> Attention:
        """Return the attention with the best `count` heads of this size."""
        whole = self._whole
        if count == whole.n_heads and size == whole.head_size:
            return whole
        kept = self._ranked[size].order[:count]

        def projected(dense: nn.Linear, basis: Tensor) -> nn.Linear:
            weight = basis[kept, :size] @ dense.weight.unflatten(0, (whole.n_heads, -1))[kept]
            bias = basis[kept, :size] @ dense.bias.view(whole.n_heads, -1, 1)[kept]
            return linear(weight.flatten(0, 1), bias.flatten())

        # Attention divides by the root of the head's size.
        query = projected(whole.query, self._query_basis * (size / whole.head_size) ** 0.5)
        key = projected(whole.key, self._key_basis)
        value = projected(whole.value, self._value_basis)
        return Attention(query, key, value, self._ranked[size].refits.layer(count * size), size)


def _directions(moments: Tensor, effects: Tensor) -> tuple[Tensor, Tensor]:
    """Find a basis for each head whose first rows keep as much of a vector's effect as possible.

    The vectors have the `[heads, size, size]` second `moments`, and `vector @ effects` is their effect. In
    the new basis, their features are uncorrelated and of about their old size, which suits training and int8.

    Returns:
        The `[heads, size, size]` basis, and the `[heads, size]` squared effect of each of its rows.
    """
    root = torch.linalg.cholesky(moments)
    whitened = root.mT @ effects
    squared_effects, rotation = torch.linalg.eigh(whitened @ whitened.mT)
    basis = torch.linalg.solve_triangular(root.mT, rotation.flip(2), upper=True).mT
    return basis / basis.norm(dim=2, keepdim=True), squared_effects.flip(1)
