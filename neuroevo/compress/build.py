"""Carrying out plans."""

from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from neuroevo.cascade.group import Member
from neuroevo.cascade.stage import Origin
from neuroevo.compress.forms import in_best_form
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import AUTO, TRACED, GraphTransform, Plan, Transform
from neuroevo.core.seeds import generator
from neuroevo.runtimes.model import Model
from neuroevo.runtimes.onnx.options import ONNXRUNTIME, OPENVINO, PRECISIONS
from neuroevo.runtimes.registry import RUNTIMES
from neuroevo.runtimes.runtime import Runtime

Steps = tuple[Transform | Runtime, ...]


class Compressed(NamedTuple):
    """A model that a plan has produced: the whole result, or one part of a chain with early exits.

    It does not keep its plan, whose transforms may hold large weights.
    """

    name: str
    model: Any
    origin: Origin
    plan_name: str
    precision: str

    @property
    def member(self) -> Member:
        """The model as a member of a cascade's pool."""
        return Member(self.name, self.model)


def named_parts(plan: Plan, models: list[Model]) -> list[Compressed]:
    """Give names and origins to the models that a plan has produced. All but the last are early exits."""
    origin = Origin.ROUNDED if plan.only_rounds else Origin.DISTILLED
    described = plan.name, plan.precision
    parts = [
        Compressed(plan.exit_name.format(name=plan.name, number=number), model, Origin.DISTILLED, *described)
        for number, model in enumerate(models[:-1], 1)
    ]
    return parts + [Compressed(plan.name, model, origin, *described) for model in models[-1:]]


class PlanBuilder:
    """Builds the given plans for one job.

    Where several plans begin with the same transform objects, that beginning is computed once. So the float
    and the int8 model share one trace, and a narrow network continues from the training of a wider one.
    """

    def __init__(self, job: CompressionJob, plans: Iterable[Plan]) -> None:
        self.job = job
        self._plans = list(plans)
        all_steps = list(map(_steps_of, self._plans))
        self._uses = Counter(_key(steps[: end + 1]) for steps in all_steps for end in range(len(steps)))
        self._shared: dict[tuple[int, ...], Any] = {}
        self._by_runtime: dict[str, PlanBuilder] = {}

    def build(self, plan: Plan) -> list[Model]:
        """Return the plan's model or, if it has early exits, its parts in the order in which they run.

        Raises:
            NotApplicable: if the plan does not suit the job's model. The user's code and the exporter may
                raise any other error.
        """
        if plan.runtime in (ONNXRUNTIME, OPENVINO) and plan.runtime != self.job.runtime:
            return self._restricted_to(plan.runtime).build(plan)
        result = self._result(_steps_of(plan))
        if plan.runtime not in TRACED:
            return result.models
        precisions = PRECISIONS if plan.float_precision == AUTO else (plan.float_precision,)
        with self.job.progress.waiting("Choosing a runtime"):
            return list(in_best_form(result, self.job, precisions))

    def _restricted_to(self, runtime: str) -> "PlanBuilder":
        """Return the builder of the plans that name this runtime. Their transforms find it in their job."""
        if runtime not in self._by_runtime:
            job = replace(self.job, runtime=runtime, known_scores=self.job.scores)
            plans = [plan for plan in self._plans if plan.runtime == runtime]
            self._by_runtime[runtime] = PlanBuilder(job, plans)
        return self._by_runtime[runtime]

    def _result(self, steps: Steps) -> Any:
        key = _key(steps)
        if key in self._shared:
            return self._shared[key]
        result = self._last_step(steps)
        if result is None:
            raise TypeError(f"{type(steps[-1]).__name__}.apply returned None, and must return the model")
        if self._uses[key] > 1:
            self._shared[key] = result
        return result

    def _last_step(self, steps: Steps) -> Any:
        job = self.job
        earlier, step = steps[:-1], steps[-1]
        model = self._result(earlier) if earlier else job.model
        if isinstance(step, Runtime):
            with job.progress.waiting("Compiling"):
                return step.compile(model, job)
        if step.edits_model and not isinstance(step, GraphTransform):
            if not earlier:
                model = job.editable_model()
            elif _key(earlier) in self._shared:
                model = deepcopy(model)
        # A transform that occurs twice in a plan must not draw the same numbers again.
        repeats = sum(type(other) is type(step) for other in earlier)
        stream = (step.stream or type(step).__name__) + (f" {repeats}" if repeats else "")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(job.seed)
            result = step.apply(model, job, generator(job.seed, stream))
        if not step.is_built_in and isinstance(result, nn.Module):
            self._check_scores(step, result)
        return result

    @torch.no_grad()
    def _check_scores(self, transform: Transform, model: nn.Module) -> None:
        found = list(model.eval()(self.job.sample).shape)
        expected = list(self.job.model(self.job.sample).shape)
        if found != expected:
            name = type(transform).__name__
            raise ValueError(f"the model from {name}.apply gives scores of shape {found}, not {expected}")


def _steps_of(plan: Plan) -> Steps:
    """Return the plan's transforms, with its runtime between those of the module and those of the graph."""
    on_module = [transform for transform in plan.transforms if not isinstance(transform, GraphTransform)]
    runtime = RUNTIMES[ONNXRUNTIME if plan.runtime in TRACED else plan.runtime]  # so that they share a trace
    return *on_module, runtime, *plan.transforms[len(on_module) :]


def _key(steps: Steps) -> tuple[int, ...]:
    return tuple(map(id, steps))  # a user's transform may not be hashable
