"""The settings of the search for a policy, checked against its environment."""

import math
from dataclasses import dataclass
from typing import Any

from neuroevo.control.environments import Environment
from neuroevo.control.guided import HIDDEN, NetLimits
from neuroevo.control.module_policy import PolicyModule
from neuroevo.control.policy import Policy
from neuroevo.control.spaces import codec_of
from neuroevo.control.task import GymTask
from neuroevo.core.errors import InputError
from neuroevo.evolve.encoding import Member
from neuroevo.evolve.evolution import Evolution
from neuroevo.evolve.neat.designer import NeatDesigner
from neuroevo.nets.graph import Graph

MODULE_POPULATION = 32
LEAST_GUIDED_STEPS = 15_000  # a critic would learn nothing from fewer


@dataclass(kw_only=True)
class SearchSetup:
    """What a search for a policy evolves, and how. Creating it refuses settings that do not fit together.

    Attributes:
        earlier: The policy that `task.start` names.
        module: The user's module, if that is what evolves.
    """

    environment: Environment
    task: GymTask
    designer: Any
    tuner: Any
    population: int | None
    generations: int | None
    seed: int
    earlier: Policy | None = None

    def __post_init__(self) -> None:
        environment = self.environment
        self.module = None
        if self.earlier and self.earlier.spaces != environment.spaces:
            raise InputError(f"The policy in task.start has other spaces than {environment.spec.id}.")
        if self.task.module:
            if self.designer != NeatDesigner() or self.tuner or self.task.recurrent:
                raise InputError(
                    "With task.module, drop designer, tuner and task.recurrent. They are for sparse nets."
                )
            weights = self.earlier.net.state_dict() if self.earlier else None
            self.module = PolicyModule(
                self.task.module, self.seed, environment.observations, environment.actions, weights
            )
        elif self.earlier:
            self._check_start(self.earlier.net.graph)
        self.evolution(self.seed, self.start)  # this checks the designer and the tuner
        if self.task.critic and (obstacle := self._obstacle_to_critic()):
            raise InputError(f"task.critic=true needs {obstacle}.")

    def _check_start(self, graph: Graph) -> None:
        if graph.recurrent and not self.task.recurrent:
            raise InputError("The policy in task.start has memory. Add task.recurrent=true.")
        if graph.macs > getattr(self.designer, "max_edges", math.inf):
            raise InputError(f"The policy in task.start has {graph.macs:,} edges. Raise designer.max_edges.")

    @property
    def name(self) -> str:
        """What the report calls the method."""
        return "module" if self.module else self.designer.name

    @property
    def start(self) -> Member | None:
        """The net of the earlier policy, as plain data."""
        if self.earlier is None:
            return None
        return self.module.template.weights() if self.module else self.earlier.net.graph

    @property
    def target(self) -> float:
        """The mean return at which the search stops: the user's, the environment's, or infinity."""
        given = (self.task.target_return, self.environment.spec.reward_threshold, math.inf)
        return next(value for value in given if value is not None)

    def _sizes(self) -> tuple[int, int]:
        return codec_of(self.environment.observations).size, codec_of(self.environment.actions).size

    def evolution(self, seed: int, start: Member | None) -> Evolution:
        """Create an `Evolution` that fits the environment. A module always starts from its own weights."""
        if self.module:
            return Evolution.from_module(
                self.module.template.module, self.population or MODULE_POPULATION, seed
            )
        options = {"population": self.population, "tuner": self.tuner, "start": start}
        return Evolution(*self._sizes(), self.designer, self.task.recurrent, seed, **options)

    def guided_limits(self, vectorised: bool) -> NetLimits | None:
        """Return the size of the critic's nets, or None to use no critic."""
        if self.task.critic is False or self._obstacle_to_critic():
            return None
        if vectorised and not self.task.critic:  # its steps are far cheaper than the critic's updates
            return None
        n_inputs, n_outputs = self._sizes()
        hidden = min(HIDDEN, self.designer.max_hidden) if "relu" in self.designer.activations else 0
        return NetLimits(n_inputs, hidden, n_outputs, self.designer.max_edges)

    def _obstacle_to_critic(self) -> str | None:
        """Return what a critic needs that this search lacks, if anything."""
        if not getattr(codec_of(self.environment.actions), "only_squashes", False):
            return "actions that are a bounded Box of floats"
        if self.module or self.task.recurrent:
            return "sparse nets without memory"
        if type(self.designer) is not NeatDesigner or self.tuner:
            return "designer=neat with no tuner"
        if self.task.budget(vectorised=False) < LEAST_GUIDED_STEPS:
            return f"task.steps of at least {LEAST_GUIDED_STEPS:,}"
        return None
