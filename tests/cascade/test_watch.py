"""A fallback that changes after the fit must answer every row until the stages are certified again."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

from neuroevo import Cascade, Graph, InputError
from neuroevo.cascade.audit import BudgetWarning
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.custom import prepare
from neuroevo.cascade.models.settings import ModelSettings
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.runs.export.onnx_model import to_onnx

X = torch.tensor([[3.0, 0.0], [-3.0, 1.0], [2.5, -1.0]])  # the stage is sure of all of them


@pytest.fixture(params=[True, False], ids=["compiled", "eager"])
def cascade(request):
    torch.manual_seed(0)
    fallback = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.Linear(32, 2))
    pool = [Member("net", Graph.from_edges(2, 2, [0], [2], [1.0]))]
    signature = Signature(shape=(2,), classes=("a", "b"), n_outputs=2)
    model = Cascade(signature, Guard.around(X), pool, [StageSpec("net", Combination((0,)), 2.0)], fallback, 9)
    model.compiled = request.param
    assert not model.predict(X).stage.any()
    return model


def step(model, **options):
    optimiser = torch.optim.AdamW(model.parameters(), 0.1, **options)
    model(X).square().sum().backward()
    optimiser.step()


def doubled(model):
    return {name: 2 * value for name, value in model.state_dict().items()}


CHANGES = {
    "load_state_dict": lambda m: m.load_state_dict(doubled(m)),
    "assigned state": lambda m: m.load_state_dict(doubled(m), assign=True),
    "optimiser": step,
    "fused optimiser": lambda m: step(m, fused=True),
    "one value": lambda m: m[0].weight.detach()[0, 0].add_(1),
    "through data": lambda m: m[0].weight.data.mul_(-1),
    "new data": lambda m: setattr(m[2].bias, "data", torch.ones(2)),
    "new parameter": lambda m: setattr(m[2], "bias", nn.Parameter(torch.ones(2))),
    "new layer": lambda m: m.__setitem__(2, nn.Linear(32, 2)),
    "added layer": lambda m: m.append(nn.ReLU()),
    "running statistics": lambda m: (m.train()(X), m.eval()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_fallback_answers_every_row_after_one_warning(cascade, change):
    CHANGES[change](cascade.fallback)
    with pytest.warns(BudgetWarning, match="recalibrate"):
        found = cascade.predict(X)
    assert found.stage.tolist() == [1, 1, 1]
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(cascade(X), cascade.fallback(X))


def test_the_stages_answer_again_once_the_certified_weights_are_back(cascade):
    before = copy.deepcopy(cascade.fallback.state_dict())
    step(cascade.fallback)
    with pytest.warns(BudgetWarning):
        cascade.predict(X)
    with pytest.raises(InputError, match="changed"):
        to_onnx(cascade)
    cascade.fallback.load_state_dict(before)
    assert not cascade.predict(X).stage.any()


def test_duplicates_and_conversions_are_no_change_and_are_watched_themselves(cascade):
    for other in (
        copy.deepcopy(cascade),
        pickle.loads(pickle.dumps(cascade)),
        copy.deepcopy(cascade).double(),
    ):
        assert not other.predict(X).stage.any()
        other.fallback[0].weight.data.neg_()
        with pytest.warns(BudgetWarning):
            assert other.predict(X).stage.all()
    assert not cascade.predict(X).stage.any()


class Own(nn.Module):
    """Nothing that decides its answers is among its parameters."""

    def __init__(self):
        super().__init__()
        self.offset = 0.0
        self.calls = 0
        self.prior = torch.zeros(2)
        self.register_buffer("shift", torch.zeros(2), persistent=False)
        self.hidden = [nn.Linear(2, 2)]
        self.packed = quantised()

    def forward(self, x):
        self.calls += 1
        return self.packed(self.hidden[0](x)) + self.prior + self.shift + torch.tensor([0, self.offset])


def quantised():
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))


OTHER_CHANGES = {
    "number": lambda m: setattr(m, "offset", 4.0),
    "tensor": lambda m: m.prior[1].add_(4),
    "unsaved buffer": lambda m: m.shift[1].add_(4),
    "layer in a list": lambda m: m.hidden[0].reset_parameters(),
    "quantised weights": lambda m: m.packed.load_state_dict(quantised().state_dict()),
    "hook": lambda m: m.packed.register_forward_hook(lambda *arguments: -arguments[2]),
}


@pytest.mark.parametrize("change", OTHER_CHANGES)
def test_what_changes_the_scores_is_noticed_and_what_does_not_is_not(cascade, change):
    model = Own()
    frozen = prepare(ModelSettings(model=model, macs=9), ("a", "b"), torch.randn(100, 2))
    watched = Cascade(cascade.signature, cascade.guard, cascade.members, [cascade.stages[0].plan], frozen, 9)
    watched.compiled = cascade.compiled
    model.register_forward_hook(lambda *_: None)
    for _ in range(5):
        model(X)
        assert not watched.predict(X).stage.any()
    calls = model.calls
    model(X)
    assert not watched.predict(X).stage.any() and model.calls == calls + 1  # its counter no longer alarms
    OTHER_CHANGES[change](model)
    with pytest.warns(BudgetWarning):
        assert watched.predict(X).stage.all()


def test_another_model_in_the_fallbacks_place_is_a_change(cascade):
    cascade.fallback = nn.Linear(2, 2)
    with pytest.warns(BudgetWarning):
        assert cascade.predict(X).stage.all()
