"""Calling Hydra's own entry point, for the flags that only it understands, such as `--cfg`."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf

from neuroevo.cli.config import CONFIG_NAME, plain_errors
from neuroevo.cli.overrides import CONFIG_DIR_FLAGS, CONFIG_MODULE

# Hydra's flags: those that say where configs are found, and all those that take a value.
SEARCH_FLAGS = (*CONFIG_DIR_FLAGS, "--config-name", "-cn", "--config-path", "-cp")
WITH_VALUE = (*SEARCH_FLAGS, "--cfg", "-c", "--package", "-p", "--experimental-rerun")
WITH_OPTIONAL_VALUE = ("--info", "-i")
LAUNCHER_GROUP = "hydra/launcher"
# The launchers' own defaults are too small for a real run.
LAUNCHER_DEFAULTS: dict[str, dict[str, Any]] = {
    "joblib": {"batch_size": "1"},  # otherwise, after quick failures, it queues several runs on one worker
    "submitit_local": {"timeout_min": 1440},
    "submitit_slurm": {"timeout_min": 120, "cpus_per_task": 4, "mem_gb": 16, "max_num_timeout": 5},
}


def is_sweep_flag(argument: str) -> bool:
    """Return whether the argument asks for a sweep, as `-m` does."""
    abbreviated = len(argument) > 2 and "--multirun".startswith(argument)
    return abbreviated or argument in ("-m", "hydra.mode=MULTIRUN")


def split_flags(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split the arguments into the flags, each followed by its value, and the overrides."""
    flags: list[str] = []
    overrides = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if before in WITH_VALUE or (before in WITH_OPTIONAL_VALUE and "=" not in argument):
            flags.append(argument)
        elif argument.startswith("-"):
            flags += argument.split("=", 1)
        else:
            overrides.append(argument)
    return flags, overrides


def call_hydra(flags: list[str], overrides: list[str], job: Callable[[DictConfig], None]) -> None:
    """Call `job` with the config that Hydra composes, unless a flag only prints something.

    `overrides` must come from `quoted`.
    """
    set_launcher_defaults()
    # The entry point reads the process's arguments, and raises its errors only if the environment says so.
    original = sys.argv
    sys.argv = ["neuroevo run", "hydra.mode=RUN", *overrides, *flags]
    try:
        with environment({"HYDRA_FULL_ERROR": "1"}), plain_errors():
            hydra.main(f"pkg://{CONFIG_MODULE}", CONFIG_NAME, version_base="1.3")(job)()
    finally:
        sys.argv = original


@contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set these environment variables inside the block. A value of None unsets its variable."""

    def update(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in variables}
    update(variables)
    try:
        yield
    finally:
        update(before)


def set_launcher_defaults() -> None:
    """Put `LAUNCHER_DEFAULTS` into the launchers' schemas, so that a user's settings still override them."""
    Plugins.instance()  # the plugins store their schemas as they are found
    store = ConfigStore.instance()
    for name, defaults in LAUNCHER_DEFAULTS.items():
        if f"{name}.yaml" in store.list(LAUNCHER_GROUP):
            schema = store.load(f"{LAUNCHER_GROUP}/{name}.yaml")
            node = OmegaConf.merge(schema.node, defaults)
            store.store(name, node, LAUNCHER_GROUP, provider=schema.provider)
