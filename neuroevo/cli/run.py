"""`neuroevo run`: start one job, or a sweep of jobs."""

from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from neuroevo.cli import sweep
from neuroevo.cli.config import composed
from neuroevo.cli.flags import call_hydra, is_sweep_flag, split_flags
from neuroevo.cli.job import run
from neuroevo.cli.overrides import quoted
from neuroevo.core.errors import InputError


def main(arguments: list[str]) -> None:
    """Run the command with these arguments, which are overrides and Hydra's flags."""
    flags, overrides = split_flags(arguments)
    if any(map(is_sweep_flag, arguments)):
        sweep.main(arguments)
    elif not flags:
        _refuse_launcher(overrides)
        run(composed(arguments), arguments, arguments)
    else:

        def job(config: DictConfig) -> None:
            hydra: Any = HydraConfig.get()  # it is a DictConfig, although its type says HydraConf
            _refuse_launcher(overrides)
            if hydra.sweeper.get("params"):
                raise InputError("hydra.sweeper.params describes a sweep. Add -m.")
            run(config, hydra.overrides.task, arguments)

        call_hydra(flags, quoted([*flags, *overrides])[len(flags) :], job)


def _refuse_launcher(overrides: list[str]) -> None:
    """Refuse a launcher without `-m`. Hydra would ignore it, and train on a cluster's login node."""
    for override in overrides:
        if override.startswith("hydra/launcher=") and override != "hydra/launcher=basic":
            raise InputError(f"{override} starts the jobs of a sweep. Add -m, even for one job.")
