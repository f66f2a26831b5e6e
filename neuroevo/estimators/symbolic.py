"""Symbolic regression as a scikit-learn estimator."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from neuroevo.core.errors import InputError, check_range
from neuroevo.data.centring import offset_of
from neuroevo.data.instance_selection import InstanceSelection
from neuroevo.gp import formula
from neuroevo.gp.least_squares import Fit, LeastSquares
from neuroevo.gp.operators import CROSSOVERS, MUTATIONS
from neuroevo.gp.printing import FLOAT64_DIGITS, format_formula, with_short_constants
from neuroevo.gp.search import GPConfig, TreeSearch
from neuroevo.gp.tree import Tree
from neuroevo.optim.adaptation import Adaptations
from neuroevo.optim.selection import SELECTIONS

_SAMPLE_SHARE = 0.15
_MIN_SAMPLE_ROWS = 1000  # below this, Python's overhead and not the rows sets the cost of an evaluation
_TUNED_SHARE = 0.05  # this share of each generation's best trees has its inner constants tuned
_TUNING_STEPS = 3
_FINAL_STEPS = 20
_FINAL_SHARE = 0.02  # this share of the budget is kept for tuning the winner on all rows
_PRINTED_ERROR = 1e-9  # rounding the printed constants may change values by this many standard deviations
_LARGEST_TARGET = 1e130  # sums of squares stay within float64


@dataclass(kw_only=True, repr=False, eq=False)
class SymbolicRegressor(RegressorMixin, BaseEstimator):
    """Finds a formula that fits the data, by adaptive genetic programming. `print(model)` shows it.

    Args:
        max_evaluations: never exceeded. One evaluation scores one formula with one set of inner
            constants; tuning and re-scoring count too. The search stops early on an exact fit.
        population_size: the starting size.
        functions: names from `neuroevo.gp.formula.FUNCTIONS`.
        max_depth: the limit for the evolved tree, before the terms' weights and the intercept are written in.
        node_penalty: the share by which a node must cut the error to be worth having. None is the
            Bayesian information criterion's ln(rows) / (2 rows). Raise it for shorter formulas.
        unused_penalty: the same kind of cost, for each feature that the formula leaves out.
        initialisation: full, grow or half_and_half.
        selections, crossovers, mutations: the operator variants that offspring draw from.
        tune_constants: tune the constants inside terms. The terms' weights are always solved for.
        self_configuration, adaptive_mutation, adaptive_size: the search's adaptations.
        instance_selection: score on a changing 15% of the rows, but at least 1,000.

    Attributes:
        formula_: the formula as text, in the columns' names if it was fitted on a data frame.
        tree_: the same as a tree, with exact constants.
        n_operations_: the function calls that one prediction takes.
        n_evaluations_: the evaluations spent.
        history_: a dict for each generation, with operator probabilities and the population size.
    """

    max_evaluations: int = 4000
    population_size: int = 40
    functions: Sequence[str] = formula.DEFAULT_FUNCTIONS
    max_depth: int = 8
    node_penalty: float | None = None
    unused_penalty: float = 0.0
    initialisation: str = GPConfig.initialisation
    selections: Sequence[str] = SELECTIONS
    crossovers: Sequence[str] = tuple(CROSSOVERS)
    mutations: Sequence[str] = tuple(MUTATIONS)
    tune_constants: bool = True
    self_configuration: bool = True
    adaptive_mutation: bool = False
    adaptive_size: bool = False
    instance_selection: bool = True
    random_state: int | np.random.RandomState | None = None

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Search for a formula that fits `[N, features]` rows to their `[N]` targets."""
        self._check_settings()
        features, targets = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        targets = targets.astype(np.float64)
        if (largest := np.abs(targets).max()) and not 1 / _LARGEST_TARGET < largest < _LARGEST_TARGET:
            raise InputError(f"y is of size {largest:.1g}, too extreme for squared errors: rescale it.")
        variables = np.ascontiguousarray(features.T)
        offsets = np.array([offset_of(column) for column in variables])
        run = _FormulaSearch(self, variables - offsets[:, None], targets)
        self.history_ = []
        while run.step():
            self.history_.append(run.search.record() | {"evaluations": run.evaluations})
        self.tree_ = _with_offsets(run.finish(), offsets)
        self.n_evaluations_ = run.evaluations
        self.n_operations_ = formula.count_operations(self.tree_)
        names = getattr(self, "feature_names_in_", None)
        sample = variables[:, :: -(-len(targets) // _MIN_SAMPLE_ROWS)]
        shown = with_short_constants(self.tree_, sample, _PRINTED_ERROR * targets.std())
        self.formula_ = format_formula(shown, names, FLOAT64_DIGITS, variables)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the formula's value for each row."""
        check_is_fitted(self, "tree_")
        features = validate_data(self, X, dtype=np.float64, reset=False)
        return np.array(formula.evaluate(self.tree_, np.ascontiguousarray(features.T)))

    def __str__(self) -> str:
        return self.formula_ if hasattr(self, "formula_") else repr(self)

    def _check_settings(self) -> None:
        """Check the settings that `GPConfig` and the primitives do not check themselves."""
        for name in ("max_evaluations", "population_size", "max_depth"):
            if not isinstance(getattr(self, name), Integral):
                raise InputError(f"{name} must be a whole number, not {getattr(self, name)!r}.")
        for name in ("functions", "selections", "crossovers", "mutations"):
            names = getattr(self, name)
            if isinstance(names, str) or not isinstance(names, Collection) or len(names) == 0:
                raise InputError(f"{name} must be a list of one or more names, not {names!r}.")
        for name in ("node_penalty", "unused_penalty"):
            if not isinstance(getattr(self, name), Real | None):
                raise InputError(f"{name} must be a number, not {getattr(self, name)!r}.")
        check_range("population_size", self.population_size, 2)
        check_range("unused_penalty", self.unused_penalty, 0)
        if self.max_evaluations < 2 * self.population_size:
            raise InputError(
                f"max_evaluations={self.max_evaluations} is too few for a population of "
                f"{self.population_size}: allow at least twice population_size."
            )


class _FormulaSearch:
    """One call of `fit`. It connects the search, the scoring and the choice of rows, within the budget."""

    def __init__(self, settings: SymbolicRegressor, variables: np.ndarray, targets: np.ndarray) -> None:
        self._settings = settings
        self._variables = variables
        self._targets = targets
        generator = _generator(settings.random_state)
        generations = settings.max_evaluations // settings.population_size
        self._selection = InstanceSelection(
            np.zeros(len(targets)),
            share=_SAMPLE_SHARE if settings.instance_selection else 1.0,
            period=min(50, max(1, generations // 10)),
            min_rows=_MIN_SAMPLE_ROWS,
            generator=generator,
        )
        config = _search_config(settings, len(self._selection.rows))
        self.search = TreeSearch(
            formula.formula_primitives(len(variables), settings.functions),
            config,
            generator,
            generations=generations,
            seeds=[_linear_seed(variables, targets, settings)],
        )
        self._all_rows = self._scorer(slice(None))
        self._sample = self._scorer(self._selection.rows)
        self._spent_on_old_samples = 0
        self._reserve = max(1, int(_FINAL_SHARE * settings.max_evaluations))
        self._champion: Fit | None = None
        self._exact = False

    @property
    def evaluations(self) -> int:
        return self._spent_on_old_samples + self._sample.evaluations + self._all_rows.evaluations

    @property
    def _spare(self) -> int:
        return self._settings.max_evaluations - self._reserve - self.evaluations

    def step(self) -> bool:
        """Run one generation and return True, or return False if the search is over."""
        if self._exact:
            return False
        # A redraw re-scores the population, and is of use only if a generation can follow.
        affordable = self._spare >= 2 * self._settings.population_size + 3
        if self._selection.due(self.search.generation) and affordable:
            self._redraw()
        trees = self.search.ask()
        if len(trees) > self._spare:
            return False
        fits = [self._sample.fit(tree) for tree in trees]
        if self._settings.tune_constants:
            order = np.argsort([self._sample.score(fit) for fit in fits], kind="stable")
            for index in order[: math.ceil(_TUNED_SHARE * len(fits))]:
                fits[index] = self._sample.tune(fits[index], steps=_TUNING_STEPS, max_evaluations=self._spare)
        self.search.tell([fit.loss for fit in fits], [fit.tree for fit in fits])
        if self._spare and any(fit.exact and fit.tree == self.search.best for fit in fits):
            self._exact = self._challenge().exact
        return True

    def finish(self) -> Tree:
        """Return the best formula on all rows, after tuning it with the rest of the budget."""
        champion = self._challenge()
        if self._settings.tune_constants:
            left = self._settings.max_evaluations - self.evaluations
            champion = self._all_rows.tune(champion, steps=_FINAL_STEPS, max_evaluations=left)
        return self._all_rows.formula(champion)

    def _challenge(self) -> Fit:
        """Score the search's best tree on all rows, and return the best tree so far on all rows."""
        challenger = self._all_rows.fit(self.search.best)
        self._champion = min(self._champion or challenger, challenger, key=self._all_rows.score)
        return self._champion

    def _redraw(self) -> None:
        """Draw a new sample of rows, which favours those with large errors, and re-score the population."""
        champion = self._challenge().tree
        errors = np.abs(self._sample.residuals(self._sample.fit(champion)))
        self._selection.update(errors <= np.median(errors))
        self._spent_on_old_samples += self._sample.evaluations
        self._sample = self._scorer(self._selection.rows)
        extra = [] if champion in self.search.population else [champion]
        self.search.rescore([self._sample.fit(tree).loss for tree in self.search.population + extra], extra)

    def _scorer(self, rows: Any) -> LeastSquares:
        return LeastSquares(
            self._variables[:, rows],
            self._targets[rows],
            node_penalty=self.search.config.node_penalty,
            unused_penalty=self._settings.unused_penalty,
        )


def _with_offsets(tree: Tree, offsets: np.ndarray) -> Tree:
    """Rewrite a formula over the centred variables as one over the original variables."""
    parts = (
        formula.call("sub", (node,), formula.constant(offsets[node.value]))
        if node.symbol == formula.VARIABLE and offsets[node.value]
        else (node,)
        for node in tree
    )
    return sum(parts, ())


def _search_config(settings: SymbolicRegressor, n_rows: int) -> GPConfig:
    bic = math.log(n_rows) / (2 * n_rows)
    return GPConfig(
        population_size=settings.population_size,
        max_depth=settings.max_depth,
        initialisation=settings.initialisation,
        selections=list(settings.selections),
        crossovers=list(settings.crossovers),
        mutations=list(settings.mutations),
        node_penalty=bic if settings.node_penalty is None else settings.node_penalty,
        distinct_losses=True,
        adaptations=Adaptations(
            self_configuration=settings.self_configuration,
            adaptive_mutation=settings.adaptive_mutation,
            adaptive_size=settings.adaptive_size,
        ),
    )


def _linear_seed(variables: np.ndarray, targets: np.ndarray, settings: SymbolicRegressor) -> Tree:
    """Return a linear model for the search to start from, on the best-correlated features that fit."""
    with np.errstate(all="ignore"):
        centred = variables - variables.mean(axis=1, keepdims=True)
        strength = np.abs(centred @ (targets - targets.mean())) / np.linalg.norm(centred, axis=1)
    room = min(2**settings.max_depth, max(1, len(targets) // 4))
    chosen = sorted(np.argsort(-strength, kind="stable")[:room])
    return formula.total([formula.variable(index) for index in chosen])


def _generator(random_state: int | np.random.RandomState | None) -> np.random.Generator:
    if random_state is None:
        return np.random.default_rng()
    return np.random.default_rng(check_random_state(random_state).randint(2**31, size=4))
