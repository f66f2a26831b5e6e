"""Policies for Gymnasium environments. Each run is made in this process, with no run folder."""

import itertools
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, Literal

import ars
import gymnasium
import numpy as np
import pandas as pd
from common import Overrides, Seeds, main, show

from neuroevo import GraphBatch
from neuroevo.cli.config import composed
from neuroevo.cli.control import prepared
from neuroevo.control.playing import Played
from neuroevo.control.probe import EPISODES, TWINS, episode_seeds, probe
from neuroevo.control.rollouts import Rollouts
from neuroevo.control.search import PolicySearch
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.pipeline import control

CARTPOLE = "CartPole-v1"
TARGET = 475
EPISODE_LIMIT = 500
VALIDATION_EPISODES = 100
TESTS = 20


def timed_run(env: str, seed: int, overrides: Overrides) -> dict[str, Any]:
    """Evolve a policy. The times run from the first random episode to the last test episode."""
    overrides = ["task=gym", f"task.env={env}", f"seed={seed}", *overrides]
    job = prepared(composed(overrides), overrides)
    cpu, wall = time.process_time(), time.perf_counter()
    report = control.run(job, Progress(), Checkpoints(), Ranks()).report
    return {
        "return": report["test"]["mean_return"],
        "target": report["test"]["target_return"],
        "steps": report["search"]["environment_steps"],
        "generations": report["search"]["generations"],
        "edges": report["net"]["edges"],
        "CPU seconds": time.process_time() - cpu,
        "wall seconds": time.perf_counter() - wall,
    }


def returns(
    envs: Sequence[str], *, seeds: Seeds = range(3), workers: int = 1, overrides: Overrides = ()
) -> None:
    """Run `task=gym` with its defaults, and show the mean return on 100 fresh episodes.

    The CPU seconds are those of this process, so with several workers read the wall seconds.
    """
    for env in envs:
        show(env, {seed: timed_run(env, seed, [f"task.workers={workers}", *overrides]) for seed in seeds})


def within(env: str, seed: int, steps: int, overrides: Overrides) -> dict[str, Any]:
    """Search within `steps` in all, and test the champion, and the one that it had after half of them."""
    overrides = ["task=gym", f"task.env={env}", f"seed={seed}", "task.target_return=inf", *overrides]
    setup = prepared(composed(overrides), overrides)
    start = time.process_time()
    with closing(Rollouts(setup.environment, Ranks(), 1)) as rollouts:
        found = probe(rollouts, seed)
        probe_steps = round((TWINS + 1) * EPISODES * found.mean_length)
        setup.task.steps = steps - probe_steps

        def player(members: GraphBatch, seeds: Sequence[int], noise: Any = None) -> Played:
            return rollouts.on_instances(found.scaling, members, seeds, found.time_limit, noise)

        search = PolicySearch(setup, player, found)
        while search.progress < 1:
            search.step()
            if probe_steps + search.environment_steps <= steps / 2:
                halfway = search.champion.member
        champions = GraphBatch.of([search.champion.member, halfway])
        seconds = time.process_time() - start
        last, half = player(champions, episode_seeds(seed, "test", TESTS)).returns.mean(1)
    figures = {"return": last, "at half": half, "steps": probe_steps + search.environment_steps}
    return figures | {"edges": champions.macs[0], "CPU seconds": seconds, "lineage": search.champion_lineage}


def locomotion(
    *,
    envs: Sequence[str] = tuple(ars.TUNED),
    methods: Sequence[Literal["neuroevo", "ars", "ars-paired"]] = ("neuroevo", "ars", "ars-paired"),
    seeds: Seeds = range(5),
    steps: int = 1_000_000,
    overrides: Overrides = (),
) -> None:
    """Compare the default with ARS after the same number of steps, on the same 20 test episodes.

    The steps of neuroevo's probe and validation count too. It does not stop at the environment's target.
    """
    arms = {
        "neuroevo": lambda env, seed: within(env, seed, steps, overrides),
        "ars": lambda env, seed: ars.run(env, seed, steps, episode_seeds(seed, "test", TESTS), paired=False),
        "ars-paired": lambda env, seed: ars.run(
            env, seed, steps, episode_seeds(seed, "test", TESTS), paired=True
        ),
    }
    for env, method in itertools.product(envs, methods):
        table = pd.DataFrame([arms[method](env, seed) for seed in seeds], list(seeds))
        table.loc["median"] = table.median(numeric_only=True)
        show(f"{env}, {method}", table)


class SolvedError(Exception):
    """Raised to stop neat-python's loop."""


def peer_run(seed: int, generations: int | None) -> dict[str, float]:
    """Run neat-python on CartPole for `generations`, or with None until it has solved the task."""
    import neat
    from neat_python import config_for

    env = gymnasium.make(CARTPOLE, disable_env_checker=True)
    rng = np.random.default_rng(seed)
    steps = 0

    def episode(net: neat.nn.FeedForwardNetwork, seed: int) -> int:
        nonlocal steps
        observation, _ = env.reset(seed=seed)
        length, ended = 0, False
        while not ended:
            observation, _, fell, lasted, _ = env.step(int(net.activate(observation.tolist())[0] > 0.5))
            length += 1
            ended = fell or lasted
        steps += length
        return length

    def evaluate(genomes: list, config: neat.Config) -> None:
        shared_seed = int(rng.integers(2**31))
        for _, genome in genomes:
            genome.fitness = episode(neat.nn.FeedForwardNetwork.create(genome, config), shared_seed)
        best = max((genome for _, genome in genomes), key=lambda genome: genome.fitness)
        if generations is None and best.fitness == EPISODE_LIMIT:
            net, lost = neat.nn.FeedForwardNetwork.create(best, config), 0
            for episode_seed in rng.integers(2**31, size=VALIDATION_EPISODES).tolist():
                lost += EPISODE_LIMIT - episode(net, episode_seed)
                if lost > VALIDATION_EPISODES * (EPISODE_LIMIT - TARGET):
                    return
            raise SolvedError

    config = config_for(4, 1, feed_forward=True)
    start = time.process_time()
    with suppress(SolvedError):
        neat.Population(config, seed=seed).run(evaluate, generations or 1000)
    return {"steps": steps, "CPU seconds": time.process_time() - start}


def cartpole(*, seeds: Seeds = range(20), generations: int = 20, overrides: Overrides = ()) -> None:
    """Compare whole searches on CartPole with neat-python's, in steps of live episodes a CPU second.

    Each runs twice: until its best net has a confirmed mean return of 475, and for `--generations`.
    neat-python has the settings of its own example, and plays one episode for each genome. If the best genome
    lasted its episode, it is validated until it passes or can no longer pass.
    neuroevo has its defaults, and is also charged for its random episodes and for two test episodes.
    """

    def our_run(seed: int, limit: int | None) -> dict[str, Any]:
        fixed = [f"search.generations={limit}", "task.target_return=inf"] if limit else []
        return timed_run(CARTPOLE, seed, ["task.test_episodes=2", *fixed, *overrides])

    our_run(0, 1)  # imports and compiles
    arms = {"neuroevo": our_run, "neat-python": peer_run}
    for title, limit in {"Until solved": None, f"{generations} generations": generations}.items():
        runs = pd.DataFrame({"arm": name} | run(seed, limit) for seed in seeds for name, run in arms.items())
        table = runs.groupby("arm")[["steps", "CPU seconds"]].mean()
        table["steps a second"] = rates = table["steps"] / table["CPU seconds"]
        show(f"{title}, means over the seeds: {rates['neuroevo'] / rates['neat-python']:.1f}x", table)


if __name__ == "__main__":
    main(returns, locomotion, cartpole)
