"""The float and int8 models and their exits, against the PyTorch model that they were made from."""

import os
import signal

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from neuroevo import Cascade
from neuroevo.cascade.answers import ScoredRows, answers_of
from neuroevo.cascade.assemble import Components
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.harm import flip_chance
from neuroevo.cascade.outputs import Classification
from neuroevo.cascade.routing import route
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.compress.build import PlanBuilder
from neuroevo.compress.plan import Plan
from neuroevo.compress.transforms.quantise import Quantise
from neuroevo.core.batches import take
from neuroevo.data.featurizer import Featurizer
from neuroevo.data.log import collated, layout_of, typical
from neuroevo.data.rows import Rows
from neuroevo.kernels import vnni
from neuroevo.nets.macs import counted
from neuroevo.nets.margin import margin
from neuroevo.runtimes.model import run_batched
from neuroevo.runtimes.onnx import vnni as trunk
from neuroevo.runtimes.onnx.graph import OnnxGraph
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.onnx.sessions import session_of


@pytest.fixture(scope="module", params=["pictures", "sentences"])
def made(request):
    model, x, built = request.getfixturevalue(request.param)
    return model, x, built, built.int8, built.chain


def parts_of(models, fallback, x, classes):
    layout = layout_of(x)
    signature = Signature(
        shape=tuple(x.shape[1:]),
        classes=tuple(classes),
        n_outputs=len(classes),
        layout=layout,
        featurizer=layout and Featurizer({}, {}),
    )
    guard = Guard.behind_featurizer("cpu") if layout else Guard.around(x)
    return Components(signature, guard, [Member(str(n), one) for n, one in enumerate(models)], fallback, 1)


def operators(model):
    return [node.op_type for node in onnx.load_from_string(model.content).graph.node]


def test_both_precisions_give_the_models_scores_for_its_macs(made):
    model, x, built, int8, _ = made
    torch.testing.assert_close(run_batched(built.float, x), built.scores, atol=1e-3, rtol=0)
    assert 1e-4 < (run_batched(int8, x) - built.scores).std() < 0.1 * built.scores.std()
    assert len(int8.content) < 0.6 * len(built.float.content)
    assert built.float.macs == int8.macs == pytest.approx(counted(model, typical(x)).macs / 2, rel=0.01)


def test_every_layer_but_the_last_has_int8_weights(made):
    model, _, _, int8, _ = made
    graph = OnnxGraph(onnx.load_from_string(int8.content))
    sizes = [array.size for array in graph.constants.values() if array.dtype == np.int8 and array.ndim > 1]
    weights = [weight for name, weight in model.named_parameters() if weight.ndim > 1 and "words" not in name]
    last = min(weights, key=torch.numel)
    assert sum(sizes) == sum(map(torch.numel, weights)) - last.numel()


def test_int8_is_expected_to_be_faster_for_convolutions_and_for_wide_dense_layers(pictures, build):
    wide = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 2))
    assert pictures[2].time_ratio() < 0.6 and build(wide, torch.randn(8, 512)).time_ratio() < 0.6


def test_a_row_has_the_same_scores_in_any_batch(made):
    _, x, _, int8, _ = made
    batch = collated(x[:40])
    together = int8(batch)
    alone = torch.cat([int8(take(batch, [row])) for row in range(40)])
    # OpenVINO has other code for one row, whose float sums may tip the rounding of a few int8 values.
    assert (alone - together).abs().median() < 1e-6 and (alone - together).abs().max() < 2e-3
    unpadded = torch.cat([int8(collated(x[[row]])) for row in range(40)])
    assert (unpadded - together).abs().median() < 1e-5


def test_exits_learn_the_answers_and_the_rest_goes_on_from_them(made):
    _, x, built, int8, (*exits, rest) = made
    assert len(exits) >= 2 and rest.before == tuple(exits)
    torch.testing.assert_close(run_batched(rest, x), run_batched(int8, x), atol=1e-5, rtol=0)
    assert int8.macs < sum(one.macs for one in (*exits, rest)) < 1.3 * int8.macs  # nothing is run twice
    answers = built.scores.argmax(1)
    for one in exits:
        assert (
            run_batched(one, x).argmax(1) == answers
        ).float().mean() > 0.2 + answers.bincount().max() / len(x)
        alone = torch.cat([one(collated(x[[row]])) for row in range(20)])
        assert (alone - one(collated(x[:20]))).abs().median() < 1e-4


@pytest.mark.parametrize("kept", [(0, 1, -1), (1, -1), (-1,), (0,)])
def test_any_of_the_exits_make_a_cascade_that_runs_each_part_once(made, kept, monkeypatch):
    model, x, built, _, chain = made
    x, classes = x[:60], "abcd"[: built.scores.shape[1]]
    parts = parts_of(chain, model, x, classes)
    scores = [run_batched(chain[number], x) for number in kept]
    margins = np.stack([margin(one, len(classes)) for one in scores])
    thresholds = np.sort(margins)[:, 39:41].mean(1)
    plans = [
        StageSpec(str(n), Combination((n % len(chain),)), float(t))
        for n, t in zip(kept, thresholds, strict=True)
    ]
    cascade: Cascade = parts.cascade(plans)

    seen, on_arrays = [], OnnxModel.on_arrays
    monkeypatch.setattr(
        OnnxModel,
        "on_arrays",
        lambda self, feeds: seen.append(len(found[0]) if (found := on_arrays(self, feeds)) else 0) or found,
    )
    found, stage = cascade.predict(collated(x)), route(margins, thresholds)
    assert found.stage.tolist() == stage.tolist()
    assert sum(seen) == sum((stage >= number).sum() for number in range(len(kept)))
    expected = torch.stack([*scores, built.scores[:60]])[stage, np.arange(60)]
    torch.testing.assert_close(found.scores, expected, atol=0.02, rtol=0)
    assert sum(cascade.macs_by_stage[:-1]) == sum(
        one.macs for one in (*chain[kept[-1]].before, chain[kept[-1]])
    )
    cascade.compiled = False
    assert cascade.predict(collated(x)).stage.tolist() == stage.tolist()
    rows = ScoredRows.by(model, Rows(x, built.scores[:60].argmax(1), np.arange(60)))
    for strictest in (None, thresholds.tolist()):
        assert route(answers_of(cascade, rows, strictest).margin, thresholds).tolist() == stage.tolist()


def test_a_layer_that_rounding_ruins_stays_in_float(build):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        layers = [one for _ in range(4) for one in (nn.Conv1d(32, 32, 9, padding=4), nn.Tanh())]
        model, x = (
            nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 64, 4)).eval(),
            torch.randn(300, 32, 64),
        )
        for layer in layers[::2]:
            layer.weight *= 2
        x[:, :, 0] *= 300  # a sample that sets the range, and that the model ignores
        model[-1].weight.view(4, 32, 64)[:, :, :17] = 0
    built = build(model, x)
    whole, mixed, by_hand = (built.build(Quantise(layers))[0] for layers in ((), None, (0,)))
    errors = [(run_batched(one, x) - built.scores).std() for one in (whole, mixed, by_hand)]
    assert max(errors[1:]) < errors[0] / 10
    assert [operators(one).count("QuantizeLinear") for one in (whole, mixed)] == [8, 6]


def test_the_noise_of_a_model_foretells_how_many_answers_it_changes():
    rng = np.random.default_rng(0)
    teacher = torch.tensor(rng.normal(size=(40_000, 2)))
    scores = teacher + torch.tensor(rng.laplace(0, 0.05, (40_000, 1)) * [1, 0])
    noise = Classification(2).confidence_error(scores, teacher).abs().mean().item()
    expected = flip_chance(margin(scores, 2).numpy(), noise).sum()
    assert expected == pytest.approx((scores.argmax(1) != teacher.argmax(1)).sum().item(), rel=0.1)


def test_another_model_may_stand_between_an_exit_and_the_rest(made):
    model, x, built, int8, chain = made
    x, classes, models = x[:20], "abcd"[: built.scores.shape[1]], [*chain, int8]
    order = [0, len(chain), len(chain) - 1]
    plans = [StageSpec(str(n), Combination((n,)), t) for n, t in zip(order, [1e9, 1e9, 0], strict=True)]
    cascade = parts_of(models, model, x, classes).cascade(plans)
    found = answers_of(cascade, ScoredRows.by(model, Rows(x, built.scores[:20].argmax(1), np.arange(20))))
    expected = [margin(run_batched(models[n], x), len(classes)) for n in order]
    np.testing.assert_allclose(found.margin, expected, atol=1e-4)
    np.testing.assert_allclose(cascade.predict(collated(x)).margin, expected[-1], atol=0.02)


def test_padding_is_not_computed(sentences, monkeypatch):
    _, x, built = sentences
    seen, on_arrays, batch = [], OnnxModel.on_arrays, collated(x[:200])
    monkeypatch.setattr(
        OnnxModel, "on_arrays", lambda one, feeds: seen.append(feeds["tokens"].size) or on_arrays(one, feeds)
    )
    torch.testing.assert_close(built.float(batch), built.scores[:200], atol=1e-3, rtol=0)
    assert (
        batch["mask"].sum() <= sum(seen) < 1.2 * batch["mask"].sum() < batch["mask"].numel()
        and len(seen) < 10
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_can_run_and_free_a_model(pictures, monkeypatch):
    _, x, built = pictures
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model, feeds = OnnxModel(built.float.content, 1), {"x": x[:2].numpy()}
    (expected,) = model.on_arrays(feeds)
    if not (child := os.fork()):
        same = False
        try:
            signal.alarm(20)
            same = np.allclose(model.on_arrays(feeds)[0], expected, atol=1e-4)
            del model
        finally:
            os._exit(not same)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not vnni.is_supported(), reason="needs a processor with AVX-512 VNNI")
def test_a_residual_network_runs_in_the_vnni_kernel_in_threads(pictures, monkeypatch):
    _, x, built = pictures
    (model,) = PlanBuilder(built.job, []).build(Plan("", [Quantise()], "onnxruntime"))
    assert isinstance(model._session(), trunk.VnniSession)
    expected = session_of(model.content).run(None, {"x": x[:50].numpy()})[0]
    monkeypatch.setattr(trunk, "THREAD_MACS", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    np.testing.assert_allclose(model(x[:50]), expected, atol=1e-6)
    with pytest.raises(ValueError, match="shape"):
        model(x[:2, :, :20])
