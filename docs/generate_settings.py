"""Write settings.md from the comments in the settings dataclasses and task files. Run `make docs`."""

import ast
import inspect
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

from neuroevo.cli.config import RunConfig
from neuroevo.control.task import GymTask
from neuroevo.data.tables.options import ReadOptions
from neuroevo.evolve.components import ROLES
from neuroevo.evolve.neat.settings import AUTOMATIC, NeatSettings
from neuroevo.pipeline.settings import Settings

PAGE = Path(__file__).with_name("settings.md")
TASKS = Path(__file__).parents[1] / "conf/task"
OPENING = """\
# Settings

<!-- Generated from the comments in the settings dataclasses and conf/task/. Run `make docs` to update. -->

On the command line a setting is `KEY=VALUE`, and a list is `KEY=[a,b]`. In Python each section is a
dataclass, which `neuroevo.Settings` takes under the section's name, and `null` is `None`.

A task or an `experiment` may change these defaults; `neuroevo run --cfg job KEY=VALUE ...` prints the result.
A default of `???` means that you must give a value.
"""
SHARED = {
    "designer=auto": "It has the settings of `designer=neat`.\n",
    "designer=ga_gp": "It has the settings of `designer=ga` under `designer.ga`, and likewise for `gp`.\n",
}


@cache
def comments(owner: type) -> dict[str, str]:
    """Return the comment beside, or else above, each field that this class itself declares."""
    source = inspect.getsource(owner)
    lines = source.splitlines()
    by_field = {}
    for node in ast.parse(source).body[0].body:
        if isinstance(node, ast.AnnAssign):
            beside = lines[node.end_lineno - 1][node.end_col_offset :].strip()
            by_field[node.target.id] = beside[2:] or comment_above(lines, node.lineno - 1)
    return by_field


def comment_above(lines: list[str], index: int) -> str:
    """Return the text of the comment that ends directly above `lines[index]`."""
    earlier = (line.strip() for line in reversed(lines[:index]))
    comment = list(takewhile(lambda line: line.startswith("#"), earlier))
    return " ".join(line[2:] for line in reversed(comment))


def description(kind: type, name: str) -> str:
    owners = [base for base in kind.__mro__ if is_dataclass(base)]
    text = next(filter(None, (comments(owner).get(name) for owner in owners)), None)
    if text is None:
        raise ValueError(f"{kind.__module__}.{kind.__name__}.{name} needs a comment that describes it.")
    # A comment may open with a name, whose letter case must stay.
    is_name = re.match(r"\w*_|\w+[,:]|\w+ (or|\(|evolves)", text)
    text = (text if is_name else text[0].upper() + text[1:]).removesuffix(".") + "."
    if issubclass(kind, NeatSettings) and name in AUTOMATIC:
        text += " None: {1}, or {0} with `tuner=mutation`.".format(*AUTOMATIC[name])
    return re.sub(r"\bNone:", "`null`:", text).replace("{_target_, arguments}", "`{_target_, arguments}`")


def shown(value: Any) -> str:
    value = round(value, 4) if isinstance(value, float) else value
    return yaml.safe_dump([value], default_flow_style=True, width=1000).strip()[1:-1].replace("'???'", "???")


def rows(settings: Any, prefix: str) -> Iterator[str]:
    for field in fields(settings):
        key, value = prefix + field.name, getattr(settings, field.name)
        if is_dataclass(value):
            yield from rows(value, f"{key}.")
        else:
            yield row(key, value, description(type(settings), field.name))


def row(key: str, default: Any, meaning: str) -> str:
    return f"| `{key}` | `{shown(default)}` | {meaning} |"


def table(lines: Iterable[str]) -> str:
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *lines, ""])


def section(title: str, settings: Any, prefix: str) -> str:
    kind = type(settings)
    text = " ".join(kind.__doc__.split()).replace("None ", "`null` ")
    about = (
        "" if text.startswith(f"{kind.__name__}(") else f" {text}"
    )  # a dataclass's default is its signature
    body = SHARED.get(title) or table(rows(settings, prefix))
    return f"## {title}\n\nThe class is `{kind.__module__}.{kind.__name__}`.{about}\n\n{body}"


def task_section(name: str, described_elsewhere: Collection[str] = ()) -> str:
    """Describe the keys of a task file, each by the comment above it."""
    source = (TASKS / f"{name}.yaml").read_text(encoding="utf-8")
    lines = source.splitlines()
    task_rows = []
    for key, default in yaml.safe_load(source)["task"].items():
        mirrors_another_setting = str(default).startswith("${")
        if key == "_target_" or key in described_elsewhere or mirrors_another_setting:
            continue
        index = next(index for index, line in enumerate(lines) if line.startswith(f"  {key}:"))
        meaning = comment_above(lines, index).replace("_target_", "`_target_`")
        if not meaning:
            raise ValueError(f"task.{key} in conf/task/{name}.yaml needs a comment above it.")
        if isinstance(default, dict):
            task_rows.append(row(f"task.{key}._target_", default["_target_"], meaning))
        else:
            task_rows.append(row(f"task.{key}", default, meaning))
    return f"## task={name}\n\n{table(task_rows)}"


def sections() -> Iterator[str]:
    run = RunConfig(designer=Settings.designer, tuner=Settings.tuner)
    values = {field.name: getattr(run, field.name) for field in fields(run) if field.name != "task"}
    values |= {role: getattr(Settings, role) for role in ROLES}
    parts = {key: value for key, value in values.items() if is_dataclass(value)}
    general = (row(key, values[key], description(RunConfig, key)) for key in values if key not in parts)
    yield f"## General\n\n{table(general)}"
    for key, part in parts.items():
        yield section(key, part, f"{key}.")
    for role, (_, options) in ROLES.items():
        for name, kind in options.items():
            yield section(f"{role}={name}", kind(), f"{role}.")
    for name in ("torch", "image_folder", "text"):
        yield task_section(name)
    yield task_section("table", described_elsewhere=[field.name for field in fields(ReadOptions)])
    yield section("Reading a table", ReadOptions(), "task.")
    yield section("task=gym", GymTask(env="???"), "task.")


def page() -> str:
    return "\n".join([OPENING, *sections()])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
