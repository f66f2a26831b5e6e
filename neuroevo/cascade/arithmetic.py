"""Noticing that a cascade has moved to a machine that computes otherwise, and keeping its guarantee there."""

import warnings
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from neuroevo.cascade.audit import BudgetWarning
from neuroevo.cascade.fingerprint import (
    Fingerprint,
    SyntheticBatch,
    are_same,
    difference,
    is_compressed,
    portable_forms,
    scores_on,
    scores_on_one_thread,
)
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import Stage
from neuroevo.core.failures import tolerating_errors
from neuroevo.core.torch_state import torch_defaults
from neuroevo.data.rows import Rows
from neuroevo.runtimes.model import StageModel, spread_of
from neuroevo.runtimes.registry import runtime_of
from neuroevo.runtimes.timing import one_thread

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


class Staged(Protocol):
    """The part of `Cascade` that the check needs."""

    signature: Signature
    guard: Guard
    stages: Sequence[Stage]
    fallback: nn.Module | None


class ArithmeticCheck:
    """Compares a cascade with its fingerprint, once on each machine and device, and picks the form to serve.

    Attributes:
        fast_models: the compressed models in the form that was chosen, whichever form is in the stages.
        serves: the result of the last comparison.
    """

    def __init__(self, fingerprint: Fingerprint, cascade: Staged) -> None:
        self.fingerprint = fingerprint
        self.fast_models = compressed_models(cascade)
        self.serves = Serves.FAST
        self._checked_on: torch.device | None = None

    @classmethod
    def recorded(cls, cascade: Staged, rows: Rows, fallback_scores: Tensor | None) -> Self | None:
        """Take the fingerprint of a cascade that has just been certified, on inputs like these `rows`.

        Return None if it has no compressed model, or if one refuses synthetic inputs. In the latter case no
        change could be noticed, so the stages are given their portable forms.
        """
        if not (models := compressed_models(cascade)):
            return None
        device = cascade.guard.low.device
        inputs = SyntheticBatch.like(rows)
        batch = inputs.batch(device)
        forms = portable_forms(models)
        fast = scores_on_one_thread(batch, models, cascade.signature)
        portable = fast if are_same(forms, models) else scores_on_one_thread(batch, forms, cascade.signature)
        if fast is None or portable is None:
            put_in_stages(cascade, forms)
            return None
        # Synthetic inputs may give far larger scores than real ones, and then their rounding is larger too.
        real_spread = 0.0 if fallback_scores is None else spread_of(fallback_scores)
        scale = portable.std((1, 2)).clamp(min=real_spread)
        error = torch.full_like(scale, torch.inf)
        assert cascade.fallback is not None
        with tolerating_errors(), torch.no_grad(), one_thread():  # the user's code may check its inputs
            error = difference(portable, cascade.fallback(batch).flatten(1).cpu().float()).nan_to_num(
                torch.inf
            )
        check = cls(Fingerprint(inputs, fast, portable, scale, error, device.type), cascade)
        check._checked_on = device
        return check

    def holds(self, cascade: Staged) -> bool:
        """Return whether the stages may answer here. This may change their form, and then warns."""
        device = cascade.guard.low.device
        if device != self._checked_on:
            before = self.serves
            with torch_defaults():
                cause = self._choose_form(cascade, device)
            self._checked_on = device
            if self.serves not in (before, Serves.FAST):
                _warn(self.serves, cause)
        return self.serves != Serves.FALLBACK

    def _choose_form(self, cascade: Staged, device: torch.device) -> str:
        """Put the fastest form that matches the fingerprint into the stages. Return why it is no faster."""
        fingerprint = self.fingerprint
        batch = fingerprint.inputs.batch(device)

        def matches(models: Sequence[StageModel], expected: Tensor, tolerance: Tensor) -> bool:
            for score in (scores_on, scores_on_one_thread):
                scores = score(batch, models, cascade.signature)
                if scores is not None and (difference(scores, expected) <= tolerance).all():
                    return True
            return False

        strict = FLOAT_ROUNDING * fingerprint.scale
        loose = (ERROR_FACTOR * fingerprint.error).clamp(strict, MAX_REDRAWN * fingerprint.scale)
        fast = self.fast_models
        if not are_same(fast, compressed_models(cascade)):  # then they have not moved with the cascade
            fast = [model.to(device) for model in fast]
        portable = portable_forms(fast)
        missing = sorted({model.runtime for model in fast if not runtime_of(model).is_available()})
        if not missing and not are_same(fast, portable) and matches(fast, fingerprint.fast, strict):
            self.serves = Serves.FAST
        elif matches(portable, fingerprint.portable, loose):
            self.serves = Serves.FAST if are_same(fast, portable) else Serves.PORTABLE
        else:
            self.serves = Serves.FALLBACK
        put_in_stages(cascade, fast if self.serves == Serves.FAST else portable)
        if missing:
            return f"The stages were certified in {' and '.join(missing)}, which cannot run here"
        return "This processor, or a library's version, computes the stages otherwise than the certified one"

    def forms(self, cascade: Staged) -> list[list[StageModel]]:
        """Return the `compressed_models` in each form that is worth certifying on this machine."""
        device = cascade.guard.low.device
        self._choose_form(cascade, device)
        serving = compressed_models(cascade)
        fast = self.fast_models
        batch = self.fingerprint.inputs.batch(device)
        if are_same(fast, serving) or scores_on(batch, fast, cascade.signature) is None:
            return [serving]
        return [fast, serving]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checked_on": None}  # it may be unpickled on another machine


def compressed_models(cascade: Staged) -> list[StageModel]:
    """Return the compressed models that are in the stages, in the order in which they run."""
    return [others[slot] for others, slot in _places(cascade)]


def put_in_stages(cascade: Staged, models: Sequence[StageModel]) -> None:
    """Replace the `compressed_models` by other forms of them. The cascade must not be compiled yet."""
    for (others, slot), model in zip(_places(cascade), models, strict=True):
        model.serve_in_stage(cascade.signature.output.n_scores)
        others[slot] = model


def _places(cascade: Staged) -> list[tuple[Any, int]]:
    lists = [stage.group.others for stage in cascade.stages if stage.group]
    return [(others, slot) for others in lists for slot, model in enumerate(others) if is_compressed(model)]


def _warn(serves: Serves, cause: str) -> None:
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
