"""The encoding of a user's module, of which only the weights evolve."""

import math
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from neuroevo.core.errors import InputError, check_choice, whole_number
from neuroevo.evolve.contest import ENTRIES
from neuroevo.evolve.core import SearchCore
from neuroevo.evolve.encoding import Encoding, mutated_vector
from neuroevo.evolve.population import MAX_POPULATION, Population
from neuroevo.nets.module_population import ModulePopulation, ModuleRunner
from neuroevo.nets.weights import ModuleTemplate, WeightBatch, Weights
from neuroevo.optim import GA, PGPE, GAConfig, Optimizer, RealCoding
from neuroevo.optim.cmaes import MAX_FULL_DIMENSION
from neuroevo.optim.strategy import Strategy

OPTIMIZERS = ("auto", "cma", "pgpe", "ga")
# The first steps, as a share of the size of each parameter's values. CMA-ES soon finds its own.
STEPS = {"cma": 1.0, "pgpe": 0.3, "ga": 0.3}
ZERO_SIZE = 0.1  # the size that is assumed for a parameter which holds only zeros
GA_HORIZON = 100  # the generations that the GA's adaptations plan for
MAX_VALUES = 10**9  # the most weights in a whole population, which then takes 4 GB several times over


class ModuleEncoding(Encoding):
    """Nets are vectors of weights for one module. The arguments are those of `Evolution.from_module`."""

    member_type = Weights
    start: Weights
    steps: np.ndarray  # [D]: the first deviation of each weight
    _runner: ModuleRunner

    def __init__(
        self,
        module: nn.Module,
        population: int,
        optimizer: str,
        step: float | None,
        device: torch.device | str | None,
    ) -> None:
        check_choice("optimizer", optimizer, OPTIMIZERS)
        self.population = whole_number("population", population, 4 + ENTRIES, MAX_POPULATION)
        self.template = ModuleTemplate(module, device)
        self.device = self.template.device
        size = sum(self.template.sizes)
        if size * self.population > MAX_VALUES:
            raise InputError(
                f"{population:,} nets of {size:,} parameters exceed the limit of {MAX_VALUES:,} in all. "
                "Lower population, or freeze layers with requires_grad_(False)."
            )
        self.start = self.template.weights()
        if not np.isfinite(self.start.vector).all():
            raise InputError("The module has parameters that are not finite.")
        by_size = "cma" if size <= MAX_FULL_DIMENSION else "pgpe"
        self.optimizer = by_size if optimizer == "auto" else optimizer
        if step is None:
            step = STEPS[self.optimizer if self.optimizer != "cma" else by_size]
        if not (isinstance(step, Real) and 0 < step < math.inf):
            raise InputError(f"step must be a positive number, not {step!r}.")
        parts = np.split(self.start.vector, np.cumsum(self.template.sizes)[:-1])
        sizes = [np.linalg.norm(part) / math.sqrt(part.size or 1) or ZERO_SIZE for part in parts]
        self.steps = np.repeat(step * np.array(sizes), self.template.sizes).astype(np.float32)
        self.settings = {
            "parameters": self.template.shapes,
            "population": self.population,
            "optimizer": self.optimizer,
            "step": float(step),
        }
        self._runner = ModuleRunner(self.template)

    def core(self, seed: int) -> SearchCore:
        return SearchCore(WeightDesigner(self), WeightSpace(), None, seed)

    def batched(self, members: WeightBatch, previous: Any) -> ModulePopulation:
        return ModulePopulation(self._runner, members)

    def single(self, member: Weights) -> nn.Module:
        return self.template.with_weights(member)

    def topology(self, member: Weights) -> int:
        return 0

    def offspring(
        self, parents: list[Weights], mates: list[Weights], rng: np.random.Generator
    ) -> WeightBatch:
        pairs = zip(parents, mates, strict=True)
        vectors = [mutated_vector(parent.vector, mate.vector, self.steps, rng) for parent, mate in pairs]
        return WeightBatch(np.stack(vectors, dtype=np.float32))

    def state_dict(self) -> dict[str, Any]:
        return {"start": self.start.vector, "steps": self.steps, "fixed": self.template.fixed_values()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.template.load_fixed_values(state["fixed"])
        self._runner = ModuleRunner(self.template)
        self.start = Weights(state["start"])
        self.steps = state["steps"]


class WeightSpace:
    """Stands for the `SearchSpace` of graphs. Vectors of weights always fit their module."""

    generations = GA_HORIZON

    def checked(self, asked: WeightBatch, designer: str) -> WeightBatch:
        return asked


class WeightDesigner:
    """Creates the population of a module's search."""

    name: ClassVar[str] = "module"

    def __init__(self, encoding: ModuleEncoding) -> None:
        self._encoding = encoding

    def population(self, space: Any, rng: np.random.Generator) -> "WeightPopulation":
        return WeightPopulation(self._encoding, rng)


class WeightPopulation(Population):
    """An optimiser of vectors, as a population. The GA's vectors are changes to the start, in steps."""

    changes_state_in_place = False

    def __init__(self, encoding: ModuleEncoding, rng: np.random.Generator) -> None:
        self._encoding = encoding
        start = encoding.start.vector
        size = encoding.population - ENTRIES
        self._optimizer: Optimizer
        if encoding.optimizer == "pgpe":
            self._optimizer = PGPE(start, encoding.steps, rng, size)
        elif encoding.optimizer == "cma":
            self._optimizer = Strategy(start, encoding.steps.astype(np.float64), rng)
            self._optimizer.population_size = size
        else:
            coding = RealCoding(np.zeros(len(start)), 1.0)
            self._optimizer = GA(coding, GAConfig(population_size=size), GA_HORIZON, rng)

    def ask(self) -> Any:
        vectors = self._optimizer.genomes()  # a copy would take a quarter of the time
        if isinstance(self._optimizer, GA):
            vectors = self._encoding.start.vector + self._encoding.steps * vectors
        return WeightBatch(vectors.astype(np.float32, copy=False))

    def tell(self, graphs: Any, losses: np.ndarray, gradients: Any = None) -> None:
        if isinstance(self._optimizer, Strategy):
            self._optimizer.hurried = not self.noisy
        self._optimizer.tell(losses)

    def favourite(self) -> Any:
        mean = getattr(self._optimizer, "mean", None)
        return None if mean is None else Weights(mean.astype(np.float32))

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
