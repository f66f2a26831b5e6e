from dataclasses import replace

import numpy as np
import pytest
import torch
from rich.console import Console

import neuroevo
from neuroevo.cli.config import composed, settings_of
from neuroevo.cli.main import main
from neuroevo.compress import rivals
from neuroevo.core import checkpoints
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.errors import InputError
from neuroevo.pipeline import flow
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.pipeline.rivals import get_rivals
from neuroevo.report import summary
from neuroevo.report.files import write_run
from neuroevo.runs.storage import model_files

BRIEF = ["tuner.polish=2", "tuner.cma_evaluations=0", "augment={shift:0,rotate:0,stretch:0}"]
BRIEF += ["search.halvings=1"]


@pytest.fixture(scope="module")
def result(blobs, quick):
    return flow.run(blobs(), settings_of(composed([*quick, *BRIEF, "rivals=true", "rival_steps=60"])))


@pytest.fixture(scope="module")
def fallback(result):
    return Fallback(result.cascade.fallback, result.cascade.fallback_macs, 0.04)


def weights_of(found):
    return [one.tolist() for rival in found for one in rival.cascade.stages[0].state_dict().values()]


def test_rivals_learn_and_are_pruned_to_their_size(result):
    rows = {row["name"]: row for row in result.report["rivals"]}
    assert (rows["linear"]["macs"], rows["MLP 16"]["macs"]) == (8 * 3, 8 * 16 + 16 * 3)
    assert 240 < rows["pruned MLP 320"]["macs"] <= 320 and rows["pruned MLP 40"]["macs"] <= 40
    assert rows["MLP 64"]["accuracy"] > 0.93 and rows["pruned MLP 320"]["accuracy"] > 0.93
    assert rows["MLP 64"]["certified"] and not any(row["family"] == "cnn" for row in rows.values())


def test_the_summary_says_who_wins(result):
    for ratio, words in ((1.001, "against 1.00x for the cascade"), (1e6, "By MACs, the cascade wins")):
        console = Console(record=True, width=200)
        summary.show(result.report | {"test": result.report["test"] | {"mac_ratio": ratio}}, console)
        assert words in (text := console.export_text()) and "pruned MLP 320" in text
        assert text.index("Time:") < text.index("Compute:") and text.index("By time") < text.index("By MACs")
    certified = {row["name"] for row in result.report["rivals"] if row["certified"]}
    assert "int8 copy" in certified
    assert all(set(row["rival_seconds"]) == certified for row in result.report["latency"])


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
    monkeypatch.setattr(rivals, "MLP_WIDTHS", ())
    monkeypatch.setattr(rivals, "EDGES_PER_INPUT", (40, 20))
    splits, settings = (
        replace(result.splits, test=None),
        settings_of(composed([*BRIEF, "device=cpu", "rivals=true", "rival_steps=8", "max_stages=1"])),
    )
    unbroken = weights_of(get_rivals(Context(splits, settings), fallback, None))

    write, written = checkpoints.write_whole, []

    def failing(path, content):
        written.append(path.stem)
        if written.count("rival.pruned MLP 160") == 1 and path.stem == "rival.pruned MLP 160":
            raise KeyboardInterrupt
        write(path, content)

    monkeypatch.setattr(checkpoints, "write_whole", failing)
    other = replace(splits, calibration=replace(splits.calibration, y=splits.calibration.y.roll(1)))
    job, state = Context(other, settings, checkpoints=Checkpoints(tmp_path)), torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        get_rivals(job, fallback, None)
    assert weights_of(get_rivals(job, fallback, None)) == unbroken
    assert written.count("rival.linear") == 1 and torch.equal(torch.get_rng_state(), state)


def test_on_images_each_certified_rival_is_saved_and_does_what_its_figures_say(
    quick, tmp_path, capsys, monkeypatch
):
    from neuroevo.tasks import digits

    monkeypatch.setattr(rivals, "MLP_WIDTHS", (64,))
    monkeypatch.setattr(rivals, "EDGES_PER_INPUT", (40,))
    monkeypatch.setattr(rivals, "SMALL_CNNS", rivals.SMALL_CNNS[1:2])
    monkeypatch.setattr(rivals, "PRUNED_CNN_WIDTHS", rivals.PRUNED_CNN_WIDTHS[-2:])

    brief = ["tuner.polish=1", "tuner.steps=3", "tuner.cma_evaluations=0", "pooling.size=6", "max_stages=2"]
    settings = settings_of(composed([*quick, *brief, "rivals=true", "rival_steps=40", "max_added_error=0.1"]))
    write_run(tmp_path, result := flow.run(digits.load(), settings), "csv")
    test, wrong, rows = (
        result.splits.test,
        result.report["test"]["fallback"]["wrong"],
        result.report["rivals"],
    )
    certified = [row for row in rows if row["certified"]]
    assert sum(row["alone"] for row in rows) == 2 and {"mlp", "pruned_mlp", "cnn", "pruned_cnn", "int8"} <= {
        row["family"] for row in certified
    }
    for row in certified:
        out = neuroevo.load(tmp_path, rival=row["name"]).predict(test.x)
        assert row["added_error"] == pytest.approx(((out.label != test.y).sum().item() - wrong) / len(test))
        assert row["mac_ratio"] == pytest.approx(23_584 / out.macs.double().mean().item())
    saved = list(tmp_path.glob("rivals/*/model.safetensors"))
    assert len(saved) == len(certified) and not any(b"fallback" in path.read_bytes() for path in saved)

    with pytest.raises(InputError, match="rival without its run"):
        neuroevo.load(saved[0].parent)
    (tmp_path / "sample.safetensors").unlink()  # so that measure needs the rival's own report
    np.save(tmp_path / "x.npy", test.x.numpy())
    for command in (
        f"predict input={tmp_path}/x.npy output={tmp_path}/y.csv",
        "measure effort=0.001 batch_sizes=4",
        f"export output={tmp_path}/rival.onnx",
    ):
        assert main([*command.split(), f"run_dir={tmp_path}", "rival=mlp_64"]) == 0
        assert main([*command.split(), f"run_dir={tmp_path}", "rival=../.."]) == 2
        assert "Choose from" in capsys.readouterr().err


def test_the_main_cascade_is_unchanged_by_rivals(result, blobs, quick):
    alone = flow.run(blobs(), settings_of(composed([*quick, *BRIEF])))
    assert model_files(alone.cascade) == model_files(result.cascade)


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
