"""MNIST: handwritten digits, 28x28 (LeCun, Cortes and Burges)."""

from torchvision.datasets import MNIST

from neuroevo.data.task import Task

from .vision import vision_task


def load(data_dir: str, download: bool) -> Task:
    """Read MNIST from `data_dir`. With `download`, missing files are fetched first."""
    return vision_task("mnist", MNIST, data_dir, download)
