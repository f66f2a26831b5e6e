"""Fashion-MNIST: clothing, 28x28 (Xiao, Rasul and Vollgraf; Zalando)."""

from torchvision.datasets import FashionMNIST

from neuroevo.data.task import Task

from .vision import vision_task


def load(data_dir: str, download: bool) -> Task:
    """Read Fashion-MNIST from `data_dir`. With `download`, missing files are fetched first."""
    return vision_task("fashion_mnist", FashionMNIST, data_dir, download)
