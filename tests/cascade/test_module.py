import copy

import pytest
import torch
from torch import nn

from neuroevo import Cascade, Graph, InputError
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import LARGEST_DECIDES, StageSpec
from neuroevo.data.pooling import Pooling
from neuroevo.gp.formula import call, variable

# The first net's margin is |x0| and the second's |x1|.
POOL = [Member(f"net{k}", Graph.from_edges(2, 2, [k], [2], [1.0])) for k in (0, 1)]
PLANS = [
    StageSpec("net0", Combination((0,)), 2.0),
    StageSpec("ensemble", Combination((0, 1), call("add", variable(0), variable(1))), 2.0),
]
GUARD = Guard.around(torch.tensor([[-3.0, -3], [3, 3]]))
FIRST, SECOND, HARD = [3.0, 0.0], [-1.0, -1.5], [0.5, 0.25]


@pytest.fixture(autouse=True, params=[True, False], ids=["compiled", "eager"])
def both_ways(request, monkeypatch):
    monkeypatch.setattr(Cascade, "compiled", request.param)


class Spy(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen += x.tolist()
        return torch.tensor([0.0, 7.0]).expand(len(x), 2)


def cascade(fallback=True, plans=PLANS, network=Spy):
    signature = Signature(shape=(2,), classes=("a", "b"), n_outputs=2)
    return Cascade(signature, GUARD, POOL, plans, network() if fallback else None, 100)


def test_each_model_sees_only_the_rows_deferred_to_it_and_runs_once():
    model, sizes = cascade(), []
    for stage in model.stages:
        stage.group.register_forward_hook(lambda _, inputs, outputs: sizes.append(tuple(outputs.shape[:2])))
    out = model.predict(torch.tensor([HARD, FIRST, SECOND, FIRST]))
    assert model.fallback.seen == [HARD]
    assert sizes == ([] if model.compiled else [(1, 4), (1, 2)])
    assert (out.stage.tolist(), out.label.tolist()) == ([2, 0, 1, 0], [1, 0, 1, 0])
    assert out.margin.tolist() == [7, 3, 2.5, 3]
    assert out.macs.tolist() == [104, 1, 4, 1]  # the ensemble pays for one new edge and two additions
    assert model.stages[1].formula == "net0 + net1"
    assert model.stages[1](torch.tensor([SECOND])).tolist() == [[-2.5, 0]]


@pytest.mark.parametrize("rows", [[FIRST, FIRST], [SECOND, HARD, FIRST], [HARD, HARD], []])
def test_a_batch_gives_the_answers_of_its_rows_in_order(rows):
    model, x = cascade(), torch.tensor(rows).reshape(-1, 2)
    scores = model(x)
    assert model.fallback.seen == [row for row in rows if row == HARD]
    assert scores.shape == (len(rows), 2)
    assert scores.tolist() == [model(row[None])[0].tolist() for row in x]


def test_far_inputs_go_to_the_fallback_and_non_finite_ones_get_no_answer():
    model = cascade()
    out = model.predict(torch.tensor([[255.0, 0], [3, torch.nan], [torch.inf, 0]]))
    assert model.fallback.seen == [[255, 0]]
    assert (out.label.tolist(), out.answered.tolist()) == ([1, -1, -1], [True, False, False])


def test_without_a_fallback_an_unanswered_row_has_label_minus_one():
    out = cascade(fallback=False).predict(torch.tensor([FIRST, HARD]))
    assert (out.label.tolist(), out.answered.tolist()) == ([0, -1], [True, False])


def test_without_stages_it_is_the_fallback():
    assert cascade(plans=[]).predict(torch.tensor([FIRST])).label.tolist() == [1]


def test_the_dont_know_output_and_min_margin_defer():
    graph = Graph.from_edges(2, 3, [0, 1], [2, 4], [1.0, 1.0])
    plan = StageSpec("net", Combination((0,)), LARGEST_DECIDES, min_margin=0.1)
    model = Cascade(
        Signature(shape=(2,), classes=("a", "b"), n_outputs=3), GUARD, [Member("net", graph)], [plan]
    )
    x = torch.tensor([[2.0, -1], [2, 3], [0.1, -1]])
    assert model.predict(x).label.tolist() == [0, -1, -1]
    assert model(x).shape == (3, 2)


def test_a_wrong_shape_is_named():
    with pytest.raises(InputError, match=r"\[N, 2\], not \[2\]"):
        cascade()(torch.zeros(2))


def test_a_mixed_batch_gives_each_row_its_own_answer():
    kinds = torch.tensor([FIRST, SECOND, HARD, [255.0, 0], [torch.nan, 0]])
    picks = torch.randint(5, (60,), generator=torch.Generator().manual_seed(0))
    for model, labels in ((cascade(), [0, 1, 1, 1, -1]), (cascade(fallback=False), [0, 1, -1, -1, -1])):
        out = model.predict(kinds[picks])
        assert out.label.tolist() == torch.tensor(labels)[picks].tolist()
        assert out.stage.tolist() == torch.tensor([0, 1, 2, 2, 2])[picks].tolist()


def test_a_regression_on_pooled_images_answers_only_those_in_range():
    signature = Signature(shape=(1, 2, 2), classes=(), n_outputs=1, pooling=Pooling("mean", 1, 1))
    x = torch.tensor([[0.0, 1, 1, 1], [0, 0, 0, 255], [0, 0, 0, 1]]).view(3, 1, 2, 2)
    double = Member("net", Graph.from_edges(1, 1, [0], [1], [2.0]))
    out = Cascade(signature, Guard.around(x[:1]), [double], [StageSpec("net", Combination((0,)))]).predict(x)
    assert out.value.nan_to_num(-1).tolist() == [1.5, -1, 0.5]
    assert out.macs.tolist() == [5, 0, 5]


def test_other_dtypes_reach_the_fallback_and_autocast_changes_nothing():
    model, x = cascade(network=lambda: nn.Linear(2, 2)), torch.tensor([FIRST, HARD])
    plain = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(x), plain)
        assert model.predict(x).stage.tolist() == [0, 2]
    assert copy.deepcopy(model).double()(x).dtype == torch.float64


def test_training_mode_leaves_the_certified_fallback_alone():
    model = cascade(network=lambda: nn.BatchNorm1d(2))
    nn.Sequential(model).train()(torch.tensor([HARD, HARD]))
    assert model.fallback.running_mean.tolist() == [0, 0]
