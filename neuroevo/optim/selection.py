"""Selecting parents by their losses."""

from collections.abc import Sequence

import numpy as np

from neuroevo.core.errors import check_choice
from neuroevo.optim.losses import ranks

_TOURNAMENTS = {f"tournament_{size}": size for size in (2, 3, 5, 7)}
SELECTIONS = ("proportional", "stochastic_universal", "rank", *_TOURNAMENTS)


def select_pairs(
    methods: Sequence[str], choices: np.ndarray, losses: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the `[n, 2]` indices of the parents of n offspring. Offspring i selects by
    `methods[choices[i]]`.
    """
    losses = np.asarray(losses, dtype=np.float64)
    loss_ranks = ranks(losses)
    counts = np.bincount(choices, minlength=len(methods)).tolist()
    drawn = [
        _select(method, losses, loss_ranks, 2 * count, rng)
        for method, count in zip(methods, counts, strict=True)
    ]
    pairs = np.empty((len(choices), 2), dtype=np.intp)
    pairs[np.argsort(choices, kind="stable")] = np.concatenate(drawn).reshape(-1, 2)
    return pairs


def _select(
    method: str, losses: np.ndarray, loss_ranks: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the indices of `count` parents, drawn with replacement and in random order."""
    check_choice("selection", method, SELECTIONS)
    if method in _TOURNAMENTS:
        entrants = (rng.random((count, _TOURNAMENTS[method])) * len(losses)).astype(np.intp)
        return entrants[np.arange(count), loss_ranks[entrants].argmin(axis=1)]
    wheel = (len(losses) - loss_ranks if method == "rank" else _fitness(losses, loss_ranks)).cumsum()
    if method == "stochastic_universal":
        # Shuffled, or neighbouring pointers would mate an individual with itself.
        pointers = (rng.permutation(count) + rng.random()) / max(count, 1)
    else:
        pointers = rng.random(count)
    return wheel[:-1].searchsorted(pointers * wheel[-1], side="right")


def _fitness(losses: np.ndarray, loss_ranks: np.ndarray) -> np.ndarray:
    """Return each distance below the worst finite loss. Shifting or scaling the losses has no effect."""
    finite = np.isfinite(losses)
    usable = losses[finite] / 2  # halved, so that the difference of two losses cannot overflow
    if usable.size and not (losses == -np.inf).any():
        distance = usable.max() - usable
        if (widest := distance.max()) > 0:
            fitness = np.zeros(len(losses))
            fitness[finite] = distance / widest
            return fitness
    return (loss_ranks == loss_ranks.min()).astype(np.float64)
