"""The thread that answers requests. It takes all that are waiting as one batch, and never waits for more."""

import asyncio
import logging
import threading
import traceback
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import NamedTuple

from neuroevo.bundle.predictor import RequestPredictor
from neuroevo.bundle.routers import ArrayPrediction
from neuroevo.core.batches import Batch, n_rows
from neuroevo.core.errors import InputError
from neuroevo.server.messages import Refusal, answers_of, batch_in
from neuroevo.server.settings import ServerSettings

BATCH_ROWS = 64  # no more requests join a batch of this size. Larger ones are no faster, and keep all waiting

Outcome = bytes | Refusal


class _Waiting(NamedTuple):
    body: bytes | bytearray
    outcome: "asyncio.Future[Outcome]"


class Batcher:
    """Answers requests in its own thread, so that the event loop stays free to read and refuse others.

    `observe` is called with the predictions of each batch, before their answers are sent.
    """

    def __init__(
        self,
        predictor: RequestPredictor,
        limits: ServerSettings,
        observe: Callable[[Sequence[ArrayPrediction]], None],
    ) -> None:
        self._predictor = predictor
        self._limits = limits
        self._observe = observe
        self._queue = SimpleQueue[_Waiting]()
        threading.Thread(target=self._work, name="neuroevo batcher", daemon=True).start()

    def submit(self, body: bytes | bytearray) -> "asyncio.Future[Outcome]":
        """Queue the body of a request, and return the future of its answer."""
        outcome = asyncio.get_running_loop().create_future()
        self._queue.put(_Waiting(body, outcome))
        return outcome

    def _work(self) -> None:
        while True:
            self._answer_next_batch()

    def _answer_next_batch(self) -> None:
        """Each request is encoded alone, so that no other changes how it is read."""
        taken: list[_Waiting] = []
        batches: list[Batch] = []
        while not taken or (sum(map(n_rows, batches)) < BATCH_ROWS and not self._queue.empty()):
            request = self._queue.get()
            try:
                batches.append(batch_in(request.body, self._predictor, self._limits))
                taken.append(request)
            except Exception as error:  # whatever went wrong, only this request may fail
                _send([request], [_refusal_for(error)])
        _send(taken, self._outcomes(batches))

    def _outcomes(self, batches: Sequence[Batch]) -> list[Outcome]:
        try:
            results = self._predictor.predict_each(batches)
            outcomes = [
                _refusal_for(own) if isinstance(own, InputError) else answers_of(own, self._predictor)
                for own in results
            ]
            self._observe([own for own in results if not isinstance(own, InputError)])
            return outcomes
        except Exception as error:  # such as a lack of memory
            if len(batches) == 1:
                return [_refusal_for(error)]
        return [outcome for batch in batches for outcome in self._outcomes([batch])]


def _refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return Refusal(error.status, str(error))  # without the traceback, which would keep the inputs alive
    if isinstance(error, InputError):
        return Refusal(422, str(error))
    if isinstance(error, RecursionError):
        return Refusal(422, "The inputs are nested too deeply.")
    if isinstance(error, MemoryError):
        return Refusal(413, "The server lacks the memory for these inputs. Send fewer or smaller ones.")
    # The error's message may quote an input, so only its type and its place are logged.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger(__name__).error("A request failed with %s:\n%s", type(error).__name__, frames)
    return Refusal(500, f"The server failed on this request ({type(error).__name__}).")


def _send(requests: Sequence[_Waiting], outcomes: Sequence[Outcome]) -> None:
    """Hand the outcomes to the event loop, and wake it only once."""
    futures = [request.outcome for request in requests]

    def finish() -> None:
        for future, outcome in zip(futures, outcomes, strict=True):
            if not future.cancelled():
                future.set_result(outcome)

    futures[0].get_loop().call_soon_threadsafe(finish)
