"""The interface of a runtime, and the simplest one: PyTorch itself."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, Protocol

from torch import Tensor

from neuroevo.data.log import Inputs
from neuroevo.runtimes.model import Model


class NotApplicable(Exception):
    """A runtime or a transform has nothing to offer for this model. That is normal, and is not reported."""


class Samples(Protocol):
    """What a runtime must know about the rows that a model will see."""

    @property
    def x(self) -> Inputs:
        """The training rows, on the device where the model is to run."""

    @property
    def scores(self) -> Tensor:
        """The fallback's `[N, classes]` scores for those rows."""

    @property
    def n_outputs(self) -> int:
        """The outputs of an evolved net: the classes, and one more if it may answer "don't know"."""

    @property
    def spec(self) -> Any:
        """The kind of the scores, unless the answer is the top class."""

    @property
    def external(self) -> bool:
        """Whether the rows are the task's raw input, and not its pooled features."""

    @property
    def tokens(self) -> tuple[str, int] | None:
        """For padded token sequences, the name of the input that holds them and the id of the padding."""


class Compilation:
    """The result of `Runtime.compile`. A subclass keeps what graph transforms need to change it further.

    Attributes:
        models: the parts in the order in which they run. There is only one, unless it has early exits.
    """

    def __init__(self, models: Sequence[Model]) -> None:
        self.models: list[Any] = list(models)


class Runtime(ABC):
    """A library that compiles and runs models.

    Attributes:
        name: the key in `registry.RUNTIMES`. It is also the name of the package that does the work.
        differentiable: whether gradients flow from a model's scores to its inputs.
        fuses_stages: whether consecutive stages run in one call, with no Python between them.
        sees_all_work: whether a model's structure decides its time. A PyTorch module may call NumPy, for
            example, so its time in the machine's cache is checked against the clock.
    """

    name: str
    differentiable = True
    fuses_stages = False
    sees_all_work = True

    @abstractmethod
    def compile(self, model: Any, samples: Samples) -> Compilation:
        """Prepare `model` for this runtime, in float32 and for the device of the samples.

        Graph transforms may then lower the precision of the result.

        Raises:
            NotApplicable: if the runtime is not meant for this kind of model.
        """

    def is_available(self) -> bool:
        """Return whether the runtime is installed, and works on this machine."""
        return True

    def precisions(self) -> tuple[str, ...]:
        """Return the floating-point formats in which it runs a stored graph on this machine."""
        return ("float32",)

    def for_timing(self, model: Any) -> Any:
        """Return a model that can be timed on one thread, and that leaves nothing behind in `model`."""
        return model

    def label(self) -> str:
        """Return the name and the installed version, as a certificate records them."""
        return f"{self.name} {version(self.name)}"


class TorchRuntime(Runtime):
    """Eager PyTorch, on any device."""

    name = "torch"
    sees_all_work = False

    def compile(self, model: Any, samples: Samples) -> Compilation:
        return Compilation([model.requires_grad_(False).eval()])
