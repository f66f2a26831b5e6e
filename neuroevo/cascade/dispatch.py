"""Routing a batch with a compiled kernel. `Cascade` and `Predictor` share this, so it imports no torch.

The kernel runs the range check and the leading stages that hold only graphs. Rows that they defer go to the
later stages and the fallback, which are called from here. The kernel then judges their scores too.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from neuroevo.core.batches import as_array
from neuroevo.core.errors import InputError
from neuroevo.core.threaded_calls import in_threads
from neuroevo.kernels.program import Program, Routing
from neuroevo.kernels.results import DEFERRED, field, row_words
from neuroevo.runtimes.relay import RowScorer, Scores

INT64 = np.dtype(np.int64)
THREAD_WORK = 2**23  # the edges that make a thread worth starting; reading an input counts as four edges


class Dispatch(ABC):
    """Passes the rows that a kernel has deferred from model to model.

    Attributes:
        program, routing: what the kernel reads.
        later: the models of the stages that are not in the program.
        fallback: the model for the rows that are left, if there is one.
    """

    program: Program
    routing: Routing
    later: Sequence[RowScorer]
    fallback: RowScorer | None

    def _hand_on(self, raw: Any, results: Any, n: int) -> None:
        """Pass the deferred rows to the stages that are not in the program, and then to the fallback."""
        if self.later:
            relay = self._relay(raw, for_stages=True)
        for number, model in enumerate(self.later, self.routing.n_stages):
            rows = (self._fates(results, n) == DEFERRED).nonzero()[0]
            if not len(rows):
                break
            self._record(number, self._checked(relay.scores(model, rows), rows), rows, results, n)
        if self.fallback is not None and len(rows := self._fates(results, n).nonzero()[0]):
            scores = self._relay(raw, for_stages=False).scores(self.fallback, rows)
            self._record(self.routing.last, self._checked(scores, rows), rows, results, n)

    def _checked(self, scores: Scores, rows: np.ndarray) -> Scores:
        """Check the shape of the scores, because the kernel that records them checks no bounds."""
        shape = scores.shape
        width = self.routing.n_classes or 1
        if len(shape) != 2 or shape[0] != len(rows) or shape[1] < width:
            raise InputError(f"Expected scores of shape [{len(rows)}, {width}], not {list(shape)}.")
        return scores

    @abstractmethod
    def _relay(self, raw: Any, for_stages: bool) -> Any:
        """Return a `Relay` of the batch as the stages get it, or else as the fallback does."""

    @abstractmethod
    def _fates(self, results: Any, n: int) -> np.ndarray:
        """Return the `[N]` routing state: 0 if a row is finished, and DEFERRED if a stage may see it."""

    @abstractmethod
    def _record(self, number: int, outputs: Any, rows: np.ndarray, results: Any, n: int) -> None:
        """Write into `results` what stage `number`, or the fallback, decides for these `rows`."""


class CpuDispatch(Dispatch):
    """Routes with the CPU's kernel. A large batch is shared among threads."""

    def _compile(self, kernels: Any) -> None:
        """Prepare the module `kernels.cpu` for this program and routing."""
        self._table = kernels.table_of(self.program, self.routing)
        self._run = kernels.entry_of_run()
        self._write = kernels.record
        self._row_words = row_words(self.routing.n_classes)
        first_edges = int(self.program.first_edge[self.program.first_group[:2][-1]])
        self._thread_rows = max(THREAD_WORK // (4 * self.routing.n_values + first_edges), 1)

    def route(self, address: int, n: int, raw: Any) -> np.ndarray:
        """Return the results for `n` rows, laid out as `kernels.results` describes.

        At `address` are the contiguous float32 values that the range check reads, and `raw` is for `_relay`.
        """
        results = np.empty(n * self._row_words, INT64)
        if n >= 2 * self._thread_rows and self._threads() > 1:
            any_deferred = self._run_in_threads(address, results, n)
        else:
            any_deferred = self._run(self._table, address, results, 0, n)
        if any_deferred:
            self._hand_on(raw, results, n)
        return results

    def _run_in_threads(self, address: int, results: np.ndarray, n: int) -> bool:
        threads = min(self._threads(), n // self._thread_rows)
        spans = pairwise(n * share // threads for share in range(threads + 1))
        return any(in_threads(lambda span: self._run(self._table, address, results, *span), spans))

    @abstractmethod
    def _threads(self) -> int:
        """Return the most threads that a call may use."""

    def _fates(self, results: np.ndarray, n: int) -> np.ndarray:
        return field(results, n, self.routing.n_classes, "fate")

    def _record(self, number: int, outputs: Any, rows: np.ndarray, results: np.ndarray, n: int) -> None:
        self._write(self._table, number, np.ascontiguousarray(as_array(outputs)), rows, results)
