"""Estimates of the probability that a stage's answer does harm, as a smooth function of its margin.

A few thousand rows hold very few confident mistakes, so their count is mostly noise. Each function here fits
a curve to all the rows, and uses the tail of that curve in place of the count.

Shapes: `P` is the number of nets, and `N` is the number of rows.
"""

import numpy as np
import torch
from torch import Tensor

from neuroevo.nets.activations import sigmoid

BINS = 96
BINNED_RANGE = 3.0  # the bins cover margins from 0 to so many times their mean
NEWTON_STEPS = 14


def fit_logistic(margins: Tensor, hits: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a logistic curve of `hits / rows` against the relative margin, for each net.

    The three arguments are `[P, K]`. A weak prior keeps the fit finite where there are no hits.

    Returns:
        The `[P, 1]` intercepts, and the `[P, 1]` slopes, which are never positive.
    """
    margins, hits, rows = (values.double() for values in (margins, hits, rows))
    n_hits = hits.sum(1, keepdim=True)
    intercept = ((n_hits + 0.5) / (rows.sum(1, keepdim=True) - n_hits + 0.5)).log()
    slope = torch.zeros_like(intercept)
    for _ in range(NEWTON_STEPS):
        chance = sigmoid(intercept + slope * margins)
        residual = hits - rows * chance
        weight = rows * chance * (1 - chance)
        # The gradient g and the Hessian h. The prior is normal, around an intercept of -1 and a slope of -5.
        g0 = residual.sum(1, keepdim=True) - 0.5 * (intercept + 1)
        g1 = (residual * margins).sum(1, keepdim=True) - 0.01 * (slope + 5)
        h00 = weight.sum(1, keepdim=True) + 0.5
        h01 = (weight * margins).sum(1, keepdim=True)
        h11 = (weight * margins * margins).sum(1, keepdim=True) + 0.01
        determinant = h00 * h11 - h01 * h01
        step0 = (h11 * g0 - h01 * g1) / determinant
        step1 = (h00 * g1 - h01 * g0) / determinant
        # Far from the optimum, a full Newton step overshoots.
        damping = (2 / torch.maximum(step0.abs(), step1.abs())).clamp(max=1)
        intercept = intercept + damping * step0
        slope = slope + damping * step1
    return intercept, slope.clamp(max=0)


def relative(margins: Tensor) -> Tensor:
    """Divide `[P, N]` margins by each net's mean, so that the scale of its outputs does not matter."""
    positive = margins.nan_to_num(0, 0, 0).clamp(min=0)
    return positive / positive.mean(1, keepdim=True).clamp(min=1e-30)


def harm_chance(margins: Tensor, harmed: Tensor) -> Tensor:
    """Return the `[P, N]` probability of harm, from a logistic fit of the `harmed` mask to the margins."""
    scaled = relative(margins)
    answerable = margins > 0
    intercept, slope = fit_logistic(scaled, harmed * answerable, answerable)
    return sigmoid(intercept + slope * scaled)


def flip_chance(margins: np.ndarray, noise: float) -> np.ndarray:
    """Return the `[N]` probability that a model which is close to the fallback gives another answer.

    `noise` is the mean absolute `OutputSpec.confidence_error`, which is taken to have a Laplace distribution.
    Every row shows that error, so it is known far better than the rate of changed answers.
    """
    return np.exp(-margins.clip(min=0) / max(noise, 1e-30)) / 2


def deferred_share(margins: Tensor, wrong: Tensor, allowed: float) -> Tensor:
    """Return the `[P]` share of the rows that each net must defer.

    Args:
        margins: the `[P, N]` margins.
        wrong: the `[P, N]` mask of the wrong answers.
        allowed: the share of all the rows that a net may be expected to answer wrongly.
    """
    place = (relative(margins) * ((BINS - 1) / BINNED_RANGE)).clamp(max=BINS - 1.001)
    lower_bin = place.long()
    # A GPU adds into a bin in any order. In float64 these sums are exact, so one seed gives one result.
    upper_share = place.frac().to(torch.float64 if place.is_cuda else place.dtype)

    def histogram(counted: Tensor) -> Tensor:
        """Share each row between two bins, so that the result changes smoothly with the weights."""
        bins = upper_share.new_zeros(len(place), BINS)
        bins.scatter_add_(1, lower_bin, counted * (1 - upper_share))
        return bins.scatter_add_(1, lower_bin + 1, counted * upper_share)

    answerable = margins > 0
    rows = histogram(answerable)
    centres = torch.linspace(0, BINNED_RANGE, BINS, device=margins.device)
    intercept, slope = fit_logistic(centres, histogram(wrong & answerable), rows)
    mistakes = rows * sigmoid(intercept + slope * centres)
    # Answer the bins from the highest margin down, until the allowed mistakes are used up.
    mistakes_above = mistakes.sum(1, keepdim=True) - mistakes.cumsum(1)
    answered = ((allowed * margins.shape[1] - mistakes_above) / mistakes.clamp(min=1e-30)).clamp(0, 1)
    return (1 - (rows * answered).sum(1) / margins.shape[1]).clamp(min=0)
