"""A model that may not be a classifier is refused before the fit, unless its kind is stated."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import neuroevo
from neuroevo import InputError
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner

X = torch.randn(600, 6, generator=torch.Generator().manual_seed(0))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.wide = function, nn.Parameter(torch.zeros(6, 20_000))

    def forward(self, x):
        return self.function(x + (x @ self.wide)[..., :6])


class Negation(nn.Module):
    def forward(self, x):
        return -x.float()


def fit(function, x=X, **arguments):
    search = SearchSettings(generations=1, population=2, restarts=1, halvings=0)
    tuner = HybridTuner(polish=5, cma_evaluations=0)
    settings = neuroevo.Settings(device="cpu", search=search, tuner=tuner, copies=False)
    return neuroevo.fit_cascade(
        x, fallback=Function(function), max_disagreement=0.1, settings=settings, verbose=False, **arguments
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 5.6 + x[:, :1], "one output.*binary.*regression.*ranking"),
        (lambda x: x[:, 0], "one output"),
        (lambda x: x[:, :4].sigmoid(), "multi-label"),
        (lambda x: F.normalize(x), "embedding"),
        (lambda x: x.view(-1, 3, 2), "tags tokens"),
        (lambda x: F.dropout(x[:, :2]), "randomness"),
    ],
    ids=["regressor", "reranker", "multi-label", "embedder", "tagger", "dropout"],
)
def test_the_kind_is_asked_for_if_the_outputs_are_no_class_scores(function, message):
    with pytest.raises(InputError, match=message):
        fit(function)


def test_a_tagger_of_ragged_rows_is_refused():
    rows = [X[row : row + 2 + row % 5] for row in range(500)]
    with pytest.raises(InputError, match="tags tokens"):
        fit(lambda x: x[..., 0], rows, collate_fn=partial(pad_sequence, batch_first=True))


@pytest.mark.parametrize(
    "function", [lambda x: x[:, :1], lambda x: x[:, 0].sigmoid()], ids=["logit", "chance"]
)
def test_one_output_is_a_yes_or_no_once_the_user_says_so(function):
    cascade = fit(function, kind="binary")
    found = cascade.predict(-X)
    assert cascade.stages and (found.label != (-X[:, 0] > 0)).float().mean() < 0.1


def test_a_stated_kind_is_believed_unless_it_cannot_be_true():
    assert len(fit(lambda x: x[:, :3].sigmoid(), kind="classification").classes) == 3
    with pytest.raises(InputError, match="one output, and the fallback has 6"):
        fit(lambda x: x, kind="binary")
    with pytest.raises(InputError, match=r"needs task\.tolerance"):
        fit(lambda x: x[:, :1], kind="regression")


def test_a_float64_fit_is_not_loaded_without_its_transform(tmp_path):
    cascade = fit(lambda x: x[:, :2].float(), X.double(), transform=Negation(), run_dir=tmp_path)
    with pytest.raises(InputError, match="transform"):
        neuroevo.load(tmp_path, fallback=Function(lambda x: x[:, :2].float()))
    whole = nn.Sequential(Negation(), Function(lambda x: x[:, :2]))
    loaded = neuroevo.load(tmp_path, fallback=whole)
    assert torch.equal(loaded.predict(X.double()).label, cascade.predict(X.double()).label)
