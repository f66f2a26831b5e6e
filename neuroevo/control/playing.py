"""Playing episodes with a whole population, in this process."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from neuroevo.control.environments import Episodes
from neuroevo.control.module_policy import PolicyModule
from neuroevo.control.policy import InputScaling
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.modules import PopulationNet

LARGEST_ACTION = 0.9999  # the largest action whose inverse tanh is taken

# Maps unscaled [members, episodes, inputs] inputs and a state to the outputs and the next state.
Controller = Callable[[np.ndarray, Any], tuple[np.ndarray, Any]]


class Trajectory(NamedTuple):
    """The T steps of one episode."""

    inputs: np.ndarray  # [T + 1, inputs], scaled
    actions: np.ndarray  # [T, outputs]: the tanh of the outputs
    rewards: np.ndarray  # [T]
    terminated: bool


class Played(NamedTuple):
    """The results of the episodes of a population."""

    returns: np.ndarray  # [members, episodes]
    lengths: np.ndarray  # [members, episodes]
    trajectories: Sequence[Trajectory] = ()  # if they were recorded: those of the first member, and so on

    @property
    def steps(self) -> int:
        """The total number of environment steps."""
        return int(self.lengths.sum())


def play(
    episodes: Episodes,
    controller: Controller,
    members: int,
    seeds: Sequence[int],
    limit: int | None = None,
    recorded_scaling: InputScaling | None = None,
) -> Played:
    """Let each member play the episode of each seed, for at most `limit` steps.

    With `recorded_scaling`, the result has the trajectories, and their inputs are scaled by it.
    """
    inputs = episodes.reset(members, seeds)
    state = None
    size = members * len(seeds)
    live = np.ones(size, bool)
    returns = np.zeros(size)
    lengths = np.zeros(size, np.int64)
    seen = [inputs.copy()]
    steps = []
    for _ in range(limit or episodes.environment.time_limit):
        outputs, state = controller(inputs.reshape(members, len(seeds), -1), state)
        outputs = outputs.reshape(size, -1)
        inputs, rewards, terminated, truncated = episodes.step(outputs, live)
        if recorded_scaling:
            seen.append(inputs.copy())
            steps.append((outputs, rewards, terminated))
        returns += np.where(live, rewards, 0)
        lengths += live
        live &= ~(terminated | truncated)
        if not np.isfinite(inputs).all():  # `Policy.act` would refuse it, so the episode has no return
            broken = live & ~np.isfinite(inputs).all(1)
            returns[broken] = np.nan
            live &= ~broken
        if not live.any():
            break
    trajectories = _trajectories(recorded_scaling(np.array(seen)), steps, lengths) if recorded_scaling else ()
    return Played(returns.reshape(members, -1), lengths.reshape(members, -1), trajectories)


def _trajectories(inputs: np.ndarray, steps: list[Any], lengths: np.ndarray) -> list[Trajectory]:
    outputs, rewards, terminated = map(np.array, zip(*steps, strict=True))
    return [
        Trajectory(
            inputs[: end + 1, i], np.tanh(outputs[:end, i]), rewards[:end, i], bool(terminated[end - 1, i])
        )
        for i, end in enumerate(lengths.tolist())
    ]


def play_nets(
    episodes: Episodes,
    scaling: InputScaling,
    members: Any,
    seeds: Sequence[int],
    limit: int | None = None,
    noise: np.ndarray | None = None,
    module: PolicyModule | None = None,
) -> Played:
    """Let each net play the episode of each seed, for at most `limit` steps.

    Args:
        members: Graphs, or else weights for `module`.
        noise: `[P]` deviations of the noise on each net's actions. If given, the trajectories are recorded.
    """
    step = module.stepper(members) if module else PopulationNet(members).step
    limit = limit or episodes.environment.time_limit
    offsets = None if noise is None or not noise.any() else iter(_action_noise(noise, seeds, members, limit))

    def controller(inputs: np.ndarray, state: Any) -> tuple[np.ndarray, Any]:
        outputs, state = step(scaling(inputs), state)
        if offsets and noise is not None:
            actions = (np.tanh(outputs) + next(offsets)).clip(-LARGEST_ACTION, LARGEST_ACTION)
            outputs = np.where(noise[:, None, None] > 0, np.arctanh(actions), outputs)
        return outputs, state

    return play(episodes, controller, len(members), seeds, limit, None if noise is None else scaling)


def _action_noise(noise: np.ndarray, seeds: Sequence[int], graphs: GraphBatch, limit: int) -> np.ndarray:
    """Return `[limit, P, episodes, outputs]` noise, which depends only on each net and each seed."""
    drawn = np.empty((limit, len(graphs), len(seeds), graphs.n_outputs), np.float32)
    for member, graph in enumerate(graphs):
        for episode, seed in enumerate(seeds):
            rng = np.random.default_rng([seed, checksum(graph), int(noise[member] * 2**20)])
            drawn[:, member, episode] = noise[member] * rng.standard_normal((limit, graphs.n_outputs))
    return drawn


def checksum(member: Any) -> int:
    """Return a number that tells a graph, or the weights of a module, from others."""
    return zlib.crc32(np.concatenate([np.ravel(part) for part in member.state_dict().values()]).data)
