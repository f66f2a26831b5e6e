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
from neuroevo.gp.tree import Node, Tree, children, depth, operand_spans, subtree

_ERROR_FLOOR = 1e-10  # a share of the variance. Far below it, only a tree's size affects its score.
_RIDGE = 1e-13  # keeps the equations solvable when terms repeat each other
_CACHE_BYTES = 32 * 2**20
_DIFFERENCE_STEP = 1e-7  # the relative step of the finite differences
_SUMS = Node("add", 2), Node("sub", 2)


class Fit(NamedTuple):
    """A scored tree. Terms that reduce the error by less than their node penalty have been removed."""

    tree: Tree
    terms: list[Tree]
    weights: np.ndarray  # [len(terms)], for terms and targets that are centred and of length 1
    unexplained: float  # the share of the targets' variance, 1 - R^2
    loss: float  # the logarithm of the relative leave-one-out error, and the penalty for unused variables

    @property
    def exact(self) -> bool:
        """Whether the formula matches the targets up to rounding."""
        return self.unexplained < _ERROR_FLOOR / 100


class _Column(NamedTuple):
    """The `[N]` values of a term or the targets, stored as `mean + length * unit`."""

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
        """Solve for the weights of a tree's terms, and score it. This counts as one evaluation."""
        self.evaluations += 1
        given = split_terms(tree)
        units = {term: column.unit for term in given if (column := self._column(term))}
        terms = list(units)
        matrix = np.array(list(units.values()))
        weights = np.empty(0)
        residuals = self._targets.unit
        leverage = 0.0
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
        """Return the loss plus the node penalty, by which the search ranks trees."""
        return fit.loss + self._node_penalty * len(fit.tree)

    def tune(self, fit: Fit, *, steps: int, max_evaluations: int) -> Fit:
        """Tune the constants inside the terms, and return a fit that is at least as good.

        A step on C constants costs C + 1 evaluations.
        """
        last = self.evaluations + max_evaluations
        damping = 1e-4
        for _ in range(steps):
            summed = join_terms(fit.terms) if fit.terms else ()
            terms = split_terms(summed)
            values = formula.constants_of(summed)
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
        """Return the `[N]` errors, divided by the length of the centred targets."""
        return self._targets.unit - fit.weights @ self._matrix(fit.terms)

    def formula(self, fit: Fit) -> Tree:
        """Return the fit as one formula in the targets' units, with its weights and intercept."""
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
        """Return a damped Gauss-Newton step for the C constants of `terms`, or None if it overflows."""
        slopes = []
        with np.errstate(all="ignore"):
            for term in terms:
                values = formula.constants_of(term)
                column = self._column(term)
                if len(values) and column:
                    steps = _DIFFERENCE_STEP * np.maximum(np.abs(values), 1e-3)
                    moved = formula.evaluate(term, self._variables, values + np.diag(steps))
                    change = (moved - column.mean) / column.length - column.unit
                    slopes.append(fit.weights[fit.terms.index(term)] * change / steps[:, None])
            jacobian = np.concatenate(slopes)
            jacobian -= jacobian.mean(axis=1, keepdims=True)
            # Changes that the weights can make up for are projected out, so damping affects only the rest.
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
        """Return `[len(terms), N]`: the unit columns of the terms, which must all be usable."""
        units = [column.unit for term in terms if (column := self._column(term))]
        return np.array(units).reshape(len(terms), len(self._targets.unit))

    def _column(self, term: Tree) -> _Column | None:
        """Return a term's values, or None if it is constant, overflows or has a pole between the rows."""
        try:
            return self._columns[term]
        except KeyError:
            if len(self._columns) >= self._cache_size:
                self._columns.clear()
            try:
                unbounded = has_pole(term, self._variables)
                column = None if unbounded else _standardise(formula.evaluate_plainly(term, self._variables))
            except FloatingPointError:  # a printed formula could not reproduce the clamping of an overflow
                column = None
            self._columns[term] = column
            return column


def _standardise(values: np.ndarray) -> _Column | None:
    """Centre and scale the values. Return None if they overflow, or differ only by rounding."""
    with np.errstate(all="ignore"):
        mean = float(values.sum()) / len(values)
        centred = values - mean
        length = math.sqrt(centred @ centred)
    if not 1e-12 * abs(mean) * math.sqrt(len(values)) + 1e-150 < length < math.inf:
        return None
    return _Column(centred / length, mean, length)


def split_terms(tree: Tree) -> list[Tree]:
    """Return the operands of the additions and subtractions at the top of the tree, without signs."""
    return [tree[start:end] for start, end in operand_spans(tree, _SUMS)]


def join_terms(terms: Sequence[Tree]) -> Tree:
    """Return the shallowest sum of the terms, which is never deeper than the tree they came from."""
    heap = [(depth(term), order, term) for order, term in enumerate(terms)]
    heapq.heapify(heap)
    while len(heap) > 1:
        _, order, first = heapq.heappop(heap)
        deeper, _, second = heapq.heappop(heap)
        heapq.heappush(heap, (deeper + 1, order, call("add", first, second)))
    return heap[0][2]


def has_pole(term: Tree, variables: np.ndarray) -> bool:
    """Return whether a divisor changes sign over `variables`, `[V, N]`, and so passes through zero."""
    for place, node in enumerate(term):
        if node.symbol == "div":
            divisor = evaluate(subtree(term, children(term, place)[1]), variables)
            if divisor.min() < 0 < divisor.max():
                return True
    return False
