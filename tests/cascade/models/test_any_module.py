"""Any module that runs is a fallback. It is only called, and is left as it was."""

import collections
import copy
import threading
import types
from contextlib import contextmanager

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import neuroevo
from neuroevo import InputError, Settings
from neuroevo.backends.onnx_modules import exported_module
from neuroevo.candidates.ensemble.combiner import EnsembleSettings
from neuroevo.cascade.models.custom import cost_of, prepare, restore
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.cascade.signature import Signature
from neuroevo.core.torch_state import overridden
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.measure.forms import forms_of
from neuroevo.runtimes.model import Saved

pytestmark = pytest.mark.filterwarnings("ignore")  # PyTorch deprecates several of these kinds of module
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
X = torch.randn(21, 3, generator=torch.Generator().manual_seed(0))
MACS = 2 * 3 * 400


def network(factor=4):
    """In eval mode it multiplies by `factor`. It comes in train mode, with one layer frozen."""
    model = nn.Sequential(
        nn.Linear(3, 400, False), nn.BatchNorm1d(400), nn.Dropout(), nn.Linear(400, 3, False)
    )
    model[0].weight.data, model[3].weight.data = torch.eye(400, 3), factor * torch.eye(3, 400)
    model[3].eval().requires_grad_(False)
    return model


class Wrapped(nn.Module):
    def __init__(self, after=lambda y: y, before=lambda x: x):
        super().__init__()
        self.net, self.after, self.before = network(), after, before
        self.lock = threading.Lock()  # so it cannot be copied

    def forward(self, x):
        return self.after(self.net(self.before(x)))


class Counting(Wrapped):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("rows", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.rows = self.rows + len(x)
        return self.net(x)


class OwnMode(Wrapped):
    sign = -1

    def train(self, mode=True):
        self.sign = -1 if mode else 1
        return super().train(mode)

    def forward(self, x):
        return self.sign * self.net(x)


class Pooled(Wrapped):
    def __init__(self):
        super().__init__()
        self.query, self.project = nn.Parameter(torch.ones(1, 5)), nn.Linear(5, 1)

    def forward(self, x):
        return self.net(x) + 0 * self.project(self.query.expand(len(x), -1))


class Renormed(Wrapped):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 3, max_norm=0.01)

    def forward(self, x):
        return self.net(x) + self.table((x[:, 0] > 0).long())


def exported(rows=2, **options):
    return torch.export.export(network().eval(), (X[:rows],), **options).module()


def with_layer(change):
    model = network()
    model[3] = change(model[3])
    return model


def lazy(layer):
    (twin := nn.LazyLinear(3, False)).load_state_dict(layer.state_dict())
    return twin


Outputs = collections.namedtuple("Outputs", "features logits")
KINDS = {
    "plain": network,
    "exported": lambda: exported(dynamic_shapes=({0: torch.export.Dim("n", max=8)},)),
    "exported for 4 rows": lambda: nn.Sequential(exported(4)),
    "scripted": lambda: torch.jit.script(network()),
    "frozen script": lambda: torch.jit.freeze(torch.jit.script(network().eval())),
    "traced": lambda: torch.jit.trace(network().eval(), X),
    "compiled": lambda: torch.compile(network(), backend="eager"),
    "parallel": lambda: nn.DataParallel(network()),
    "quantised": lambda: torch.ao.quantization.quantize_dynamic(network()),
    "half": lambda: network().half(),
    "bfloat16": lambda: network().bfloat16(),
    "double": lambda: network().double(),
    "double by default": lambda: Wrapped(lambda y: y.lerp(torch.zeros(3), 0)).double(),
    "weight norm": lambda: with_layer(nn.utils.weight_norm),
    "lazy": lambda: with_layer(lazy),
    "one row only": lambda: Wrapped(before=lambda x: x.view(1, 3)),
    "two rows or more": lambda: Wrapped(before=torch.squeeze),
    "counting": Counting,
    "max_norm": Renormed,
    "own mode": OwnMode,
    "namedtuple": lambda: Wrapped(lambda y: Outputs(-y, y)),
    "dict": lambda: Wrapped(lambda y: {"hidden": -y, "logits": y}),
    "object": lambda: Wrapped(lambda y: types.SimpleNamespace(loss=None, logits=y)),
    "tuple of one": lambda: Wrapped(lambda y: (y[..., None, None],)),
}


def frozen_of(model, x=X, classes="abc", empty=(), **settings):
    return prepare(FallbackSettings(kind="custom", model=model, **settings), classes, x, empty)


def reloaded(frozen, model, shape=(3,)):
    data, tensors = frozen.saved()
    return restore(
        Saved(data | {"macs": frozen.macs}, tensors),
        model,
        False,
        Signature(shape=shape, classes=(), n_outputs=1),
    )


def state_of(model):
    tensors = [*model.parameters(), *model.buffers()]
    modes = [(getattr(one, "training", None), getattr(one, "sign", None)) for one in model.modules()]
    return modes, [(one.device, one.dtype, one.requires_grad, one.tolist()) for one in tensors]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_GPU)])
@pytest.mark.parametrize("kind", KINDS)
def test_it_runs_is_counted_timed_and_known_again_and_stays_as_it_was(kind, device):
    model, x = KINDS[kind](), X.to(device)
    before, generator = state_of(model), torch.get_rng_state()
    frozen = frozen_of(model, x).train()
    for fallback in (frozen, reloaded(frozen, model)):
        for rows in (x, x[:1]):
            torch.testing.assert_close(fallback(rows), 4 * rows, atol=0.3, rtol=0)
    assert cost_of(frozen, x) == (MACS, None)
    for form in forms_of(frozen, x[:2]).values():
        with form.in_force():
            form.run(x[:5])
    assert state_of(model) == before and torch.equal(torch.get_rng_state(), generator)


def test_a_model_that_fails_is_left_as_it_was():
    before = state_of(model := Wrapped(lambda y: 1 / 0))
    with pytest.raises(InputError, match="division by zero"):
        frozen_of(model)
    assert state_of(model) == before


@pytest.mark.parametrize(
    "model",
    [
        lambda: nn.Sequential(nn.BatchNorm1d(3, track_running_stats=False), network()),
        lambda: Wrapped(before=lambda x: x - x.mean(0)),
        lambda: Wrapped(lambda y: y.cumsum(0)),
    ],
)
def test_labels_that_depend_on_the_batch_are_refused(model):
    with pytest.raises(InputError, match=r"differently alone than in a batch.*\.eval\(\)"):
        frozen_of(model(), HELD_OUT.tensors[0])


def test_rounding_is_no_dependence_on_the_batch():
    assert frozen_of(KINDS["quantised"](), HELD_OUT.tensors[0]).macs == MACS


@pytest.mark.parametrize(
    "model",
    [
        lambda: Wrapped(lambda y: nn.functional.dropout(y, 0.1)),
        lambda: Wrapped(lambda y: y + torch.tensor(np.random.default_rng().normal(size=y.shape))),
        lambda: Wrapped(lambda y: -y if torch.rand(()) < 0.3 else y),
        lambda: torch.export.export(network(), (X,), dynamic_shapes=({0: torch.export.Dim("n")},)).module(),
    ],
    ids=["F.dropout", "NumPy's noise", "a branch at random", "exported in train mode"],
)
def test_a_model_that_answers_at_random_is_refused(model):
    with pytest.raises(InputError, match=r"different scores on each call.*randomness"):
        frozen_of(model(), HELD_OUT.tensors[0])


def test_a_forward_pass_that_takes_gradients_is_timed():
    @torch.enable_grad()
    def halved(y):
        return torch.autograd.grad((leaf := y.detach().requires_grad_()).square().sum() / 4, leaf)[0]

    assert fit(Wrapped(halved)).report["latency"][0]["fallback_seconds"] > 0


def test_a_count_that_fails_or_misses_work_is_said():
    assert cost_of(frozen_of(Pooled()), X) == (MACS + 5, None)
    macs, note = cost_of(frozen_of(Wrapped(lambda y: y + 0 * y.mv(y[0])[:, None])), X)
    assert macs == MACS and "aten.mv" in note
    macs, note = cost_of(frozen_of(nn.Identity()), X)
    assert macs == 1 and "fallback.macs" in note


def test_a_setting_picks_the_output():
    model = Wrapped(lambda y: (-y, {"a": y, "b": y.sum()}))
    with pytest.raises(InputError, match=r"tuple that holds .*0.*1.*fallback\.output"):
        frozen_of(model)
    with pytest.raises(InputError, match=r"output=1\.c is not in"):
        frozen_of(model, output="1.c")
    assert torch.equal(frozen_of(model, output=0)(X).argmin(1), X.argmax(1))
    assert torch.equal(frozen_of(model, output="1.a")(X).argmax(1), X.argmax(1))


@pytest.mark.parametrize("head", [lambda y: y.bfloat16().softmax(1).float(), lambda y: y.log_softmax(1)])
def test_probabilities_in_any_precision_and_their_logarithms(head):
    torch.testing.assert_close(frozen_of(Wrapped(head))(X), (4 * X).log_softmax(1), atol=0.1, rtol=0)


def test_a_masked_class_and_one_that_the_model_lacks_are_never_chosen():
    masked = frozen_of(Wrapped(lambda y: y + torch.tensor([0, 0, -torch.inf])))(X)
    assert masked.isfinite().all() and torch.equal(masked.argmax(1), X[:, :2].argmax(1))
    lacking = frozen_of(network(), classes="-abc", empty="-")(X)
    assert lacking.isfinite().all() and torch.equal(lacking.argmax(1), X.argmax(1) + 1)


def test_slight_random_draws_repeat_for_one_input_and_leave_the_generator_alone():
    model = Wrapped(lambda y: y + 1e-4 * torch.randn_like(y))
    generator = torch.get_rng_state()
    frozen = reloaded(frozen_of(model), model)
    assert torch.equal(frozen(X), frozen(X)) and torch.equal(torch.get_rng_state(), generator)
    assert not torch.allclose(frozen(X[:1]) - 4 * X[:1], frozen(X[1:2]) - 4 * X[1:2], atol=1e-5)


def test_another_model_is_told_apart_whatever_inputs_it_takes():
    def one_hot_only(x):
        assert (x.sum(1) == 1).all()
        return x

    def tokens():
        return nn.Sequential(nn.Embedding(7, 4), nn.Flatten(), nn.Linear(12, 3))

    cases = [
        (network(), X),
        (tokens(), X.abs().mul(3).round().clamp(max=6)),
        (Wrapped(before=torch.log), X.abs()),
        (Wrapped(before=one_hot_only), torch.eye(3)),
    ]
    for model, x in cases:
        frozen = frozen_of(model, x)
        assert torch.equal(reloaded(frozen, model)(x), frozen(x))
        list(model.parameters())[-1].data[0] += 0.2
        with pytest.raises(InputError, match="one that was certified"):
            reloaded(frozen, model)


def test_a_half_model_comes_back_behind_its_transform():
    model, transform = network().half(), nn.BatchNorm1d(3)
    frozen = frozen_of(model, transform=transform)
    assert torch.equal(reloaded(frozen, nn.Sequential(transform, model))(X), frozen(X))


@pytest.mark.parametrize("kind", ["scripted", "traced", "exported", "compiled", "bfloat16"])
def test_it_is_exported_to_onnx_in_eval_mode(kind):
    before = state_of(model := KINDS[kind]())
    with overridden(torch.backends.cudnn.conv, fp32_precision="ieee"):
        proto = exported_module(frozen_of(model, transform=lambda x: x / 2), X[:2])
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    for rows in (X[:1], X[:7]):
        (scores,) = session.run(None, {proto.graph.input[0].name: rows.numpy()})
        np.testing.assert_allclose(scores, 2 * rows, atol=1e-3)
    assert state_of(model) == before


@pytest.mark.parametrize(
    "model", [lambda: Wrapped().bfloat16(), lambda: Wrapped(lambda y: y.bfloat16().tanh().float())]
)
def test_bfloat16_that_cannot_become_float32_is_not_exported(model):
    with pytest.raises(InputError, match="bfloat16"):
        exported_module(frozen_of(model()), X[:2])


def test_python_that_branches_on_values_around_torchscript_is_not_exported():
    frozen = frozen_of(KINDS["scripted"](), transform=lambda x: x if x.max() < 9 else x / 255)
    with pytest.raises(InputError, match="cannot export"):
        exported_module(frozen, X[:2])


def rows(count, seed):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x.argmax(1))


TRAIN, HELD_OUT = rows(300, 0), rows(900, 1)


def fit(model, device="cpu", parts=(TRAIN, HELD_OUT), **options):
    settings = Settings(
        device=device,
        cost="macs",  # these models are quicker than any routing
        max_added_error=0.03,
        tuner=HybridTuner(steps=30, polish=2, cma_evaluations=0),
        search=SearchSettings(population=4, generations=2, restarts=1, halvings=1),
        ensemble=EnsembleSettings(members=1),
        fallback=FallbackSettings(epochs=20) if model is None else FallbackSettings(),
    )
    return neuroevo.fit_cascade(*parts, model, settings=settings, verbose=False, **options)


@contextmanager
def unusual_settings():
    conv, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    before = conv.fp32_precision, matmul.fp32_precision
    conv.fp32_precision, matmul.fp32_precision = "ieee", "tf32"
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            yield
            assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled("cpu")
        assert (conv.fp32_precision, torch.get_default_dtype()) == ("ieee", torch.float64)
    finally:
        torch.set_default_dtype(torch.float32)
        conv.fp32_precision, matmul.fp32_precision = before


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    before, folder = state_of(model := network()), tmp_path_factory.mktemp("run")
    return fit(model, run_dir=folder), model, before, folder


def test_the_callers_torch_settings_hold_and_change_no_answer(fitted):
    model, generator = network(), torch.get_rng_state()
    with torch.inference_mode():
        parts = rows(300, 0), rows(900, 1)
    with unusual_settings():
        scores = fit(model, parts=parts)(X), neuroevo.load(fitted[3], model)(X)
    assert all(torch.equal(one, fitted[0](X)) for one in scores)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_GPU)])
def test_the_built_in_fallback_trains_under_the_callers_torch_settings(device):
    with unusual_settings():
        cascade = fit(None, device)
    assert cascade.report["test"]["fallback"]["error"] < 0.1


def test_training_mode_changes_no_answer_and_the_saved_model_holds_no_row(fitted):
    (cascade, model, before, tmp_path), x = fitted, torch.cat([X, 100 * X])
    expected = cascade.eval().predict(x)
    assert state_of(model) == before and len(cascade.stages) in expected.stage
    before = state_of(model.train())
    assert torch.equal(cascade(x), expected.scores) and state_of(model) == before
    assert torch.equal(neuroevo.load(tmp_path, model)(x), expected.scores) and state_of(model) == before
    assert torch.equal(copy.deepcopy(cascade)(x), expected.scores)
    values = torch.cat([TRAIN.tensors[0], HELD_OUT.tensors[0]]).flatten()
    assert not any(
        torch.isin(t.float(), values).any() for t in load_file(tmp_path / "model.safetensors").values()
    )


def test_a_listed_class_without_rows_that_the_model_lacks():
    train, held_out = (TensorDataset(x, y + 1) for x, y in (TRAIN.tensors, HELD_OUT.tensors))
    train.classes = held_out.classes = ["N/A", "a", "b", "c"]
    cascade = fit(network(), parts=(train, held_out))
    assert cascade.report["guarantee"]["certified"] and cascade.classes == ("N/A", "a", "b", "c")
    assert torch.equal(cascade.predict(100 * X).label, X.argmax(1) + 1)


@NO_GPU
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_with_cuda_the_model_stays_where_it_is_until_the_cascade_is_moved(home, tmp_path):
    before, shift = state_of(model := network().to(home)), torch.zeros(3)
    cascade = fit(model, "auto", transform=lambda x: x - shift.to(x.device), run_dir=tmp_path)
    x = 100 * X
    for one in (cascade, neuroevo.load(tmp_path, model)):
        for given in (x, x.cuda()):
            assert torch.equal(one.predict(given).label, given.argmax(1))
    assert state_of(model) == before
    for device in ("cuda", "cpu"):
        assert torch.equal(cascade.to(device).predict(x.to(device)).label.cpu(), X.argmax(1))
        assert model[0].weight.device.type == device


@NO_GPU
def test_a_cuda_model_behind_a_transform_that_needs_the_cpu():
    frozen = frozen_of(network().cuda(), X.cuda(), transform=lambda x: x - torch.zeros(3))
    torch.testing.assert_close(frozen(X.cuda()), 4 * X.cuda(), atol=0.05, rtol=0)
