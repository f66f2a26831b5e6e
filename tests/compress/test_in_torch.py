"""Compressed models that PyTorch serves. The plans of a GPU are built on the CPU too."""

import copy
import pickle

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import neuroevo
from neuroevo.cascade.cost import ServeSettings
from neuroevo.compress.encoders.model import Head, Shortcut
from neuroevo.compress.encoders.recognise import recognised
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.transforms.in_torch import Export, Round, with_graphs_that_pay
from neuroevo.core.batches import take
from neuroevo.core.errors import InputError
from neuroevo.data.layout import Layout
from neuroevo.data.log import Log, collated
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.runs.kinds import from_checkpoint, to_checkpoint
from neuroevo.runtimes.chains import link
from neuroevo.runtimes.cost import Cost
from neuroevo.runtimes.model_timer import ModelTimer
from neuroevo.runtimes.relay import Relay
from neuroevo.runtimes.runtime import Compilation, NotApplicable
from neuroevo.runtimes.torch.precision import RoundedLinear, TorchOptions
from neuroevo.runtimes.torch.program import TorchProgram, from_bytes, to_bytes

CPU = torch.device("cpu")
SECONDS = {"float32": 8e-3, "float16": 4e-3, "bfloat16": 4e-3, "int8": 2e-3}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def seconds(monkeypatch):
    """The time of a row in each precision, which a test may change."""
    table = dict(SECONDS)
    measured = ModelTimer.cost

    def cost(timer, model, reader=None):
        if getattr(model, "kind", "") in ("custom", "program", "rounded"):
            return Cost(table[getattr(model, "options", TorchOptions()).precision], 1e-3)
        return measured(timer, model, reader)

    monkeypatch.setattr(ModelTimer, "cost", cost)
    return table


def exported(module, job):
    return Export().apply(Compilation([module]), job, None).models


def rounded(parts, job, *precisions):
    return Round(precisions).apply(Compilation(parts), job, None).models


class Pictures(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.end = nn.Linear(8 * 4 * 4, 3)
        self.body[1].running_mean.normal_()

    def forward(self, x):
        return self.end(self.body(x - x.new_tensor([0.5])).view(x.shape[0], -1))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 64)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True) for _ in range(3))
        self.end = nn.Linear(64, 3)

    def forward(self, batch):
        x = self.words(batch["tokens"])
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=batch["mask"] == 0)
        return self.end(x[:, 0])


@pytest.fixture(scope="module")
def convolutional():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        job = CompressionJob(Pictures().eval(), torch.rand(40, 3, 6, 6), batch_size=32)
    return job, exported(job.editable_model(), job)


@pytest.fixture(scope="module")
def chain():
    """An encoder with two exits, the first of which merges tokens, and its exported parts."""
    rng = np.random.default_rng(0)
    # No token repeats, because without positions two equal ones would tie when they are merged.
    rows = [torch.tensor(1 + rng.permutation(29)[: rng.integers(2, 20)]) for _ in range(40)]

    def fetch(positions):
        tokens = nn.utils.rnn.pad_sequence([rows[row] for row in positions], batch_first=True)
        return {"tokens": tokens, "mask": (tokens > 0).long()}

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        job = CompressionJob(Reader().eval(), Log.read(fetch, len(rows)), batch_size=32)
        encoder = recognised(job.editable_model(), job)
        encoder.exits["1"] = Shortcut(copy.deepcopy(encoder.layers[1:]), encoder.head)
        encoder.exits["2"] = Head([], 1, [nn.Linear(64, 3)])
    encoder.exits["1"].layers[0].keep = 0.5
    return job, encoder.requires_grad_(False), exported(encoder, job)


def test_a_program_folds_batch_norm_and_keeps_the_scores_at_any_batch_size(convolutional):
    job, (model,) = convolutional
    assert not any("batch_norm" in name for name, _, _ in model.programs[0].steps)
    assert model.macs == 8 * 16 * 27 + 128 * 3
    restored = from_checkpoint(to_checkpoint(model))
    for count in (0, 1, 7):
        torch.testing.assert_close(restored(job.x[:count]), job.scores[:count])


@pytest.mark.parametrize("fastest", ["float32", "bfloat16"])
def test_the_fastest_precision_is_chosen_and_used(convolutional, seconds, fastest):
    job, parts = convolutional
    seconds[fastest] = 1e-3
    seconds["int8"] = 1e-4  # but the model has no layer for it
    (model,) = rounded(parts, job, "float32", "bfloat16", "int8")
    error = (model(job.x) - job.scores).abs().max()
    assert model.options.precision == fastest and error < 0.03
    assert (error > 1e-4) == (fastest == "bfloat16")
    torch.testing.assert_close(model.portable()(job.x), job.scores)


def test_a_precision_that_ruins_the_scores_is_refused(seconds):
    model = nn.Sequential(nn.Linear(1, 2)).requires_grad_(False).eval()
    model[0].weight.copy_(torch.tensor([[1.0], [-1.0]]))
    model[0].bias.copy_(torch.tensor([-4096.0, 4096.0]))
    job = CompressionJob(model, 4096 + torch.linspace(-3, 3, 20)[:, None])
    with pytest.raises(NotApplicable):
        rounded(exported(job.editable_model(), job), job, "bfloat16")


def test_a_chain_resumes_on_fewer_rows_and_runs_rows_of_like_length_together(chain, seconds):
    job, encoder, parts = chain
    batch = collated(job.x)
    x, mask = encoder.embeddings(batch)
    relay = Relay(batch)
    parts = [from_checkpoint(to_checkpoint(part)) for part in rounded(parts, job, "float32")]
    link(parts)
    for layer, head, part, step in zip(
        encoder.layers, [*encoder.exits.values(), encoder.head], parts, (1, 2, 6), strict=True
    ):
        assert part.options.call_tokens > 0
        x, mask = layer(x, mask)
        rows = np.arange(0, len(job.x), step)
        torch.testing.assert_close(relay.scores(part, rows), head(x, mask)[rows], atol=1e-4, rtol=0)
    joined = parts[2].joined_with(parts[:2])
    assert not joined.reads_state and joined.macs == sum(part.macs for part in parts)
    torch.testing.assert_close(joined(batch), encoder(batch), atol=1e-4, rtol=0)


def test_a_part_exports_to_onnx_with_its_state(chain):
    job, _, (first, second, _) = chain
    batch = collated(job.x[:5])
    state = first.run(batch, np.arange(5))[1]
    scores, handed_on = second.run(batch, np.arange(5), state)
    session = onnxruntime.InferenceSession(second.exported(take(batch, slice(2))).SerializeToString())
    found = session.run(None, {name: tensor.numpy() for name, tensor in state.items()})
    assert [output.name for output in session.get_outputs()[1:]] == list(handed_on)
    np.testing.assert_allclose(found[0], scores, atol=1e-4)


def test_in_float16_every_value_stays_on_the_device_and_no_value_is_read(chain):
    job, _, parts = chain
    options = TorchOptions("float16")
    device = torch.device("meta")  # it refuses tensors of the CPU, and has no values to wait for
    inputs = [tensor.to(device) for tensor in job.sample.values()]
    for part in parts:
        scores, *inputs = part.module(options, device)(*inputs)
        assert all(x.device == device and x.dtype in (torch.float16, torch.bool) for x in (scores, *inputs))
    half = parts[0].with_options(options)
    torch.testing.assert_close(half(job.sample), parts[0](job.sample))  # on a CPU it runs in float32


@pytest.mark.parametrize(
    ("with_graphs", "limit"), [(Cost(1, 10), 32), (Cost(5, 10), 8), (Cost(1, 100), 0)], ids=str
)
def test_cuda_graphs_are_used_up_to_the_size_at_which_they_pay(
    convolutional, monkeypatch, with_graphs, limit
):
    job, (model,) = convolutional
    monkeypatch.setattr(
        ModelTimer, "cost", lambda _, m: with_graphs if m.options.replay_rows else Cost(1, 100)
    )
    assert with_graphs_that_pay(model, job).options.replay_rows == limit


@pytest.mark.parametrize(
    "step",
    [
        ("from_file.default", ["secret"], {}),
        ("_unsafe_index.Tensor", [{"value": 0}, []], {}),
        ("eval", ["1"], {}),
        ("relu.overloadpacket", [], {}),
        ("relu.default", [], {"self=print(1),x": 0}),
        ("to.dtype", [{"value": 0}, {"torch": "load"}], {}),
    ],
    ids=lambda step: step[0],
)
def test_a_stored_program_can_only_call_standard_operators(step):
    content = to_bytes([TorchProgram(Layout.of(torch.zeros(1, 1)), [], [step], {"scores": 1})])
    with pytest.raises(ValueError):
        from_bytes(content)[0].module(CPU)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_a_rounded_layer_is_close_and_ignores_the_other_rows(precision):
    torch.manual_seed(0)
    layer = nn.Linear(64, 96).requires_grad_(False)
    x = torch.randn(3, 5, 64) * torch.tensor([1, 1000, 0])[:, None, None]
    found = RoundedLinear(layer, precision)(x)
    expected = F.linear(x.double(), layer.weight.double(), layer.bias.double())
    assert ((found - expected).abs().amax(2) <= 0.02 * expected.abs().amax(2)).all()
    torch.testing.assert_close(found[:1], RoundedLinear(layer, precision)(x[:1]), atol=1e-2, rtol=0)


class Branching(nn.Module):
    """Its code reads a value, so it cannot be traced."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3))

    def forward(self, x):
        return 5 * self.body(x if x.isfinite().all() else x.nan_to_num())


def fit(x, model, run_dir, **changes):
    search = SearchSettings(generations=1, population=2, restarts=1, halvings=0)
    tuner = HybridTuner(steps=1, polish=0, cma_evaluations=0)
    settings = neuroevo.Settings(device=x.device.type, search=search, tuner=tuner, designer="neat", **changes)
    return neuroevo.fit_cascade(
        x, fallback=model, max_disagreement=0.05, settings=settings, run_dir=run_dir, verbose=False
    )


def test_a_model_that_cannot_be_traced_gets_int8_layers_from_its_own_weights(seconds, tmp_path):
    torch.manual_seed(0)
    model = Branching()
    x = torch.randn(800, 64)
    cascade = fit(x, model, tmp_path)
    (stage,) = (stage for stage in cascade.stages if stage.name == "int8 copy")
    expected = stage(x)
    assert 1e-4 < (expected - model(x)).abs().max() < 0.1 and not stage.state_dict()
    assert type(model.body[0]) is nn.Linear
    for other in (
        neuroevo.load(tmp_path, model),
        copy.deepcopy(cascade),
        pickle.loads(pickle.dumps(cascade)),
    ):
        assert torch.equal(other.predict(x).scores, cascade.predict(x).scores)
    with pytest.raises(InputError, match="stages_only"):
        neuroevo.load(tmp_path, stages_only=True).predict(x)


def test_with_the_torch_runtime_every_plan_is_a_program_that_loads_alone(seconds, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 3))
    x = torch.randn(800, 64)
    serve = ServeSettings(runtime="torch")
    cascade = fit(x, model, tmp_path, serve=serve)
    assert cascade.stages[-1].name == "int8 copy" and cascade.stages[-1].model.kind == "program"
    found = neuroevo.load(tmp_path, stages_only=True).predict(x)
    assert torch.equal(found.label[found.answered], cascade.predict(x).label[found.answered])
    assert found.answered.float().mean() > 0.9


@needs_gpu
def test_on_a_gpu_a_chain_runs_in_float16_with_graphs_and_keeps_its_state_there(chain):
    job, encoder, parts = chain
    parts = [part.with_options(TorchOptions("float16", replay_rows=64)) for part in parts]
    link(parts)
    batch = collated(job.x.to("cuda"))
    assert all(x.is_cuda for x in parts[0].run(batch, np.arange(4))[1].values())
    for _ in range(3):  # directly, while capturing, and from the graphs
        assert (parts[-1](batch).cpu() - encoder(collated(job.x))).abs().median() < 0.02


@needs_gpu
def test_a_fallback_on_a_gpu_gets_a_half_precision_stage_that_opens_on_a_cpu(seconds, tmp_path, monkeypatch):
    monkeypatch.setattr("neuroevo.pipeline.speed_check.time_ratio", lambda *_: 0.5)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 3)).cuda()
    x = torch.randn(800, 64, device="cuda")
    cascade = fit(x, model, tmp_path)
    assert "float16 copy" in [stage.name for stage in cascade.stages]
    labels = cascade.predict(x).label.cpu()
    assert (neuroevo.load(tmp_path, model.cpu()).predict(x.cpu()).label != labels).float().mean() < 0.02
