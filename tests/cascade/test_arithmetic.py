"""A cascade that moves to a machine with other arithmetic notices, and stays within its guarantee."""

import json
import os
import pickle
import platform
import subprocess
import sys
import warnings

import counted_clock
import numpy as np
import pytest
import torch
from torch import nn

import neuroevo
from neuroevo.cascade.answers import ScoredRows
from neuroevo.cascade.assemble import Certifier, Components
from neuroevo.cascade.audit import BudgetWarning
from neuroevo.cascade.certify import Budget
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.cost import MacCost
from neuroevo.cascade.fingerprint import SyntheticBatch
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.machine_check import ArithmeticWarning, Serves
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.cli.main import main
from neuroevo.data.log import Log
from neuroevo.data.rows import Rows
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.runtimes.model import TorchModel
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.registry import RUNTIMES

X = torch.randn(3000, 2, generator=torch.Generator().manual_seed(0))
ERRORS = {}  # of the mock machine, by form


class Rounding(TorchModel):
    """Its scores are its inputs, with an error that the mock machine decides."""

    kind = "mock"
    macs = 1
    external = True

    def __init__(self, form="fast"):
        super().__init__()
        self.form = form
        self.rows = []

    def forward(self, x):
        self.rows.append(len(x))
        return x + ERRORS[self.form] * torch.sin(997 * x)

    def portable(self):
        return self if self.form == "portable" else Rounding("portable")


def certified(fast=0.05, portable=0.05, form="fast"):
    ERRORS.update(fast=fast, portable=portable)
    signature = Signature(shape=(2,), classes=("a", "b"), n_outputs=2)
    parts = Components(signature, Guard.around(X), [Member("mock", Rounding(form))], nn.Identity(), 1000)
    rows = (ScoredRows.by(parts.fallback, Rows(x, x.argmax(1), np.arange(len(x)))) for x in X.chunk(2))
    certifier = Certifier(parts, *rows, Budget(max_added_error=0.01, disagreement=True), 1, MacCost())
    return certifier.certify([StageSpec("mock", Combination((0,)))])


def disagreement(cascade):
    return float((cascade.predict(X).label != X.argmax(1)).float().mean())


def moved(cascade, **errors):
    content = pickle.dumps(cascade)
    ERRORS.update(errors)
    return pickle.loads(content)


def test_the_thresholds_hold_in_the_portable_form_too():
    alike, _, _ = certified(fast=0.2, portable=0.2)
    cascade, guarantee, _ = certified(fast=0.2, portable=0.3)
    assert guarantee.certified and cascade.stages[0].threshold > alike.stages[0].threshold
    calibration = X[1500:]
    assert guarantee.harms == (cascade.predict(calibration).label != calibration.argmax(1)).sum()
    assert not certified(fast=0.2, portable=20)[1].certified


def test_a_model_with_one_form_scores_the_calibration_rows_once():
    cascade, _, _ = certified(form="portable")
    assert len(X) < sum(cascade.members[0].model.rows) < len(X) + 10


@pytest.mark.filterwarnings("error")
def test_the_same_arithmetic_keeps_the_fast_form():
    cascade = moved(certified()[0], fast=0.05 + 1e-6)
    assert disagreement(cascade) <= 0.01 and cascade.members[0].model.form == "fast"


def test_other_arithmetic_warns_once_and_serves_the_portable_form_until_the_cascade_moves_back():
    cascade = moved(certified()[0], fast=2)
    with pytest.warns(ArithmeticWarning, match="portable form.*recalibrate") as caught:
        assert disagreement(cascade) <= 0.01 and disagreement(cascade.double().float()) <= 0.01
    assert len(caught) == 1 and (cascade.predict(X).stage == 0).float().mean() > 0.8
    back = moved(cascade, fast=0.05)
    assert disagreement(back) <= 0.01 and back.members[0].model.form == "fast"


@pytest.mark.parametrize("form", ["fast", "portable"])
@pytest.mark.parametrize("compiled", [True, False])
def test_the_fallback_answers_if_no_form_computes_as_certified(form, compiled):
    cascade = moved(certified(form=form)[0], fast=2, portable=2)
    cascade.compiled = compiled
    with pytest.warns(BudgetWarning, match="fallback answers every row.*recalibrate"):
        assert (cascade.predict(X).stage == 1).all() and torch.equal(cascade(X), X)


@pytest.mark.parametrize(
    ("error", "change", "holds"), [(0.03, 0.03, True), (0.003, 0.03, False), (0.3, 0.3, False)]
)
@pytest.mark.filterwarnings("ignore:This processor")
def test_a_portable_form_may_differ_by_a_small_error_that_it_already_has(error, change, holds):
    cascade = moved(certified(portable=error, form="portable")[0], portable=error - change)
    assert cascade.is_outdated() != holds


def test_a_model_that_refuses_synthetic_inputs_serves_in_its_portable_form(monkeypatch):
    monkeypatch.setattr(SyntheticBatch, "batch", lambda self, device: torch.full((4, 2), torch.nan))
    cascade, guarantee, _ = certified()
    assert guarantee.certified and cascade.members[0].model.form == "portable"


def test_synthetic_tokens_have_no_padding_and_no_value_of_a_single_row():
    ids = torch.randint(5, 50, (200, 9), generator=torch.Generator().manual_seed(0))
    ids[7, 0] = 10**6
    lengths = 3 + torch.arange(200) % 7

    def fetch(rows):
        mask = (torch.arange(lengths[rows].max()) < lengths[rows, None]).long()
        return {"ids": ids[rows, : mask.shape[1]] * mask, "mask": mask, "length": lengths[rows]}

    rows = Rows(Log.read(fetch, 200), torch.zeros(200), np.arange(200))
    batch = SyntheticBatch.like(rows).batch(torch.device("cpu"))
    assert batch["mask"].all() and (batch["length"] == batch["ids"].shape[1]).all()
    assert batch["ids"].max() < 50 and len(batch["ids"].unique()) > 4


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 2))


ROWS = torch.randn(1400, 64, generator=torch.Generator().manual_seed(0))
SERVING = """
import sys, warnings, torch, neuroevo
with warnings.catch_warnings(record=True) as caught:
    x = torch.randn(1400, 64, generator=torch.Generator().manual_seed(0))
    labels = neuroevo.load(sys.argv[1], stages_only=True).predict(x).label
print([[w.category.__name__ for w in caught], labels.tolist()])
"""


def make_fastest(monkeypatch, runtime):
    def seconds(model, n_rows):
        return 1e-5 / (1 + (model.runtime == runtime) * (1 + (model.options.precision == "bfloat16")))

    monkeypatch.setattr(counted_clock, "compiled_seconds", seconds)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run whose stage is in OpenVINO, and in bfloat16 where the processor has that."""
    if not RUNTIMES["openvino"].is_available():
        pytest.skip("needs OpenVINO")
    folder = tmp_path_factory.mktemp("run")
    settings = neuroevo.Settings(
        device="cpu",
        search=SearchSettings(generations=1, population=2, restarts=1, halvings=0),
        tuner=HybridTuner(steps=1, polish=0, cma_evaluations=0),
        designer="neat",
        max_class_loss=1,
        max_stages=1,
    )
    options = {"max_disagreement": 0.05, "settings": settings, "run_dir": folder, "verbose": False}
    with pytest.MonkeyPatch.context() as patch:
        make_fastest(patch, "openvino")
        neuroevo.fit_cascade(ROWS[:700], fallback=perceptron(), **options)
    return folder


def shift_scores(monkeypatch, *runtimes):
    on_arrays = OnnxModel.on_arrays

    def shifted(self, feeds):
        return [out + np.float32([0.01, 0]) * (self.runtime in runtimes) for out in on_arrays(self, feeds)]

    monkeypatch.setattr(OnnxModel, "on_arrays", shifted)


def test_a_processor_without_bfloat16_gets_the_portable_form(run):
    if platform.machine() != "x86_64" or "bfloat16" not in RUNTIMES["openvino"].precisions():
        pytest.skip("needs instructions that can be switched off")
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    printed = subprocess.check_output([sys.executable, "-c", SERVING, run], env=environment, text=True)
    categories, labels = json.loads(printed.replace("'", '"'))
    labels = torch.tensor(labels)
    assert categories == ["ArithmeticWarning"] and (labels >= 0).float().mean() > 0.8
    assert ((labels >= 0) & (labels != perceptron()(ROWS).argmax(1))).float().mean() <= 0.05


def test_a_missing_runtime_is_named(run, monkeypatch):
    monkeypatch.setattr(RUNTIMES["openvino"], "is_available", lambda: False)
    with pytest.warns(ArithmeticWarning, match="certified in openvino, which is not installed or cannot"):
        cascade = neuroevo.load(run, perceptron())
    assert cascade.members[0].model.runtime == "onnxruntime" and (cascade.predict(ROWS).stage == 0).any()


@pytest.mark.parametrize("faster", ["openvino", "onnxruntime"])
def test_a_recalibration_certifies_the_fastest_form_for_this_machine(run, faster, monkeypatch, tmp_path):
    shift_scores(monkeypatch, "openvino", "onnxruntime")
    make_fastest(monkeypatch, faster)
    with pytest.warns(BudgetWarning):
        assert not neuroevo.load(run, stages_only=True).predict(ROWS).answered.any()
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        neuroevo.recalibrate(run, ROWS[700:], perceptron(), run_dir=tmp_path, verbose=False)
        cascade = neuroevo.load(tmp_path, perceptron())
    assert cascade.arithmetic.serves == Serves.FAST and cascade.members[0].model.runtime == faster


def test_inspect_says_which_form_runs(run, monkeypatch, capsys):
    assert main(["inspect", f"run_dir={run}"]) == 0
    assert "copy in openvino" in capsys.readouterr().out
    shift_scores(monkeypatch, "openvino")
    with pytest.warns(ArithmeticWarning):
        assert main(["inspect", f"run_dir={run}"]) == 0
    assert "copy in onnxruntime" in (printed := capsys.readouterr().out) and "portable form" in printed
