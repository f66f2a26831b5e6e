"""Checks that stop a run before any training, if its settings and rows could only fail later."""

import math
from collections.abc import Collection

import numpy as np

from neuroevo.cascade.certify import check_feasible
from neuroevo.cascade.models.dense import check_fits
from neuroevo.cascade.risk import least_budget, rows_needed
from neuroevo.cascade.stage import Origin
from neuroevo.core.errors import InputError
from neuroevo.data.log import as_log
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.searches import n_net_outputs
from neuroevo.runtimes.registry import RUNTIMES

MAX_INPUTS = 20_000  # of the evolved nets; finding each input's neighbours takes quadratic time


def check(context: Context) -> None:
    """Raise an InputError if the settings do not suit the rows."""
    settings = context.settings
    task = context.splits.task
    _check_fallback(context)
    if (runtime := RUNTIMES.get(settings.serve.runtime)) and not runtime.is_available():
        fix = f"Run `pip install {runtime.name}`, or use serve.runtime=auto"
        raise InputError(f"serve.runtime={runtime.name} is not installed, or does not work here. {fix}.")
    settings.augment.check(context.shape)
    settings.designer.check(settings.tuner, settings.search, None if context.featurized else context.shape)
    if settings.has_fallback:
        if not (context.classes or context.spec):
            raise InputError(
                f"A cascade needs classes, and this task is a {task.kind}. Use fallback=none or, "
                "if the targets are classes, task.kind=classification."
            )
        check_fits(settings.fallback.kind_for(len(context.shape)), context.shape)
    if settings.certified:
        _check_calibration(context)
    if settings.cost == "macs" and context.own and not context.own.reading.has_macs:
        raise InputError(
            "The fallback's MACs cannot be counted. State them in fallback.macs, or use cost=time."
        )
    n_outputs = n_net_outputs(context)
    if n_outputs > max(len(context.classes), 1) and settings.ensemble.families:
        raise InputError("ensemble.families needs objective.dont_know=false.")
    if context.featurized or context.why_no_nets:
        return
    shape = context.shape
    pooling = context.pooling
    n_inputs = shape[0] * pooling.height * pooling.width if pooling else np.prod(shape)
    if n_inputs > MAX_INPUTS:
        fix = "Lower pooling.size" if len(context.shape) == 3 else "Use fewer features"
        raise InputError(
            f"The evolved nets would have {n_inputs:,} inputs; the limit is {MAX_INPUTS:,}. {fix}."
        )
    if as_log(context.splits.train.x).in_memory:
        context.profile  # noqa: B018  # computing it refuses inputs that never vary


def check_thin_classes(context: Context, origins: Collection[Origin]) -> None:
    """Say so if a rare answer of the fallback has too few calibration rows for a learned stage to serve.

    `origins` are those of the candidate stages. The run stops if every one of them has learnt from the rows.
    """
    if not (context.settings.certified and context.budget.thin_classes):
        return
    budget = context.budget
    thin = budget.thin_classes
    held = context.class_counts(context.splits.calibration)
    thinnest = min(thin, key=lambda label: held[label])
    have = int(held[thinnest])
    need = rows_needed(budget.max_class_loss, budget.delta)
    others = f" ({len(thin) - 1:,} more classes are short too)" * (len(thin) > 1)
    cause = (
        f"The fallback answers {context.classes[thinnest]!r} on {have} calibration rows, and "
        f"max_class_loss={budget.max_class_loss:g} needs {need} to show that a learned stage keeps "
        f"that answer{others}."
    )
    more = f"about {math.ceil(1.2 * need / have)} times as many rows" if have else "a log with that answer"
    loss = least_budget(have, budget.delta) if have > 1 else 1
    fix = f"Bring {more}, or accept a larger loss of rare answers with max_class_loss={loss:g}."
    if Origin.ROUNDED not in origins:
        raise InputError(f"Too few rows to certify. {cause} {fix}")
    context.note(f"{cause} So only stages that keep the whole fallback are tried. {fix}")


def _check_fallback(context: Context) -> None:
    settings = context.settings.fallback
    if settings.reuse and not context.settings.has_fallback:
        raise InputError("fallback.reuse takes an earlier run's fallback. Add fallback=auto.")
    if not settings.is_own and not context.splits.task.labelled:
        raise InputError("These inputs have no labels, so they need a trained fallback and max_disagreement.")
    in_memory = as_log(context.splits.train.x).in_memory
    if not settings.is_own and not in_memory:
        raise InputError("A built-in fallback reads tensors of one shape. Give a trained one of yours.")
    if context.settings.rivals and (not in_memory or context.featurized):
        raise InputError("rivals=true is for vectors and images that fit in memory. Remove it.")
    if context.settings.max_disagreement:  # that guarantee holds whatever rows the fallback trained on
        return
    if not context.splits.task.labelled:
        raise InputError("These inputs have no labels. Set a budget that needs none: max_disagreement=0.01.")
    if context.splits.task.held_out is None and (settings.is_own or context.settings.candidates):
        whose = "fallback" if settings.is_own else "candidate"
        raise InputError(
            f"Rows that your {whose} trained on would make the guarantee false. Name data that it never "
            "saw, in task.held_out of task=torch, image_folder or table (held_out= in Python), "
            "or set max_disagreement, which needs none."
        )


def _check_calibration(context: Context) -> None:
    splits = context.splits.by_input()
    task = splits.task
    budget = context.budget
    calibration = splits.calibration
    spare = (
        splits.train if task.held_out is None else splits.validation
    )  # more calibration rows come from here
    held, others, trained = map(context.class_counts, (calibration, spare, splits.train))
    for label in np.flatnonzero((trained > 0) & (held == 0)):
        if label not in budget.rare_classes and not budget.disagreement:
            raise InputError(
                f"The class {context.classes[label]!r} has no calibration row, so no guarantee would cover "
                f"it. Add {'distinct' if task.held_out is None else 'held-out'} rows of it."
            )
    cluster_size = (len(calibration) + len(spare)) / (held.sum() + others.sum())
    remark = (
        "duplicates and near-duplicates count once; if your rows are known to be independent, "
        "set split.near_duplicates=false"
        if splits.has_near_duplicates
        else "only distinct rows count, and these have duplicates"
    )
    if task.groups is not None:
        remark = "one row counts for each group"
        remark += "; task.keep makes an identifier an ordinary feature" * bool(splits.encoding)
    check_feasible(held, others, context.classes, budget, cluster_size, remark)
