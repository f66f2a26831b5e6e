"""Writing the files of a finished run. report.json is written last, and marks the run as finished.

The main fields of report.json are:

- `guarantee`: the budget, `confidence`, `calibration_samples`, `certified` or else the `reason`, the `test`
  that was used, the stages that were `dropped`, the `uncovered_classes` that have too few rows for a bound of
  their own, the `runtimes` that scored the calibration rows, and for other kinds than classification the
  clause `differs_when`.
- `test`: `samples`, `added_error`, `mac_ratio` and `disagreement`, with `disagreement_interval` and
  `disagreement_by_class`. Its `cascade` and `fallback` each have an `error` and `macs_per_sample`. Without
  labels, the figures that need them are null, and so is `mac_ratio` if the fallback's MACs are unknown. For
  a regression or an embedding, `distance` has quantiles of how far the answers are off.
- `test.stages`: each stage's `name`, `formula`, `threshold` and `macs`, and its rows that were `correct`,
  `wrong` or `deferred`, and that `agreed` or `differed`. Accuracy counts a deferred row as not wrong, so it
  is always shown with completeness, the share of the rows that were answered.
- `latency`, `operations`, `energy`, `search` and `rivals`: the measurements. `copies`, and `copy_seconds` in
  `latency`, describe the float and int8 models with no cascade. `rival_seconds` is the time of each rival.
- `plans`: for each plan that was searched for, its `trials`, what its `layers` kept, and whether it `serves`.
- `curve`: the same stages under about 60 other thresholds, which have no guarantee.
- `fitted_on`: the number of rows and a Bloom filter of them, by which `recalibrate` recognises them.

Without a fallback, its fields and `guarantee` are null. With `split.folds`, the scores come from the folds'
models, while the nets and the history are those of the saved model. In test_results.csv, `row` replaces the
identifier unless the run keeps rows.
"""

import html
import json
import logging
from pathlib import Path

import pandas as pd

from neuroevo.core.files import write_whole
from neuroevo.report.outcomes import anonymous, outcomes_csv, workload_of
from neuroevo.report.result import ControlResult, Result
from neuroevo.runs.history import history_files
from neuroevo.runs.sample import SAMPLE, sample_file
from neuroevo.runs.storage import REPORT, model_files, policy_files
from neuroevo.runtimes.latency import LATENCY

LOGGER = logging.getLogger("neuroevo.runs.page")  # users configure it by this name
TEST_RESULTS = "test_results.csv"


def write_run(folder: Path, result: Result | ControlResult, logger: str) -> None:
    """Write the model, the test results, the history, the page and the report into `folder`.

    `logger` is the setting of that name: "csv" or "tensorboard".
    """
    files = _cascade_files(result) if isinstance(result, Result) else _policy_files(result)
    files |= {
        **history_files(result.history, logger),
        "report.html": render(result).encode(),
        REPORT: json.dumps(result.report, indent=1, allow_nan=False).encode(),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(folder / name, content)


def _cascade_files(result: Result) -> dict[str, bytes]:
    files = model_files(result.cascade, result.rivals)
    if result.latency and result.latency.entries:
        files[LATENCY] = result.latency.content()
    outcomes = result.outcomes
    if not result.keeps_rows:
        outcomes = anonymous(outcomes, result.splits)
    elif sample := sample_file(workload_of(result.cascade, result.splits, outcomes)):
        files[SAMPLE] = sample
    return files | {TEST_RESULTS: outcomes_csv(outcomes, result.cascade.classes)}


def _policy_files(result: ControlResult) -> dict[str, bytes]:
    episodes = pd.DataFrame(result.episodes).to_csv(index=False)
    return policy_files(result.policy) | {TEST_RESULTS: episodes.encode()}


def render(result: Result | ControlResult) -> str:
    """Return the text of report.html.

    An error in drawing is logged and shown on the page. Raising it would lose a run that has finished
    training.
    """
    try:
        from neuroevo.report.page.document import document  # matplotlib is slow to import

        page = document(result, LOGGER)
    except Exception as error:
        LOGGER.warning("report.html could not be drawn: %r", error)
        page = (
            '<!doctype html><meta charset="utf-8"><title>neuroevo</title>'
            f"<p>This page could not be drawn: {html.escape(repr(error))}. The figures are in report.json."
        )
    return page.encode(errors="replace").decode()  # a file's name need not be valid Unicode
