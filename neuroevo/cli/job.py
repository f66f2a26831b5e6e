"""One run, from its config to its folder and summary."""

import shlex
from pathlib import Path

from omegaconf import DictConfig
from rich.console import Console

from neuroevo import pipeline
from neuroevo.cli.config import (
    record_of,
    settings_of,
    task_of,
)
from neuroevo.progress import Progress
from neuroevo.runs import summary
from neuroevo.runs.folder import claimed, new_folder, write_run

CERTIFYING_KEYS = ("max_added_error", "max_class_loss", "confidence", "max_stages", "split.calibration")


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
