"""Routing a batch in plain PyTorch. It gives gradients, and serves what `compiled.py` cannot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from neuroevo.cascade.guard import Guard
from neuroevo.cascade.prediction import Prediction
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import Computed, Stage
from neuroevo.core.batches import Batch, first_of, take


@torch.no_grad()
def fallback_scores(fallback: nn.Module, x: Batch) -> Tensor:
    """Return the fallback's scores as they were certified, on the CPU."""
    with torch.autocast("cuda" if first_of(x).is_cuda else "cpu", enabled=False):
        return fallback(x).cpu()


class Visit(NamedTuple):
    """The outputs of one stage, or of the fallback, for the rows that reached it."""

    number: int  # of the stage; `len(stages)` for the fallback
    rows: Tensor | None  # their positions in the batch; None for all the rows
    outputs: Tensor


@dataclass(slots=True)
class Router:
    """The parts of a `Cascade`, as they are for one call.

    The methods take the `raw` batch and `x`, its `Signature.guarded`. With `bypass`, every row goes straight
    to the fallback.
    """

    signature: Signature
    guard: Guard
    stages: Sequence[Stage]
    fallback: nn.Module | None
    fallback_macs: int

    def admits(self, raw: Batch) -> Tensor:
        """Return the `[N]` mask of the rows that pass the range check."""
        return self.guard(self.signature.guarded(raw))

    def scores(self, x: Tensor, raw: Batch, bypass: bool = False) -> Tensor:
        """Return each row's scores from the last model that saw it."""
        return self._merged(self._route(x, raw, bypass)[0], x, raw)

    def predict(self, x: Tensor, raw: Batch, bypass: bool = False) -> Prediction:
        """Return the answers, and how they came about."""
        visits, unanswered = self._route(x, raw, bypass)
        scores = self._merged(visits, x, raw)
        output = self.signature.output
        last = len(self.stages)
        margins = x.new_full((len(x),), torch.nan)
        stage = torch.full((len(x),), last, device=x.device)
        macs = torch.zeros_like(stage)
        answered = torch.zeros_like(stage, dtype=torch.bool)
        for number, rows, outputs in visits:
            where = slice(None) if rows is None else rows
            stage[where] = number
            answered[where] = number < last or output.is_valid(outputs)
            macs[where] += self.stages[number].macs if number < last else self.fallback_macs
            margins[where] = output.confidence(outputs).to(margins.dtype)
        if unanswered is not None:
            stage[unanswered] = last
            answered[unanswered] = False
        answers = output.answers(scores, answered)
        return Prediction.of(
            answers, stage=stage, margin=margins, answered=answered, scores=scores, macs=macs
        )

    def _route(self, x: Tensor, raw: Batch, bypass: bool) -> tuple[list[Visit], Tensor | None]:
        """Return the models that ran, in order, and any rows that were deferred to no fallback.

        A small net costs less than a dozen tensor operations, so rows are indexed only where they must be.
        """
        device_type = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(device_type):
            with torch.autocast(device_type, enabled=False):  # it would change the certified answers
                return self._route(x, raw, bypass)
        if not bypass and self.guard.admits_all(x):
            visits, left = self._through_stages(raw, x)
        else:
            inside = self.guard(x) & (not bypass)
            rows = inside.nonzero()[:, 0]
            visits, left = self._through_stages(take(raw, rows), rows)
            visits = [ran._replace(rows=rows if ran.rows is None else rows[ran.rows]) for ran in visits]
            onward = ~inside & x.flatten(1).isfinite().all(1)
            if left is not None:
                onward[rows[left]] = True
            left = onward.nonzero()[:, 0] if onward.any() else None
        if left is None or self.fallback is None:
            return visits, left
        return [*visits, Visit(len(self.stages), left, self.fallback(take(raw, left)).to(x.device))], None

    def _through_stages(self, given: Batch, like: Tensor) -> tuple[list[Visit], Tensor | None]:
        """Return the stages that ran, and any rows that they all deferred.

        `like` is a tensor with as many rows as the `given` batch, on the device where the results are wanted.
        """
        n = like.shape[0]
        if not n:
            return [], None
        x = self.signature.for_stages(given)
        visits = []
        rows = None
        computed = Computed()
        needs_gradient = torch.is_grad_enabled() and first_of(x).requires_grad
        for number, stage in enumerate(self.stages):
            if needs_gradient and not stage.differentiable:  # the fallback may be able to give one
                break
            raw = x if rows is None else take(x, rows) if stage.reads_raw else None
            outputs, computed = stage.resume(raw, computed)
            outputs = self.signature.output.of_stage(outputs.to(like.device), given, rows)
            visits.append(Visit(number, rows, outputs))
            left = stage.deferred(outputs)
            if left is None:
                return visits, None
            if left.shape[0] < outputs.shape[0]:
                rows = left if rows is None else rows.index_select(0, left)
                computed = computed.of(left)
        return visits, torch.arange(n, device=like.device) if rows is None else rows

    def _merged(self, visits: list[Visit], x: Tensor, raw: Batch) -> Tensor:
        """Merge the outputs of the visits into the scores. A later model overwrites an earlier one."""
        output = self.signature.output
        width = output.n_scores
        scores = None
        for _, rows, outputs in visits:
            own = outputs if outputs.shape[-1] == width else outputs[..., :width]
            if rows is None:
                scores = own if own.dtype == x.dtype else own.to(x.dtype)
            else:
                scores = x.new_full(output.shape_for(raw), torch.nan) if scores is None else scores
                scores = scores.index_copy(0, rows, own.to(scores.dtype))
        scores = x.new_full(output.shape_for(raw), torch.nan) if scores is None else scores.contiguous()
        return scores.double() + offset if (offset := self.signature.target_offset) else scores
