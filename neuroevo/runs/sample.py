"""The few inputs that a run folder may keep, on which its model can be timed again."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from neuroevo.core.errors import InputError
from neuroevo.core.seeds import generator
from neuroevo.measure.workload import Workload, sample_size

SAMPLE = "sample.safetensors"


def sample_file(rows: Workload) -> bytes:
    """Each stage answers the same share of it as of `rows`."""
    count = min(len(rows.x), sample_size(rows.x.shape[1:]))
    return save({"x": rows.draw(count, generator(0, "sample")).x.cpu().contiguous()})


def read_sample(folder: Path, shape: tuple[int, ...]) -> Tensor:
    try:
        x = load((folder / SAMPLE).read_bytes())["x"]
        if x.shape[1:] == shape and len(x):
            return x
    except (SafetensorError, KeyError):
        pass
    raise InputError(f"{folder / SAMPLE} is damaged. Delete it, or name rows to time in input=PATH.")
