"""From a command line to the jobs of a sweep, each with its config and folder, checked before any trains."""

import copy
import re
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

from neuroevo.cli.config import is_gym, literal, plain_errors, quoted, record_of, settings_of, task_of
from neuroevo.cli.control import prepared
from neuroevo.cli.flags import SEARCH_FLAGS, means_sweep, separated, through_hydra
from neuroevo.core.errors import InputError
from neuroevo.data.splitter import Splitter
from neuroevo.pipeline.checks import check as check_run
from neuroevo.pipeline.context import Context
from neuroevo.runs.folder import differences, new_folder
from neuroevo.runs.sweep_folder import SWEEP_RECORD, SweepJob


@dataclass(frozen=True)
class ConfiguredJob(SweepJob):
    """A job with all that another process needs to run it."""

    composed: DictConfig  # with the `hydra` node, and the sweep's folder as its run_dir

    def config(self) -> DictConfig:
        """That of a plain run into the job's folder. `${hydra:...}` in a user's file now means this job."""
        setup_globals()
        HydraConfig.instance().set_config(copy.deepcopy(self.composed))
        with open_dict(config := copy.deepcopy(self.composed)):
            del config["hydra"]
        config.run_dir = re.sub(r"(\\*)\$\{", r"\1\1\\${", str(self.folder))  # a path is no interpolation
        return config


@dataclass(frozen=True)
class Sweep:
    arguments: list[str]  # the command that repeats this sweep
    root: Path
    jobs: list[ConfiguredJob]
    config: DictConfig  # the first job's, with the `hydra` node that sets up the launcher

    @property
    def pending(self) -> list[ConfiguredJob]:
        return [job for job in self.jobs if not job.finished]


def planned(arguments: list[str]) -> Sweep:
    """Writes nothing."""
    flags, typed = separated([argument for argument in arguments if not means_sweep(argument)])
    for flag in flags[::2]:
        if flag not in SEARCH_FLAGS:
            raise InputError(f"{flag} does not go with -m. Drop one of them.")
    loader, name = _loader(flags)

    def load(overrides: tuple[str, ...]) -> DictConfig:
        return loader.load_configuration(name, list(overrides), RunMode.RUN)

    with plain_errors():
        overrides = quoted([*flags, *typed], sweep=True)[len(flags) :]
        first = load(next(product(*_axes(overrides, loader))))
        if not first.hydra.sweeper._target_.endswith(".BasicSweeper") or first.hydra.callbacks:
            raise InputError("A sweep only runs each combination. Drop hydra/sweeper and hydra.callbacks.")
        overrides = [*(f"{k}={v}" for k, v in (first.hydra.sweeper.params or {}).items()), *overrides]
        if first.run_dir is None:
            folder = f"run_dir={new_folder('sweep')}"
            arguments, overrides = [*arguments, folder], [*overrides, folder]
        axes, names, jobs = _axes(overrides, loader), _task_names(flags, typed), []
        config = load(next(product(*axes)))
        config.hydra.mode = RunMode.MULTIRUN
        config.hydra.overrides.task = [one for one in overrides if not _is_hydras(one)]
        root = Path(config.hydra.sweep.dir).expanduser()
        for number, own in enumerate(product(*axes)):
            swept = [names.get(one, one) for one, axis in zip(own, axes, strict=True) if len(axis) > 1]
            composed = load(own)
            composed.hydra.job.num = composed.hydra.job.id = number
            subdir = str(composed.hydra.sweep.subdir)
            jobs.append(ConfiguredJob(number, root, root / subdir, dict(map(_shown, swept)), composed))
    if len({job.folder for job in jobs}) < len(jobs):
        raise InputError("hydra.sweep.subdir gives two jobs one folder. Drop it.")
    return Sweep(arguments, root, jobs, config)


def _loader(flags: list[str]) -> tuple[ConfigLoader, str | None]:
    """Hydra's config loader as these flags set it up, and the name of the primary config."""
    found = []

    def keep(_: DictConfig) -> None:
        found.append((GlobalHydra.instance().config_loader(), HydraConfig.get().job.config_name))

    through_hydra(flags, ["hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=none"], keep)
    return found[0]


def _axes(overrides: list[str], loader: ConfigLoader) -> list[list[str]]:
    """Each key's overrides. Their product is in the order in which Hydra numbers jobs."""
    axes = {}
    for override in OverridesParser.create(loader).parse_overrides(overrides):
        key, line = override.get_key_element(), str(override.input_line)
        if not override.is_sweep_override():
            axes[key] = [line]
        elif _is_hydras(key):
            raise InputError(f"{key} holds for the whole sweep. Give it one value.")
        elif not override.is_discrete_sweep() or not (values := list(override.sweep_string_iterator())):
            raise InputError(f"{line} lists no values to sweep. Write {key}=a,b or {key}=range(0,3).")
        else:
            axes[key] = [f"{key}={value}" for value in values]
    return list(axes.values())


def _is_hydras(override: str) -> bool:
    return override.lstrip("+~").startswith(("hydra.", "hydra/"))


def _task_names(flags: list[str], typed: list[str]) -> dict[str, str]:
    """The user's task files as they were typed, by the override under which Hydra knows them."""
    tasks = [f"task={name}" for one in typed if one.startswith("task=") for name in one[5:].split(",")]
    return {quoted([*flags, task])[-1]: f"task={literal(task[5:])}" for task in tasks}


def _shown(override: str) -> tuple[str, str]:
    parsed = OverridesParser.create().parse_override(override)
    value = parsed.value()
    return parsed.key_or_group, value if isinstance(value, str) else parsed.get_value_element_as_str()


def check(plan: Sweep, here: bool) -> None:
    """`here` says that the jobs run on this machine; a login node lacks the cards that they will have."""
    root = plan.root
    if not (root / SWEEP_RECORD).exists() and root.exists() and any(root.iterdir()):
        raise InputError(f"{root} holds other files than a sweep's. Set run_dir to a new or empty folder.")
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
    """What a run refuses before it trains. Each task is read once, and all seeds count as one job."""
    by_task: dict[str, dict[str, ConfiguredJob]] = {}
    for job in jobs:
        record = record_of(job.config()) | {"seed": None, "run_dir": None}
        by_task.setdefault(repr(record["task"]), {}).setdefault(repr(record), job)
    for alike in by_task.values():
        task = task_of(next(iter(alike.values())).config())
        for job in alike.values():
            settings = settings_of(job.config())
            try:
                check_run(Context(Splitter(task, settings.split).whole(settings.certified), settings))
            except InputError as error:
                raise InputError(f"{job.title}: {error}") from None
