"""After shipping: the inputs drift, the audit and `measure` notice, and `recalibrate` mends it."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import neuroevo
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.cascade.stage import StageSpec
from neuroevo.cli.main import main
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.measure.new_rows import run_on
from neuroevo.runs.sample import read_sample, stand_in
from neuroevo.runtimes.chains import link
from neuroevo.runtimes.onnx.model import OnnxModel

RELEASED = Path(__file__).parents[1] / "runs" / "format_1"
BUDGET = 0.02


class Model(nn.Module):
    """The first input decides, unless the other two are large."""

    rows = 0

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([4.0, 1.0]))

    def forward(self, x, extra=None):
        Model.rows += len(x)
        lead = self.weight[0] * x[:, 0] + self.weight[1] * x[:, 1] * x[:, 2]
        return torch.stack([lead, -lead], 1)


def rows(n, seed, noise=0.0):
    rng = np.random.default_rng(seed)
    return torch.tensor(rng.normal(size=(n, 3)) * [1, *[np.hypot(0.5, noise)] * 2]).float()


def fit(inputs, model, folder, **arguments):
    settings = neuroevo.Settings(
        device="cpu",
        cost="macs",
        fallback=FallbackSettings(kind="custom", model=model, macs=100_000),
        search=SearchSettings(generations=3, population=4, restarts=1, halvings=1),
        tuner=HybridTuner(polish=15, cma_evaluations=0),
        keep_rows=arguments.pop("keep_rows", None),
    )
    return neuroevo.fit_cascade(
        inputs, max_disagreement=BUDGET, settings=settings, run_dir=folder, verbose=False, **arguments
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    fit(
        rows(3000, 0), {"_target_": f"{__name__}.Model"}, folder := tmp_path_factory.mktemp("shipped") / "run"
    )
    return folder


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(name, run_dir, *arguments):
    return main([name, f"run_dir={run_dir}", "trust_code=true", *arguments])


def measured(run_dir, *arguments):
    assert command("measure", run_dir, "effort=0.001", "batch_sizes=[8]", "output=m.json", *arguments) == 0
    return json.loads(Path("m.json").read_text())


def disagreement(cascade, x, model=None):
    return (cascade.predict(x).label != (model or Model())(x).argmax(1)).double().mean().item()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*")}


def test_noise_that_leaves_the_deferred_share_alone_is_caught_and_mended(run, capsys):
    cascade, before = neuroevo.load(run, Model()), contents(run)
    clean, noisy = rows(6000, 1), rows(6000, 2, noise=1.3)
    shares = [(cascade.predict(x).stage == len(cascade.stages)).double().mean() for x in (clean, noisy)]
    assert abs(shares[0] - shares[1]) < 0.02 and disagreement(cascade, noisy) > 2 * BUDGET
    np.save("clean.npy", clean), np.save("noisy.npy", noisy), np.save("more.npy", rows(4000, 3, noise=1.3))

    assert measured(run, "input=clean.npy")["verdict"] != "broken"
    figures = measured(run, "input=noisy.npy")
    assert figures["verdict"] == "broken" and figures["scores"] is None
    assert figures["disagreement"]["disagreement"] == pytest.approx(disagreement(cascade, noisy))
    assert "The budget of 2% is broken" in capsys.readouterr().out
    assert measured(run, "input=noisy.npy", "max_disagreement=0.3")["verdict"] == "holds"

    for name, state in (("clean", ""), ("noisy", "more disagreement than the budget")):
        assert command("predict", run, f"input={name}.npy", "output=a.csv", "audit=0.3") == 0
        assert state in (warned := capsys.readouterr().err) and warned.count("Warning") == bool(state)
    assert (pd.read_csv("a.csv")["stage"][-1000:] == len(cascade.stages)).all()

    assert command("recalibrate", run, "input=more.npy", "output=new") == 0
    fixed = neuroevo.load("new", trust_code=True, audit=0.3)
    assert fixed.stages and fixed.report["guarantee"]["max_disagreement"] == BUDGET
    assert disagreement(fixed, noisy) < BUDGET and fixed.auditor.counters()["state"] == "watching"
    assert fixed.report["rows"] == {
        "train": 0,
        "validation": pytest.approx(1190, abs=10),
        "calibration": pytest.approx(1990, abs=10),
    }
    assert "could not be drawn" not in Path("new/report.html").read_text() and contents(run) == before
    assert measured("new")["made_up_rows"] and command("export", "new", "output=new.c") == 0


def test_the_log_that_the_stages_have_learnt_is_refused(run, capsys):
    old, new = rows(3000, 0), rows(1000, 5)
    for x in (old[torch.randperm(3000)], old[1:], old[500:1500], old.double()):
        with pytest.raises(neuroevo.InputError, match="rows that the run was fitted on"):
            neuroevo.recalibrate(run, x, Model(), verbose=False)
    mixed = neuroevo.recalibrate(
        run, torch.cat([old, new])[torch.randperm(4000)], Model(), verbose=False
    ).report
    assert 400 < sum(mixed["rows"].values()) / 0.8 < 600  # half of the new rows cannot be told from old ones
    np.save("old.npy", old)
    assert command("recalibrate", run, "input=old.npy", "output=new") != 0 and not Path("new").exists()
    assert "fitted on" in capsys.readouterr().err


def test_a_retrained_fallback_is_saved_with_the_stages_that_it_certifies(run):
    retrained, x = Model(), rows(3000, 4)
    retrained.weight.data[1] = 8
    save_file(retrained.state_dict(), "new.safetensors"), np.save("x.npy", x)
    assert disagreement(neuroevo.load(run, Model()), x, retrained) > 2 * BUDGET
    assert command("recalibrate", run, "input=x.npy", "output=new", "fallback.weights=new.safetensors") == 0
    cascade = neuroevo.load("new", trust_code=True)
    assert cascade.stages and cascade.fallback_macs == 100_000
    assert disagreement(cascade, rows(5000, 5), retrained) < BUDGET

    # Trained on in place, and so far that no stage is of use.
    cascade.fallback.model.weight.data[0] *= -1
    again = neuroevo.recalibrate(cascade, x, run_dir="again", verbose=False)
    assert cascade.stages and not again.stages and not again.report["guarantee"]["certified"]
    assert torch.equal(neuroevo.load("again", trust_code=True)(x), cascade.fallback(x))


def test_copies_count_once_and_labels_add_the_error(run):
    x = rows(1000, 6).repeat(3, 1)
    report = neuroevo.recalibrate(run, TensorDataset(x, (x[:, 0] < 0).long()), Model(), verbose=False).report
    assert report["rows"]["calibration"] / 3 == report["guarantee"]["calibration_samples"] > 490
    assert 0 < report["test"]["fallback"]["error"] < 0.1 and report["guarantee"]["max_disagreement"] == BUDGET


def test_an_interruption_loses_no_score(run, monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    def scored_rows():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("neuroevo.pipeline.recalibrate.fastest_certifier", stop)
            Model.rows = 0
            neuroevo.recalibrate(run, rows(1000, 6), Model(), run_dir="new", verbose=False)
        return Model.rows

    assert 990 < scored_rows() - scored_rows() <= 1000


def test_measure_asks_the_fallback_about_each_row_once(run):

    cascade, x = neuroevo.load(run, Model()), rows(700, 7)
    Model.rows = 0
    seen = run_on(cascade, [(range(700), x)])
    assert Model.rows == 700 and seen.fallback_label.tolist() == Model()(x).argmax(1).tolist()


def test_a_released_run_keeps_its_kind_of_budget_only_with_labels():
    old, digits = shutil.copytree(RELEASED / "cascade", Path("old")), load_digits()
    np.save("x.npy", digits.images[:900] / 16), np.save("y.npy", digits.target[:900])
    assert command("recalibrate", old, "input=x.npy", "labels=y.npy", "output=labelled") == 0
    assert command("recalibrate", "labelled", "input=x.npy", "output=bare") == 0
    labelled, bare = (neuroevo.load(name).report["guarantee"] for name in ("labelled", "bare"))
    assert (labelled["max_added_error"], labelled["max_disagreement"]) == (0.02, None)
    assert bare["max_disagreement"] == 0.02 and bare["certified"]
    assert measured("labelled", "input=x.npy")["disagreement"]["basis"] == "tested"
    with pytest.raises(neuroevo.InputError, match="3 outputs for 2 classes"):
        neuroevo.recalibrate(RELEASED / "custom", rows(400, 0)[:, :2], nn.Linear(2, 3))


def test_chained_onnx_stages_are_measured_and_one_that_no_longer_pays_is_dropped(run):
    def stage(inputs, outputs, body, macs):
        text = f'<ir_version: 10, opset_import: ["": 18]> g ({inputs}) => (float[N,2] y{outputs}) {{{body}}}'
        return OnnxModel(onnx.parser.parse_model(text).SerializeToString(), macs, external=True)

    # The first answers at random, and hands on the input. The second is exact where the noise is small.
    matrix = "w = Constant<value=float[3,2] {{{}}}>()"
    first = f'{matrix.format("0,0,1,-1,0,0")} y = MatMul(x, w) "state/h" = Identity(x)'
    second = f'{matrix.format("4,-4,0,0,0,0").replace("w =", "v =")} y = MatMul("state/h", v)'
    models = [
        stage("float[N,3] x", ', float[N,3] "state/h"', first, 6),
        stage('float[N,3] "state/h"', "", second, 6),
    ]
    link(models)
    old = neuroevo.load(run, Model())
    plans = [StageSpec(f"exit{number}", Combination((number,)), 1.0) for number in (0, 1)]
    pool = [Member(plan.name, model) for plan, model in zip(plans, models, strict=True)]
    chained = neuroevo.Cascade(old.signature, old.guard, pool, plans, old.fallback, old.fallback_macs)
    chained.report, x = old.report, rows(2000, 8)

    twin, made_up = stand_in(chained, {"samples": 10, "stages": [{"deferred": 5}, {"deferred": 2}]})
    assert made_up.deferred_share(twin) == pytest.approx(0.2, abs=0.01)
    seen = run_on(chained, [(range(2000), x)])
    assert (seen.label != seen.fallback_label).mean() == disagreement(chained, x) > 0.1
    neuroevo.recalibrate(chained, x, run_dir="new", verbose=False)
    new = neuroevo.load("new", Model())
    assert [one.name for one in new.stages] == ["exit1"] and disagreement(new, rows(4000, 9)) < BUDGET


def test_dicts_of_tensors_are_kept_made_up_audited_and_recalibrated():
    def items(n, seed):
        return [{"x": row, "extra": row[:2]} for row in rows(n, seed)]

    model = Model()
    cascade = fit(items(1000, 0), model, "kept", keep_rows=True)

    assert len(read_sample(Path("kept"), cascade.signature)) == cascade.report["test"]["samples"]
    twin, made_up = stand_in(cascade, test := cascade.report["test"])
    deferred = test["stages"][-1]["deferred"] / test["samples"]
    assert made_up.deferred_share(twin) == pytest.approx(deferred, abs=0.01)

    new = neuroevo.recalibrate(cascade, items(1000, 1), verbose=False).audit(1)
    noisy = rows(2000, 2, noise=1.3)
    with pytest.warns(RuntimeWarning, match="broken"):
        assert torch.equal(new({"x": noisy, "extra": noisy[:, :2]}), model(noisy))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("input=few.npy", "needs 149 calibration rows, not 50"),
        ("input=wide.npy", "shape"),
        ("output=x.npy", "never overwritten"),
        ("output={run}", "never overwritten"),
        ("output={run}/inner", "left as it is"),
        ("max_added_error=0.1", "needs a label"),
        ("max_disagreement=0", "above 0"),
        ("fallback.weights=absent.pt", "absent.pt"),
        ("trust_code=false", "trust_code=true"),
        (f"run_dir={RELEASED / 'table'}", "this model has none"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(run, arguments, message, capsys):
    np.save("x.npy", rows(400, 1)), np.save("few.npy", rows(100, 1)), np.save("wide.npy", np.ones((400, 5)))
    before = contents(run)
    assert command("recalibrate", run, "input=x.npy", "output=new", *arguments.format(run=run).split()) == 2
    assert message in (printed := capsys.readouterr().err) and printed.count("\n") == 1
    assert not Path("new").exists() and contents(run) == before
