"""Choosing the form of the compressed models that this machine computes as the certifying one did.

`fingerprint.py` explains the forms. `Cascade` and `Predictor` share this module, so it imports no torch.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import Any

import numpy as np

from neuroevo.cascade.audit import BudgetWarning
from neuroevo.core.batches import Array, Batch, as_array
from neuroevo.core.failures import tolerating_errors
from neuroevo.runtimes.relay import Relay

N_ROWS = 4  # of a fingerprint
# The fast form must repeat its fingerprint within this share of the scores' spread, which allows for float32
# sums in another order. A false alarm only costs some speed.
FLOAT_ROUNDING = 1e-4
# Such a sum can also tip the rounding of an int8 value. That redraws the error which a model already has, and
# does not enlarge it. So a portable form may differ by a multiple of its error, up to a share of the spread.
ERROR_FACTOR = 2
MAX_REDRAWN = 0.05


class Serves(StrEnum):
    """What answers the rows on this machine. Each value completes the sentence "On this machine, ..."."""

    FAST = "the compressed stages run as they were certified"
    PORTABLE = "the compressed stages run in their portable form"
    FALLBACK = "the fallback answers every row"


class ArithmeticWarning(RuntimeWarning):
    """The stages compute otherwise here, so their portable forms serve. The guarantee still holds."""


def form_to_serve(
    fingerprint: Any,
    fast: Sequence[Any] | None,
    portable: Sequence[Any],
    scores_here: Callable[[Sequence[Any]], Iterable[Array | None]],
) -> Serves:
    """Return what may answer on this machine.

    Args:
        fingerprint: has the fields `fast`, `portable`, `scale` and `error` of a `Fingerprint`.
        fast: the models in their fast form, or None if a runtime of theirs is missing.
        portable: the models in their portable form.
        scores_here: yields the `chained_scores` of some models, with each number of threads worth trying.
    """

    def matches(models: Sequence[Any], expected: Array, tolerance: np.ndarray) -> bool:
        found = (as_array(scores) for scores in scores_here(models) if scores is not None)
        return any((difference(scores, as_array(expected)) <= tolerance).all() for scores in found)

    scale = as_array(fingerprint.scale)
    strict = FLOAT_ROUNDING * scale
    loose = (ERROR_FACTOR * as_array(fingerprint.error)).clip(strict, MAX_REDRAWN * scale)
    has_one_form = fast is not None and are_same(fast, portable)
    if fast is not None and not has_one_form and matches(fast, fingerprint.fast, strict):
        return Serves.FAST
    if matches(portable, fingerprint.portable, loose):
        return Serves.FAST if has_one_form else Serves.PORTABLE
    return Serves.FALLBACK


def chained_scores(models: Sequence[Any], raw: Batch, pooled: Batch, width: int) -> np.ndarray | None:
    """Return the `[models, N_ROWS, values]` scores, or None if a model fails or its runtime is missing.

    The models must be in the order in which they run. External ones read `raw`, and the others `pooled`.
    """
    relays = {True: Relay(raw), False: Relay(pooled)}
    with tolerating_errors():
        found = [as_array(relays[model.external].scores(model, np.arange(N_ROWS))) for model in models]
        scores = np.stack([own[..., :width].reshape(len(own), -1) for own in found], dtype=np.float32)
        if scores.shape[1] == N_ROWS and np.isfinite(scores).all():
            return scores
    return None


def difference(scores: Array, expected: Array) -> Array:
    """Return the `[models]` mean difference of `[models, rows, classes]` scores."""
    return abs(scores - expected).mean((1, 2))


def are_same(models: Sequence[Any], others: Sequence[Any]) -> bool:
    """Return whether two lists hold the same objects."""
    return list(map(id, models)) == list(map(id, others))


def warn_of(serves: Serves, missing: Sequence[str]) -> None:
    """Warn that the fast form does not serve. `missing` names the runtimes that cannot run here."""
    cause = "This processor, or a library's version, computes the stages otherwise than the certified one"
    if missing:
        cause = (
            f"The stages were certified in {' and '.join(missing)}, which is not installed or cannot run here"
        )
    if serves == Serves.PORTABLE:
        message = (
            f"{cause}. They run in their portable form, which is certified too, but may be slower. "
            "`neuroevo recalibrate` certifies the fastest form for this machine."
        )
        warnings.warn(message, ArithmeticWarning, stacklevel=5)
    else:
        message = (
            f"{cause}. The certificate does not cover that, so the fallback answers every row. "
            "Certify the stages for this machine with `neuroevo recalibrate`."
        )
        warnings.warn(message, BudgetWarning, stacklevel=5)
