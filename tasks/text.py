"""A text file in which each line is an input, in front of a trained model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.data.datasets import task_from_datasets
from neuroevo.data.items import Collate
from neuroevo.data.task import TRAINING, Purpose, Task
from neuroevo.data.text import ENCODING, lines_of


def load(
    path: str | Path,
    encoding: str = ENCODING,
    collate_fn: Collate | None = None,
    max_gigabytes: float | None = None,
    purpose: Purpose = TRAINING,
    *,
    kind: str | None = None,
) -> Task:
    """A row's id is its line number."""
    if not purpose.own_model or not (collate_fn or purpose.preprocessor):
        raise InputError(
            "task=text needs a trained model and its tokenizer. Add fallback=hub fallback.name=NAME, "
            "or fallback=custom with task.collate_fn._target_."
        )
    if purpose.preprocessor and purpose.preprocessor.reads != "text":
        raise InputError("This fallback reads images, not text. Use task=image_folder, or another model.")
    if not purpose.is_log:
        raise InputError("Lines of text have no labels. Set a budget that needs none: max_disagreement=0.01.")
    if kind == "regression":
        raise InputError(
            "task.kind=regression is not supported for text: a cascade keeps only the top class."
        )
    file = Path(path).expanduser()
    numbers = np.array([number for number, _ in lines_of(file, encoding)])  # so a bad file is refused at once
    texts = (text for _, text in lines_of(file, encoding))
    task = task_from_datasets(
        texts, name=file.stem, kind=kind, max_gigabytes=max_gigabytes, collate_fn=collate_fn, purpose=purpose
    )
    notes = [f"Left out {blank:,} blank line(s)."] if (blank := numbers[-1] - len(numbers)) else []
    return replace(task, ids=numbers, notes=(*notes, *task.notes))
