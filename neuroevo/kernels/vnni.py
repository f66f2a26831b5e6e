"""Running 8-bit convolutions and max pools on processors with AVX-512 VNNI.

An image goes through all the layers while it is in the cache. Every tensor is stored in one `arena`, with its
channels last and its padding around it, so one row of a convolution's window is consecutive bytes.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from neuroevo.kernels.layers import BLOCK, PIXELS, LayerTable
from neuroevo.nets.caching import cached
from neuroevo.nets.lanes import ROUNDER, broadcast, call_llvm, pointer

BYTE, INT, LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)
BYTES, INTS, FLOATS = (ir.VectorType(kind, BLOCK) for kind in (BYTE, INT, ir.FloatType()))
binding.initialize_native_asmparser()


def is_supported() -> bool:
    """Return whether the processor that numba compiles for has VNNI instructions."""
    return "+avx512vnni" in cpu_target.target_context.codegen().magic_tuple()[2]


class _Writer:
    """Emits the LLVM code for one tile: `PIXELS` output pixels, with one or two blocks of channels."""

    def __init__(self, builder: ir.IRBuilder, layer: Any, arena: Any, pixel: Any, block: Any) -> None:
        self.b = builder
        self.arena = arena
        self.pixel = pixel
        self.block = block
        self.layer = LayerTable(*(self.load(layer, LONG, 8 * i) for i in range(len(LayerTable._fields))))

    def at(self, address: Any, kind: ir.Type, offset: Any = 0) -> Any:
        """Return a pointer to `kind`, `offset` bytes after `address`."""
        base = address if address.type.is_pointer else self.b.inttoptr(address, BYTE.as_pointer())
        moved = self.b.gep(base, [LONG(offset) if isinstance(offset, int) else offset])
        return self.b.bitcast(moved, kind.as_pointer())

    def load(self, address: Any, kind: ir.Type, offset: Any = 0) -> Any:
        return self.b.load(self.at(address, kind, offset), align=1)

    def places(self, table: Any) -> list[Any]:
        """Return a pointer to each of the tile's pixels, from a table of positions in the arena."""
        first = self.at(table, BYTE, self.b.mul(self.pixel, LONG(8)))
        return [self.at(self.arena, BYTE, self.load(first, LONG, 8 * i)) for i in range(PIXELS)]

    def of_channels(self, table: Any, kind: ir.Type, more: int) -> Any:
        """Load one block of a per-channel table, `more` blocks after the tile's first."""
        return self.load(table, kind, self.b.mul(self.b.add(self.block, LONG(more)), LONG(4 * BLOCK)))

    def clamped(self, value: Any, low: Any, high: Any) -> Any:
        value = self.b.select(self.b.fcmp_ordered(">", value, low), value, low)
        return self.b.select(self.b.fcmp_ordered("<", value, high), value, high)

    def sums(self, blocks: int) -> list[list[Any]]:
        """Return the int32 sums of the convolution, as a vector for each pixel and block."""
        b = self.b
        layer = self.layer
        starts = self.places(self.layer.sources)
        biases = [self.of_channels(layer.bias, INTS, i) for i in range(blocks)]
        sums = [[cgutils.alloca_once_value(b, bias) for bias in biases] for _ in starts]
        # This is inline assembly, because the types of LLVM's built-in function differ between versions.
        dot = ir.FunctionType(INTS, [INTS] * 3), "vpdpbusd $3, $2, $0", "=v,0,v,v"
        size = LONG(4 * BLOCK * blocks)
        first = b.mul(b.mul(self.block, LONG(4 * BLOCK)), layer.taps)
        with cgutils.for_range(b, layer.taps) as tap:
            offset = self.load(layer.offsets, LONG, b.mul(tap.index, LONG(8)))
            tap_weights = self.at(layer.weights, BYTE, b.add(first, b.mul(tap.index, size)))
            weights = [self.load(tap_weights, INTS, 4 * BLOCK * i) for i in range(blocks)]
            for start, row in zip(starts, sums, strict=True):
                four = broadcast(b, self.load(start, INT, offset), BLOCK)
                for total, weight in zip(row, weights, strict=True):
                    b.store(b.asm(*dot, [b.load(total), four, weight], False), total)
        return [[b.load(total) for total in row] for row in sums]

    def convolution(self, blocks: int, adds: bool) -> None:
        """Emit a convolution, which also adds a residual tensor if `adds`.

        It rounds as ONNX's operators do: once after the product, and again after the addition.
        """
        b = self.b
        layer = self.layer
        sums = self.sums(blocks)
        rounder = FLOATS([ROUNDER] * BLOCK)
        scales = [self.of_channels(layer.scales, FLOATS, i) for i in range(blocks)]
        numbers = (broadcast(b, self.load(layer.numbers, ir.FloatType(), 4 * i), BLOCK) for i in range(6))
        low, high, zero, own_ratio, other_ratio, shift = numbers
        others = self.places(layer.others) if adds else [None] * PIXELS
        for row, target, other in zip(sums, self.places(layer.targets), others, strict=True):
            for number, (total, scale) in enumerate(zip(row, scales, strict=True)):
                channel = b.mul(b.add(self.block, LONG(number)), LONG(BLOCK))
                value = b.fadd(self.clamped(b.fmul(b.sitofp(total, FLOATS), scale), low, high), rounder)
                if adds:
                    residual = b.uitofp(self.load(other, BYTES, channel), FLOATS)
                    rest = call_llvm(b, "fma", residual, other_ratio, shift)
                    value = call_llvm(b, "fma", b.fsub(value, b.fsub(rounder, zero)), own_ratio, rest)
                    value = b.fadd(self.clamped(value, FLOATS(None), FLOATS([255.0] * BLOCK)), rounder)
                else:
                    value = b.fadd(value, zero)
                b.store(b.trunc(b.bitcast(value, INTS), BYTES), self.at(target, BYTES, channel), align=1)

    def pool(self) -> None:
        b = self.b
        layer = self.layer
        channel = self.b.mul(self.block, LONG(BLOCK))
        starts = self.places(layer.sources)
        largest = [cgutils.alloca_once_value(b, BYTES(None)) for _ in starts]
        with cgutils.for_range(b, layer.taps) as tap:
            offset = b.add(self.load(layer.offsets, LONG, b.mul(tap.index, LONG(8))), channel)
            for start, most in zip(starts, largest, strict=True):
                value = self.load(start, BYTES, offset)
                before = b.load(most)
                b.store(b.select(b.icmp_unsigned(">", value, before), value, before), most)
        for most, target in zip(largest, self.places(layer.targets), strict=True):
            b.store(b.load(most), self.at(target, BYTES, channel), align=1)


def _tile(method: str, *arguments: Any) -> Any:
    """Make a function for compiled code out of one of `_Writer`'s methods."""

    def typed(_: Any, layer: Any, arena: Any, pixel: Any, block: Any) -> Any:
        def write(context: Any, builder: Any, _: Any, given: Any) -> Any:
            getattr(_Writer(builder, *given), method)(*arguments)
            return context.get_dummy_value()

        return types.void(*[types.int64] * 4), write

    return intrinsic(typed)


# A narrow tile has i block of channels, and a wide tile has two. A sum also adds a residual tensor.
_narrow = _tile("convolution", 1, False)
_narrow_sum = _tile("convolution", 1, True)
_wide = _tile("convolution", 2, False)
_wide_sum = _tile("convolution", 2, True)
_pool = _tile("pool")
PIXEL_COUNT = LayerTable._fields.index("pixels")
BLOCKS = LayerTable._fields.index("blocks")
WEIGHTS = LayerTable._fields.index("weights")
OTHERS = LayerTable._fields.index("others")


@cached
def quantise(x: np.ndarray, low: np.ndarray, factor: np.ndarray, levels: np.ndarray, corner: tuple) -> None:
    """Write `(x - low) * factor` as uint8 into the padded `levels`, from the pixel at `corner`.

    `x` and `levels` are `[N, channels, height, width]`, and `low` and `factor` are `[channels]`.
    """
    top, left = corner
    for row, channel, line in np.ndindex(x.shape[:3]):
        source = x[row, channel, line]
        target = pointer(np.int64(levels[row, channel, top + line].ctypes.data) + left, np.uint8)
        own_low, own_factor = low[channel], factor[channel]
        for pixel in range(len(source)):
            value = (source[pixel] - own_low) * own_factor
            value = value if value > np.float32(0) else np.float32(0)
            target[pixel] = np.int32(np.rint(value if value < np.float32(255) else np.float32(255)))


@cached
def run(layers: np.ndarray, arena: np.ndarray, x: np.ndarray, ends: tuple, y: np.ndarray) -> None:
    """Run all layers on the images `x`, and write to `y`. Both are uint8 and `[N, channels, pixels]`.

    Each row of `layers` is a `LayerTable`. `ends` holds the arena positions of the pixels of `x` and of `y`.
    """
    base = np.int64(arena.ctypes.data)
    first, last = ends
    memory = pointer(base, np.uint8)
    is_one_run = first[x.shape[2] - 1] - first[0] == x.shape[2] - 1 and x.shape[1] == 1
    for row in range(len(x)):
        if is_one_run:  # this loop is vectorised
            source, target = x[row, 0], pointer(base + first[0], np.uint8)
            for pixel in range(len(source)):
                target[pixel] = source[pixel]
        else:
            for channel in range(x.shape[1]):
                for pixel in range(x.shape[2]):
                    memory[first[pixel] + channel] = x[row, channel, pixel]
        for layer in layers:
            address = np.int64(layer.ctypes.data)
            blocks = layer[BLOCKS]
            wide = layer[WEIGHTS] != 0 and blocks % 2 == 0
            for block in range(0, blocks, 1 + wide):
                for pixel in range(0, layer[PIXEL_COUNT], PIXELS):
                    if not layer[WEIGHTS]:
                        _pool(address, base, pixel, block)
                    elif wide and layer[OTHERS]:
                        _wide_sum(address, base, pixel, block)
                    elif wide:
                        _wide(address, base, pixel, block)
                    elif layer[OTHERS]:
                        _narrow_sum(address, base, pixel, block)
                    else:
                        _narrow(address, base, pixel, block)
        for channel in range(y.shape[1]):
            for pixel in range(y.shape[2]):
                y[row, channel, pixel] = memory[last[pixel] + channel]
