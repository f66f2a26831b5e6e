"""Running each stage of a cascade on some rows, through the same code that will serve it."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.module import Cascade, predict_batched
from neuroevo.cascade.routing import Answers
from neuroevo.cascade.stage import Origin, Stage
from neuroevo.core.batches import Batch, n_rows
from neuroevo.data.log import Inputs
from neuroevo.data.rows import Rows
from neuroevo.runtimes.model import StageModel, run_batched
from neuroevo.runtimes.relay import Relay

# A stage counts as close to the fallback while the error of its margin is below this share of the median.
MAX_COMPRESSED_NOISE = 0.2
MAX_INDEPENDENT_NOISE = 1e-3  # the mistakes of an independent model do not look like noise on the fallback


class ScoredRows(NamedTuple):
    """Rows on which the fallback has been run, so that it need not run again for each candidate stage."""

    rows: Rows
    fallback_right: np.ndarray  # [N]
    scores: Tensor | None = None  # the fallback's, [N, classes]

    @classmethod
    def by(cls, fallback: nn.Module | None, rows: Rows) -> "ScoredRows":
        """Run the fallback on the rows, unless they already have its scores."""
        assert fallback is not None
        scores = run_batched(fallback, rows.x) if rows.scores is None else rows.scores
        if getattr(fallback, "spec", None):  # such a kind is always judged by the fallback's own answers
            return cls(rows, np.ones(len(rows), bool), scores)
        return cls(rows, (scores.argmax(1) == rows.y).cpu().numpy(), scores)


class _StageResult(NamedTuple):
    scores: Tensor  # [N, classes]
    margin: Tensor  # [N]; -inf where the stage may not answer


def answers_of(
    cascade: Cascade,
    scored: ScoredRows,
    strictest: Sequence[float] | None = None,
    exact: Collection[int] = (),
) -> Answers:
    """Return what each stage would answer for each row. The cascade's own thresholds are ignored.

    Args:
        cascade: the stages to run.
        scored: the rows.
        strictest: the highest thresholds that will be tried, if they are known. A stage then skips the rows
            that an earlier stage is sure to answer.
        exact: the positions of stages that are known to give the fallback's scores. They are not run.
    """
    rows = scored.rows
    stages = list(cascade.stages)
    output = cascade.signature.output
    labels: Any = rows.y.cpu()
    fallback_scores: Any = None if scored.scores is None else scored.scores.cpu()
    if cascade.signature.spec:
        labels = output.decode(fallback_scores)
    lost = None if rows.holds is None else np.zeros((len(stages), *rows.holds.shape), bool)
    margins = np.full((len(stages), len(labels)), -np.inf, np.float32)
    right = np.zeros(margins.shape, bool)
    noise: list[float | None] = [None] * len(stages)
    unanswered = np.arange(len(labels))
    pending: list[_StageResult] = []  # one pass through a chain gives the results of several stages
    for number, stage in enumerate(stages):
        if not pending:
            seen = unanswered
            if not len(seen):
                break
            x = rows.x if len(seen) == len(labels) else rows.x[seen]
            if number in exact and fallback_scores is not None:
                pending = _with_margins(cascade, stages[number:], x, [fallback_scores[seen]])
            elif stage.model is not None:
                pending = _with_margins(
                    cascade, stages[number:], x, _chain_scores(cascade, stages[number:], x)
                )
            else:
                pending = [_run_alone(cascade, stage, x)]
        scores, margins[number, seen] = pending.pop(0)
        found = output.decode(scores)
        right[number, seen] = ~output.differ(found, labels[seen]).numpy()
        if lost is not None and rows.holds is not None and (kept := output.classes_in(found)) is not None:
            lost[number][:, seen] = rows.holds[:, seen] & ~kept.numpy().T
        if fallback_scores is not None and output.has_margin:
            errors = output.confidence_error(scores, fallback_scores[seen]).numpy()
            noise[number] = noise_of(stage, errors, margins[number, seen])
        if strictest is not None:
            unanswered = unanswered[margins[number, unanswered].astype(np.float64) < strictest[number]]
    classes = rows.y.cpu().numpy() if rows.holds is None else rows.holds
    return Answers(
        margins, right, scored.fallback_right, classes, rows.independent, noise, rows.evidence, lost
    )


def _run_alone(cascade: Cascade, stage: Stage, x: Inputs) -> _StageResult:
    """Run a stage as the only one of a cascade, with a threshold that lets it answer everything."""
    specs = [stage.plan._replace(threshold=-math.inf)]
    found = predict_batched(Cascade(cascade.signature, cascade.guard, cascade.members, specs), x)
    return _StageResult(found.scores, torch.where(found.answered, found.margin, -torch.inf))


def _chain_scores(cascade: Cascade, stages: Sequence[Stage], x: Inputs) -> list[Tensor]:
    """Return the scores of the first stage, and of the next ones that continue from its hidden state."""
    first, *later = (stage.model for stage in stages)
    assert first is not None
    chain: list[StageModel] = [*first.before, first]
    for model in later:
        if model is None or model.before != tuple(chain):
            break
        chain.append(model)

    def run(batch: Batch) -> Tensor:
        relay = Relay(cascade.signature.for_stages(batch))
        rows = np.arange(n_rows(batch))
        outputs = (torch.as_tensor(relay.scores(model, rows)).cpu() for model in chain)
        return torch.stack([cascade.signature.output.of_stage(own, batch) for own in outputs], -1)

    return list(run_batched(run, x).unbind(-1)[len(first.before) :])


def _with_margins(
    cascade: Cascade, stages: Sequence[Stage], x: Inputs, all_scores: list[Tensor]
) -> list[_StageResult]:
    """Add the margins to the scores of the first few `stages`."""
    output = cascade.signature.output
    inside = run_batched(cascade.admits, x).cpu()
    results = []
    for stage, scores in zip(stages, all_scores, strict=False):
        accepted = output.accepts(scores, -math.inf, stage.plan.min_margin)
        may_answer = inside if accepted is None else inside & accepted
        results.append(_StageResult(scores, torch.where(may_answer, output.confidence(scores), -torch.inf)))
    return results


def noise_of(stage: Stage, errors: np.ndarray, margins: np.ndarray) -> float | None:
    """Return the mean error of the stage's margin, or None if the stage is not close to the fallback.

    It is measured on the less confident half of the rows, because only there can it change an answer.
    """
    answerable = margins > 0
    if not answerable.any():
        return None
    median = np.median(margins[answerable])
    close = answerable & (margins <= median)
    noise = float(np.abs(errors[close]).mean())
    limit = MAX_INDEPENDENT_NOISE if stage.plan.origin == Origin.INDEPENDENT else MAX_COMPRESSED_NOISE
    return noise if noise <= limit * median else None
