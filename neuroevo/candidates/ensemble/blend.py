"""A later stage of a cascade has the outputs of the earlier ones for nothing, so a formula may use them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from neuroevo.candidates.ensemble.combiner import EnsembleSettings, fit_combiners, leads
from neuroevo.cascade.combination import Combination
from neuroevo.evolve.objectives import Objective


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
