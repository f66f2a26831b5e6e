"""From a command line to the jobs of a sweep, each with its config and its folder."""

import copy
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from hydra import initialize_config_module
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from neuroevo.cli.config import CONFIG_MODULE, CONFIG_NAME, literal, plain_errors, quoted
from neuroevo.cli.flags import SEARCH_FLAGS, means_sweep, separated, through_hydra
from neuroevo.cli.launchers import set_launcher_defaults
from neuroevo.core.checkpoints import write_whole
from neuroevo.core.errors import InputError
from neuroevo.runs.folder import new_folder
from neuroevo.runs.sweep_folder import LOGS, SWEEP_RECORD, SweepJob


@dataclass(frozen=True)
class Job(SweepJob):
    overrides: list[str]  # quoted
    config: DictConfig


@dataclass(frozen=True)
class Sweep:
    arguments: list[str]  # the command that repeats this sweep
    root: Path
    jobs: list[Job]
    config: DictConfig  # the first job's, with the `hydra` node that sets up the launcher
    loader: ConfigLoader

    @property
    def pending(self) -> list[Job]:
        return [job for job in self.jobs if not job.finished]

    def record(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        write_whole(self.root / SWEEP_RECORD, OmegaConf.to_yaml(self.config).encode())
        (self.root / LOGS).mkdir(exist_ok=True)


def planned(arguments: list[str]) -> Sweep:
    """Writes nothing."""
    flags, typed = separated([argument for argument in arguments if not means_sweep(argument)])
    for flag in flags[::2]:
        if flag not in SEARCH_FLAGS:
            raise InputError(f"{flag} does not go with -m. Drop one of them.")
    loader, name = _loader(flags)

    def load(overrides: list[str]) -> DictConfig:
        return loader.load_configuration(name, overrides, RunMode.RUN)

    with plain_errors():
        overrides = quoted([*flags, *typed], sweep=True)[len(flags) :]
        first = load(next(map(list, product(*_axes(overrides, loader).values()))))
        if not first.hydra.sweeper._target_.endswith(".BasicSweeper"):
            raise InputError("A sweep runs every combination of its values. Drop hydra/sweeper.")
        overrides = [*(f"{k}={v}" for k, v in (first.hydra.sweeper.params or {}).items()), *overrides]
        if first.run_dir is None:
            folder = f"run_dir={new_folder('sweep')}"
            arguments, overrides = [*arguments, folder], [*overrides, folder]
        axes = _axes(overrides, loader)
        grid = [list(job) for job in product(*axes.values())]
        config = load(grid[0])
        config.hydra.mode = RunMode.MULTIRUN
        config.hydra.overrides.task = [one for one in overrides if not _is_hydras(one)]
        root, names = Path(config.hydra.sweep.dir).expanduser(), _task_names(flags, typed)
        jobs = []
        for number, own in enumerate(grid):
            swept = [one for one, axis in zip(own, axes.values(), strict=True) if len(axis) > 1]
            shown = dict(_shown(names.get(one, one)) for one in swept)
            jobs.append(_job(number, root, shown, own, load(own)))
    if len({job.folder for job in jobs}) < len(jobs):
        raise InputError("hydra.sweep.subdir gives two jobs one folder. Drop it.")
    return Sweep(arguments, root, jobs, config, loader)


def _loader(flags: list[str]) -> tuple[ConfigLoader, str | None]:
    """Hydra's config loader as these flags set it up, and the name of the primary config."""
    if not flags:
        set_launcher_defaults()
        with initialize_config_module(CONFIG_MODULE, version_base="1.3"):
            return GlobalHydra.instance().config_loader(), CONFIG_NAME
    found = []

    def keep(_: DictConfig) -> None:
        found.append((GlobalHydra.instance().config_loader(), HydraConfig.get().job.config_name))

    through_hydra(flags, ["hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=none"], keep)
    return found[0]


def _axes(overrides: list[str], loader: ConfigLoader) -> dict[str, list[str]]:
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
    return axes


def _is_hydras(override: str) -> bool:
    return override.lstrip("+~").startswith(("hydra.", "hydra/"))


def _job(number: int, root: Path, shown: dict[str, str], overrides: list[str], config: DictConfig) -> Job:
    config.hydra.job.num = config.hydra.job.id = number
    subdir = str(config.hydra.sweep.subdir)
    # Finished jobs are not launched, so the launcher's own count does not name the folders.
    places = {"run_dir": root / subdir, "hydra.sweep.dir": root, "hydra.sweep.subdir": subdir}
    overrides = [one for one in overrides if not _is_hydras(one)]
    overrides += [f"{key}={literal(str(place))}" for key, place in places.items()]
    HydraConfig.instance().set_config(copy.deepcopy(config))  # for ${hydra:...} in a user's file
    with open_dict(config):
        del config["hydra"]
    return Job(number, root, root / subdir, shown, overrides, config)


def _task_names(flags: list[str], typed: list[str]) -> dict[str, str]:
    """The user's task files as they were typed, by the override under which Hydra knows them."""
    tasks = [f"task={name}" for one in typed if one.startswith("task=") for name in one[5:].split(",")]
    return {quoted([*flags, task])[-1]: f"task={literal(task[5:])}" for task in tasks}


def _shown(override: str) -> tuple[str, str]:
    parsed = OverridesParser.create().parse_override(override)
    value = parsed.value()
    return parsed.key_or_group, value if isinstance(value, str) else parsed.get_value_element_as_str()
