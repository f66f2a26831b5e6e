"""Building plans within a run."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from torch import nn

from neuroevo.cascade.models.frozen import Frozen
from neuroevo.compress.build import Compressed, PlanBuilder, named_parts
from neuroevo.compress.encoders.recognise import SkipUnreadWork
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import AUTO, Plan, Transform
from neuroevo.compress.precision import in_float32, in_float32_on_cpu, is_on_gpu
from neuroevo.compress.transforms.in_torch import CLEAR_GAIN, Export, in_torch, whole_plans
from neuroevo.core.errors import one_line
from neuroevo.core.failures import raise_if_transient
from neuroevo.core.targets import said
from neuroevo.data.log import as_log
from neuroevo.data.rows import Rows
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.runs.kinds import from_checkpoint, to_checkpoint
from neuroevo.runtimes.chains import link
from neuroevo.runtimes.model import Model
from neuroevo.runtimes.runtime import NotApplicable, TorchRuntime

HEAVY_MACS = 10**6  # a lighter fallback gains little from exits, a slim model or augmented samples


def job_for(context: Context, module: nn.Module, rows: Rows) -> CompressionJob:
    """Return the job of compressing `module`, with these rows as its samples."""
    settings = context.settings
    on_gpu = _compresses_on_gpu(context, module)
    return CompressionJob(
        model=in_float32(module) if on_gpu else in_float32_on_cpu(module),
        x=as_log(rows.x if on_gpu else rows.x.to("cpu")).in_float32(),
        known_scores=rows.scores,
        cluster=rows.cluster,
        batch_size=context.batch_size,
        budget=settings.budget,
        seed=settings.seed,
        progress=context.progress,
        latency=context.latency,
        runtime=TorchRuntime.name if on_gpu else settings.serve.runtime,
        spec=context.spec,
        present=rows.queries and rows.queries.present,
    )


def _compresses_on_gpu(context: Context, module: nn.Module) -> bool:
    """Return whether the rows and the fallback are on a GPU, and no runtime for the CPU was asked for."""
    may_use_torch = context.settings.serve.runtime in (AUTO, TorchRuntime.name)
    return may_use_torch and is_on_gpu(module) and not context.splits.train.x.is_cpu


def serves_in_torch(context: Context, module: nn.Module) -> bool:
    """Return whether PyTorch runs all the compressed models of this fallback."""
    return context.settings.serve.runtime == TorchRuntime.name or _compresses_on_gpu(context, module)


def as_served(context: Context, module: nn.Module, plans: Sequence[Plan]) -> list[Plan]:
    """Return the plans, changed to end in PyTorch if that runs the compressed models of this fallback."""
    if not serves_in_torch(context, module):
        return list(plans)
    return [in_torch(plan, _compresses_on_gpu(context, module)) for plan in plans]


def whole_in_torch(context: Context, module: nn.Module) -> list[Compressed]:
    """Build the whole fallback in each low precision of PyTorch's, and return the fastest one, or none."""
    is_last_resort = not serves_in_torch(context, module)
    job = cache(lambda: job_for(context, module, context.splits.train))

    def built(folder: str, *first: Transform) -> list[Compressed]:
        plans = whole_plans(_compresses_on_gpu(context, module), *first)
        runner = PlanRunner(context, plans, job, folder)
        return [part._replace(model=part.model.beside(module)) for plan in plans for part in runner.run(plan)]

    if is_last_resort:  # the trace to ONNX has failed, so an export would most likely fail too
        parts = built("torch", Export(tries_fallback=False))
    else:
        parts = built("torch encoder", SkipUnreadWork(), Export()) or built("torch", Export())

    def fastest() -> str | None:
        """Return the name of the first model that no other clearly beats. None stands for the fallback."""
        models: dict[str | None, Any] = {None: module} if is_last_resort else {}
        models |= {part.name: part.model for part in parts}
        costs = {name: context.time_cost.of_model(model, model.macs) for name, model in models.items()}
        seconds = {name: cost.mean(1, context.batch_size) for name, cost in costs.items()}
        return next(name for name, own in seconds.items() if CLEAR_GAIN * own <= min(seconds.values()))

    chosen = context.ranks.first(fastest) if parts else None
    return [part for part in parts if part.name == chosen]


class PlanRunner:
    """Builds plans within a run: on rank 0 only, with checkpoints, and with a note for any that fails.

    Args:
        context: the run.
        plans: all the plans that may be run, so that they can share their work.
        make_job: called at most once, and only if a plan has no checkpoint.
        folder: the prefix of the checkpoints.
    """

    def __init__(
        self,
        context: Context,
        plans: Sequence[Plan],
        make_job: Callable[[], CompressionJob],
        folder: str = "compressed",
    ) -> None:
        self._context = context
        self._checkpoints = context.checkpoints.within(folder)
        self._builder = cache(lambda: PlanBuilder(make_job(), plans))

    def run(self, plan: Plan, description: str | None = None) -> list[Compressed]:
        """Return the plan's parts, or none. `description` replaces its name in the note about a failure."""
        return named_parts(plan, self._context.ranks.first(lambda: self._models(plan, description)))

    def _models(self, plan: Plan, description: str | None) -> list[Model]:
        if (state := self._checkpoints.load(plan.name)) is not None:
            models = list(map(from_checkpoint, state["models"]))
            link(models)
            return models
        is_own = not all(transform.is_built_in for transform in plan.transforms)
        try:
            models = self._builder().build(plan)
        except NotApplicable as reason:
            models = []
            if is_own:
                self._context.note(f"{plan.name} does not suit the fallback ({one_line(reason)}).")
        except Exception as error:  # the user's code, the exporter and the runtime may raise anything
            raise_if_transient(error)
            cause = said(error) if is_own else f"{one_line(error):.200}"
            self._context.note(
                f"The fallback gets no {description or plan.name} ({cause}). "
                "The other stages are still tried."
            )
            return []  # with no checkpoint, a resumed run tries again
        self._checkpoints.save(plan.name, {"models": list(map(to_checkpoint, models))})
        return models


def is_own_and_heavy(context: Context, fallback: Fallback) -> bool:
    """Return whether the fallback is a user's, and slow enough to repay the training of pruned models."""
    is_counted = not isinstance(fallback.module, Frozen) or fallback.module.reading.has_macs
    return context.settings.fallback.is_own and (fallback.macs >= HEAVY_MACS or not is_counted)


def is_worth_training(context: Context, fallback: Fallback) -> bool:
    """Return whether to train exits, and to train the evolved nets on augmented samples."""
    return is_own_and_heavy(context, fallback) and context.has_rows_to_learn
