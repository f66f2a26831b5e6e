"""Building the compressed models that must be trained. They compete as stages later."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from neuroevo.compress.build import Compressed
from neuroevo.compress.convolutions.space import ConvolutionSpace
from neuroevo.compress.encoders.space import EncoderSpace
from neuroevo.compress.fixed_plans import own_plans
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Plan
from neuroevo.compress.search import Effort, search_plans
from neuroevo.compress.space import PlanSpace
from neuroevo.core.errors import one_line
from neuroevo.core.failures import raise_if_transient
from neuroevo.data.rows import Rows
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.pipeline.plan_runner import PlanRunner, as_served, is_own_and_heavy, job_for
from neuroevo.pipeline.settings import Settings
from neuroevo.runtimes.runtime import NotApplicable

# The first of these that suits the fallback is used.
SPACES: tuple[Callable[[CompressionJob], PlanSpace], ...] = (EncoderSpace, ConvolutionSpace)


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
    # If no nets evolve, the settings of `search` can only be meant for the plans.
    is_requested = settings.plan_seconds or (effort_of(settings).is_requested and not nets_evolve)
    # A pruned model inherits its weights, so it needs no rows of each class.
    if whole and (is_own_and_heavy(context, fallback) or is_requested) and not context.budget.thin_classes:
        searched, records = _searched_plans(context, module)
        plans += searched
    if is_requested and not records:
        context.note("No plans evolve. That needs cost=time, and a fallback with layers that can be pruned.")
    plans = as_served(context, module, plans)
    runner = PlanRunner(context, plans, lambda: job_for(context, module, samples or context.splits.train))
    models = [part for plan in plans for part in runner.run(plan)]
    return Trained(models, records)


def effort_of(settings: Settings) -> Effort:
    """Return how the settings ask for plans to be searched."""
    search = settings.search
    return Effort(
        seconds=settings.plan_seconds,
        population=search.population,
        generations=search.generations,
        selects=search.selection == "fitness",
    )


def _searched_plans(context: Context, module: nn.Module) -> tuple[list[Plan], list[dict[str, Any]]]:
    """Return the plans of the first space that suits the fallback, and the record of each size's search."""
    job = job_for(context, module, context.splits.train)  # a space makes its own augmented samples
    for make_space in SPACES:
        try:
            space = make_space(job)
            if (state := context.checkpoints.load("plans")) is None:
                found = search_plans(space, effort_of(context.settings))
                state = {
                    "genomes": [size.genome for size in found],
                    "records": [size.record for size in found],
                }
                context.checkpoints.save("plans", state)
            plans = space.plans(list(map(np.asarray, state["genomes"])))
        except NotApplicable:
            continue
        except Exception as error:  # the user's model may raise anything once it is changed
            raise_if_transient(error)
            context.note(
                f"The fallback cannot be pruned ({one_line(error):.200}). The other stages are still tried."
            )
            break
        return plans, [
            record | {"name": plan.name} for plan, record in zip(plans, state["records"], strict=False)
        ]
    return [], []
