"""The one table of all a sweep's jobs, for the terminal and as a CSV file."""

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
from neuroevo.report.reading import has_copies, served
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
CONTROL_FIGURES = ("mean_return", "solved", "environment_steps", "edges")
CAVEAT = (
    "A guarantee holds for each run alone, and does not cover picking the best of them. "
    "Choosing by test figures also makes those figures optimistic."
)


def save_and_show(root: Path, jobs: Sequence[SweepJob], console: Console) -> int:
    """The number of jobs that the table does not show as finished."""
    rows = [_row(job) for job in jobs]
    console.print("", _table(jobs, rows), "")
    for note in _notes(jobs, rows):
        console.print(Text(printable(note)))
    write_whole(root / TABLE, _csv(rows))
    for line in _places(root, jobs, rows):
        console.print(Text(printable(line)), soft_wrap=True)
    return sum(row["status"] != "finished" for row in rows)


def _row(job: SweepJob) -> Row:
    row = {"job": job.number, **job.swept, "status": job.status, "cause": job.cause} | dict.fromkeys(FIGURES)
    if row["status"] == "finished":
        try:
            row |= _figures(json.loads((job.folder / REPORT).read_bytes()))
        except (OSError, ValueError, KeyError, TypeError):
            row |= {"status": "failed", "cause": f"Its {REPORT} is damaged. Delete its folder to redo it."}
    return row | {"shared_machine": job.shared, "folder": str(job.folder)}


def _figures(report: dict[str, Any]) -> Row:
    if is_control(report):
        figures = report["test"] | report["search"] | report["net"]
        return {name: figures[name] for name in CONTROL_FIGURES}
    test, guarantee = report["test"], report["guarantee"] or {}
    own, timing = test["cascade"], served(report) if has_copies(report) else None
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
    writer, columns = csv.writer(file := io.StringIO()), {name: None for row in rows for name in row}
    writer.writerow(map(as_text, columns))
    writer.writerows((as_text(row.get(name)) for name in columns) for row in rows)
    return file.getvalue().encode(errors="backslashreplace")


def _cells(row: Row) -> dict[str, str]:
    """A job's figures on the terminal, by their columns' titles. A cascade shows no error of its own."""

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
        "Error": "" if row["mac_ratio"] else cell("error", lambda error: percent(error) + unanswered),
        "RMSE": cell("rmse", number),
        "Mean\nreturn": cell("mean_return", number),
        "Solved": cell("solved", lambda solved: "yes" if solved else "no"),
        "Steps": cell("environment_steps", count),
        "Edges": cell("edges", count),
    }


def _table(jobs: Sequence[SweepJob], rows: list[Row]) -> Table:
    """Empty columns are left out. Only the settings wrap, so that no figure is ever cut."""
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
        notes.append("In brackets: the share of test rows that got no answer, and count as no error.")
    policies = any("mean_return" in row for row in rows)
    notes.append(
        "Picking the job with the best mean return makes that figure optimistic." if policies else CAVEAT
    )
    if any(_cells(row)["Valid.\nMACs"] for row in rows):
        notes.append("Valid. MACs, the cost per sample expected before calibration, uses no test row.")
    if _to_measure(jobs, rows):
        notes.append(
            "Jobs may have shared a machine, so do not trust the times and energy in their reports. "
            "Measure again when it is idle:"
        )
    return notes


def _to_measure(jobs: Sequence[SweepJob], rows: list[Row]) -> list[Path]:
    both = zip(jobs, rows, strict=True)
    return [job.folder for job, row in both if job.shared and job.finished and "mean_return" not in row]


def _places(root: Path, jobs: Sequence[SweepJob], rows: list[Row]) -> list[str]:
    shared = _to_measure(jobs, rows)
    lines = [f"  neuroevo measure {shlex.quote(f'run_dir={folder}')}" for folder in shared[:1]]
    if all(job.folder == root / str(job.number) for job in jobs):
        lines.append(f"Folders: {root / '<job>'}")
    else:
        lines += [f"Folder of job {job.number}: {job.folder}" for job in jobs]
    return [*lines, f"Table: {root / TABLE}"]
