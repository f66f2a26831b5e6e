"""Building plans within a run."""

from collections.abc import Callable, Sequence
from functools import cache

from torch import nn

from neuroevo.compress.build import Compressed, PlanBuilder, named_parts
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Plan
from neuroevo.compress.precision import in_float32_on_cpu, is_on_gpu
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
from neuroevo.runtimes.runtime import NotApplicable

HEAVY_MACS = 10**6  # a lighter fallback gains little from exits, a slim model or augmented samples


def job_for(context: Context, module: nn.Module, rows: Rows) -> CompressionJob:
    """Return the job of compressing `module` for onnxruntime, with these rows as its samples."""
    settings = context.settings
    return CompressionJob(
        model=in_float32_on_cpu(module),
        x=as_log(rows.x.to("cpu")).in_float32(),
        known_scores=rows.scores,
        cluster=rows.cluster,
        batch_size=settings.serve.batch_size,
        budget=settings.budget,
        seed=settings.seed,
        progress=context.progress,
        latency=context.latency,
    )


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


def is_worth_training(context: Context, fallback: Fallback) -> bool:
    """Return whether to train exits and a slim model, and to train the evolved nets on augmented samples."""
    return context.settings.fallback.is_own and fallback.macs >= HEAVY_MACS and context.has_rows_to_learn


def refuses_gpu(context: Context, module: nn.Module) -> bool:
    note = "Compressed models run on a CPU, so a fallback on a GPU gets none. Use device=cpu to get them."
    if is_on_gpu(module) and note not in context.notes:
        context.note(note)
    return is_on_gpu(module)
