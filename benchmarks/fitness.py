"""XOR, two poles, and two poles without velocities: evaluations and CPU seconds until each is solved.

python benchmarks/fitness.py --designers neat neat+mutation sane esp --tasks poles --peers

The task `hidden` is that without velocities. `stepped` is `poles` with a Python loop around `step`, in place
of a loop compiled around `step_one`. A run that is given up counts with what it had spent, in its favour.
"""

import argparse
import time
from functools import partial
from importlib import import_module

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


def xor(nets):
    errors = nets(XOR_X)[..., 0] - XOR_Y
    return errors.square().sum(1), bool(errors.abs().amax(1).min() < 0.5)


def with_velocities(nets):
    actions, _ = episodes(nets.compiled(), len(nets), poles.start(1), poles.WITH_VELOCITIES, poles.SOLVED)
    return -actions, actions.max() == poles.SOLVED


def without_velocities(nets):
    """As published, only each generation's fittest net takes the two further tests."""
    compiled, seen = nets.compiled(), poles.WITHOUT_VELOCITIES
    actions, fitness = episodes(compiled, len(nets), poles.start(4.5), seen, poles.SHORT_RUN)
    best = fitness.argmax()
    return -fitness, poles.passes(
        lambda s, most: episode(compiled, best, s, seen, most)[0], actions[best], fitness[best]
    )


@numba.njit
def _advance_all(states, outputs, actions, action, x):
    """For the nets whose poles have stood until this action. It says whether any still do."""
    for member in np.flatnonzero(actions == action):
        a, b, c, d, e, f = states[member]
        s, standing = poles.advance((a, b, c, d, e, f), np.float64(outputs[member, 0, 0]))
        actions[member] += standing
        for place in range(6):
            states[member, place], x[member, 0, place] = s[place], s[place] / poles.SCALES[place]
    return actions.max() > action


def stepped_from_python(nets):
    states, actions = np.tile(poles.start(1), (len(nets), 1)), np.zeros(len(nets), int)
    x, state = (states / poles.SCALES).astype(np.float32)[:, None], None
    for action in range(poles.SOLVED):
        y, state = nets.step(x, state)
        if not _advance_all(states, y, actions, action, x):
            break
    return -actions, actions.max() == poles.SOLVED


# Inputs, whether the nets are recurrent, and a function from nets to their losses and whether one solves it.
TASKS = {
    "xor": (2, False, xor),
    "poles": (6, False, with_velocities),
    "hidden": (3, True, without_velocities),
    "stepped": (6, False, stepped_from_python),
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
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--designers", nargs="+", default=["neat"], metavar="DESIGNER[+TUNER]")
    parser.add_argument("--peers", nargs="*", default=["example", "tuned"], choices=["example", "tuned"])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--cap", type=int, default=100_000, help="evaluations after which a run is given up")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for task in options.tasks:
        methods = {}
        for name in options.designers:
            designer, _, tuner = name.partition("+")
            methods[name] = partial(solve, task, designer=designer, tuner=tuner or None)
        for name in options.peers * (task != "stepped"):
            methods[f"neat-python, {name}"] = partial(
                import_module("neat_python").solve, task, tuned=name == "tuned"
            )
        for method in methods.values():
            method(10**6, 1000)  # compiles
        # The methods take turns, so that a slow spell of the machine falls on all of them.
        seeds = range(options.first_seed, options.first_seed + options.seeds)
        runs = np.array([[method(seed, options.cap) for method in methods.values()] for seed in seeds])
        for name, (counts, seconds, solved) in zip(methods, runs.transpose(1, 2, 0), strict=True):
            print(
                f"{task:7} {name:20} solved {solved.sum():.0f} of {len(solved)}; evaluations: mean "
                f"{counts.mean():,.0f}, median {np.median(counts):,.0f}, most {counts.max():,.0f}; "
                f"seconds: mean {seconds.mean():.4f}, median {np.median(seconds):.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
