"""A cascade whose every call moves a fake clock and a fake meter by a known amount."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.measure import energy, latency
from neuroevo.measure.workload import Workload
from neuroevo.nets.graph import Graph

IDLE_WATTS = 5


@pytest.fixture
def bench(monkeypatch):
    """Per row, the stage takes 1 us at 20 W and the fallback `row_seconds` at 50 W; 2% are deferred."""
    state = SimpleNamespace(now=0.0, joules=0.0, row_seconds=1e-4, calls=[])

    def spend(seconds, watts):
        state.now += seconds
        state.joules += seconds * watts

    class Fallback(nn.Module):
        def forward(self, x):
            spend(len(x) * state.row_seconds, 50)
            state.calls.append(len(x))
            return x

    net = Member("net", Graph.from_edges(2, 2, [0, 1], [2, 3], [1, 1]))
    x = torch.tensor([[0.0, 0.1]] * 20 + [[5.0, 0.0]] * 980)  # the deferred rows all come first
    signature = Signature(shape=(2,), classes=("a", "b"), n_outputs=2)
    state.cascade = Cascade(
        signature, Guard.around(x), [net], [StageSpec("net", Combination((0,)), 1.0)], Fallback(), 100
    )
    predict = state.cascade.predict
    state.cascade.predict = lambda x: spend(len(x) * 1e-6, 20) or predict(x)
    state.rows = Workload.of(state.cascade, x)
    for module in (latency, energy):
        monkeypatch.setattr(module, "perf_counter", lambda: state.now)
    monkeypatch.setattr(energy, "sleep", lambda seconds: spend(seconds, IDLE_WATTS))
    return state
