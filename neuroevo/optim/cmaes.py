"""CMA-ES from the `cma` package, behind the `Optimizer` interface."""

import math
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.core.checkpoints import copied
from neuroevo.core.errors import InputError, check_range
from neuroevo.optim.bounds import as_bounds, reflect
from neuroevo.optim.optimizer import Asked, Optimizer

# A full covariance matrix takes D^2 memory, and about D^2 evaluations to learn.
MAX_FULL_DIMENSION = 200
# The objects inside cma's strategy that change during a run, and its tables of samples that await losses.
_PARTS = ("sm", "adapt_sigma", "sigma_vec", "fit", "_stoptolxstagnation")
_PENDING = ("sent_solutions", "_injected_solutions_archive")
# cma warns about missing plotting packages, and about conditions that `done` already reports.
_quiet = partial(warnings.catch_warnings, action="ignore")


class CMAES(Optimizer):
    """One run of CMA-ES.

    Args:
        mean: The `[D]` starting point.
        sigma: The first step size.
        rng: The source of all random numbers.
        population_size: The number of candidates in each `ask`. The default grows with the logarithm of D.
        bounds: A (low, high) pair for each variable, or None for no bounds.
        diagonal: Whether to learn only the diagonal of the covariance. None means only above
            `MAX_FULL_DIMENSION` variables.
    """

    def __init__(
        self,
        mean: ArrayLike,
        sigma: float,
        rng: np.random.Generator,
        population_size: int | None = None,
        bounds: ArrayLike | None = None,
        diagonal: bool | None = None,
    ) -> None:
        start = np.array(mean, dtype=np.float64)
        if start.ndim != 1 or start.size == 0:
            raise InputError(f"mean must be a vector of at least one number, not shape {start.shape}.")
        if not np.isfinite(start).all():
            raise InputError("mean must hold finite numbers only.")
        if not 0 < sigma < math.inf:
            raise InputError(f"sigma must be a positive number, not {sigma}.")
        check_range("population_size", population_size, 3)
        self._bounds = None if bounds is None else as_bounds(bounds)
        if self._bounds is not None:
            low, high = self._bounds
            if low.shape != start.shape or (start < low).any() or (start > high).any():
                raise InputError(f"bounds must hold {start.size} pairs, each around its entry of mean.")

        self.population_size = population_size or default_population_size(start.size)
        self.diagonal = start.size > MAX_FULL_DIMENSION if diagonal is None else diagonal
        super().__init__(start, rng)
        options = {
            "popsize": self.population_size,
            "CMA_diagonal": self.diagonal and start.size > 1,
            # With a NaN seed, cma does not touch NumPy's global generator.
            "seed": np.nan,
            "randn": partial(_standard_normal, rng),
            "verbose": -9,
            "signals_filename": "",
            # The caller decides when to stop. A loss that counts errors can stay flat for several steps.
            "maxiter": math.inf,
            "tolflatfitness": 10,
        }
        if self._bounds is not None and start.size > 1:
            # Steps wider than the box would be reflected to random places. cma fails on this option if D = 1.
            options["maxstd"] = (high - low) / 3
        with _quiet():
            import cma

            self._strategy = cma.CMAEvolutionStrategy(start.copy(), sigma, options)
        # This check only warns, and in high dimensions it draws from NumPy's global generator.
        self._strategy.adapt_sigma.check_consistency = _skip_check

    @property
    def mean(self) -> np.ndarray:
        """The `[D]` centre of the search distribution. If losses are noisy, it is better than `best`."""
        return self._decode(np.array(self._strategy.to_phenotype(self._strategy.mean)))

    @property
    def done(self) -> bool:
        """Whether the run has converged or stalled. It may continue, but will rarely improve."""
        with _quiet():
            return bool(self._strategy.stop())

    def state_dict(self) -> dict[str, Any]:
        """Return the state. cma can save itself only by pickle, so this collects the numbers inside it."""
        strategy = self._strategy
        parts = {name: _numbers_in(vars(part)) for name, part in self._parts().items()}
        pending = {name: _entries_of(getattr(strategy, name)) for name in _PENDING}
        return super().state_dict() | {"parts": parts, "pending": pending}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["parts"]["strategy"]["countiter"]:
            # cma creates some of its objects in the first generation. Their numbers are overwritten below.
            self.tell(np.arange(len(self.ask())))
        elif state["asked"]:
            self.ask()
        super().load_state_dict(state)
        for name, part in self._parts().items():
            vars(part).update(copied(state["parts"][name]))
        # cma keeps its eigenvectors in this layout, and another would round differently.
        if not self.diagonal:
            self._strategy.sm.B = np.asfortranarray(self._strategy.sm.B)
        for name, entries in copied(state["pending"]).items():
            table = getattr(self._strategy, name)
            table.clear()
            table.update(entries)

    def _parts(self) -> dict[str, Any]:
        inner = {name: part for name, part in vars(self._strategy).items() if name in _PARTS}
        return {"strategy": self._strategy, **inner}

    def _sample(self) -> Asked:
        with _quiet():
            return {"genomes": np.array(self._strategy.ask())}

    def _update(self, asked: Asked, losses: np.ndarray) -> None:
        with _quiet():
            self._strategy.tell(list(asked["genomes"]), _made_finite(losses).tolist())

    def _decode(self, genomes: np.ndarray) -> np.ndarray:
        # cma's own bound handling works on one candidate at a time, and takes longer than the rest of cma.
        return genomes.copy() if self._bounds is None else reflect(genomes.copy(), *self._bounds)


def default_population_size(dimension: int) -> int:
    """Return the population size that Hansen (2016) recommends for this many variables."""
    return 4 + int(3 * math.log(dimension))


def _made_finite(losses: np.ndarray) -> np.ndarray:
    """Return finite losses in the same order, with NaN last. cma would give NaN a middle rank."""
    finite = losses[np.isfinite(losses)]
    if len(finite) == len(losses):
        return losses
    low = finite.min(initial=0.0)
    high = finite.max(initial=0.0)
    with np.errstate(over="ignore"):
        gap = 1 + high - low
        return np.nan_to_num(losses, nan=high + 2 * gap, posinf=high + gap, neginf=low - gap)


def _numbers_in(values: dict[str, Any]) -> dict[str, Any]:
    """Copy the entries that are numbers, arrays or lists of them, and leave out all other objects."""
    kept = {}
    for name, value in values.items():
        with suppress(TypeError):
            kept[name] = _plain(value)
    return kept


def _plain(value: Any) -> Any:
    if type(value) in (list, range):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype != object:
        return np.array(value)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float):
        return value
    raise TypeError


def _entries_of(table: Any) -> list[list[Any]]:
    """List a table as pairs of a sample and its entry. Its own keys are hashes, which differ by process."""
    return [[np.array(table._unhashed_keys[key]), _numbers_in(entry)] for key, entry in table.data.items()]


# These two are functions of the module, and not lambdas, so that a search can be pickled for another rank.
def _standard_normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape)


def _skip_check(strategy: Any) -> None:
    pass
