"""What every kind of output must do, through each interface that users call."""

import json
import math
import pickle
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from bundle_cases import assert_independent, assert_same
from kind_cases import BUDGET, CASES, Model, padded
from scipy import stats

import neuroevo
from neuroevo.bundle.predictor import RequestPredictor
from neuroevo.cascade.answers import ScoredRows
from neuroevo.cascade.audit import BudgetWarning
from neuroevo.cascade.certify import Budget, certify
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.query_answers import answers_for
from neuroevo.cli.main import main
from neuroevo.data.documents import documents_of
from neuroevo.data.log import Log
from neuroevo.data.rows import Rows
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.server.messages import answers_of, batch_in
from neuroevo.server.settings import ServerSettings

POPULATION, CALIBRATION, DRAWS = 4000, 500, 400


class Fitted:
    def __init__(self, name, folder):
        self.case = case = CASES[name]
        self.folder = folder
        self.reading = {"collate_fn": padded} if case.lengths else {}
        model = {"_target_": "kind_cases.Model", "function": case.function}
        settings = neuroevo.Settings(
            device="cpu",
            cost="macs",
            fallback=FallbackSettings(kind="custom", model=model, macs=100_000),
            search=SearchSettings(generations=2, population=3, restarts=1, halvings=0),
            tuner=HybridTuner(polish=20, cma_evaluations=0),
            copies=False,
            max_class_loss=1,
        )
        self.cascade = neuroevo.fit_cascade(
            case.rows(2500, 0),
            max_disagreement=BUDGET,
            settings=settings,
            run_dir=folder,
            verbose=False,
            **self.reading,
            **case.arguments,
        )
        self.rows = case.rows(1500, 1)

    def answers(self, rows, cascade=None):
        return getattr((cascade or self.cascade).predict(padded(rows)), self.case.field).tolist()

    def disagreement(self, rows, cascade=None):
        return self.case.differing(self.answers(rows, cascade), rows).mean()

    def command(self, name, *arguments):
        return main([name, f"run_dir={self.folder}", "trust_code=true", *arguments])

    def saved_rows(self, rows):
        np.save("rows.npy", padded(rows).numpy())
        return "input=rows.npy"


@pytest.fixture(scope="module", params=CASES)
def fitted(request, tmp_path_factory):
    return Fitted(request.param, tmp_path_factory.mktemp("kind") / "run")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_evolved_nets_save_work_within_the_budget(fitted):
    cascade = fitted.cascade
    found = cascade.predict(padded(fitted.rows))
    alone = 100_000 * sum(len(row) if cascade.signature.spec.kind == "ranking" else 1 for row in fitted.rows)
    assert all(member.is_graph for member in cascade.members)
    assert found.answered.all() and found.macs.sum() < 0.7 * alone
    assert fitted.disagreement(fitted.rows) <= BUDGET
    assert fitted.case.wording in cascade.report["guarantee"]["differs_when"]


def test_an_answer_does_not_depend_on_the_batch_or_the_router(fitted):
    rows = fitted.rows[:60]
    together = fitted.cascade.predict(padded(rows))
    eager = pickle.loads(pickle.dumps(fitted.cascade))
    eager.compiled = False
    for ours, theirs in zip(together, eager.predict(padded(rows)), strict=True):
        torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=1e-4, atol=1e-4)
    answers = fitted.answers(rows)
    for number, row in enumerate(rows):
        alone = fitted.cascade.predict(row[None])
        answer = getattr(alone, fitted.case.field)[0].tolist()
        assert not fitted.case.differs(answers[number], answer)
        assert (alone.stage, alone.macs) == (together.stage[number], together.macs[number])


def test_a_row_with_nan_gets_no_answer_and_an_empty_batch_is_empty(fitted):
    x = padded(fitted.rows[:5])
    x[2] = torch.nan
    assert fitted.cascade.predict(x).answered.tolist() == [True, True, False, True, True]
    assert all(len(column) == 0 for column in fitted.cascade.predict(x[:0]))


def test_a_loaded_run_answers_alike(fitted):
    loaded = neuroevo.load(fitted.folder, trust_code=True)
    assert fitted.answers(fitted.rows, loaded) == fitted.answers(fitted.rows)
    if not isinstance(kind := fitted.case.arguments["kind"], str):
        model = Model(fitted.case.function)
        with pytest.raises(neuroevo.InputError, match="own kind"):
            neuroevo.load(fitted.folder, fallback=model)
        loaded = neuroevo.load(fitted.folder, fallback=model, kind=kind)
        assert fitted.answers(fitted.rows, loaded) == fitted.answers(fitted.rows)


def test_the_report_counts_what_a_naive_comparison_finds(fitted):
    rows = fitted.case.rows(2500, 0)
    ids = pd.read_csv(fitted.folder / "test_results.csv").id
    test = fitted.cascade.report["test"]
    assert test["disagreement"] == pytest.approx(fitted.disagreement([rows[int(number)] for number in ids]))
    assert fitted.case.wording in (fitted.folder / "report.html").read_text()


def test_the_predict_command_writes_each_answer(fitted):
    rows = fitted.rows[:200]
    assert fitted.command("predict", fitted.saved_rows(rows), "output=answers.csv") == 0
    written = pd.read_csv("answers.csv", dtype=str).prediction
    kind = fitted.cascade.signature.spec.kind
    for cell, answer in zip(written, fitted.answers(rows), strict=True):
        if kind == "multilabel":
            assert json.loads(cell) == [str(label) for label in np.flatnonzero(answer)]
        elif kind in ("tagging", "ranking"):
            assert list(map(int, json.loads(cell))) == [number for number in answer if number >= 0]
        else:
            np.testing.assert_allclose(np.array(cell.split(), float), answer, rtol=1e-5, atol=1e-6)


def test_measure_counts_the_disagreement_on_new_rows(fitted):
    rows = fitted.case.rows(400, 2, spread=0.8)
    arguments = fitted.saved_rows(rows), "effort=0.001", "batch_sizes=[8]", "output=m.json"
    assert fitted.command("measure", *arguments) == 0
    measured = json.loads((fitted.folder.cwd() / "m.json").read_text())
    assert measured["disagreement"]["disagreement"] == pytest.approx(fitted.disagreement(rows))


def test_the_audit_counts_disagreements_and_stops_the_stages(fitted):
    cascade = neuroevo.load(fitted.folder, trust_code=True).audit(1.0)
    count = fitted.case.differing(fitted.answers(fitted.rows, cascade), fitted.rows).sum()
    assert cascade.auditor.counters()["disagreements"] == count > 0
    with pytest.warns(BudgetWarning):
        assert fitted.disagreement(fitted.rows, cascade.audit(1.0, max_disagreement=1e-6)) == 0


def test_recalibrating_keeps_a_tighter_budget_on_harder_rows(fitted):
    logged, later = (fitted.case.rows(2500, seed, spread=0.7) for seed in (3, 4))
    budget = {"max_disagreement": 0.005, "max_class_loss": 1}
    mended = neuroevo.recalibrate(
        fitted.folder, logged, trust_code=True, verbose=False, **budget, **fitted.reading
    )
    assert fitted.disagreement(later, mended) <= 0.005 < fitted.disagreement(later)
    assert fitted.case.wording in mended.report["guarantee"]["differs_when"]


def test_the_onnx_file_answers_as_predict_does(fitted):
    assert fitted.command("export", "output=cascade.onnx") == 0
    session = onnxruntime.InferenceSession("cascade.onnx")
    x = padded(fitted.case.rows(300, 5, spread=0.8))
    x[7] = torch.nan
    for batch in (x, x[:1], x[:0], padded(fitted.rows[:1])):
        found = fitted.cascade.predict(batch)
        results = session.run(None, {session.get_inputs()[0].name: batch.numpy()})
        for output, result in zip(session.get_outputs(), results, strict=True):
            np.testing.assert_allclose(result, getattr(found, output.name), rtol=1e-3, atol=1e-4)


def test_a_bundle_answers_and_audits_as_the_cascade_does(fitted):
    assert fitted.command("export", "output=bundle", "format=bundle") == 0
    served = RequestPredictor("bundle")
    x = padded(fitted.case.rows(300, 5, spread=0.8))
    x[7] = torch.nan
    for batch in (x, x[:1], x[:0], padded(fitted.rows[:1])):
        assert_same(served.predict(batch.numpy()), fitted.cascade.predict(batch))
    assert_independent(served, [padded(fitted.rows[start : start + 2]).numpy() for start in range(30)])

    body = json.dumps({"inputs": [row.tolist() for row in fitted.rows[:40]]}).encode()
    sent = json.loads(answers_of(served.predict(batch_in(body, served, ServerSettings(bundle=""))), served))
    for answer, expected in zip(sent, fitted.answers(fitted.rows[:40]), strict=True):
        expected = [number for number in expected if number >= 0] if fitted.case.lengths else expected
        assert answer[fitted.case.field] == pytest.approx(expected, abs=1e-4)

    served.audit(1.0).predict(padded(fitted.rows).numpy())
    assert served.auditor.counters()["disagreements"] == round(fitted.disagreement(fitted.rows) * 1500) > 0


def with_thresholds(cascade, thresholds):
    plans = [
        stage.plan._replace(threshold=own) for stage, own in zip(cascade.stages, thresholds, strict=True)
    ]
    return Cascade(cascade.signature, cascade.guard, cascade.members, plans, cascade.fallback, 1)


def test_false_certificates_are_as_rare_as_the_confidence_says(fitted):
    """Calibration rows are drawn from a population whose true disagreement is counted naively.

    The budget lies just under that of the loosest setting, which is where a false certificate is likeliest.
    """
    cascade, population = fitted.cascade, fitted.case.rows(POPULATION, 9, spread=0.9)
    x = padded(population)
    if fitted.case.lengths:
        x = Log.read(lambda rows: padded([population[row] for row in rows]), POPULATION)
    rows = Rows(x, torch.zeros(POPULATION).long(), np.arange(POPULATION))
    rows = documents_of(rows) if cascade.signature.spec.kind == "ranking" else rows
    loosest = [0.0] * len(cascade.stages)
    answers = answers_for(cascade, ScoredRows.by(cascade.fallback, rows))
    differs = fitted.case.differing(fitted.answers(population, with_thresholds(cascade, loosest)), population)
    np.testing.assert_array_equal(answers.changes(loosest)[0], differs)

    settings = np.array([[math.inf] * len(loosest), loosest])
    budget = Budget(max_added_error=differs.mean() - 1e-9, disagreement=True)
    draws = np.random.default_rng(1).integers(POPULATION, size=(DRAWS, CALIBRATION))
    kept = [
        certify(replace(answers, independent=own).once(), settings, "harm", budget).setting for own in draws
    ]
    assert kept.count(None) == 0 and 0 < kept.count(1) <= stats.binom.ppf(0.99, DRAWS, 0.05)


def test_your_own_kind_is_named_on_the_command_line(capsys):
    task = ["task=torch", "task.dataset._target_=kind_cases.dataset", "task.dataset.name=own"]
    kind = ["task.kind._target_=kind_cases.Grade", "task.kind.step=2", "max_disagreement=0.1"]
    model = ["fallback=custom", "fallback.model._target_=kind_cases.Model", "fallback.model.function=values"]
    assert main(["inspect", *task, *kind, *model]) == 0
    assert "Kind of output: custom" in capsys.readouterr().out
