"""Plans, which describe a compressed model, and the interfaces of the transforms that they list."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from neuroevo.compress.job import CompressionJob
from neuroevo.core.errors import InputError, check_choice
from neuroevo.core.targets import build
from neuroevo.runtimes.onnx.options import ONNXRUNTIME, OPENVINO, PRECISIONS
from neuroevo.runtimes.registry import RUNTIMES

if TYPE_CHECKING:
    from neuroevo.runtimes.onnx.trace import Trace

OWN_NAME = re.compile(r"(?!(net\d+|ensemble|fallback)$)[A-Za-z][\w-]*")
AUTO = "auto"
TRACED = (AUTO, ONNXRUNTIME, OPENVINO)  # the values of `Plan.runtime` with which a model is traced to ONNX


class Transform(ABC):
    """One way to make a model cheaper. Write a subclass as a dataclass whose fields are its choices.

    Attributes:
        edits_model: False if it replaces the model without reading it, which saves making a duplicate.
        only_rounds: True if the result is still the same function apart from rounding, and has learnt nothing
            from the rows. Only such models may serve when a rare class has too few rows for a test.
        precision: the number format of the result, if the transform changes it.
        stream: the name of its random stream. The default is the name of the class.
    """

    edits_model = True
    only_rounds = False
    precision: str | None = None
    stream: str | None = None

    @property
    def is_built_in(self) -> bool:
        """Whether it is part of neuroevo. The results of others are checked, and their failures explained."""
        return type(self).__module__.startswith("neuroevo.")

    @abstractmethod
    def apply(self, model: Any, job: CompressionJob, rng: np.random.Generator) -> Any:
        """Return the changed model.

        Args:
            model: a module in float32 that maps a batch to `[N, classes]` scores, and is called in eval mode.
                It is a duplicate, so it may be changed in place. The user's layers are among its submodules.
            job: the training samples, and the fallback's scores for them.
            rng: the source of random numbers. PyTorch's own CPU generator is seeded too.

        Raises:
            NotApplicable: if the transform does not suit this model. The plan is then skipped, with a note.
        """


class GraphTransform(Transform):
    """A transform that works on the traced ONNX graph, after the transforms that work on the module."""

    @abstractmethod
    def apply(self, model: "Trace", job: CompressionJob, rng: np.random.Generator) -> "Trace":
        """Return a new trace. Other plans share the one that is passed in, so it must not be changed."""


@dataclass(frozen=True)
class Plan:
    """The description of one compressed model. `build.PlanBuilder` carries it out.

    Attributes:
        name: the name of the model in reports.
        transforms: the transforms in the order in which they are applied. Graph transforms come last.
        runtime: the key in `RUNTIMES` of the runtime that will run the model. With "auto", it is traced, and
            the faster of OpenVINO and onnxruntime runs it, unless `serve.runtime` names one.
        exit_name: the pattern for the names of its early exits.
        float_precision: "float32" or "bfloat16", for the layers of a traced model that are not in int8. With
            "auto", bfloat16 is used if it saves more time than its rounding costs.
    """

    name: str
    transforms: Sequence[Transform] = ()
    runtime: str = AUTO
    exit_name: str = "{name} exit {number}"
    float_precision: str = AUTO

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not isinstance(self.transforms, Sequence):
            raise InputError('A plan takes a name and a list, as in Plan("thin", [LowRank(rank=4)]).')
        check_choice("The runtime of a plan", self.runtime, (AUTO, *RUNTIMES))
        check_choice("The float_precision of a plan", self.float_precision, (AUTO, *PRECISIONS))
        for transform in self.transforms:
            if not isinstance(transform, Transform):
                raise InputError(
                    f"A plan lists objects of a subclass of neuroevo.Transform, not {transform!r}."
                )
        on_graph = [isinstance(transform, GraphTransform) for transform in self.transforms]
        if on_graph != sorted(on_graph):
            raise InputError(f"In the plan {self.name!r}, the transforms of the ONNX graph must come last.")

    @property
    def only_rounds(self) -> bool:
        """Whether the result is the whole fallback, with at most another rounding."""
        return all(transform.only_rounds for transform in self.transforms)

    @property
    def precision(self) -> str:
        """The number format of the result: "float", "bfloat16" or "int8"."""
        floats = "bfloat16" if self.float_precision == "bfloat16" else "float"
        return next((step.precision for step in reversed(self.transforms) if step.precision), floats)


def name_of(item: Transform | Plan, earlier: Sequence[Transform | Plan]) -> str:
    """Return the name of a plan, or that of a transform's class, numbered if the class is among `earlier`."""
    if isinstance(item, Plan):
        return item.name
    n_earlier = sum(type(other) is type(item) for other in earlier)
    return type(item).__name__ + (str(n_earlier + 1) if n_earlier else "")


def own_compression(setting: Any, taken_names: Collection[str] = ()) -> list[Transform | Plan]:
    """Check the setting `compression`, and return its transforms and plans, with each `_target_` built.

    `taken_names` are those of the user's other models.
    """
    built = build(list(setting) if isinstance(setting, list | tuple) else [setting], "compression")
    names = list(taken_names)
    for position, item in enumerate(built):
        if not isinstance(item, Transform | Plan):
            found = f"the class {item.__name__} itself" if isinstance(item, type) else type(item).__name__
            raise InputError(f"compression takes a neuroevo.Transform or a neuroevo.Plan, not {found}.")
        name = name_of(item, built[:position])
        if name in names or not OWN_NAME.fullmatch(name):
            raise InputError(
                f"The compressed model {name!r} needs a name of its own, of letters, digits, _ and -, and "
                "not like net1, ensemble or fallback. Give it one with neuroevo.Plan(name, transforms)."
            )
        if isinstance(item, Plan) and item.runtime not in TRACED:
            raise InputError(
                f"The plan {name!r} must use one of the runtimes {', '.join(TRACED)}, or it cannot be saved."
            )
        names.append(name)
    return built
