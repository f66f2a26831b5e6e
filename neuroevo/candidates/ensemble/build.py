"""From a pool of models to an ensemble of strong, diverse members, or to a blend of a cascade's stages."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.candidates.ensemble.combiner import EnsembleSettings, fit_combiners, leads
from neuroevo.cascade.combination import Combination
from neuroevo.evolve.objectives import Objective

WEAKNESS = 0.3  # a candidate whose loss is this share above the best one's, beyond doubt, stays out


class Ensembles(NamedTuple):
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
    """`outputs` are the pool's on the validation rows, `[models, N, outputs]`."""
    candidates = strong(objective.surrogate(outputs, targets).cpu().numpy())
    errors = objective.errors(outputs[candidates], targets).cpu().numpy()
    members = candidates[diverse(errors, settings.members, settings.min_distance)].tolist()
    if len(members) == 1:
        return Ensembles({name: Combination(tuple(members)) for name in ("best", "mean", "vote", "gp")}, [])
    formulas, history = fit_combiners(outputs[members], targets, objective, settings, rng)
    return Ensembles({name: Combination.of(members, tree) for name, tree in formulas.items()}, history)


def strong(losses: np.ndarray) -> np.ndarray:
    """The candidates worth considering, from per-row `losses` `[P, N]`. Weak ones are always far away."""
    best = losses[losses.mean(axis=1).argmin()]
    doubt = (losses - best).std(axis=1) / np.sqrt(len(best))
    return np.flatnonzero(losses.mean(axis=1) - doubt <= best.mean() * (1 + WEAKNESS))


def diverse(errors: np.ndarray, count: int, min_distance: float = 0.0) -> list[int]:
    """Max-min selection on per-row `errors` `[P, N]`: 0 or 1 for classes, else residuals.

    First the least total error, then again and again the one farthest from its nearest chosen member.
    The mean squared difference of 0s and 1s is their Hamming distance, per row.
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
    """The last of `members` joined with those before it or, unless that is clearly better, alone.

    A later stage has the outputs of the earlier ones for nothing.
    `members` are positions in the pool's `outputs`, `[models, N, outputs]`.
    """
    alone, members = Combination((members[-1],)), list(members[-settings.members :])
    if len(members) == 1:
        return alone
    formulas, _ = fit_combiners(outputs[members], targets, objective, settings, rng)
    joined = Combination.of(members, formulas[settings.combiner])
    if len(joined.reads) == 1 or members[-1] not in joined.reads:
        return alone
    losses = objective.surrogate(torch.stack([joined(outputs), alone(outputs)]), targets)
    return joined if leads(*losses) else alone
