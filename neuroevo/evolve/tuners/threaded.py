"""Running a tuner that calls an evaluator, when the losses arrive only later through ask and tell.

A plain function cannot pause to wait for losses, so it runs in a thread of its own. The tuner and the caller
take turns and never run at once, so one seed still gives one result. A thread also keeps modes such as
`torch.no_grad` of the paused tuner away from the caller.
"""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

import numpy as np
import torch

from neuroevo.core.ranks import Ranks
from neuroevo.nets.batch import GraphBatch

Result = TypeVar("Result")


class _WaitingEvaluator:
    """An `Evaluator` that passes each request to another thread, and waits for its answer."""

    device = torch.device("cpu")

    def __init__(self) -> None:
        self.ranks = Ranks()
        self.requests: SimpleQueue[GraphBatch | None] = SimpleQueue()  # None: the tuner has ended
        self.answers: SimpleQueue[np.ndarray | None] = SimpleQueue()  # None: no losses will come

    def samples(self, *_: Any, **__: Any) -> list[Callable[[Any], np.ndarray]]:
        return [lambda net: self.validation_losses(net.graphs)]

    def validation_losses(self, graphs: GraphBatch) -> np.ndarray:
        self.requests.put(graphs)
        if (losses := self.answers.get()) is None:
            raise GeneratorExit  # it is not an `Exception`, so the tuner's own error handling lets it pass
        return losses


def as_generator(tune: Callable[[Any], Result]) -> Generator[GraphBatch, np.ndarray, Result]:
    """Call `tune(evaluator)` once. Yield each batch of graphs that it wants scored, and return its result.

    An error in `tune` is raised here. The thread ends when the generator ends or is garbage collected.
    """
    evaluator = _WaitingEvaluator()
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(tune(evaluator))
        except BaseException as error:
            outcome.set_exception(error)
        evaluator.requests.put(None)

    Thread(target=run, name="neuroevo tuner", daemon=True).start()
    try:
        while (graphs := evaluator.requests.get()) is not None:
            evaluator.answers.put((yield graphs))
    finally:
        evaluator.answers.put(None)
    return outcome.result()
