"""Hydra's view of the settings: schemas for the groups in conf/, and its errors in plain words."""

import difflib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.utils import instantiate
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)

from neuroevo.data.task import Task
from neuroevo.errors import InputError
from neuroevo.settings import DESIGNERS, TUNERS, Settings

CONFIG_MODULE, CONFIG_NAME = "neuroevo.conf", "config"
SCHEMAS = {"designer": DESIGNERS, "tuner": TUNERS}
PATH_KEYS = ("data_dir", "run_dir", "task.path")
TEXT_KEYS = ("task.target", "task.positive", "task.sheet", "task.separator", "split.group")


@dataclass(kw_only=True)
class RunConfig(Settings):
    task: Any = MISSING
    designer: Any = MISSING
    tuner: Any = MISSING
    data_dir: str = "data"
    run_dir: str | None = None  # None: a new folder under outputs/


_store = ConfigStore.instance()
_store.store(name="schema", node=RunConfig)
for _group, _options in SCHEMAS.items():
    for _name, _schema in _options.items():
        _store.store(group=_group, name=_name, node=_schema)


def quoted(arguments: Sequence[str], sweep: bool = False) -> list[str]:
    """Quote paths and names for the user: Hydra's grammar would trip on `é`, `=`, `(`, `~` or `,` in them."""
    result = []
    for argument in arguments:
        key, _, value = argument.partition("=")
        is_name = key in TEXT_KEYS and not re.fullmatch(r"-?\d+|null", value)
        if (key in PATH_KEYS or is_name) and value and value[0] not in "'\"":
            values = (
                value.split(",")
                if sweep and key not in ("data_dir", "run_dir", "task.separator")
                else [value]
            )
            argument = f"{key}={','.join(map(_literal, values))}"
        result.append(argument)
    return result


def _literal(text: str) -> str:
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return "'" + re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + "\\'" * bool(found[2]), text) + "'"


def composed(overrides: Sequence[str]) -> DictConfig:
    """The config that these overrides give, for use outside the command line."""
    with plain_errors(), initialize_config_module(CONFIG_MODULE, version_base="1.3"):
        return compose(CONFIG_NAME, quoted(overrides))


def settings_of(config: DictConfig) -> RunConfig:
    """Checked, and typed. Hydra lets `+typo=1` through, so the keys are held against the schemas again."""
    with plain_errors():
        _refuse_strays(config, "")
        OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        settings = OmegaConf.to_object(config)
    assert isinstance(settings, RunConfig)
    return settings


def task_of(config: DictConfig) -> Task:
    try:
        return instantiate(config.task, _convert_="all")
    except HydraException as error:
        if isinstance(error.__cause__, InputError):
            raise error.__cause__ from None
        if stray := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
            raise InputError(f"There is no setting task.{stray[1]} for this task.") from None
        raise


def _refuse_strays(node: DictConfig, prefix: str) -> None:
    schema: Any = OmegaConf.get_type(node)
    if schema is dict:
        return
    known = [field.name for field in fields(schema)]
    for key, value in node.items_ex(resolve=False):
        if key not in known:
            raise InputError(_no_such(f"{prefix}{key!s}"))
        if isinstance(value, DictConfig):
            _refuse_strays(value, f"{prefix}{key!s}.")


def _keys(tree: Any, prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def _no_such(key: str) -> str:
    homes = {"": OmegaConf.structured(RunConfig)} | {
        f"{group}={name}": OmegaConf.create({group: schema})
        for group, options in SCHEMAS.items()
        for name, schema in options.items()
    }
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
    if isinstance(cause, MissingConfigException) and cause.options:
        group, _, name = str(cause.missing_cfg_file).rpartition("/")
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
