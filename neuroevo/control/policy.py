"""A net that acts in an environment."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from neuroevo.control.spaces import codec_of
from neuroevo.core.errors import InputError, one_line
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import SparseNet


class InputScaling(NamedTuple):
    """Centres and scales encoded observations for a net."""

    centre: np.ndarray  # [inputs], in float32
    scale: np.ndarray

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return (inputs.astype(np.float32, copy=False) - self.centre) / self.scale


class Policy:
    """An evolved controller, which `neuroevo.load` returns for a run of `task=gym`.

    It keeps no state of its own, so it can play several episodes at once.

    Args:
        net: The net, which reads scaled inputs.
        scaling: The scaling of those inputs.
        observations: The observation space, as `spaces.describe` gives it.
        actions: The action space, in the same form.
        smaller_nets: Pruned versions of the net.
    """

    def __init__(
        self,
        net: Graph | nn.Module,
        scaling: InputScaling,
        observations: dict[str, Any],
        actions: dict[str, Any],
        smaller_nets: Sequence[Graph] = (),
    ) -> None:
        self.net: Any = SparseNet(net) if isinstance(net, Graph) else net
        self.smaller_nets = list(smaller_nets)
        self.scaling = scaling
        self.spaces = {"observations": observations, "actions": actions}
        self.observations = codec_of(observations)
        self.actions = codec_of(actions)
        self.report: dict[str, Any] | None = None

    @property
    def front(self) -> list["Policy"]:
        """The policies on the run's front of return against size, from the smallest to this one."""
        observations, actions = self.spaces.values()
        return [*(Policy(net, self.scaling, observations, actions) for net in self.smaller_nets), self]

    def _step(self, inputs: np.ndarray, state: Any) -> tuple[np.ndarray, Any]:
        return self.net.step(inputs, state)

    def act(self, observation: Any, state: Any = None) -> tuple[Any, Any]:
        """Choose an action.

        Args:
            observation: One observation, as the environment gives it.
            state: The state from the previous call, or None at the start of an episode.

        Returns:
            An action for `env.step`, and the state for the next call.
        """
        try:
            inputs = self.observations.encode(self.observations.stack([observation]))
        except (ValueError, TypeError, LookupError) as error:
            paired = isinstance(observation, tuple) and len(observation) == 2 and type(observation[1]) is dict
            cause = "it is a pair, as env.reset() gives; pass its first item" if paired else one_line(error)
            raise InputError(f"act takes one observation of the policy's environment, but {cause}.") from None
        if not np.isfinite(inputs).all():
            raise InputError("The observation holds a value that is not finite.")
        outputs, state = self._step(self.scaling(inputs), state)
        return self.actions.unstack(self.actions.decode(outputs))[0], state
