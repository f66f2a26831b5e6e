"""XOR, two poles, and two poles without velocities: evaluations and CPU seconds until each is solved.

python benchmarks/fitness.py --designers neat sane esp --tasks poles
"""

import argparse
import time

import numba
import numpy as np
import poles
import torch

import neuroevo
from neuroevo import step_one

XOR_X, XOR_Y = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]), torch.tensor([0.0, 1, 1, 0])


@numba.njit
def episode(nets, member, s, seen, most):
    """The actions that a net lasts, and its damping fitness."""
    x, y, state = np.empty(len(seen), np.float32), np.empty(1, np.float32), np.zeros(nets.n_state, np.float32)
    wobbles, actions = np.zeros(poles.LAST), 0
    while actions < most:
        for place, one in enumerate(seen):
            x[place] = s[one] / poles.SCALES[one]
        step_one(nets, member, x, state, y)
        s, standing = poles.advance(s, np.float64(y[0]))
        if not standing:
            break
        wobbles[actions % poles.LAST] = poles.wobble(s)
        actions += 1
    return actions, poles.damping_fitness(actions, wobbles.sum())


@numba.njit
def episodes(nets, size, s, seen, most):
    """It stops at a net that has solved the task, though all count as evaluations."""
    results = np.zeros((2, size))
    for member in range(size):
        results[0, member], results[1, member] = episode(nets, member, s, seen, most)
        if results[0, member] == poles.SOLVED:
            break
    return results


@numba.njit
def generalises(nets, member, starts):
    lasted = 0
    for s in starts:
        begin = (s[0], s[1], s[2], s[3], s[4], s[5])
        lasted += (
            episode(nets, member, begin, poles.WITHOUT_VELOCITIES, poles.SHORT_RUN)[0] == poles.SHORT_RUN
        )
        if lasted == poles.GENERAL:
            return True
    return False


def xor(nets):
    errors = nets(XOR_X)[..., 0] - XOR_Y
    return errors.square().sum(1), bool(errors.abs().amax(1).min() < 0.5)


def with_velocities(nets):
    actions, _ = episodes(nets.compiled(), len(nets), poles.start(1), poles.WITH_VELOCITIES, poles.SOLVED)
    return -actions, actions.max() == poles.SOLVED


def without_velocities(nets, starts=np.array(poles.STARTS)):  # noqa: B008
    """As published, only each generation's fittest net takes the two further tests."""
    compiled, task = nets.compiled(), (poles.start(4.5), poles.WITHOUT_VELOCITIES)
    actions, fitness = episodes(compiled, len(nets), *task, poles.SHORT_RUN)
    best = fitness.argmax()
    general = actions[best] == poles.SHORT_RUN and generalises(compiled, best, starts)
    return -fitness, general and episode(compiled, best, *task, poles.SOLVED)[0] == poles.SOLVED


# Inputs, whether the nets are recurrent, and a function from nets to their losses and whether one solves it.
TASKS = {
    "xor": (2, False, xor),
    "poles": (6, False, with_velocities),
    "hidden": (3, True, without_velocities),
}


def solve(task, seed, cap, **settings):
    """Evaluations, CPU seconds, and whether it was solved."""
    (n_inputs, recurrent, score), begin, solved = TASKS[task], time.process_time(), False
    search = neuroevo.Evolution(n_inputs, 1, recurrent=recurrent, seed=seed, **settings)
    while not solved and search.evaluations < cap:
        losses, solved = score(search.ask())
        search.tell(losses)
    return search.evaluations, time.process_time() - begin, solved


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--designers", nargs="+", default=["neat"])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--cap", type=int, default=100_000, help="evaluations after which a run is given up")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for task in options.tasks:
        for designer in options.designers:
            solve(task, 0, 1, designer=designer)  # compiles
            seeds = range(options.first_seed, options.first_seed + options.seeds)
            counts, seconds, solved = np.array(
                [solve(task, seed, options.cap, designer=designer) for seed in seeds]
            ).T
            print(
                f"{task:7} {designer:10} solved {solved.sum():.0f} of {len(solved)}; evaluations: mean "
                f"{counts.mean():,.0f}, median {np.median(counts):,.0f}; seconds: mean {seconds.mean():.3f}"
            )


if __name__ == "__main__":
    main()
