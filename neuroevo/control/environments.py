"""A registered environment, and two ways to step many of its episodes together.

Both lay the episodes out member by member, and give every member the same ones.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from neuroevo.control.spaces import codec_of, describe
from neuroevo.control.task import TIME_LIMIT, GymTask
from neuroevo.core.errors import InputError, one_line
from neuroevo.core.targets import said

SHARED_DRAWS = ("random", "uniform", "normal", "standard_normal", "integers")


@dataclass(frozen=True)
class Environment:
    """All that another process needs to make it."""

    spec: Any  # Gymnasium's, with the task's arguments
    observations: dict[str, Any]  # the spaces, for `codec_of`
    actions: dict[str, Any]

    @classmethod
    def of(cls, task: GymTask) -> "Environment":
        """Refuses one that cannot be made, or whose spaces are not supported."""
        try:
            import gymnasium
        except ImportError:
            raise InputError("task=gym needs Gymnasium. Install it: pip install 'neuroevo[gym]'") from None
        try:
            made: Any = gymnasium.make(task.env, disable_env_checker=True, **task.kwargs)
        except gymnasium.error.UnregisteredEnv as error:
            own = " For one of your own, write task.env=MODULE:ID." * (":" not in task.env)
            raise InputError(
                f"Cannot make task.env={task.env}: {one_line(error).rstrip('?')}.{own}"
            ) from None
        except Exception as error:  # the user's module or constructor may raise anything
            raise InputError(f"Cannot make task.env={task.env}: {said(error)}.") from error
        with made:
            spec = gymnasium.spec(made.unwrapped.spec.id)
            limit = task.max_episode_steps or spec.max_episode_steps
            return cls(
                replace(spec, kwargs=spec.kwargs | task.kwargs, max_episode_steps=limit),
                describe(made.observation_space, f"The observation space of {spec.id}"),
                describe(made.action_space, f"The action space of {spec.id}"),
            )

    @property
    def time_limit(self) -> int:
        return self.spec.max_episode_steps or TIME_LIMIT

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise InputError(f"The environment {self.spec.id} failed with {said(error)}.") from error


class Episodes(Protocol):
    environment: Environment

    def reset(self, members: int, seeds: Sequence[int]) -> np.ndarray:
        """The first inputs, `[members * len(seeds), inputs]`, before they are scaled."""

    def step(self, outputs: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The next inputs, the rewards, and which episodes have ended. Only those that were `live` count."""

    def close(self) -> None: ...


class EnvironmentCopies:
    """A copy for each episode. Unlike Gymnasium's SyncVectorEnv, it does not step those that have ended."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self._observations, self._actions = codec_of(environment.observations), codec_of(environment.actions)
        self._copies: list[Any] = []

    def reset(self, members: int, seeds: Sequence[int]) -> np.ndarray:
        import gymnasium

        with self.environment.blamed():
            while len(self._copies) < members * len(seeds):
                self._copies.append(gymnasium.make(self.environment.spec, disable_env_checker=True))
            starts = zip(self._copies, list(seeds) * members, strict=False)
            observations, _ = zip(*(copy.reset(seed=seed) for copy, seed in starts), strict=True)
            self._inputs = self._encoded(observations).astype(np.float32)
        return self._inputs

    def step(self, outputs: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        places, copies = live.nonzero()[0], self._copies
        actions = self._actions.unstack(self._actions.decode(outputs[places]))
        rewards, ended = np.zeros(len(live)), ~live
        with self.environment.blamed():
            results = [copies[at].step(action) for at, action in zip(places.tolist(), actions, strict=True)]
            observations, gains, terminated, truncated, _ = zip(*results, strict=True)
            self._inputs[places], rewards[places] = self._encoded(observations), np.ravel(gains)
            ended[places] = np.logical_or(terminated, truncated).ravel()
        return self._inputs, rewards, ended

    def _encoded(self, observations: Sequence[Any]) -> np.ndarray:
        return self._observations.encode(self._observations.stack(observations))

    def close(self) -> None:
        while self._copies:
            self._copies.pop().close()


class VectorEnvironment:
    """The environment's own vectorised form, which steps all episodes as arrays."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self._observations, self._actions = codec_of(environment.observations), codec_of(environment.actions)
        self._vector: Any = None

    def reset(self, members: int, seeds: Sequence[int]) -> np.ndarray:
        import gymnasium

        with self.environment.blamed():
            if self._vector is None or self._vector.num_envs != members * len(seeds):
                self.close()
                self._vector = gymnasium.make_vec(self.environment.spec, members * len(seeds))
            self._vector.np_random = _SharedGenerator(members, seeds)
            return self._observations.encode(self._vector.reset()[0])

    def step(self, outputs: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        actions = self._actions.decode(outputs)
        with self.environment.blamed():
            observations, rewards, terminated, truncated, _ = self._vector.step(actions)
            return self._observations.encode(observations), rewards, terminated | truncated

    def close(self) -> None:
        if self._vector is not None:
            self._vector.close()
            self._vector = None


class _SharedGenerator:
    """A vector environment has one generator for all its episodes, so no seed makes two of them alike.

    This one takes its place. Where a draw has a value for each episode, all members get the first member's.
    """

    def __init__(self, members: int, seeds: Sequence[int]) -> None:
        self._rng, self._places = np.random.default_rng(seeds), np.tile(np.arange(len(seeds)), members)

    def __getattr__(self, name: str) -> Any:
        return partial(self._draw, name) if name in SHARED_DRAWS else getattr(self._rng, name)

    def _draw(self, name: str, *arguments: Any, **named: Any) -> Any:
        drawn, count = getattr(self._rng, name)(*arguments, **named), len(self._places)
        # A mean or a bound of each episode's own may depend on what its member did.
        own = any(count in getattr(one, "shape", ()) for one in (*arguments, *named.values()))
        return (
            drawn
            if own or count not in np.shape(drawn)
            else drawn.take(self._places, drawn.shape.index(count))
        )
