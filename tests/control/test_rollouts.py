from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv

from neuroevo.control import rollouts
from neuroevo.control.champion import PolicyChampion
from neuroevo.control.environments import Environment
from neuroevo.control.playing import Played, play_nets
from neuroevo.control.policy import InputScaling
from neuroevo.control.probe import episode_seeds, probe
from neuroevo.control.rollouts import Rollouts
from neuroevo.control.task import GymTask
from neuroevo.core.ranks import Ranks
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph

UNSCALED = InputScaling(np.zeros(4, np.float32), np.ones(4, np.float32))
GAINS = np.float32([[0, 0, 1, 0], [0, 0, 1, 1], [1, 0, 0, 0], [0, 0, 1, 0]])
PUSHERS = GraphBatch.of(Graph.from_edges(4, 2, range(4), [5] * 4, gains) for gains in GAINS)


def opened(name="CartPole-v1", workers=1, **settings):
    return closing(Rollouts(Environment.of(GymTask(env=name, **settings)), Ranks(), workers))


def plain_return(gains, seed, start=None):
    env, total, ended = gymnasium.make("CartPole-v1", max_episode_steps=60), 0, False
    observation, _ = env.reset(seed=seed)
    if start is not None:
        env.unwrapped.state = observation = start
    while not ended:
        observation, reward, terminated, truncated, _ = env.step(int(observation @ gains > 0))
        total, ended = total + reward, terminated or truncated
    return total


@pytest.mark.parametrize("instances, workers", [(64, 1), (2, 1), (5, 2)])
def test_instances_give_the_returns_of_a_plain_loop_however_they_are_shared(instances, workers, monkeypatch):
    monkeypatch.setattr(rollouts, "MAX_INSTANCES", instances)
    monkeypatch.setattr(rollouts, "SECONDS_BEFORE_WORKERS", 0)
    with opened(workers=workers, max_episode_steps=60) as player:
        played = player.on_instances(UNSCALED, PUSHERS, [7, 8, 9])
    expected = [[plain_return(gains, seed) for seed in (7, 8, 9)] for gains in GAINS]
    assert played.returns.tolist() == played.lengths.tolist() == expected


def test_a_vector_environment_gives_all_members_the_same_episodes_and_counts_none_twice():
    with opened(max_episode_steps=60) as player:
        starts = player.vector.reset(len(GAINS), [1, 2, 3])[:3]
        played = play_nets(player.vector, UNSCALED, PUSHERS, [1, 2, 3])
    assert len(np.unique(starts)) == starts.size
    assert played.returns.tolist() == [[plain_return(gains, 0, start) for start in starts] for gains in GAINS]


def test_a_vector_environment_whose_episodes_cannot_be_shared_gives_way_to_instances(register):
    class Unseeded(CartPoleVectorEnv):
        def reset(self, **_):
            return super().reset(seed=5)

    for vector, usable in ((CartPoleVectorEnv, True), (Unseeded, False)):
        with opened(register(entry_point=CartPoleEnv, vector_entry_point=vector)) as player:
            found = probe(player, 0)
        assert (found.vectorised, not found.notes) == (usable, usable)


def test_inputs_are_scaled_whatever_their_units_and_categories_are_not(register):
    box = spaces.Box(np.float32([1000, -1e-3, 7]), np.float32([3000, 1e-3, 7]))
    with opened(register(spaces.Tuple([box, spaces.Discrete(2)]))) as player:
        sample = (found := probe(player, 0)).sample
    assert sample[:, 0].mean() == pytest.approx(0, abs=1e-4) and found.scaling.centre[1] == 0
    assert np.square(sample[:, :3]).mean(0) == pytest.approx([1, 1, 0], abs=1e-4)
    assert set(sample[:, 3:].flat) == {0, 1}


def test_an_environment_that_ignores_its_seed_or_never_ends_is_noted(register, monkeypatch):
    monkeypatch.setattr("neuroevo.control.environments.TIME_LIMIT", 7)
    monkeypatch.setattr("neuroevo.control.environments.LONGEST_EPISODE", 20)
    noise = np.random.default_rng(0)
    with opened(register(pay=lambda *_: noise.random(), max_episode_steps=None)) as player:
        unseeded, endless = probe(player, 0).notes
    assert "does not repeat an episode" in unseeded and "cut off after 7 steps" in endless


def test_no_seed_serves_two_purposes():
    seeds = [episode_seeds(0, purpose, 50_000) for purpose in ("probe", "training", "validation", "test")]
    assert len(set().union(*seeds)) == 200_000


def challenged(levels, target, returns_of):
    """Nets are known by their bias."""

    def player(graphs, seeds):
        return Played(
            returns := np.array([returns_of(level, seeds) for level in graphs.bias]), np.ones_like(returns)
        )

    champion = PolicyChampion(player, 0, 100, target, in_rounds=True)
    for generation, biases in enumerate(levels):
        graphs = GraphBatch.of(Graph.from_edges(1, 1, [], [], [], bias=[bias]) for bias in biases)
        champion.challenge(graphs, generation)
    return champion


def test_the_champion_has_the_best_mean_and_a_poor_net_drops_out_early():
    rng = np.random.default_rng(0)
    champion = challenged([[3], [0], [1, 5, 4]], 5, lambda level, seeds: rng.normal(level, size=len(seeds)))
    assert (champion.generation, champion.member.bias[0], champion.steps) == (2, 5, 100 + 10 + 10 + 2 * 100)
    assert not champion.solved


@pytest.mark.parametrize("allowance, steps", [(350, 100), (1000, 400)])
def test_a_champion_is_confirmed_only_within_the_allowance(allowance, steps):
    def player(graphs, seeds):
        return Played(np.ones((1, len(seeds))), np.ones((1, len(seeds))))

    champion = PolicyChampion(player, 0, 100, 1, in_rounds=False)
    champion.challenge(PUSHERS.take(np.array([0])), 1, allowance)
    assert (champion.steps, champion.solved) == (steps, steps == 400)


def test_a_net_that_suits_only_the_validation_episodes_has_not_solved_the_task():
    known = episode_seeds(0, "validation", 100)

    def returns_of(level, seeds):
        return [1.0 if seed in known else level for seed in seeds]

    assert not challenged([[0]], 1, returns_of).solved and challenged([[0], [1]], 1, returns_of).solved
