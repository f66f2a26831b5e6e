"""Forks, full disks, and models that tracing or the cost model would misjudge."""

import errno
import subprocess
import sys
from functools import partial

import counted_clock
import onnx
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import neuroevo
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.runs.export.onnx_model import to_onnx
from neuroevo.runtimes.onnx.model import OnnxModel

X = torch.randn(600, 64, generator=torch.Generator().manual_seed(0))
FORKING = """
import os, signal, sys, torch, neuroevo
from torch import nn
torch.set_num_threads(2)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 2))
cascade, x = neuroevo.load(sys.argv[1], fallback=model), torch.randn(4096, 64)
x[:2048] *= 100  # these go to the fallback
expected = cascade.predict(x).label
if not os.fork():
    signal.alarm(20)
    same = torch.equal(cascade.predict(x).label, expected)
    del cascade
    os._exit(0 if same else 1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 2))


def fit(x, model, **arguments):
    search = SearchSettings(generations=1, population=2, restarts=1, halvings=0)
    tuner = HybridTuner(steps=1, polish=0, cma_evaluations=0)
    settings = neuroevo.Settings(device="cpu", search=search, tuner=tuner, designer="neat", max_class_loss=1)
    return neuroevo.fit_cascade(
        x, fallback=model, max_disagreement=0.05, settings=settings, verbose=False, **arguments
    )


def notes(cascade):
    return " ".join(cascade.report["task"]["notes"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operation") / "run"
    assert "int8 copy" in [stage.name for stage in fit(X, perceptron(), run_dir=folder).stages]
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
def test_a_loaded_cascade_answers_in_a_forked_process(run):
    subprocess.run([sys.executable, "-c", FORKING, run], check=True, timeout=120)


def test_a_run_that_met_a_full_disk_goes_on_to_the_same_model(run, tmp_path, monkeypatch):
    def full(*_, **__):
        raise RuntimeError("the exporter failed") from OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(torch.onnx, "export", full)
        fit(X, perceptron(), run_dir=tmp_path)
    fit(X, perceptron(), run_dir=tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()


def test_integer_products_name_both_zero_points_also_in_runs_that_were_stored_without(run):
    def products(graph):
        for node in graph.node:
            yield from [node] * (node.op_type == "MatMulInteger")
            for attribute in node.attribute:
                yield from products(attribute.g)

    cascade = neuroevo.load(run, fallback=perceptron())
    assert {len(node.input) for node in products(to_onnx(cascade).graph)} == {4}
    model = dict(cascade.members)["int8 copy"]
    stored = onnx.load_from_string(model.content)
    for node in products(stored.graph):
        del node.input[3:]
    opened = OnnxModel(stored.SerializeToString(), model.macs)
    assert {len(node.input) for node in products(onnx.load_from_string(opened.content).graph)} == {4}
    assert torch.equal(opened(X), model(X))


class Truncating(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.limit, self.layers = limit, perceptron()

    def forward(self, x):
        if x.shape[1] > self.limit:
            x = x[:, : self.limit]
        return (self.layers(x) * x.any(2, keepdim=True)).sum(1)


@pytest.mark.parametrize("limit", [8, 4], ids=["beyond the log", "within the log"])
def test_a_branch_on_the_length_is_never_lost(limit):
    rng, model = torch.Generator().manual_seed(0), Truncating(limit)
    rows = [torch.randn(2 + row % 5, 64, generator=rng) for row in range(600)]
    cascade = fit(rows, model, collate_fn=partial(pad_sequence, batch_first=True))
    for length, allowed in ((6, 0.1), (20, 0)):
        new = torch.randn(200, length, 64, generator=rng)
        assert (cascade.predict(new).label != model(new).argmax(1)).float().mean() <= allowed


def test_a_stage_that_the_clock_shows_to_lose_is_not_kept(monkeypatch):
    monkeypatch.setattr(counted_clock, "compiled_seconds", lambda model, n_rows: 1.0)
    assert not any("copy" in stage.name for stage in fit(X, perceptron()).stages)
