"""Recovering a pruned encoder's accuracy, by training it on the whole encoder's hidden states and scores.

The whole encoder costs several times as much as a training step, so it runs once for all pruned models. Of
each hidden state, only the directions that the scores depend on most are kept. That makes the states fit in
memory, and spends a small model's weights on what can change an answer.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.compress.encoders.layers import at_positions
from neuroevo.compress.encoders.model import Encoder
from neuroevo.compress.encoders.rows import TrainingRows
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.speed import faster_precision, products_in
from neuroevo.core.seeds import generator
from neuroevo.runtimes.timing import Work
from neuroevo.train.distillation import rate_factor

TEACHER_SECONDS = 150.0  # of one core
DEPTHS = (1 / 3, 1 / 2, 2 / 3, 5 / 6)  # of the states that are taught; the scores stand for the last
STATE_VALUES = 2**28  # in all the states that are kept, at two bytes each
DIRECTIONS = (64, 256)  # the fewest and the most that are kept of one state
MAX_EPOCHS = 6
STEP_TOKENS = 768
MIN_STEP_ROWS = 4
SORTED_STEPS = 32  # the rows of so many steps are sorted by length, so that they need little padding
LEARNING_RATE = 0.004  # as a share of the root mean square of the layer's weights
SCORE_WEIGHT = 0.2  # that of each layer's hidden state is 1
VARIANCE_TOKENS = 2**14


class Lesson(NamedTuple):
    """One batch, and what the whole encoder makes of it.

    Attributes:
        x, mask: its embeddings.
        states: `[N, T, layers, directions]`.
        scores: `[N, classes]`.
    """

    x: Tensor
    mask: Tensor | None
    states: Tensor
    scores: Tensor


class _States(NamedTuple):
    """The whole encoder's hidden states for the real tokens of all the teacher's rows.

    Attributes:
        values: `[tokens, layers, directions]`, less their mean and in units of their layer's spread.
        starts: for each of the job's rows, the position of its first token in `values`.
        layers: the numbers of the layers whose outputs these are.
        weights, biases: `[layers, W, directions]` and `[layers, directions]`; they map a state to a value.
    """

    values: Tensor
    starts: np.ndarray
    layers: list[int]
    weights: Tensor
    biases: Tensor


class Teacher:
    """Trains pruned forms of an encoder.

    Args:
        metrics: for each layer, the `metric_root` of its output.

    Attributes:
        sample: the positions of the rows that it teaches. They are as many as time and memory allow.
    """

    def __init__(
        self, encoder: Encoder, metrics: Sequence[Tensor], rows: TrainingRows, job: CompressionJob
    ) -> None:
        self._encoder = encoder
        self._rows = rows
        self._job = job
        self._layers = sorted(
            {max(round(depth * len(metrics)) - 1, 0) for depth in DEPTHS} - {len(metrics) - 1}
        ) or [0]
        self._metrics = torch.stack([metrics[number] for number in self._layers])
        order = generator(job.seed, "teacher rows").permutation(len(job.x))
        fits = rows.lengths[order].cumsum() * len(self._layers) * DIRECTIONS[0] <= STATE_VALUES
        self.sample = order[: max(min(fits.sum(), int(TEACHER_SECONDS / rows.whole_seconds)), 1)]

    @cached_property
    @torch.no_grad()
    def _states(self) -> _States:
        rows = self._rows
        n_tokens = int(rows.lengths[self.sample].sum())
        weights = self._metrics[..., : np.clip(STATE_VALUES // (n_tokens * len(self._layers)), *DIRECTIONS)]
        starts = np.zeros(len(self._job.x), np.int64)
        values = weights.new_empty((n_tokens, *weights.shape[::2]), dtype=torch.bfloat16)
        filled = 0
        batches = [self.sample[batch] for batch in rows.batches(self.sample)]
        with self._job.progress.phase("Hidden states", len(batches)) as advance:
            for batch in batches:
                x, mask = rows.embedded(batch)
                is_real = _real_tokens(x, mask)
                by_layer: list[Tensor] = []
                with rows.fast():
                    for number, layer in enumerate(self._encoder.layers[: self._layers[-1] + 1]):
                        x, mask = layer(x, mask)
                        if number in self._layers:
                            by_layer.append(x @ weights[len(by_layer)])
                real = torch.stack(by_layer, 2).expand(*is_real.shape, -1, -1)[is_real]
                if filled + len(real) > len(values):  # the lengths are estimates
                    values = torch.cat([values, values.new_empty(filled // 4 + len(real), *values.shape[1:])])
                values[filled : filled + len(real)] = real
                counts = is_real.sum(1).numpy(force=True)
                starts[batch] = filled + counts.cumsum() - counts
                filled += len(real)
                advance("running the whole model")
        values = values[:filled]
        variances, means = torch.var_mean(values[:: max(filled // VARIANCE_TOKENS, 1)].float(), 0)
        scales = variances.sum(1, keepdim=True).clamp(min=1e-30).rsqrt().bfloat16()
        means = means.bfloat16()
        return _States(
            values.sub_(means).mul_(scales),
            starts,
            self._layers,
            weights * scales[..., None],
            -means.float() * scales,
        )

    def free_states(self) -> None:
        """Free the hidden states. They would be computed again for another model."""
        vars(self).pop("_states", None)

    def _lesson(self, batch: np.ndarray) -> Lesson:
        states = self._states
        x, mask = self._rows.embedded(batch)
        places = (_real_tokens(x, mask).cumsum(1) - 1).clamp(min=0)
        starts = torch.from_numpy(states.starts[batch]).to(x.device)
        return Lesson(x, mask, states.values[starts[:, None] + places], self._job.scores[batch])

    def _batches(self, steps: int, batch_size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Yield the rows of each step. Every row is seen once before any is seen again."""
        epochs = -(-steps * batch_size // len(self.sample))
        drawn = np.concatenate([rng.permutation(self.sample) for _ in range(epochs)])[: steps * batch_size]
        for start in range(0, len(drawn), SORTED_STEPS * batch_size):
            chunk = drawn[start : start + SORTED_STEPS * batch_size]
            by_length = chunk[np.argsort(self._rows.lengths[chunk], kind="stable")]
            yield from rng.permutation(by_length.reshape(-1, batch_size))

    def train(self, pruned: Encoder, seconds: float, rng: np.random.Generator) -> Encoder:
        """Return `pruned` with new layers, trained for at most so many seconds of one core.

        The embeddings are not trained. By comparing them with the model's own, anyone could see which tokens
        the log held.
        """
        job = self._job
        rows = self._rows
        batch_size = min(max(STEP_TOKENS // rows.n_tokens, MIN_STEP_ROWS), len(self.sample))
        nearest = np.abs(rows.lengths[self.sample] - rows.n_tokens).argsort(kind="stable")
        typical = self._lesson(self.sample[nearest[:batch_size]])

        def student_in(in_bfloat16: bool) -> _Student:
            return _Student(pruned, self._states, job, in_bfloat16)

        def prepare(in_bfloat16: bool) -> Work:
            return partial(student_in(in_bfloat16).learn, [typical], 0.0)

        shapes = ", ".join(layer.shape for layer in pruned.layers)
        key = f"training encoder layers {shapes} on {[*typical.x.shape, *typical.states.shape[2:]]}"
        speed = faster_precision(job, key, prepare)
        steps = max(int(min(seconds / speed.seconds, MAX_EPOCHS * len(self.sample) / batch_size)), 1)
        student = student_in(speed.in_bfloat16)
        with job.progress.phase("Distilling", steps) as advance:
            for step, batch in enumerate(self._batches(steps, batch_size, rng)):
                # Long rows are learnt a few at a time, to limit the memory.
                n_parts = rows.lengths[batch].max() // max(3 * rows.n_tokens, STEP_TOKENS // batch_size) + 1
                parts = np.array_split(batch, min(n_parts, batch_size))
                student.learn(list(map(self._lesson, parts)), rate_factor(step, steps))
                advance("learning the fallback's hidden states")
        return Encoder(pruned.embeddings, student.layers.requires_grad_(False), pruned.head)


def _real_tokens(x: Tensor, mask: Tensor | None) -> Tensor:
    return x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask


class _Student:
    """A duplicate of a pruned encoder's layers, with its optimiser."""

    def __init__(self, pruned: Encoder, states: _States, job: CompressionJob, in_bfloat16: bool) -> None:
        self.layers = deepcopy(pruned.layers).requires_grad_(True)
        self._head = pruned.head
        self._states = states
        self._job = job
        self._in_bfloat16 = in_bfloat16
        groups = []
        for layer in self.layers:
            weights = list(layer.parameters())
            sizes = [
                weight.detach().square().mean() for weight in weights if weight.ndim == 2 and weight.numel()
            ]
            size = torch.stack(sizes).median().sqrt().item() if sizes else 0.0
            groups.append({"params": weights, "peak": LEARNING_RATE * size})
        self._optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)

    @torch.enable_grad()
    def learn(self, lessons: Sequence[Lesson], rate_factor: float) -> None:
        """Take one step on the lessons together."""
        for lesson in lessons:
            (self._loss(lesson) / len(lessons)).backward()
        for group in self._optimiser.param_groups:
            group["lr"] = group["peak"] * rate_factor
        self._optimiser.step()
        self._optimiser.zero_grad()

    def _loss(self, lesson: Lesson) -> Tensor:
        x, mask, wanted, scores = lesson
        x = x.bfloat16() if self._in_bfloat16 else x.float()
        states = self._states
        losses = []
        with products_in(x.device, self._in_bfloat16):
            for number, layer in enumerate(self.layers):
                x, mask, positions = layer.with_positions(x, mask)
                if positions is not None:
                    wanted = at_positions(wanted.flatten(2), positions).unflatten(2, wanted.shape[2:])
                if number in states.layers:
                    place = states.layers.index(number)
                    found = x @ states.weights[place] + states.biases[place]
                    errors = (found - wanted[:, : x.shape[1], place]).square().sum(2)
                    is_real = _real_tokens(x, mask)
                    losses.append((errors * is_real).sum() / is_real.sum())
            found = self._head(x, mask)
        return (
            sum(losses)
            + SCORE_WEIGHT * self._job.output.loss(found.float(), scores).mean() / self._job.loss_of_mean
        )
