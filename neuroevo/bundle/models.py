"""The models of a bundle. Each is an ONNX graph that runs in the runtime in which it was certified."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx

from neuroevo.core.batches import Batch, mapped, n_rows, take, tensors_of
from neuroevo.core.errors import InputError, one_line
from neuroevo.core.failures import raise_if_transient
from neuroevo.gp import formula
from neuroevo.gp.tree import Tree
from neuroevo.runtimes.onnx.options import ENCODER_KERNEL, RunOptions
from neuroevo.runtimes.onnx.runner import GraphRunner
from neuroevo.runtimes.onnx.unpadding import Padding
from neuroevo.runtimes.relay import STATE, Relay, Scores, State


class StoredGraph(GraphRunner):
    """A graph in a file, whose weights are mapped from the bundle's file of weights.

    The arguments and attributes are those of `OnnxModel` and `GraphRunner`.

    Attributes:
        shares_calls: whether the rows of several requests may run in one call. See `requests.py`.
    """

    shares_calls = False

    def __init__(
        self,
        path: Path,
        threads: int = 1,
        external: bool = True,
        padding: Sequence[Any] | None = None,
        options: dict[str, Any] | None = None,
        saves_memory: bool = False,
    ) -> None:
        self.threads = threads
        self.external = external
        self.padding = Padding(*padding) if padding else None
        self.saves_memory = saves_memory
        self._set_options(RunOptions(**(options or {})))
        with self._explaining_errors():
            self._open(path, onnx.load(path, "protobuf", load_external_data=False))

    def _threads(self) -> int:
        return self.threads

    def on_one_thread(self) -> Self:
        """Return a copy that runs on one thread, and leaves no session behind in this model."""
        single = copy(self)
        single.threads = 1
        single._sessions = {}
        return single

    @property
    def is_open(self) -> bool:
        """Whether its runtime could be loaded on this machine."""
        return bool(self._sessions)

    @property
    def can_share_calls(self) -> bool:
        """Whether a row can get the same bits whatever else is in its call, padding included."""
        needs_padding = any(not name.startswith(STATE) for name in self.ragged)
        return self.runtime == ENCODER_KERNEL and (self.padding is not None or not needs_padding)

    def share_calls(self) -> None:
        """Let the rows of several requests run in one call from now on."""
        self.shares_calls = self._session().row_by_row = True

    def apply(self, batch: Batch) -> np.ndarray:
        """Return the graph's output for a whole batch. The arrays of a tuple are its inputs in order."""
        if not n_rows(batch):  # some operators refuse an empty batch, and TopK kills the process
            return self.apply(mapped(batch, lambda x: np.ones((1, *x.shape[1:]), x.dtype)))[:0]
        arrays = tensors_of(batch)
        return self.on_arrays(
            {name: np.ascontiguousarray(arrays[name], kind) for name, kind in self.inputs.items()}
        )[0]


class StoredFallback(StoredGraph):
    """The model of last resort. If it fails on a row, nothing else can answer, so the caller is told."""

    def run(self, batch: Batch, rows: np.ndarray, state: State | None = None) -> tuple[Scores, State | None]:
        try:
            return super().run(batch, rows, state)
        except Exception as error:  # the runtimes' errors share no other base class
            raise_if_transient(error)
            cause = one_line(error).rpartition("Status Message: ")[2]
            raise InputError(f"The model cannot read these inputs: {cause}.") from error


@dataclass
class CombinedStage:
    """A stage that has a formula, or whose model reads the features of the evolved nets.

    Attributes:
        chains: for each variable of the formula, the parts of its model in the order in which they run.
        tree: the formula.
        features: computes the features of a batch.
        n_outputs: the outputs of an evolved net.
        predicts_errors: as in `ModelGroup`.
    """

    chains: Sequence[Sequence[StoredGraph]]
    tree: Tree
    features: Callable[[Batch], np.ndarray]
    n_outputs: int
    predicts_errors: bool

    reads_state = False
    shares_calls = False

    def run(self, batch: Batch, rows: np.ndarray, state: State | None = None) -> tuple[Scores, State | None]:
        batch = take(batch, rows)
        needs_features = not all(chain[-1].external for chain in self.chains)
        features = self.features(batch) if needs_features else None
        outputs = []
        for chain in self.chains:
            relay = Relay(batch if chain[-1].external else features)
            scores = [relay.scores(part, np.arange(len(rows))) for part in chain][-1]
            outputs.append(self._with_all_outputs(scores))
        with np.errstate(invalid="ignore"):  # NaN only defers its row
            return formula.evaluate(self.tree, outputs), None

    def _with_all_outputs(self, scores: np.ndarray) -> np.ndarray:
        """If a model lacks the output after the scores, add one that has no effect on the margin."""
        if scores.ndim > 2 or scores.shape[1] >= self.n_outputs:
            return scores
        neutral = np.zeros_like(scores[:, :1]) if self.predicts_errors else scores.min(1, keepdims=True)
        return np.hstack([scores, neutral])
