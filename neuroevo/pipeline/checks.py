"""Refusing now, before any training, what could only fail later."""

import numpy as np

from neuroevo.cascade.certify import check_feasible
from neuroevo.cascade.models.built_in import check_fits
from neuroevo.core.errors import InputError
from neuroevo.evolve.conv.search import ConvSettings
from neuroevo.pipeline.context import Context

MAX_INPUTS = 20_000  # of the evolved nets; finding each input's neighbours takes the square of this


def check(job: Context) -> None:
    settings, task = job.settings, job.splits.task
    settings.augment.check(job.shape)
    if isinstance(settings.designer, ConvSettings) and len(job.shape) != 3:
        raise InputError("designer=conv is for images, and these inputs are vectors. Use designer=neat.")
    if settings.has_fallback:
        if not job.classes:
            raise InputError(
                f"A cascade needs classes, and this task is a {task.kind}. Use fallback=none or, "
                "if the targets are classes, task.kind=classification."
            )
        check_fits(settings.fallback.kind_for(len(job.shape)), job.shape)
    _check_fallback(job)
    if settings.certified:
        _check_calibration(job)
    if job.goal(1, 0).objective.n_outputs > max(len(job.classes), 1) and settings.ensemble.families:
        raise InputError("ensemble.families needs objective.dont_know=false.")
    n_inputs = job.shape[0] * job.pooling.height * job.pooling.width if job.pooling else np.prod(job.shape)
    if n_inputs > MAX_INPUTS:
        fix = "Lower pooling.size" if len(job.shape) == 3 else "Use fewer features"
        raise InputError(
            f"The evolved nets would have {n_inputs:,} inputs; the limit is {MAX_INPUTS:,}. {fix}."
        )
    job.profile  # noqa: B018  # it refuses inputs that never vary


def _check_fallback(job: Context) -> None:
    settings = job.settings.fallback
    if settings.reuse:
        training = ("epochs", "batch_size", "learning_rate", "weight_decay")
        if stray := [name for name in training if getattr(settings, name) != getattr(type(settings), name)]:
            job.progress.say(f"Note: fallback.{stray[0]} has no effect, as the fallback is reused.")
        if not job.settings.has_fallback:
            raise InputError("fallback.reuse takes an earlier run's fallback. Add fallback=auto.")
    if job.splits.task.held_out is None and settings.kind == "custom":
        raise InputError(
            "Rows that your fallback trained on would make the guarantee false. Name data that it never "
            "saw, in task.held_out of task=torch, image_folder or table (held_out= in Python)."
        )


def _check_calibration(job: Context) -> None:
    splits, task, budget = job.splits, job.splits.task, job.budget
    # A larger calibration part would come out of the spare rows.
    calibration, spare = splits.calibration, splits.train if task.held_out is None else splits.validation
    held, others, trained = (
        np.bincount(rows.y.cpu().numpy()[rows.independent], minlength=len(job.classes))
        for rows in (calibration, spare, splits.train)
    )
    for label in np.flatnonzero((trained > 0) & (held == 0)):
        if label not in budget.rare_classes:
            raise InputError(
                f"The class {job.classes[label]!r} has no calibration row, so no guarantee would cover it. "
                f"Add {'distinct' if task.held_out is None else 'held-out'} rows of it."
            )
    cluster_size = (len(calibration) + len(spare)) / (held.sum() + others.sum())
    remark = "only distinct rows count, and these have copies"
    if task.groups is not None:
        remark = "one row counts for each group; task.keep makes an identifier an ordinary feature"
    check_feasible(held, others, job.classes, budget, cluster_size, remark)
