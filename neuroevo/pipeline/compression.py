"""Building the compressed models that must be trained. They compete as stages later."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from neuroevo.compress.build import Compressed
from neuroevo.compress.convolutions.space import ConvolutionSpace
from neuroevo.compress.encoders.shortcuts import ShortcutSpace
from neuroevo.compress.encoders.space import EncoderSpace
from neuroevo.compress.fixed_plans import own_plans
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Plan
from neuroevo.compress.search import PlanEffort, search_plans
from neuroevo.compress.space import PlanSpace
from neuroevo.core.errors import one_line
from neuroevo.core.failures import raise_if_transient
from neuroevo.data.rows import Rows
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.pipeline.plan_runner import PlanRunner, as_served, is_own_and_heavy, job_for
from neuroevo.pipeline.settings import Settings
from neuroevo.runtimes.functions import Estimator
from neuroevo.runtimes.runtime import NotApplicable

SPACES = ((EncoderSpace, ShortcutSpace), (ConvolutionSpace,))  # by the kind of model


class Trained(NamedTuple):
    """The trained compressed models, and what the report shows of the plans that were searched for."""

    models: list[Compressed]
    records: list[dict[str, Any]]


def trained_models(
    context: Context, fallback: Fallback, whole: list[Compressed], samples: Rows | None, nets_evolve: bool
) -> Trained:
    """Build the models that must be distilled, from the augmented `samples` or else the training rows.

    They are those of the setting `compression`, and the winners of the search over plans.
    """
    module = fallback.module
    settings = context.settings
    plans = own_plans(settings.compression or ())
    if module is None:
        return Trained([], [])
    records: list[dict[str, Any]] = []
    effort = effort_of(settings, nets_evolve)
    is_requested = settings.plan_seconds or (effort.is_requested and not nets_evolve)
    # A pruned model inherits its weights, so it needs no rows of each class.
    has_layers = not isinstance(getattr(module, "model", None), Estimator)
    if (
        whole
        and has_layers
        and (is_own_and_heavy(context, fallback) or is_requested)
        and not context.budget.thin_classes
    ):
        for plan, record in _searched_plans(context, module, effort):
            plans.append(plan)
            records.append(record)
    if is_requested and not records:
        context.note(
            "No evolved plan competes as a stage. That needs cost=time, copies=true, enough rows of each "
            "rare class, and a fallback that gains from pruning."
        )
    plans = as_served(context, module, plans)
    runner = PlanRunner(context, plans, lambda: job_for(context, module, samples or context.splits.train))
    models = [part for plan in plans for part in runner.run(plan)]
    return Trained(models, records)


def effort_of(settings: Settings, nets_evolve: bool) -> PlanEffort:
    """Return how to search for plans. The sizes in `search` are meant for any nets that evolve."""
    search = settings.search
    return PlanEffort(
        seconds=settings.plan_seconds,
        population=None if nets_evolve else search.population,
        generations=None if nets_evolve else search.generations,
        selects=search.selection == "fitness",
    )


def spaces_for(job: CompressionJob) -> Iterator[PlanSpace]:
    """Yield the spaces of the first kind of model that the job's is."""
    for kind in SPACES:
        suits = False
        for make_space in kind:
            with suppress(NotApplicable):
                yield make_space(job)
                suits = True
        if suits:
            return


def _searched_plans(
    context: Context, module: nn.Module, effort: PlanEffort
) -> list[tuple[Plan, dict[str, Any]]]:
    """Return the plans of the spaces that suit the fallback, each with the record of its search."""
    job = job_for(context, module, context.splits.train)  # a space makes its own augmented samples
    searched = []
    try:
        for space in spaces_for(job):
            if (state := context.checkpoints.load(name := f"plans of {space.name}")) is None:
                found = search_plans(space, effort)
                state = {
                    "genomes": [size.genome for size in found],
                    "records": [size.record for size in found],
                }
                context.checkpoints.save(name, state)
            plans = space.plans(list(map(np.asarray, state["genomes"])))
            for plan, record in zip(plans, state["records"], strict=False):
                searched.append((plan, record | {"name": plan.name}))
    except Exception as error:  # the user's model may raise anything once it is changed
        raise_if_transient(error)
        context.note(
            f"The fallback cannot be pruned ({one_line(error):.200}). The other stages are still tried."
        )
    return searched
