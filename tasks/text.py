"""`task=text`: a file of texts for a trained model, as lines or in the columns of a table."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.data.datasets import task_from_datasets
from neuroevo.data.items import Collate
from neuroevo.data.preprocessors import Tokenizer
from neuroevo.data.task import TRAINING, Purpose, Task
from neuroevo.data.texts.columns import PAIR_KEYS
from neuroevo.data.texts.file import ColumnKeys, TextFile


def load(
    path: str | Path,
    collate_fn: Collate | None = None,
    max_gigabytes: float | None = None,
    purpose: Purpose = TRAINING,
    *,
    column: ColumnKeys = None,
    kind: str | None = None,
    group: str | int | None = None,
    **reading: Any,
) -> Task:
    """Build a task from a file of texts. conf/task/text.yaml describes the arguments.

    `reading` holds the settings of `TextFile`, such as `header` and `encoding`.
    """
    if not purpose.own_model or not (collate_fn or purpose.preprocessor):
        raise InputError(
            "task=text needs a trained model and its tokenizer. Add fallback=hub fallback.name=NAME, "
            "or fallback=custom with task.collate_fn._target_."
        )
    if purpose.preprocessor and purpose.preprocessor.reads != "text":
        raise InputError("This fallback reads images, not text. Use task=image_folder, or another model.")
    if not purpose.is_log:
        raise InputError("task=text reads no labels. Set a budget that needs none: max_disagreement=0.01.")
    has_queries = getattr(purpose.spec, "kind", None) == "ranking"
    file = TextFile(path, column, group=group, has_queries=has_queries, **reading)
    # This first pass over the file also finds any error in it before the slow tokenising starts.
    ids, groups = zip(*((row.id, row.group) for row in file), strict=True)
    items: Any = (row.text for row in file)
    if len(file.columns) == 2 and not (
        collate_fn or has_queries
    ):  # or the second text may be taken for a label
        items = (dict(zip(PAIR_KEYS, row.text, strict=True)) for row in file)
    task = task_from_datasets(
        items,
        name=file.path.stem,
        kind=kind,
        max_gigabytes=max_gigabytes,
        collate_fn=collate_fn,
        purpose=purpose,
    )
    if isinstance(task.preprocessor, Tokenizer):
        task = replace(task, preprocessor=replace(task.preprocessor, columns=file.columns))
    notes = [file.columns_note()] if file.columns else []
    if file.left_out:
        notes.append(file.left_out_note())
    return replace(
        task,
        ids=np.array(ids),
        groups=None if group is None else np.array(groups),
        notes=(*notes, *task.notes),
    )
