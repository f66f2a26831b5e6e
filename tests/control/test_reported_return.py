"""A run's reported return is what a user's own loop gets, whatever the environment does."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv

from neuroevo import Graph, InputError, NeatDesigner, SparseNet
from neuroevo.control.environments import Environment, VectorEnvironment
from neuroevo.control.policy import InputScaling, Policy
from neuroevo.control.setup import SearchSetup
from neuroevo.control.task import GymTask
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.pipeline import control
from neuroevo.report.control import lines
from neuroevo.runs.export.policy import whole_graph


class Guess(gymnasium.Env):
    """It pays for an action that matches the sign of the observation, and ends after `length` steps."""

    def __init__(self, length=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = spaces.Discrete(2)
        self.length = length
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.episodes += 1
        self.shown = self.np_random.normal(size=1).astype(np.float32)
        return self.shown, {}

    def step(self, action):
        self.steps += 1
        reward = float(self.shown[0]) * (2 * action - 1)
        self.shown = self.np_random.normal(size=1).astype(np.float32)
        return self.shown, reward, False, self.steps == self.length, {}


def changed(change, **arguments):
    """An entry point for a `Guess` whose steps pass through `change(env, *result)`."""

    class Changed(Guess):
        def step(self, action):
            return change(self, *super().step(action))

    return lambda: Changed(**arguments)


def run(name, generations=2, checkpoints=None, population=6, **task):
    task = GymTask(**{"env": name, "validation_episodes": 4, "test_episodes": 6, "workers": 1} | task)
    setup = SearchSetup(
        environment=Environment.of(task),
        task=task,
        designer=NeatDesigner(),
        tuner=None,
        population=population,
        generations=generations,
        seed=0,
    )
    return control.run(setup, Progress(), checkpoints or Checkpoints(), Ranks())


def assert_replays(result, name):
    env, returns = gymnasium.make(name, disable_env_checker=True), []
    for seed in result.episodes["seed"]:
        observation, _ = env.reset(seed=seed)
        state, total, ended = None, 0.0, False
        while not ended:
            action, state = result.policy.act(observation, state)
            observation, reward, terminated, truncated, _ = env.step(action)
            total += np.sum(reward)
            ended = terminated or truncated
        returns.append(total)
    assert result.episodes["return"] == pytest.approx(returns)
    assert result.report["test"]["mean_return"] == pytest.approx(np.mean(returns))


def summary(result):
    return " ".join(lines(result.report))


@pytest.fixture(autouse=True)
def short_limits(monkeypatch):
    monkeypatch.setattr("neuroevo.control.environments.TIME_LIMIT", 10)
    monkeypatch.setattr("neuroevo.control.environments.LONGEST_EPISODE", 40)


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_running_statistics_are_refused_by_name_unless_they_are_frozen(register, wrapper):
    def make(update):
        env = wrapper(Guess())
        env.update_running_mean = update
        return wrappers.RecordEpisodeStatistics(env)

    with pytest.raises(InputError, match=wrapper.__name__):
        Environment.of(GymTask(env=register(entry_point=lambda: make(True))))
    name = register(entry_point=lambda: make(False))
    assert_replays(result := run(name), name)
    assert "Note" not in summary(result)


@pytest.mark.parametrize("after", [1, 6], ids=["seen by the probe", "seen only by the test"])
def test_state_that_outlasts_an_episode_is_named_and_the_return_still_replays(register, after):
    class Bonus(gymnasium.RewardWrapper):
        def reward(self, reward):
            return reward + max(self.unwrapped.episodes - after, 0)

    name = register(entry_point=lambda: Bonus(Guess()))
    assert_replays(result := run(name, generations=4), name)
    assert "keeps state" in summary(result) and "Bonus" in summary(result)


def test_instances_that_share_a_generator_are_tested_one_after_another(register):
    shared = {}

    class Global(Guess):
        def reset(self, *, seed=None, options=None):
            shared["rng"] = np.random.default_rng(seed)
            return super().reset(seed=seed)

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + shared["rng"].random(), *rest

    name = register(entry_point=Global)
    assert_replays(result := run(name), name)
    assert "does not repeat an episode" in summary(result)


def ends_at_a_mistake(env, observation, reward, terminated, truncated, info):
    return observation, 1.0, reward < -0.3, truncated, info


@pytest.mark.parametrize(
    "entry_point, searched, length",
    [
        (lambda: wrappers.RecordEpisodeStatistics(wrappers.TimeLimit(Guess(), 60)), 60, 60),
        (lambda: Guess(16), 16, 16),
        (changed(ends_at_a_mistake, length=30), None, 30),
    ],
    ids=["an inner TimeLimit", "its own counter", "a counter that only good nets reach"],
)
def test_an_environment_keeps_its_own_step_limit(register, entry_point, searched, length):
    name = register(entry_point=entry_point, max_episode_steps=None)
    assert_replays(result := run(name), name)
    assert max(result.episodes["steps"]) == length and "cut off" not in summary(result)
    assert searched is None or result.history[0]["environment_steps"] % searched == 0


@pytest.mark.parametrize(
    "change", [lambda env, *result: result, lambda env, *result: [result][env.steps > 20]]
)
def test_episodes_that_never_end_or_break_down_late_are_cut_off(register, change):
    result = run(register(entry_point=changed(change), max_episode_steps=None))
    assert result.episodes["steps"] == [10] * 6 and summary(result).count("cut off after 10 steps") == 1


def test_a_limit_above_an_inner_one_is_not_reported(register):
    result = run(register(entry_point=lambda: wrappers.TimeLimit(Guess(), 7)), max_episode_steps=9)
    assert result.report["task"]["max_episode_steps"] == 7 and "cannot be raised" in summary(result)


def test_values_may_come_as_scalars_or_as_arrays_of_one(register):
    def mixed(env, observation, reward, terminated, truncated, info):
        if reward > 0:
            return float(observation[0]), np.array([reward]), np.array([terminated]), truncated, info
        return observation, reward, terminated, truncated, info

    plain = run(register(entry_point=Guess))
    name = register(entry_point=changed(mixed))
    assert_replays(result := run(name), name)
    assert result.episodes == plain.episodes


class OldReset(Guess):
    def reset(self, *, seed=None, options=None):
        return np.tile(super().reset(seed=seed)[0], 2)  # it unpacks as a pair


class Seedless(Guess):
    def reset(self):
        return super().reset()


@pytest.mark.parametrize(
    "entry_point, message",
    [
        (OldReset, r"OldReset.reset returned array.*\(observation, info\)"),
        (Seedless, "Seedless.reset does not take seed"),
        (changed(lambda env, *result: result[:4]), "Changed.step returned .* five values"),
        (changed(lambda env, seen, _, *rest: (seen, None, *rest)), "step returned None as the reward"),
        (changed(lambda env, seen, _, *rest: (seen, [1, 2], *rest)), r"\[1, 2\] as the reward"),
        (changed(lambda env, _, *rest: ([1, 2], *rest)), r"step returned the observation \[1, 2\].*\(1,\)"),
    ],
)
def test_a_wrong_result_is_named_with_its_method(register, entry_point, message):
    with pytest.raises(InputError, match=message):
        run(register(entry_point=entry_point))


def test_an_observation_that_the_policy_would_refuse_gives_no_return(register):
    def late_nan(env, observation, *rest):
        return observation * (np.nan if env.np_random_seed % 5 == 4 else 1), *rest  # in test episodes

    with pytest.raises(InputError, match="not finite"):
        run(register(entry_point=changed(late_nan)))


class Windy(CartPoleVectorEnv):
    def step(self, action):
        self.state[1] += self.np_random.normal(0, 0.1, self.num_envs)
        return super().step(action)


def test_a_vector_environment_has_the_same_episodes_whoever_else_plays(register):
    name = register(entry_point=CartPoleEnv, vector_entry_point=Windy, max_episode_steps=50)
    vector, seen = VectorEnvironment(Environment.of(GymTask(env=name))), []
    for members in (1, 3):
        inputs = [vector.reset(members, range(5))]
        while len(inputs) < 20:  # the first member balances, while the others fall and are restarted
            pushes = inputs[-1][:, 2] + inputs[-1][:, 3]
            pushes[5:] = 1
            inputs.append(vector.step(np.c_[-pushes, pushes], None)[0])
        seen.append(np.array(inputs)[:, :5])
    np.testing.assert_array_equal(*seen)
    assert len(np.unique(seen[0][0])) == 20


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: wrappers.TransformReward(env, lambda reward: reward / 2),
        lambda env: wrappers.TransformObservation(env, lambda seen: seen * 100, env.observation_space),
    ],
)
def test_a_vector_environment_that_lacks_the_wrappers_is_not_used(register, wrap):
    result = run(register(entry_point=lambda: wrap(CartPoleEnv()), vector_entry_point=CartPoleVectorEnv))
    assert not result.report["search"]["vectorised"] and "differ from those" in summary(result)


@pytest.mark.parametrize("steps, episodes", [(700, None), (5000, None), (5000, 7)])
def test_the_budget_holds_and_validation_takes_a_fifth_at_most(register, steps, episodes):
    name = register(entry_point=Guess)
    result = run(name, None, steps=steps, episodes=episodes, validation_episodes=100)
    search = result.report["search"]
    training = sum(row["episodes"] * row["population_size"] * 5 for row in result.history)
    assert 0.9 * steps < search["environment_steps"] <= steps and search["stopped_by"] == "steps"
    assert search["environment_steps"] - training == search["validation_steps"] <= steps / 5


def test_a_search_that_an_earlier_version_left_unfinished_begins_again(register, tmp_path):
    name, checkpoints = register(entry_point=Guess), Checkpoints(tmp_path)
    whole = run(name, checkpoints=checkpoints)
    earlier = ("scaling", "vectorised", "mean_return", "sample", "notes")
    checkpoints.save("probe", {key: checkpoints.load("probe")[key] for key in earlier})
    checkpoints.save("search", {"search": {}})
    assert run(name, checkpoints=checkpoints).history == whole.history


def test_the_exported_net_keeps_the_small_changes_of_a_large_observation():
    box = {"kind": "box", "shape": [1], "dtype": "float32", "low": ["-1"], "high": ["1"]}
    scaling = InputScaling(np.float32([1e6]), np.float32([0.3]))
    policy = Policy(Graph.from_edges(1, 1, [0], [1], [1.0]), scaling, box, box)
    observations = np.float32([[1e6 - 0.125], [1e6 + 0.0625]])
    exported, _ = SparseNet(whole_graph(policy)[0]).step(observations)
    np.testing.assert_allclose(exported, np.tanh((observations - 1e6) / 0.3), rtol=1e-5)
