"""One small model of each kind, with its answers and their comparison written out naively."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import neuroevo

BUDGET, TOLERANCE, TOP_K = 0.05, 0.3, 2


def lead(x):
    """Nearly linear, so that a small net answers most rows, but not all."""
    return 3 * x[..., 0] + 0.5 * x[..., 1] * x[..., 2]


def labels(x):
    return torch.stack([lead(x), 3 * x[:, 1] - 1 + x[:, 0] * x[:, 2], 2 * x[:, 2] + x[:, 0]], 1)


def tags(x):
    return torch.stack([torch.full_like(lead(x), 5), lead(x), -lead(x) - 1], 2)


def values(x):
    return torch.stack([10 + lead(x), x[:, 1]], 1)


def vectors(x):
    return torch.stack([lead(x), x[:, 1], x[:, 2], 2 + 0 * x[:, 0]], 1)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = globals()[function]
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(self.scale * x)


@dataclass(frozen=True)
class Grade(neuroevo.OutputSpec):
    """The output, rounded down to a whole number of steps."""

    step: float

    def decode(self, scores):
        return (scores[:, 0] / self.step).floor().long()

    def differ(self, answers, reference):
        return answers != reference

    def confidence(self, outputs):
        inside = outputs[:, 0] / self.step - self.decode(outputs)
        return torch.minimum(inside, 1 - inside)

    def describe(self):
        return "the grade differs"


@dataclass(frozen=True)
class WithinShare(neuroevo.OutputSpec):
    """A kind with only the two methods that are required."""

    share: float

    def decode(self, scores):
        return scores[:, 0]

    def differ(self, answers, reference):
        return (answers - reference).abs() > self.share * reference.abs()


def cosine_distance(first, second):
    return 1 - np.dot(first, second) / math.hypot(*first) / math.hypot(*second)


def best_documents(scores):
    best = sorted(range(len(scores)), key=lambda position: -scores[position])[:TOP_K]
    return best + [-1] * (TOP_K - len(best))


def real_tags(answer):
    return [tag for tag in answer if tag >= 0]


def padded(rows):
    return pad_sequence(rows, batch_first=True)


class Case(NamedTuple):
    function: str
    arguments: dict
    answer: Callable  # from the fallback's scores for one row, as a list
    differs: Callable
    wording: str
    field: str = "label"
    lengths: tuple[int, int] | None = None

    def rows(self, n, seed, spread=0.5):
        """With a wider `spread`, the model is further from linear."""
        rng = np.random.default_rng(seed)
        shapes = [(length, 3) for length in rng.integers(*self.lengths, n)] if self.lengths else [3] * n
        return [torch.tensor(rng.normal(size=shape) * [1, spread, spread]).float() for shape in shapes]

    def reference(self, rows):
        function = globals()[self.function]
        return [self.answer(function(row[None])[0].tolist()) for row in rows]

    def differing(self, answers, rows):
        return np.array(list(map(self.differs, answers, self.reference(rows))))


def are_apart(distance, limit, first, second):
    return distance(first, second) > limit


CASES = {
    "multilabel": Case(
        "labels",
        {"kind": "multilabel"},
        lambda scores: [score > 0 for score in scores],
        lambda first, second: first != second,
        "any label differs",
    ),
    "tagging": Case(
        "tags",
        {"kind": "tagging"},
        lambda scores: [token.index(max(token)) for token in scores],
        lambda first, second: real_tags(first) != second,
        "tag differs",
        lengths=(1, 4),
    ),
    "regression": Case(
        "values",
        {"kind": "regression", "tolerance": TOLERANCE},
        list,
        partial(are_apart, lambda first, second: np.abs(np.subtract(first, second)).max(), TOLERANCE),
        "more than 0.3 off",
        "value",
    ),
    "embedding": Case(
        "vectors",
        {"kind": "embedding", "tolerance": 0.002},
        list,
        partial(are_apart, cosine_distance, 0.002),
        "is above 0.002",
        "value",
    ),
    "ranking": Case(
        "lead",
        {"kind": "ranking", "top_k": TOP_K},
        best_documents,
        lambda first, second: set(first) != set(second),
        "best 2 documents",
        lengths=(1, 9),
    ),
    "own": Case(
        "values",
        {"kind": Grade(2.0)},
        lambda scores: scores[0] // 2,
        lambda first, second: first != second,
        "the grade differs",
    ),
    "own without a margin": Case(
        "values",
        {"kind": WithinShare(0.03)},
        lambda scores: scores[0],
        lambda first, second: abs(first - second) > 0.03 * abs(second),
        "WithinShare",
        "value",
    ),
}


def dataset(name, n=1500):
    return CASES[name].rows(n, 0)
