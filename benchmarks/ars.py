"""The rival in locomotion: augmented random search, V2-t (Mania, Guy and Recht, 2018).

It has the settings that its authors tuned for each task, and like them trains without the bonus for staying
alive. All its steps go to training, and its last policy is tested on the true reward.

The `paired` variant is often stronger within a million steps. Both sides of a direction play the same
episode, and Walker2d and Ant take Hopper's settings, because their own were tuned for far longer runs.
"""

import time
from typing import NamedTuple

import gymnasium
import numpy as np


class Tuning(NamedTuple):
    step_size: float
    noise: float
    directions: int
    kept: int
    alive_bonus: float


TUNED = {
    "Hopper-v5": Tuning(0.01, 0.025, 8, 4, 1),
    "HalfCheetah-v5": Tuning(0.02, 0.03, 32, 4, 0),
    "Swimmer-v5": Tuning(0.02, 0.01, 1, 1, 0),
    "Walker2d-v5": Tuning(0.03, 0.025, 40, 30, 1),
    "Ant-v5": Tuning(0.015, 0.025, 60, 20, 1),
}


def episode(env: gymnasium.Env, matrix: np.ndarray, centre: np.ndarray, seed: int) -> tuple[float, list]:
    """Play a linear policy, and return its return and the observations that it acted on."""
    observation, _ = env.reset(seed=seed)
    low, high = env.action_space.low, env.action_space.high
    total = 0.0
    seen = []
    while True:
        seen.append(observation)
        action = np.minimum(np.maximum(matrix @ (observation - centre), low), high)
        observation, reward, terminated, truncated, _ = env.step(action)
        total += reward
        if terminated or truncated:
            return total, seen


def run(name: str, seed: int, budget: int, test_seeds: list[int], paired: bool) -> dict:
    """Train until `budget` steps are spent, finishing the last iteration, and test the policy."""
    tuning = TUNED["Hopper-v5" if paired and name in ("Walker2d-v5", "Ant-v5") else name]
    start = time.process_time()
    env = gymnasium.make(name, disable_env_checker=True)
    rng = np.random.default_rng(seed)
    n_inputs = env.observation_space.shape[0]
    matrix = np.zeros((env.action_space.shape[0], n_inputs))
    sums = np.zeros((2, n_inputs))
    centre = np.zeros(n_inputs)
    scale = np.ones(n_inputs)
    steps = 0
    while steps < budget:
        directions = rng.standard_normal((tuning.directions, *matrix.shape))
        returns = np.empty((tuning.directions, 2))
        seeds = rng.integers(2**31, size=tuning.directions) if paired else None
        for index, side in np.ndindex(returns.shape):
            trial = matrix + (1 - 2 * side) * tuning.noise * directions[index]
            episode_seed = int(seeds[index] if paired else rng.integers(2**31))
            total, seen = episode(env, trial / scale, centre, episode_seed)
            returns[index, side] = total - tuning.alive_bonus * len(seen)
            sums += np.sum(seen, 0), np.square(seen).sum(0)
            steps += len(seen)
        kept = np.argsort(-returns.max(1))[: tuning.kept]
        gains = (returns[kept, 0] - returns[kept, 1]) / returns[kept].std()
        matrix += tuning.step_size / tuning.kept * np.tensordot(gains, directions[kept], 1)
        centre = sums[0] / steps
        scale = np.sqrt(np.maximum(sums[1] / steps - centre**2, 0))
        scale[scale < 1e-7] = np.inf
    tested = [episode(env, matrix / scale, centre, test_seed)[0] for test_seed in test_seeds]
    seconds = time.process_time() - start
    return {"return": np.mean(tested), "steps": steps, "edges": matrix.size, "CPU seconds": seconds}
