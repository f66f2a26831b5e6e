"""Removing whole blocks, such as residual blocks or transformer layers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Transform
from neuroevo.core.batches import Batch
from neuroevo.runtimes.runtime import NotApplicable
from neuroevo.train.distillation import divergence


class Skipped(nn.Module):
    """Takes the place of a block, and returns its input.

    If the block returned a tuple, `n_extra` is the number of items after the first. Otherwise it is None.
    """

    def __init__(self, n_extra: int | None) -> None:
        super().__init__()
        self.n_extra = n_extra

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return x if self.n_extra is None else (x, *[None] * self.n_extra)


class _Block(NamedTuple):
    stack: nn.Module  # the Sequential or ModuleList that holds it
    name: str
    module: nn.Module
    substitute: Skipped

    def drop(self) -> None:
        self.stack._modules[self.name] = self.substitute

    def restore(self) -> None:
        self.stack._modules[self.name] = self.module


@dataclass(frozen=True)
class DropBlocks(Transform):
    """Removes blocks whose output has the shape of their input.

    Attributes:
        blocks: the numbers of the blocks to remove, counted from 0 in the order in which they run. By
            default, those go first that change the scores least for the MACs that they save.
        target_share: in that default, blocks go until this share of the fallback's MACs is left.
        max_share: if more than this share is left in the end, the plan is not worth training.
    """

    blocks: tuple[int, ...] | None = None
    target_share: float = 1 / 8
    max_share: float = 0.3

    @torch.no_grad()
    def apply(self, model: nn.Module, job: CompressionJob, rng: np.random.Generator) -> nn.Module:
        blocks = _removable_blocks(model, job.sample)
        if self.blocks is not None:
            for number in self.blocks:
                blocks[number].drop()
            return model
        for block in _by_importance(blocks, model, job):
            is_last_of_stack = sum(not isinstance(child, Skipped) for child in block.stack.children()) <= 1
            if not is_last_of_stack and job.count_macs(model) > self.target_share * job.macs:
                block.drop()
        if job.count_macs(model) > self.max_share * job.macs:
            raise NotApplicable
        return model


def _by_importance(blocks: list[_Block], model: nn.Module, job: CompressionJob) -> list[_Block]:
    """Sort the blocks by the change in the scores per MAC saved. Those that save nothing are left out."""
    macs = job.count_macs(model)
    scores = model(job.sample)
    importance = {}
    for block in blocks:
        block.drop()
        saved = macs - job.count_macs(model)
        if saved > 0:
            importance[block] = divergence(model(job.sample), scores).item() / saved
        block.restore()
    return sorted(importance, key=importance.__getitem__)


def _removable_blocks(model: nn.Module, sample: Batch) -> list[_Block]:
    """Return the members of stacks that keep the shape of their input. Of nested ones, only the outermost."""
    found: dict[tuple[nn.Module, str], _Block] = {}

    def watch(stack: nn.Module, name: str, block: nn.Module) -> Any:
        def hook(_: nn.Module, inputs: Any, outputs: Any) -> None:
            is_tuple = isinstance(outputs, tuple)
            given = inputs[0] if inputs else None
            result = outputs[0] if is_tuple else outputs
            if isinstance(given, Tensor) and isinstance(result, Tensor) and given.shape == result.shape:
                found[stack, name] = _Block(
                    stack, name, block, Skipped(len(outputs) - 1 if is_tuple else None)
                )

        return block.register_forward_hook(hook)

    stacks = [module for module in model.modules() if isinstance(module, nn.Sequential | nn.ModuleList)]
    members = [(stack, name, child) for stack in stacks for name, child in stack.named_children()]
    hooks = [watch(stack, name, child) for stack, name, child in members if list(child.children())]
    model(sample)
    for hook in hooks:
        hook.remove()
    nested = {id(module) for block in found.values() for module in block.module.modules()}
    return [block for block in found.values() if id(block.stack) not in nested]
