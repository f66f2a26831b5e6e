"""Tune a formula's constants with CMA-ES, for any loss."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.core.errors import check_range
from neuroevo.gp.formula import Array, constants_of, evaluate, with_constants
from neuroevo.gp.tree import Tree
from neuroevo.optim.cmaes import CMAES
from neuroevo.optim.losses import as_losses, is_better

_STEP = 0.3  # the first steps, as a share of each constant
_SMALLEST_SCALE = 0.1  # lets a constant at zero move


class TunedTree(NamedTuple):
    """A formula with tuned constants, its loss, and the evaluations that tuning took."""

    tree: Tree
    loss: float
    evaluations: int


def tune_constants(
    tree: Tree,
    variables: Array,
    loss: Callable[[Array], ArrayLike],
    generator: np.random.Generator,
    *,
    max_evaluations: int,
) -> TunedTree:
    """Return the formula with the best constants found, which are never worse than its own.

    Args:
        tree: the formula.
        variables: [V, ...], as for `evaluate`.
        loss: maps the outputs of P candidates, [P, ...], to [P] losses on the CPU.
        generator: the source of random numbers.
        max_evaluations: never exceeded. Scoring the original formula takes one.
    """
    check_range("max_evaluations", max_evaluations, 1)

    def losses_of(candidates: np.ndarray) -> np.ndarray:
        return as_losses(loss(evaluate(tree, variables, candidates)), len(candidates))

    start = constants_of(tree)
    start_loss = float(losses_of(start[None])[0])
    spent = 1
    if start.size == 0:
        return TunedTree(tree, start_loss, spent)
    scale = np.maximum(np.abs(start), _SMALLEST_SCALE)
    optimiser = CMAES(start / scale, _STEP, generator)
    while spent + optimiser.population_size <= max_evaluations and not optimiser.done:
        optimiser.tell(losses_of(optimiser.ask() * scale))
        spent += optimiser.population_size
    if is_better(optimiser.best_loss, start_loss):
        return TunedTree(with_constants(tree, optimiser.best * scale), optimiser.best_loss, spent)
    return TunedTree(tree, start_loss, spent)
