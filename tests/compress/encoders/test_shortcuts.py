"""Shortcuts that merge tokens, and the rest of the model for the rows that they defer."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from neuroevo.compress.build import PlanBuilder, named_parts
from neuroevo.compress.encoders import shortcuts
from neuroevo.compress.transforms.in_torch import in_torch
from neuroevo.pipeline.compression import spaces_for
from neuroevo.runtimes.runtime import NotApplicable

HALF_OF_THE_TOKENS = np.array([shortcuts.TOKEN_SHARES.index(0.5)])


@pytest.fixture
def space_for(job_of, monkeypatch):
    monkeypatch.setattr(shortcuts, "MIN_TOKENS", 16)
    return lambda runtime: shortcuts.ShortcutSpace(replace(job_of("vit"), runtime=runtime))


def test_a_deferred_row_pays_only_for_the_layers_from_the_first_merge(space_for):
    genomes = HALF_OF_THE_TOKENS[None]
    resuming, restarting = space_for("torch"), space_for("onnxruntime")
    whole = resuming.seconds(resuming.highest)
    assert resuming.seconds(genomes) < 0.9 * whole
    assert 0.5 * whole < resuming.deferral_seconds(genomes) < 0.7 * whole  # one of three layers has run
    assert restarting.deferral_seconds(genomes) == pytest.approx(whole)


def test_the_exit_gives_the_scores_of_its_trial_and_the_rest_those_of_the_whole_model(space_for):
    space = space_for("torch")
    job = space.job
    plan = in_torch(replace(*space.plans([HALF_OF_THE_TOKENS]), float_precision="float32"), on_gpu=False)
    early, rest = named_parts(plan, PlanBuilder(job, [plan]).build(plan))
    assert [(part.name, part.origin) for part in (early, rest)] == [
        ("merging exit", "distilled"),
        ("merging copy", "rounded"),
    ]
    trial = space.scores(HALF_OF_THE_TOKENS, np.arange(len(job.x)))
    torch.testing.assert_close(rest.model(job.x), job.scores, atol=1e-3, rtol=0)
    assert (early.model(job.x) - trial).abs().median() < 0.2 * (trial - job.scores).abs().median()


def test_short_rows_get_no_shortcut_and_an_encoder_is_never_taken_for_a_cnn(job_of):
    job = replace(job_of("vit"), runtime="torch")
    with pytest.raises(NotApplicable):
        shortcuts.ShortcutSpace(job)
    assert [space.name for space in spaces_for(job)] == ["pruned copy"]
