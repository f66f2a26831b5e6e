"""Checking that a traced model gives the scores of its module at every length and batch size.

Where the module's code branches on a shape, tracing follows only one branch, and the exporter does not warn.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.core.batches import Batch, tensors_of
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.inputs import subsample
from neuroevo.data.layout import Layout
from neuroevo.data.log import BATCH_VALUES, Inputs, as_log, collated, spans_of, without_long_rows

TOLERANCE = 0.01  # a row's mean error, as a share of the standard deviation of the scores
MIN_LOG_PROBABILITY = -8.0  # below this, the logarithm of a model's probability is mostly rounding error
CHECK_SECONDS = 1.0  # the estimated time for checking the lengths, and again for the batch sizes
LENGTH_COUNTS = (1024, 512, 256, 128, 64, 32, 16, 8)  # the first number of lengths that fits the time is used
BATCH_SIZES = (1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256)
ALWAYS_CHECKED_SIZE = 3  # batches up to this size are checked however long they take
LONG_ROW_VALUES = BATCH_VALUES // 32  # beyond this size, the time may grow with the square of the length


def batches_to_check(x: Inputs, seconds: Sequence[float]) -> Iterator[Batch]:
    """Yield batches of the rows `x`, in as many sizes and lengths as a model can run in a few seconds.

    `seconds` is the model's latency per row and per call.
    """
    lengths = _of_each_length(x, *seconds) if as_log(x).layout.is_ragged else ()
    return chain(_of_each_size(x, seconds[0]), lengths)


@torch.no_grad()
def differing_shape(
    traced: Callable[[Batch], Tensor], module: nn.Module, batches: Iterable[Batch], spread: float
) -> list[int] | None:
    """Return the shape of the first batch on which `traced` does not give the module's scores, or None.

    `spread` is the standard deviation of the scores. A batch that the module itself refuses is skipped.
    """
    for batch in batches:
        expected = None
        with tolerating_errors():
            expected = module(batch).cpu()
        if expected is None:
            continue
        errors = _comparable(traced(batch).cpu(), module) - _comparable(expected, module)
        if not (
            errors.flatten(1).abs().mean(1)[expected.flatten(1).isfinite().all(1)] <= TOLERANCE * spread
        ).all():
            return list(max(tensors_of(batch).values(), key=Tensor.numel).shape)
    return None


def _comparable(scores: Tensor, module: nn.Module) -> Tensor:
    """Ignore the tiny probabilities of a user's model. Only such a model has a `reading` of its outputs."""
    reading = getattr(module, "reading", None)
    if reading is None or not reading.probabilities:
        return scores
    if reading.kind == "multilabel":
        return scores.clamp(MIN_LOG_PROBABILITY, -MIN_LOG_PROBABILITY)
    return scores.log_softmax(-1).clamp(min=MIN_LOG_PROBABILITY)


def _of_each_size(x: Inputs, row_seconds: float) -> Iterator[Batch]:
    rows = without_long_rows(x[subsample(len(x), max(BATCH_SIZES))])
    largest_batch = max(len(rows[span]) for span in spans_of(rows))
    for size, rows_so_far in zip(BATCH_SIZES, np.cumsum(BATCH_SIZES), strict=True):
        is_affordable = rows_so_far * row_seconds <= CHECK_SECONDS and size <= largest_batch
        if size <= ALWAYS_CHECKED_SIZE or is_affordable:
            yield collated(rows[:size])


def _of_each_length(x: Any, row_seconds: float, call_seconds: float) -> Iterator[Batch]:
    """Yield batches of two rows: one that is cut to each length in turn, and the shortest row, padded."""
    order = np.argsort(x.sizes, kind="stable")
    shortest = collated(x[order[:1]])
    length_range = [longest_axis(shortest, x.layout), longest_axis(collated(x[order[-1:]]), x.layout)]
    for count in LENGTH_COUNTS:
        lengths = np.unique(np.geomspace(length_range[0], length_range[1], count).round().astype(int))
        sizes = np.interp(lengths, length_range, x.sizes[order[[0, -1]]])
        in_mean_rows = sizes / x.sizes.mean() * np.maximum(sizes / LONG_ROW_VALUES, 1)
        if (call_seconds + row_seconds * in_mean_rows).sum() <= CHECK_SECONDS:
            break
    yield shortest
    for length, size in zip(lengths.tolist(), sizes.round(), strict=True):
        long_enough = order[x.sizes[order].searchsorted(size)]
        yield _cut(collated(x[[long_enough, order[0]]]), shortest, length, x.layout)


def longest_axis(batch: Batch, layout: Layout) -> int:
    """Return the size of the longest ragged axis of `batch`."""
    tensors = tensors_of(batch)
    return max(
        tensors[field.name].shape[axis]
        for field in layout.fields
        for axis, size in enumerate(field.shape, 1)
        if size is None
    )


def _cut(batch: Batch, shortest: Batch, length: int, layout: Layout) -> Batch:
    """Shorten the first row of `batch` to `length`. Its second row, `shortest`, loses only padding."""
    full_length = longest_axis(batch, layout)
    if full_length <= length:
        return batch
    tensors = tensors_of(batch)
    unpadded = tensors_of(shortest)
    ragged = [field.name for field in layout.fields if None in field.shape]
    pads_right = all(_begins_with(tensors[name][1], unpadded[name][0]) for name in ragged)
    for field in layout.fields:
        tensor = tensors[field.name]
        if not field.shape and tensor[0] == full_length:  # this input holds the length of each row
            tensor = tensor.clamp(max=length)
        for axis, fixed_size in enumerate(field.shape, 1):
            if fixed_size is None:
                kept = max(tensor.shape[axis] * length // full_length, unpadded[field.name].shape[axis])
                tensor = tensor.narrow(axis, 0 if pads_right else tensor.shape[axis] - kept, kept)
        tensors[field.name] = tensor.contiguous()
    return layout.packed(tensors)


def _begins_with(padded: Tensor, row: Tensor) -> bool:
    return torch.equal(padded[tuple(map(slice, row.shape))], row)
