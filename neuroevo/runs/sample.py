"""The few inputs that a run folder keeps, on which its model can be timed again."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from neuroevo.errors import InputError
from neuroevo.measure.workload import Workload
from neuroevo.seeds import generator

SAMPLE = "sample.safetensors"
MAX_ROWS, MAX_VALUES = 2048, 4_000_000


def sample_file(rows: Workload) -> bytes:
    """Each stage answers the same share of it as of `rows`."""
    count = min(len(rows.x), MAX_ROWS, max(1, MAX_VALUES // rows.x[0].numel()))
    return save({"x": rows.draw(count, generator(0, "sample")).x.cpu().contiguous()})


def read_sample(folder: Path, shape: tuple[int, ...]) -> Tensor:
    try:
        x = load((folder / SAMPLE).read_bytes())["x"]
        if x.shape[1:] == shape and len(x):
            return x
    except (FileNotFoundError, SafetensorError, KeyError):
        pass
    raise InputError(f"{folder / SAMPLE} is missing or damaged. Name rows to time in input=PATH.")
