"""Refusing now, before any training, what could only fail later."""

import numpy as np

from neuroevo.baselines.networks import check_fits
from neuroevo.cascade.certify import check_feasible
from neuroevo.errors import InputError
from neuroevo.steps.job import Job

MAX_INPUTS = 20_000  # of the evolved nets; finding each input's neighbours takes the square of this


def check(job: Job) -> None:
    splits, settings, task = job.splits, job.settings, job.splits.task
    settings.augment.check(job.shape)
    if settings.has_fallback:
        if not job.classes:
            raise InputError(f"A cascade needs classes, and this task is a {task.kind}. Use fallback=none.")
        check_fits(settings.fallback.kind_for(len(job.shape)), job.shape)
    if settings.fallback.kind == "custom" and task.held_out is None:
        raise InputError(
            "Rows that your fallback trained on would make the guarantee false. "
            "Name data that it never saw, in task.held_out (held_out= in Python)."
        )
    if settings.certified:
        # A larger calibration part would come out of these rows.
        spare = splits.train if task.held_out is None else splits.validation
        held, others = (
            np.bincount(rows.y.cpu().numpy(), minlength=len(job.classes))
            for rows in (splits.calibration, spare)
        )
        check_feasible(held, others, job.classes, job.budget)
    if job.goal(1, 0).objective.n_outputs > max(len(job.classes), 1) and settings.ensemble.families:
        raise InputError("ensemble.families needs objective.dont_know=false.")
    n_inputs = job.shape[0] * job.pooling.height * job.pooling.width if job.pooling else np.prod(job.shape)
    if n_inputs > MAX_INPUTS:
        fix = "Lower pooling.size" if len(job.shape) == 3 else "Use fewer features"
        raise InputError(
            f"The evolved nets would have {n_inputs:,} inputs; the limit is {MAX_INPUTS:,}. {fix}."
        )
    job.profile  # noqa: B018  # it refuses inputs that never vary
