"""The usual embeddings of a vision transformer: a dense layer on each patch, plus a constant for each token.

In int8 they take a third of the time that onnxruntime's convolution takes.
"""

from typing import NamedTuple

import numpy as np

from neuroevo.kernels.encoder_weights import LANES, PANEL, TILE_TOKENS, Dense, aligned_words, packed_dense
from neuroevo.runtimes.encoder.graph import (
    Tokens,
    described,
    descriptions,
    with_arrays,
    with_names,
    write_dense,
)
from neuroevo.runtimes.onnx.graph import OnnxGraph


class Patches(NamedTuple):
    """Embeddings that cut `[N, channels, height, width]` images into square patches."""

    images: str  # the name of the input
    shape: list[int]  # of one image
    size: int  # the side of a patch
    dense: Dense  # it reads the channels, rows and columns of a patch, in that order
    constants: np.ndarray  # [T, W]. The patches are the last tokens

    @property
    def n_patches(self) -> int:
        return (self.shape[1] // self.size) * (self.shape[2] // self.size)

    @property
    def suits_kernel(self) -> bool:
        """Whether all the sizes are whole numbers of patches, vectors and panels."""
        n_tokens, width = self.constants.shape
        is_whole = (
            min(*self.shape, self.size) > 0 and self.shape[1] % self.size == self.shape[2] % self.size == 0
        )
        return is_whole and self.size % LANES == width % PANEL == 0 and self.n_patches <= n_tokens

    def write(self, op: OnnxGraph) -> Tokens:
        """Add the nodes that compute the embeddings."""
        named = with_names(op, self)
        channels, height, width = self.shape
        grid = np.array([0, channels, height // self.size, self.size, width // self.size, self.size])
        x = op("Transpose", op("Reshape", self.images, grid), perm=[0, 2, 4, 1, 3, 5])
        (x,) = write_dense(
            op, op("Reshape", x, np.array([0, self.n_patches, channels * self.size**2])), named.dense
        )
        x = op("Pad", x, np.array([0, len(self.constants) - self.n_patches, 0, 0, 0, 0]))
        return Tokens(described(op, op("Add", x, named.constants), {"patches": named}), None)

    @classmethod
    def stored_in(cls, graph: OnnxGraph) -> "Patches | None":
        """Return the embeddings that `write` has added to the graph, if there are any."""
        for _, description in descriptions(graph, "patches"):
            *sizes, dense, constants = description["patches"]
            return cls._make([*sizes, with_arrays(graph, Dense, dense), graph.constants[constants]])
        return None


class PatchKernel:
    """Computes `Patches` in compiled code.

    Raises:
        ValueError: if their sizes do not fit together. The compiled code relies on that.
    """

    def __init__(self, patches: Patches) -> None:
        from neuroevo.kernels.encoder_inputs import embed_patches

        if not patches.suits_kernel:
            raise ValueError("its patches have impossible sizes")
        self._name, self._shape, self._size = patches[:3]
        self._constants = np.array(patches.constants, np.float32)
        n_inputs = self._shape[0] * self._size**2
        packed = packed_dense(patches.dense, (1, n_inputs), (1, self._constants.shape[1]))
        self._dense = aligned_words(len(packed))
        self._dense[:] = packed
        self._work_words = 2 * TILE_TOKENS * n_inputs
        self._embed = embed_patches

    def run(self, feeds: dict[str, np.ndarray]) -> tuple[np.ndarray, None]:
        """Return the `[N, T, W]` states. They need no mask."""
        images = np.require(feeds[self._name], np.float32, ["C", "W"])
        if list(images.shape[1:]) != self._shape:
            raise ValueError(f"This model reads images of shape {self._shape}, not {list(images.shape[1:])}.")
        x = np.repeat(self._constants[None], len(images), 0)
        self._embed(images, self._size, self._dense, x, aligned_words(self._work_words))
        return x, None
