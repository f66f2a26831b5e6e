"""What a run's stages are expected to cost at its budget, whichever calibration rows it had drawn.

python benchmarks/ruler.py RUN_DIR... --set task=mnist data_dir=DATA_DIR max_added_error=0.0017

Give one run for each seed, and the settings that decide their rows and budget. The stages and their list of
thresholds come from the training and validation rows alone. So the calibration and test rows are pooled, many
calibration sets are drawn from them, and the modelled times of the settings that they certify are averaged.
Bounds on rare classes are left out. The ruler's own error is its spread over resamplings of the pooled rows.
It is for judging a finished method: what is tuned by it needs other rows.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from common import configured, parser_for

import neuroevo
from neuroevo.cascade import risk
from neuroevo.cascade.answers import ScoredRows, answers_of
from neuroevo.cascade.assemble import Components
from neuroevo.cascade.routing import route
from neuroevo.pipeline.answers import with_classes_of, with_scores
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.splitting import splitter_for
from neuroevo.pipeline.stages import certifier_of

CALIBRATIONS, RESAMPLINGS = 200, 30


def measured(folder: Path, context: Context) -> dict[str, float]:
    saved = neuroevo.load(folder, trust_code=True)
    if context.settings.max_disagreement and context.settings.fallback.is_own:
        context = with_classes_of(saved.fallback, context)
    context = with_scores(context, saved.fallback, saved.fallback_macs)
    parts = Components(saved.signature, saved.guard, saved.members, saved.fallback, saved.fallback_macs)
    certifier, plans = certifier_of(context, parts), [stage.plan for stage in saved.stages]
    choice, test = certifier.choose(plans)
    cascade, unseen = (
        parts.cascade([plans[one] for one in choice.stages]),
        (context.splits.calibration, context.splits.test),
    )
    found = [answers_of(cascade, ScoredRows.by(saved.fallback, rows)) for rows in unseen]
    answers = found[0]._replace(
        **{name: np.concatenate([getattr(one, name) for one in found], -1) for name in found[0]._fields[:4]}
    )
    harmed, rescued = np.array([answers.changes(one) for one in choice.settings], np.float32).swapaxes(0, 1)

    def microseconds(cascade: neuroevo.Cascade, stage: np.ndarray) -> float:
        return 1e6 * context.cost.seconds(cascade, stage)[0] / context.cost.batch_size

    # The first is the fallback alone, for a calibration set on which no setting passes.
    thresholds = [np.full(len(cascade.stages), np.inf), *choice.settings]
    costs = np.array([microseconds(cascade, route(answers.margin, one)) for one in thresholds])
    n, pooled, rng = len(unseen[0]), harmed.shape[1], np.random.default_rng(0)
    arguments, even = (
        (n, certifier.budget.max_added_error, certifier.budget.delta),
        np.full(pooled, 1 / pooled),
    )

    def drawn(shares: np.ndarray) -> np.ndarray:
        counts = rng.multinomial(n, shares, CALIBRATIONS).T.astype(np.float32)
        harms, rescues = (harmed @ counts).astype(int), rescued @ counts
        passes = (
            risk.net_test(harms, rescues, *arguments) if test == "net" else risk.harm_test(harms, *arguments)
        )
        return costs[np.logical_and.accumulate(passes).sum(0)]

    own, others = (
        drawn(even),
        [drawn(rng.multinomial(pooled, even) / pooled).mean() for _ in range(RESAMPLINGS)],
    )
    return {
        "as certified, µs a row": microseconds(
            saved, pd.read_csv(folder / "test_results.csv")["stage"].to_numpy()
        ),
        "expected, µs a row": own.mean(),
        "one calibration's spread, %": 100 * np.log(own).std(),
        "the ruler's error, %": 100 * np.log(others).std(),
    }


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
