"""Fitting the token table of a `Bag` to the fallback's scores, using only tokens that many rows share."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import Batch, tensors_of
from neuroevo.data.featurizer import BUCKETS, Bag
from neuroevo.data.inputs import subsample
from neuroevo.data.log import Inputs, batches_of, map_batches
from neuroevo.data.rarity import cluster_codes

MAX_ROWS = 100_000  # the most rows in one fit
FOLDS = 5
RIDGE = 8.0  # the strength of the L2 penalty
# A token or pair that fewer clusters of rows hold is left out of the fit. Its weight would differ from the
# zero of unseen ones, and from a chain of such pairs one could read the row's text.
MIN_HOLDERS = 10


def fit_bag(bag: Bag, name: str, x: Inputs, scores: Tensor, cluster: np.ndarray | None) -> Tensor:
    """Fit `bag.table` by ridge regression on the main principal components of the fallback's scores.

    Args:
        bag: The module whose table is fitted.
        name: The name of the tensor of `x` that holds the tokens.
        x: The N training rows.
        scores: The fallback's `[N, classes]` logits.
        cluster: `[N]` labels of the rows that count once.

    Returns:
        `[N, *bag.shape]` features, each from a fit that left out that row's cluster. On features from the
            final table, the nets would learn to trust them too much.
    """
    from sklearn.linear_model import Ridge

    codes = cluster_codes(len(x), cluster)
    counts = _common_counts(bag, name, x, codes)
    centred = (scores - scores.mean(1, keepdim=True)).double().cpu()
    centred -= centred.mean(0)
    components = torch.linalg.eigh(centred.T @ centred)[1][:, -bag.table.shape[1] :]
    targets = (centred @ components).numpy()
    used = np.unique(counts.indices)
    counts = counts[:, used]

    def fitted_table(rows: np.ndarray) -> Tensor:
        weights = torch.zeros_like(bag.table)
        rows = rows[subsample(len(rows), MAX_ROWS)]
        if len(used) and len(rows):
            ridge = Ridge(RIDGE, solver="sparse_cg", tol=1e-3).fit(counts[rows], targets[rows])
            weights[used] = weights.new_tensor(np.atleast_2d(ridge.coef_).T)
        return weights

    def features_from(table: Tensor, batch: Batch) -> Tensor:
        return bag.summary(table, *bag.buckets(tensors_of(batch)[name]))

    features = bag.table.new_zeros(len(x), *bag.shape)
    for fold in range(min(FOLDS, codes.max() + 1)):
        held_out = codes % FOLDS == fold
        featurize = partial(features_from, fitted_table(np.flatnonzero(~held_out)))
        features[held_out] = map_batches(featurize, x[np.flatnonzero(held_out)])
    bag.table.copy_(fitted_table(np.arange(len(x))))
    return features


def _common_counts(bag: Bag, name: str, x: Inputs, codes: np.ndarray) -> Any:
    """Return a sparse `[rows, buckets]` matrix that counts only the common tokens and pairs.

    They are judged before they are hashed, so a rare one cannot enter by sharing a common one's bucket.
    """
    from scipy.sparse import csr_matrix

    parts = []
    for span, batch in batches_of(x):
        tokens = tensors_of(batch)[name].long()
        buckets, real = bag.buckets(tokens)
        rows = np.repeat(np.arange(len(x))[span], real.sum(1).cpu().numpy())
        keys = torch.stack([tokens, (tokens << 32) + bag.following(tokens)], 2)
        parts.append((rows, keys[real].cpu().numpy(), buckets[real].cpu().numpy()))
    all_rows, all_keys, all_buckets = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    common = np.stack([_is_common(column, codes[all_rows]) for column in all_keys.T], axis=1)
    entries = all_rows[common.nonzero()[0]], all_buckets[common]
    return csr_matrix((np.ones(common.sum()), entries), (len(x), 2 * BUCKETS))


def _is_common(keys: np.ndarray, holders: np.ndarray) -> np.ndarray:
    """Return, for each entry of `keys`, whether that key occurs with enough different `holders`."""
    key_codes = np.unique(keys, return_inverse=True)[1]
    n_holders = holders.max(initial=0) + 1
    distinct = np.unique(key_codes * n_holders + holders)
    return np.bincount(distinct // n_holders)[key_codes] >= MIN_HOLDERS
