"""Scoring every row with the fallback, once. Under `max_disagreement` its answers become the labels."""

import math
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.models.frozen import Frozen
from neuroevo.core.errors import InputError
from neuroevo.data.labels import MAX_CLASSES
from neuroevo.data.log import Inputs, joined
from neuroevo.data.rows import Rows
from neuroevo.data.tables.names import listing, match_names
from neuroevo.data.task import Task
from neuroevo.pipeline.context import Context
from neuroevo.runtimes.model import run_batched
from neuroevo.runtimes.onednn import fastest_linear

# The scores are saved in chunks, whose size limits the work that an interruption loses.
MAX_CHUNK_MACS = 10**12
MAX_CHUNK_ROWS = 16_384
MIN_CHUNK_ROWS = 64
TUNED_MACS = 10**8  # from this size, a model is scored with the faster library for its dense layers


def with_classes_of(model: Frozen, context: Context) -> Context:
    """Return the context with the model's outputs as its classes.

    Any labels move to `Rows.truth`, where they are used only for the error figures.
    """
    splits = context.splits
    task = splits.task
    width = len(model.reading.columns)
    if model.spec and model.spec.kind not in ("multilabel", "tagging"):
        return _with_spec(context, model, ())
    if width > MAX_CLASSES:
        raise InputError(f"The fallback has {width:,} outputs, and the limit is {MAX_CLASSES:,} classes.")
    classes = tuple(map(str, context.settings.fallback.classes or model.names)) or _default_names(task, width)
    if len(classes) != width or len(set(classes)) < width:
        raise InputError(f"The fallback has {width} classes. Name each once, in order, in fallback.classes.")
    if model.spec:
        return _with_spec(context, model, classes)
    matched = match_names(task.classes, classes)
    places = [
        classes.index(matched[name]) if name in matched else _as_number(name, width) for name in task.classes
    ]
    notes = []
    labelled = task.labelled and None not in places
    if labelled:
        index = torch.tensor(places, device=splits.train.y.device)
    elif task.labelled:
        unknown = [name for name, place in zip(task.classes, places, strict=True) if place is None]
        notes.append(
            f"The labels are not used, as the fallback has no class {listing(unknown, 3)}. "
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


def _with_spec(context: Context, model: Frozen, classes: tuple[str, ...]) -> Context:
    """Return the context of a fallback whose answer is not its top class. Any labels are dropped."""
    splits = context.splits
    parts: dict[str, Any] = {
        name: replace(rows, y=torch.zeros_like(rows.y).long()) for name, rows in splits.named().items()
    }
    task = replace(splits.task, classes=classes, labelled=False, positive=None, spec=model.spec)
    return replace(context, splits=replace(splits, task=task, **parts), own=model)


def _default_names(task: Task, width: int) -> tuple[str, ...]:
    """Return the names of the task's labels if they fit the outputs, and otherwise number the outputs."""
    numbered = all(_as_number(name, width) is not None for name in task.classes)
    return task.classes if len(task.classes) == width and not numbered else tuple(map(str, range(width)))


def _as_number(name: str, width: int) -> int | None:
    """Return the output that a label such as "3" stands for, or None."""
    return int(name) if name.isdecimal() and int(name) < width else None


def with_scores(context: Context, fallback: nn.Module, macs: int) -> Context:
    """Return the context with the fallback's scores on all its rows. The ranks share the work."""
    splits = context.splits
    step = int(np.clip(MAX_CHUNK_MACS // max(macs, 1), MIN_CHUNK_ROWS, MAX_CHUNK_ROWS))
    parts: dict[str, Any] = {name: rows for name, rows in splits.named().items() if len(rows)}
    numbers = count(1)
    total = sum(math.ceil(len(rows) / step) for rows in parts.values())
    is_tuned = macs >= TUNED_MACS and splits.train.x.is_cpu
    dense_layers = context.ranks.first(lambda: fastest_linear(context.latency)) if is_tuned else nullcontext

    def run(x: Inputs) -> Tensor:
        with dense_layers():
            return run_batched(fallback, x).cpu()

    with context.progress.phase("Scoring", total) as advance:

        def scores_of(x: Inputs) -> Tensor:
            name = f"scores{next(numbers)}"
            saved = context.ranks.first(lambda: context.checkpoints.load(name))
            if not saved:
                shares = [x[rows] for rows in _shares(len(x), context.ranks.size)]
                found = context.ranks.map(run, shares)
                saved = {"scores": joined(found).numpy()}
                context.checkpoints.save(name, saved)
            advance("the fallback scores each row once")
            return torch.from_numpy(saved["scores"])

        for name, rows in parts.items():
            scores = joined([scores_of(rows.x[at : at + step]) for at in range(0, len(rows), step)])
            parts[name] = _scored(rows, scores.to(rows.y.device), context)
    return replace(context, splits=replace(splits, **parts))


def _shares(n: int, ranks: int) -> list[slice]:
    size = math.ceil(n / ranks)
    return [slice(start, start + size) for start in range(0, n, size)]


def _scored(rows: Rows, scores: Tensor, context: Context) -> Rows:
    if context.settings.max_disagreement is None:
        return replace(rows, scores=scores)
    broken = ~scores.flatten(1).isfinite().all(1)
    if broken.any():
        raise InputError(
            f"The fallback gives NaN or infinite scores on {int(broken.sum()):,} rows, such as "
            f"{rows.ids[int(broken.int().argmax())]}. Check fallback.weights and fallback.transform."
        )
    if spec := context.spec:
        holds = None if rows.queries else spec.classes_in(spec.decode(scores))
        return replace(rows, scores=scores, holds=None if holds is None else holds.T.numpy(force=True))
    return replace(rows, y=scores.argmax(1), scores=scores, truth=rows.truth if context.own else rows.y)
