"""Score formulas for regression, with their constants set by least squares.

A tree is read as a sum of terms. Each term's weight and the intercept are solved for exactly, so the search
has only to find the terms; constants inside a term are tuned by Levenberg-Marquardt steps.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuroevo.gp import formula
from neuroevo.gp.formula import call, evaluate
from neuroevo.gp.tree import Tree, children, depth, subtree, subtree_end

_ERROR_FLOOR = 1e-10  # a share of the variance; well below it only size counts
_RIDGE = 1e-13  # keeps the equations solvable when terms repeat each other
_CACHE_BYTES = 32 * 2**20
_DIFFERENCE_STEP = 1e-7


class Fit(NamedTuple):
    """A scored tree, without the terms that did not pay for their nodes."""

    tree: Tree
    terms: list[Tree]
    weights: np.ndarray  # [len(terms)], for terms and targets that are centred and of length 1
    unexplained: float  # the share of the targets' variance, 1 - R^2
    loss: float  # the logarithm of the relative leave-one-out error, and the penalty for unused variables

    @property
    def exact(self) -> bool:
        return self.unexplained < _ERROR_FLOOR / 100


class _Column(NamedTuple):
    """Values [N] as mean + length * unit."""

    unit: np.ndarray
    mean: float
    length: float


class LeastSquares:
    """Fits formulas over `variables` [V, N] to `targets` [N].

    Attributes:
        evaluations: how many times a formula with one set of inner constants has been scored.
    """

    def __init__(
        self, variables: np.ndarray, targets: np.ndarray, *, node_penalty: float, unused_penalty: float = 0.0
    ) -> None:
        self.evaluations = 0
        self._variables = np.ascontiguousarray(variables, dtype=np.float64)
        self._targets = _standardise(targets) or _Column(np.zeros(len(targets)), float(targets[0]), 0.0)
        self._node_penalty = node_penalty
        self._unused_penalty = unused_penalty
        # Offspring inherit most of their terms, so few have to be computed.
        self._columns: dict[Tree, _Column | None] = {}
        self._cache_size = max(1, _CACHE_BYTES // (8 * len(targets) + 1000))

    def fit(self, tree: Tree) -> Fit:
        """Score a tree, for one evaluation."""
        self.evaluations += 1
        given = split_terms(tree)
        units = {term: column.unit for term in given if (column := self._column(term))}
        terms, matrix = list(units), np.array(list(units.values()))
        weights, residuals, leverage = np.empty(0), self._targets.unit, 0.0
        while terms:
            gram = matrix @ matrix.T
            gram.flat[:: len(terms) + 1] += _RIDGE
            inverse = np.linalg.inv(gram)
            weights = inverse @ (matrix @ self._targets.unit)
            residuals = self._targets.unit - weights @ matrix
            # Leaving term i out would add weight_i^2 / inverse_ii to the squared error.
            added = weights * weights / (np.abs(inverse.diagonal()) * (residuals @ residuals + _ERROR_FLOOR))
            worth = [
                math.log1p(growth) / 2 - self._node_penalty * (len(term) + 1)
                for term, growth in zip(terms, added.tolist(), strict=True)
            ]
            if len(terms) == 1 or min(worth) >= 0:
                leverage = np.einsum("ij,ij->j", inverse @ matrix, matrix)
                break
            weakest = worth.index(min(worth))
            del terms[weakest]
            matrix = np.concatenate([matrix[:weakest], matrix[weakest + 1 :]])
        if 0 < len(terms) < len(given):
            tree = join_terms(terms)
        # The leave-one-out error exposes terms that spike on a few rows, as they would on new ones.
        slack = np.maximum(1 - 1 / len(residuals) - leverage, 1e-6)
        held_out = residuals / slack
        loss = math.log(held_out @ held_out + _ERROR_FLOOR) / 2
        if self._unused_penalty:
            loss += self._unused_penalty * (len(self._variables) - len(formula.variables_of(sum(terms, ()))))
        return Fit(tree, terms, weights, float(residuals @ residuals), loss)

    def score(self, fit: Fit) -> float:
        """The loss with the node penalty: what the search ranks by."""
        return fit.loss + self._node_penalty * len(fit.tree)

    def tune(self, fit: Fit, *, steps: int, max_evaluations: int) -> Fit:
        """Tune the inner constants, never for the worse. A step on C of them costs C + 1 evaluations."""
        last, damping = self.evaluations + max_evaluations, 1e-4
        for _ in range(steps):
            summed = join_terms(fit.terms) if fit.terms else ()
            terms, values = split_terms(summed), formula.constants_of(summed)
            if not 0 < len(values) < last - self.evaluations:
                break
            self.evaluations += len(values)
            change = self._step(fit, terms, damping)
            if change is None:
                break
            trial = self.fit(formula.with_constants(summed, values + change))
            gain = self.score(fit) - self.score(trial)
            fit, damping = (trial, damping / 10) if gain > 0 else (fit, max(damping, 1e-3) * 100)
            if abs(gain) < 1e-4:
                break
        return fit

    def residuals(self, fit: Fit) -> np.ndarray:
        """[N] errors, in units of the length of the centred targets."""
        return self._targets.unit - fit.weights @ self._matrix(fit.terms)

    def formula(self, fit: Fit) -> Tree:
        """The fit as one formula in the targets' units, with its weights and intercept written out."""
        if not fit.terms or self._targets.length == 0:
            return formula.constant(self._targets.mean)
        columns = [column for term in fit.terms if (column := self._column(term))]
        # Slower than the normal equations in `fit`, but twice as many digits are right.
        weights = np.linalg.lstsq(self._matrix(fit.terms).T, self._targets.unit, rcond=1e-10)[0]
        weights *= [self._targets.length / column.length for column in columns]
        intercept = self._targets.mean - weights @ [column.mean for column in columns]
        terms = formula.weighted_sum(fit.terms, weights)
        negligible = abs(intercept) < 1e-12 * self._targets.length / math.sqrt(len(self._targets.unit))
        return terms if negligible else formula.call("add", terms, formula.constant(intercept))

    def _step(self, fit: Fit, terms: list[Tree], damping: float) -> np.ndarray | None:
        """[C] a damped Gauss-Newton step for the constants of `terms`, taken together with the weights."""
        slopes = []
        with np.errstate(all="ignore"):
            for term in terms:
                values, column = formula.constants_of(term), self._column(term)
                if len(values) and column:
                    steps = _DIFFERENCE_STEP * np.maximum(np.abs(values), 1e-3)
                    moved = formula.evaluate(term, self._variables, values + np.diag(steps))
                    change = (moved - column.mean) / column.length - column.unit
                    slopes.append(fit.weights[fit.terms.index(term)] * change / steps[:, None])
            jacobian = np.concatenate(slopes)
            jacobian -= jacobian.mean(axis=1, keepdims=True)
            # What the weights can absorb is taken out, so that damping holds back only the rest.
            matrix = self._matrix(fit.terms)
            lengths = np.linalg.norm(jacobian, axis=1) + 1e-100
            jacobian /= lengths[:, None]
            if not np.isfinite(jacobian).all():
                return None
            gram = matrix @ matrix.T + _RIDGE * np.eye(len(matrix))
            jacobian -= np.linalg.solve(gram, matrix @ jacobian.T).T @ matrix
            normal = jacobian @ jacobian.T
            normal += np.diag(damping * normal.diagonal() + 1e-10)
            return np.linalg.solve(normal, jacobian @ self.residuals(fit)) / lengths

    def _matrix(self, terms: list[Tree]) -> np.ndarray:
        """[len(terms), N] the unit columns of usable terms."""
        units = [column.unit for term in terms if (column := self._column(term))]
        return np.array(units).reshape(len(terms), len(self._targets.unit))

    def _column(self, term: Tree) -> _Column | None:
        """None for a term that is constant, overflows, or would be unbounded between the rows."""
        try:
            return self._columns[term]
        except KeyError:
            if len(self._columns) >= self._cache_size:
                self._columns.clear()
            try:
                unbounded = has_pole(term, self._variables)
                column = None if unbounded else _standardise(formula.evaluate_plainly(term, self._variables))
            except FloatingPointError:  # saturation is nothing that a printed formula could repeat
                column = None
            self._columns[term] = column
            return column


def _standardise(values: np.ndarray) -> _Column | None:
    """None if the values overflow, or vary by no more than rounding does."""
    with np.errstate(all="ignore"):
        mean = float(values.sum()) / len(values)
        centred = values - mean
        length = math.sqrt(centred @ centred)
    if not 1e-12 * abs(mean) * math.sqrt(len(values)) + 1e-150 < length < math.inf:
        return None
    return _Column(centred / length, mean, length)


def split_terms(tree: Tree) -> list[Tree]:
    """The operands of the additions and subtractions at the top of the tree, without their signs."""
    terms, start = [], 0
    while start < len(tree):
        if tree[start].symbol in ("add", "sub"):
            start += 1
        else:
            end = subtree_end(tree, start)
            terms.append(tree[start:end])
            start = end
    return terms


def join_terms(terms: Sequence[Tree]) -> Tree:
    """The shallowest sum of one or more terms, so never deeper than a tree that they were split from."""
    heap = [(depth(term), order, term) for order, term in enumerate(terms)]
    heapq.heapify(heap)
    while len(heap) > 1:
        (_, order, first), (deeper, _, second) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (deeper + 1, order, call("add", first, second)))
    return heap[0][2]


def has_pole(term: Tree, variables: np.ndarray) -> bool:
    """Whether a divisor changes sign over the rows of `variables` [V, N], and so passes through zero."""
    for place, node in enumerate(term):
        if node.symbol == "div":
            divisor = evaluate(subtree(term, children(term, place)[1]), variables)
            if divisor.min() < 0 < divisor.max():
                return True
    return False
