"""Every kind of model is routed, counted, saved, loaded, timed and exported in the same way."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import neuroevo
from neuroevo import Cascade, Graph, InputError
from neuroevo.backends.c_source import to_c
from neuroevo.candidates.families import FOREST, fit_family
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.cost import TimeCost
from neuroevo.cascade.group import Member, ModelGroup
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.custom import prepare
from neuroevo.cascade.models.dense import DenseNetwork, convolution, perceptron
from neuroevo.cascade.models.settings import ModelSettings
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import ANSWERS_ALL, StageSpec
from neuroevo.data.layout import Layout
from neuroevo.data.pooling import Pooling
from neuroevo.measure.latency import measure_latency
from neuroevo.measure.workload import SHORT, Workload
from neuroevo.nets.margin import margin
from neuroevo.runs.export.onnx_model import to_onnx
from neuroevo.runs.kinds import KINDS
from neuroevo.runs.storage import model_files
from neuroevo.runtimes.model import is_external
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.torch.model import ProgramModel
from neuroevo.runtimes.torch.precision import TorchOptions
from neuroevo.runtimes.torch.tracing import program_of

X = torch.rand(60, 1, 4, 4, generator=torch.Generator().manual_seed(0))
POOLING = Pooling(kind="mean", height=2, width=2)
POOLED = POOLING(X)
REPORT = {"task": {"classes": list("abc")}, "guarantee": None, "test": None}


def family(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FOREST, "n_estimators", 3)
        patch.setitem(FOREST, "max_leaf_nodes", 12)
        return fit_family(name, POOLED, POOLED.flatten(1)[:, :3].argmax(1), 3)


def dense(*layers):
    return DenseNetwork(layers, (1, 2, 2), torch.tensor(0.5), torch.tensor(0.1)).requires_grad_(False)


MAKERS = {
    "graph": lambda: family("linear"),
    "mlp": lambda: dense(*perceptron(4, 5, 3)),
    "cnn": lambda: dense(convolution(1, 4, 2), *perceptron(4, 3)),
    "neighbours": lambda: family("neighbours"),
    "boosting": lambda: family("boosting"),
    "forest": lambda: family("forest"),
    "onnx": lambda: OnnxModel(dense(*perceptron(4, 5, 3)).exported(POOLED[:2]).SerializeToString(), 35),
    "custom": lambda: prepare(ModelSettings(model=nn.Sequential(nn.Flatten(), nn.Linear(16, 3))), "abc", X),
    "program": lambda: ProgramModel(
        [program_of(MAKERS["custom"]().model, X, Layout.of(X), ["scores"])], 48, TorchOptions()
    ),
}


def test_every_kind_is_here():
    assert set(MAKERS) == set(KINDS) - {"rounded"}  # that needs a fallback; see compress/test_in_torch.py


def halfway(margins):
    """A threshold near the median, in a gap that rounding will not cross."""
    values = margins.unique()
    middle = values[len(values) // 3 : -len(values) // 3 + 1]
    return float(middle[(place := middle.diff().argmax()) : place + 2].mean())


@pytest.fixture(scope="module", params=MAKERS)
def case(request):
    """The model stands first, and a graph answers what it defers."""
    torch.manual_seed(0)
    model = MAKERS[request.param]()
    scores = ModelGroup([Member("it", model)], 3)(POOLED, X)[0]
    pool = [Member("it", model), Member("rest", Graph.from_edges(4, 3, [0, 1], [4, 5], [1.0, 1.0]))]
    plans = [
        StageSpec("it", Combination((0,)), halfway(margin(scores, 3))),
        StageSpec("rest", Combination((1,)), ANSWERS_ALL),
    ]
    signature = Signature(shape=(1, 4, 4), classes=tuple("abc"), n_outputs=3, pooling=POOLING)
    cascade = Cascade(signature, Guard.around(X), pool, plans)
    cascade.report = REPORT
    assert model.kind == request.param
    return model, scores, cascade


def test_it_answers_where_it_is_sure_and_each_row_pays_for_what_ran(case):
    model, scores, cascade = case
    out, sure = cascade.train().predict(X), margin(scores, 3) >= cascade.stages[0].threshold
    assert 0 < sure.sum() < len(X) and torch.equal(out.stage, (~sure).long())
    torch.testing.assert_close(out.scores[sure], scores[sure])
    torch.testing.assert_close(out.scores[~sure, :2], POOLED.flatten(1)[~sure, :2])
    pooling = cascade.signature.pooling_macs
    assert (out.macs[sure] == model.macs + pooling * (not is_external(model))).all()
    assert (out.macs[~sure] == model.macs + pooling + 2).all()
    assert torch.equal(torch.cat([cascade.predict(row).label for row in X.split(1)]), out.label)


def test_it_scores_chosen_rows_and_gives_its_cost(case):
    model, scores, _ = case
    x, rows = X if is_external(model) else POOLED, np.array([1, 4, 5])
    assert TimeCost(8, x).of_model(model, model.macs).mean(1, 8) > 0
    if model.kind != "graph":
        found, state = model.run(x, rows)
        torch.testing.assert_close(torch.as_tensor(found), scores[rows])
        assert state is None


def test_it_is_saved_and_loaded(case, tmp_path):
    model, _, cascade = case
    for name, content in (model_files(cascade) | {"report.json": json.dumps(REPORT).encode()}).items():
        (tmp_path / name).write_bytes(content)
    state = torch.get_rng_state()
    loaded = neuroevo.load(tmp_path, candidates={"it": getattr(model, "model", None)})
    assert torch.equal(loaded(X), cascade(X))
    assert loaded.macs_by_stage == cascade.macs_by_stage and torch.equal(torch.get_rng_state(), state)
    assert model_files(loaded) == model_files(cascade)


def test_it_is_timed(case):
    effort = SHORT._replace(rounds=1, turn=1e-4, batch_sizes=(4,))
    (row,) = measure_latency(case[2], Workload.of(case[2], X), effort)
    assert row["cascade_seconds"] > 0


def test_onnx_gives_its_answers(case):
    session = onnxruntime.InferenceSession(to_onnx(case[2]).SerializeToString())
    for x in (X, X[:1]):
        (label, stage, _, scores), out = session.run(None, {"x": x.numpy()}), case[2].predict(x)
        assert (label.tolist(), stage.tolist()) == (out.label.tolist(), out.stage.tolist())
        np.testing.assert_allclose(scores, out.scores, atol=1e-3)


def test_c_holds_it_or_names_it(case):
    if case[0].kind == "graph":
        assert "model_predict" in to_c(case[2])
    else:
        with pytest.raises(InputError, match=rf"'it' \({case[0].kind}\)"):
            to_c(case[2])
