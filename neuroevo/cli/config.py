"""Hydra's view of the settings: schemas for the groups in conf/, and its errors in plain words."""

import difflib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)

from neuroevo.cli.arguments import texts
from neuroevo.control.task import GymTask
from neuroevo.core.errors import InputError
from neuroevo.core.targets import build
from neuroevo.data.task import Task
from neuroevo.evolve.components import ROLES, name_of
from neuroevo.evolve.objectives import ObjectiveSettings
from neuroevo.pipeline.purpose import purpose_of
from neuroevo.pipeline.settings import Settings

CONFIG_MODULE, CONFIG_NAME = "neuroevo.conf", "config"
SCHEMAS = {role: options for role, (_, options) in ROLES.items()}
OWN_CONFIGS, CONFIG_DIR_FLAGS = Path("conf"), ("--config-dir", "-cd")
OPEN_KEYS = (
    "task.dataset",
    "task.test",
    "task.held_out",
    "task.collate_fn",
    "task.kwargs",
    "fallback.model",
    "fallback.transform",
    "objective.class_weights",
)
GROUPS = ("task", "designer", "tuner", "fallback", "experiment")
OWN_INPUT_TASKS = [f"neuroevo.tasks.{name}.load" for name in ("own_dataset", "image_folder", "text", "table")]
LAUNCHER_PACKAGES = {
    "joblib": "hydra-joblib-launcher<1.3",
    "submitit_local": "hydra-submitit-launcher<1.3",
    "submitit_slurm": "hydra-submitit-launcher<1.3",
}
UNSWEPT_KEYS = ("data_dir", "run_dir", "task.separator")
PATH_ARGUMENT = re.compile(r"[._](root|path|dir|directory|folder|file|filename)$")
PATH_KEYS = (
    "data_dir",
    "run_dir",
    "task.path",
    "task.held_out",
    "fallback.weights",
    "fallback.reuse",
    "fallback.name",
)
TEXT_KEYS = ("task.target", "task.positive", "task.sheet", "task.separator", "split.group")
NAME_LIST_KEYS = (
    "task.column",
    "task.ignore",
    "task.keep",
    "task.categorical",
    "task.missing",
    "fallback.classes",
)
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
    task: Any = MISSING
    designer: Any = MISSING
    tuner: Any = MISSING
    data_dir: str = "data"  # where the built-in tasks' files lie
    run_dir: str | None = None  # the run's folder; None: a new one under outputs/


_store = ConfigStore.instance()
_store.store(name="schema", node=RunConfig)
_store.store(name="gym_schema", node=GymTask)
for _group, _options in SCHEMAS.items():
    for _name, _schema in _options.items():
        _store.store(group=_group, name=_name, node=_schema)
    _store.store(group=_group, name="custom", node={"_target_": MISSING})


def quoted(arguments: Sequence[str], sweep: bool = False) -> list[str]:
    """The arguments as Hydra must get them, to mean what the user typed."""
    folders = [OWN_CONFIGS, *(Path(value) for flag, value in pairwise(arguments) if flag in CONFIG_DIR_FLAGS)]
    result = []
    for argument in _with_own_components(arguments):
        key, _, value = argument.partition("=")
        name = key.lstrip("+")
        if argument in ("experiment=none", "experiment=null"):
            continue
        if name in ("hydra.launcher", "hydra.sweeper"):
            raise InputError(f"Write {name.replace('.', '/')}={value}, with a slash.")
        if name in GROUPS and value == "null":
            raise InputError(
                f"{name}=null names no {name}.{' Did you mean fallback=none?' * (name == 'fallback')}"
            )
        if name.split(".")[0] == "candidates":  # which take the settings of a custom fallback
            key, name = f"++{name}", re.sub(r"^candidates\.[^.]+\.", "fallback.", name)
        values = value.split(",") if sweep and name not in UNSWEPT_KEYS else [value]
        if ".".join(name.split(".")[:2]) in OPEN_KEYS and (name not in OPEN_KEYS or value[:1] == "{"):
            key = f"++{key.lstrip('+')}"  # no schema lists a user's classes, or the arguments of their code
        if key == "task":
            value = ",".join(_task_option(one, folders) for one in values)
        elif name in NAME_LIST_KEYS and ("${" in value or _is_unreadable_list(value)):
            value = f"[{','.join(map(_name_or_position, texts(value)))}]"
        elif name in PATH_KEYS + TEXT_KEYS and value[:1] in ("'", '"'):
            value = re.sub(r"(?<!\\)\$\{", r"\\${", value)  # Hydra's quotes do not stop an interpolation
        elif _needs_quotes(name, value, sweep):
            value = ",".join(
                literal(f"{Path.home()}{one[1:]}" if one.startswith("~/") else one) for one in values
            )
        if (
            name == "max_disagreement"
            and value != "null"
            and not any("max_added_error=" in one for one in arguments)
        ):
            result.append(f"max_added_error={Settings.max_added_error}")  # it replaces a task's own budget
        result.append(f"{key}={value}" if "=" in argument else argument)
    return result


def _with_own_components(arguments: Sequence[str]) -> Iterator[str]:
    """`ROLE._target_=` names a user's designer, tuner or objective. The keys beside it are its arguments."""
    keys = [argument.lstrip("+").partition("=")[0] for argument in arguments]
    own = [role for role in (*ROLES, "objective") if f"{role}._target_" in keys]
    usual = [f"objective.{field.name}" for field in fields(ObjectiveSettings)]
    for key, argument in zip(keys, arguments, strict=True):
        role, dot, rest = argument.lstrip("+").partition(".")
        if role not in own or not dot or ".".join(key.split(".")[:2]) in usual:
            yield argument
        else:
            yield f"++{'objective.scoring' if role == 'objective' else role}.{rest}"
    yield from (f"{role}=custom" for role in own if role in ROLES and role not in keys)


def _is_readable(value: str) -> bool:
    try:
        OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return False
    return True


def _is_unreadable_list(value: str) -> bool:
    return bool(re.fullmatch(r"\[[^][\"]+\]", value)) and not _is_readable(value)


def _name_or_position(text: str) -> str:
    return text if re.fullmatch(r"-?\d+", text) else literal(text)


def _needs_quotes(key: str, value: str, sweep: bool) -> bool:
    """Hydra's grammar would trip on `é`, `=`, `(`, `~` or `,` in a path or a name."""
    if value == "null" or value[:1] in "'\"" or re.fullmatch(r"\{.*:.*\}", value):
        return False
    if key in PATH_KEYS or key in TEXT_KEYS:
        return key in PATH_KEYS or not re.fullmatch(r"-?\d+", value)
    if (
        not key.startswith(("task.", "fallback.model.", "fallback.transform."))
        or value[0] + value[-1] == "[]"
    ):
        return False
    if not _is_readable(value):
        return True
    parsed = OverridesParser.create().parse_override(f"key={value}")
    is_path = PATH_ARGUMENT.search(key) and not isinstance(parsed.value(), bool)
    return bool(is_path) or (parsed.is_sweep_override() and not sweep and Path(value).exists())


def _task_option(name: str, folders: Sequence[Path]) -> str:
    """Register the user's own YAML file, if `name` means one. Hydra alone would prefer a built-in's name."""
    found = [folder / "task" / f"{name}.yaml" for folder in folders]
    named = name.endswith((".yaml", ".yml"))
    path = Path(name).expanduser() if named else next(filter(Path.is_file, found), None)
    if path is None:
        return name
    if not named and (built_in := files(CONFIG_MODULE) / "task" / path.name).is_file():
        if built_in.read_bytes() == path.read_bytes():
            return name
        raise InputError(f"{path} has the name of a built-in task. Rename it, or write task={path}.")
    try:
        node = OmegaConf.load(path)
    except Exception as error:  # the file system's, the decoder's or the YAML parser's
        raise InputError(f"Cannot read the task in {path}: {' '.join(str(error).split())}") from None
    if not isinstance(node, DictConfig) or not {"task", "defaults", "_target_"} & set(node.keys()):
        raise InputError(f"{path} must start from a built-in task, as `defaults: [table, _self_]` does.")
    option = "own_" + re.sub(r"\W", "_", str(path.with_suffix("")), flags=re.ASCII)
    whole = "task" in node or "@package _global_" in path.read_text(encoding="utf-8")
    # Not `_store`: a launcher that runs a job in this process puts a copy in its place.
    ConfigStore.instance().store(
        group="task", name=option, node=node, package="_global_" if whole else "task"
    )
    return option


def literal(text: str) -> str:
    """`text` as the value of an override."""
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return "'" + re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + "\\'" * bool(found[2]), text) + "'"


def composed(overrides: Sequence[str]) -> DictConfig:
    """The config that these overrides give, for use outside the command line."""
    prepared = quoted(overrides)
    with plain_errors(), initialize_config_module(CONFIG_MODULE, version_base="1.3"):
        return compose(CONFIG_NAME, prepared)


def is_gym(config: DictConfig) -> bool:
    return OmegaConf.get_type(config, "task") is GymTask if "task" in config else False


def record_of(config: DictConfig) -> Any:
    record: Any = OmegaConf.to_container(config, resolve=True)
    if is_gym(config):  # only the settings that such a run has
        search = {key: value for key, value in record["search"].items() if f"search.{key}" in CONTROL_KEYS}
        record = {key: record[key] for key in CONTROL_KEYS if key in config} | {"search": search}
    for role in ROLES.keys() & record.keys():
        kind: Any = OmegaConf.get_type(config[role])
        record[role] = {"name": "custom" if kind is dict else name_of(kind)} | record[role]
    return record


def settings_of(config: DictConfig) -> RunConfig:
    """Checked, and typed. Hydra lets `+typo=1` through, so the keys are held against the schemas again."""
    with plain_errors():
        refuse_strays(config, "")
        OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        settings = OmegaConf.to_object(config)
    assert isinstance(settings, RunConfig)
    return settings


def task_of(config: DictConfig) -> Task:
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
        spec["purpose"] = purpose_of(settings_of(config), spec.get("kind"))
    elif target.startswith("neuroevo.tasks.") and OmegaConf.select(config, "fallback.kind") == "hub":
        raise InputError("fallback=hub reads text or images. Use task=text, task=image_folder or task=torch.")
    if not isinstance(task := build(spec, "task"), Task):
        raise InputError("task._target_ must return a Task. For a Dataset, use task=torch.")
    return task


def refuse_strays(node: DictConfig, prefix: str) -> None:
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
    for key, value in tree.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def _no_such(key: str) -> str:
    if key.startswith("hydra."):
        return (
            f"There is no setting {key}. `neuroevo run --cfg hydra hydra/launcher=NAME` lists a launcher's."
        )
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
    near = [name for name in everything if name.endswith(f".{key}")] or difflib.get_close_matches(
        key, everything, 1, 0.75
    )
    hint = f"Did you mean {' or '.join(near[:3])}?" if near else "`neuroevo run --cfg job` lists them all."
    return f"There is no setting {key}. {hint}"


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_explained(error)) from None


def _explained(error: Exception) -> str:
    cause: Any = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    first_line = str(cause).splitlines()[0]
    if preset := re.match(r"In 'experiment/(\w+)': ConfigKeyError", str(error)):
        return f"experiment={preset[1]} sets up its own designer and tuner. Drop it, or leave those alone."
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
