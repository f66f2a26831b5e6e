"""Noticing that a cascade has moved to a machine that computes otherwise, and keeping its guarantee there."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from neuroevo.cascade.fingerprint import (
    Fingerprint,
    SyntheticBatch,
    is_compressed,
    portable_forms,
    scores_on,
    scores_on_one_thread,
)
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.machine_check import Serves, are_same, difference, form_to_serve, warn_of
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import Stage
from neuroevo.core.failures import tolerating_errors
from neuroevo.core.torch_state import torch_defaults
from neuroevo.data.rows import Rows
from neuroevo.runtimes.model import StageModel, spread_of
from neuroevo.runtimes.registry import runtime_of
from neuroevo.runtimes.timing import one_thread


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
        real_spread = 0.0 if fallback_scores is None else spread_of(fallback_scores)
        if (fingerprint := fingerprint_of(cascade, SyntheticBatch.like(rows), real_spread)) is None:
            put_in_stages(cascade, portable_forms(models))
            return None
        check = cls(fingerprint, cascade)
        check._checked_on = cascade.guard.low.device
        return check

    def holds(self, cascade: Staged) -> bool:
        """Return whether the stages may answer here. This may change their form, and then warns."""
        device = cascade.guard.low.device
        if device != self._checked_on:
            before = self.serves
            with torch_defaults():
                missing = self._choose_form(cascade, device)
            self._checked_on = device
            if self.serves not in (before, Serves.FAST):
                warn_of(self.serves, missing)
        return self.serves != Serves.FALLBACK

    def _choose_form(self, cascade: Staged, device: torch.device) -> list[str]:
        """Put the fastest form that matches the fingerprint into the stages. Return any missing runtimes."""
        fingerprint = self.fingerprint
        batch = fingerprint.inputs.batch(device)

        fast = self.fast_models
        if not are_same(fast, compressed_models(cascade)):  # then they have not moved with the cascade
            fast = [model.to(device) for model in fast]
        portable = portable_forms(fast)
        missing = sorted({model.runtime for model in fast if not runtime_of(model).is_available()})

        def scores_here(models: Sequence[StageModel]) -> Iterator[Tensor | None]:
            return (score(batch, models, cascade.signature) for score in (scores_on, scores_on_one_thread))

        self.serves = form_to_serve(fingerprint, None if missing else fast, portable, scores_here)
        put_in_stages(cascade, fast if self.serves == Serves.FAST else portable)
        return missing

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


def fingerprint_of(cascade: Staged, inputs: SyntheticBatch, real_spread: float = 0.0) -> Fingerprint | None:
    """Return what the compressed models compute on this machine, or None if one refuses the `inputs`."""
    models = compressed_models(cascade)
    device = cascade.guard.low.device
    batch = inputs.batch(device)
    forms = portable_forms(models)
    fast = scores_on_one_thread(batch, models, cascade.signature)
    portable = fast if are_same(forms, models) else scores_on_one_thread(batch, forms, cascade.signature)
    if fast is None or portable is None:
        return None
    # Synthetic inputs may give far larger scores than real ones, and then their rounding is larger too.
    scale = portable.std((1, 2)).clamp(min=real_spread)
    error = torch.full_like(scale, torch.inf)
    if (fallback := cascade.fallback) is not None:
        with tolerating_errors(), torch.no_grad(), one_thread():  # the user's code may check its inputs
            error = difference(portable, fallback(batch).flatten(1).cpu().float()).nan_to_num(torch.inf)
    return Fingerprint(inputs, fast, portable, scale, error, device.type)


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
