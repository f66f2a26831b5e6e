"""A registered Gymnasium environment, and two ways to step many of its episodes together.

In both, every member of a population plays the same episodes. Arrays hold all episodes of the first member,
then all those of the second, and so on.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from neuroevo.control.checks import check_environment, layers_of, shown, single_numbers
from neuroevo.control.spaces import MAX_MODULE_INPUTS, MAX_VALUES, codec_of, describe
from neuroevo.control.task import LONGEST_EPISODE, TIME_LIMIT, GymTask
from neuroevo.core.errors import InputError, one_line
from neuroevo.core.targets import said

# The methods of a generator whose draws all members can share, and the position of their argument `size`.
SHARED_DRAWS = {"random": 0, "standard_normal": 0, "uniform": 2, "normal": 2, "integers": 2}


@dataclass(frozen=True)
class Environment:
    """A description of an environment, from which any process can create instances of it."""

    spec: Any  # Gymnasium's EnvSpec, with the arguments of the task
    observations: dict[str, Any]  # the spaces, for `codec_of`
    actions: dict[str, Any]
    own_limit: int | None  # the lowest limit of its TimeLimit wrappers, at any depth
    wrappers: tuple[str, ...]  # the names of the wrappers that the user added
    render_modes: tuple[str, ...]

    @classmethod
    def of(cls, task: GymTask) -> "Environment":
        """Create the environment once to describe it. Raises an InputError if that fails or it is not
        supported.
        """
        try:
            import gymnasium
        except ImportError:
            raise InputError("task=gym needs Gymnasium. Install it: pip install gymnasium") from None
        try:
            made: Any = gymnasium.make(
                task.env, task.max_episode_steps, disable_env_checker=True, **task.kwargs
            )
        except gymnasium.error.UnregisteredEnv as error:
            own = " For one of your own, write task.env=MODULE:ID." * (":" not in task.env)
            raise InputError(
                f"Cannot make task.env={task.env}: {one_line(error).rstrip('?')}.{own}"
            ) from None
        except Exception as error:  # the user's module or constructor may raise anything
            raise InputError(f"Cannot make task.env={task.env}: {said(error)}.") from error
        max_inputs = MAX_MODULE_INPUTS if task.module else MAX_VALUES
        with made:
            spec = gymnasium.spec(made.unwrapped.spec.id)
            limit = task.max_episode_steps or spec.max_episode_steps
            wrappers = layers_of(made)[:-1]
            builtin = gymnasium.wrappers
            standard = builtin.TimeLimit | builtin.OrderEnforcing | builtin.PassiveEnvChecker
            limits = [layer._max_episode_steps for layer in wrappers if isinstance(layer, builtin.TimeLimit)]
            environment = cls(
                replace(spec, kwargs=spec.kwargs | task.kwargs, max_episode_steps=limit),
                describe(made.observation_space, f"The observation space of {spec.id}", max_inputs),
                describe(made.action_space, f"The action space of {spec.id}"),
                min(limits, default=None),
                tuple(type(layer).__name__ for layer in wrappers if not isinstance(layer, standard)),
                tuple(made.metadata.get("render_modes", ())),
            )
            check_environment(made, spec.id)
        return environment

    @property
    def spaces(self) -> dict[str, Any]:
        """The descriptions of both spaces, as a `Policy` has them."""
        return {"observations": self.observations, "actions": self.actions}

    @property
    def time_limit(self) -> int:
        """The steps after which episodes are cut off, unless they are seen to end by themselves later."""
        return self.own_limit or TIME_LIMIT

    @property
    def longest_limit(self) -> int:
        """The steps for which an episode is played to see whether it ends by itself."""
        return self.own_limit or LONGEST_EPISODE

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Turn any error from the user's environment into an InputError that names the environment."""
        try:
            yield
        except InputError as error:
            raise InputError(f"In {self.spec.id}, {error}.") from None
        except Exception as error:
            raise InputError(f"The environment {self.spec.id} failed with {said(error)}.") from error


class StepResult(NamedTuple):
    """The results of one step of many episodes. Only the entries of live episodes are meaningful."""

    inputs: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray  # whether the task itself ended the episode, so that no reward could follow
    truncated: np.ndarray


class Episodes(ABC):
    """Many episodes that are stepped together. With E seeds, there are `members * E` of them."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self._observations = codec_of(environment.observations)
        self._actions = codec_of(environment.actions)
        self._instances: list[Any] = []

    @abstractmethod
    def reset(self, members: int, seeds: Sequence[int]) -> np.ndarray:
        """Start the episodes, and return their first `[members * E, inputs]` inputs, not yet scaled."""

    @abstractmethod
    def step(self, outputs: np.ndarray, live: np.ndarray) -> StepResult:
        """Act on the nets' `[members * E, outputs]` outputs in the episodes that are `live`."""

    def close(self) -> None:
        """Close the environments. The next `reset` creates new ones."""
        while self._instances:
            self._instances.pop().close()


class EnvironmentInstances(Episodes):
    """`Episodes` with one environment instance each. Unlike SyncVectorEnv, it does not step episodes that
    have ended.
    """

    def reset(self, members: int, seeds: Sequence[int]) -> np.ndarray:
        import gymnasium

        with self.environment.reporting_errors():
            while len(self._instances) < members * len(seeds):
                self._instances.append(gymnasium.make(self.environment.spec, disable_env_checker=True))
            starts = zip(self._instances, list(seeds) * members, strict=False)
            observations, _ = zip(*(instance.reset(seed=seed) for instance, seed in starts), strict=True)
            self._inputs = self._encoded(observations, "reset").astype(np.float32)
        return self._inputs

    def step(self, outputs: np.ndarray, live: np.ndarray) -> StepResult:
        playing = live.nonzero()[0]
        instances = self._instances
        actions = self._actions.unstack(self._actions.decode(outputs[playing]))
        rewards = np.zeros(len(live))
        flags = np.zeros((2, len(live)), bool)
        with self.environment.reporting_errors():
            results = [
                instances[index].step(action) for index, action in zip(playing.tolist(), actions, strict=True)
            ]
            observations, step_rewards, terminated, truncated, _ = zip(*results, strict=True)
            self._inputs[playing] = self._encoded(observations, "step")
            rewards[playing] = single_numbers(step_rewards, "the reward")
            flags[:, playing] = _flags(terminated, truncated)
        return StepResult(self._inputs, rewards, flags[0], flags[1])

    def _encoded(self, observations: Sequence[Any], method: str) -> np.ndarray:
        try:
            return self._observations.encode(self._observations.stack(observations))
        except (ValueError, TypeError, LookupError) as error:
            if len(observations) > 1:  # find the observation that is at fault
                return np.concatenate([self._encoded([observation], method) for observation in observations])
            raise InputError(
                f"{method} returned the observation {shown(observations[0])}, which does not fit the "
                f"observation space: {one_line(error)}"
            ) from None


class VectorEnvironment(Episodes):
    """`Episodes` in the environment's own vectorised implementation, which steps all of them as arrays."""

    def reset(self, members: int, seeds: Sequence[int]) -> np.ndarray:
        import gymnasium

        with self.environment.reporting_errors():
            if not self._instances or self._instances[0].num_envs != members * len(seeds):
                self.close()
                self._instances.append(gymnasium.make_vec(self.environment.spec, members * len(seeds)))
            (vector,) = self._instances
            vector.np_random = _SharedGenerator(members, seeds)
            return self._observations.encode(vector.reset()[0])

    def step(self, outputs: np.ndarray, live: np.ndarray) -> StepResult:
        actions = self._actions.decode(outputs)
        with self.environment.reporting_errors():
            observations, rewards, terminated, truncated, _ = self._instances[0].step(actions)
            rewards = single_numbers(rewards, "the reward")
            return StepResult(
                self._observations.encode(observations), rewards, *_flags(terminated, truncated)
            )


def _flags(terminated: Any, truncated: Any) -> np.ndarray:
    try:
        return np.array((terminated, truncated), bool).reshape(2, len(terminated))
    except ValueError:  # some flags are arrays
        return np.array(
            [single_numbers(terminated, "terminated"), single_numbers(truncated, "truncated")], bool
        )


class _SharedGenerator:
    """Replaces the random generator of a vector environment, so that all members get the same episodes.

    A vector environment has one generator for all its episodes, so no seed makes two of them equal. Here, a
    draw with a value for each episode is made for one member and repeated for the others. Each kind of draw
    has its own stream. So the episodes depend only on the seeds, and not on the number of members or on the
    draws that restart finished episodes.
    """

    def __init__(self, members: int, seeds: Sequence[int]) -> None:
        self._places = np.tile(np.arange(len(seeds)), members)
        self._episodes = len(seeds)
        self._unshared = np.random.default_rng(seeds)
        self._seed = int(self._unshared.integers(2**62))
        self._streams: dict[str, np.random.Generator] = {}

    def __getattr__(self, name: str) -> Any:
        return partial(self._draw, name) if name in SHARED_DRAWS else getattr(self._unshared, name)

    def _draw(self, name: str, *arguments: Any, size: Any = None, **named: Any) -> Any:
        position = SHARED_DRAWS[name]
        count = len(self._places)
        before = arguments[:position]
        after = arguments[position + 1 :]
        size = arguments[position] if len(arguments) > position else size

        def draw(rng: np.random.Generator, shape: Any) -> Any:
            if after:
                return getattr(rng, name)(*before, shape, *after, **named)
            return getattr(rng, name)(*before, size=shape, **named)

        shape = [] if size is None else list(size) if np.iterable(size) else [size]
        if shape and count not in shape:
            return draw(self._unshared, size)
        # If each episode has its own mean or bound, that may depend on the actions of its member.
        if any(count in getattr(value, "shape", ()) for value in (*before, *named.values())):
            return draw(self._unshared, size)
        if not shape:
            return draw(self._stream(name, before, named), None)
        axis = shape.index(count)
        shape[axis] = self._episodes
        return draw(self._stream(name, before, named, shape), shape).take(self._places, axis)

    def _stream(self, *kind: Any) -> np.random.Generator:
        key = repr(kind)
        if key not in self._streams:
            self._streams[key] = np.random.default_rng([self._seed, zlib.crc32(key.encode())])
        return self._streams[key]
