from types import SimpleNamespace

import pytest

from neuroevo.cli.config import composed, settings_of
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.data.splitter import Splitter
from neuroevo.evolve.search import Search
from neuroevo.measure import search_cost
from neuroevo.measure.search_cost import SearchCost, payback
from neuroevo.pipeline import flow
from neuroevo.pipeline.context import Context
from neuroevo.train.trainer import EvaluationCounter


@pytest.fixture(scope="module")
def context(blobs, quick):
    brief = ["tuner.polish=2", "tuner.steps=5", "tuner.cma_evaluations=0", "fallback.epochs=2"]
    settings = settings_of(composed([*quick, *brief, "augment={shift:0,rotate:0,stretch:0}"]))
    splitter = Splitter(blobs(), settings.split)
    splits = splitter.splits(splitter.parts(calibrate=True, test=True))
    return lambda folder: Context(splits, settings, checkpoints=Checkpoints(folder))


def test_seconds_add_up_over_sittings_and_leave_out_the_fallback(context, tmp_path, monkeypatch):
    clock, step, get_fallback = SimpleNamespace(now=0.0, steps=0), Search.step, flow.get_fallback

    def slow_fallback(context):
        clock.now += 1000
        return get_fallback(context)

    def slow_step(self):
        clock.steps += 1
        if clock.steps == 5:
            raise KeyboardInterrupt
        clock.now += 10
        return step(self)

    monkeypatch.setattr(search_cost, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(flow, "get_fallback", slow_fallback)
    monkeypatch.setattr(Search, "step", slow_step)
    with pytest.raises(KeyboardInterrupt):
        flow.fit(context(tmp_path))
    resumed, retraced, unbroken = (flow.fit(context(folder)).cost for folder in (tmp_path, tmp_path, None))
    assert resumed == retraced == unbroken and unbroken.seconds == 10 * (clock.steps - 1) / 2


def test_the_modelled_macs_are_near_a_count_of_the_nets_run(context, monkeypatch):
    run, counted = EvaluationCounter.run, []

    def counting(self, net, x):
        counted.append(net.macs * len(x))
        return run(self, net, x)

    monkeypatch.setattr(EvaluationCounter, "run", counting)
    fitted = flow.fit(context(None))
    asked = 1500 - 300  # the fallback scores each row once, but for the test rows
    assert fitted.cost.macs - asked * fitted.fallback.macs == pytest.approx(3 * sum(counted), rel=0.25)


@pytest.mark.parametrize(
    ("saved_macs", "deferred", "cascade", "fallback", "by_macs", "by_time"),
    [
        (300, 0.1, 1.0, 3.0, 4, 120),
        (300, 0.1, 3.0, 1.0, 4, None),
        pytest.param(0, 0.0, 1.0, 3.0, None, 120, id="a compressed stage saves time but no MACs"),
        pytest.param(0, 1.0, 1.0, 1.1, None, None, id="the fallback alone differs from itself by noise"),
        (-5, 0.0, 1.0, None, None, None),
    ],
)
def test_payback(saved_macs, deferred, cascade, fallback, by_macs, by_time):
    timing = {"batch_size": 4, "cascade_seconds": cascade, "fallback_seconds": fallback}
    timing["deferred_share"] = deferred
    repaid = payback(SearchCost(60.0, 1, 1000), saved_macs, timing)
    assert (repaid["by_macs"], repaid["by_time"]) == (by_macs, by_time)
