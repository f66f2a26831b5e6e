"""Evolving the formula that combines the members' outputs, by genetic programming (GP).

For classification, the same formula is applied to the scores of each class.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.candidates.families import FAMILIES
from neuroevo.core.errors import check_choice, check_range
from neuroevo.evolve.evaluator import score
from neuroevo.evolve.objectives import Objective
from neuroevo.gp import formula
from neuroevo.gp.search import GPConfig, TreeSearch
from neuroevo.gp.tree import Tree
from neuroevo.gp.tuning import tune_constants

COMBINERS = ("gp", "mean", "vote", "best")
FUNCTIONS = ("add", "sub", "mul", "div", "sin", "tanh", "min", "max")
TUNING_EVALUATIONS = 120
PROOF = 2.0  # standard errors by which a fitted formula must beat a plain one


@dataclass(kw_only=True)
class EnsembleSettings:
    """How the members of an ensemble are chosen and combined."""

    members: int = 8  # the most members; 1 means no ensemble
    min_distance: float = 0.0  # a net this close to a chosen member, by its errors on each row, stays out
    # Other models that may become members: linear, neighbours, boosting, forest.
    families: list[str] = field(default_factory=list)
    combiner: str = "gp"  # gp evolves a formula; else mean, vote (weighted) or best (one member alone)
    generations: int = 12  # generations of the search for the formula
    gp: GPConfig = field(default_factory=lambda: GPConfig(population_size=40))

    def __post_init__(self) -> None:
        check_range("ensemble.members", self.members, 1, 2 ** (self.gp.max_depth - 1))
        check_range("ensemble.min_distance", self.min_distance, 0)
        check_range("ensemble.generations", self.generations, 1)
        check_choice("ensemble.combiner", self.combiner, COMBINERS)
        for name in self.families:
            check_choice("Each of ensemble.families", name, FAMILIES)


def plain_formulas(losses: np.ndarray) -> dict[str, Tree]:
    """Return the best member, the mean, and a vote weighted by each member's inverse squared loss."""
    members = [formula.variable(index) for index in range(len(losses))]
    weights = np.maximum(losses, 1e-12) ** -2.0
    return {
        "best": members[int(losses.argmin())],
        "mean": formula.call("mul", formula.constant(1 / len(members)), formula.total(members)),
        "vote": formula.weighted_sum(members, weights / weights.sum()),
    }


@torch.no_grad()
def fit_combiners(
    outputs: Tensor,
    targets: Tensor,
    objective: Objective,
    settings: EnsembleSettings,
    rng: np.random.Generator,
) -> tuple[dict[str, Tree], list[dict[str, Any]]]:
    """Return the formula of each combiner by name, and the history of the GP search.

    `outputs` is `[members, N, outputs]`, on rows that the members were not trained on. The "gp" formula is
    the mean, unless the search finds one that is clearly better.
    """

    def smooth(combined: Tensor, targets: Tensor) -> Tensor:
        return objective.surrogate(combined, targets).mean(1)

    def losses(combined: Tensor) -> np.ndarray:
        return score(smooth, combined, targets)

    def run(trees: list[Tree]) -> Tensor:
        return torch.stack([formula.evaluate(tree, outputs) for tree in trees])

    def tuned(tree: Tree) -> Tree:
        return tune_constants(tree, outputs, losses, rng, max_evaluations=TUNING_EVALUATIONS).tree

    formulas = plain_formulas(losses(outputs))
    if settings.combiner != "gp":
        return formulas, []

    # Each node must lower the loss by about as much as one fitted number does by chance on this many rows.
    penalty = float(losses(run([formulas["mean"]]))[0]) / len(targets)
    seeds = [*formulas.values(), tuned(formulas["vote"])]
    primitives = formula.formula_primitives(len(outputs), FUNCTIONS)
    search = TreeSearch(primitives, settings.gp, rng, generations=settings.generations, seeds=seeds)
    history = []
    for _ in range(settings.generations):
        trees = search.ask()
        sizes = penalty * np.array([len(tree) for tree in trees])
        scores = losses(run(trees)) + sizes
        leader = int(scores.argmin())
        trees[leader] = tuned(trees[leader])
        scores[leader] = losses(run([trees[leader]]))[0] + sizes[leader]
        search.tell(scores, trees)
        history.append({"part": "combiner", "step": search.generation, **search.record()})

    proven = leads(*objective.surrogate(run([search.best, formulas["mean"]]), targets))
    return {**formulas, "gp": search.best if proven else formulas["mean"]}, history


def leads(fitted: Tensor, plain: Tensor) -> bool:
    """Return whether the `[N]` losses `fitted` are clearly lower than `plain`.

    The first model was fitted on these same rows, so a small lead proves nothing.
    """
    lead = (plain - fitted).cpu().numpy()
    return bool(lead.mean() > PROOF * lead.std() / math.sqrt(len(lead)))
