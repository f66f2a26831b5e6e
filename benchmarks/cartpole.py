"""Whole searches on CartPole-v1 against neat-python's: steps of live episodes for each CPU second.

Each runs twice: until its best net is confirmed to have a mean return of 475, and for a fixed number of
generations. neat-python has the settings of its own example, plays one episode for each genome in one
environment, and validates a generation's best genome if that lasted its episode, as far as it does not fail.
neuroevo has its defaults, and is also charged for its random episodes and for two test episodes.

    python benchmarks/cartpole.py
"""

import time
from contextlib import suppress

import gymnasium
import neat
import numpy as np
from common import parser_for
from control import timed_run
from neat_python import config_for

ENV, TARGET, LIMIT, VALIDATION = "CartPole-v1", 475, 500, 100


class SolvedError(Exception):
    pass


def own(seed: int, generations: int | None, overrides: list[str]) -> tuple[int, float]:
    fixed = [f"search.generations={generations}", "task.target_return=inf"] if generations else []
    report, seconds, _ = timed_run(ENV, seed, ["task.test_episodes=2", *fixed, *overrides])
    return report["search"]["environment_steps"], seconds


def peer(seed: int, generations: int | None, _: list[str]) -> tuple[int, float]:
    env, rng, steps = gymnasium.make(ENV, disable_env_checker=True), np.random.default_rng(seed), 0

    def episode(net: neat.nn.FeedForwardNetwork, seed: int) -> int:
        nonlocal steps
        (observation, _), length, ended = env.reset(seed=seed), 0, False
        while not ended:
            observation, _, fell, lasted, _ = env.step(int(net.activate(observation.tolist())[0] > 0.5))
            length, ended = length + 1, fell or lasted
        steps += length
        return length

    def evaluate(genomes: list, config: neat.Config) -> None:
        shared = int(rng.integers(2**31))
        for _, genome in genomes:
            genome.fitness = episode(neat.nn.FeedForwardNetwork.create(genome, config), shared)
        best = max((genome for _, genome in genomes), key=lambda genome: genome.fitness)
        if generations is None and best.fitness == LIMIT:
            net, lost = neat.nn.FeedForwardNetwork.create(best, config), 0
            for one in rng.integers(2**31, size=VALIDATION).tolist():
                if (lost := lost + LIMIT - episode(net, one)) > VALIDATION * (LIMIT - TARGET):
                    return
            raise SolvedError

    config, start = config_for(4, False, {}), time.process_time()
    with suppress(SolvedError):
        neat.Population(config, seed=seed).run(evaluate, generations or 1000)
    return steps, time.process_time() - start


def main() -> None:
    parser = parser_for(__doc__, seeds=20, data=False)
    parser.add_argument("--generations", type=int, default=20)
    options = parser.parse_args()
    own(0, 1, [])  # imports and compiles
    for title, generations in (
        ("until solved", None),
        (f"{options.generations} generations", options.generations),
    ):
        runs = np.array(
            [[arm(seed, generations, options.set) for arm in (own, peer)] for seed in options.seeds]
        )
        steps, seconds = runs.mean(0).T
        for name, count, took in zip(("neuroevo", "neat-python"), steps, seconds, strict=True):
            print(f"{title}: {name:11} {count:10,.0f} steps in {took:.2f} s, {count / took:10,.0f} a second")
        rates = steps / seconds
        print(
            f"{title}: {rates[0] / rates[1]:.1f}x the steps a second (means of {len(runs)} seeds; target 30x)"
        )


if __name__ == "__main__":
    main()
