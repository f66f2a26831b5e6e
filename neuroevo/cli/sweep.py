"""Checking every job of a sweep before the first one trains."""

from pathlib import Path

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from neuroevo.cli.config import composed_as_is, plain_errors, record_of, settings_of, task_of
from neuroevo.errors import InputError
from neuroevo.runs.folder import differences
from neuroevo.runs.storage import REPORT

SWEEP_RECORD = "multirun.yaml"  # Hydra writes it before any job starts


def check_sweep(overrides: list[str]) -> None:
    """`overrides` are quoted for Hydra, and name a run_dir."""
    with plain_errors():
        parsed = OverridesParser.create().parse_overrides(overrides)
        (jobs,) = BasicSweeper.split_arguments(parsed, max_batch_size=None)
    tasks = set()
    for number, job in enumerate(jobs):
        config = composed_as_is(job)
        settings_of(config).torch_device()
        root = Path(config.run_dir).expanduser()
        if not (root / SWEEP_RECORD).exists() and root.exists() and any(root.iterdir()):
            raise InputError(
                f"{root} holds other files than a sweep's. Set run_dir to a new or empty folder."
            )
        folder = root / str(number)
        if (folder / REPORT).exists() and (changed := differences(folder, record_of(config))):
            raise InputError(f"{folder} holds a finished run in which {changed[0]}. Set another run_dir.")
        if (task := OmegaConf.to_yaml(config.task, resolve=True)) not in tasks:
            tasks.add(task)
            task_of(config)
