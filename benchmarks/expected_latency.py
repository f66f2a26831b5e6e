"""Estimate the latency that a run's stages have on average, over the calibration sets that it might draw.

python benchmarks/expected_latency.py RUN_DIR... --set task=mnist data_dir=DATA_DIR max_added_error=0.0017

Give one run for each seed, and the settings that decide their rows and budget. The stages and their list of
thresholds depend only on the training and validation rows. So the calibration and test rows can be pooled.
Many calibration sets are drawn from the pool, and the modelled latencies of their cascades are averaged.

An added error is the small difference of two counts, and most of its noise is in the labels of a few doubtful
rows. So labels are drawn too, from a softmax of the fallback's and the stages' scores, whose few weights are
fitted to the true labels. Bounds on rare classes are left out. The estimate's own error is its spread over
resamplings of the pool. Use it to judge a finished method. A method that is tuned with it needs other rows.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import Overrides, main, show, splits_of
from scipy import optimize, special

import neuroevo
from neuroevo.cascade import risk
from neuroevo.cascade.answers import ScoredRows, answers_of
from neuroevo.cascade.assemble import Components
from neuroevo.cascade.routing import route
from neuroevo.cascade.stage import StageSpec
from neuroevo.compress.fixed_plans import FLOAT
from neuroevo.data.rows import Rows
from neuroevo.pipeline.answers import with_classes_of, with_scores
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.stages import certifier_of
from neuroevo.runtimes.model import run_batched

CALIBRATIONS = 400
RESAMPLINGS = 10
FIGURES = ("expected, µs a row", "one calibration's spread, %", "the estimate's error, %")


def label_chances(scores: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Weigh the `[models, N, classes]` scores to fit the labels. Return `[N, classes]` probabilities."""
    own = scores[:, np.arange(len(labels)), labels] @ counts

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = np.tensordot(weights, scores, 1)
        totals = special.logsumexp(logits, 1, keepdims=True)
        expected = np.tensordot(scores, np.exp(logits - totals) * counts[:, None])
        return totals[:, 0] @ counts - weights @ own, expected - own

    weights = optimize.minimize(loss, np.full(len(scores), 1 / len(scores)), jac=True, method="L-BFGS-B").x
    return special.softmax(np.tensordot(weights, scores, 1), 1)


@torch.no_grad()
def expected(
    context: Context, parts: Components, plans: Sequence[StageSpec], unseen: Sequence[Rows]
) -> dict[str, float]:
    """Return the FIGURES for these stages. The first `unseen` part has the size of a calibration set."""
    certifier = certifier_of(context, parts)
    unit = 1e6 / context.cost.batch_size
    alone = unit * context.cost.through(parts.cascade([]), np.zeros(1, int))
    if not plans or not (chosen := certifier.choose(plans))[0].stages:
        return dict(zip(FIGURES, (alone, 0, 0), strict=True))
    choice, test = chosen
    cascade = parts.cascade([plans[index] for index in choice.stages])
    budget = certifier.budget
    scored = [ScoredRows.by(parts.fallback, rows) for rows in unseen]
    exact = [number for number, stage in enumerate(cascade.stages) if stage.name == FLOAT.name]
    by_part = [answers_of(cascade, part, exact=exact) for part in scored]
    margins, right, labels = (
        np.concatenate([getattr(answers, field) for answers in by_part], -1)
        for field in ("margin", "right", "label")
    )

    # The first setting is the fallback alone, for a calibration set on which no other passes.
    settings = np.full(len(margins), np.inf), *choice.thresholds
    routes = np.array([route(margins, thresholds) for thresholds in settings])
    costs = np.array([unit * context.cost.through(cascade, stages) for stages in routes])
    costs = np.where([False, *choice.saves], costs, alone)
    if budget.disagreement:  # class 0 stands for the fallback's answer, which is then the label
        answers, scores = np.r_[~right, np.zeros((1, len(labels)), bool)].astype(int), None
    else:
        by_stage = [torch.cat([run_batched(stage, rows.x) for rows in unseen]) for stage in cascade.stages]
        scores = torch.stack([*by_stage, torch.cat([part.scores for part in scored])]).double().numpy()
        answers = scores.argmax(2)
    given = np.take_along_axis(answers, routes, 0)
    # An outcome is a row that some setting changes, with a label that makes the change a harm or a rescue.
    changed = np.flatnonzero((given != answers[-1]).any(0))
    row, label = np.unique([np.tile(changed, len(answers)), answers[:, changed].ravel()], axis=1)
    correct = given[:, row] == label
    fallback_correct = answers[-1, row] == label
    harmed = (fallback_correct & ~correct).astype(np.float32)
    rescued = (correct & ~fallback_correct).astype(np.float32)
    n = len(unseen[0])
    rng = np.random.default_rng(0)

    def drawn(counts: np.ndarray) -> np.ndarray:
        """Return the latency after each calibration, if each pooled row had occurred `counts` times."""
        chances = label == 0 if scores is None else label_chances(scores, labels, counts)[row, label]
        shares = chances * counts[row] / len(labels)
        draws = rng.multinomial(n, [*shares, 1 - shares.sum()], CALIBRATIONS).T[:-1].astype(np.float32)
        harms = (harmed @ draws).astype(int)
        if test == "net":
            passes = risk.net_test(harms, rescued @ draws, n, budget.max_added_error, budget.delta)
        else:
            passes = risk.harm_test(harms, n, budget.max_added_error, budget.delta)
        return costs[np.logical_and.accumulate(passes[1:]).sum(0)]

    own = drawn(np.ones(len(labels)))
    even = np.full(len(labels), 1 / len(labels))
    others = [drawn(rng.multinomial(len(labels), even).astype(float)).mean() for _ in range(RESAMPLINGS)]
    return dict(zip(FIGURES, (own.mean(), 100 * np.log(own).std(), 100 * np.log(others).std()), strict=True))


def measured(folder: Path, context: Context) -> dict[str, float]:
    saved = neuroevo.load(folder, trust_code=True)
    if context.settings.max_disagreement and context.settings.fallback.is_own:
        context = with_classes_of(saved.fallback, context)
    context = with_scores(context, saved.fallback, saved.fallback_macs)
    parts = Components(saved.signature, saved.guard, saved.members, saved.fallback, saved.fallback_macs)
    stages = pd.read_csv(folder / "test_results.csv")["stage"].to_numpy()
    certified = 1e6 * context.cost.through(saved, stages) / context.cost.batch_size
    plans = [stage.plan for stage in saved.stages]
    unseen = context.splits.calibration, context.splits.test
    return {"as certified, µs a row": certified} | expected(context, parts, plans, unseen)


def expected_latency(run_dirs: Sequence[Path], *, overrides: Overrides = ()) -> None:
    context = Context(*splits_of([*overrides, "device=cpu", "cost=time"]))
    table = pd.DataFrame({folder.name: measured(folder, context) for folder in run_dirs})
    table["spread over seeds, %"] = 100 * np.log(table[:2]).std(axis=1)
    show("By run", table)


if __name__ == "__main__":
    main(expected_latency)
