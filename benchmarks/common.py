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

import yaml

from neuroevo.cli.config import RunConfig, composed, settings_of, task_of
from neuroevo.data.task import Task
from neuroevo.pipeline import flow

KEYS = ("seed", "max_added_error", "max_class_loss", "confidence", "max_stages")
GROUPS = ("split", "augment", "pooling")


def parser_for(doc: str | None, seeds: int | None = None, data: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    if data:
        parser.add_argument("data_dir", type=Path)
    if seeds:
        parser.add_argument("--seeds", type=int, nargs="+", default=list(range(seeds)))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="further overrides")
    return parser


def run_command(overrides: list[str], folder: Path | None = None) -> tuple[dict[str, Any], float, float]:
    """`neuroevo run` in a process of its own: its report, its wall seconds and its peak memory in GB."""
    Path("outputs").mkdir(exist_ok=True)
    folder = folder or Path(tempfile.mkdtemp(prefix="benchmark-", dir="outputs"))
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


def settings_of_run(run_dir: Path) -> list[str]:
    """Overrides that take over a finished run's built-in task, fallback, seed, budget and splits."""
    report = json.loads((run_dir / "report.json").read_bytes())
    task = report["task"]["name"]
    if not (run_dir / "config.yaml").exists():
        budget = report["guarantee"]["max_added_error"]
        return [f"task={task}", f"fallback.reuse={run_dir}", f"max_added_error={budget}"]
    config = yaml.safe_load((run_dir / "config.yaml").read_bytes())
    values = {key: config[key] for key in KEYS}
    values |= {f"{group}.{key}": value for group in GROUPS for key, value in config[group].items()}
    values |= {f"serve.{key}": value for key, value in config.get("serve", {}).items()}
    fallback = [f"fallback.kind={config['fallback']['kind']}", f"fallback.reuse={run_dir}"]
    return [f"task={task}", *fallback, *(f"{key}={json.dumps(value)}" for key, value in values.items())]


def report_of(overrides: list[str]) -> dict[str, Any]:
    return flow.run(*configured(overrides)).report
