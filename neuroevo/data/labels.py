"""Turning the labels that datasets yield into targets. All datasets of a task share one list of classes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from neuroevo.core.errors import InputError
from neuroevo.data.task import Kind

MAX_CLASSES = 1000
FEW_VALUES = 20  # labels with no more distinct values may well be classes
WITHOUT_LABELS = "Inputs without labels need your trained fallback and a budget such as max_disagreement=0.01"

Label = int | float | str


class Labels(NamedTuple):
    """The labels of one dataset, as it yields them."""

    values: list[Any]  # each is a `Label`, or None in a log
    names: list[tuple[str, ...]]  # for each row, the `classes` list of the dataset that it came from


class Targets(NamedTuple):
    """What the models learn to predict."""

    y: dict[str, Tensor]  # for each dataset, by its name: [N] class indices or float64 values
    kind: Kind
    classes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def plain_label(label: Any) -> Label:
    """Return one row's label as a Python number or string, or raise InputError if it is neither."""
    if isinstance(label, Tensor | np.ndarray | np.generic | list | tuple):
        array = label if isinstance(label, Tensor) else np.asarray(label)
        if len(flat := array.reshape(-1)) != 1:
            raise InputError(
                f"its label has {len(flat)} values. Yield one class or number (for one-hot, its argmax)"
            )
        label = flat.tolist()[0]
    if isinstance(label, bytes):
        label = label.decode()
    if not isinstance(label, int | float | str) or label == "":
        raise InputError(f"its label is {label!r:.40}, not a number or a name")
    if isinstance(label, float) and not abs(label) <= torch.finfo(torch.float32).max:
        raise InputError(f"its label is {label}. Leave out rows without a finite label")
    return int(label) if isinstance(label, int) else label


def origin(dataset: Any, row: int) -> tuple[Any, int]:
    """Return the dataset that holds a row, behind any `Subset` and `ConcatDataset`, and its index there."""
    if isinstance(dataset, Subset):
        return origin(dataset.dataset, int(dataset.indices[row]))
    if isinstance(dataset, ConcatDataset):
        member = int(np.searchsorted(dataset.cumulative_sizes, row, side="right"))
        return origin(dataset.datasets[member], row - [0, *dataset.cumulative_sizes][member])
    return dataset, row


def class_names(dataset: Any, rows: Sequence[int]) -> list[tuple[str, ...]]:
    """Return, for each row, the `classes` list of the dataset that holds it, or `()` without one."""
    known: dict[int, tuple[str, ...]] = {}
    sources = [origin(dataset, row)[0] for row in rows]
    for source in sources:
        if id(source) not in known:
            names: Any = getattr(source, "classes", None)
            # A target transform gives labels that the names no longer describe.
            is_transformed = getattr(source, "target_transform", None)
            usable = isinstance(names, list | tuple | np.ndarray) and not is_transformed
            known[id(source)] = tuple(map(str, names)) if usable else ()
    return [known[id(source)] for source in sources]


def targets_of(parts: Mapping[str, Labels], kind: str | None) -> Targets:
    """Return the targets of the datasets in `parts`, of which the first is the training data.

    If `kind` is None, float labels mean a regression and any others mean classes.
    """
    values = [value for part in parts.values() for value in part.values]
    text = next((value for value in values if isinstance(value, str)), None)
    fraction = next((value for value in values if isinstance(value, float) and value % 1), None)
    floats = any(isinstance(value, float) for value in values)
    if kind == "classification" or (kind is None and (text is not None or not floats)):
        if fraction is not None:
            raise InputError(f"The label {fraction} is not a class. Classes are whole numbers or names.")
        return _classes(parts)
    if text is not None:
        raise InputError(f"task.kind=regression needs numbers, but one label is {text!r}.")
    if len(distinct := set(values)) < 2:
        raise InputError(f"Every label is {values[0]}, so there is nothing to learn.")
    notes = []
    if kind is None and fraction is None and len(distinct) <= FEW_VALUES:
        notes.append(
            "The labels are floats, so this is a regression. If they are classes, "
            "yield integers or set task.kind=classification."
        )
    y = {name: torch.tensor(part.values, dtype=torch.float64) for name, part in parts.items()}
    return Targets(y, "regression", notes=tuple(notes))


def optional_targets(parts: Mapping[str, Labels]) -> Targets:
    """Return the targets of a log, whose labels only serve the report and so are never refused.

    The labels are used only if every row has a class. Otherwise all targets are 0.
    """
    values: list[Any] = [value for part in parts.values() for value in part.values]
    if missing := values.count(None):
        cause = f"{missing:,} of the {len(values):,} rows have none"
    elif any(isinstance(value, float) and value % 1 for value in values):
        cause = "they are not whole numbers or names"
    elif len(set(values)) > MAX_CLASSES:
        cause = f"over {MAX_CLASSES:,} of them differ"
    else:
        return _numbered(*_named(parts))
    notes = (f"The labels are not used, as {cause}.",) if missing < len(values) else ()
    y = {name: torch.zeros(len(part.values), dtype=torch.int64) for name, part in parts.items()}
    return Targets(y, "classification", notes=notes)


def too_many_classes(count: int, rows: int) -> bool:
    """Return whether `count` distinct labels in so many `rows` are too many to be classes."""
    return count > min(MAX_CLASSES, max(FEW_VALUES, rows / 2))


def _classes(parts: Mapping[str, Labels]) -> Targets:
    """Return class targets, after checking that a classifier can be trained on them."""
    named, declared = _named(parts)
    train, *others = named
    known = set(named[train])
    if len(known) < 2:
        raise InputError(f"All rows of {train} have the class {named[train][0]!r}; a classifier needs two.")
    if too_many_classes(len(known), len(named[train])):
        raise InputError(
            f"There are {len(known):,} different labels in {len(named[train]):,} rows: too many for classes "
            f"(at most {MAX_CLASSES:,}, of two rows on average). For a quantity, set task.kind=regression."
        )
    for part in others:
        if unknown := sorted(set(named[part]) - known):
            raise InputError(
                f"The class {unknown[0]!r} is in {part} but not in {train}, which has "
                f"{', '.join(sorted(known)[:12])}. Spell them the same way, or add training rows of it."
            )
    return _numbered(named, declared)


def _numbered(named: Mapping[str, list[str]], declared: tuple[str, ...]) -> Targets:
    """Number the classes, given each row's class name and the list that a dataset `declared`."""
    known = {name for names in named.values() for name in names}
    # The declared order is kept, with any unused names, because a model trained on the dataset has it.
    are_numbers = all(name.removeprefix("-").isdecimal() for name in known)
    classes = tuple(dict.fromkeys([*declared, *sorted(sorted(known), key=int if are_numbers else str)]))
    index = {name: number for number, name in enumerate(classes)}
    y = {part: torch.tensor([index[name] for name in names]) for part, names in named.items()}
    return Targets(y, "classification", classes)


def _named(parts: Mapping[str, Labels]) -> tuple[dict[str, list[str]], tuple[str, ...]]:
    """Return each row's class name, and the first `classes` list that a dataset declares, if it is used."""
    rows = {part: list(zip(labels.values, labels.names, strict=True)) for part, labels in parts.items()}
    # Many rows share one list, so lists are told apart by identity, which is quick.
    lists = {id(names): names for labels in parts.values() for names in labels.names if names}
    declared = next(iter(lists.values()), ())
    # A dataset without a list of its own is assumed to number its classes like the one that has a list.
    pairs = {(value, id(names or declared)) for part in rows.values() for value, names in part}
    lists[id(declared)] = declared
    numbers = [(int(value), lists[key]) for value, key in pairs if not isinstance(value, str)]
    are_indices = all(0 <= value < len(names) for value, names in numbers)
    if not are_indices and not all(str(value) in names for value, names in numbers):
        if len(set(lists.values())) > 1:
            raise InputError("The datasets list different `classes`, and some labels lie outside the lists.")
        declared = ()

    def name(value: Label, names: tuple[str, ...]) -> str:
        if isinstance(value, str):
            return value
        return (names or declared)[int(value)] if are_indices else str(int(value))

    named = {part: [name(*row) for row in part_rows] for part, part_rows in rows.items()}
    describes_training_rows = not set(declared).isdisjoint(next(iter(named.values())))
    return named, declared if describes_training_rows else ()
