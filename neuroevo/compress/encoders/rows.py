"""Running an encoder on the training rows: in batches of similar length, and in the faster precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from neuroevo.compress.encoders.model import Encoder
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.speed import faster_precision, products_in
from neuroevo.compress.trials import ROUND_ROWS
from neuroevo.data.log import as_log, collated, in_width
from neuroevo.runtimes.timing import Work

BATCH_TOKENS = 1024  # with padding
TIMED_TOKENS = 256

Embedded = tuple[Tensor, Tensor | None]  # `[N, T, W]` states, and their mask


class TrainingRows:
    """The rows of a job, as one encoder sees them.

    Attributes:
        lengths: the `[rows]` tokens of each, as estimated from its size.
        n_tokens: the mean of those, rounded.
        whole_seconds: the measured seconds per row of the whole encoder, in PyTorch.
    """

    def __init__(self, encoder: Encoder, job: CompressionJob) -> None:
        self._encoder = encoder
        self._job = job
        sizes = as_log(job.x).sizes
        typical = np.abs(sizes - sizes.mean()).argmin(keepdims=True)
        with torch.no_grad():
            x, _ = encoder.embeddings(collated(job.x[typical]))
        self.lengths = np.ceil(sizes / sizes[typical] * x.shape[1]).astype(np.int64)
        self.n_tokens = x.shape[1]

        x = x.repeat(max(TIMED_TOKENS // self.n_tokens, 1), 1, 1)
        layer = encoder.layers[0]

        def run_layer(in_bfloat16: bool) -> None:
            with torch.no_grad(), products_in(x.device, in_bfloat16):
                layer(x, None)

        def prepare(in_bfloat16: bool) -> Work:
            return partial(run_layer, in_bfloat16)

        speed = faster_precision(job, f"encoder layer {layer.shape} on {list(x.shape)}", prepare)
        self._in_bfloat16 = speed.in_bfloat16
        self.whole_seconds = speed.seconds * len(encoder.layers) / len(x)
        self._trial_batches = lru_cache(len(ROUND_ROWS))(self._embedded_batches)

    def fast(self) -> AbstractContextManager:
        """Return the context in which products are fastest."""
        return products_in(self._job.x.device, self._in_bfloat16)

    def batches(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Divide the `rows` into batches that need little padding. Yield positions in `rows`, not rows."""
        order = np.argsort(-self.lengths[rows], kind="stable")
        while len(order):
            batch, order = np.split(order, [max(BATCH_TOKENS // self.lengths[rows[order[0]]], 1)])
            yield batch

    @torch.no_grad()
    def embedded(self, rows: np.ndarray) -> Embedded:
        """Return the embeddings of these rows, in the precision of `fast`."""
        x, mask = self._encoder.embeddings(collated(self._job.x[rows]))
        return x.bfloat16() if self._in_bfloat16 else x, mask

    def _embedded_batches(self, rows: tuple[int, ...]) -> list[tuple[np.ndarray, Embedded]]:
        positions = np.array(rows)
        return [(batch, self.embedded(positions[batch])) for batch in self.batches(positions)]

    @torch.no_grad()
    def scores(self, variant: Encoder, rows: np.ndarray) -> Tensor:
        """Return the scores of a variant of the encoder. The embeddings of the latest `rows` are kept."""
        scores = torch.empty_like(self._job.scores[rows])
        for batch, embedded in self._trial_batches(tuple(rows.tolist())):
            with self.fast():
                scores[batch] = in_width(variant.scores_from(*embedded).to(scores.dtype), scores.shape[1])
        return scores
