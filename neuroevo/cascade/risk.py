"""The two tests by which a setting of the thresholds passes, and how many harms each allows.

A *harm* is a wrong answer from a stage where the fallback is right; a *rescue* is the reverse.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special


def harm_test(harms: ArrayLike, n: int, budget: float, delta: float) -> np.ndarray:
    """Exact: so few harms would have a chance of at most `delta` if their rate were `budget`.

    The harms need not be whole, as where many related rows count as `n` independent ones.
    """
    harms = np.asarray(harms, float)
    return (harms < n) & (special.betainc(np.maximum(n - harms, 1e-9), harms + 1, 1 - budget) <= delta)


def net_test(harms: ArrayLike, rescues: ArrayLike, n: int, budget: float, delta: float) -> np.ndarray:
    """Tango's paired score test of harm rate - rescue rate <= budget. Asymptotic: see `net_test_size`."""
    h, r = np.asarray(harms) + 0.5, np.asarray(rescues)
    b = -h - r + (2 * n - h + r) * budget
    rescue_rate = (np.sqrt(b * b + 8 * n * r * budget * (1 - budget)) - b) / (4 * n)
    return (h - r - n * budget) / np.sqrt(n * (2 * rescue_rate + budget * (1 - budget))) <= special.ndtri(
        delta
    )


def harms_allowed(n: int, budget: float, delta: float) -> int:
    """The most that pass the harm test; -1 if not even none do."""
    return int(harm_test(np.arange(n + 1), n, budget, delta).sum()) - 1


def net_harms_allowed(rescues: np.ndarray, n: int, budget: float, delta: float) -> np.ndarray:
    """For each number of rescues, the most harms that pass the net test; -1 if not even none do."""
    low, high = np.full(len(rescues), -1), n - rescues + 1
    while (open_ := high - low > 1).any():
        middle = (low + high) // 2
        passes = net_test(middle.clip(min=0), rescues, n, budget, delta)
        low, high = np.where(open_ & passes, middle, low), np.where(open_ & ~passes, middle, high)
    return low


def net_test_size(n: int, budget: float, delta: float, max_rescue_rate: float = 1.0) -> float:
    """The net test's true chance of passing when the added error equals the budget, at its worst.

    The sum over outcomes is exact. The worst is sought on a grid of rescue rates, from 0 to the largest.
    """
    allowed = net_harms_allowed(np.arange(n + 1), n, budget, delta)
    worst = 0.0
    for rate in min(max_rescue_rate, (1 - budget) / 2) * np.linspace(0, 1, 400) ** 3:
        reach = 8 * math.sqrt(n * rate) + 10  # outcomes further from the mean weigh under 1e-12
        rescues = np.arange(max(0, int(n * rate - reach)), min(n, int(n * rate + reach)) + 1)
        rescues = rescues[allowed[rescues] >= 0]
        chance = special.bdtr(rescues, n, rate) - np.where(rescues, special.bdtr(rescues - 1, n, rate), 0)
        passing = special.bdtr(allowed[rescues], n - rescues, min(1, (rate + budget) / (1 - rate)))
        worst = max(worst, float(chance @ passing))
    return worst


def rows_needed(budget: float, delta: float) -> int:
    """The fewest calibration rows with which no harm at all passes the harm test."""
    return math.ceil(math.log(delta) / math.log1p(-budget))


def least_budget(n: int, delta: float) -> float:
    """The smallest budget that `n` rows can certify, rounded up to two significant digits."""
    exact = 1 - delta ** (1 / n)
    digits = 1 - math.floor(math.log10(exact))
    return math.ceil(exact * 10**digits) / 10**digits
