"""A slim copy of the user's model: at a lower resolution, and without the blocks that it misses least."""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from neuroevo.cascade.models.frozen import Frozen
from neuroevo.core.batches import Batch
from neuroevo.core.failures import tolerating_errors
from neuroevo.nets.macs import counted
from neuroevo.train.distillation import divergence

AIM, MOST, CHEAP = 1 / 8, 0.3, 0.03  # shares of the model's MACs
LEAST_SIDE, LARGE_SIDE = 12, 192  # of the smaller image; from the latter on a side shrinks to a third


class Shrunk(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        if (side := min(x.shape[2:])) < 2 * LEAST_SIDE or x.ndim != 4:
            raise ValueError("only an image can shrink")
        return self.model(F.avg_pool2d(x, 3 if side >= LARGE_SIDE else 2))


class Skipped(nn.Module):
    """In the place of a block, which may have given a tuple with `more` items after its result."""

    def __init__(self, more: int | None) -> None:
        super().__init__()
        self.more = more

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return x if self.more is None else (x, *[None] * self.more)


@torch.no_grad()
def slimmed(fallback: Frozen, sample: Batch) -> tuple[Frozen, int] | None:
    """Ready for training, with its MACs; None if it cannot lose enough of those."""
    twin: Any = deepcopy(fallback.traceable(sample))
    twin.model.eval()
    macs = _lower_resolution(twin, sample, whole := _macs(twin, sample))

    scores, losses = twin(sample), {}
    for (owner, name), skip in _blocks(twin, sample).items():
        block = owner._modules[name]
        owner._modules[name] = skip
        if (saved := macs - _macs(twin, sample)) > 0:
            losses[owner, name, skip] = divergence(twin(sample), scores).item() / saved
        owner._modules[name] = block
    for owner, name, skip in sorted(losses, key=losses.__getitem__):
        # A stack keeps one of its blocks.
        if macs > AIM * whole and sum(not isinstance(one, Skipped) for one in owner.children()) > 1:
            owner._modules[name] = skip
            macs = _macs(twin, sample)
    if macs > MOST * whole:
        return None

    twin.requires_grad_(True)
    for module in twin.modules():
        module.training = isinstance(module, _BatchNorm)
    return twin, macs


def _lower_resolution(twin: Any, sample: Batch, whole: int) -> Any:
    """A cheap first convolution keeps the whole image, whose fine detail decides many close answers."""
    places: list[tuple[nn.Module, str, nn.Module]] = [(twin, "model", Shrunk(twin.model))]
    with tolerating_errors():  # there may be no such convolution
        places.insert(0, _after_first_convolution(twin, sample, whole))
    for owner, name, changed in places:
        before, owner._modules[name] = owner._modules[name], changed
        if (macs := _macs(twin, sample)) <= whole / 2:
            return macs
        owner._modules[name] = before  # it fails, or resizes its input itself
    return whole


def _after_first_convolution(twin: nn.Module, sample: Batch, whole: int) -> tuple[nn.Module, str, nn.Module]:
    """Where to put a pool: behind that convolution's batch normalisation, if it has one."""
    called: list[tuple[Any, Tensor]] = []
    leaves = [one for one in twin.modules() if isinstance(one, nn.Conv2d | _BatchNorm)]
    hooks = [one.register_forward_hook(lambda own, _, made: called.append((own, made))) for one in leaves]
    twin(sample)
    for hook in hooks:
        hook.remove()
    (first, made), (second, _) = called[:2]
    if made[0].numel() * first.weight[0].numel() > CHEAP * whole or min(made.shape[2:]) < 2 * LEAST_SIDE:
        raise ValueError("it is dear, or leaves too few pixels")
    last = second if isinstance(second, _BatchNorm) else first
    owner, name = next(
        (one, key) for one in twin.modules() for key, child in one.named_children() if child is last
    )
    return owner, name, nn.Sequential(last, nn.MaxPool2d(2))


def _macs(twin: nn.Module, sample: Batch) -> Any:
    with tolerating_errors():
        return counted(twin, sample).macs // 2
    return float("inf")


def _blocks(twin: nn.Module, sample: Batch) -> dict[tuple[nn.Module, str], Skipped]:
    """The members of a stack that give a tensor like the one they take. Of nested ones, the outer."""
    found: dict[tuple[nn.Module, str], Skipped] = {}

    def watch(owner: nn.Module, name: str, block: nn.Module) -> Any:
        def hook(_: nn.Module, inputs: Any, outputs: Any) -> None:
            several = isinstance(outputs, tuple)
            pair = (inputs or [None])[0], outputs[0] if several else outputs
            if all(isinstance(one, Tensor) for one in pair) and pair[0].shape == pair[1].shape:
                found[owner, name] = Skipped(len(outputs) - 1 if several else None)

        return block.register_forward_hook(hook)

    stacks = [one for one in twin.modules() if isinstance(one, nn.Sequential | nn.ModuleList)]
    hooks = [
        watch(owner, *child)
        for owner in stacks
        for child in owner.named_children()
        if list(child[1].children())
    ]
    twin(sample)
    for hook in hooks:
        hook.remove()
    inner = {id(one) for owner, name in found for one in owner.get_submodule(name).modules()}
    return {place: skip for place, skip in found.items() if id(place[0]) not in inner}
