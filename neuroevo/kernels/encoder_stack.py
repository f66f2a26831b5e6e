"""Calling the encoder kernel: its working memory, and the threads that share a batch."""

from collections.abc import Sequence

import numpy as np

from neuroevo.core.threaded_calls import in_threads
from neuroevo.kernels import encoder
from neuroevo.kernels.encoder import BLOCK_TOKENS, BUFFERS, GROUP_TOKENS, PLACES
from neuroevo.kernels.encoder_attention import working_words
from neuroevo.kernels.encoder_merging import merging_words
from neuroevo.kernels.encoder_vectors import ATTENTION_ROWS
from neuroevo.kernels.encoder_weights import (
    KEEP_STEPS,
    LANES,
    TILE_TOKENS,
    Int8Layer,
    PackedLayers,
    address_of,
    aligned_words,
    n_kept,
)

SPARE_TOKENS = TILE_TOKENS + ATTENTION_ROWS  # tiles reach past the last token
USUAL_TOKENS = 512  # working memory is made for rows of at least this length
MIN_THREAD_MACS = 10**8  # starting a thread takes about as long as a third of these


class Workspace:
    """The memory in which one thread runs rows of up to `n_tokens` tokens.

    Attributes:
        places: one record of `encoder.PLACES`.
    """

    def __init__(self, layers: np.ndarray, n_tokens: int) -> None:
        self.n_tokens = n_tokens
        rows = GROUP_TOKENS + n_tokens + SPARE_TOKENS
        head_span = layers["head_span"].max()
        # With an odd number of cache lines, consecutive tokens do not compete for one place in the cache.
        stride = layers["span"].max() + LANES
        head_stride = 3 * (layers["n_heads"] * layers["head_span"]).max() + LANES
        neuron_stride = layers["n_neurons"].max() + LANES
        merges = (layers["keep_steps"] % KEEP_STEPS).any()
        sizes = {
            "x": rows * stride,
            "normed": rows * stride,
            "heads": rows * head_stride,
            "mixed": rows * head_stride,
            "neurons": BLOCK_TOKENS * neuron_stride,
            "levels": max(rows * max(stride, head_stride), BLOCK_TOKENS * neuron_stride) // 4,
            "grids": 2 * rows,
            "sizes": rows,
            "log_sizes": rows,
            "new_sizes": rows,
            "importance": n_tokens + 2 * LANES,
            "work": max(working_words(n_tokens, head_span), merging_words(n_tokens, stride) if merges else 0),
        }
        starts = np.cumsum([0, *(-(-sizes[name] // LANES) * LANES for name in BUFFERS)])
        self._words = aligned_words(starts[-1])
        addresses = address_of(self._words) + starts[:-1]
        self.places = np.array([(*addresses, stride, head_stride, neuron_stride)], PLACES)


class Stack:
    """Encoder layers that are ready to run, on up to this many `threads`."""

    def __init__(self, layers: Sequence[Int8Layer], threads: int = 1) -> None:
        self._packed = PackedLayers(layers)
        self._width = layers[0].width
        self._dropping = [
            (layer.n_leading, layer.keep_steps) for layer in layers if layer.keep_steps < KEEP_STEPS
        ]
        self._token_macs = sum(layer.macs(1, 1) for layer in layers)
        self._threads = threads
        self._idle: list[Workspace] = []

    def run(self, x: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Run the layers on `[N, T, W]` states, with the `[N, T, 1]` mask of the real tokens.

        Returns:
            The `[N, K, W]` states of the kept tokens, and their mask. Last comes None, or the `[N]` mask of
            the rows that were refused, as they lack their leading tokens or are not finite.
        """
        n_rows, n_tokens, width = x.shape
        mask = np.ones((n_rows, n_tokens, 1), bool) if mask is None else np.ascontiguousarray(mask, bool)
        if width != self._width or mask.shape != (n_rows, n_tokens, 1):
            raise ValueError(
                f"These layers cannot read states of shape {x.shape}, with a mask of {mask.shape}."
            )
        x = np.ascontiguousarray(x, np.float32)
        for n_leading, keep_steps in self._dropping:
            n_tokens = n_kept(n_tokens, n_leading, keep_steps)
        y = np.empty((n_rows, max(n_tokens, 1), width), np.float32)
        kept = np.zeros((*y.shape[:2], 1), bool)
        if self._threads == 1 or n_rows == 1:
            n_refused = self._run_rows(x, mask, y, kept)
        else:
            n_refused = self._share_rows(x, mask, y, kept)
        return y, kept, ~kept[:, 0, 0] if n_refused else None

    def _run_rows(self, x: np.ndarray, mask: np.ndarray, y: np.ndarray, kept: np.ndarray) -> int:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = None
        if workspace is None or workspace.n_tokens < x.shape[1]:
            workspace = Workspace(self._packed.records, max(x.shape[1], USUAL_TOKENS))
        lengths = np.empty(len(x), np.int64)
        n_refused = encoder.run(self._packed.records, workspace.places, x, mask, y, kept, lengths)
        self._idle.append(workspace)
        return n_refused

    def _share_rows(self, x: np.ndarray, mask: np.ndarray, y: np.ndarray, kept: np.ndarray) -> int:
        """Give each thread consecutive rows, with about the same number of tokens."""
        lengths = mask.sum((1, 2))
        total = int(lengths.sum())
        n_parts = min(self._threads, len(x), total * self._token_macs // MIN_THREAD_MACS)
        if n_parts < 2:
            return self._run_rows(x, mask, y, kept)
        cuts = (lengths.cumsum() - lengths / 2).searchsorted(np.arange(1, n_parts) * total / n_parts)
        return sum(in_threads(self._run_rows, *(np.split(array, cuts) for array in (x, mask, y, kept))))
