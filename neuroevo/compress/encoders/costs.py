"""The expected time of an encoder's layers, for any widths and any shares of tokens."""

import numpy as np

from neuroevo.compress.encoders.model import Encoder
from neuroevo.compress.encoders.serving import layer_seconds
from neuroevo.compress.job import CompressionJob


class LayerCosts:
    """Seconds per row of `n_tokens`, in the runtime that will serve, for pruned forms of a whole encoder."""

    def __init__(self, whole: Encoder, n_tokens: int, job: CompressionJob) -> None:
        first = whole.layers[0]
        self._n_tokens = n_tokens
        self._n_leading = first.n_leading
        self._head_size = first.attention.head_size
        self._seconds = layer_seconds(job, first, n_tokens)

    def of_sizes(self, inner: np.ndarray, n_neurons: np.ndarray, keep: np.ndarray) -> np.ndarray:
        """Return the `[..., layers]` seconds. `inner` counts the features of all the heads of a layer."""
        n_kept = self._n_leading + (self._n_tokens - self._n_leading) * keep.cumprod(-1)
        n_kept += 0.5 * ((keep > 0) & (keep < 1))  # the count is rounded up
        n_entering = np.concatenate([np.full_like(n_kept[..., :1], self._n_tokens), n_kept[..., :-1]], -1)
        return self._seconds(inner / self._head_size, n_neurons, n_entering, n_kept)
