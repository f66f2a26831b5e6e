"""Rewriting the user's KEY=VALUE arguments as Hydra overrides that mean the same.

Hydra's grammar needs quotes around many ordinary paths and names, and `++` before a key that no schema lists.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import fields
from importlib.resources import files
from itertools import pairwise
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from neuroevo.cli.arguments import texts
from neuroevo.core.errors import InputError
from neuroevo.evolve.components import ROLES
from neuroevo.evolve.objectives import ObjectiveSettings
from neuroevo.pipeline.settings import Settings

CONFIG_MODULE = "neuroevo.conf"
CONFIG_DIR_FLAGS = ("--config-dir", "-cd")
OWN_CONFIGS = Path("conf")  # the user's own files, in the working folder
GROUPS = ("task", "designer", "tuner", "fallback", "experiment")
# No schema lists the keys below these, because they are class names or arguments of the user's code.
OPEN_KEYS = {"task.dataset", "task.test", "task.held_out", "task.collate_fn", "task.kwargs"}
OPEN_KEYS |= {"task.kind", "task.module", "fallback.model", "fallback.transform", "objective.class_weights"}
UNSWEPT_KEYS = {"data_dir", "run_dir", "task.separator"}  # a comma in these does not list values to sweep
PATH_KEYS = {"data_dir", "run_dir", "task.path", "task.held_out", "task.start"}
PATH_KEYS |= {"fallback.weights", "fallback.reuse", "fallback.name"}
PATH_ARGUMENT = re.compile(r"[._](root|path|dir|directory|folder|file|filename)$")
TEXT_KEYS = {"task.target", "task.positive", "task.sheet", "task.separator", "split.group"}
NAME_LIST_KEYS = {"task.column", "task.ignore", "task.keep", "task.categorical", "task.missing"}
NAME_LIST_KEYS |= {"fallback.classes"}


def quoted(arguments: Sequence[str], sweep: bool = False) -> list[str]:
    """Return the arguments as Hydra must get them. In a `sweep`, commas separate the values to try."""
    folders = [OWN_CONFIGS, *(Path(value) for flag, value in pairwise(arguments) if flag in CONFIG_DIR_FLAGS)]
    has_error_budget = any("max_added_error=" in argument for argument in arguments)
    result = []
    for argument in _with_own_components(arguments):
        key, _, value = argument.partition("=")
        name = key.lstrip("+")
        if argument in ("experiment=none", "experiment=null"):
            continue
        if name in ("hydra.launcher", "hydra.sweeper"):
            raise InputError(f"Write {name.replace('.', '/')}={value}, with a slash.")
        if name in GROUPS and value == "null":
            hint = " Did you mean fallback=none?" if name == "fallback" else ""
            raise InputError(f"{name}=null names no {name}.{hint}")
        if name.split(".")[0] == "candidates":  # a candidate has the settings of a custom fallback
            key = f"++{name}"
            name = re.sub(r"^candidates\.[^.]+\.", "fallback.", name)
        if ".".join(name.split(".")[:2]) in OPEN_KEYS and (name not in OPEN_KEYS or value[:1] == "{"):
            key = f"++{key.lstrip('+')}"
        values = value.split(",") if sweep and name not in UNSWEPT_KEYS else [value]
        if key == "task":
            value = ",".join(_task_option(task, folders) for task in values)
        elif name in NAME_LIST_KEYS and ("${" in value or _is_unreadable_list(value)):
            value = f"[{','.join(map(_name_or_position, texts(value)))}]"
        elif name in PATH_KEYS | TEXT_KEYS and value[:1] in ("'", '"'):
            value = re.sub(r"(?<!\\)\$\{", r"\\${", value)  # Hydra's quotes do not stop an interpolation
        elif _needs_quotes(name, value, sweep):
            expanded = (f"{Path.home()}{text[1:]}" if text.startswith("~/") else text for text in values)
            value = ",".join(map(literal, expanded))
        if name == "max_disagreement" and value != "null" and not has_error_budget:
            result.append(f"max_added_error={Settings.max_added_error}")  # this undoes a task's own budget
        result.append(f"{key}={value}" if "=" in argument else argument)
    return result


def without_interpolation(text: str) -> str:
    """Escape each `${` in the text, so that OmegaConf keeps it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _parsed(override: str) -> Override | None:
    """Return an override as Hydra parses it, or None if Hydra cannot."""
    try:
        return OverridesParser.create().parse_override(override)
    except HydraException:
        return None


def _with_own_components(arguments: Sequence[str]) -> Iterator[str]:
    """Rewrite the keys of a user's own designer, tuner, objective or compression transform.

    `ROLE._target_=` names such a component, and the other keys under `ROLE` are its arguments.
    """
    keys = [argument.lstrip("+").partition("=")[0] for argument in arguments]
    own = [role for role in (*ROLES, "objective", "compression") if f"{role}._target_" in keys]
    usual = [f"objective.{field.name}" for field in fields(ObjectiveSettings)]
    for key, argument in zip(keys, arguments, strict=True):
        role, dot, rest = argument.lstrip("+").partition(".")
        if role not in own or not dot or ".".join(key.split(".")[:2]) in usual:
            yield argument
        else:
            yield f"++{'objective.scoring' if role == 'objective' else role}.{rest}"
    yield from (f"{role}=custom" for role in own if role in ROLES and role not in keys)


def _is_unreadable_list(value: str) -> bool:
    return bool(re.fullmatch(r"\[[^][\"]+\]", value)) and _parsed(f"key={value}") is None


def _name_or_position(text: str) -> str:
    return text if re.fullmatch(r"-?\d+", text) else literal(text)


def _needs_quotes(key: str, value: str, sweep: bool) -> bool:
    """Return whether Hydra would misread the value, as it does `é`, `=`, `(`, `~` or `,` in a path."""
    if value == "null" or value[:1] in "'\"" or re.fullmatch(r"\{.*:.*\}", value):
        return False
    if key in PATH_KEYS or key in TEXT_KEYS:
        return key in PATH_KEYS or not re.fullmatch(r"-?\d+", value)
    is_list = value.startswith("[") and value.endswith("]")
    if is_list or not key.startswith(("task.", "fallback.model.", "fallback.transform.")):
        return False
    if (override := _parsed(f"key={value}")) is None:
        return True
    is_path = PATH_ARGUMENT.search(key) and not isinstance(override.value(), bool)
    return bool(is_path) or (override.is_sweep_override() and not sweep and Path(value).exists())


def _task_option(name: str, folders: Sequence[Path]) -> str:
    """Return the option of the `task` group for `name`. If that is a user's YAML file, register it first.

    On its own, Hydra would silently prefer a built-in task of the same name.
    """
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
    except Exception as error:  # from the file system, the text decoder or the YAML parser
        raise InputError(f"Cannot read the task in {path}: {' '.join(str(error).split())}") from None
    if not isinstance(node, DictConfig) or not {"task", "defaults", "_target_"} & set(node.keys()):
        raise InputError(f"{path} must start from a built-in task, as `defaults: [table, _self_]` does.")
    option = "own_" + re.sub(r"\W", "_", str(path.with_suffix("")), flags=re.ASCII)
    is_global = "task" in node or "@package _global_" in path.read_text(encoding="utf-8")
    ConfigStore.instance().store(option, node, group="task", package="_global_" if is_global else "task")
    return option


def literal(text: str) -> str:
    """Quote the text, so that Hydra reads it unchanged as the value of an override."""
    text = without_interpolation(text)
    # Inside Hydra's quotes, backslashes are doubled only before a quote and at the end.
    return "'" + re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + "\\'" * bool(found[2]), text) + "'"
