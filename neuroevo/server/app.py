"""The routes of the server, as one worker serves them."""

import asyncio
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect

from neuroevo.bundle.predictor import RequestPredictor
from neuroevo.bundle.routers import ArrayPrediction
from neuroevo.server.batching import Batcher, Outcome
from neuroevo.server.messages import Refusal, description_of
from neuroevo.server.metrics import ServerMetrics
from neuroevo.server.settings import ServerSettings

BODY_SECONDS = 30  # a caller that takes longer to send its body loses its place in the queue
CALLER_CHECK_SECONDS = 1  # how often a waiting request checks that its caller is still there
JSON = "application/json"
# FastAPI can report requests and errors through OpenTelemetry, which environment variables switch on.
NO_TELEMETRY = dict.fromkeys(("tracing", "metrics", "logs", "operation_spans", "auto_configure"), False)


class Service:
    """The handlers of the routes. The workers share `folder`, for the metrics and the audit's alarm."""

    def __init__(self, predictor: RequestPredictor, settings: ServerSettings, folder: Path) -> None:
        self._predictor = predictor
        self._settings = settings
        self._alarm = folder / "budget_broken"
        self._metrics = ServerMetrics(predictor, str(folder))
        self._batcher = Batcher(predictor, settings, self._observe)
        self._n_open = 0

    def _audit_state(self) -> str:
        """Return the state of the audit, after telling the other workers of an alarm or hearing theirs."""
        if (auditor := self._predictor.auditor) is None:
            return "off"
        if auditor.broken:
            self._alarm.touch()
        elif self._alarm.exists():
            auditor.broken = True
        return "broken" if auditor.broken else "watching"

    def _observe(self, predictions: Sequence[ArrayPrediction]) -> None:
        self._metrics.count_batch(predictions)
        self._audit_state()

    async def predict(self, request: Request) -> Response:
        """Answer some inputs. An answer never depends on other requests that are served with it."""
        start = time.perf_counter()
        self._n_open += 1
        try:
            if self._n_open > (limit := self._settings.max_queue):
                raise Refusal(503, f"The queue is full, with {limit:,} requests (max_queue). Try again soon.")
            body = await self._body_of(request)
            self._audit_state()
            if isinstance(outcome := await self._outcome_of(request, body), Refusal):
                response = _response_to(outcome)
            else:
                response = Response(outcome, media_type=JSON)
        except Refusal as refusal:
            response = _response_to(refusal)
        finally:
            self._n_open -= 1
        self._metrics.count_request(response.status_code, time.perf_counter() - start)
        return response

    async def _outcome_of(self, request: Request, body: bytearray) -> Outcome:
        """Wait for the answer. If the caller leaves meanwhile, its request is dropped."""
        outcome = self._batcher.submit(body)
        while not (await asyncio.wait([outcome], timeout=CALLER_CHECK_SECONDS))[0]:
            if await request.is_disconnected():
                outcome.cancel()
                body.clear()  # which frees its memory, and leaves nothing to answer
                raise Refusal(408, "The caller has left.")
        return outcome.result()

    async def _body_of(self, request: Request) -> bytearray:
        """Read the body. One that is too large is refused unread if its size is declared, or else in time."""
        limit = self._settings.max_body_bytes
        body = bytearray()
        is_too_large = int(request.headers.get("content-length", 0)) > limit
        try:
            async with asyncio.timeout(BODY_SECONDS):
                chunks = request.stream()
                while not is_too_large and (chunk := await anext(chunks, None)) is not None:
                    body += chunk
                    is_too_large = len(body) > limit
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
        if is_too_large:
            raise Refusal(413, f"The body is larger than the limit of {limit:,} bytes (max_body_bytes).")
        return body

    async def health(self) -> dict[str, Any]:
        """Say that the server is up, and what answers its requests."""
        predictor = self._predictor
        return {
            "status": "ok",
            "kind": predictor.kind,
            "stages": predictor.stages,
            "form": predictor.serves.name.lower(),
            "audit": self._audit_state(),
        }

    async def metrics(self) -> Response:
        """Give the rows by stage, the latency and the audit's state of all workers, in Prometheus' format."""
        self._metrics.show_state(self._audit_state())
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)


def _response_to(refusal: Refusal) -> Response:
    headers = {"Retry-After": "1"} if refusal.status == 503 else None
    return Response(orjson.dumps({"detail": str(refusal)}), refusal.status, headers, JSON)


def app_for(predictor: RequestPredictor, settings: ServerSettings, folder: Path) -> FastAPI:
    """Return the application of one worker. Its OpenAPI page loads nothing from another host."""
    service = Service(predictor, settings, folder)
    app = FastAPIOffline(
        title="neuroevo", version=version("neuroevo"), redoc_url=None, telemetry=NO_TELEMETRY
    )
    app.post("/predict", openapi_extra=description_of(predictor))(service.predict)
    app.get("/health")(service.health)
    app.get("/metrics", response_class=Response)(service.metrics)
    return app
