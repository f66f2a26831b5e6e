"""What a run under `max_disagreement` says, against answers worked out from the models themselves."""

import copy
import html
import io
import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from rich.console import Console
from torch import nn

from neuroevo import Settings
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.cascade.module import Cascade
from neuroevo.data.featurizer import Featurizer, Spectrum
from neuroevo.data.log import Log, collated
from neuroevo.data.rows import LogDataset
from neuroevo.data.task import Task
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.pipeline import flow
from neuroevo.report import summary, sweep_table
from neuroevo.report.figures import _test_figures
from neuroevo.report.files import render
from neuroevo.report.outcomes import outcomes_csv
from neuroevo.report.page.networks import input_names
from neuroevo.report.page.saving import _speedup

ROWS, CLASSES = 900, 1000
OF_LABELS = re.compile("error|accura|correct|wrong|actual|recall|labelled", re.IGNORECASE)
SEARCH = SearchSettings(generations=1, population=2, restarts=1, halvings=0)


class Voting(nn.Module):
    """Of its 1,000 classes, tokens vote for three. The wide layer only makes it worth a cascade."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(CLASSES, 4 * CLASSES)

    def forward(self, ids, mask):
        votes = (nn.functional.one_hot(ids % 3 * 400, CLASSES) * (mask * (1 + ids / 100))[..., None]).sum(1)
        return votes + 0 * self.wide(votes)[:, :CLASSES]


@pytest.fixture(scope="module")
def unlabelled():
    rng = np.random.default_rng(0)
    rows = [torch.tensor(rng.integers(1, 13, rng.integers(5, 12))) for _ in range(ROWS)]

    def fetch(positions):
        ids = nn.utils.rnn.pad_sequence([rows[position] for position in positions], batch_first=True)
        return {"ids": ids, "mask": (ids > 0).long()}

    log = LogDataset(Log.read(fetch, ROWS), torch.zeros(ROWS).long())
    settings = Settings(
        max_disagreement=0.1,
        max_class_loss=1,
        cost="macs",
        keep_rows=True,
        tuner=HybridTuner(polish=2, cma_evaluations=0),
        fallback=FallbackSettings(kind="custom", model=Voting()),
        search=SEARCH,
    )
    return flow.run(Task(name="tokens", train=log, labelled=False), settings)


@pytest.fixture(scope="module")
def labelled(blobs):
    settings = Settings(
        max_disagreement=0.08,
        cost="macs",
        keep_rows=True,
        search=SEARCH,
        tuner=HybridTuner(polish=5, cma_evaluations=0),
        rivals=True,
        rival_steps=30,
    )
    return flow.run(blobs(900, spread=1.0), replace(settings, fallback=FallbackSettings(epochs=6)))


def said(result):
    """The text of the summary, on a narrow terminal, and of the page."""
    summary.show(result.report, console := Console(record=True, width=80, file=io.StringIO()))
    page = re.sub(r"<style>.*?</style>|<[^>]*>", " ", render(result), flags=re.DOTALL)
    texts = [" ".join(text.split()) for text in (console.export_text(), html.unescape(page))]
    assert "\N{HORIZONTAL ELLIPSIS}" not in texts[0] and "could not be drawn" not in texts[1]
    return texts


def answers(result):
    x = collated(result.splits.test.x)
    return result.cascade.predict(x).label.cpu().numpy(), result.cascade.fallback(x).argmax(1).cpu().numpy()


def test_without_labels_the_figures_are_of_disagreement(unlabelled):
    report, (own, theirs) = unlabelled.report, answers(unlabelled)
    test, (low, high) = report["test"], report["test"]["disagreement_interval"]
    assert low < test["disagreement"] == pytest.approx((own != theirs).mean()) and test["disagreement"] < high
    assert sum(stage["differed"] for stage in test["stages"]) == (own != theirs).sum()
    assert test["disagreement_by_class"] == {
        str(label): pytest.approx((own != label)[theirs == label].mean()) for label in (0, 400, 800)
    }
    arms, chosen = (test["cascade"], test["fallback"]), next(one for one in report["curve"] if one["chosen"])
    assert chosen["disagreement"] == pytest.approx(test["disagreement"])
    assert {arm[key] for arm in arms for key in ("error", "accuracy", "correct", "wrong", "recall")} == {None}
    assert test["added_error"] is chosen["added_error"] is test["stages"][0]["wrong"] is None
    table = pd.read_csv(io.BytesIO(outcomes_csv(unlabelled.outcomes, unlabelled.cascade.classes)))
    assert "target" not in table and table["fallback"].tolist() == theirs.tolist()


def test_without_labels_nothing_is_called_an_error(unlabelled):
    guarantee = unlabelled.report["guarantee"] | {"uncovered_classes": 997}
    unlabelled = unlabelled._replace(report=unlabelled.report | {"guarantee": guarantee})
    for text in said(unlabelled):
        assert not OF_LABELS.findall(text)
        assert f"differing from it on {unlabelled.report['test']['disagreement']:.2%} of the test" in text
        assert "at most 10% of inputs drawn like the log" in text and "997 of the 1,000 classes" in text
    assert len(render(unlabelled)) < 150_000 and len(json.dumps(unlabelled.report, indent=1)) < 40_000


def test_without_labels_or_stages_the_fallback_alone_is_called_that(unlabelled):
    old, splits = unlabelled.cascade, unlabelled.splits
    cascade = Cascade(old.signature, old.guard, [], [], old.fallback, old.fallback_macs)
    outcomes = unlabelled.outcomes.assign(
        stage=0, prediction=unlabelled.outcomes["fallback"], macs=old.fallback_macs
    )
    report = {
        **unlabelled.report,
        "test": _test_figures(cascade, splits, outcomes),
        "curve": None,
        "models": [],
    }
    report["operations"] = report["operations"] | {"stages": []}
    for text in said(unlabelled._replace(cascade=cascade, outcomes=outcomes, report=report)):
        assert "the saved model is the fallback alone" in text and not OF_LABELS.findall(text)


def test_labels_add_the_error_against_the_true_classes(labelled):
    test, (own, theirs) = labelled.report["test"], answers(labelled)
    truth = labelled.splits.task.train.tensors[1].numpy()[labelled.splits.test.ids]
    errors = [(own != truth).mean(), (theirs != truth).mean()]
    assert [test["cascade"]["error"], test["fallback"]["error"]] == pytest.approx(errors) and errors[1] > 0
    assert test["added_error"] == pytest.approx(errors[0] - errors[1])
    chosen = next(point for point in labelled.report["curve"] if point["chosen"])
    assert chosen["disagreement"] == test["disagreement"] == pytest.approx((own != theirs).mean())
    assert labelled.outcomes["target"].tolist() == truth.tolist()
    x, rivals = labelled.splits.test.x, {rival["name"]: rival for rival in labelled.report["rivals"]}
    assert labelled.rivals
    for name, rival in labelled.rivals.items():
        label = rival.predict(x).label.numpy()
        assert rivals[name]["disagreement"] == pytest.approx((label != theirs).mean())
        assert rivals[name]["added_error"] == pytest.approx((label != truth).mean() - errors[1])
    for text in said(labelled):
        assert f"{errors[0]:.2%} test error against its {errors[1]:.2%}" in text and "at most 8% of" in text


def test_compressed_models_are_judged_by_time_beside_the_runtimes_own_gain(unlabelled):
    report = copy.deepcopy(unlabelled.report)
    report["models"] = [{"name": "int8 copy", "kind": "onnx", "macs": 1_800_000_000}]
    for stage in report["test"]["stages"]:
        stage |= {"name": "int8 copy", "formula": "`int8 copy`"}
    report["test"]["mac_ratio"], report["test"]["fallback"]["macs_per_sample"] = 0.9, 1_800_000_000
    report["copies"] = {"float": {"disagreement": 0.0}, "int8": {"disagreement": 0.019}}
    for row in report["latency"]:
        row |= {"cascade_seconds": 4, "fallback_seconds": 9, "copy_seconds": {"float": 6, "int8": 3}}
    old = unlabelled.cascade
    bare = Cascade(old.signature, old.guard, [], [], old.fallback)
    for text in said(unlabelled._replace(report=report, history=[], cascade=bare)):
        assert "runs 2.2x faster than the fallback, differing" in text and "Its MACs" not in text
        assert "converted in float32 runs 1.5x faster; the fallback in int8 runs 3.0x faster (it " in text
        assert "in int8 is 1.3x faster than this model (it differs on 1.90% of the test rows, with no" in text
        assert "in float32 is" not in text and "No evolved net became a stage" in text
        assert "formula" not in text.lower()
    speedups = {point["chosen"]: _speedup(report, point) for point in reversed(report["curve"])}
    assert speedups[True] == 9 / 4 > speedups[False]  # the strictest thresholds defer more
    cells = sweep_table._cells(dict.fromkeys(sweep_table.FIGURES) | sweep_table._figures(report))
    shown = [cell for cell in cells.values() if cell]
    assert shown == ["yes", f"{report['test']['disagreement']:.2%}", "2.2x"]


def test_a_spectrums_inputs_are_named_as_such(labelled):
    old, featurizer = labelled.cascade, Featurizer({"x": Spectrum(1, 64, 16, 2, 1.0)}, {})
    signature = replace(old.signature, shape=(1, 64), featurizer=featurizer)
    cascade = Cascade(signature, old.guard, old.members, [stage.plan for stage in old.stages])
    assert input_names(labelled._replace(cascade=cascade))[3:5] == ["band 0, frame 3", "band 1, frame 0"]
