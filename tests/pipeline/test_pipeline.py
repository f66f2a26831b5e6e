import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from neuroevo import InputError
from neuroevo.cascade import assemble
from neuroevo.cli.config import composed, settings_of
from neuroevo.core.progress import Progress
from neuroevo.data.splitter import Splitter
from neuroevo.pipeline import flow
from neuroevo.pipeline.checks import check
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.splitting import with_notes
from neuroevo.runs.storage import model_files


@pytest.fixture(scope="module")
def settings(quick):
    brief = ["tuner.steps=10", "tuner.polish=2", "tuner.cma_evaluations=32", "search.halvings=1"]
    return settings_of(composed([*quick, *brief, "augment={shift:0,rotate:0,stretch:0}"]))


@pytest.fixture(scope="module")
def splits(blobs, settings):
    splitter = Splitter(blobs(), settings.split)
    return splitter.splits(splitter.parts(calibrate=True, test=True))


def global_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()  # noqa: NPY002


def test_one_seed_gives_one_model_whatever_the_test_rows_and_leaves_global_generators_alone(splits, settings):
    before = global_states()
    first = model_files(flow.fit(Context(splits, settings)).cascade)
    assert global_states() == before
    assert model_files(flow.fit(Context(replace(splits, test=None), settings)).cascade) == first
    assert model_files(flow.fit(Context(splits, replace(settings, seed=1))).cascade) != first


def test_calibration_rows_move_the_thresholds_and_nothing_else(splits, settings):
    fits = [
        flow.fit(Context(replace(splits, calibration=rows), replace(settings, cost="macs")))
        for rows in (
            splits.calibration,
            replace(splits.calibration, x=splits.calibration.x + splits.calibration.x.roll(1, 0)),
        )
    ]
    assert all(fit.guarantee.certified for fit in fits)
    assert len({model_files(fit.cascade)["model.safetensors"] for fit in fits}) == 1
    assert len({tuple(stage.threshold for stage in fit.cascade.stages) for fit in fits}) == 2


def test_the_certificate_counts_what_the_saved_cascade_really_does(splits, settings):
    fitted, rows = (
        flow.fit(Context(splits, replace(settings, max_added_error=0.03))),
        splits.calibration,
    )
    right = fitted.cascade.predict(rows.x).label == rows.y
    fallback_right = fitted.cascade.fallback(rows.x).argmax(1) == rows.y
    assert fitted.guarantee.harms == (fallback_right & ~right).sum()
    assert fitted.guarantee.rescues == (right & ~fallback_right).sum()


def test_if_no_threshold_passes_the_model_is_the_fallback_alone(blobs, settings, monkeypatch):
    certify = assemble.certify

    def all_harmed(answers, *rest):
        return certify(replace(answers, margin=answers.margin + 1e6, right=answers.right & False), *rest)

    monkeypatch.setattr(assemble, "certify", all_harmed)
    result = flow.run(blobs(), settings)
    assert len(result.cascade.stages) == 0
    assert not result.report["guarantee"]["certified"]
    assert "no threshold" in result.report["guarantee"]["reason"]
    assert (result.report["test"]["mac_ratio"], result.report["test"]["added_error"]) == (1, 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_whole_run_on_cuda(blobs, settings):
    result = flow.run(blobs(), replace(settings, device="cuda"))
    on_cpu = result.cascade.cpu().predict(result.splits.test.x.cpu()).label
    assert result.report["test"]["cascade"]["error"] < 0.1
    assert np.mean(on_cpu.numpy() == result.outcomes["prediction"]) > 0.99


def test_a_class_that_is_rare_only_among_held_out_rows_is_protected(blobs, settings):
    natural = blobs(3000, (0.97, 0.03), ("fine", "defect"))
    splitter = Splitter(
        replace(blobs(600, (0.5, 0.5), natural.classes), held_out=natural.train), settings.split
    )
    job = Context(splitter.splits(splitter.parts(calibrate=True, test=True)), settings)
    assert job.budget.rare_classes == (1,)


def test_training_rows_are_refused_as_held_out_rows(blobs, settings):
    with pytest.raises(InputError, match="near-duplicates of training rows"):
        flow.run(replace(task := blobs(), held_out=task.train), settings)


def test_the_advice_for_too_few_groups_works(blobs, settings):
    task = replace(blobs(), groups=np.arange(1500) // 3)
    with pytest.raises(InputError, match="one row counts for each group") as refusal:
        checked(task, settings)
    advised = int(re.search(r"split.calibration=(\d+)", str(refusal.value))[1])
    job = checked(task, replace(settings, split=replace(settings.split, calibration=advised)))
    assert len(job.splits.calibration.independent) >= 149


def test_a_setting_without_effect_is_noted_in_the_report(splits, settings):
    idle = replace(settings, objective=replace(settings.objective, runner_up_cost=0.5))
    assert not with_notes(splits, settings, Progress()).task.notes
    (note,) = with_notes(splits, idle, Progress()).task.notes
    assert note.startswith("objective.runner_up_cost has no effect")


def checked(task, settings):
    splitter = Splitter(task, settings.split)
    check(job := Context(splitter.splits(splitter.parts(calibrate=True, test=True)), settings))
    return job


@pytest.mark.parametrize("part", ["train", "held_out"])
def test_copies_are_no_evidence_for_a_certificate(blobs, settings, part):
    x, y = blobs(150, spread=0.5).train.tensors
    task = replace(blobs(), **{part: TensorDataset(x.repeat(16, 1), y.repeat(16))})
    with pytest.raises(InputError, match=r"needs 598 calibration rows, not \d\d \(only distinct rows count"):
        checked(task, replace(settings, max_added_error=0.005))


def test_a_class_that_held_out_rows_lack_is_named(blobs, settings):
    with pytest.raises(InputError, match="class 'c' has no calibration row"):
        checked(replace(blobs(), held_out=blobs(1500, (0.5, 0.5), spread=0.6).train), settings)


def test_oversampling_does_not_hide_a_rare_class(blobs, settings):
    task = blobs(4000, (0.9, 0.1), ("fine", "defect"))
    x, y = (part.repeat_interleave(1 + 8 * task.train.tensors[1], 0) for part in task.train.tensors)
    assert checked(replace(task, train=TensorDataset(x, y)), settings).budget.rare_classes == (1,)
