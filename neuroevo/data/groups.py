"""The groups that a user names for the rows of a task, such as the clip of each video frame."""

from collections.abc import Sized
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd
from torch import Tensor

from neuroevo.core.errors import InputError
from neuroevo.data.task import Task


def with_groups(task: Task, groups: Any) -> Task:
    """Return the task with `groups`, which has a value for each training row and then each held-out row."""
    if groups is None:
        return task
    parts = [(task.train, task.ids), (task.held_out, task.held_out_ids)]
    sizes = [len(cast(Sized, rows)) for rows, _ in parts if rows is not None]
    # If a dataset was sampled to fit in memory, its ids are the positions of the rows that were kept.
    kept = [ids for rows, ids in parts if rows is not None and ids is not None]
    is_sampled = any(ids[-1] >= len(ids) for ids in kept)
    codes = group_codes(groups)
    if is_sampled and len(kept) == 1 and len(codes) > kept[0][-1]:
        return replace(task, groups=codes[kept[0]])
    if is_sampled and len(kept) > 1:
        raise InputError("groups= with held_out= needs all rows in memory. Raise max_gigabytes.")
    if len(codes) != sum(sizes):
        rows = " and ".join(f"{size:,}" for size in sizes)
        order = ", those of inputs first and then those of held_out" if len(sizes) > 1 else ""
        raise InputError(f"groups has {len(codes):,} values for {rows} rows. Give one for each row{order}.")
    return replace(task, groups=codes)


def group_codes(groups: Any) -> np.ndarray:
    """Return `[N]` codes that number the groups from 0. Any hashable value but None names a group."""
    if isinstance(groups, str | bytes | dict | set) or not np.iterable(groups):
        raise InputError(f"groups must list the group of each row, and not be {groups!r:.40}.")
    if isinstance(groups, Tensor | np.ndarray | pd.DataFrame):
        table = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
        values = table.tolist() if table.ndim == 1 else [tuple(row.ravel().tolist()) for row in table]
    else:  # tensors are compared by identity, so each would be a group of its own
        values = [value.tolist() if isinstance(value, Tensor) else value for value in groups]
    try:
        codes = pd.factorize(pd.Series(values, dtype=object))[0]
    except TypeError:
        raise InputError("groups must hold a number, a text or a tuple for each row.") from None
    if (codes < 0).any():
        raise InputError(f"groups has no value for row {int(codes.argmin())}. Give it a group of its own.")
    return codes
