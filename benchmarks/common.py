"""The harness of all benchmarks: arguments, running neuroevo, timing and printing."""

import argparse
import inspect
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import pandas as pd
import torch
from torchvision.datasets import MNIST

from neuroevo.data.splits import Splits
from neuroevo.data.task import Task
from neuroevo.pipeline.settings import Settings
from neuroevo.pipeline.splitting import splitter_for

Seeds = Sequence[int]
Overrides = Sequence[str]  # of `neuroevo run`, as KEY=VALUE
Work = Callable[[], object]


def main(*studies: Callable[..., None]) -> None:
    """Run the study that the command line names. A script with only one study needs no name.

    A study's positional parameters become positional arguments, and its keyword-only parameters become
    options. The option for `overrides` is `--set`. The docstrings are the help.
    """
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__, formatter_class=layout)
    commands = parser.add_subparsers(required=True) if len(studies) > 1 else None
    for study in studies:
        command = parser
        if commands:
            name = study.__name__.replace("_", "-")
            description = inspect.getdoc(study)
            summary = description.splitlines()[0]
            command = commands.add_parser(name, help=summary, description=description, formatter_class=layout)
        command.set_defaults(study=study)
        for parameter in inspect.signature(study).parameters.values():
            _add_argument(command, parameter)
    arguments = vars(parser.parse_args())
    arguments.pop("study")(**arguments)


def _add_argument(parser: argparse.ArgumentParser, parameter: inspect.Parameter) -> None:
    name = parameter.name
    kind = parameter.annotation
    options: dict[str, Any] = {}
    if parameter.kind is parameter.KEYWORD_ONLY:
        options = {"dest": name, "default": parameter.default, "help": "default: %(default)s"}
        name = "--set" if name == "overrides" else f"--{name.replace('_', '-')}"
    if get_origin(kind) is Sequence:
        options["nargs"] = "*" if options else "+"
        (kind,) = get_args(kind)
    if kind is bool:
        options["action"] = "store_true"
    elif get_origin(kind) is Literal:
        options["choices"] = get_args(kind)
    else:
        options["type"] = (get_args(kind) or [kind])[0]  # the X of `X | None`
    parser.add_argument(name, **options)


def run_command(overrides: Overrides, folder: Path | None = None) -> tuple[dict[str, Any], float, float]:
    """Call `neuroevo run` in a new process. Return its report, its wall seconds and its peak memory in GB."""
    Path("outputs").mkdir(exist_ok=True)
    folder = folder or Path(tempfile.mkdtemp(prefix="benchmark-", dir="outputs"))
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "neuroevo", "run", *overrides, f"run_dir={folder}"])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    seconds = time.perf_counter() - start
    return json.loads((folder / "report.json").read_text()), seconds, usage.ru_maxrss * 1024 / 1e9


def configured(overrides: Overrides) -> tuple[Task, Settings]:
    """Return the task and the settings that `neuroevo run` would use with these overrides."""
    from neuroevo.cli.config import composed, settings_of, task_of  # the other benchmarks need no Hydra

    config = composed(list(overrides))
    return task_of(config), settings_of(config)


def splits_of(overrides: Overrides) -> tuple[Splits, Settings]:
    """Return the four parts of the data, and the settings, of a cascade run with these overrides."""
    task, settings = configured(overrides)
    return splitter_for(task, settings).whole(calibrate=True), settings


def mnist_test_images(data_dir: Path) -> torch.Tensor:
    """Return MNIST's test images as `[10000, 1, 28, 28]`, with values from 0 to 1."""
    return MNIST(data_dir, train=False).data[:, None] / 255


def stopwatch(work: Work, cpu_time: bool = False, calls: int = 1) -> float:
    """Return the mean seconds of `calls` calls of `work`, including what they left running on a GPU."""
    clock = time.process_time if cpu_time else time.perf_counter
    start = clock()
    for _ in range(calls):
        work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (clock() - start) / calls


def seconds_per_batch(run: Callable[[Any], object], batches: Sequence[Any], cpu_time: bool = False) -> float:
    """Return the mean seconds of `run(batch)` in one pass over the batches."""

    def one_pass() -> None:
        for batch in batches:
            run(batch)

    return stopwatch(one_pass, cpu_time) / len(batches)


def take_turns(arms: Mapping[str, Any], measure: Callable[[Any], float], rounds: int) -> pd.DataFrame:
    """Measure the arms in turn, so that a slow spell of the machine affects all of them.

    The result has a row for each round and a column for each arm.
    """
    return pd.DataFrame([{name: measure(arm) for name, arm in arms.items()} for _ in range(rounds)])


def medians(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Return the median of each cell over tables that have the same rows and columns."""
    joined = pd.concat(tables)
    return joined.groupby(level=list(range(joined.index.nlevels)), sort=False).median()


def show(title: str, table: pd.DataFrame | Mapping[Any, Any], decimals: int = 2) -> None:
    """Print a table, which may be given as `{row name: {column name: value}}`."""
    if isinstance(table, Mapping):
        table = pd.DataFrame(list(table.values()), index=pd.Index(list(table)))
    print(f"\n## {title}\n{table.round(decimals).to_string(na_rep='')}", flush=True)
