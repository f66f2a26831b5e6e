"""The readers, against fake counters."""

import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from neuroevo.measure import energy
from neuroevo.measure.energy import Counter, NoReading, counter_for
from neuroevo.measure.workload import SHORT
from neuroevo.report.verdict import energy_line

CPU, TIMING = (
    torch.device("cpu"),
    {"cascade_seconds": 0.003, "fallback_seconds": 0.001, "batch_size": 1000, "fallback_form": "as_is"},
)


@pytest.fixture
def zone(tmp_path, monkeypatch):
    monkeypatch.setattr(energy, "POWERCAP", tmp_path)

    def write(folder, name, microjoules):
        (tmp_path / folder).mkdir(exist_ok=True)
        for file, value in {"name": name, "energy_uj": microjoules, "max_energy_range_uj": 1000}.items():
            (tmp_path / folder / file).write_text(f"{value}\n")

    return write


def test_a_counter_that_wraps(zone):
    zone("intel-rapl:0", "package-0", 990)
    with counter_for(CPU) as counter:
        zone("intel-rapl:0", "package-0", 10)
        assert counter.joules() == pytest.approx(20e-6)
        zone("intel-rapl:0", "package-0", 5)
        assert counter.joules() == pytest.approx(1015e-6)


@pytest.mark.parametrize(
    ("used", "total"),
    [
        ({":0": ("package-0", 100), ":0:0": ("core", 60), ":1": ("psys", 300)}, 100),
        ({":0": ("package-0", 100), "-mmio:0": ("package-0", 100), ":0:1": ("uncore", 9)}, 100),
        ({":0": ("package-0", 100), ":0:0": ("dram", 7), ":1": ("package-1", 20)}, 127),
        ({":0": ("psys", 300)}, 300),
    ],
)
def test_each_joule_is_counted_once(zone, used, total):
    for place, (name, _) in used.items():
        zone(f"intel-rapl{place}", name, 0)
    with counter_for(CPU) as counter:
        for place, reading in used.items():
            zone(f"intel-rapl{place}", *reading)
        assert counter.joules() == pytest.approx(total * 1e-6)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("absent", "no RAPL"), ("denied", "only by root"), ("empty", "a number"), ("still", "does not move")],
)
def test_without_a_working_counter_the_model_is_used_and_named(bench, zone, monkeypatch, fault, reason):
    read = Path.read_text

    def denied(path):
        if path.name == "energy_uj":
            raise PermissionError(13, "Permission denied")
        return read(path)

    if fault != "absent":
        zone("intel-rapl:0", "package-0", "" if fault == "empty" else 500)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_text", denied if fault == "denied" else read)
        result = energy.measure_energy(bench.cascade, bench.rows, TIMING, SHORT)
    assert result["source"] == "model" and "modelled" in energy_line(result) and reason in energy_line(result)
    # One thread, at an assumed 10 W: the clock's verdict, whatever the MACs say.
    assert result["fallback_joules"] == pytest.approx(10 * 0.001 / TIMING["batch_size"])
    assert result["cascade_joules"] == pytest.approx(3 * result["fallback_joules"])
    assert "3.0x more" in energy_line(result)


def test_a_counter_that_lags_gives_each_arms_joules_and_the_idle_power(bench, monkeypatch):
    shown = {}

    def joules():  # it moves every 70 ms
        return shown.setdefault(int(bench.now / 0.07), bench.joules)

    monkeypatch.setattr(energy, "counter_for", lambda _: nullcontext(Counter("nvml", "a card", joules)))
    result = energy.measure_energy(bench.cascade, bench.rows, TIMING, SHORT._replace(window=0.1))
    assert result["fallback_joules"] == pytest.approx(50 * 1e-4)
    assert result["cascade_joules"] == pytest.approx(20 * 1e-6 + 0.02 * 50 * 1e-4, rel=0.03)
    assert result["idle_watts"] == pytest.approx(5)
    assert result["source"] == "nvml" and "measured by NVML" in energy_line(result)


@pytest.fixture
def nvml(monkeypatch):
    """Two cards, of which CUDA sees only the second, as under CUDA_VISIBLE_DEVICES=1."""
    real, cards, sessions = pytest.importorskip("pynvml"), {"GPU-aa": 1_000, "GPU-bb": 7_500}, []

    def read(handle):
        if cards[handle] is None:
            raise real.NVMLError(real.NVML_ERROR_NOT_SUPPORTED)
        return cards[handle]

    monkeypatch.setattr(real, "nvmlInit", lambda: sessions.append(1))
    monkeypatch.setattr(real, "nvmlShutdown", sessions.pop)
    monkeypatch.setattr(real, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(real, "nvmlDeviceGetTotalEnergyConsumption", read)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="bb", name="B"))
    yield cards
    assert not sessions


def test_the_card_is_found_by_its_uuid(nvml):
    with counter_for(torch.device("cuda:0")) as counter:
        assert (counter.source, counter.covers, counter.joules()) == ("nvml", "B", 7.5)


def test_a_card_without_a_counter_or_a_missing_library_is_named(nvml, monkeypatch):
    nvml["GPU-bb"] = None
    with pytest.raises(NoReading, match="Not Supported"), counter_for(torch.device("cuda")) as counter:
        counter.joules()
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(NoReading, match="nvidia-ml-py"), counter_for(torch.device("cuda")):
        pass
