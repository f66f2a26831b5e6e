"""`neuroevo run`."""

import os
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from neuroevo.cli.config import (
    CONFIG_MODULE,
    CONFIG_NAME,
    composed,
    plain_errors,
    quoted,
    record_of,
)
from neuroevo.cli.job import run
from neuroevo.cli.sweep import check_sweep
from neuroevo.errors import InputError
from neuroevo.runs.folder import differences, new_folder
from neuroevo.runs.storage import REPORT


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
