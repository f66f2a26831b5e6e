"""The files of a finished run. report.json comes last, and marks the run as finished."""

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

LOGGER = logging.getLogger("neuroevo.runs.page")  # the name that the manual gives
TEST_RESULTS = "test_results.csv"


def write_run(folder: Path, result: Result | ControlResult, logger: str) -> None:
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
    if result.keeps_rows and (
        kept := sample_file(workload_of(result.cascade, result.splits, result.outcomes))
    ):
        files[SAMPLE] = kept
    outcomes = result.outcomes if result.keeps_rows else anonymous(result.outcomes, result.splits)
    return files | {TEST_RESULTS: outcomes_csv(outcomes, result.cascade.classes)}


def _policy_files(result: ControlResult) -> dict[str, bytes]:
    return policy_files(result.policy) | {
        TEST_RESULTS: pd.DataFrame(result.episodes).to_csv(index=False).encode()
    }


def render(result: Result | ControlResult) -> str:
    """A fault in drawing is logged and shown on the page, never raised, as it would lose a trained run."""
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
