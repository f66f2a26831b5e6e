"""Composing a run's config with Hydra, turning it into settings and a task, and explaining Hydra's errors."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)

from neuroevo.cli.arguments import suggestion
from neuroevo.cli.overrides import CONFIG_MODULE, quoted
from neuroevo.control.task import GymTask
from neuroevo.core.errors import InputError
from neuroevo.core.targets import build
from neuroevo.data.task import Task
from neuroevo.evolve.components import ROLES, name_of
from neuroevo.pipeline.purpose import purpose_of
from neuroevo.pipeline.settings import Settings

CONFIG_NAME = "config"
SCHEMAS = {role: options for role, (_, options) in ROLES.items()}
# The tasks that read the user's own inputs, and so must know what the run is for.
OWN_INPUT_TASKS = [f"neuroevo.tasks.{name}.load" for name in ("own_dataset", "image_folder", "text", "table")]
LAUNCHER_PACKAGES = {
    "joblib": "hydra-joblib-launcher<1.3",
    "submitit_local": "hydra-submitit-launcher<1.3",
    "submitit_slurm": "hydra-submitit-launcher<1.3",
}
# The only settings that a run of task=gym has.
CONTROL_KEYS = (
    "task",
    "designer",
    "tuner",
    "search.population",
    "search.generations",
    "seed",
    "logger",
    "run_dir",
)


@dataclass(kw_only=True)
class RunConfig(Settings):
    """All settings of `neuroevo run`: those of `Settings`, the config groups, and the folders."""

    task: Any = MISSING
    designer: Any = MISSING
    tuner: Any = MISSING
    data_dir: str = "data"  # the folder that holds the files of the built-in tasks
    run_dir: str | None = None  # the folder in which the run is saved. None: a new folder under outputs/


_store = ConfigStore.instance()
_store.store(name="schema", node=RunConfig)
_store.store(name="gym_schema", node=GymTask)
for _group, _options in SCHEMAS.items():
    for _name, _schema in _options.items():
        _store.store(group=_group, name=_name, node=_schema)
    _store.store(group=_group, name="custom", node={"_target_": MISSING})


def composed(overrides: Sequence[str]) -> DictConfig:
    """Return the config that these KEY=VALUE arguments give, without running Hydra's entry point."""
    prepared = quoted(overrides)
    with plain_errors(), initialize_config_module(CONFIG_MODULE, version_base="1.3"):
        return compose(CONFIG_NAME, prepared)


def is_gym(config: DictConfig) -> bool:
    """Return whether the config is that of `task=gym`."""
    return OmegaConf.get_type(config, "task") is GymTask if "task" in config else False


def record_of(config: DictConfig) -> Any:
    """Return the config as plain data, as it is saved in a run folder, with the name of each component."""
    record: Any = OmegaConf.to_container(config, resolve=True)
    if is_gym(config):  # only the settings that such a run has
        search = {key: value for key, value in record["search"].items() if f"search.{key}" in CONTROL_KEYS}
        record = {key: record[key] for key in CONTROL_KEYS if key in config} | {"search": search}
    for role in ROLES.keys() & record.keys():
        kind: Any = OmegaConf.get_type(config[role])
        record[role] = {"name": "custom" if kind is dict else name_of(kind)} | record[role]
    return record


def settings_of(config: DictConfig) -> RunConfig:
    """Check the config, and return it as dataclasses.

    Hydra accepts `+typo=1`, so the keys are compared with the schemas again.
    """
    with plain_errors():
        refuse_strays(config, "")
        OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        settings = OmegaConf.to_object(config)
    assert isinstance(settings, RunConfig)
    return settings


def task_of(config: DictConfig) -> Task:
    """Load the task that the config describes."""
    with plain_errors():
        spec: Any = OmegaConf.to_container(config.task, resolve=True, throw_on_missing=True)
    for part in ("test", "held_out"):
        if isinstance(given := spec.get(part), dict) and not given.get("_target_"):
            changes = {key: value for key, value in given.items() if key != "_target_"}
            spec[part] = {**spec.get("dataset", {}), **changes} if changes else None
    if "collate_fn" in spec:
        spec["collate_fn"] = build(spec["collate_fn"], "task.collate_fn", takes_batch=True)
    target = str(spec.get("_target_"))
    if target in OWN_INPUT_TASKS:
        limits = [spec.pop(key, None) for key in ("tolerance", "top_k")]
        spec["purpose"] = purpose = purpose_of(settings_of(config), spec.get("kind"), *limits)
        if purpose.spec:
            spec.pop("kind", None)
    elif target.startswith("neuroevo.tasks.") and OmegaConf.select(config, "fallback.kind") == "hub":
        raise InputError("fallback=hub reads text or images. Use task=text, task=image_folder or task=torch.")
    if not isinstance(task := build(spec, "task"), Task):
        raise InputError("task._target_ must return a Task. For a Dataset, use task=torch.")
    return task


def refuse_strays(node: DictConfig, prefix: str) -> None:
    """Refuse any key in `node` that its schema does not have. `prefix` is its path, such as "search."."""
    schema: Any = OmegaConf.get_type(node)
    if schema is dict:
        return
    known = [field.name for field in fields(schema)]
    for key, value in node.items_ex(resolve=False):
        if key not in known:
            raise InputError(_no_such(f"{prefix}{key!s}"))
        if isinstance(value, DictConfig):
            refuse_strays(value, f"{prefix}{key!s}.")


def _keys(tree: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of every section and value in nested dicts."""
    for key, value in tree.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def _no_such(key: str) -> str:
    """Return the message for an unknown key, with the option that has it or with a similar key."""
    if key.startswith("hydra."):
        return f"There is no setting {key}. For a list, use `neuroevo run --cfg hydra hydra/launcher=NAME`."
    homes = {"": OmegaConf.structured(RunConfig)} | {
        f"{group}={name}": OmegaConf.create({group: schema})
        for group, options in SCHEMAS.items()
        for name, schema in options.items()
    }
    homes["task=gym"] = OmegaConf.create({"task": GymTask})
    known = {home: set(_keys(OmegaConf.to_container(node))) for home, node in homes.items()}
    if owners := [home for home, keys in known.items() if home and key in keys]:
        return f"The setting {key} belongs to {' or '.join(owners)}."
    everything = sorted({"experiment"}.union(*known.values()))
    hint = suggestion(key, everything, cutoff=0.75) or "`neuroevo run --cfg job` lists them all."
    return f"There is no setting {key}. {hint}"


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn the errors of Hydra and OmegaConf into an `InputError` of one line."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_explained(error)) from None


def _explained(error: Exception) -> str:
    """Return one line that names the cause of Hydra's error, and the fix."""
    cause: Any = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    first_line = str(cause).splitlines()[0]
    if preset := re.match(r"In 'experiment/(\w+)': ConfigKeyError", str(error)):
        return f"experiment={preset[1]} sets up its own designer and tuner. Remove it, or do not set those."
    if isinstance(cause, MissingConfigException) and cause.options:
        group, _, name = str(cause.missing_cfg_file).rpartition("/")
        if group == "hydra/launcher" and (package := LAUNCHER_PACKAGES.get(name)):
            return f"The {name} launcher is not installed. Install it: pip install '{package}'"
        return f"There is no {group} {name!r}. Choose from: {', '.join(cause.options)}."
    if isinstance(cause, OverrideParseException):
        return f"Cannot read {cause.override!r}. Write settings as KEY=VALUE, and lists as KEY=[a,b]."
    if isinstance(cause, MissingMandatoryValue):
        return f"{cause.full_key} has no value. Add {cause.full_key}=... to the command."
    if isinstance(cause, ConfigAttributeError | ConfigKeyError):
        typed = re.search(r"Could not override '([^']+)'", str(error))
        return _no_such(typed[1] if typed else str(cause.full_key))
    if first_line.startswith("Ambiguous value"):
        return f"{first_line}. Add -m to run each value, or write a list as [a,b]."
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        return f"Bad value for {cause.full_key}: {first_line}."
    return first_line
