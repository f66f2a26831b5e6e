"""The two statistical tests that a set of thresholds can pass, and how many harms each of them allows.

A *harm* is a wrong answer from a stage where the fallback is right; a *rescue* is the reverse.
Throughout, `n` is the number of independent calibration rows, `budget` is the highest acceptable rate, and
`delta` is the accepted probability that a test passes although the rate is above the budget.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special


def harm_test(harms: ArrayLike, n: int, budget: float, delta: float) -> np.ndarray:
    """Return whether the exact binomial test shows that the rate of harms is within the budget.

    `harms` may be a fraction. That happens when many related rows count as `n` independent ones.
    """
    harms = np.asarray(harms, float)
    return (harms < n) & (special.betainc(np.maximum(n - harms, 1e-9), harms + 1, 1 - budget) <= delta)


def net_test(harms: ArrayLike, rescues: ArrayLike, n: int, budget: float, delta: float) -> np.ndarray:
    """Return whether Tango's paired score test shows that harm rate - rescue rate is within the budget.

    The test is asymptotic. `net_test_size` gives its true probability of passing wrongly.
    """
    harms = np.asarray(harms) + 0.5  # a continuity correction
    rescues = np.asarray(rescues)
    # The most likely rescue rate, if the difference is at the budget, is the root of a quadratic equation.
    linear = -harms - rescues + (2 * n - harms + rescues) * budget
    rescue_rate = (np.sqrt(linear * linear + 8 * n * rescues * budget * (1 - budget)) - linear) / (4 * n)
    deviation = np.sqrt(n * (2 * rescue_rate + budget * (1 - budget)))
    return (harms - rescues - n * budget) / deviation <= special.ndtri(delta)


def harms_allowed(n: int, budget: float, delta: float) -> int:
    """Return the most harms that pass the harm test, or -1 if even zero harms fail."""
    return int(harm_test(np.arange(n + 1), n, budget, delta).sum()) - 1


def net_harms_allowed(rescues: np.ndarray, n: int, budget: float, delta: float) -> np.ndarray:
    """For each number of rescues, return the most harms that pass the net test, or -1 if even zero fail."""
    low = np.full(len(rescues), -1)
    high = n - rescues + 1
    while (undecided := high - low > 1).any():
        middle = (low + high) // 2
        passes = net_test(middle.clip(min=0), rescues, n, budget, delta)
        low = np.where(undecided & passes, middle, low)
        high = np.where(undecided & ~passes, middle, high)
    return low


def net_test_size(n: int, budget: float, delta: float, max_rescue_rate: float = 1.0) -> float:
    """Return the worst-case probability that the net test passes when the added error equals the budget.

    The sum over the outcomes is exact. The worst case is searched on a grid of rescue rates.
    """
    allowed = net_harms_allowed(np.arange(n + 1), n, budget, delta)
    worst = 0.0
    for rate in min(max_rescue_rate, (1 - budget) / 2) * np.linspace(0, 1, 400) ** 3:
        reach = 8 * math.sqrt(n * rate) + 10  # outcomes further from the mean have a probability under 1e-12
        rescues = np.arange(max(0, int(n * rate - reach)), min(n, int(n * rate + reach)) + 1)
        rescues = rescues[allowed[rescues] >= 0]
        chance = special.bdtr(rescues, n, rate) - np.where(rescues, special.bdtr(rescues - 1, n, rate), 0)
        passing = special.bdtr(allowed[rescues], n - rescues, min(1, (rate + budget) / (1 - rate)))
        worst = max(worst, float(chance @ passing))
    return worst


def rows_needed(budget: float, delta: float) -> int:
    """Return the fewest calibration rows with which a cascade without any harm passes the harm test."""
    return math.ceil(math.log(delta) / math.log1p(-budget))


def least_budget(n: int, delta: float) -> float:
    """Return the smallest budget that `n` rows can certify, rounded up to two significant digits."""
    exact = 1 - delta ** (1 / n)
    digits = 1 - math.floor(math.log10(exact))
    return math.ceil(exact * 10**digits) / 10**digits
