"""Converting a policy to and from the structure and the tensors of a saved model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from neuroevo.control.policy import InputScaling, Policy
from neuroevo.control.spaces import codec_of
from neuroevo.core.errors import InputError
from neuroevo.nets.activations import NAMES
from neuroevo.runs.kinds import restore_graph, save_graph
from neuroevo.runtimes.model import Saved, under

POLICY = "policy"  # model.json has this key if the run holds a policy


class PolicyError(InputError):
    """Raised when a command that needs a model of rows is given the folder of a policy."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__(
            f"{folder} holds a policy from task=gym, not a model of rows; use it in Python with "
            "neuroevo.load(run_dir).act(observation, state)."
        )


def saved(policy: Policy) -> Saved:
    """Return the JSON structure and the tensors that store a policy."""
    tensors = {f"net.{name}": tensor for name, tensor in save_graph(policy.net.graph).tensors.items()}
    tensors |= {name: torch.tensor(array) for name, array in policy.scaling._asdict().items()}
    return Saved({POLICY: policy.spaces, "activations": NAMES}, tensors)


def restored(structure: dict[str, Any], tensors: dict[str, Tensor], report: dict[str, Any]) -> Policy:
    """Rebuild a policy from what `saved` returned, and attach the report of its run."""
    observations, actions = (structure[POLICY][role] for role in ("observations", "actions"))
    sizes = codec_of(observations).size, codec_of(actions).size
    graph = restore_graph(Saved({}, under("net", tensors)), *sizes, structure["activations"])
    policy = Policy(
        graph, InputScaling(tensors["centre"].numpy(), tensors["scale"].numpy()), observations, actions
    )
    policy.report = report
    return policy
