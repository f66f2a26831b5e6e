"""Hardware energy counters: RAPL for processors, NVML for NVIDIA cards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

POWERCAP = Path("/sys/class/powercap")


class NoReading(Exception):
    """Its message says why the counter cannot be used."""


class Counter(NamedTuple):
    source: str
    covers: str
    joules: Callable[[], float]  # a running total


@contextmanager
def counter_for(device: torch.device) -> Iterator[Counter]:
    """Raises `NoReading`, on entry or at any later read."""
    if device.type == "cuda":
        with _nvml(device) as counter:
            yield counter
        return
    try:
        yield _rapl()
    except PermissionError:
        raise NoReading("the RAPL counters are readable only by root") from None
    except OSError as error:
        raise NoReading(f"the RAPL counters cannot be read ({error.strerror})") from None


def _rapl() -> Counter:
    # intel-rapl-mmio repeats the packages, and AMD's zones go by Intel's name.
    names = {zone: (zone / "name").read_text().strip() for zone in sorted(POWERCAP.glob("intel-rapl:*"))}
    # A package holds its core and uncore zones but not its memory, and psys holds them all.
    zones = [zone for zone, name in names.items() if name.startswith("package")]
    if zones:
        zones += [zone for zone, name in names.items() if name == "dram"]
    else:
        zones = [zone for zone, name in names.items() if name == "psys"][:1]
    if not zones:
        raise NoReading("this machine has no RAPL counters")

    def read(file: str) -> list[int]:
        try:
            return [int((zone / file).read_text()) for zone in zones]
        except ValueError:
            raise NoReading(f"RAPL's {file} does not hold a number") from None

    ranges, last, total = read("max_energy_range_uj"), read("energy_uj"), 0

    def joules() -> float:
        nonlocal last, total
        now = read("energy_uj")
        total += sum(b - a + size * (b < a) for a, b, size in zip(last, now, ranges, strict=True))
        last = now
        return total / 1e6

    return Counter("rapl", ", ".join(names[zone] for zone in zones), joules)


@contextmanager
def _nvml(device: torch.device) -> Iterator[Counter]:
    try:
        import pynvml
    except ImportError:
        raise NoReading("nvidia-ml-py is not installed") from None
    try:
        pynvml.nvmlInit()
        try:
            # By UUID, as NVML's numbers ignore CUDA_VISIBLE_DEVICES.
            card = torch.cuda.get_device_properties(device)
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{card.uuid}")
            yield Counter("nvml", card.name, lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise NoReading(f"NVML cannot read this card's energy ({error})") from None
