"""Measuring the `Cost` of a model on typical rows, through the latency table."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from neuroevo.core.batches import Batch, first_of, n_rows, take, tensors_of
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.log import Inputs, as_log, collated, without_long_rows
from neuroevo.nets.macs import counted
from neuroevo.runtimes.chains import earlier_parts
from neuroevo.runtimes.cost import Cost
from neuroevo.runtimes.latency import LatencyTable
from neuroevo.runtimes.machine_cache import digest
from neuroevo.runtimes.model import StageModel, bare, run_on_rows
from neuroevo.runtimes.registry import runtime_of
from neuroevo.runtimes.relay import Relay
from neuroevo.runtimes.timing import Work

# A model is timed on one row, and on a batch. The batch has the size of serving, within these limits.
MIN_ROWS = 8
MAX_ROWS = 256
MAX_VALUES = 2**24
MAX_BATCH_SECONDS = 0.4  # as far as the time of one row tells
MIN_ROW_SHARE = 0.001  # of the time of a call, each row costs at least this, whatever the noise says
HEAVY_SECONDS = 0.005  # beside a call this long, the work that a cascade adds to it is lost in the noise
STEPS_PER_DOUBLING = 8  # mean lengths of rows that are closer than this share their entries

Reader = Callable[[Batch], Batch]


class ModelTimer:
    """Times models on typical rows. Models that differ only in their weights share their times.

    Args:
        table: holds the times.
        x: the training rows, on the device of serving.
        batch_size: the rows in one call of the cascade.
    """

    def __init__(self, table: LatencyTable, x: Inputs, batch_size: int) -> None:
        self.table = table
        self._x = x
        self._batch_size = batch_size
        self._keys: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()

    def cost(self, model: nn.Module, reader: Reader | None = None) -> Cost:
        """Return the seconds that a model takes in a cascade, without those of earlier parts of its chain.

        The model must not be changed afterwards. `reader` turns a batch into its input, if that is not raw.
        """
        batch = reader(self.batch) if reader else self.batch
        runtime = runtime_of(model)
        seconds = partial(self._seconds, runtime.for_timing(model), batch)
        key = self._key(model, batch)
        one_row = seconds(key, self._spread(1), check=not runtime.sees_all_work)
        count = n_rows(batch)
        while count >= 4 and count * one_row > MAX_BATCH_SECONDS and one_row > HEAVY_SECONDS:
            count //= 2
        # The time of one row also tells apart models whose work outside PyTorch differs.
        all_rows = seconds(f"{key}, {_magnitude(one_row)}", self._spread(count))
        row = max((all_rows - one_row) / (count - 1), MIN_ROW_SHARE * one_row / count)
        if row > one_row:  # a batch can overflow the caches, and then it costs more than its rows alone
            return Cost(one_row if self._batch_size == 1 else all_rows / count)
        return Cost(row, one_row - row)

    def bare_seconds(self, model: nn.Module) -> float:
        """Return the seconds of one batch, if the owner of the model calls it without a cascade."""
        in_cascade = self.cost(model).mean(1, self._batch_size) * self._batch_size
        if in_cascade > HEAVY_SECONDS:
            return in_cascade
        count = min(self._batch_size, n_rows(self.batch))
        rows = take(self.batch, torch.from_numpy(self._spread(count)))
        with ExitStack() as stack:

            def prepare() -> Work:
                run, mode = bare(model, rows)
                stack.enter_context(torch.no_grad())
                stack.enter_context(mode())
                return partial(run, rows)

            key = f"{self._key(model, self.batch)}, {_magnitude(in_cascade)}, {count} rows, bare"
            seconds = self.table.seconds(key, prepare, device=_device_of(model, rows))
        return min(seconds * self._batch_size / count, in_cascade)

    @cached_property
    def batch(self) -> Batch:
        """The typical batch. Its rows go from short to long, and are padded as they would be in serving."""
        return collated(self._rows)

    @cached_property
    def _rows(self) -> Inputs:
        x = self._x
        sizes = as_log(x).sizes
        count = min(max(self._batch_size, MIN_ROWS), MAX_ROWS, max(int(MAX_VALUES / sizes.mean()), 2))
        if self._batch_size == 1:  # then no row is padded
            return x[np.full(count, np.abs(sizes - sizes.mean()).argmin())]
        n_lengths = min(self._batch_size, count)
        by_size = np.argsort(sizes, kind="stable")[_midpoints(len(x), n_lengths)]
        return without_long_rows(x[by_size[_midpoints(n_lengths, count)]])

    def _spread(self, count: int) -> np.ndarray:
        """Return the positions of `count` rows of the batch, which together have about its mean length."""
        return _midpoints(len(self._rows), count)

    def _seconds(self, model: Any, batch: Batch, key: str, rows: np.ndarray, check: bool = False) -> float:
        """Return the seconds for these rows of the batch."""
        relay = Relay(batch)

        def prepare() -> Work:
            if isinstance(model, StageModel):
                return partial(relay.scores, model, rows)
            return partial(run_on_rows, model, batch, rows)

        def run_earlier_parts() -> None:
            """Compute the hidden state, which also leaves the caches as they are in serving."""
            for part in earlier_parts(model):
                relay.scores(part, rows)

        between = run_earlier_parts if earlier_parts(model) else None
        device = _device_of(model, batch)
        key = f"{key}, {len(rows)} rows"
        return self.table.seconds(key, prepare, between=between, device=device, check=check)

    def _key(self, model: nn.Module, batch: Batch) -> str:
        """Describe the structure of a model and the shape of its input."""
        if model not in self._keys:
            mean_size = round(STEPS_PER_DOUBLING * math.log2(as_log(self._rows).sizes.mean()))
            inputs = _outline(tensors_of(batch)), mean_size
            name = f"{type(model).__name__} in {runtime_of(model).name}"
            self._keys[model] = f"{name} {digest([_structure_of(model, batch), inputs])}"
        return self._keys[model]


def _midpoints(total: int, count: int) -> np.ndarray:
    """Return the middle position of each of `count` equal parts of `total` positions."""
    return (2 * np.arange(count) + 1) * total // (2 * count)


def _magnitude(seconds: float) -> str:
    return f"about 2^{math.log2(seconds):.0f} s"


def _device_of(model: nn.Module, batch: Batch) -> torch.device:
    """Return the GPU of the model or of the batch if there is one, and otherwise the batch's device."""
    first = first_of(batch)
    return next((x for x in chain(model.parameters(), model.buffers()) if x.is_cuda), first).device


def _structure_of(model: Any, batch: Batch) -> object:
    """Describe all that is known to decide the time of a model, without its weights."""
    if isinstance(model, StageModel) and model.structure:
        return model.structure
    described: list[object] = [type(module).__qualname__ for module in model.modules()]
    described.append(_outline([*model.parameters(), *model.buffers()]))
    if runtime_of(model).sees_all_work or earlier_parts(model):  # its operators cannot be counted
        settings = {name: value for name, value in vars(model).items() if not name.startswith("_")}
        return described, _outline(settings | {"training": None})
    # The attributes of a PyTorch module may be counters or caches, so its operators describe it instead.
    with tolerating_errors():  # the user's code may refuse to be counted
        work = counted(model, batch, 2)
        described.append((work.macs, work.calls, work.values))
    return described


def _outline(value: Any) -> object:
    """Return what a value says about the work of a model, which leaves out all weights."""
    if isinstance(value, Tensor | np.ndarray):
        return str(value.dtype), None if isinstance(value, Tensor) and is_lazy(value) else tuple(value.shape)
    if isinstance(value, Mapping):
        return sorted((str(name), repr(_outline(item))) for name, item in value.items())
    if isinstance(value, list | tuple):
        return list(map(_outline, value))
    if isinstance(value, bytes):
        return len(value)
    return value if isinstance(value, int | str) else type(value).__name__
