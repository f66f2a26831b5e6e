"""Turning a command line into the jobs of a sweep, and checking them all before any of them trains."""

import copy
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, open_dict

from neuroevo.cli.config import is_gym, plain_errors, record_of, settings_of, task_of
from neuroevo.cli.control import prepared
from neuroevo.cli.flags import SEARCH_FLAGS, call_hydra, is_sweep_flag, split_flags
from neuroevo.cli.overrides import literal, quoted, without_interpolation
from neuroevo.core.errors import InputError
from neuroevo.data.splitter import Splitter
from neuroevo.pipeline.checks import check as check_run
from neuroevo.pipeline.context import Context
from neuroevo.runs.folder import differences, new_folder
from neuroevo.runs.sweep_folder import SWEEP_RECORD, SweepJob


@dataclass(frozen=True)
class ConfiguredJob(SweepJob):
    """A job with everything that another process needs to run it."""

    composed: DictConfig  # with the `hydra` node, and the sweep's folder as its run_dir

    def config(self) -> DictConfig:
        """Return the config of a single run into this job's folder.

        It also makes this job the one that `${hydra:...}` refers to in a user's config files.
        """
        setup_globals()
        HydraConfig.instance().set_config(copy.deepcopy(self.composed))
        config = copy.deepcopy(self.composed)
        with open_dict(config):
            del config["hydra"]
        config.run_dir = without_interpolation(str(self.folder))
        return config


@dataclass(frozen=True)
class Sweep:
    """The planned jobs of a sweep, and the folder `root` that holds them."""

    arguments: list[str]  # the command that repeats this sweep
    root: Path
    jobs: list[ConfiguredJob]
    config: DictConfig  # the config of the first job, whose `hydra` node sets up the launcher

    @property
    def pending(self) -> list[ConfiguredJob]:
        """The jobs that are not finished."""
        return [job for job in self.jobs if not job.finished]


def planned(arguments: list[str]) -> Sweep:
    """Return the sweep that the arguments describe. Nothing is written to disk."""
    flags, typed = split_flags([argument for argument in arguments if not is_sweep_flag(argument)])
    for flag in flags[::2]:
        if flag not in SEARCH_FLAGS:
            raise InputError(f"{flag} does not go with -m. Remove one of them.")
    loader, name = _loader(flags)

    def load(overrides: tuple[str, ...]) -> DictConfig:
        return loader.load_configuration(name, list(overrides), RunMode.RUN)

    with plain_errors():
        overrides = quoted([*flags, *typed], sweep=True)[len(flags) :]
        first = load(next(product(*_axes(overrides, loader))))
        if not first.hydra.sweeper._target_.endswith(".BasicSweeper") or first.hydra.callbacks:
            raise InputError(
                "A sweep can only run every combination. Remove hydra/sweeper and hydra.callbacks."
            )
        overrides[:0] = [f"{key}={values}" for key, values in (first.hydra.sweeper.params or {}).items()]
        if first.run_dir is None:
            overrides.append(f"run_dir={new_folder('sweep')}")
            arguments = [*arguments, overrides[-1]]
        axes = _axes(overrides, loader)
        names = _task_names(flags, typed)
        config = load(next(product(*axes)))
        config.hydra.mode = RunMode.MULTIRUN
        config.hydra.overrides.task = [line for line in overrides if not _is_hydra_setting(line)]
        root = Path(config.hydra.sweep.dir).expanduser()
        jobs = []
        for number, own in enumerate(product(*axes)):
            swept = [names.get(line, line) for line, axis in zip(own, axes, strict=True) if len(axis) > 1]
            composed = load(own)
            composed.hydra.job.num = composed.hydra.job.id = number
            subdir = str(composed.hydra.sweep.subdir)
            jobs.append(
                ConfiguredJob(number, root, root / subdir, dict(map(_key_and_value, swept)), composed)
            )
    if len({job.folder for job in jobs}) < len(jobs):
        raise InputError("hydra.sweep.subdir gives two jobs one folder. Remove it.")
    return Sweep(arguments, root, jobs, config)


def _loader(flags: list[str]) -> tuple[ConfigLoader, str | None]:
    """Return Hydra's config loader as these flags set it up, and the name of the primary config."""
    found = []

    def keep(_: DictConfig) -> None:
        found.append((GlobalHydra.instance().config_loader(), HydraConfig.get().job.config_name))

    call_hydra(flags, ["hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=none"], keep)
    return found[0]


def _axes(overrides: list[str], loader: ConfigLoader) -> list[list[str]]:
    """Return a list of overrides for each key. Their product gives the jobs in Hydra's order."""
    axes = {}
    for override in OverridesParser.create(loader).parse_overrides(overrides):
        key = override.get_key_element()
        line = str(override.input_line)
        if not override.is_sweep_override():
            axes[key] = [line]
        elif _is_hydra_setting(key):
            raise InputError(f"{key} applies to the whole sweep. Give it one value.")
        elif not override.is_discrete_sweep() or not (values := list(override.sweep_string_iterator())):
            raise InputError(f"{line} lists no values to sweep. Write {key}=a,b or {key}=range(0,3).")
        else:
            axes[key] = [f"{key}={value}" for value in values]
    return list(axes.values())


def _is_hydra_setting(override: str) -> bool:
    return override.lstrip("+~").startswith(("hydra.", "hydra/"))


def _task_names(flags: list[str], typed: list[str]) -> dict[str, str]:
    """Map the override under which Hydra knows each task to the override that the user typed."""
    tasks = [f"task={name}" for line in typed if line.startswith("task=") for name in line[5:].split(",")]
    return {quoted([*flags, task])[-1]: f"task={literal(task[5:])}" for task in tasks}


def _key_and_value(override: str) -> tuple[str, str]:
    """Return the key and the value of an override, as the sweep's table shows them."""
    parsed = OverridesParser.create().parse_override(override)
    value = parsed.value()
    return parsed.key_or_group, value if isinstance(value, str) else parsed.get_value_element_as_str()


def check(plan: Sweep, here: bool) -> None:
    """Refuse a sweep if one of its jobs would be refused, or if its folder holds something else.

    `here` says that the jobs run on this machine. Only then is the device checked, because a cluster's login
    node has no GPUs.
    """
    root = plan.root
    if not (root / SWEEP_RECORD).exists() and root.exists() and any(root.iterdir()):
        raise InputError(
            f"{root} holds other files, and is not a sweep's folder. Set run_dir to a new or empty folder."
        )
    for job in plan.jobs:
        if is_gym(config := job.config()):
            prepared(config, job.composed.hydra.overrides.task)
        elif (settings := settings_of(config)) and here and not job.finished:
            settings.torch_device()
        if job.begun and (changed := differences(job.folder, record_of(config))):
            kind = "a finished" if job.finished else "an unfinished"
            raise InputError(f"{job.folder} holds {kind} run in which {changed[0]}. Set another run_dir.")
    if (root / str(len(plan.jobs))).exists():
        raise InputError(
            f"{root} holds more jobs than these {len(plan.jobs)}, and its table would lose them. "
            "Repeat all its values, or set another run_dir."
        )
    _check_data([job for job in plan.pending if not is_gym(job.composed)])


def _check_data(jobs: list[ConfiguredJob]) -> None:
    """Check each job's settings against its data. A task is read once, and only one seed is checked."""
    by_task: dict[str, dict[str, ConfiguredJob]] = {}
    for job in jobs:
        record = record_of(job.config()) | {"seed": None, "run_dir": None}
        by_task.setdefault(repr(record["task"]), {}).setdefault(repr(record), job)
    for same_task in by_task.values():
        task = task_of(next(iter(same_task.values())).config())
        for job in same_task.values():
            settings = settings_of(job.config())
            try:
                check_run(Context(Splitter(task, settings.split).whole(settings.certified), settings))
            except InputError as error:
                raise InputError(f"{job.title}: {error}") from None
