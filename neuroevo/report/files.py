"""Writing the files of a finished run. report.json is written last, and marks the run as finished."""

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
