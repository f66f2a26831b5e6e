"""The files of a finished run. report.json comes last, and marks the run as finished."""

import json
from pathlib import Path

from neuroevo.core.files import write_whole
from neuroevo.report.outcomes import outcomes_csv, workload_of
from neuroevo.report.page.render import render
from neuroevo.report.result import Result
from neuroevo.runs.history import history_files
from neuroevo.runs.sample import SAMPLE, sample_file
from neuroevo.runs.storage import REPORT, model_files


def write_run(folder: Path, result: Result, logger: str) -> None:
    files = model_files(result.cascade, result.rivals)
    if result.keeps_rows:
        files[SAMPLE] = sample_file(workload_of(result.cascade, result.splits, result.outcomes))
    files |= {
        **history_files(result.history, logger),
        "test_results.csv": outcomes_csv(result.outcomes, result.cascade.classes),
        "report.html": render(result).encode(),
        REPORT: json.dumps(result.report, indent=1, allow_nan=False).encode(),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(folder / name, content)
