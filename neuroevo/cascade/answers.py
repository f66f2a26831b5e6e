"""What each stage of a cascade would say about some rows, through the very code that will serve."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.harm import lead_error
from neuroevo.cascade.module import Cascade, predict_batched
from neuroevo.cascade.routing import Answers
from neuroevo.cascade.stage import Stage
from neuroevo.core.batches import Batch, n_rows
from neuroevo.data.log import Inputs
from neuroevo.data.rows import Rows
from neuroevo.nets.margin import margin
from neuroevo.runtimes.model import run_batched
from neuroevo.runtimes.onnx.model import OnnxModel, Relay

CLOSE, EXACT = 0.2, 1e-3  # noise over the median margin, up to which an ONNX model, or any, is a close copy


class ScoredRows(NamedTuple):
    """Rows on which the fallback has been run, so that it need not run again for each candidate."""

    rows: Rows
    fallback_right: np.ndarray  # [N]
    scores: Tensor | None = None  # the fallback's, [N, classes]

    @classmethod
    def by(cls, fallback: nn.Module | None, rows: Rows) -> "ScoredRows":
        assert fallback is not None
        scores = run_batched(fallback, rows.x) if rows.scores is None else rows.scores
        return cls(rows, (scores.argmax(1) == rows.y).cpu().numpy(), scores)


def answers_of(
    cascade: Cascade,
    scored: ScoredRows,
    strictest: Sequence[float] | None = None,
    exact: Collection[str] = (),
) -> Answers:
    """Whatever the thresholds, or for any that are no higher than the `strictest`.

    Then a stage need not see the rows that an earlier one must answer. The `exact` stages are not run at all,
    but taken to give the fallback's scores.
    """
    rows, stages, y = scored.rows, list(cascade.stages), scored.rows.y.cpu()
    margins, right = (
        np.full((len(stages), len(y)), -np.inf, np.float32),
        np.zeros((len(stages), len(y)), bool),
    )
    noise: list[float | None] = [None] * len(stages)
    open_, ahead = np.arange(len(y)), list[tuple[Tensor, Tensor]]()
    for number, stage in enumerate(stages):
        if not ahead:
            if not len(seen := open_):
                break
            x = rows.x if len(seen) == len(y) else rows.x[seen]
            if stage.name in exact and scored.scores is not None:
                ahead = _judged(cascade, x, [scored.scores.cpu()[seen]])
            elif stage.onnx_model:
                ahead = _judged(cascade, x, _through_chain(cascade, stages[number:], x))
            else:
                ahead = [_alone(cascade, stage, x)]
        scores, margins[number, seen] = ahead.pop(0)
        right[number, seen] = scores.argmax(1) == y[seen]
        if scored.scores is not None:
            noise[number] = _noise(stage, scores, scored.scores.cpu()[seen], margins[number, seen])
        if strictest is not None:
            open_ = open_[margins[number, open_].astype(np.float64) < strictest[number]]
    return Answers(margins, right, scored.fallback_right, y.numpy(), rows.independent, noise, rows.evidence)


def _alone(cascade: Cascade, stage: Stage, x: Inputs) -> tuple[Tensor, Tensor]:
    plans = [stage.plan._replace(threshold=-math.inf)]
    found = predict_batched(Cascade(cascade.signature, cascade.guard, cascade.members, plans), x)
    return found.scores, torch.where(found.answered, found.margin, -torch.inf)


def _through_chain(cascade: Cascade, stages: Sequence[Stage], x: Inputs) -> list[Tensor]:
    """The scores of the first stage, and of those that go on from its hidden state, in one pass."""
    first, *later = (stage.onnx_model for stage in stages)
    assert first is not None
    chain: list[OnnxModel] = [*first.before, first]
    for model in later:
        if model is None or model.before != tuple(chain):
            break
        chain.append(model)

    def run(batch: Batch) -> Tensor:
        relay, rows = Relay(cascade.for_stages(batch)), np.arange(n_rows(batch))
        return torch.from_numpy(np.stack([relay.scores(model, rows) for model in chain], 1))

    return list(run_batched(run, x).unbind(1)[len(first.before) :])


def _judged(cascade: Cascade, x: Inputs, outputs: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    inside = run_batched(cascade.admits, x).cpu()
    margins = (margin(scores, scores.shape[1]) for scores in outputs)
    allowed = (torch.where(inside & one.isfinite(), one, -torch.inf) for one in margins)
    return list(zip(outputs, allowed, strict=True))


def _noise(stage: Stage, scores: Tensor, teacher: Tensor, margins: np.ndarray) -> float | None:
    """Among the closer half of the rows, where it may change an answer; None unless it is small."""
    if not (answerable := margins > 0).any():
        return None
    median = np.median(margins[answerable])
    close = answerable & (margins <= median)
    noise = lead_error(scores[close], teacher[close]).abs().mean().item()
    return noise if noise <= (CLOSE if stage.onnx_model else EXACT) * median else None
