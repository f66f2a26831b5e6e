"""Layers of 8-bit convolutions and pools, on processors with AVX-512 VNNI.

An image goes through all the layers while it is in the cache. Each tensor lies in one `arena` with its
channels last and its padding around it, so a row of a kernel reads bytes that follow each other.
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
from neuroevo.nets.lanes import pointer

BYTE, INT, LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)
BYTES, INTS, FLOATS = (ir.VectorType(kind, BLOCK) for kind in (BYTE, INT, ir.FloatType()))
ROUNDER = 1.5 * 2**23  # adding it rounds a float to a whole number, which its lowest byte then holds
binding.initialize_native_asmparser()


def is_supported() -> bool:
    return "+avx512vnni" in cpu_target.target_context.codegen().magic_tuple()[2]


class _Writer:
    """The instructions of one tile: PIXELS outputs, of `blocks` x BLOCK channels each."""

    def __init__(self, builder: ir.IRBuilder, layer: Any, arena: Any, pixel: Any, block: Any) -> None:
        self.b, self.arena, self.pixel, self.block = builder, arena, pixel, block
        self.layer = LayerTable(
            *(self.load(layer, LONG, 8 * place) for place in range(len(LayerTable._fields)))
        )

    def at(self, address: Any, kind: ir.Type, offset: Any = 0) -> Any:
        base = address if address.type.is_pointer else self.b.inttoptr(address, BYTE.as_pointer())
        moved = self.b.gep(base, [LONG(offset) if isinstance(offset, int) else offset])
        return self.b.bitcast(moved, kind.as_pointer())

    def load(self, address: Any, kind: ir.Type, offset: Any = 0) -> Any:
        return self.b.load(self.at(address, kind, offset), align=1)

    def spread(self, value: Any) -> Any:
        one = self.b.insert_element(ir.VectorType(value.type, BLOCK)(None), value, INT(0))
        return self.b.shuffle_vector(one, one, INTS([0] * BLOCK))

    def places(self, table: Any) -> list[Any]:
        """Where the tile's pixels begin, in the tensor that this table is for."""
        first = self.at(table, BYTE, self.b.mul(self.pixel, LONG(8)))
        return [self.at(self.arena, BYTE, self.load(first, LONG, 8 * one)) for one in range(PIXELS)]

    def of_channels(self, table: Any, kind: ir.Type, more: int) -> Any:
        return self.load(table, kind, self.b.mul(self.b.add(self.block, LONG(more)), LONG(4 * BLOCK)))

    def call(self, name: str, *vectors: Any) -> Any:
        kind = ir.FunctionType(FLOATS, [FLOATS] * len(vectors))
        return self.b.call(
            cgutils.get_or_insert_function(self.b.module, kind, f"llvm.{name}.v16f32"), vectors
        )

    def clamped(self, value: Any, low: Any, high: Any) -> Any:
        value = self.b.select(self.b.fcmp_ordered(">", value, low), value, low)
        return self.b.select(self.b.fcmp_ordered("<", value, high), value, high)

    def sums(self, blocks: int) -> list[list[Any]]:
        b, layer, starts = self.b, self.layer, self.places(self.layer.sources)
        biases = [self.of_channels(layer.bias, INTS, one) for one in range(blocks)]
        sums = [[cgutils.alloca_once_value(b, bias) for bias in biases] for _ in starts]
        # As assembly, since LLVM's own name for it has changed its types.
        dot = ir.FunctionType(INTS, [INTS] * 3), "vpdpbusd $3, $2, $0", "=v,0,v,v"
        size = LONG(4 * BLOCK * blocks)
        first = b.mul(b.mul(self.block, LONG(4 * BLOCK)), layer.taps)
        with cgutils.for_range(b, layer.taps) as tap:
            offset = self.load(layer.offsets, LONG, b.mul(tap.index, LONG(8)))
            own = self.at(layer.weights, BYTE, b.add(first, b.mul(tap.index, size)))
            weights = [self.load(own, INTS, 4 * BLOCK * one) for one in range(blocks)]
            for start, row in zip(starts, sums, strict=True):
                four = self.spread(self.load(start, INT, offset))
                for total, weight in zip(row, weights, strict=True):
                    b.store(b.asm(*dot, [b.load(total), four, weight], False), total)
        return [[b.load(total) for total in row] for row in sums]

    def convolution(self, blocks: int, adds: bool) -> None:
        """It rounds as ONNX's operators do: once after the product, and again after any sum."""
        b, layer, sums, rounder = self.b, self.layer, self.sums(blocks), FLOATS([ROUNDER] * BLOCK)
        scales = [self.of_channels(layer.scales, FLOATS, one) for one in range(blocks)]
        numbers = (self.spread(self.load(layer.numbers, ir.FloatType(), 4 * place)) for place in range(6))
        low, high, zero, own_ratio, other_ratio, shift = numbers
        others = self.places(layer.others) if adds else [None] * PIXELS
        for row, target, other in zip(sums, self.places(layer.targets), others, strict=True):
            for number, (total, scale) in enumerate(zip(row, scales, strict=True)):
                channel = b.mul(b.add(self.block, LONG(number)), LONG(BLOCK))
                value = b.fadd(self.clamped(b.fmul(b.sitofp(total, FLOATS), scale), low, high), rounder)
                if adds:
                    rest = self.call(
                        "fma", b.uitofp(self.load(other, BYTES, channel), FLOATS), other_ratio, shift
                    )
                    value = self.call("fma", b.fsub(value, b.fsub(rounder, zero)), own_ratio, rest)
                    value = b.fadd(self.clamped(value, FLOATS(None), FLOATS([255.0] * BLOCK)), rounder)
                else:
                    value = b.fadd(value, zero)
                b.store(b.trunc(b.bitcast(value, INTS), BYTES), self.at(target, BYTES, channel), align=1)

    def pool(self) -> None:
        b, layer, channel = self.b, self.layer, self.b.mul(self.block, LONG(BLOCK))
        starts = self.places(layer.sources)
        largest = [cgutils.alloca_once_value(b, BYTES(None)) for _ in starts]
        with cgutils.for_range(b, layer.taps) as tap:
            offset = b.add(self.load(layer.offsets, LONG, b.mul(tap.index, LONG(8))), channel)
            for start, most in zip(starts, largest, strict=True):
                value, before = self.load(start, BYTES, offset), b.load(most)
                b.store(b.select(b.icmp_unsigned(">", value, before), value, before), most)
        for most, target in zip(largest, self.places(layer.targets), strict=True):
            b.store(b.load(most), self.at(target, BYTES, channel), align=1)


def _tile(method: str, *arguments: Any) -> Any:
    def typed(_: Any, layer: Any, arena: Any, pixel: Any, block: Any) -> Any:
        def write(context: Any, builder: Any, _: Any, given: Any) -> Any:
            getattr(_Writer(builder, *given), method)(*arguments)
            return context.get_dummy_value()

        return types.void(*[types.int64] * 4), write

    return intrinsic(typed)


_narrow, _narrow_sum, _wide, _wide_sum = (
    _tile("convolution", n, adds) for n in (1, 2) for adds in (False, True)
)
_pool = _tile("pool")
PIXEL_COUNT, BLOCKS, WEIGHTS, OTHERS = map(
    LayerTable._fields.index, ("pixels", "blocks", "weights", "others")
)


@cached
def run(layers: np.ndarray, arena: np.ndarray, x: np.ndarray, ends: tuple, y: np.ndarray) -> None:
    """From `x` to `y`, each `[N, channels, pixels]`. `ends` say where their pixels lie in the `arena`."""
    base, (first, last) = np.int64(arena.ctypes.data), ends
    memory = pointer(base, np.uint8)
    for row in range(len(x)):
        for channel in range(x.shape[1]):
            for pixel in range(x.shape[2]):
                memory[first[pixel] + channel] = x[row, channel, pixel]
        for layer in layers:
            address, blocks = np.int64(layer.ctypes.data), layer[BLOCKS]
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
