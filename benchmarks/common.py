"""What the benchmark scripts share: running the command line, or the same pipeline in this process."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from neuroevo import pipeline
from neuroevo.cli.config import RunConfig, composed, settings_of, task_of
from neuroevo.data.task import Task


def parser_for(doc: str | None, seeds: int | None = None, data: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    if data:
        parser.add_argument("data_dir", type=Path)
    if seeds:
        parser.add_argument("--seeds", type=int, nargs="+", default=list(range(seeds)))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="further overrides")
    return parser


def run_command(overrides: list[str]) -> tuple[dict[str, Any], float, float]:
    """`neuroevo run` in a process of its own: its report, its wall seconds and its peak memory in GB."""
    Path("outputs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="benchmark-", dir="outputs"))
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "neuroevo", "run", *overrides, f"run_dir={folder}"])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    seconds = time.perf_counter() - start
    return json.loads((folder / "report.json").read_text()), seconds, usage.ru_maxrss * 1024 / 1e9


def configured(overrides: list[str]) -> tuple[Task, RunConfig]:
    config = composed(overrides)
    return task_of(config), settings_of(config)


def report_of(overrides: list[str]) -> dict[str, Any]:
    return pipeline.run(*configured(overrides)).report
