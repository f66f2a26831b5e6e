"""Two poles on a cart (Wieland), compiled by numba. Every method in fitness.py runs on this one simulator.

A state is x, x', the long pole's angle and its rate, and the short pole's. A net sees them over their usual
scales, and its output, held within -1 and 1, is the force in tens of newtons.
"""

import itertools
import math

import numba
import numpy as np

LIMIT_X = 2.4
LIMIT_ANGLE = math.radians(36)
SCALES = (4.8, 2.0, 0.52, 2.0, 0.52, 2.0)  # as in NEAT's and ESP's own experiments
WITH_VELOCITIES = np.arange(6)
WITHOUT_VELOCITIES = np.array([0, 2, 4])
SOLVED = 100_000  # a net that lasts this many actions solves the task
SHORT_RUN = 1000  # the actions of an episode without velocities
LAST = 100  # the damping fitness looks at this many final actions
# Taylor's series are right to 1e-15 wherever a pole stands, and quicker than the C library.
SINE, COSINE = (tuple((-1) ** k / math.factorial(2 * k + odd) for k in range(7, -1, -1)) for odd in (1, 0))
GENERAL = 200  # how many of the 625 STARTS a solution must last from
State = tuple[float, ...]
_failed = set()  # the fitnesses of nets that have failed, because a champion may stay for many generations


def start(degrees: float) -> State:
    """Return the state at rest, with the long pole tilted."""
    return (0.0, 0.0, math.radians(degrees), 0.0, 0.0, 0.0)


RANGES = (2.16, 1.35, math.radians(3.6), math.radians(8.6))
STARTS = [
    (*((2 * share - 1) * size for share, size in zip(shares, RANGES, strict=True)), 0.0, 0.0)
    for shares in itertools.product((0.05, 0.25, 0.5, 0.75, 0.95), repeat=4)
]


@numba.njit(inline="always")
def _series(terms, x):
    total = 0.0
    for term in terms:
        total = total * x + term
    return total


@numba.njit(inline="always")
def _pole(angle, rate, mass, length):
    sin, cos = angle * _series(SINE, angle * angle), _series(COSINE, angle * angle)
    pull = 2e-6 / (mass * length) * rate - 9.8 * sin
    force = mass * length * rate * rate * sin + 0.75 * mass * cos * pull
    return cos, pull, force, mass * (1 - 0.75 * cos * cos)


@numba.njit(inline="always")
def _slopes(s, force):
    cos1, pull1, force1, mass1 = _pole(s[2], s[3], 0.1, 0.5)
    cos2, pull2, force2, mass2 = _pole(s[4], s[5], 0.01, 0.05)
    friction = 5e-4 if s[1] > 0 else -5e-4 if s[1] < 0 else 0.0
    push = (force - friction + force1 + force2) / (1 + mass1 + mass2)
    return s[1], push, s[3], -1.5 * (push * cos1 + pull1), s[5], -15 * (push * cos2 + pull2)


@numba.njit(inline="always")
def _moved(s, d, h):
    return (
        s[0] + h * d[0],
        s[1] + h * d[1],
        s[2] + h * d[2],
        s[3] + h * d[3],
        s[4] + h * d[4],
        s[5] + h * d[5],
    )


@numba.njit(cache=True, fastmath={"contract"})
def advance(s, output):
    """Return the state after one action, by two Runge-Kutta steps, and whether the poles still stand."""
    force = 10.0 * (-1.0 if output < -1 else 1.0 if output > 1 else output)
    for _ in range(2):
        a = _slopes(s, force)
        b = _slopes(_moved(s, a, 0.005), force)
        c = _slopes(_moved(s, b, 0.005), force)
        d = _slopes(_moved(s, c, 0.01), force)
        s = _moved(s, _moved(_moved(a, d, 1.0), _moved(b, c, 1.0), 2.0), 0.01 / 6)
    return s, abs(s[0]) <= LIMIT_X and abs(s[2]) <= LIMIT_ANGLE and abs(s[4]) <= LIMIT_ANGLE


@numba.njit(cache=True)
def wobble(s):
    return abs(s[0]) + abs(s[1]) + abs(s[2]) + abs(s[3])


@numba.njit(cache=True)
def damping_fitness(actions, last_wobbles):
    """Gruau's fitness, from the actions that a net lasted and the sum of `wobble` over its last 100."""
    return 0.1 * actions / SHORT_RUN + (0.9 * 0.75 / last_wobbles if actions >= LAST else 0.0)


def passes(lasts, actions, fitness):
    """Run the further tests without velocities. `lasts(start, limit)` gives the actions that a net lasts."""
    if actions < SHORT_RUN or fitness in _failed:
        return False
    lasted = fell = 0
    while lasted < GENERAL and fell <= len(STARTS) - GENERAL:
        standing = lasts(STARTS[lasted + fell], SHORT_RUN) == SHORT_RUN
        lasted += standing
        fell += not standing
    if lasted == GENERAL and lasts(start(4.5), SOLVED) == SOLVED:
        return True
    _failed.add(fitness)
    return False
