"""Deciding which compressed models a run gets, and building them. They compete as stages later."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import nn

from neuroevo.cascade.stage import Origin
from neuroevo.compress.build import Compressed, PlanBuilder, named_parts
from neuroevo.compress.fixed_plans import COMPILED, FLOAT, INT8, INT8_WITH_EXITS, SLIM, own_plans
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Plan
from neuroevo.compress.precision import in_float32_on_cpu, is_on_gpu
from neuroevo.core.errors import one_line
from neuroevo.core.failures import raise_if_transient
from neuroevo.core.ranks import Ranks
from neuroevo.core.seeds import generator
from neuroevo.core.targets import said
from neuroevo.data.layout import holds_tokens
from neuroevo.data.log import as_log, layout_of
from neuroevo.data.rows import Rows
from neuroevo.pipeline.clock import correct_costs_by_timing
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.pipeline.searches import fitness_for
from neuroevo.runs.kinds import from_checkpoint, to_checkpoint
from neuroevo.runtimes.chains import link
from neuroevo.runtimes.model import Model, StageModel, is_external
from neuroevo.runtimes.runtime import NotApplicable
from neuroevo.runtimes.sparse import MAX_MACS
from neuroevo.train.augmented import scored, with_default_augmentation
from neuroevo.train.featurizers import is_signal

HEAVY_MACS = 10**6  # a lighter fallback gains little from exits, a slim model or augmented samples
# Limits on the augmented samples.
SCORING_SECONDS = 30  # as estimated by the cost model
MAX_SAMPLES_PER_ROW = 64
MAX_SAMPLES = 100_000
MIN_SAMPLES_PER_ROW = 1.5  # fewer are not worth making
SCORING_PARTS = 20


def whole_models(context: Context, fallback: Fallback) -> list[Compressed]:
    """Build the models that keep all of the fallback's layers.

    A small network is compiled to a graph. Any other model of the user's, and a heavy built-in one, is traced
    for onnxruntime in float32 and in int8, the latter with early exits if they can be trained.
    """
    module = fallback.module
    train = context.splits.train
    if module is None or not context.wants_compression:
        return []
    reads_same_inputs = as_log(train.x).in_memory and not (context.pooling or context.featurized)
    if fallback.macs <= MAX_MACS and reads_same_inputs:
        job = CompressionJob(module, train.x, n_outputs=fitness_for(context, fallback).objective.n_outputs)
        if compiled := PlanRunner(context, [COMPILED], lambda: job).run(COMPILED):
            return compiled
    if (not is_external(module) and fallback.macs < HEAVY_MACS) or _refuses_gpu(context, module):
        return []
    int8_plan = INT8_WITH_EXITS if _is_worth_training(context, fallback) else INT8
    runner = PlanRunner(context, [FLOAT, int8_plan], lambda: job_for(context, module, train))
    in_float = runner.run(FLOAT, "compressed model in onnxruntime, as it cannot be traced")
    return in_float + runner.run(int8_plan) if in_float else []


def trained_models(
    context: Context, fallback: Fallback, whole: list[Compressed], samples: Rows | None
) -> list[Compressed]:
    """Build the models that must be distilled, from the augmented `samples` or else the training rows.

    They are those of the setting `compression`, and the slim model, which is the fallback at a lower
    resolution and with fewer blocks.
    """
    module = fallback.module
    train = context.splits.train
    plans = own_plans(context.settings.compression or ())
    if module is None or (plans and _refuses_gpu(context, module)):
        return []
    # A token model gets no slim model. Exits share its work, and do better than a brief distillation.
    reads_tokens = any(map(holds_tokens, as_log(train.x).layout.fields))
    if "int8" in baselines(whole) and _is_worth_training(context, fallback) and not reads_tokens:
        plans.append(SLIM)
    runner = PlanRunner(context, plans, lambda: job_for(context, module, samples or train))
    models = [part for plan in plans for part in runner.run(plan)]
    if models:
        correct_costs_by_timing(context, module, [part.member for part in models], "slim_clock")
    return models


def baselines(compressed: Sequence[Compressed]) -> dict[str, Compressed]:
    """Return the whole fallback in each precision, as a user could run it without a cascade."""
    whole = (part for part in compressed if part.origin == Origin.ROUNDED)  # this includes float32
    return {part.plan.precision: part for part in whole if isinstance(part.model, StageModel)}


def standalone(compressed: Sequence[Compressed]) -> dict[str, nn.Module]:
    """Return the models of `baselines`, each joined into one if it was cut at early exits."""
    models = {precision: part.model for precision, part in baselines(compressed).items()}
    return {key: model.joined_with(model.before) if model.before else model for key, model in models.items()}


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


def augmented_rows(context: Context, fallback: Fallback, whole: list[Compressed]) -> Rows | None:
    """Return the training rows and then augmented samples of them, which the fastest whole model scores.

    This is for a user's heavy model on images or signals. The setting `augment` takes its place if it is set.
    """
    train = context.splits.train
    settings = context.settings
    is_image_or_signal = not layout_of(train.x) and (len(context.shape) == 3 or is_signal(context.shape))
    if not is_image_or_signal or settings.augment.active or train.scores is None:
        return None
    if not (context.wants_compression and _is_worth_training(context, fallback)):
        return None
    assert fallback.module is not None
    teachers = [fallback.module, *standalone(whole).values()]
    row_seconds = [context.cost.of_model(teacher, fallback.macs).row for teacher in teachers]
    affordable = len(train) + int(SCORING_SECONDS / min(row_seconds))
    count = min(affordable, MAX_SAMPLES_PER_ROW * len(train), MAX_SAMPLES)
    if count < MIN_SAMPLES_PER_ROW * len(train):
        return None
    # Seeds and checkpoints know augmented samples by the name "views".
    samples = with_default_augmentation(train.x, count, generator(settings.seed, "views"))

    def new_scores() -> np.ndarray:
        if (state := context.checkpoints.load("views")) is None:
            positions = np.array_split(np.arange(len(train), count), SCORING_PARTS)
            parts = [samples[part] for part in positions if len(part)]
            state = {
                "scores": scored(teachers[np.argmin(row_seconds)], parts, context.progress, Ranks()).numpy()
            }
            context.checkpoints.save("views", state)
        return state["scores"]

    scores = torch.cat([train.scores, train.scores.new_tensor(context.ranks.first(new_scores))])
    return Rows(samples, scores.argmax(1), np.arange(count), scores=scores)


def _is_worth_training(context: Context, fallback: Fallback) -> bool:
    """Return whether to train exits and a slim model, and to train the evolved nets on augmented samples."""
    return context.settings.fallback.is_own and fallback.macs >= HEAVY_MACS and context.has_rows_to_learn


def _refuses_gpu(context: Context, module: nn.Module) -> bool:
    note = "Compressed models run on a CPU, so a fallback on a GPU gets none. Use device=cpu to get them."
    if is_on_gpu(module) and note not in context.notes:
        context.note(note)
    return is_on_gpu(module)
