"""What a run's stages are expected to cost at its budget, whichever calibration rows it had drawn.

python benchmarks/ruler.py RUN_DIR... --set task=mnist data_dir=DATA_DIR max_added_error=0.0017

Give one run for each seed, and the settings that decide their rows and budget. The stages and their list of
thresholds come from the training and validation rows alone. So the calibration and test rows are pooled, many
calibration sets are drawn from them, and the modelled times of the settings that they certify are averaged.

An added error is the small difference of two counts, and most of its noise is in the labels of a few doubtful
rows. So labels are drawn too, from a softmax of the fallback's and the stages' scores, whose few weights are
fitted to the true labels. Bounds on rare classes are left out. The ruler's own error is its spread over
resamplings of the pooled rows. It is for judging a finished method: what is tuned by it needs other rows.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import configured, parser_for
from scipy import optimize, special

import neuroevo
from neuroevo.cascade import risk
from neuroevo.cascade.answers import ScoredRows, answers_of
from neuroevo.cascade.assemble import Components
from neuroevo.cascade.routing import route
from neuroevo.cascade.stage import StageSpec
from neuroevo.data.rows import Rows
from neuroevo.pipeline.answers import with_classes_of, with_scores
from neuroevo.pipeline.compression import FLOAT
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.splitting import splitter_for
from neuroevo.pipeline.stages import certifier_of
from neuroevo.runtimes.model import run_batched

CALIBRATIONS, RESAMPLINGS = 400, 10
FIGURES = ("expected, µs a row", "one calibration's spread, %", "the ruler's error, %")


def label_chances(scores: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`[N, classes]`, from `[models, N, classes]` scores, by the most likely weight for each model."""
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
    """The first of the `unseen` parts has the size of a calibration set."""
    certifier = certifier_of(context, parts)
    unit = 1e6 / context.cost.batch_size
    alone = unit * context.cost.through(parts.cascade([]), np.zeros(1, int))
    if not plans or not (chosen := certifier.choose(plans))[0].stages:
        return dict(zip(FIGURES, (alone, 0, 0), strict=True))
    choice, test = chosen
    cascade, budget = parts.cascade([plans[one] for one in choice.stages]), certifier.budget
    scored = [ScoredRows.by(parts.fallback, rows) for rows in unseen]
    found = [answers_of(cascade, one, exact=[FLOAT]) for one in scored]
    margins, right, _, labels = (np.concatenate(one, -1) for one in list(zip(*found, strict=True))[:4])

    # The first setting is the fallback alone, for a calibration set on which no other passes.
    routes = np.array([route(margins, one) for one in (np.full(len(margins), np.inf), *choice.settings)])
    costs = np.where(
        [False, *choice.saves], [unit * context.cost.through(cascade, one) for one in routes], alone
    )
    if budget.disagreement:  # class 0 stands for the fallback's answer, which is then the label
        answers, scores = np.r_[~right, np.zeros((1, len(labels)), bool)].astype(int), None
    else:
        by_stage = [torch.cat([run_batched(stage, rows.x) for rows in unseen]) for stage in cascade.stages]
        scores = torch.stack([*by_stage, torch.cat([one.scores for one in scored])]).double().numpy()
        answers = scores.argmax(2)
    given = np.take_along_axis(answers, routes, 0)
    # An outcome is a row that some setting changes, with a label that makes the change a harm or a rescue.
    changed = np.flatnonzero((given != answers[-1]).any(0))
    row, label = np.unique([np.tile(changed, len(answers)), answers[:, changed].ravel()], axis=1)
    correct, kept = given[:, row] == label, answers[-1, row] == label
    harmed, rescued = (kept & ~correct).astype(np.float32), (correct & ~kept).astype(np.float32)
    n, rng = len(unseen[0]), np.random.default_rng(0)

    def drawn(counts: np.ndarray) -> np.ndarray:
        """The cost after each calibration, if the pooled rows had come so many times each."""
        chances = label == 0 if scores is None else label_chances(scores, labels, counts)[row, label]
        shares = chances * counts[row] / len(labels)
        draws = rng.multinomial(n, [*shares, 1 - shares.sum()], CALIBRATIONS).T[:-1].astype(np.float32)
        harms, arguments = (harmed @ draws).astype(int), (n, budget.max_added_error, budget.delta)
        passes = (
            risk.net_test(harms, rescued @ draws, *arguments)
            if test == "net"
            else risk.harm_test(harms, *arguments)
        )
        return costs[np.logical_and.accumulate(passes[1:]).sum(0)]

    own, even = drawn(np.ones(len(labels))), np.full(len(labels), 1 / len(labels))
    others = [drawn(rng.multinomial(len(labels), even).astype(float)).mean() for _ in range(RESAMPLINGS)]
    return dict(zip(FIGURES, (own.mean(), 100 * np.log(own).std(), 100 * np.log(others).std()), strict=True))


def measured(folder: Path, context: Context) -> dict[str, float]:
    saved = neuroevo.load(folder, trust_code=True)
    if context.settings.max_disagreement and context.settings.fallback.is_own:
        context = with_classes_of(saved.fallback, context)
    context = with_scores(context, saved.fallback, saved.fallback_macs)
    parts = Components(saved.signature, saved.guard, saved.members, saved.fallback, saved.fallback_macs)
    stages, unseen = (
        pd.read_csv(folder / "test_results.csv")["stage"],
        (context.splits.calibration, context.splits.test),
    )
    certified = 1e6 * context.cost.through(saved, stages.to_numpy()) / context.cost.batch_size
    return {"as certified, µs a row": certified} | expected(
        context, parts, [one.plan for one in saved.stages], unseen
    )


def main() -> None:
    parser = parser_for(__doc__, data=False)
    parser.add_argument("runs", type=Path, nargs="+")
    arguments = parser.parse_args()
    task, settings = configured([*arguments.set, "device=cpu", "cost=time"])
    context = Context(splitter_for(task, settings).whole(calibrate=True), settings)
    table = pd.DataFrame({folder.name: measured(folder, context) for folder in arguments.runs})
    table["spread over seeds, %"] = 100 * np.log(table[:2]).std(axis=1)
    print(table.round(2).to_string(na_rep=""))


if __name__ == "__main__":
    main()
