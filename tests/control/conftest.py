from copy import deepcopy

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces


class Echo(gymnasium.Env):
    """It shows a random observation, checks the action, and pays what `pay` makes of the two."""

    def __init__(self, observations, actions, pay):
        self.observation_space, self.action_space, self.pay = deepcopy(observations), actions, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.shown = [self.observation_space.sample()]
        return self.shown[-1], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = float(self.pay(self.shown, action))
        self.shown.append(self.observation_space.sample())
        return self.shown[-1], reward, False, False, {}


@pytest.fixture
def register():
    """Registers an `Echo`, or another entry point, and gives its id."""

    def registered(observations=None, actions=None, pay=lambda shown, action: 0.0, **spec):
        observations = spaces.Box(-1, 1, (2,), np.float32) if observations is None else observations
        actions = spaces.Discrete(2) if actions is None else actions
        spec = {"entry_point": lambda: Echo(observations, actions, pay), "max_episode_steps": 5} | spec
        gymnasium.registry.pop("Own-v0", None)
        gymnasium.register("Own-v0", **spec)
        return "Own-v0"

    yield registered
    gymnasium.registry.pop("Own-v0", None)
