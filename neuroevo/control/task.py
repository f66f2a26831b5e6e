"""The settings of `task=gym`."""

import math
from dataclasses import dataclass, field
from typing import Any

from neuroevo.core.errors import InputError, check_range

# The default budgets of environment steps, on separate instances and in a vector environment.
STEPS = 10_000_000
VECTOR_STEPS = 100_000_000
MAX_EPISODES = 256  # for each net in a generation
TIME_LIMIT = 1000  # for episodes that do not end by themselves
LONGEST_EPISODE = 20_000  # an episode that lasts this long counts as endless
MAX_WORKERS = 8


@dataclass(kw_only=True)
class GymTask:
    """A Gymnasium environment, and how long to search for a policy."""

    env: str  # a registered id, such as CartPole-v1; MODULE:ID imports your module first
    kwargs: dict[str, Any] = field(default_factory=dict)  # arguments for the environment's constructor
    # The steps after which an episode is cut off. None: the environment's own limit, or 1,000 if its
    # episodes never end.
    max_episode_steps: int | None = None
    recurrent: bool = False  # give the nets memory, for observations that hide a part of the state
    # Evolve the weights of your own module in place of a sparse net. Give it as {_target_, arguments}.
    module: Any = None
    # Let a learnt critic propose mutations too. None: wherever it can, which needs continuous bounded
    # actions, the default designer with no tuner, and no memory, module or vector environment.
    critic: bool | None = None
    start: str | None = None  # the folder of a finished run, whose policy the search continues from
    # The budget in environment steps, of which validation takes at most a fifth. None: 10 million, or 100
    # million with a vector environment.
    steps: float | None = None
    # The search stops once the champion's mean return is safely above this; inf: never. None: the
    # environment's reward_threshold, if it has one.
    target_return: float | None = None
    # Episodes for each net in a generation of selection. None: as many as it takes to tell the nets apart.
    episodes: int | None = None
    # The episodes on which the champion is chosen; fewer if task.steps has no room to validate enough nets.
    validation_episodes: int = 100
    test_episodes: int = 100  # the new episodes on which the champion is scored at the end
    # Processes that play episodes; their number changes no result. None: as many as PyTorch has threads, up
    # to 8.
    workers: int | None = None

    def __post_init__(self) -> None:
        for name in ("max_episode_steps", "steps"):
            check_range(f"task.{name}", getattr(self, name), 1)
        check_range("task.episodes", self.episodes, 1, MAX_EPISODES)
        check_range("task.workers", self.workers, 1, 1024)
        for name in ("validation_episodes", "test_episodes"):
            check_range(f"task.{name}", getattr(self, name), 2, 100_000)
        if self.target_return is not None and not self.target_return > -math.inf:
            raise InputError(f"task.target_return must be a number or inf, not {self.target_return}.")
        if "max_episode_steps" in self.kwargs:
            raise InputError("Write task.max_episode_steps in place of task.kwargs.max_episode_steps.")

    def budget(self, vectorised: bool) -> int:
        """Return the number of environment steps that the search may take."""
        return math.ceil(self.steps or (VECTOR_STEPS if vectorised else STEPS))

    @property
    def name(self) -> str:
        """The id of the environment without its module and namespace, so that it can name a folder."""
        return self.env.rpartition(":")[2].rpartition("/")[2]
