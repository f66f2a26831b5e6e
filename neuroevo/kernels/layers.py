"""The tables by which `vnni.run` takes an image through 8-bit layers."""

from typing import Any, NamedTuple

import numpy as np

BLOCK, PIXELS, LINE = 16, 8, 64  # the channels of a register; the pixels of a tile; the bytes of a cache line


class LayerTable(NamedTuple):
    """Counts, and the addresses of arrays. A pool has no weights."""

    pixels: Any
    blocks: Any
    taps: Any  # of a convolution: groups of four bytes; of a pool: pixels
    offsets: Any  # [taps]: where each lies, from the first
    sources: Any  # [pixels]: where each output's first tap lies in the arena
    targets: Any  # [pixels]
    others: Any = 0  # [pixels]: of a tensor that is added
    weights: Any = 0  # [tiles of blocks, taps, channels, 4]
    bias: Any = 0  # [channels]
    scales: Any = 0
    numbers: Any = 0  # the bounds and zero of the product; the ratios and the shift of the sum


class Window(NamedTuple):
    """Each is for rows and columns."""

    size: np.ndarray
    strides: np.ndarray
    before: np.ndarray  # padding
    after: np.ndarray

    def outputs(self, shape: np.ndarray) -> np.ndarray:
        return (shape + self.before + self.after - self.size) // self.strides + 1


class Plane(NamedTuple):
    """Where a tensor lies in the arena."""

    start: int  # of its first pixel
    shape: np.ndarray  # rows, columns
    depth: int  # the bytes of a pixel
    line: int  # the bytes of a row, with its padding

    def places(self, window: Window | None = None) -> np.ndarray:
        """Of its pixels, or of the corners of these windows. The last repeats, to fill a tile."""
        strides, before = (window.strides, window.before) if window else (1, 0)
        grid = np.indices(tuple(window.outputs(self.shape) if window else self.shape)).reshape(2, -1).T
        places = self.start + (grid * strides - before) @ [self.line, self.depth]
        return np.pad(places, (0, -len(places) % PIXELS), "edge")


class Arena:
    def __init__(self) -> None:
        self.content = np.zeros(0, np.uint8)

    def plane(self, shape: np.ndarray, depth: int, border: np.ndarray, zero: int) -> Plane:
        height, width = shape + 2 * border
        start, size = len(self.content), height * width * depth
        # The last four bytes that a kernel reads may reach past the end.
        self.content = np.append(self.content, np.full(size + LINE - size % LINE + LINE, zero, np.uint8))
        return Plane(int(start + (border[0] * width + border[1]) * depth), shape, depth, width * depth)


def aligned(array: np.ndarray) -> np.ndarray:
    """A copy that begins at a cache line."""
    memory = np.empty(array.nbytes + LINE, np.uint8)
    twin = memory[-memory.ctypes.data % LINE :][: array.nbytes].view(array.dtype).reshape(array.shape)
    twin[...] = array
    return twin


def blocks_of(channels: int) -> int:
    return -(-channels // BLOCK)


def convolution(
    source: Plane, window: Window, weights: np.ndarray, bias: np.ndarray, scales: np.ndarray
) -> LayerTable:
    """Without its targets and numbers. `weights` are `[outputs, inputs, rows, columns]`."""
    outputs, inputs, rows, _ = weights.shape
    blocks, spare = blocks_of(outputs), -outputs % BLOCK
    last = np.pad(weights.transpose(0, 2, 3, 1), ((0, spare), (0, 0), (0, 0), (0, source.depth - inputs)))
    by_row = last.reshape(len(last), rows, -1)
    by_row = np.pad(by_row, ((0, 0), (0, 0), (0, -by_row.shape[2] % 4)))
    offsets = (np.arange(rows)[:, None] * source.line + np.arange(0, by_row.shape[2], 4)).ravel()
    tiles = by_row.reshape(-1, BLOCK * (2 - blocks % 2), len(offsets), 4).transpose(0, 2, 1, 3)
    sources, bias, scales = source.places(window), np.pad(bias, (0, spare)), np.pad(scales, (0, spare))
    return LayerTable(len(sources), blocks, len(offsets), offsets, sources, 0, 0, tiles, bias, scales)


def pool(source: Plane, window: Window) -> LayerTable:
    offsets = np.indices(tuple(window.size)).reshape(2, -1).T @ [source.line, source.depth]
    sources = source.places(window)
    return LayerTable(len(sources), source.depth // BLOCK, len(offsets), offsets, sources, 0)
