"""A saved model on new rows: where they are answered and, if they have labels, how well."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neuroevo.cascade.module import Cascade
from neuroevo.cascade.signature import Signature
from neuroevo.core.errors import InputError
from neuroevo.core.seeds import generator
from neuroevo.data.duplicates import row_hashes
from neuroevo.data.tables.columns import as_text
from neuroevo.data.tables.names import listing, match_names
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.structure import Notes
from neuroevo.measure.latency import MAX_VALUES
from neuroevo.measure.scores import check_budget, class_scores
from neuroevo.serve.inputs import InputBatch

KEPT_ROWS = 16_384


class NoLabels(Exception):
    """Its message says why the rows cannot be scored."""


class Seen(NamedTuple):
    ids: list[Any]
    label: np.ndarray  # [N]: the model's answers; -1 for none
    fallback_label: np.ndarray | None
    cluster: np.ndarray  # [N]: the same for copies of a row
    x: Tensor  # the rows or, of many, a random sample


@torch.no_grad()
def run_on(cascade: Cascade, batches: Iterable[InputBatch]) -> Seen:
    device, rng = cascade.guard.low.device, generator(0, "rows to time")
    room = max(1, min(KEPT_ROWS, MAX_VALUES // math.prod(cascade.signature.shape)))
    ids, hashes, labels, alone, kept, keys = [], [], [], [], [], np.zeros(0)
    for names, rows in batches:
        x = rows.to(device)
        ids += list(names)
        hashes += row_hashes(rows)
        labels.append(cascade.predict(x).label.cpu())
        if cascade.fallback is not None:
            scores = cascade.fallback(x)
            alone.append(torch.where(scores.isfinite().all(1), scores.argmax(1), -1).cpu())
        kept.append(rows)
        keys = np.append(keys, rng.random(len(rows)))
        if len(keys) > 2 * room:
            kept, keys = _sampled(kept, keys, room)
    (sample,), _ = _sampled(kept, keys, room)
    fallback_label = torch.cat(alone).numpy() if alone else None
    return Seen(ids, torch.cat(labels).numpy(), fallback_label, np.array(hashes), sample.to(device))


def _sampled(parts: list[Tensor], keys: np.ndarray, room: int) -> tuple[list[Tensor], np.ndarray]:
    """The rows with the smallest random keys are a fair sample, however often this is done."""
    lucky = np.sort(np.argsort(keys)[:room])
    return [torch.cat(parts)[lucky]], keys[lucky]


def labels_of(path: Path, ids: Sequence[Any], signature: Signature, reading: Mapping[str, Any]) -> np.ndarray:
    """From a table's target column, or from the names of the images' folders. -1 where a row has none."""
    if not signature.classes:
        raise NoLabels("only a classifier is scored")
    if path.suffix.lower() == ".npy":
        raise NoLabels("an array has no labels. Name a .npy file of them in labels=")
    if signature.encoding is None:
        folders = [name.partition("/")[0] if "/" in name else None for name in ids]
        if not match_names(filter(None, dict.fromkeys(folders)), signature.classes):
            raise NoLabels("the images are not in folders named after the classes")
        return _indices(folders, signature.classes)

    source = signature.encoding.source
    if source.target is None:
        raise NoLabels("the model does not know its target column. Name a .npy file of labels in labels=")
    try:
        kind: Any = "number" if all(map(_is_number, signature.classes)) else "category"
        chunks = source.chunks(path, {source.target: kind}, ReadOptions(**reading), Notes())
        column = pd.concat(chunks)[source.target]
    except InputError as error:
        raise NoLabels(f"the target column cannot be read. {str(error).rstrip('.')}") from None
    if column.isna().all():
        raise NoLabels(f"the column {source.target} is empty")
    names = [None if absent else as_text(value) for value, absent in zip(column, column.isna(), strict=True)]
    return _indices(names, signature.classes)


def read_labels(path: Path, classes: Sequence[str]) -> np.ndarray:
    """A .npy file of class names or, where those are not numbers, of their positions."""
    if not classes:
        raise InputError("Only a classifier is scored. Remove labels=.")
    try:
        array = np.lib.format.open_memmap(path, mode="r")  # which cannot unpickle
    except ValueError:
        raise InputError(
            f"labels={path} is not a .npy file of numbers or text. Write one with numpy.save."
        ) from None
    if array.ndim != 1 or not len(array):
        raise InputError(f"labels={path} has shape {list(array.shape)}. Save one class for each row.")
    if array.dtype.kind in "iu" and not any(map(_is_number, classes)):
        if array.min() < 0 or array.max() >= len(classes):
            raise InputError(f"The labels must be class names, or positions from 0 to {len(classes) - 1}.")
        return np.array(array, dtype=np.int64)
    return _indices([as_text(value) for value in array.tolist()], classes)


def scored(cascade: Cascade, seen: Seen, labels: np.ndarray) -> dict[str, Any]:
    if len(labels) != len(seen.label):
        raise InputError(f"There are {len(labels):,} labels for {len(seen.label):,} rows. Give one for each.")
    known, guarantee = labels >= 0, (cascade.report or {}).get("guarantee")
    labels, own, cluster = labels[known], seen.label[known], seen.cluster[known]
    scores = {"samples": len(labels), "cascade": class_scores(own, labels, cascade.classes, None, cluster)}
    if seen.fallback_label is None or not guarantee:
        return scores | {"fallback": None, "budget": None}
    alone = seen.fallback_label[known]
    return scores | {
        "fallback": class_scores(alone, labels, cascade.classes, None, cluster),
        "budget": check_budget(own == labels, alone == labels, labels, cascade.classes, guarantee, cluster),
    }


def _indices(names: Sequence[str | None], classes: Sequence[str]) -> np.ndarray:
    distinct = [name for name in dict.fromkeys(names) if name is not None]
    index: dict[str | None, int] = {None: -1}
    for name in distinct:
        if not (found := match_names([name], classes)):
            raise InputError(
                f"The label {name!r} is not one of the model's classes: {listing(classes)}. "
                "Spell it alike, or leave those rows out."
            )
        index[name] = classes.index(found[name])
    return np.array([index[name] for name in names], dtype=np.int64)


def _is_number(name: str) -> bool:
    return name.removeprefix("-").replace(".", "", 1).isdecimal()
