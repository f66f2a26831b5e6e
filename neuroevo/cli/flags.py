"""Hydra's flags, which only its own entry point understands."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import hydra
from omegaconf import DictConfig

from neuroevo.cli.config import CONFIG_DIR_FLAGS, CONFIG_MODULE, CONFIG_NAME, plain_errors
from neuroevo.cli.launchers import set_launcher_defaults

SEARCH_FLAGS = (*CONFIG_DIR_FLAGS, "--config-name", "-cn", "--config-path", "-cp")
WITH_VALUE = (*SEARCH_FLAGS, "--cfg", "-c", "--package", "-p", "--experimental-rerun")
WITH_OPTIONAL_VALUE = ("--info", "-i")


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
