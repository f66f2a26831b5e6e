"""Running a tuner that calls an evaluator, when the losses arrive only later through ask and tell.

A function cannot be paused to wait for losses. So it is stopped at its first request that has no answer, and
called again from the start once that answer is known. This relies on the rules that every tuner keeps: it has
no state of its own, and draws random numbers only from the generator that it is given.
"""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from neuroevo.core.errors import InputError
from neuroevo.core.ranks import Ranks
from neuroevo.nets.batch import GraphBatch

Result = TypeVar("Result")


class _UnansweredError(BaseException):
    """Stops the tuner. It is not an `Exception`, so that the tuner's own error handling lets it pass."""


class _RecordedLosses:
    """An `Evaluator` that answers the requests of a tuner with recorded losses, in their order."""

    device = torch.device("cpu")

    def __init__(self, answers: list[tuple[GraphBatch, np.ndarray]]) -> None:
        self.ranks = Ranks()
        self._answers = iter(answers)

    def samples(self, *_: Any, **__: Any) -> list[Callable[[Any], np.ndarray]]:
        return [lambda net: self.validation_losses(net.graphs)]

    def validation_losses(self, graphs: GraphBatch) -> np.ndarray:
        scored, losses = next(self._answers, (None, None))
        if scored is None or losses is None:
            raise _UnansweredError(replace(graphs, weight=graphs.weight.copy(), bias=graphs.bias.copy()))
        if graphs.weight.tobytes() != scored.weight.tobytes():
            raise InputError(
                "The tuner tried other weights when it was called again with the same arguments. Its tune() "
                "must keep no state, and draw random numbers only from the rng that it is given."
            )
        return losses.copy()


def replayed(
    tune: Callable[[Any], Result], rng: np.random.Generator
) -> Generator[GraphBatch, np.ndarray, Result]:
    """Yield each batch of graphs that `tune(evaluator)` wants scored, and return its result.

    `rng` is the generator that `tune` draws from. The time grows with the square of the number of batches.
    """
    first_state = rng.bit_generator.state
    answers: list[tuple[GraphBatch, np.ndarray]] = []
    while True:
        try:
            return tune(_RecordedLosses(answers))
        except _UnansweredError as request:
            graphs = request.args[0]
        answers.append((graphs, (yield graphs)))
        rng.bit_generator.state = first_state
