"""Tiny random models of the kinds that users bring, each traced once."""

from functools import cached_property

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from neuroevo.compress.build import PlanBuilder
from neuroevo.compress.fixed_plans import FLOAT
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Plan
from neuroevo.compress.transforms.exits import EarlyExits
from neuroevo.compress.transforms.quantise import Quantise
from neuroevo.data.log import Log


class Built:
    """The compressed models of one module. They share one trace, and each is built when it is first read."""

    def __init__(self, model, x, batch_size=32):
        self.job = CompressionJob(model, x, batch_size=batch_size, budget=0.01)
        self.scores, self._quantise = self.job.scores, Quantise()
        self._builder = PlanBuilder(self.job, [FLOAT, Plan("", [self._quantise]), Plan("", [self._quantise])])
        (self.float,) = self.build()

    def build(self, *transforms):
        return self._builder.build(Plan("", transforms))

    @cached_property
    def int8(self):
        return self.build(self._quantise)[0]

    @cached_property
    def chain(self):
        return self.build(self._quantise, EarlyExits())

    def time_ratio(self):
        """The estimated time of the int8 model, relative to the float model's."""
        return self.job.row_seconds(self.int8) / self.job.row_seconds(self.float)


@pytest.fixture(scope="session")
def build():
    return Built


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.more = (outputs - inputs) // 2
        self.body = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1), nn.BatchNorm2d(outputs), nn.ReLU()),
            nn.Conv2d(outputs, outputs, 3, padding=1),
        )

    def forward(self, x):
        shortcut = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.more, self.more)) if self.more else x
        return (shortcut + self.body(x)).relu()


def residual_network():
    stem = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU()
    blocks = nn.Sequential(Block(16, 16), Block(16, 16), Block(16, 32), Block(32, 32))
    end = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(32, eps=1e-9, momentum=1), nn.Linear(32, 4)
    return nn.Sequential(*stem, blocks, *end)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.end = nn.Embedding(30, 64), nn.Linear(64, 3)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(64, 2, 128, batch_first=True) for _ in range(3)
        )

    def forward(self, batch):
        x, real = self.words(batch["tokens"]), batch["mask"]
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=real == 0)
        return 5 * self.end((x * real[..., None]).sum(1) / real.sum(1, True))


@pytest.fixture(scope="session")
def pictures():
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        x = F.interpolate(torch.rand(600, 3, 2, 2), 24, mode="bilinear")
        model = residual_network().eval()
        model[-2].train()(model[:-2](x))
    return model.eval(), x, Built(model, x)


@pytest.fixture(scope="session")
def sentences():
    rng = np.random.default_rng(0)
    rows = [torch.tensor(rng.integers(1, 30, rng.integers(2, 9))) for _ in range(600)]

    def fetch(positions):
        tokens = nn.utils.rnn.pad_sequence([rows[one] for one in positions], batch_first=True)
        return {"tokens": tokens, "mask": (tokens > 0).long()}

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, x = Reader().eval(), Log.read(fetch, len(rows))
    return model, x, Built(model, x, 1)
