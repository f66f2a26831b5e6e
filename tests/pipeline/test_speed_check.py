"""A cascade that is measured as slower than its fallback loses its stages."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from neuroevo.cascade.assemble import Assembly, Guarantee
from neuroevo.cascade.certify import Budget
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.dense import DenseNetwork, perceptron
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.data.rows import Rows
from neuroevo.pipeline.settings import Settings
from neuroevo.pipeline.speed_check import unless_slower
from neuroevo.runtimes.latency import LatencyTable


class AsIfOnGpu(torch.Tensor):
    is_cpu = False
    __torch_function__ = torch._C._disabled_torch_function_impl  # its rows are plain tensors


def network(*widths) -> nn.Module:
    return DenseNetwork(perceptron(*widths), [4], torch.zeros(4), torch.ones(4)).requires_grad_(False)


@pytest.mark.parametrize(("threshold", "is_kept"), [(-1.0, True), (1e9, False)])
def test_the_stages_stay_only_if_they_save_time(threshold, is_kept):
    fallback = network(4, 512, 512, 2)
    spec = StageSpec("small", Combination((0,)), threshold)
    guard = Guard(torch.tensor([-9.0]), torch.tensor([9.0]))
    cascade = Cascade(
        Signature(shape=(4,), classes=("a", "b"), n_outputs=2),
        guard,
        [Member("small", network(4, 2))],
        [spec],
        fallback,
        1,
    )
    budget = Budget(max_added_error=0.01)
    guarantee = Guarantee(max_added_error=0.01, confidence=0.95, calibration_samples=300, certified=True)
    validation = Rows(torch.rand(50, 4).as_subclass(AsIfOnGpu), torch.zeros(50), np.arange(50))
    context = SimpleNamespace(
        settings=Settings(),
        splits=SimpleNamespace(validation=validation),
        latency=LatencyTable(),
        budget=budget,
    )
    found = unless_slower(context, Assembly(cascade, guarantee))
    assert len(found.cascade.stages) == found.guarantee.certified == is_kept
    assert found.cascade.fallback is fallback
    assert is_kept or ("times as long" in found.guarantee.reason and found.guarantee.dropped == ("small",))
