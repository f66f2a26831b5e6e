"""Running a saved model on new rows, reading their labels, and scoring its answers."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from neuroevo.cascade.module import Cascade
from neuroevo.cascade.router import fallback_scores
from neuroevo.cascade.signature import Signature
from neuroevo.core.batches import Batch, mapped, take
from neuroevo.core.errors import InputError
from neuroevo.core.seeds import generator
from neuroevo.data.fingerprint import possibly_fitted
from neuroevo.data.log import Inputs, as_log, hashes_of, map_batches
from neuroevo.data.near_duplicates import first_members, merged, near_duplicates
from neuroevo.data.tables.columns import as_text
from neuroevo.data.tables.names import listing, match_names
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.structure import Notes
from neuroevo.measure.latency import MAX_VALUES
from neuroevo.measure.scores import check_budget, class_scores
from neuroevo.measure.workload import Workload

KEPT_ROWS = 16_384  # the most rows that are kept in memory, to be timed and searched for near-duplicates


class NoLabels(Exception):
    """The rows cannot be scored. The message says why."""


class Seen(NamedTuple):
    """What a cascade and its fallback answered on N new rows, and how those rows are related."""

    ids: list[Any]
    label: np.ndarray  # [N]: the model's classes, or 0 for an answer of another kind; -1 for none
    fallback_label: np.ndarray | None  # [N]; None without a fallback
    cluster: np.ndarray  # [N]: the same for duplicates and near-duplicates
    independent: np.ndarray  # the positions of rows that are unrelated to each other
    fitted: np.ndarray  # [N]: whether the run may have been fitted on the row
    rows: Workload  # all the rows, or a random sample if there are many
    differs: np.ndarray  # [N]: whether a stage's answer differs from the fallback's
    holds: np.ndarray  # [N, classes]: if an answer has several classes, those in the fallback's; else [N, 0]
    lost: np.ndarray  # the same for those that only the fallback's answer has


def run_on(
    cascade: Cascade,
    parts: Iterable[tuple[Sequence[Any], Inputs]],
    advance: Callable[[int], object] = lambda rows: None,
) -> Seen:
    """Get the cascade's and the fallback's answer for every row. The fallback runs once on each.

    Args:
        cascade: The model to check.
        parts: Pairs of ids and their rows. The rows are any number of tensors, or a single log.
        advance: Called after each batch with the number of rows that are done.
    """
    device = cascade.guard.low.device
    n_done = 0

    def answers(x: Batch) -> torch.Tensor:
        nonlocal n_done
        found = _compared(cascade, x)
        advance(n_done := n_done + len(found))
        return found

    rng = generator(0, "rows to time")
    room = max(1, min(KEPT_ROWS, MAX_VALUES // math.prod(cascade.signature.shape)))
    ids, hashes, results = list[Any](), list[int](), []
    kept, keys, places = [], np.zeros(0), np.arange(0)  # the sample: its rows, random keys and positions
    for names, rows in parts:
        results.append(map_batches(lambda x: answers(mapped(x, lambda tensor: tensor.to(device))), rows))
        hashes += hashes_of(rows).tolist()
        kept.append(rows)
        keys = np.append(keys, rng.random(len(rows)))
        places = np.append(places, len(ids) + np.arange(len(rows)))
        ids += list(names)
        if len(keys) > 2 * room:
            kept, keys, places = _sampled(kept, keys, places, room)
    (sample,), _, places = _sampled(kept, keys, places, room)
    table = torch.cat(results).numpy()
    label, fallback_label, stage, macs, differs = table.T[:5]
    holds, lost = np.split(table[:, 5:] > 0, 2, axis=1)
    timed = Workload(sample.to(device), stage[places], macs[places])
    cluster, independent = _related(np.array(hashes), sample, places)
    fitted = possibly_fitted(np.array(hashes), (cascade.report or {}).get("fitted_on"))
    fallback_label = None if cascade.fallback is None else fallback_label
    return Seen(ids, label, fallback_label, cluster, independent, fitted, timed, differs > 0, holds, lost)


def _compared(cascade: Cascade, x: Batch) -> torch.Tensor:
    """Return a row of integers for each input: both labels, the stage, MACs, `differs`, `holds`, `lost`."""
    output = cascade.signature.output
    found = cascade.predict(x)
    answers = getattr(found, output.field).cpu()
    reference = answers.clone()
    differs = torch.zeros(len(answers), dtype=torch.bool)
    by_stages = (found.stage < len(cascade.stages)).nonzero()[:, 0].cpu()
    if cascade.fallback is not None and len(by_stages):
        scores = fallback_scores(cascade.fallback, take(x, by_stages))
        reference[by_stages] = output.answers(scores, output.is_valid(scores)).to(reference.dtype)
        differs[by_stages] = output.differing(answers[by_stages], scores)
    labels = [answers, reference] if cascade.signature.top_classes else [found.answered.cpu().long() - 1] * 2
    table = torch.stack([*labels, found.stage.cpu(), found.macs.cpu(), differs], 1)
    holds, kept = map(output.classes_in, (reference, answers))
    return table if holds is None or kept is None else torch.cat([table, holds, holds & ~kept], 1)


def _related(hashes: np.ndarray, sample: Inputs, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's cluster, and the positions of one row from each.

    Near-duplicates can be sought only in the `sample`, which is the rows at these `places`. If it has any,
    the other rows cannot be taken as independent.
    """
    exact = first_members(hashes[places])
    is_finite = bool(np.isfinite(as_log(sample).content()).all())
    near = near_duplicates([sample], exact) if is_finite else exact
    in_sample = np.arange(len(hashes))
    in_sample[places] = places[near]
    cluster = merged(hashes, in_sample)
    return cluster, np.unique(cluster if np.array_equal(near, exact) else places[near])


def _sampled(
    parts: list[Any], keys: np.ndarray, places: np.ndarray, room: int
) -> tuple[list[Inputs], np.ndarray, np.ndarray]:
    """Keep the `room` rows with the smallest random keys. Repeating this still gives a uniform sample."""
    chosen = np.sort(np.argsort(keys)[:room])
    return [(torch.cat(parts) if len(parts) > 1 else parts[0])[chosen]], keys[chosen], places[chosen]


def labels_of(path: Path, ids: Sequence[Any], signature: Signature, reading: Mapping[str, Any]) -> np.ndarray:
    """Read the `[N]` class indices from a table's target column, or from the names of image folders.

    A row without a label gets -1. `reading` holds the options for reading a table. Raises `NoLabels` if the
    input at `path` has no labels.
    """
    if not signature.top_classes:
        raise NoLabels("only a classifier with one label is scored")
    if path.suffix.lower() == ".npy":
        raise NoLabels("an array has no labels. Name a .npy file of them in labels=")
    if signature.encoding is None:
        if not path.is_dir():
            raise NoLabels(f"{path.name} has no labels. Name a .npy file of them in labels=")
        folders = [name.partition("/")[0] if "/" in name else None for name in ids]
        if not match_names(filter(None, dict.fromkeys(folders)), signature.classes):
            raise NoLabels("the files are not in folders named after the classes")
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
    """Read the `[N]` class indices from a .npy file, whose values are as in `class_indices`."""
    if not classes:
        raise InputError("Only a classifier with one label is scored. Remove labels=.")
    try:
        array = np.lib.format.open_memmap(path, mode="r")  # unlike np.load, it can never unpickle
    except ValueError:
        raise InputError(
            f"labels={path} is not a .npy file of numbers or text. Write one with numpy.save."
        ) from None
    if array.ndim != 1 or not len(array):
        raise InputError(f"labels={path} has shape {list(array.shape)}. Save one class for each row.")
    return class_indices([as_text(value) for value in array.tolist()], classes)


def class_indices(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Return the class index of each label.

    A label is the name of a class. If no class has a number as its name, the labels may also be the indices.
    """
    if any(map(_is_number, classes)) or not all(name.removeprefix("-").isdecimal() for name in names):
        return _indices(names, classes)
    if (places := np.array(names, dtype=np.int64)).min() < 0 or places.max() >= len(classes):
        raise InputError(f"The labels must be class names, or positions from 0 to {len(classes) - 1}.")
    return places


def check_count(labels: np.ndarray, rows: int) -> None:
    """Raise an InputError unless there is one label for each row."""
    if len(labels) != rows:
        raise InputError(f"There are {len(labels):,} labels for {rows:,} rows. Give one for each.")


def scored(cascade: Cascade, seen: Seen, labels: np.ndarray) -> dict[str, Any]:
    """Score the cascade and its fallback on the rows that have a label, and check the added error."""
    check_count(labels, len(seen.label))
    known = labels >= 0
    guarantee = (cascade.report or {}).get("guarantee")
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
                "Spell it as the model does, or leave those rows out."
            )
        index[name] = classes.index(found[name])
    return np.array([index[name] for name in names], dtype=np.int64)


def _is_number(name: str) -> bool:
    return name.removeprefix("-").replace(".", "", 1).isdecimal()
