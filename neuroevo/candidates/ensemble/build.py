"""Building an ensemble from a pool of models, and blending a stage with the stages before it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.candidates.ensemble.combiner import EnsembleSettings, fit_combiners, leads
from neuroevo.cascade.combination import Combination
from neuroevo.evolve.objectives import Objective

WEAKNESS = 0.3  # a model is left out if its loss is clearly more than this share above the best one's


class Ensembles(NamedTuple):
    """Each way to combine the chosen members, and the history of the search for the formula."""

    combinations: dict[str, Combination]  # by combiner; settings.combiner names the one to use
    history: list[dict[str, Any]]


@torch.no_grad()
def build_ensemble(
    outputs: Tensor,
    targets: Tensor,
    objective: Objective,
    settings: EnsembleSettings,
    rng: np.random.Generator,
) -> Ensembles:
    """Choose strong and diverse members from a pool of models, and fit the ways to combine them.

    `outputs` is `[models, N, outputs]` on the validation rows, and `targets` is what `objective` compares
    them with.
    """
    candidates = strong(objective.surrogate(outputs, targets).cpu().numpy())
    errors = objective.errors(outputs[candidates], targets).cpu().numpy()
    members = candidates[diverse(errors, settings.members, settings.min_distance)].tolist()
    if len(members) == 1:
        return Ensembles({name: Combination(tuple(members)) for name in ("best", "mean", "vote", "gp")}, [])
    formulas, history = fit_combiners(outputs[members], targets, objective, settings, rng)
    return Ensembles({name: Combination.of(members, tree) for name, tree in formulas.items()}, history)


def strong(losses: np.ndarray) -> np.ndarray:
    """Return the indices of the models that are not clearly weak, from their `[models, N]` losses.

    Weak models differ most from all others, so `diverse` would choose them first.
    """
    best = losses[losses.mean(axis=1).argmin()]
    doubt = (losses - best).std(axis=1) / np.sqrt(len(best))
    return np.flatnonzero(losses.mean(axis=1) - doubt <= best.mean() * (1 + WEAKNESS))


def diverse(errors: np.ndarray, count: int, min_distance: float = 0.0) -> list[int]:
    """Return the indices of up to `count` models whose `[models, N]` errors differ most from each other.

    An error is 0 or 1 for a class, and the residual for a regression. The model with the least total error
    comes first. Each next one is the farthest from its nearest chosen model, by mean squared difference,
    until none is farther than `min_distance`.
    """
    chosen = [int(np.abs(errors).sum(axis=1).argmin())]
    nearest = np.full(len(errors), np.inf)
    while len(chosen) < count:
        nearest = np.minimum(nearest, np.square(errors - errors[chosen[-1]]).mean(axis=1))
        if nearest.max() <= min_distance:
            break
        chosen.append(int(nearest.argmax()))
    return chosen


@torch.no_grad()
def blend(
    members: Sequence[int],
    outputs: Tensor,
    targets: Tensor,
    objective: Objective,
    settings: EnsembleSettings,
    rng: np.random.Generator,
) -> Combination:
    """Combine the last of `members` with those before it, if that is clearly better than using it alone.

    This is nearly free, because the earlier stages have already run on the rows that reach a later one.
    `members` are indices into `outputs`, which is `[models, N, outputs]`.
    """
    alone = Combination((members[-1],))
    members = list(members[-settings.members :])
    if len(members) == 1:
        return alone
    formulas, _ = fit_combiners(outputs[members], targets, objective, settings, rng)
    joined = Combination.of(members, formulas[settings.combiner])
    if len(joined.reads) == 1 or members[-1] not in joined.reads:
        return alone
    losses = objective.surrogate(torch.stack([joined(outputs), alone(outputs)]), targets)
    return joined if leads(*losses) else alone
