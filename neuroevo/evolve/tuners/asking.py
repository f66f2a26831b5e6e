"""Any tuner behind ask and tell. It runs in a thread of its own, which waits whenever it needs losses.

The two threads never run at once, so one seed still gives one result.
"""

import weakref
from queue import SimpleQueue
from threading import Thread
from typing import Any

import numpy as np
import torch

from neuroevo.core.ranks import Ranks
from neuroevo.evolve.evaluator import Sample
from neuroevo.evolve.tuners.base import Generation, Tuned, Tuner
from neuroevo.nets.batch import GraphBatch


class _AbandonedError(BaseException):
    """No losses will come."""


class _AskingEvaluator:
    def __init__(self) -> None:
        self.device, self.ranks = torch.device("cpu"), Ranks()
        self.questions: SimpleQueue[GraphBatch | Tuned | Exception] = SimpleQueue()
        self.answers: SimpleQueue[np.ndarray | None] = SimpleQueue()

    def samples(self, *_: Any, **__: Any) -> list[Sample]:
        return [self._losses]

    def _losses(self, net: Any) -> np.ndarray:
        return self.validation_losses(net.graphs)

    def validation_losses(self, graphs: GraphBatch) -> np.ndarray:
        self.questions.put(graphs)
        if (losses := self.answers.get()) is None:
            raise _AbandonedError
        return losses

    def serve(self, tuner: Tuner, generation: Generation, rng: np.random.Generator) -> None:
        try:
            self.questions.put(tuner.tune(generation, self, rng))
        except Exception as error:
            self.questions.put(error)
        except _AbandonedError:
            pass


class Tuning:
    """One generation's. `graphs` are to be scored next: the tuner's trials, or once `done` its result."""

    def __init__(self, tuner: Tuner, generation: Generation, rng: np.random.Generator) -> None:
        self._evaluator = evaluator = _AskingEvaluator()
        weakref.finalize(self, evaluator.answers.put, None).atexit = False
        Thread(target=evaluator.serve, args=(tuner, generation, rng), daemon=True).start()
        self._wait()

    def tell(self, losses: np.ndarray) -> None:
        self._evaluator.answers.put(losses.copy())
        self._wait()

    def _wait(self) -> None:
        if isinstance(found := self._evaluator.questions.get(), Exception):
            self._evaluator.questions.put(found)  # the thread has ended, so a later wait would never return
            raise found
        self.done = isinstance(found, Tuned)
        self.graphs = found.graphs if isinstance(found, Tuned) else found
