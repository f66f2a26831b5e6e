"""From a pool of models to an ensemble."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.candidates.ensemble.combiner import EnsembleSettings, fit_combiners
from neuroevo.candidates.ensemble.selection import diverse, strong
from neuroevo.cascade.combination import Combination
from neuroevo.evolve.objectives import Objective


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
