"""`neuroevo run`."""

import os
import sys
from pathlib import Path
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from rich.console import Console

from neuroevo import pipeline
from neuroevo.cli import summary
from neuroevo.cli.config import (
    CONFIG_MODULE,
    CONFIG_NAME,
    composed,
    plain_errors,
    quoted,
    settings_of,
    task_of,
)
from neuroevo.progress import Progress
from neuroevo.runs.folder import claimed, new_folder, write_run

CERTIFYING_KEYS = ("max_added_error", "max_class_loss", "confidence", "max_stages", "split.calibration")


def main(arguments: list[str]) -> None:
    flags = {argument for argument in arguments if argument.startswith("-")}
    if not flags:
        run(composed(arguments), arguments)
        return
    # Sweeps and Hydra's other flags go through its own entry point. That reads the process's arguments,
    # and raises its errors only if the environment says so.
    sweep = bool(flags & {"-m", "--multirun"})
    if sweep and not any(argument.startswith("run_dir=") for argument in arguments):
        arguments = [*arguments, f"run_dir={new_folder('sweep')}"]
    with (
        mock.patch.object(sys, "argv", ["neuroevo run", *quoted(arguments, sweep)]),
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        plain_errors(),
    ):
        hydra.main(f"pkg://{CONFIG_MODULE}", CONFIG_NAME, version_base="1.3")(_job)()


def _job(config: DictConfig) -> None:
    job = HydraConfig.get()
    if "num" in job.job:
        config.run_dir = str(Path(job.sweep.dir, job.sweep.subdir))
    run(config, job.overrides.task)


def run(config: DictConfig, overrides: list[str]) -> None:
    settings, console, progress = settings_of(config), Console(), Progress(Console(stderr=True))
    settings.torch_device()
    if not settings.certified:
        for key in sorted({override.partition("=")[0] for override in overrides} & set(CERTIFYING_KEYS)):
            progress.say(f"Note: {key} has no effect, as this run certifies nothing.")

    task = task_of(config)
    for note in task.notes:
        progress.say(f"Note: {note}")
    folder = Path(settings.run_dir).expanduser() if settings.run_dir else new_folder(task.name)
    with claimed(folder):
        result = pipeline.run(task, settings, progress)
        write_run(folder, result, OmegaConf.to_yaml(config, resolve=True))
    summary.show(result.report, console)
    console.print(f"Saved in {folder}", markup=False, highlight=False, soft_wrap=True)
