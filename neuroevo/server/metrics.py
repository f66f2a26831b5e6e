"""The server's figures, in Prometheus' format.

The workers write them into files in one folder, so that any worker can report those of all. prometheus_client
reads that folder's name from the environment as it is imported.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from neuroevo.bundle.predictor import Predictor
from neuroevo.bundle.routers import ArrayPrediction
from neuroevo.cascade.machine_check import Serves

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
BATCH_REQUESTS = (1, 2, 4, 8, 16, 32, 64)
AUDIT_COUNTERS = {
    "audited": "The stages' answers that the fallback has checked.",
    "disagreements": "The audited answers that differed from the fallback's.",
    "audit_seconds": "The time that the checks have taken.",
}


class ServerMetrics:
    """The metrics of one worker. `folder` is where prometheus_client keeps them."""

    def __init__(self, predictor: Predictor, folder: str) -> None:
        self._predictor = predictor
        self._all_workers = CollectorRegistry()
        MultiProcessCollector(self._all_workers, folder)
        common: Any = {"namespace": "neuroevo", "registry": None}
        self._requests = Counter("requests", "Requests to /predict, by HTTP status.", ["status"], **common)
        self._answered = self._requests.labels(200)
        self._seconds = Histogram(
            "request_seconds", "The latency of answered requests.", buckets=SECONDS, **common
        )
        self._batches = Histogram(
            "batch_requests", "The requests in a batch.", buckets=BATCH_REQUESTS, **common
        )
        rows = Counter("rows", "Rows, by the model that answered them.", ["stage", "name"], **common)
        names = [*predictor.stages, "fallback"]
        self._rows = [*map(rows.labels, range(len(names)), names), rows.labels("none", "unanswered")]

        self._audit = {
            key: Counter(f"audit_{key.removeprefix('audit_')}", text, **common)
            for key, text in AUDIT_COUNTERS.items()
        }
        self._audit_then = dict.fromkeys(AUDIT_COUNTERS, 0)
        gauges = {**common, "multiprocess_mode": "mostrecent"}
        self._state = Gauge("audit_state", "1 for the state of the audit.", ["state"], **gauges)
        if auditor := predictor.auditor:
            Gauge("audit_budget", "The share of answers that may differ.", **gauges).set(auditor.budget.rate)
        form = Gauge("form", "1 for the form in which the compressed stages run.", ["form"], **gauges)
        for serves in Serves:
            form.labels(serves.name.lower()).set(serves == predictor.serves)

    def show_state(self, state: str) -> None:
        """Record the state of the audit."""
        for name in ("off", "watching", "broken"):
            self._state.labels(name).set(name == state)

    def count_request(self, status: int, seconds: float) -> None:
        """Record a finished request."""
        if status != 200:
            self._requests.labels(status).inc()
            return
        self._answered.inc()
        self._seconds.observe(seconds)

    def count_batch(self, predictions: Sequence[ArrayPrediction]) -> None:
        """Record the rows of a batch, and what the audit has found in them."""
        if not predictions:
            return
        self._batches.observe(len(predictions))
        stage, answered = (
            np.concatenate([getattr(own, name) for own in predictions]) for name in ("stage", "answered")
        )
        for counter, count in zip(self._rows, np.bincount(stage + ~answered).tolist(), strict=False):
            if count:
                counter.inc(count)
        if auditor := self._predictor.auditor:
            now = auditor.counters()
            for key, counter in self._audit.items():
                counter.inc(now[key] - self._audit_then[key])
            self._audit_then = now

    def text(self) -> bytes:
        """Return the metrics of all the workers."""
        return generate_latest(self._all_workers)
