"""The models and the logs of kinds.py. A model that is trained here never sees the rows of its log."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from queries import queries_from
from sklearn.ensemble import RandomForestClassifier
from torch import Tensor, nn
from torchvision.datasets import FashionMNIST

# The classes of Fashion-MNIST that have each label.
GARMENT_LABELS = {
    "upper body": (0, 2, 3, 4, 6),
    "legs": (1, 3),
    "long sleeves": (2, 4, 6),
    "footwear": (5, 7, 9),
    "no garment": (5, 7, 8, 9),
}
HOURS = 24  # of the window from which the next hour's pollution is forecast
POLLUTION_TOLERANCE = 10.0  # in micrograms per cubic metre; the model's own error is about twice that


class Job(NamedTuple):
    """`make` takes the data folder and a file for trained weights, and returns the model and its log."""

    make: Callable[[Path, Path], tuple[Any, Any]]
    arguments: dict[str, Any]
    rows: int  # the most rows to time
    batch_size: int = 32


def sentences_in(data: Path) -> list[str]:
    return (data / "sentences.txt").read_text().strip().split("\n")


def trained(model: nn.Module, weights: Path, x: Tensor, y: Tensor, loss: Any, epochs: int) -> nn.Module:
    """Train the model with Adam, unless its `weights` have been saved."""
    if not weights.exists():
        optimiser = torch.optim.Adam(model.parameters())
        for _ in range(epochs):
            for rows in torch.randperm(len(x)).split(128):
                optimiser.zero_grad()
                loss(model(x[rows]), y[rows]).backward()
                optimiser.step()
        torch.save(model.state_dict(), weights)
    model.load_state_dict(torch.load(weights))
    return model.eval()


def garments(data: Path, weights: Path) -> tuple[nn.Module, Tensor]:
    """The CNN of PyTorch's MNIST example, trained on 30,000 images. The log is the other 30,000."""
    torch.manual_seed(0)
    images = FashionMNIST(data)
    x = images.data[:, None] / 255
    y = torch.stack([torch.isin(images.targets, torch.tensor(own)) for own in GARMENT_LABELS.values()], 1)
    convolutions = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, len(GARMENT_LABELS))
    model = nn.Sequential(*convolutions, *head)
    return trained(model, weights, x[::2], y[::2].float(), F.binary_cross_entropy_with_logits, 2), x[1::2]


class Forecaster(nn.Module):
    """A GRU that reads `[N, hours, 7]` standardised readings, and gives the pollution of the next hour."""

    def __init__(self, scale: float, centre: float) -> None:
        super().__init__()
        self.recurrent = nn.GRU(7, 64, batch_first=True)
        self.head = nn.Linear(64, 1)
        self.scale, self.centre = scale, centre

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.recurrent(x)[0][:, -1]) * self.scale + self.centre


def pollution(data: Path, weights: Path) -> tuple[nn.Module, Tensor]:
    """A forecaster that is trained on the first two years. The log is the other three."""
    torch.manual_seed(0)
    table = pd.read_csv(data / "pollution.csv")[["pm2.5", "DEWP", "TEMP", "PRES", "Iws", "Is", "Ir"]]
    readings = torch.tensor(table.ffill().dropna().to_numpy()).float()
    n_train = 2 * 365 * 24
    scale, centre = torch.std_mean(readings[:n_train], 0)
    x = ((readings - centre) / scale)[:-1].unfold(0, HOURS, 1).mT.contiguous()
    y = readings[HOURS:, :1]
    model = Forecaster(scale[0].item(), centre[0].item())
    return trained(model, weights, x[:n_train], y[:n_train], F.mse_loss, 10), x[n_train:]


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
    "pollution": Job(pollution, {"kind": "regression", "tolerance": POLLUTION_TOLERANCE}, 3200),
    "forest1": Job(forest, {}, 512, batch_size=1),
    "forest32": Job(forest, {}, 512),
}
