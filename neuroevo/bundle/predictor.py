"""`Predictor`, which serves a bundle without PyTorch."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from neuroevo.bundle.folder import CERTIFICATE, read_structure, reading
from neuroevo.bundle.loading import BundleLoader
from neuroevo.bundle.requests import SharedCallError
from neuroevo.bundle.routers import ArrayPrediction
from neuroevo.cascade.audit import Auditor, DisagreementBudget, audit_of
from neuroevo.cascade.machine_check import warn_of
from neuroevo.core.batches import Batch
from neuroevo.core.errors import InputError, whole_number


@dataclass
class _Comparison:
    """What the audit needs of the kind of output."""

    field: str
    graph: Any

    def differing(self, answers: np.ndarray, reference_scores: np.ndarray) -> np.ndarray:
        return self.graph.apply((answers, reference_scores))


class Predictor:
    """Serves a bundle on the CPU, with NumPy in place of PyTorch. Threads may share it.

    If this machine computes the compressed stages otherwise than the one that certified them, there is one
    warning, which says what serves in their place.

    Args:
        bundle: The folder that `neuroevo export format=bundle` or `export_bundle` has written.
        audit: The share of the stages' answers that the fallback checks, as in the method `audit`.
        threads: The threads for one call. The default is `OMP_NUM_THREADS`, or else one for each processor.

    Attributes:
        classes: The names of the classes, labels or tags, in the order of the scores.
        stages: The names of the stages.
        kind: The kind of output, such as "classification".
        certificate: The guarantee and the test figures of the run.
        serves: What answers on this machine, as a clause.
        auditor: The running audit, if there is one.
    """

    def __init__(self, bundle: str | Path, *, audit: float = 0, threads: int | None = None) -> None:
        threads = usual_threads() if threads is None else whole_number("threads", threads, 1)
        folder = Path(bundle).expanduser().resolve()
        structure = read_structure(folder)
        with reading(folder):
            loader = BundleLoader(folder, structure, threads)
            self._prepare(loader)
            self.reader = loader.reader()
            self._router, self._bypass = loader.routers()
            self._comparison = _Comparison(structure["output"]["field"], loader.functions.get("differing"))
            self.certificate: dict[str, Any] = json.loads((folder / CERTIFICATE).read_bytes())
            self.classes: tuple[str, ...] = tuple(structure["output"]["classes"])
            self.stages: tuple[str, ...] = tuple(stage["name"] for stage in structure["stages"])
            self.kind: str = structure["output"]["kind"]
        self.serves = loader.serves
        self.auditor: Auditor | None = None
        self.audit(audit)
        if self.serves != loader.expected:
            warn_of(self.serves, loader.missing)

    def _prepare(self, loader: BundleLoader) -> None:
        """Let a subclass change how the models run."""

    @property
    def field(self) -> str:
        """The field of a prediction that holds the answers: "label" or "value"."""
        return self._comparison.field

    def audit(self, share: float = 0.02, seed: int = 0, max_disagreement: float | None = None) -> Self:
        """Start checking a random share of the stages' answers, as `Cascade.audit` does."""
        budget = self.certificate["audit_budget"] and DisagreementBudget(**self.certificate["audit_budget"])
        if max_disagreement is not None:
            budget = DisagreementBudget.of(self.certificate, max_disagreement)
        macs = self._router.routing.macs.tolist()
        self.auditor = audit_of(
            share, seed, budget, self._comparison, macs, self._router.fallback is not None
        )
        return self

    def encode(self, inputs: Any) -> Batch:
        """Return the NumPy arrays that the models read, for any `inputs` that `predict` takes."""
        return self.reader.batch_of(inputs)

    def predict(self, inputs: Any) -> ArrayPrediction:
        """Return each row's answer, and the stage that gave it.

        Args:
            inputs: Texts or pairs of texts, queries with their documents, images (paths, bytes or PIL
                images), the rows of a table (a DataFrame or dicts) or arrays, whichever the model reads.
        """
        batch = self.reader.batch_of(inputs)
        if self.auditor is None:
            return self._router.predict(batch)
        return self._audited(batch, None)

    def _audited(self, batch: Batch, found: ArrayPrediction | None) -> ArrayPrediction:
        """Return the prediction that was `found`, or else a new one, after any audit has seen it."""
        predict = partial(self._router.predict, batch) if found is None else lambda: found
        if self.auditor is None:
            return predict()
        bypass = self._bypass.predict
        return self.auditor.served(predict, partial(bypass, batch), lambda rows: bypass(rows).scores, batch)


class RequestPredictor(Predictor):
    """Answers many requests at once, and gives each the same bits whichever others come with it."""

    def _prepare(self, loader: BundleLoader) -> None:
        loader.share_calls()

    def predict_each(self, batches: Sequence[Batch]) -> list[ArrayPrediction | InputError]:
        """Answer several results of `encode` together, each exactly as `predict` would answer it alone.

        A batch that the model cannot read gets its InputError in place of a prediction.
        """
        found: Sequence[ArrayPrediction | None] = [None] * len(batches)
        if len(batches) > 1 and not (self.auditor and self.auditor.broken):
            with suppress(InputError, SharedCallError):  # then each is tried alone
                found = self._router.predict_each(batches)
        results: list[ArrayPrediction | InputError] = []
        for batch, own in zip(batches, found, strict=True):
            try:
                results.append(self._audited(batch, own))
            except InputError as error:
                results.append(error)
        return results


def usual_threads() -> int:
    """Return `OMP_NUM_THREADS`, which PyTorch follows too, or the processors that this process may use."""
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(chosen):
        return int(chosen)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
