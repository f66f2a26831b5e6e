"""Whether a traced copy gives the model's scores at every length and batch size.

Tracing follows one way through any code that asks for a shape, and the exporter does not say so.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.models.frozen import Frozen
from neuroevo.core.batches import Batch, tensors_of
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.inputs import subsample
from neuroevo.data.layout import Layout
from neuroevo.data.log import BATCH_VALUES, Inputs, Log, collated, spans_of, without_long_rows
from neuroevo.runtimes.onnx.model import OnnxModel

ALIKE = 0.01  # of the scores' spread: how far a float copy may be from the model
LEAST_LOG_PROBABILITY = -8.0  # below it, a model that gives probabilities is mostly rounding
SECONDS = 1.0  # modelled, for the copy's runs on all the lengths; and again for the batch sizes
LENGTH_COUNTS = (1024, 512, 256, 128, 64, 32, 16, 8)
BATCH_SIZES, ALWAYS_TRIED = (1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256), 3
LONG_ROW = BATCH_VALUES // 32  # values; beyond these, the time may grow with the square of the length


def batches_to_check(x: Inputs, copy: OnnxModel) -> Iterator[Batch]:
    """Yield batches of the rows `x` in as many sizes and lengths as `copy` can run in a few seconds."""
    assert copy.seconds is not None
    lengths = _of_each_length(x, *copy.seconds) if isinstance(x, Log) and x.layout.is_ragged else ()
    return chain(_of_each_size(x, copy.seconds[0]), lengths)


@torch.no_grad()
def differing_shape(
    copy: Callable[[Batch], Tensor], model: nn.Module, batches: Iterable[Batch], spread: float
) -> list[int] | None:
    """Return the shape of the first batch on which `copy` does not give the model's scores, if there is one.

    `spread` is the standard deviation of the scores. A batch that the model itself refuses proves nothing.
    """
    for batch in batches:
        expected = None
        with tolerating_errors():
            expected = model(batch).cpu()
        if expected is None:
            continue
        errors = _comparable(copy(batch).cpu(), model) - _comparable(expected, model)
        if not (errors.abs().mean(1)[expected.isfinite().all(1)] <= ALIKE * spread).all():
            return list(max(tensors_of(batch).values(), key=Tensor.numel).shape)
    return None


def _comparable(scores: Tensor, model: nn.Module) -> Tensor:
    if isinstance(model, Frozen) and model.reading.probabilities:
        return scores.log_softmax(1).clamp(min=LEAST_LOG_PROBABILITY)
    return scores


def _of_each_size(x: Inputs, row_seconds: float) -> Iterator[Batch]:
    rows = without_long_rows(x[subsample(len(x), max(BATCH_SIZES))])
    most = max(len(rows[span]) for span in spans_of(rows))
    for size, total in zip(BATCH_SIZES, np.cumsum(BATCH_SIZES), strict=True):
        if size <= ALWAYS_TRIED or (total * row_seconds <= SECONDS and size <= most):
            yield collated(rows[:size])


def _of_each_length(x: Log, row_seconds: float, call_seconds: float) -> Iterator[Batch]:
    """Each batch has a row of that length, cut from a longer one if need be, and the shortest row, padded."""
    order = np.argsort(x.sizes, kind="stable")
    shortest = collated(x[order[:1]])
    ends = [longest_axis(shortest, x.layout), longest_axis(collated(x[order[-1:]]), x.layout)]
    for count in LENGTH_COUNTS:
        lengths = np.unique(np.geomspace(ends[0], ends[1], count).round().astype(int))
        sizes = np.interp(lengths, ends, x.sizes[order[[0, -1]]])
        rows = sizes / x.sizes.mean() * np.maximum(sizes / LONG_ROW, 1)
        if (call_seconds + row_seconds * rows).sum() <= SECONDS:
            break
    yield shortest
    for length, size in zip(lengths.tolist(), sizes.round(), strict=True):
        source = order[x.sizes[order].searchsorted(size)]
        yield _cut(collated(x[[source, order[0]]]), shortest, length, x.layout)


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
    whole = longest_axis(batch, layout)
    if whole <= length:
        return batch
    tensors, unpadded = tensors_of(batch), tensors_of(shortest)
    ragged = [field.name for field in layout.fields if None in field.shape]
    pads_right = all(_begins_with(tensors[name][1], unpadded[name][0]) for name in ragged)
    for field in layout.fields:
        tensor = tensors[field.name]
        if not field.shape and tensor[0] == whole:  # each row's length
            tensor = tensor.clamp(max=length)
        for axis, fixed in enumerate(field.shape, 1):
            if fixed is None:
                kept = max(tensor.shape[axis] * length // whole, unpadded[field.name].shape[axis])
                tensor = tensor.narrow(axis, 0 if pads_right else tensor.shape[axis] - kept, kept)
        tensors[field.name] = tensor.contiguous()
    return layout.packed(tensors)


def _begins_with(padded: Tensor, row: Tensor) -> bool:
    return torch.equal(padded[tuple(map(slice, row.shape))], row)
