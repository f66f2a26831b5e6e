from dataclasses import replace

import numpy as np
import pytest
import torch
from rich.console import Console

from neuroevo.candidates import coaching, rivals
from neuroevo.cli.config import composed, settings_of
from neuroevo.core import checkpoints
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.errors import InputError
from neuroevo.data.inputs import profile_inputs
from neuroevo.nets.graph import Graph
from neuroevo.pipeline import flow
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.pipeline.rivals import get_rivals
from neuroevo.report import summary


@pytest.fixture(scope="module")
def result(blobs, quick):
    brief = ["tuner.polish=2", "tuner.cma_evaluations=0", "augment={shift:0,rotate:0,stretch:0}"]
    return flow.run(blobs(), settings_of(composed([*quick, *brief, "rivals=true", "rival_steps=60"])))


@pytest.fixture(scope="module")
def fallback(result):
    return Fallback(result.cascade.fallback, result.cascade.fallback_macs, 0.04)


def weights_of(found):
    return [tensor.tolist() for member in found.parts.pool for tensor in member.model.state_dict().values()]


def test_rivals_learn_and_are_pruned_to_their_size(result):
    rows = {row["name"]: row for row in result.report["rivals"]}
    assert (rows["linear"]["macs"], rows["MLP 16"]["macs"]) == (8 * 3, 8 * 16 + 16 * 3)
    assert 240 < rows["pruned MLP 320"]["macs"] <= 320 and rows["pruned MLP 40"]["macs"] <= 40
    assert rows["MLP 64"]["accuracy"] > 0.93 and rows["pruned MLP 320"]["accuracy"] > 0.93
    assert rows["MLP 64"]["certified"] and not any(row["family"] == "cnn" for row in rows.values())


def test_the_summary_says_who_wins(result):
    for ratio, words in ((1.001, "A rival wins"), (1e6, "No certified rival saves more")):
        console = Console(record=True, width=200)
        summary.show(result.report | {"test": result.report["test"] | {"mac_ratio": ratio}}, console)
        assert words in (text := console.export_text()) and "pruned MLP 320" in text


def test_the_curve_runs_from_strict_to_loose_through_the_tested_point(result):
    curve, test = result.report["curve"], result.report["test"]
    (chosen,) = (point for point in curve if point["chosen"])
    assert (chosen["mac_ratio"], chosen["added_error"]) == pytest.approx(
        (test["mac_ratio"], test["added_error"])
    )
    ratios = [point["mac_ratio"] for point in curve]
    assert ratios == sorted(ratios) and ratios[0] < ratios[-1] and len(curve) <= 61


def test_training_resumes_exactly_and_reads_neither_calibration_nor_test_rows(
    result, fallback, tmp_path, monkeypatch
):
    monkeypatch.setattr(coaching, "STEPS_PER_SAVE", 5)
    splits, settings = (
        replace(result.splits, test=None),
        replace(result.settings, rival_steps=8, max_stages=1),
    )
    unbroken = weights_of(get_rivals(Context(splits, settings), fallback, None))

    write, written = checkpoints.write_whole, []

    def failing(path, content):
        written.append(path.stem)
        if written.count("rivals.pruned 160") == 2 and path.stem == "rivals.pruned 160":
            raise KeyboardInterrupt
        write(path, content)

    monkeypatch.setattr(checkpoints, "write_whole", failing)
    other = replace(splits, calibration=replace(splits.calibration, y=splits.calibration.y.roll(1)))
    job, state = Context(other, settings, checkpoints=Checkpoints(tmp_path)), torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        get_rivals(job, fallback, None)
    assert weights_of(get_rivals(job, fallback, None)) == unbroken
    assert written.count("rivals.MLPs") == 2 and torch.equal(torch.get_rng_state(), state)


def test_on_images_the_figures_are_what_each_rival_really_does(quick, monkeypatch):
    from neuroevo.tasks import digits

    found, get_rivals = [], flow.get_rivals
    monkeypatch.setattr(flow, "get_rivals", lambda *given: found.append(get_rivals(*given)) or found[0])
    brief = ["tuner.polish=1", "tuner.steps=3", "tuner.cma_evaluations=0", "pooling.size=6", "max_stages=2"]
    settings = settings_of(composed([*quick, *brief, "rivals=true", "rival_steps=25"]))
    result = flow.run(digits.load(), settings)
    test, wrong = result.splits.test, result.report["test"]["fallback"]["wrong"]
    assert sum(row["alone"] for row in result.report["rivals"]) == 3
    for entry, row in zip(found[0].entries, result.report["rivals"], strict=True):
        out = (entry.assembly.cascade if entry.assembly else found[0].parts.cascade(entry.plans)).predict(
            test.x
        )
        assert row["added_error"] == pytest.approx(((out.label != test.y).sum().item() - wrong) / len(test))
        assert row["mac_ratio"] == pytest.approx(23_584 / out.macs.double().mean().item())
        assert not (row["alone"] and row["certified"] and row["added_error"] > 0.1)


def test_a_pruned_net_is_counted_like_an_evolved_one():
    net = rivals.perceptron("", "pruned_mlp", (4, 3), profile_inputs(torch.rand(9, 5)), (5,), 2)
    rng, edges = np.random.default_rng(1), []
    # A graph numbers its nodes inputs, outputs, hidden.
    for weight, source, target in zip(net.weights, (0, 7, 11), (7, 11, 5), strict=True):
        weight.data *= torch.tensor(rng.random(weight.shape) < 0.35)
        edges += [(source + column, target + row) for row, column in weight.nonzero().tolist()]
    assert (
        0
        < net.macs
        == Graph.from_edges(5, 2, *zip(*edges, strict=True), np.ones(len(edges))).macs
        < len(edges)
    )


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 21), (1, 8, 8), (2, 3, 40), (1, 1, 1)])
def test_the_small_cnns_fit_any_image(shape):
    x = torch.rand(4, *shape)
    nets = rivals.small_cnns(profile_inputs(x), shape, 10)
    assert [net(x).shape for net in nets] == [(4, 10)] * 3
    assert shape != (1, 28, 28) or nets[-1].macs == 117_632


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("rivals=true fallback=none", "Add fallback=auto"),
        ("rivals=true certify=false", "Add certify=true"),
        ("rival_steps=5", "needs rivals=true"),
    ],
)
def test_rivals_without_a_certified_cascade_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        settings_of(composed(overrides.split()))
