"""Hydra's own entry point: the flags that only it understands, and the defaults of its launchers."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf

from neuroevo.cli.config import CONFIG_DIR_FLAGS, CONFIG_MODULE, CONFIG_NAME, plain_errors

SEARCH_FLAGS = (*CONFIG_DIR_FLAGS, "--config-name", "-cn", "--config-path", "-cp")
WITH_VALUE = (*SEARCH_FLAGS, "--cfg", "-c", "--package", "-p", "--experimental-rerun")
WITH_OPTIONAL_VALUE = ("--info", "-i")
LAUNCHER_GROUP = "hydra/launcher"
# Those that suit a real run.
LAUNCHER_DEFAULTS: dict[str, dict[str, Any]] = {
    "joblib": {"batch_size": "1"},  # or quick failures would teach it to queue several runs on one worker
    "submitit_local": {"timeout_min": 1440},
    "submitit_slurm": {"timeout_min": 120, "cpus_per_task": 4, "mem_gb": 16, "max_num_timeout": 5},
}


def means_sweep(argument: str) -> bool:
    abbreviated = len(argument) > 2 and "--multirun".startswith(argument)
    return abbreviated or argument in ("-m", "hydra.mode=MULTIRUN")


def separated(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The flags, each followed by its value, and the overrides."""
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


def through_hydra(flags: list[str], overrides: list[str], job: Callable[[DictConfig], None]) -> None:
    """Call `job` once, unless a flag only prints something. `overrides` are quoted."""
    set_launcher_defaults()
    # The entry point reads the process's arguments, and raises its errors only if the environment says so.
    typed, sys.argv = sys.argv, ["neuroevo run", "hydra.mode=RUN", *overrides, *flags]
    try:
        with environment({"HYDRA_FULL_ERROR": "1"}), plain_errors():
            hydra.main(f"pkg://{CONFIG_MODULE}", CONFIG_NAME, version_base="1.3")(job)()
    finally:
        sys.argv = typed


@contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables for a while. None unsets one."""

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
    """They go into the plugins' own schemas, where a user's files and overrides still come after them."""
    Plugins.instance()  # the plugins store their schemas as they are found
    store = ConfigStore.instance()
    for name, defaults in LAUNCHER_DEFAULTS.items():
        if f"{name}.yaml" in store.list(LAUNCHER_GROUP):
            schema = store.load(f"{LAUNCHER_GROUP}/{name}.yaml")
            store.store(
                name, OmegaConf.merge(schema.node, defaults), LAUNCHER_GROUP, provider=schema.provider
            )
