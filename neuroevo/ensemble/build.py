"""From a pool of models to an ensemble."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.ensemble.combiner import EnsembleSettings, fit_combiners
from neuroevo.ensemble.selection import diverse, strong
from neuroevo.evolve.objectives import Objective
from neuroevo.gp import formula
from neuroevo.gp.tree import Tree


class Recipe(NamedTuple):
    """A formula, and the positions in the pool of the models that its variables stand for."""

    reads: tuple[int, ...]
    formula: Tree = formula.variable(0)

    @classmethod
    def of(cls, members: Sequence[int], tree: Tree) -> "Recipe":
        """Without the members that the formula does not use, which then cost nothing."""
        used = formula.variables_of(tree) or [0]
        nodes = (
            node._replace(value=used.index(node.value)) if node.symbol == formula.VARIABLE else node
            for node in tree
        )
        return cls(tuple(members[index] for index in used), tuple(nodes))

    def __call__(self, outputs: Tensor) -> Tensor:
        """The whole pool's `[models, N, outputs]` to `[N, outputs]`."""
        return formula.evaluate(self.formula, [outputs[model] for model in self.reads])

    def operations(self, n_outputs: int) -> int:
        """The combiner's cost per sample, each function counted as one MAC."""
        return formula.count_operations(self.formula) * n_outputs


class Ensembles(NamedTuple):
    recipes: dict[str, Recipe]  # by combiner; settings.combiner names the one to use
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
        return Ensembles({name: Recipe(tuple(members)) for name in ("best", "mean", "vote", "gp")}, [])
    formulas, history = fit_combiners(outputs[members], targets, objective, settings, rng)
    return Ensembles({name: Recipe.of(members, tree) for name, tree in formulas.items()}, history)
