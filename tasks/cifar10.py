"""CIFAR-10: colour photographs, 32x32 (Krizhevsky)."""

from torchvision.datasets import CIFAR10

from neuroevo.data.task import Task

from .vision import vision_task


def load(data_dir: str, download: bool) -> Task:
    """Read CIFAR-10 from `data_dir`. With `download`, missing files are fetched first."""
    return vision_task("cifar10", CIFAR10, data_dir, download)
