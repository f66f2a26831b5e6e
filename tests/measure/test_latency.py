import numpy as np
import pytest
import torch
from torch import nn

from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.models.frozen import Frozen, Reading
from neuroevo.cascade.module import Cascade
from neuroevo.measure.forms import Form, forms_of
from neuroevo.measure.latency import Arm, compare, measure_latency
from neuroevo.measure.operations import count_operations
from neuroevo.measure.workload import SHORT, Workload


def test_the_times_are_those_of_the_real_share_of_deferred_rows(bench):
    rows = measure_latency(bench.cascade, bench.rows, SHORT)
    assert [row["batch_size"] for row in rows] == [1, 32, 256]
    for row in rows:
        size, (low, high) = row["batch_size"], row["cascade_spread"]
        assert row["fallback_seconds"] == pytest.approx(size * 1e-4)
        assert row["fallback_rows_per_second"] == pytest.approx(1e4)
        assert row["cascade_seconds"] == pytest.approx(size * (1e-6 + 0.02 * 1e-4), rel=0.07)
        assert low <= row["cascade_seconds"] <= high


def test_a_heavy_fallback_gets_few_calls_and_no_batch_that_would_take_long(bench):
    bench.row_seconds, start = 0.01, bench.now
    rows = measure_latency(bench.cascade, bench.rows, SHORT)
    assert [row["batch_size"] for row in rows] == [1, 32] and max(bench.calls) == 32
    assert bench.now - start < 6  # on the fake clock


def test_the_served_size_is_timed_however_slow_and_compiling_is_not(bench):
    predict, compiled = bench.cascade.predict, set()

    def compiling(x):
        path = bool((x[:, 0] == 0).any())  # handing a row on is compiled apart
        bench.now += 5 * (path not in compiled)
        compiled.add(path)
        return predict(x)

    bench.cascade.predict = compiling
    rows = measure_latency(bench.cascade, bench.rows, SHORT)
    assert len(rows) == 3 and all(row["cascade_spread"][1] < 1e-5 * row["batch_size"] for row in rows)
    bench.row_seconds = 0.01
    rows = measure_latency(bench.cascade, bench.rows, SHORT._replace(served=300))
    assert [row["batch_size"] for row in rows] == [1, 32, 300]


def test_a_rival_is_timed_at_its_own_share_of_deferred_rows(bench):
    def rival(x):
        bench.now += 2e-6 * len(x) + 1e-4 * int((x[:, 0] == 0).sum())

    forms, rivals = {"as_is": Form(bench.cascade.fallback)}, {"rival": Arm(Form(rival), bench.rows, 0.02)}
    for row in compare(Arm(forms["as_is"], bench.rows, 0), forms, rivals, SHORT):
        assert row["rival_seconds"] == {"rival": pytest.approx(4e-6 * row["batch_size"], rel=0.07)}


def test_all_operations_are_counted_by_hand(bench):
    model, given = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 2)), bench.cascade
    cascade = Cascade(given.signature, given.guard, given.members, [given.stages[0].plan], model, 100)
    rows = Workload.of(cascade, torch.cat([bench.rows.x[10:], torch.full((10, 2), 99.0)]))
    stage, fallback = 2 + 2 + 6, 100 + 3 + 3 + 2  # edges, biases, margin; MACs, biases, ReLUs, biases
    mean = 4 + 0.99 * stage + 0.02 * (fallback + 6)  # ten rows are outside the guard
    assert count_operations(cascade, rows) == {
        "guard": 4,
        "stages": [stage],
        "fallback": fallback,
        "per_sample": pytest.approx(mean),
        "ratio": pytest.approx(fallback / mean),
    }


def test_arms_take_turns_after_a_warm_up_and_the_fastest_form_is_chosen_at_each_size(bench):
    order = []

    def form(name, per_call, per_row):
        def run(x):
            bench.now += per_call + per_row * len(x) + (name not in order) * 0.1  # the first call is slow
            order.append(name)

        return Form(run)

    forms = {"light": form("light", 0, 1e-3), "wide": form("wide", 1e-2, 0)}
    cascade = Arm(form("cascade", 5e-3, 0), bench.rows, 0)
    one, many = compare(cascade, forms, {}, SHORT._replace(batch_sizes=(32, 1)))
    assert (one["fallback_form"], many["fallback_form"]) == ("light", "wide")
    assert one["fallback_spread"] + many["fallback_spread"] == pytest.approx([1e-3, 1e-3, 1e-2, 1e-2])
    assert order[-8:] == ["cascade", "wide", "wide", "cascade"] * 2


def test_a_draw_keeps_each_stages_share_and_repeats_no_row():
    stage = np.repeat([0, 1, 2], [900, 80, 20])
    drawn = Workload(torch.arange(1000), stage, stage).draw(100, np.random.default_rng(0))
    assert np.bincount(drawn.stage).tolist() == [90, 8, 2]
    assert len(drawn.x.unique()) == 100 and (stage[drawn.x] == drawn.stage).all()


def test_every_form_computes_the_fallback_and_leaves_it_as_it_was():
    fallback, x = DenseNetwork.built_in("cnn", (3, 16, 16), 4).eval(), torch.rand(5, 3, 16, 16)
    fallback.fit_scaling(x)
    strides, forms = [weight.stride() for weight in fallback.parameters()], forms_of(fallback, x)
    assert set(forms) == {"as_is", "contiguous", "channels_last", "no_onednn"}
    for name, form in forms.items():
        with form.in_force():
            assert torch.backends.mkldnn.enabled == (name != "no_onednn")
            scores = form.run(form.batches(x, 5)[0])
        torch.testing.assert_close(scores, fallback(x))
    assert torch.backends.mkldnn.enabled
    assert [weight.stride() for weight in fallback.parameters()] == strides


def test_a_users_model_is_timed_bare_and_only_in_layouts_that_it_takes():
    class Viewing(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)

    model, x = Viewing(3, 2, 3), torch.rand(2, 3, 4, 4)
    forms = forms_of(Frozen(model, None, Reading(columns=[1, 0], probabilities=False, threshold=0.5)), x)
    assert set(forms) == {"as_is", "contiguous", "no_onednn"} and forms["as_is"].run is model


@pytest.mark.parametrize("row_seconds", [0.03, 0.12])
def test_a_turn_too_short_to_defer_a_row_still_pays_its_share_of_the_fallback(bench, row_seconds):
    bench.row_seconds = row_seconds
    (row,) = measure_latency(bench.cascade, bench.rows, SHORT._replace(batch_sizes=(1,), longest_turn=0.01))
    assert row["rows_per_round"] < 25
    assert row["cascade_seconds"] == pytest.approx(1e-6 + 0.02 * row_seconds)
