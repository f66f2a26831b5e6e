"""An environment of your own: bring a drifting craft to rest at its dock. `docking.sh` evolves its pilot."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Docking(gymnasium.Env):
    def __init__(self, speedometer: bool = True) -> None:
        self.readings = ["metres", "metres_per_second"] if speedometer else ["metres"]
        self.observation_space = spaces.Dict(
            {name: spaces.Box(-np.inf, np.inf, ()) for name in self.readings}
        )
        self.action_space = spaces.Box(-2, 2, (1,))  # thrust

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform([-100, -5], [100, 5])
        return self.observation(), {}

    def step(self, action):
        self.state[1] += action[0]
        self.state[0] += self.state[1]
        return self.observation(), float(abs(self.state[0]) < 5) - abs(self.state[0]) / 100, False, False, {}

    def observation(self):
        return {name: np.array(self.state[at], np.float32) for at, name in enumerate(self.readings)}


gymnasium.register("Docking-v0", entry_point=Docking, max_episode_steps=50, reward_threshold=30)
