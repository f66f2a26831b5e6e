"""`neuroevo run`."""

from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from neuroevo.cli import sweep
from neuroevo.cli.config import composed, quoted
from neuroevo.cli.flags import means_sweep, separated, through_hydra
from neuroevo.cli.job import run
from neuroevo.core.errors import InputError


def main(arguments: list[str]) -> None:
    flags, overrides = separated(arguments)
    if any(map(means_sweep, arguments)):
        sweep.main(arguments)
    elif not flags:
        _refuse_launcher(overrides)
        run(composed(arguments), arguments, arguments)
    else:

        def job(config: DictConfig) -> None:
            hydra: Any = HydraConfig.get()  # a DictConfig, though typed as its schema
            _refuse_launcher(overrides)
            if hydra.sweeper.get("params"):
                raise InputError("hydra.sweeper.params describes a sweep. Add -m.")
            run(config, hydra.overrides.task, arguments)

        through_hydra(flags, quoted([*flags, *overrides])[len(flags) :], job)


def _refuse_launcher(overrides: list[str]) -> None:
    """Hydra would ignore it, and train on the login node."""
    for override in overrides:
        if override.startswith("hydra/launcher=") and override != "hydra/launcher=basic":
            raise InputError(f"{override} starts the jobs of a sweep. Add -m, even for one job.")
