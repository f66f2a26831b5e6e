"""The table of all jobs of a sweep, for the terminal and as a CSV file.

A job's row has its swept settings, its folder and its `status`: `finished`, `unfinished`, or `failed` with a
`cause`. A cascade has `certified`, `added_error` or `disagreement`, `mac_ratio`, `validation_macs` and, if it
has compressed models, the measured `speedup`. A model on its own has `error`, `deferred_share` or `rmse`. A
policy has `mean_return`, `solved`, `environment_steps` and `edges`, or for a module `parameters`.
"""

import csv
import io
import json
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from neuroevo.core.files import as_text, write_whole
from neuroevo.report.control import is_control
from neuroevo.report.formats import count, number, percent, times
from neuroevo.report.reading import is_judged_by_time, served
from neuroevo.runs.storage import REPORT
from neuroevo.runs.sweep_folder import TABLE, SweepJob, printable

Row = dict[str, Any]

FIGURES = (
    "certified",
    "added_error",
    "mac_ratio",
    "validation_macs",
    "error",
    "deferred_share",
    "rmse",
    "disagreement",
    "speedup",
)
CONTROL_FIGURES = ("mean_return", "solved", "environment_steps")
CAVEAT = (
    "A guarantee holds for each run alone, and does not cover picking the best of them. "
    "Choosing by test figures also makes those figures optimistic."
)
CONTROL_CAVEAT = "Picking the job with the best mean return makes that figure optimistic."


def save_and_show(root: Path, jobs: Sequence[SweepJob], console: Console) -> int:
    """Print the table, and save it in the sweep's folder `root`. Return the number of jobs not finished."""
    rows = [_row(job) for job in jobs]
    console.print("", _table(jobs, rows), "")
    for note in _notes(jobs, rows):
        console.print(Text(printable(note)))
    write_whole(root / TABLE, _csv(rows))
    for line in _closing_lines(root, jobs, rows):
        console.print(Text(printable(line)), soft_wrap=True)
    return sum(row["status"] != "finished" for row in rows)


def _row(job: SweepJob) -> Row:
    """Return the job's row of the CSV file."""
    row = {"job": job.number, **job.swept, "status": job.status, "cause": job.cause} | dict.fromkeys(FIGURES)
    if row["status"] == "finished":
        try:
            row |= _figures(json.loads((job.folder / REPORT).read_bytes()))
        except (OSError, ValueError, KeyError, TypeError):
            row |= {"status": "failed", "cause": f"Its {REPORT} is damaged. Delete its folder to rerun it."}
    return row | {"shared_machine": job.shared, "folder": str(job.folder)}


def _figures(report: dict[str, Any]) -> Row:
    """Return the figures of one run's report, by their names in the CSV file."""
    if is_control(report):
        figures = report["test"] | report["search"] | report["net"]
        size = "parameters" if "parameters" in figures else "edges"
        return {name: figures[name] for name in (*CONTROL_FIGURES, size)}
    test = report["test"]
    guarantee = report["guarantee"] or {}
    own = test["cascade"]
    timing = served(report) if is_judged_by_time(report) else None
    return {
        "certified": guarantee.get("certified"),
        "added_error": test["added_error"],
        "mac_ratio": test["mac_ratio"],
        "validation_macs": guarantee.get("validation_macs") if guarantee.get("certified") else None,
        "error" if report["task"]["classes"] else "rmse": own["error"],
        "deferred_share": own["deferred"] / test["samples"],
        "disagreement": test["disagreement"] if guarantee.get("max_disagreement") else None,
        "speedup": timing and timing["fallback_seconds"] / timing["cascade_seconds"],
    }


def _csv(rows: list[Row]) -> bytes:
    columns = dict.fromkeys(name for row in rows for name in row)
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(map(as_text, columns))
    writer.writerows((as_text(row.get(name)) for name in columns) for row in rows)
    return file.getvalue().encode(errors="backslashreplace")


def _cells(row: Row) -> dict[str, str]:
    """Return a job's figures for the terminal, by column title. A cascade shows only its added error."""

    def cell(name: str, write: Callable[[Any], str]) -> str:
        return "" if row.get(name) is None else write(row[name])

    unanswered = f"\n({percent(row['deferred_share'], 1)})" if row["deferred_share"] else ""
    return {
        "Certified": cell("certified", lambda certified: "yes" if certified else "no"),
        "Differs": cell("disagreement", percent),
        "Added\nerror": cell("added_error", "{:+.2%}".format),
        "Times\nfaster": cell("speedup", times),
        "MAC\nratio": "" if row["speedup"] else cell("mac_ratio", times),
        "Valid.\nMACs": "" if row["speedup"] else cell("validation_macs", count),
        "Error": ""
        if row["mac_ratio"] or row["speedup"]
        else cell("error", lambda error: percent(error) + unanswered),
        "RMSE": cell("rmse", number),
        "Mean\nreturn": cell("mean_return", number),
        "Solved": cell("solved", lambda solved: "yes" if solved else "no"),
        "Steps": cell("environment_steps", count),
        "Edges": cell("edges", count),
        "Parameters": cell("parameters", count),
    }


def _table(jobs: Sequence[SweepJob], rows: list[Row]) -> Table:
    """Build the terminal's table without its empty columns. Only the settings wrap, so no figure is cut."""
    shown = list(map(_cells, rows))
    figures = {title: cells for title in shown[0] if any(cells := [row[title] for row in shown])}
    gap = 1 if len(figures) <= 4 else 0
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, gap, 0, 0))
    table.add_column("Job", justify="right", no_wrap=True)
    table.add_column("Settings", overflow="fold")
    table.add_column("Status", no_wrap=True)
    for title in figures:
        table.add_column(title, justify="right", no_wrap=True)
    for job, row, *cells in zip(jobs, rows, *figures.values(), strict=True):
        table.add_row(*map(Text, (str(job.number), " ".join(job.settings), row["status"], *cells)))
    return table


def _notes(jobs: Sequence[SweepJob], rows: list[Row]) -> list[str]:
    notes = [f"Job {row['job']} failed: {row['cause']}" for row in rows if row["cause"]]
    if any("(" in _cells(row)["Error"] for row in rows):
        notes.append("In brackets is the share of test rows that got no answer. They do not count as errors.")
    notes.append(CONTROL_CAVEAT if any("mean_return" in row for row in rows) else CAVEAT)
    if any(_cells(row)["Valid.\nMACs"] for row in rows):
        notes.append("Valid. MACs is the expected cost per sample on the validation rows, not the test rows.")
    if _to_measure(jobs, rows):
        notes.append(
            "Jobs may have shared a machine, so do not trust the times and energy in their reports. "
            "Measure again when it is idle:"
        )
    return notes


def _to_measure(jobs: Sequence[SweepJob], rows: list[Row]) -> list[Path]:
    """Return the folders of the finished jobs whose timings may have been disturbed by other jobs."""
    both = zip(jobs, rows, strict=True)
    return [job.folder for job, row in both if job.shared and job.finished and "mean_return" not in row]


def _closing_lines(root: Path, jobs: Sequence[SweepJob], rows: list[Row]) -> list[str]:
    """Return the lines that say how to measure again, and where the results are."""
    shared = _to_measure(jobs, rows)
    lines = [f"  neuroevo measure {shlex.quote(f'run_dir={folder}')}" for folder in shared[:1]]
    if all(job.folder == root / str(job.number) for job in jobs):
        lines.append(f"Folders: {root / '<job>'}")
    else:
        lines += [f"Folder of job {job.number}: {job.folder}" for job in jobs]
    return [*lines, f"Table: {root / TABLE}"]
