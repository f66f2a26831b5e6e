"""The 1,797 handwritten digits of 8x8 pixels that come with scikit-learn (Alpaydin and Kaynak; UCI)."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from neuroevo.data.task import Task


def load() -> Task:
    """Return the digits as images `[1, 8, 8]` with values from 0 to 1."""
    digits = load_digits()
    x = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    classes = tuple(str(name) for name in digits.target_names)
    train = TensorDataset(x, torch.tensor(digits.target))
    return Task(name="digits", train=train, classes=classes, plain_images=True, public=True)
