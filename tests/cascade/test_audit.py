import copy
import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from neuroevo import Cascade, Graph, InputError
from neuroevo.cascade.audit import Evidence
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class BySecond(nn.Module):
    rows = 0

    def forward(self, x):
        self.rows += len(x)
        return torch.stack([x[:, 1], -x[:, 1]], 1)


def cascade(compiled=True):
    """The stage goes by the sign of the first input if that is beyond 1, and the fallback by the second's."""
    pool = [Member("net", Graph.from_edges(2, 2, [0], [2], [1.0]))]
    signature, guard = (
        Signature(shape=(2,), classes=("a", "b"), n_outputs=2),
        torch.tensor([[-3.0, -3], [3, 3]]),
    )
    model = Cascade(
        signature, Guard.around(guard), pool, [StageSpec("net", Combination((0,)), 1.0)], BySecond(), 9
    )
    model.report, model.compiled = {"guarantee": {"max_disagreement": 0.02, "confidence": 0.95}}, compiled
    return model


def traffic(n, disagreement, answered=0.5, seed=0):
    rng = np.random.default_rng(seed)
    kind = rng.random(n)
    first = np.where(kind < answered, 2, 0) + rng.random(n) / 2
    return torch.tensor(np.column_stack([first, np.where(kind < disagreement, -1, 1)])).float()


def test_it_samples_only_answered_rows_and_changes_no_answer():
    model, x = cascade().audit(0.25), traffic(8000, 0.01)
    before = torch.get_rng_state()
    labels = torch.cat([model.predict(part).label for part in x.split(100)])
    counters, deferred = model.auditor.counters(), int((x[:, 0] < 1).sum())
    assert torch.equal(labels, cascade().predict(x).label) and torch.equal(before, torch.get_rng_state())
    assert counters["rows_by_stage"] == [8000 - deferred, deferred] and counters["state"] == "watching"
    assert counters["audited"] == model.fallback.rows - deferred == pytest.approx(1000, abs=100)
    assert counters["audit_macs"] == 9 * counters["audited"] and json.loads(json.dumps(counters)) == counters
    assert counters["disagreement"] == pytest.approx(0.01, abs=0.005)


def test_the_budget_is_over_all_rows_not_the_answered_ones():
    model = cascade().audit(1)
    for part in traffic(20_000, 0.015, answered=0.1).split(500):  # 15% of the stage's answers differ
        model.predict(part)
    assert model.auditor.counters()["state"] == "watching"


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("call", ["predict", "forward"])
def test_a_broken_budget_warns_once_and_leaves_all_to_the_fallback_until_reset(compiled, call):
    model, x = cascade(compiled).audit(0.2), traffic(4000, 0.2)
    with pytest.warns(RuntimeWarning, match="2% disagreement broken") as warned:
        for part in x.split(100):
            getattr(model, call)(part)
    assert len(warned) == 1 and model.auditor.counters()["state"] == "broken"
    out = model.predict(torch.cat([x, torch.full((1, 2), torch.nan)]))
    assert out.label.tolist() == [*(x[:, 1] < 0).long().tolist(), -1]
    assert (out.stage == 1).all() and (out.macs[:-1] == 9).all() and torch.equal(model(x), model.fallback(x))
    assert model(x[:0]).shape == (0, 2) and model(x.clone().requires_grad_()).requires_grad
    model.auditor.reset()
    assert (model.predict(traffic(50, 0)).stage == 0).any() and model.auditor.counters()["rows"] == 50
    assert model.audit(0).auditor is None


def test_copies_in_one_call_are_no_proof_but_in_call_after_call_they_are():
    model, burst = cascade().audit(1), torch.tensor([[2.0, -1]]).expand(10, 2)
    model.predict(torch.cat([traffic(90, 0), burst]))
    assert not model.auditor.broken
    with pytest.warns(RuntimeWarning):
        for _ in range(5):
            model.predict(torch.cat([traffic(90, 0), burst]))


def alarm(counts, expected, copies=1):
    """The call at which it comes."""
    evidence = Evidence()
    logs = (evidence.add(expected, count * copies, count) for count in counts)
    return next((call for call, log in enumerate(logs) if log >= math.log(20)), math.inf)


@pytest.mark.parametrize("copies", [1, 20])
def test_false_alarms_stay_within_the_level_at_the_budget(copies):
    counts = np.random.default_rng(0).binomial(100, 0.002, (300, 400)).tolist()
    assert np.isfinite([alarm(one, 0.2 * copies, copies) for one in counts]).mean() <= 0.05


def test_a_long_good_past_does_not_hide_a_change():
    rng = np.random.default_rng(0)
    past, now = rng.binomial(100, 0.005, 5000).tolist(), rng.binomial(100, 0.03, 100).tolist()
    assert alarm(now, 1) < 10 and 5000 < alarm(past + now, 1) < 5030


def test_threads_lose_no_count_and_copies_go_on_alike():
    model, x = cascade().audit(0.5, seed=3), traffic(8, 0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.predict, [x] * 200))
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model]
    for twin in twins:
        twin.predict(traffic(400, 0))
    assert {(one.auditor.counters()["rows"], one.auditor.counters()["audited"]) for one in twins} == {
        (2000, model.auditor.counters()["audited"])
    }


def test_a_run_certified_by_added_error_is_held_to_a_bound_on_its_test_rows():
    model = cascade()
    model.report = {"guarantee": {"confidence": 0.95}, "test": {"samples": 100}}
    with pytest.raises(InputError, match="max_disagreement"):
        model.audit()
    assert model.audit(max_disagreement=0.1).auditor.counters()["basis"] == "stated"
    model.report["test"]["disagreement"] = 0.0
    assert model.audit().auditor.budget == (pytest.approx(1 - 0.05**0.01), 0.95, "tested")
    for arguments in ({"share": 2}, {"share": math.nan}, {"max_disagreement": 1}):
        with pytest.raises(InputError):
            model.audit(**arguments)
