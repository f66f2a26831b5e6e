"""What random actions show of an environment before a search: its scales, and how it can be stepped."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from neuroevo.control.environments import Environment, Episodes
from neuroevo.control.policy import InputScaling
from neuroevo.control.rollouts import Played, Rollouts, play
from neuroevo.control.spaces import codec_of
from neuroevo.core.errors import InputError
from neuroevo.core.seeds import generator

EPISODES, TWINS, SAMPLE_ROWS = 16, 2, 256
HOLD = 0.8  # the chance that an action is repeated; actions that change with each step cancel out
NEAR_ZERO = 0.1  # a range counts as holding 0 if it misses it by less than this share of its width
REACH = 5  # no value that was seen lies further from the centre, once scaled
DIFFERENT = 6  # standard errors between two means that chance does not explain


class Probe(NamedTuple):
    scaling: InputScaling
    vectorised: bool  # whether a vector environment can give all members the same episodes
    mean_return: float
    sample: np.ndarray  # [rows, inputs], scaled
    notes: list[str]
    time_limit: int
    has_own_limit: bool  # whether a TimeLimit sets it
    longest_episode: int
    repeatable: bool  # whether the seed alone fixes an episode


class RandomPlay(NamedTuple):
    """The first member's episodes of random actions."""

    returns: np.ndarray  # [episodes]
    lengths: np.ndarray
    inputs: np.ndarray  # [steps, inputs], of all episodes
    owners: np.ndarray  # [steps]: the episode that each belongs to
    alike: bool  # whether all other members had the very same episodes

    def same_as(self, other: "RandomPlay") -> bool:
        return np.array_equal(self.inputs, other.inputs) and np.array_equal(self.returns, other.returns)

    def summaries(self) -> np.ndarray:
        """A row for each episode: its return, its mean reward, its length and each input's mean size."""
        sizes = [np.abs(self.inputs[self.owners == episode]).mean(0) for episode in range(len(self.lengths))]
        return np.column_stack([self.returns, self.returns / self.lengths, self.lengths, sizes])


def episode_seeds(seed: int, purpose: str, count: int, *index: int) -> list[int]:
    """No two purposes share a seed, so a test episode has never been played before."""
    purposes = ("probe", "training", "validation", "confirmation", "test")
    drawn = generator(seed, f"{purpose} episodes", *index).choice(2**28, count, replace=False)
    return (drawn * len(purposes) + purposes.index(purpose)).tolist()


def probe(rollouts: Rollouts, seed: int) -> Probe:
    """Play episodes of random actions, and refuse an environment whose values are not finite."""
    environment, copies, notes = rollouts.environment, rollouts.copies, []
    name, seeds = environment.spec.id, episode_seeds(seed, "probe", EPISODES)
    limit = environment.time_limit
    played = play_randomly(copies, TWINS, seeds, limit)
    if played.lengths.max() == limit < environment.longest_limit:
        # Without a TimeLimit, it may still count its own steps or run out of data.
        longest = seeds[played.lengths.argmax()]
        length = full_length(environment, lambda steps: play_randomly(copies, 1, [longest], steps))
        if length is None:
            notes.append(cut_off_note(environment, limit))
        elif length > limit:
            limit = length
            copies.close()
            played = play_randomly(copies, TWINS, seeds, limit)
    if not (np.isfinite(played.inputs).all() and np.isfinite(played.returns).all()):
        raise InputError(f"Under random actions {name} gave an observation or a reward that is not finite.")
    if (environment.spec.max_episode_steps or 0) > limit:
        notes.append(
            f"A TimeLimit inside {name} ends its episodes after {limit:,} steps, and cannot be raised."
        )
    # The copies were new, and are now used, so a second turn shows any state that outlasts an episode.
    repeatable = played.alike and played.same_as(play_randomly(copies, 1, seeds, limit))
    if not repeatable:
        notes.insert(0, unrepeatable_note(environment, keeps_state=played.alike))
    vectorised = False
    if environment.spec.vector_entry_point:
        fault = _vector_fault(rollouts.vector, played, seeds, limit)
        vectorised = fault is None
        if fault:
            notes.append(f"The vector environment is not used. {fault}")
    seen = played.inputs
    scaling = _scaling(seen, codec_of(environment.observations).continuous)
    sample = scaling(seen[:: -(-len(seen) // SAMPLE_ROWS)])
    return Probe(
        scaling=scaling,
        vectorised=vectorised,
        mean_return=float(played.returns.mean()),
        sample=sample,
        notes=notes,
        time_limit=limit,
        has_own_limit=environment.own_limit is not None,
        longest_episode=int(played.lengths.max()),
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
    """The note for an environment whose episodes do not end."""
    return (
        f"{environment.spec.id} has no time limit, so episodes are cut off after {limit:,} steps. "
        "task.max_episode_steps sets another limit."
    )


def unrepeatable_note(environment: Environment, keeps_state: bool) -> str:
    """The note for an environment in which the seed alone does not fix an episode."""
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


def _vector_fault(vector: Episodes, on_copies: RandomPlay, seeds: list[int], limit: int) -> str | None:
    """Why the vector environment cannot stand in for copies, or None if it can."""
    try:
        together = play_randomly(vector, TWINS, seeds, limit)
        alone = play_randomly(vector, 1, seeds, limit)
    except InputError as error:
        return str(error)
    if not (together.alike and together.same_as(alone)):
        return "It cannot give all nets the same episodes."
    # It draws other episodes than the copies do, so only the two distributions can be compared.
    first, second = together.summaries(), on_copies.summaries()
    standard_error = np.sqrt((first.var(0, ddof=1) + second.var(0, ddof=1)) / len(seeds))
    if not np.allclose(first.mean(0), second.mean(0), rtol=0.01, atol=DIFFERENT * standard_error + 1e-8):
        return "Its rewards or observations differ from those of the single environment."
    return None


def play_randomly(episodes: Episodes, members: int, seeds: list[int], limit: int) -> RandomPlay:
    """All members take the same random actions."""
    rng, shape = np.random.default_rng(seeds), (len(seeds), codec_of(episodes.environment.actions).size)
    seen = []

    def actor(inputs: np.ndarray, held: Any) -> tuple[np.ndarray, np.ndarray]:
        seen.append(inputs.copy())
        drawn = rng.standard_normal(shape, np.float32)
        held = drawn if held is None else np.where(rng.random((len(seeds), 1)) < HOLD, held, drawn)
        return np.tile(held, (members, 1, 1)), held

    played = play(episodes, actor, members, seeds, limit)
    steps, owners = (np.arange(len(seen))[:, None] < played.lengths[0]).nonzero()
    inputs = np.stack(seen, axis=1)[:, steps, owners]
    alike = all((part == part[0]).all() for part in (inputs, *played))
    return RandomPlay(played.returns[0], played.lengths[0], inputs[0], owners, alike)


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
