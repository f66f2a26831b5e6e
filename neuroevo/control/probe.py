"""Playing random actions before a search, to learn the scale of the observations and how to step the
environment.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from neuroevo.control.environments import Environment, Episodes
from neuroevo.control.playing import Played, play
from neuroevo.control.policy import InputScaling
from neuroevo.control.rollouts import Rollouts
from neuroevo.control.spaces import MAX_VALUES, codec_of
from neuroevo.core.errors import InputError
from neuroevo.core.seeds import generator

EPISODES = 16
# The probe has no nets yet, so its members are players that act at random.
TWINS = 2  # this many of them take the same actions, to show whether they get the same episodes
SAMPLE_ROWS = 256  # the observations that are kept as examples
IMAGE_SAMPLE = 256  # of a large image, only about this many values are compared
HOLD = 0.8  # the chance that an action is repeated; actions that change at every step cancel out
NEAR_ZERO = 0.1  # a range counts as including 0 if it misses 0 by less than this share of its width
REACH = 5  # after scaling, no value that was seen is further than this from the centre
DIFFERENT = 6  # two means differ by more than chance if they are this many standard errors apart


class Probe(NamedTuple):
    """What random actions showed about an environment."""

    scaling: InputScaling
    vectorised: bool  # whether a vector environment can give all members the same episodes
    mean_return: float
    sample: np.ndarray  # [rows, inputs], scaled
    notes: list[str]
    time_limit: int
    has_own_limit: bool  # whether a TimeLimit wrapper sets `time_limit`
    longest_episode: int
    mean_length: float
    repeatable: bool  # whether the seed alone fixes an episode


class RandomPlay(NamedTuple):
    """The episodes of random actions that the first member played."""

    returns: np.ndarray  # [episodes]
    lengths: np.ndarray
    inputs: np.ndarray  # [steps, inputs], of all episodes
    owners: np.ndarray  # [steps]: the episode that each belongs to
    alike: bool  # whether all other members had the very same episodes

    def same_as(self, other: "RandomPlay") -> bool:
        """Return whether both saw exactly the same inputs and returns."""
        return np.array_equal(self.inputs, other.inputs) and np.array_equal(self.returns, other.returns)

    def summaries(self) -> np.ndarray:
        """Return a row for each episode: its return, mean reward and length, and each input's mean size."""
        sizes = [np.abs(self.inputs[self.owners == episode]).mean(0) for episode in range(len(self.lengths))]
        return np.column_stack([self.returns, self.returns / self.lengths, self.lengths, sizes])


def episode_seeds(seed: int, purpose: str, count: int, *index: int) -> list[int]:
    """Return `count` seeds for one purpose. No two purposes share a seed, so test episodes are always new."""
    purposes = ("probe", "training", "validation", "confirmation", "test")
    drawn = generator(seed, f"{purpose} episodes", *index).choice(2**28, count, replace=False)
    return (drawn * len(purposes) + purposes.index(purpose)).tolist()


def probe(rollouts: Rollouts, seed: int) -> Probe:
    """Play episodes of random actions, and refuse an environment whose values are not finite."""
    environment = rollouts.environment
    instances = rollouts.instances
    notes = []
    name = environment.spec.id
    seeds = episode_seeds(seed, "probe", EPISODES)
    limit = environment.time_limit
    played = play_randomly(instances, TWINS, seeds, limit)
    if played.lengths.max() == limit < environment.longest_limit:
        # Without a TimeLimit, it may still count its own steps or run out of data.
        longest = seeds[played.lengths.argmax()]
        length = full_length(environment, lambda steps: play_randomly(instances, 1, [longest], steps))
        if length is None:
            notes.append(cut_off_note(environment, limit))
        elif length > limit:
            limit = length
            instances.close()
            played = play_randomly(instances, TWINS, seeds, limit)
    if not (np.isfinite(played.inputs).all() and np.isfinite(played.returns).all()):
        raise InputError(f"Under random actions {name} gave an observation or a reward that is not finite.")
    if (environment.spec.max_episode_steps or 0) > limit:
        notes.append(
            f"A TimeLimit inside {name} ends its episodes after {limit:,} steps, and cannot be raised."
        )
    # The instances have been used once, so playing again shows any state that outlasts an episode.
    repeatable = played.alike and played.same_as(play_randomly(instances, 1, seeds, limit))
    if not repeatable:
        notes.insert(0, unrepeatable_note(environment, keeps_state=played.alike))
    vectorised = False
    if environment.spec.vector_entry_point:
        fault = _vector_fault(rollouts.vector, played, seeds, limit)
        vectorised = fault is None
        if fault:
            notes.append(f"The vector environment is not used. {fault}")
    seen = played.inputs
    if rollouts.module:
        scaling = rollouts.module.scaling
        sample = seen[:0]  # it serves to draw a graph
    else:
        scaling = _scaling(seen, codec_of(environment.observations).continuous)
        sample = scaling(seen[:: math.ceil(len(seen) / SAMPLE_ROWS)])
    return Probe(
        scaling=scaling,
        vectorised=vectorised,
        mean_return=float(played.returns.mean()),
        sample=sample,
        notes=notes,
        time_limit=limit,
        has_own_limit=environment.own_limit is not None,
        longest_episode=int(played.lengths.max()),
        mean_length=float(played.lengths.mean()),
        repeatable=repeatable,
    )


def full_length(environment: Environment, play_for: Callable[[int], Played | RandomPlay]) -> int | None:
    """Return the steps after which an episode ends by itself, or None if it goes on or breaks down first."""
    try:
        played = play_for(environment.longest_limit)
    except InputError:
        return None
    length = int(played.lengths.max())
    return length if length < environment.longest_limit and np.isfinite(played.returns).all() else None


def cut_off_note(environment: Environment, limit: int) -> str:
    """Return the note for an environment whose episodes do not end."""
    return (
        f"{environment.spec.id} has no time limit, so episodes are cut off after {limit:,} steps. "
        "task.max_episode_steps sets another limit."
    )


def unrepeatable_note(environment: Environment, keeps_state: bool) -> str:
    """Return the note for an environment in which the seed alone does not fix an episode."""
    if keeps_state:
        cause = "keeps state from one episode to the next"
        advice = "Make reset clear all state"
    else:
        cause = "does not repeat an episode from its seed"
        advice = "Call super().reset(seed=seed), and draw only from self.np_random"
    if environment.wrappers:
        advice += f", also in its wrappers ({', '.join(environment.wrappers)})"
    return (
        f"{environment.spec.id} {cause}, so nets are compared on different episodes and a run cannot be "
        f"repeated. The test episodes are played one after another in a new environment. {advice}."
    )


def _vector_fault(vector: Episodes, on_instances: RandomPlay, seeds: list[int], limit: int) -> str | None:
    """Return why the vector environment cannot replace single instances, or None if it can."""
    try:
        together = play_randomly(vector, TWINS, seeds, limit)
        alone = play_randomly(vector, 1, seeds, limit)
    except InputError as error:
        return str(error)
    if not (together.alike and together.same_as(alone)):
        return "It cannot give all nets the same episodes."
    # It draws other episodes than single instances do, so only the distributions can be compared.
    first = together.summaries()
    second = on_instances.summaries()
    standard_error = np.sqrt((first.var(0, ddof=1) + second.var(0, ddof=1)) / len(seeds))
    if not np.allclose(first.mean(0), second.mean(0), rtol=0.01, atol=DIFFERENT * standard_error + 1e-8):
        return "Its rewards or observations differ from those of the single environment."
    return None


def play_randomly(episodes: Episodes, members: int, seeds: list[int], limit: int) -> RandomPlay:
    """Play the episode of each seed with random actions. All members take the same actions."""
    rng = np.random.default_rng(seeds)
    shape = (len(seeds), codec_of(episodes.environment.actions).size)
    n_inputs = codec_of(episodes.environment.observations).size
    stride = 1 if n_inputs <= MAX_VALUES else n_inputs // IMAGE_SAMPLE
    seen = []

    def controller(inputs: np.ndarray, held: Any) -> tuple[np.ndarray, np.ndarray]:
        seen.append(inputs[..., ::stride].copy())
        drawn = rng.standard_normal(shape, np.float32)
        held = drawn if held is None else np.where(rng.random((len(seeds), 1)) < HOLD, held, drawn)
        return np.tile(held, (members, 1, 1)), held

    played = play(episodes, controller, members, seeds, limit)
    steps, owners = (np.arange(len(seen))[:, None] < played.lengths[0]).nonzero()
    inputs = np.stack(seen, axis=1)[:, steps, owners]
    alike = all((part == part[0]).all() for part in (inputs, played.returns, played.lengths))
    return RandomPlay(played.returns[0], played.lengths[0], inputs[0], owners, alike)


def _scaling(seen: np.ndarray, continuous: np.ndarray) -> InputScaling:
    """Choose a centre and a scale for each input, from the `[steps, inputs]` values that were seen.

    An input whose range includes 0 is not centred, because 0 usually means upright, at rest or on target.
    Inputs that never varied, and one-hot inputs, are not scaled.
    """
    low = seen.min(0)
    high = seen.max(0)
    near = NEAR_ZERO * (high - low)
    centre = np.where(continuous & ((low > near) | (high < -near)), seen.mean(0, np.float64), 0)
    distance = np.abs(seen - centre)
    scale = np.maximum(np.sqrt(np.square(distance).mean(0)), distance.max(0) / REACH)
    varies = scale > 1e-6 * np.abs(centre) + 1e-12
    return InputScaling(centre.astype(np.float32), np.where(continuous & varies, scale, 1).astype(np.float32))
