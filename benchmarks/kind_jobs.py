"""The models and the logs of kinds.py. A model that is trained here never sees the rows of its log."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from queries import queries_from
from sklearn.ensemble import RandomForestClassifier
from torch import Tensor, nn
from torchvision.datasets import MNIST, FashionMNIST
from torchvision.transforms.functional import InterpolationMode, rotate

# The classes of Fashion-MNIST that have each label.
GARMENT_LABELS = {
    "upper body": (0, 2, 3, 4, 6),
    "legs": (1, 3),
    "long sleeves": (2, 4, 6),
    "footwear": (5, 7, 9),
    "no garment": (5, 7, 8, 9),
}
EPOCHS = 6
MAX_DEGREES = 45
TOLERATED_DEGREES = 5.0


class Job(NamedTuple):
    """`make` takes the data folder and a file for trained weights, and returns the model and its log."""

    make: Callable[[Path, Path], tuple[Any, Any]]
    arguments: dict[str, Any]
    rows: int  # the most rows to time
    batch_size: int = 32


def sentences_in(data: Path) -> list[str]:
    return (data / "sentences.txt").read_text().strip().split("\n")


def trained(model: nn.Module, weights: Path, x: Tensor, y: Tensor, loss: Any) -> nn.Module:
    """Train the model with Adam, unless its `weights` have been saved."""
    if not weights.exists():
        optimiser = torch.optim.Adam(model.parameters())
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(x)).split(128):
                optimiser.zero_grad()
                loss(model(x[rows]), y[rows]).backward()
                optimiser.step()
        torch.save(model.state_dict(), weights)
    model.load_state_dict(torch.load(weights))
    return model.eval().requires_grad_(False)


def cnn(n_outputs: int) -> nn.Sequential:
    """Return a network with the layers of PyTorch's MNIST example."""
    torch.manual_seed(0)
    convolutions = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(
        *convolutions, nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, n_outputs)
    )


def garments(data: Path, weights: Path) -> tuple[nn.Module, Tensor]:
    """A CNN that learns five labels from 30,000 images. The log is the other 30,000."""
    images = FashionMNIST(data)
    x = images.data[:, None] / 255
    y = torch.stack([torch.isin(images.targets, torch.tensor(own)) for own in GARMENT_LABELS.values()], 1)
    loss = F.binary_cross_entropy_with_logits
    model = trained(cnn(len(GARMENT_LABELS)), weights, x[::2], y[::2].float(), loss)
    is_right = ((model(x[1:4000:2]) > 0) == y[1:4000:2]).all(1)
    print(f"The model gets all the labels right on {is_right.double().mean():.1%} of new images.")
    return model, x[1::2]


def angles(data: Path, weights: Path) -> tuple[nn.Module, Tensor]:
    """A CNN that learns by how many degrees 30,000 digits were rotated. The log is the other 30,000."""
    digits = MNIST(data).data[:, None] / 255
    degrees = np.random.default_rng(0).uniform(-MAX_DEGREES, MAX_DEGREES, len(digits))
    x = torch.stack([rotate(*pair, InterpolationMode.BILINEAR) for pair in zip(digits, degrees, strict=True)])
    y = torch.tensor(degrees).float()[:, None]
    model = trained(cnn(1), weights, x[::2], y[::2] / MAX_DEGREES, F.mse_loss)
    for parameter in model[-1].parameters():
        parameter *= MAX_DEGREES
    print(
        f"The model's RMSE is {F.mse_loss(model(x[1:4000:2]), y[1:4000:2]).sqrt():.1f} degrees on new images."
    )
    return model, x[1::2]


def forest(data: Path, _: Path) -> tuple[RandomForestClassifier, Tensor]:
    """A forest that is trained on half of the table. The log is the other half."""
    table = np.random.default_rng(0).permutation(np.loadtxt(data / "phoneme.csv", np.float32, delimiter=","))
    model = RandomForestClassifier(500, random_state=0).fit(table[::2, :-1], table[::2, -1].astype(int))
    return model, torch.tensor(table[1::2, :-1])


JOBS = {
    "reranker": Job(
        lambda data, _: ("cross-encoder/ms-marco-MiniLM-L6-v2", queries_from(sentences_in(data), 3000, 50)),
        {"kind": "ranking", "top_k": 3},
        60,
        batch_size=1,
    ),
    "tagger": Job(lambda data, _: ("dslim/bert-base-NER", sentences_in(data)), {}, 400, batch_size=1),
    "embedder": Job(
        lambda data, _: ("sentence-transformers/all-MiniLM-L6-v2", sentences_in(data)),
        {"tolerance": 0.01},
        1600,
    ),
    "garments": Job(garments, {"kind": "multilabel"}, 3200),
    "angles": Job(angles, {"kind": "regression", "tolerance": TOLERATED_DEGREES}, 3200),
    "forest1": Job(forest, {}, 512, batch_size=1),
    "forest32": Job(forest, {}, 512),
}
