"""The fallback's scores for every row, computed once. Under `max_disagreement` its answers are the labels."""

from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.models.frozen import Frozen
from neuroevo.core.errors import InputError
from neuroevo.data.labels import MAX_CLASSES
from neuroevo.data.log import Inputs
from neuroevo.data.rows import Rows
from neuroevo.data.tables.names import listing, match_names
from neuroevo.data.task import Task
from neuroevo.pipeline.context import Context
from neuroevo.runtimes.model import run_batched

SAVED_MACS, SAVED_ROWS = 10**12, 16_384  # the most work that an interruption loses


def with_classes_of(model: Frozen, context: Context) -> Context:
    """The classes become the model's outputs. Labels are kept apart, for the error figures alone."""
    splits, given = context.splits, context.settings.fallback.classes
    task, width = splits.task, len(model.reading.columns)
    if width > MAX_CLASSES:
        raise InputError(f"The fallback has {width:,} outputs, and the limit is {MAX_CLASSES:,} classes.")
    classes = tuple(map(str, given or model.names)) or _names(task, width)
    if len(classes) != width or len(set(classes)) < width:
        raise InputError(f"The fallback has {width} classes. Name each once, in order, in fallback.classes.")
    matched, notes = match_names(task.classes, classes), list[str]()
    places = [
        classes.index(matched[name]) if name in matched else _place(name, width) for name in task.classes
    ]
    if labelled := task.labelled and None not in places:
        index = torch.tensor(places, device=splits.train.y.device)
    elif task.labelled:
        strays = [name for name, place in zip(task.classes, places, strict=True) if place is None]
        notes.append(
            f"The labels are not used, as the fallback has no class {listing(strays, 3)}. "
            "To get the error figures, name its outputs in fallback.classes."
        )
        context.progress.say(f"Note: {notes[0]}")
    parts: dict[str, Any] = {
        name: replace(rows, y=torch.zeros_like(rows.y).long(), truth=index[rows.y] if labelled else None)
        for name, rows in splits.named().items()
    }
    positive = matched.get(task.positive or "")
    task = replace(task, classes=classes, labelled=labelled, positive=positive, notes=(*task.notes, *notes))
    return replace(context, splits=replace(splits, task=task, **parts), own=model)


def _names(task: Task, width: int) -> tuple[str, ...]:
    numbered = all(_place(name, width) is not None for name in task.classes)
    return task.classes if len(task.classes) == width and not numbered else tuple(map(str, range(width)))


def _place(name: str, width: int) -> int | None:
    return int(name) if name.isdecimal() and int(name) < width else None


def with_scores(context: Context, fallback: nn.Module, macs: int) -> Context:
    """Of a model that is not trained here, and of any whose answers are to be the labels."""
    splits, step = context.splits, int(np.clip(SAVED_MACS // max(macs, 1), 64, SAVED_ROWS))
    parts: dict[str, Any] = {name: rows for name, rows in splits.named().items() if len(rows)}
    numbers, total = count(1), sum(-(-len(rows) // step) for rows in parts.values())
    with context.progress.phase("Scoring", total) as advance:

        def scores_of(x: Inputs) -> Tensor:
            name = f"scores{next(numbers)}"
            if not (saved := context.ranks.first(lambda: context.checkpoints.load(name))):
                shares = [x[rows] for rows in _shares(len(x), context.ranks.size)]
                found = context.ranks.map(lambda share: run_batched(fallback, share).cpu(), shares)
                context.checkpoints.save(name, saved := {"scores": torch.cat(found).numpy()})
            advance("the fallback scores each row once")
            return torch.from_numpy(saved["scores"])

        for name, rows in parts.items():
            scores = torch.cat([scores_of(rows.x[at : at + step]) for at in range(0, len(rows), step)])
            parts[name] = _scored(rows, scores.to(rows.y.device), context)
    return replace(context, splits=replace(splits, **parts))


def _shares(n: int, ranks: int) -> list[slice]:
    return [slice(start, start + -(-n // ranks)) for start in range(0, n, -(-n // ranks))]


def _scored(rows: Rows, scores: Tensor, context: Context) -> Rows:
    if context.settings.max_disagreement is None:
        return replace(rows, scores=scores)
    if (broken := ~scores.isfinite().all(1)).any():
        raise InputError(
            f"The fallback gives NaN or infinite scores on {int(broken.sum()):,} rows, such as "
            f"{rows.ids[int(broken.int().argmax())]}. Check fallback.weights and fallback.transform."
        )
    return replace(rows, y=scores.argmax(1), scores=scores, truth=rows.truth if context.own else rows.y)
