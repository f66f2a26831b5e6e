"""`neuroevo run`."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from rich.console import Console

from neuroevo import pipeline
from neuroevo.cli.config import (
    CONFIG_MODULE,
    CONFIG_NAME,
    composed,
    plain_errors,
    quoted,
    record_of,
    settings_of,
    task_of,
)
from neuroevo.cli.sweep import check_sweep
from neuroevo.errors import InputError
from neuroevo.progress import Progress
from neuroevo.runs import summary
from neuroevo.runs.folder import claimed, differences, new_folder, write_run
from neuroevo.runs.storage import REPORT

CERTIFYING_KEYS = ("max_added_error", "max_class_loss", "confidence", "max_stages", "split.calibration")


def main(arguments: list[str]) -> None:
    flags = {argument for argument in arguments if argument.startswith("-")}
    if not flags:
        run(composed(arguments), arguments, arguments)
        return
    # Sweeps and Hydra's other flags go through its own entry point. That reads the process's arguments,
    # and raises its errors only if the environment says so.
    sweep = bool(flags & {"-m", "--multirun"})
    if sweep and not any(argument.startswith("run_dir=") for argument in arguments):
        arguments = [*arguments, f"run_dir={new_folder('sweep')}"]
    prepared = quoted(arguments, sweep)
    if flags <= {"-m", "--multirun"}:
        check_sweep([argument for argument in prepared if argument not in flags])

    def job(config: DictConfig) -> None:
        _job(config, arguments)

    with (
        mock.patch.object(sys, "argv", ["neuroevo run", *prepared]),
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        plain_errors(),
    ):
        hydra.main(f"pkg://{CONFIG_MODULE}", CONFIG_NAME, version_base="1.3")(job)()


def _job(config: DictConfig, arguments: list[str]) -> None:
    job: Any = HydraConfig.get()  # a DictConfig, though typed as its schema
    if "num" not in job.job:
        run(config, job.overrides.task, arguments)
        return
    folder = Path(job.sweep.dir, job.sweep.subdir).expanduser()
    config.run_dir = str(folder)
    print(
        f"Job {job.job.num}: {' '.join(one for one in job.overrides.task if not one.startswith('run_dir='))}"
    )
    if (folder / REPORT).exists() and not differences(folder, record_of(config)):
        print(f"{folder} is already finished.")
        return
    try:
        run(config, job.overrides.task, arguments)
    except InputError as error:
        # Hydra goes on to the next job, and raises only the first failure, at the end.
        print(f"Job {job.job.num} failed: {error}", file=sys.stderr)
        raise


def run(config: DictConfig, overrides: list[str], arguments: list[str]) -> None:
    """`overrides` are this job's, and `arguments` the whole command's."""
    settings, console, progress = settings_of(config), Console(), Progress(Console(stderr=True))
    settings.torch_device()
    if not settings.certified:
        for key in sorted({override.partition("=")[0] for override in overrides} & set(CERTIFYING_KEYS)):
            progress.say(f"Note: {key} has no effect, as this run certifies nothing.")

    task = task_of(config)
    for note in task.notes:
        progress.say(f"Note: {note}")
    folder = Path(settings.run_dir).expanduser() if settings.run_dir else new_folder(task.name)
    try:
        with claimed(folder, record_of(config)) as checkpoints:
            write_run(folder, result := pipeline.run(task, settings, progress, checkpoints))
    except (KeyboardInterrupt, SystemExit, OSError):
        again = [*arguments, *([] if settings.run_dir else [f"run_dir={folder}"])]
        progress.say(f"To continue: neuroevo run {shlex.join(again)}")
        raise
    summary.show(result.report, console)
    console.print(f"Saved in {folder}", markup=False, highlight=False, soft_wrap=True)
