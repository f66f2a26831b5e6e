"""A smooth estimate of how many rows a net must defer.

A few thousand rows hold very few confident mistakes, so counting them is mostly noise. A logistic curve of
mistakes against the margin is fitted to all of them, and its tail stands in for the count.
"""

import numpy as np
import torch
from scipy import special
from torch import Tensor

from neuroevo.nets.activations import sigmoid
from neuroevo.nets.margin import margin

BINS, SPAN = 96, 3.0  # margins are binned from 0 to SPAN times their mean
CLOSE_SHARE, CLOSE_ROWS = 0.2, 100


def fit_logistic(at: Tensor, hits: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Intercepts and slopes, `[P, 1]`, of hits / rows against `at`, a margin over its mean; all `[P, K]`.

    The slope is never positive. A weak prior keeps both finite where there are no hits.
    """
    at, hits, rows = at.double(), hits.double(), rows.double()
    n_hits = hits.sum(1, keepdim=True)
    intercept = ((n_hits + 0.5) / (rows.sum(1, keepdim=True) - n_hits + 0.5)).log()
    slope = torch.zeros_like(intercept)
    for _ in range(14):
        chance = sigmoid(intercept + slope * at)
        miss, weight = hits - rows * chance, rows * chance * (1 - chance)
        g0 = miss.sum(1, keepdim=True) - 0.5 * (intercept + 1)
        g1 = (miss * at).sum(1, keepdim=True) - 0.01 * (slope + 5)
        h00, h01 = weight.sum(1, keepdim=True) + 0.5, (weight * at).sum(1, keepdim=True)
        h11 = (weight * at * at).sum(1, keepdim=True) + 0.01
        determinant = h00 * h11 - h01 * h01
        step0, step1 = (h11 * g0 - h01 * g1) / determinant, (h00 * g1 - h01 * g0) / determinant
        damping = (2 / torch.maximum(step0.abs(), step1.abs())).clamp(max=1)  # Newton overshoots from afar
        intercept, slope = intercept + damping * step0, slope + damping * step1
    return intercept, slope.clamp(max=0)


def relative(margins: Tensor) -> Tensor:
    """Margins `[P, N]` over their mean, so that scaling a net's outputs changes nothing."""
    positive = margins.nan_to_num(0, 0, 0).clamp(min=0)
    return positive / positive.mean(1, keepdim=True).clamp(min=1e-30)


def harm_chance(margins: Tensor, harmed: Tensor) -> Tensor:
    """`[P, N]`: the fitted chance that answering each row does harm."""
    at, answerable = relative(margins), margins > 0
    intercept, slope = fit_logistic(at, harmed * answerable, answerable)
    return sigmoid(intercept + slope * at)


def lead_error(scores: Tensor, teacher: Tensor) -> Tensor:
    """`[N]`: by how much more than the teacher `scores` put their best class above their second."""
    own = scores.topk(2)
    return (teacher.gather(1, own.indices) - own.values).diff()[:, 0]


def disagreement_chance(scores: Tensor, teacher: Tensor) -> np.ndarray:
    """`[N]`, for a net that learnt the teacher's scores.

    Few rows show a disagreement, but each close one shows how the teacher's lead for the net's answer
    scatters about a line in the net's margin. The tail of that scatter stands in for the count.
    """
    answer, margins = scores.argmax(1, keepdim=True), margin(scores, scores.shape[1]).numpy()
    leads = (teacher.gather(1, answer)[:, 0] - teacher.scatter(1, answer, -torch.inf).amax(1)).numpy()
    close = margins.argsort(kind="stable")[: max(round(CLOSE_SHARE * len(margins)), CLOSE_ROWS)]
    terms = np.column_stack([margins, np.ones(len(margins))])
    line = terms @ np.linalg.lstsq(terms[close], leads[close])[0]
    scale = np.abs(leads - line)[close].mean() / np.log(4)  # of a logistic distribution
    return special.expit(-line / max(scale, 1e-30))


def flip_chance(margins: np.ndarray, noise: float) -> np.ndarray:
    """For a close copy of the fallback, whose `lead_error` has this mean size and Laplace's tails.

    Every row shows that noise, so it is known far better than from the few rows whose answer it changed.
    """
    return np.exp(-margins.clip(min=0) / max(noise, 1e-30)) / 2


def deferred_share(margins: Tensor, wrong: Tensor, allowed: float) -> Tensor:
    """`[P]`: the share of rows to defer so that the expected share answered wrongly is `allowed`."""
    place = (relative(margins) * ((BINS - 1) / SPAN)).clamp(max=BINS - 1.001)
    # A card adds into a bin in any order. In float64 these sums are exact, so one seed gives one result.
    low, above = place.long(), place.frac().to(torch.float64 if place.is_cuda else place.dtype)

    def histogram(counted: Tensor) -> Tensor:
        """Each row is shared between two bins, so that the result moves smoothly with the weights."""
        bins = above.new_zeros(len(place), BINS)
        return bins.scatter_add_(1, low, counted * (1 - above)).scatter_add_(1, low + 1, counted * above)

    answerable = margins > 0
    rows, at = histogram(answerable), torch.linspace(0, SPAN, BINS, device=margins.device)
    intercept, slope = fit_logistic(at, histogram(wrong & answerable), rows)
    mistakes = rows * sigmoid(intercept + slope * at)
    spent_above = mistakes.sum(1, keepdim=True) - mistakes.cumsum(1)
    answered = ((allowed * margins.shape[1] - spent_above) / mistakes.clamp(min=1e-30)).clamp(0, 1)
    return (1 - (rows * answered).sum(1) / margins.shape[1]).clamp(min=0)
