"""Archives and fronts: a deceptive maze beside pyribs, and a front beside its true shape.

The mazes are the two of Lehman and Stanley (2011). A robot with six rangefinders and four goal sensors has
400 steps to come within 5 units of the goal. Its loss is its final distance from the goal, and its measures
are its final position. pyribs evolves the weights of one layer of 8 tanh nodes, and is told the maze's
bounds.
"""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numba
import numpy as np
import pandas as pd
import torch
from common import Seeds, main, show

from neuroevo import Evolution, Graph, GraphBatch, PopulationNet, step_one

# The start, the goal, and the two ends of each wall.
# fmt: off
MAZES = {
    "hard": ((36, 184), (31, 20), [
        (41, 5, 3, 8), (3, 8, 4, 49), (4, 49, 57, 53), (4, 49, 7, 202), (7, 202, 195, 198), (195, 198, 186,
        8), (186, 8, 39, 5), (56, 54, 56, 157), (57, 106, 158, 162), (77, 201, 108, 164), (6, 80, 33, 121),
        (192, 146, 87, 91), (56, 55, 133, 30),
    ]),
    "medium": ((30, 22), (270, 100), [
        (293, 7, 289, 130), (289, 130, 6, 134), (6, 134, 8, 5), (8, 5, 292, 7), (241, 130, 58, 65),
        (114, 7, 73, 42), (130, 91, 107, 46), (196, 8, 139, 51), (219, 122, 182, 63), (267, 9, 214, 63),
        (271, 129, 237, 88),
    ]),
}
# fmt: on
RANGEFINDERS = np.radians([-90, -45, 0, 45, 90, 180])
RANGE = 100
RADIUS = 8
REACHED = 5
N_INPUTS = 10
HIDDEN = 8
BATCH = 32


@numba.njit(fastmath=True)
def _sense(walls, x, y, heading, goal, inputs):
    for index, angle in enumerate(RANGEFINDERS):
        dx, dy = math.cos(heading + angle), math.sin(heading + angle)
        nearest = float(RANGE)
        for wall in range(len(walls)):
            ax, ay = walls[wall, 0] - x, walls[wall, 1] - y
            wx, wy = walls[wall, 2] - walls[wall, 0], walls[wall, 3] - walls[wall, 1]
            cross = dx * wy - dy * wx
            if abs(cross) > 1e-9:
                along_ray, along_wall = (ax * wy - ay * wx) / cross, (ax * dy - ay * dx) / cross
                if 0 <= along_ray < nearest and 0 <= along_wall <= 1:
                    nearest = along_ray
        inputs[index] = nearest / RANGE
    bearing = math.atan2(goal[1] - y, goal[0] - x) - heading + math.pi / 4
    inputs[6:] = 0
    inputs[6 + int(bearing % (2 * math.pi) / (math.pi / 2)) % 4] = 1


@numba.njit(fastmath=True)
def _is_blocked(walls, x, y):
    for wall in range(len(walls)):
        ax, ay = x - walls[wall, 0], y - walls[wall, 1]
        wx, wy = walls[wall, 2] - walls[wall, 0], walls[wall, 3] - walls[wall, 1]
        along = min(max((ax * wx + ay * wy) / (wx * wx + wy * wy), 0.0), 1.0)
        if (ax - along * wx) ** 2 + (ay - along * wy) ** 2 < RADIUS**2:
            return True
    return False


@numba.njit
def _final_positions(nets, count, start, goal, walls):
    """The outputs set the robot's speed and its rate of turning. A wall stops it."""
    positions = np.empty((count, 2))
    inputs, outputs = np.empty(N_INPUTS, np.float32), np.empty(2, np.float32)
    for member in range(count):
        x, y, heading = float(start[0]), float(start[1]), 0.0
        state = np.zeros(nets.n_state, np.float32)
        for _ in range(400):
            _sense(walls, x, y, heading, goal, inputs)
            step_one(nets, member, inputs, state, outputs)
            heading += 0.2 * math.tanh(outputs[1])
            speed = 3 * math.tanh(outputs[0])
            next_x, next_y = x + speed * math.cos(heading), y + speed * math.sin(heading)
            if not _is_blocked(walls, next_x, next_y):
                x, y = next_x, next_y
            if math.hypot(x - goal[0], y - goal[1]) < REACHED:
                break
        positions[member] = x, y
    return positions


def drive(maze: str, nets: PopulationNet) -> tuple[np.ndarray, np.ndarray]:
    """Return each robot's final distance from the goal, and its final position."""
    start, goal, walls = MAZES[maze]
    positions = _final_positions(nets.compiled(), len(nets), start, goal, np.array(walls, float))
    return np.linalg.norm(positions - goal, axis=1), positions


def ours(maze: str, seed: int, with_measures: bool) -> Callable[[], np.ndarray]:
    search = Evolution(N_INPUTS, 2, seed=seed)

    def generation() -> np.ndarray:
        losses, positions = drive(maze, search.ask())
        search.tell(losses, positions if with_measures else None)
        return losses

    return generation


def map_elites(maze: str, seed: int, sigma: float, line: float) -> Callable[[], np.ndarray]:
    from ribs.archives import GridArchive
    from ribs.emitters import IsoLineEmitter
    from ribs.schedulers import Scheduler

    inputs, outputs, hidden = np.split(np.arange(N_INPUTS + 2 + HIDDEN), [N_INPUTS, N_INPUTS + 2])
    pairs = [(a, b) for a in inputs for b in hidden] + [(a, b) for a in hidden for b in outputs]
    layer = Graph.from_edges(N_INPUTS, 2, *zip(*pairs, strict=True), np.zeros(len(pairs)), "tanh")
    size = len(layer.vector)
    ranges = [(0, high) for high in np.reshape(MAZES[maze][2], (-1, 2)).max(0)]
    archive = GridArchive(solution_dim=size, dims=(25, 25), ranges=ranges, seed=seed)
    first = np.random.default_rng(seed).standard_normal((BATCH, size))
    emitter = IsoLineEmitter(
        archive, iso_sigma=sigma, line_sigma=line, initial_solutions=first, batch_size=BATCH, seed=seed
    )
    scheduler = Scheduler(archive, [emitter])
    nets = PopulationNet([layer] * BATCH)

    def generation() -> np.ndarray:
        graphs = GraphBatch.of(map(layer.with_vector, scheduler.ask()))
        losses, positions = drive(maze, nets.with_graphs(graphs))
        scheduler.tell(-losses, positions)
        return losses

    return generation


METHODS = {
    "archive": partial(ours, with_measures=True),
    "objective alone": partial(ours, with_measures=False),
    **{f"pyribs, sigma {sigma}": partial(map_elites, sigma=sigma, line=0.2) for sigma in (0.1, 0.3, 1.0)},
}


def maze(
    *,
    mazes: Sequence[Literal[*MAZES]] = tuple(MAZES),
    methods: Sequence[Literal[*METHODS]] = tuple(METHODS),
    seeds: Seeds = range(15),
    cap: int = 20_000,
) -> None:
    """Count the evaluations until a robot reaches the goal. A run that reaches `--cap` counts as that."""

    def solve(generation: Callable[[], np.ndarray]) -> dict[str, float]:
        evaluations, solved, start = 0, False, time.process_time()
        while not solved and evaluations < cap:
            losses = generation()
            evaluations += len(losses)
            solved = losses.min() < REACHED
        return {"solved": solved, "evaluations": evaluations, "seconds": time.process_time() - start}

    for name in mazes:
        for method in methods:
            METHODS[method](name, 0)()  # compiles
        runs = [
            {"method": method} | solve(METHODS[method](name, seed)) for seed in seeds for method in methods
        ]
        figures = {"solved": "sum", "evaluations": ["median", "max"], "seconds": "median"}
        show(
            f"The {name} maze, {len(seeds)} seeds",
            pd.DataFrame(runs).groupby("method", sort=False).agg(figures),
        )


def front(*, seeds: Seeds = range(5), evaluations: int = 10_000) -> None:
    """Fit two conflicting targets at once, and compare the front's hypervolume with that of the true front.

    The losses are the mean squared errors from two functions. The best outputs lie between the two, so with d
    as their mean squared difference, the true front is sqrt(loss 1) + sqrt(loss 2) = sqrt(d).
    """
    x = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
    targets = torch.stack([x[:, 0] - x[:, 1].abs(), x[:, 2].tanh() + x[:, 1]], 1)
    distance = float(targets.diff().square().mean())
    shares = {}
    for seed in seeds:
        layer = torch.nn.Sequential(torch.nn.Linear(3, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
        shares[seed] = {}
        for name, search in {
            "sparse": Evolution(3, 1, seed=seed),
            "module": Evolution.from_module(layer, seed=seed),
        }.items():
            while search.evaluations < evaluations:
                search.tell((search.ask()(x) - targets).square().mean(1))
            first, second = np.minimum(search.front.losses / distance, 1).T
            shares[seed][name] = np.diff(first, append=1) @ (1 - second) / (5 / 6)
    show("The share of the true front's hypervolume", shares, decimals=3)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(maze, front)
