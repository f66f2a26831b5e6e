"""XOR, two poles, and two poles without velocities: evaluations and CPU seconds until each is solved.

python benchmarks/fitness.py --designers neat neat+mutation sane esp --tasks poles --peers

A designer is DESIGNER or DESIGNER+TUNER. The task `hidden` is two poles without velocities. `stepped` is
`poles` with a Python loop around `step`, in place of a compiled loop around `step_one`.
A run is given up after `--cap` evaluations. It then counts with what it had spent, which favours it.
"""

import time
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any, Literal

import numba
import numpy as np
import pandas as pd
import poles
import torch
from common import Seeds, main, show

import neuroevo
from neuroevo import step_one

XOR_X = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
XOR_Y = torch.tensor([0.0, 1, 1, 0])


@numba.njit
def episode(nets, member, s, seen, limit):
    """Return the actions that a net lasts from the state `s`, and its damping fitness."""
    x, y = np.empty(len(seen), np.float32), np.empty(1, np.float32)
    state = np.zeros(nets.n_state, np.float32)
    wobbles, actions = np.zeros(poles.LAST), 0
    while actions < limit:
        for place, variable in enumerate(seen):
            x[place] = s[variable] / poles.SCALES[variable]
        step_one(nets, member, x, state, y)
        s, standing = poles.advance(s, np.float64(y[0]))
        if not standing:
            break
        wobbles[actions % poles.LAST] = poles.wobble(s)
        actions += 1
    return actions, poles.damping_fitness(actions, wobbles.sum())


@numba.njit
def episodes(nets, size, s, seen, limit):
    """Play each net, and stop at one that solves the task. All nets still count as evaluations."""
    results = np.zeros((2, size))
    for member in range(size):
        results[0, member], results[1, member] = episode(nets, member, s, seen, limit)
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
    solved = poles.passes(
        lambda s, limit: episode(compiled, best, s, seen, limit)[0], actions[best], fitness[best]
    )
    return -fitness, solved


@numba.njit
def _advance_all(states, outputs, actions, action, x):
    """Advance the carts whose poles have stood until this action. Return whether any still stand."""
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


def solve(task: str, seed: int, cap: int, **settings: Any) -> tuple[int, float, bool]:
    """Return the evaluations, the CPU seconds and whether the task was solved."""
    n_inputs, recurrent, score = TASKS[task]
    begin, solved = time.process_time(), False
    search = neuroevo.Evolution(n_inputs, 1, recurrent=recurrent, seed=seed, **settings)
    while not solved and search.evaluations < cap:
        losses, solved = score(search.ask())
        search.tell(losses)
    return search.evaluations, time.process_time() - begin, solved


def compare(
    *,
    tasks: Sequence[Literal[*TASKS]] = tuple(TASKS),
    designers: Sequence[str] = ("neat",),
    peers: Sequence[Literal["example", "tuned"]] = ("example", "tuned"),
    seeds: Seeds = range(20),
    cap: int = 100_000,
) -> None:
    for task in tasks:
        methods = {}
        for name in designers:
            designer, _, tuner = name.partition("+")
            methods[name] = partial(solve, task, designer=designer, tuner=tuner or None)
        for name in () if task == "stepped" else peers:
            peer = import_module("neat_python")
            methods[f"neat-python, {name}"] = partial(peer.solve, task, tuned=name == "tuned")
        for method in methods.values():
            method(10**6, 1000)  # compiles
        # The methods take turns, so that a slow spell of the machine affects all of them.
        runs = [(name, *method(seed, cap)) for seed in seeds for name, method in methods.items()]
        table = pd.DataFrame(runs, columns=["method", "evaluations", "seconds", "solved"])
        figures = {"solved": "sum", "evaluations": ["mean", "median", "max"], "seconds": ["mean", "median"]}
        show(f"{task}, {len(seeds)} seeds", table.groupby("method", sort=False).agg(figures), decimals=4)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(compare)
