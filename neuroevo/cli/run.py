"""`neuroevo run`."""

import os
import re
import sys
from pathlib import Path
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from rich.console import Console

from neuroevo import pipeline
from neuroevo.cli import summary
from neuroevo.cli.config import (
    CONFIG_MODULE,
    CONFIG_NAME,
    RunConfig,
    plain_errors,
    quoted,
    settings_of,
    task_of,
)
from neuroevo.progress import Progress
from neuroevo.runs.folder import claimed, new_folder, write_run

FALLBACK_ONLY = ("max_added_error", "max_class_loss", "confidence", "max_stages", "split.calibration")


def main(arguments: list[str]) -> None:
    sweep = bool({"-m", "--multirun"} & set(arguments))
    arguments = quoted(arguments, sweep)
    if sweep:
        given = [argument for argument in arguments if argument.startswith("run_dir=")]
        if not given:
            arguments += quoted([f"run_dir={new_folder('sweep')}"])
    # Hydra reads its arguments from the process, and raises its errors only if told to by the environment.
    with (
        mock.patch.object(sys, "argv", ["neuroevo run", *arguments]),
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        plain_errors(),
    ):
        hydra.main(f"pkg://{CONFIG_MODULE}", CONFIG_NAME, version_base="1.3")(job)()


def job(config: DictConfig) -> None:
    settings, hydra_config, console = settings_of(config), HydraConfig.get(), Console()
    settings.torch_device()
    progress = Progress(Console(stderr=True))
    for key in _idle_keys(settings, hydra_config.overrides.task):
        progress.say(f"Note: {key} has no effect without a fallback to certify against.")

    if hydra_config.mode == RunMode.MULTIRUN:
        folder = Path(hydra_config.sweep.dir, hydra_config.sweep.subdir)
    elif settings.run_dir:
        folder = Path(settings.run_dir)
    else:
        folder = new_folder(re.sub(r"\W", "_", hydra_config.runtime.choices.task))
    with claimed(folder := folder.expanduser()):
        task = task_of(config)
        for note in task.notes:
            progress.say(f"Note: {note}")
        result = pipeline.run(task, settings, progress)
        write_run(folder, result, OmegaConf.to_yaml(config, resolve=True))
    summary.show(result.report, console)
    console.print(f"Saved in {folder}", markup=False, highlight=False, soft_wrap=True)


def _idle_keys(settings: RunConfig, overrides: list[str]) -> list[str]:
    typed = {override.partition("=")[0].lstrip("+") for override in overrides}
    return [] if settings.certified else sorted(typed & set(FALLBACK_ONLY))
