"""Converting a policy to and from the structure and the tensors of a saved model."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from neuroevo.cascade.models.settings import OwnModelError
from neuroevo.cascade.models.weights import fit_weights
from neuroevo.control.module_policy import ModulePolicy, built_module
from neuroevo.control.policy import InputScaling, Policy
from neuroevo.control.spaces import codec_of
from neuroevo.core.errors import InputError
from neuroevo.nets.operations import NAMES
from neuroevo.runs.kinds import restore_graph, save_graph
from neuroevo.runtimes.model import Saved, under

POLICY = "policy"  # model.json has this key if the run holds a policy
MODULE = "module"  # and this one if the policy is a user's module


class PolicyError(InputError):
    """Raised when a command that needs a model of rows is given the folder of a policy."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__(
            f"{folder} holds a policy from task=gym, not a model of rows; use it in Python with "
            "neuroevo.load(run_dir).act(observation, state)."
        )


def saved(policy: Policy) -> Saved:
    """Return the JSON structure and the tensors that store a policy."""
    structure = {POLICY: policy.spaces, "activations": NAMES}
    tensors = {name: torch.tensor(array) for name, array in policy.scaling._asdict().items()}
    if isinstance(policy, ModulePolicy):
        return Saved(structure | {MODULE: policy.spec}, tensors | policy.net.state_dict(prefix=f"{MODULE}."))
    smaller = {f"smaller.{index}": graph for index, graph in enumerate(policy.smaller_nets)}
    for prefix, graph in ({"net": policy.net.graph} | smaller).items():
        tensors |= {f"{prefix}.{name}": tensor for name, tensor in save_graph(graph).tensors.items()}
    return Saved(structure | {"smaller_nets": len(smaller)}, tensors)


def restored(
    structure: dict[str, Any],
    tensors: dict[str, Tensor],
    report: dict[str, Any],
    module: nn.Module | None,
    trust_code: bool,
) -> Policy:
    """Rebuild a policy from what `saved` returned, and attach the report of its run.

    The last two arguments are those of `neuroevo.load`.
    """
    observations, actions = (structure[POLICY][role] for role in ("observations", "actions"))
    scaling = InputScaling(tensors["centre"].numpy(), tensors["scale"].numpy())
    policy: Policy
    if MODULE in structure:
        try:
            net = _module_for(structure[MODULE], module, trust_code)
            fit_weights(net, under(MODULE, tensors), "the run")
        except InputError as error:  # the run's files are not at fault
            raise OwnModelError(str(error)) from error
        policy = ModulePolicy(net.eval(), scaling, observations, actions)
        policy.spec = structure[MODULE]
    elif module is not None:
        raise OwnModelError("The policy of this run is a sparse net, so leave the module out.")
    else:
        sizes = codec_of(observations).size, codec_of(actions).size
        prefixes = ["net", *(f"smaller.{index}" for index in range(structure.get("smaller_nets", 0)))]
        graph, *smaller = (
            restore_graph(Saved({}, under(prefix, tensors)), *sizes, structure["activations"])
            for prefix in prefixes
        )
        policy = Policy(graph, scaling, observations, actions, smaller)
    policy.report = report
    return policy


def _module_for(spec: Any, given: nn.Module | None, trust_code: bool) -> nn.Module:
    if given is not None:
        return copy.deepcopy(given)
    if not trust_code:
        raise InputError(
            "This policy is a module of your own. Pass one of its kind to neuroevo.load as module=, or set "
            f"trust_code=true to import and call {spec.get('_target_')}."
        )
    return built_module(spec)
