"""The latency table, its cache and the timing of models, against a mock clock."""

import json
from functools import partial
from types import SimpleNamespace

import counted_clock
import numpy as np
import pytest
import torch
from torch import nn

from neuroevo.cascade.rates import PROBES, Units, cost_of
from neuroevo.core.errors import InputError
from neuroevo.data.log import CPU, Log
from neuroevo.runtimes import latency, machine_cache, timing
from neuroevo.runtimes.chains import link
from neuroevo.runtimes.latency import LatencyTable, read_table
from neuroevo.runtimes.model import TorchModel
from neuroevo.runtimes.model_timer import ModelTimer


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """The real timing and the real cache, with clocks that only `spend` moves."""
    state = SimpleNamespace(wall=0.0, cpu=0.0, day=0, cache=tmp_path / "cache")

    def spend(cpu, waiting=0.0):
        state.cpu += cpu
        state.wall += cpu + waiting

    state.spend = spend
    state.taking = lambda *seconds: lambda: partial(spend, *seconds)
    monkeypatch.setattr(timing, "time_of", counted_clock.real_time_of)
    monkeypatch.setattr(timing, "perf_counter", lambda: state.wall)
    monkeypatch.setattr(timing, "process_time", lambda: state.cpu)
    monkeypatch.setattr(timing, "MAX_ROUNDS", 5)
    monkeypatch.setattr(latency, "MachineCache", counted_clock.real_cache)
    monkeypatch.setattr(machine_cache, "time", SimpleNamespace(time=lambda: state.day * machine_cache.DAY))
    monkeypatch.setenv("NEUROEVO_CACHE_DIR", str(state.cache))
    return state


def test_a_slow_start_and_other_programs_do_not_count_but_waiting_for_a_server_does(clock):
    calls = iter([(5, 0), (0.03, 0.1), (0.01, 0.05), *[(0.02, 0.1)] * 9])
    assert timing.time_of(lambda: clock.spend(*next(calls))) == (pytest.approx(0.01), True)
    assert timing.time_of(partial(clock.spend, 1e-4, 0.1)) == (pytest.approx(0.1001), False)


def test_a_short_call_is_repeated_so_that_reading_the_clock_does_not_count(clock, monkeypatch):
    monkeypatch.setattr(timing, "process_time", lambda: clock.spend(1e-6) or clock.cpu)
    assert timing.time_of(partial(clock.spend, 1e-6)).seconds == pytest.approx(1e-6, rel=0.01)


def test_runs_share_a_time_until_it_expires_which_is_soon_if_the_machine_was_busy(clock):
    assert LatencyTable().seconds("secret quiet", clock.taking(1)) == 1
    assert LatencyTable().seconds("secret busy", clock.taking(1, 1)) == 1
    assert "secret" not in next(clock.cache.glob("*.json")).read_text()
    for clock.day, expected in ((0.5, [1, 1]), (2, [1, 3]), (31, [3, 3])):
        found = [LatencyTable().seconds(key, clock.taking(3)) for key in ("secret quiet", "secret busy")]
        assert found == expected


def test_of_two_parallel_runs_the_later_takes_the_time_of_the_earlier(clock):
    def overtaken():
        LatencyTable().seconds("work", clock.taking(1))
        return partial(clock.spend, 2)

    assert LatencyTable().seconds("work", overtaken) == 1


@pytest.mark.parametrize("damage", ["{", "[1]", '{"a": 1}', '{"a": ["x", "y"]}', "\0\xff"])
def test_a_damaged_cache_is_replaced(clock, damage):
    LatencyTable().seconds("work", clock.taking(1))
    next(clock.cache.glob("*.json")).write_bytes(damage.encode("latin-1"))
    assert [LatencyTable().seconds("work", clock.taking(n)) for n in (2, 3)] == [2, 2]


def test_a_cache_that_cannot_be_written_keeps_nothing(clock):
    clock.cache.touch()
    assert [LatencyTable().seconds("work", clock.taking(n)) for n in (2, 3)] == [2, 3]


def test_a_checkpoint_beats_a_replayed_table_which_beats_the_cache(clock, tmp_path):
    for key in "abc":
        LatencyTable().seconds(key, clock.taking(1))
    LatencyTable({"a": 3}, tmp_path / "latency.json").seconds("a", None)
    table = LatencyTable({"a": 2, "b": 2, "unused": 2}, tmp_path / "latency.json")
    assert [table.seconds(key, None) for key in "abc"] == [3, 2, 1]
    assert read_table(tmp_path) == {"a": 3, "b": 2, "c": 1}


@pytest.mark.parametrize(
    "content", [None, "{", json.dumps({"a": -1}), json.dumps({"test": {}}), '{"a": NaN}']
)
def test_a_file_that_is_no_table_is_refused(tmp_path, content):
    if content:
        (tmp_path / "latency.json").write_text(content)
    with pytest.raises(InputError, match="A latency table is"):
        read_table(tmp_path)


def test_timing_leaves_the_random_generator_as_a_cached_time_would(clock):
    state = torch.get_rng_state()
    LatencyTable().seconds("work", lambda: lambda: clock.spend(1 + float(torch.rand(()))))
    assert torch.equal(torch.get_rng_state(), state)


class Opaque(nn.Module):
    """PyTorch sees none of its work."""

    def __init__(self, spend, row, call=0.0):
        super().__init__()
        self.work = lambda x: spend(call + row * x.numel())

    def forward(self, x):
        self.work(x)
        return x


@pytest.mark.parametrize("batch_size", [1, 3, 32, 5000])
def test_work_outside_pytorch_is_measured_by_row_and_call(clock, batch_size):
    timer = ModelTimer(LatencyTable(), torch.zeros(100, 1), batch_size)
    model = Opaque(clock.spend, 1e-4, 1e-3)
    assert timer.cost(model) == pytest.approx((1e-4, 1e-3))
    assert timer.bare_seconds(model) == pytest.approx(1e-3 + 1e-4 * batch_size)


def test_a_cached_time_is_not_used_for_a_model_that_only_looks_the_same(clock):
    for row in (1e-3, 1e-2, 1e-3):
        timer = ModelTimer(LatencyTable(), torch.zeros(100, 1), 8)
        assert timer.cost(Opaque(clock.spend, row)).row == pytest.approx(row)


def test_a_slow_model_is_timed_on_few_rows(clock):
    assert ModelTimer(LatencyTable(), torch.zeros(300, 1), 256).cost(Opaque(clock.spend, 1)).row == 1
    assert clock.cpu < 20


@pytest.mark.parametrize(("batch_size", "width"), [(1, 6), (32, 11)])
def test_rows_are_padded_as_in_serving(clock, batch_size, width):
    lengths = 1 + np.arange(110) % 11
    x = Log.read(lambda rows: torch.zeros(len(rows), lengths[rows].max()), 110)
    cost = ModelTimer(LatencyTable(), x, batch_size).cost(Opaque(clock.spend, 1e-4))
    assert cost.row == pytest.approx(1e-4 * width)


class Part(TorchModel):
    kind = "mock"
    writes_state = True

    def __init__(self, spend, macs):
        super().__init__()
        self.spend = spend
        self.macs = macs
        self.reads_state = macs > 1

    def run(self, batch, rows, state=None):
        self.spend(1e-3 * self.macs * len(state["x"] if self.reads_state else rows))
        return batch[rows], {"x": batch[rows]}


def test_a_part_of_a_chain_is_timed_without_the_parts_before_it(clock):
    link(parts := [Part(clock.spend, macs) for macs in (1, 2, 3)])
    timer = ModelTimer(LatencyTable(), torch.zeros(100, 1), 8)
    assert [timer.cost(part).row for part in parts] == pytest.approx([1e-3, 2e-3, 3e-3])


def test_models_share_entries_unless_their_structures_differ():
    timer = ModelTimer(table := LatencyTable(), torch.zeros(10, 4, 8, 8), 8)
    sizes = []
    for stride in (1, 1, 2):
        timer.cost(nn.Conv2d(4, 4, 3, stride))
        sizes.append(len(table.entries))
    assert sizes == [2, 2, 4]


def test_the_rates_of_the_kernels_are_recovered_from_the_probes():
    for name, (row, call) in counted_clock.KERNEL_RATES.items():
        assert cost_of(Units(**{name: 1e9}), LatencyTable(), CPU) == pytest.approx((row, call), abs=1e-3)


def test_each_probe_does_the_work_that_it_states():
    for probe in PROBES:
        predict = probe.work(3, CPU)
        counted = Units.of(predict.func.__self__.members[0].model)
        assert all(stated == found for stated, found in zip(probe.units, counted, strict=True) if found)
        assert predict().stage.tolist() == [probe.defers] * 3
