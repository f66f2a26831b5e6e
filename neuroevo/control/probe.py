"""What random actions show of an environment before a search: its scales, and how it can be stepped."""

from typing import Any, NamedTuple

import numpy as np

from neuroevo.control.environments import Episodes
from neuroevo.control.policy import InputScaling
from neuroevo.control.rollouts import Played, Rollouts, play
from neuroevo.control.spaces import codec_of
from neuroevo.core.errors import InputError
from neuroevo.core.seeds import generator

EPISODES, TWINS, SAMPLE_ROWS = 16, 2, 256
HOLD = 0.8  # the chance that an action is repeated; actions that change with each step cancel out
NEAR_ZERO = 0.1  # a range counts as holding 0 if it misses it by less than this share of its width
REACH = 5  # no value that was seen lies further from the centre, once scaled


class Probe(NamedTuple):
    scaling: InputScaling
    vectorised: bool  # whether a vector environment can give all members the same episodes
    mean_return: float
    sample: np.ndarray  # [rows, inputs], scaled
    notes: list[str]


def episode_seeds(seed: int, purpose: str, count: int, *index: int) -> list[int]:
    """No two purposes share a seed, so a test episode has never been played before."""
    purposes = ("probe", "training", "validation", "confirmation", "test")
    drawn = generator(seed, f"{purpose} episodes", *index).choice(2**28, count, replace=False)
    return (drawn * len(purposes) + purposes.index(purpose)).tolist()


def probe(rollouts: Rollouts, seed: int) -> Probe:
    environment, notes = rollouts.environment, []
    name, seeds = environment.spec.id, episode_seeds(seed, "probe", EPISODES)
    played, seen, alike = play_randomly(rollouts.copies, TWINS, seeds)
    if not (np.isfinite(seen).all() and np.isfinite(played.returns).all()):
        raise InputError(f"Under random actions {name} gave an observation or a reward that is not finite.")
    if not alike:
        notes.append(
            f"{name} does not repeat an episode from its seed, so nets are compared on different episodes "
            "and a run cannot be repeated. Call super().reset(seed=seed), and draw only from self.np_random."
        )
    if not environment.spec.max_episode_steps and played.lengths.max() == environment.time_limit:
        notes.append(
            f"{name} has no time limit, so episodes are cut off after {environment.time_limit:,} steps. "
            "task.max_episode_steps sets another limit."
        )
    vectorised = False
    if environment.spec.vector_entry_point:
        try:
            vectorised = play_randomly(rollouts.vector, TWINS, seeds)[2]
            cause = "It cannot give all nets the same episodes."
        except InputError as error:
            cause = str(error)
        notes += [f"The vector environment is not used. {cause}"] * (not vectorised)
    scaling = _scaling(seen, codec_of(environment.observations).continuous)
    sample = scaling(seen[:: -(-len(seen) // SAMPLE_ROWS)])
    return Probe(scaling, vectorised, float(played.returns.mean()), sample, notes)


def play_randomly(episodes: Episodes, members: int, seeds: list[int]) -> tuple[Played, np.ndarray, bool]:
    """All members take the same actions. Also gives the first one's inputs, and whether all fared alike."""
    rng, shape = np.random.default_rng(seeds), (len(seeds), codec_of(episodes.environment.actions).size)
    seen = []

    def actor(inputs: np.ndarray, held: Any) -> tuple[np.ndarray, np.ndarray]:
        seen.append(inputs.copy())
        drawn = rng.standard_normal(shape, np.float32)
        held = drawn if held is None else np.where(rng.random((len(seeds), 1)) < HOLD, held, drawn)
        return np.tile(held, (members, 1, 1)), held

    played = play(episodes, actor, members, seeds)
    live = np.arange(len(seen))[:, None] < played.lengths[0]
    inputs = np.stack(seen, axis=1)[:, live]
    return played, inputs[0], all((part == part[0]).all() for part in (inputs, *played))


def _scaling(seen: np.ndarray, continuous: np.ndarray) -> InputScaling:
    """A value whose range holds 0 is not centred, as 0 tends to mean upright, at rest or on target.

    One that never varied keeps its scale, and one-hot inputs stay as they are.
    """
    low, high = seen.min(0), seen.max(0)
    near = NEAR_ZERO * (high - low)
    centre = np.where(continuous & ((low > near) | (high < -near)), seen.mean(0, np.float64), 0)
    distance = np.abs(seen - centre)
    scale = np.maximum(np.sqrt(np.square(distance).mean(0)), distance.max(0) / REACH)
    varies = scale > 1e-6 * np.abs(centre) + 1e-12
    return InputScaling(centre.astype(np.float32), np.where(continuous & varies, scale, 1).astype(np.float32))
