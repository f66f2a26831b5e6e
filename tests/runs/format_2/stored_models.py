"""The models and inputs of the runs in this folder. Changing them would orphan those runs."""

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from torch import nn


def seeded(model):
    rng = np.random.RandomState(0)  # its draws are the same in every NumPy
    for weight in model.parameters():
        weight.data = torch.tensor(rng.randn(*weight.shape) / weight[0].numel() ** 0.5).float() * (
            weight.ndim > 1
        )
    return model.eval()


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(40, 8)
        self.head = nn.Sequential(
            nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 2)
        )
        seeded(self)

    def forward(self, tokens):
        real = (tokens > 0)[..., None]
        return 5 * (self.head(self.embedding(tokens)) * real).sum(1)


def token_rows(n, seed):
    rng = np.random.RandomState(seed)
    return [torch.tensor(rng.randint(1, 40, rng.randint(6, 20))) for _ in range(n)]


def padded(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def small_cnn():
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU()]
    for _ in range(3):
        layers += [nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()]
    model = seeded(nn.Sequential(*layers, nn.MaxPool2d(8), nn.Flatten(), nn.Linear(64, 2)))
    model[-1].bias.data = -model(images(200, 0)).median(0).values.detach()
    return model


def images(n, seed):
    return torch.tensor(np.random.RandomState(seed).rand(n, 3, 16, 16)).float()


def digits():
    return torch.tensor(load_digits().images[:60, None] / 16).float()


def table(n, seed):
    rng = np.random.RandomState(seed)
    frame = pd.DataFrame({"age": rng.normal(40, 10, n), "pay": rng.normal(0, 1, n)}).round(3)
    frame["city"] = rng.choice(["Leeds", "York", "Tinyplace"], n, p=[0.5, 0.497, 0.003])
    frame.loc[::17, "age"] = np.nan
    return frame.assign(y=np.where(frame["pay"] + (frame["city"] == "York") > 0.5, "yes", "no"))
