"""The AVX-512 instructions that the encoder kernel is written in, as functions for numba.

Memory is a row of 4-byte *words*, and an *address* is the number of a word. A vector holds `LANES` words.
Each is one float32 or four bytes. In arithmetic, a number stands for a vector of that number.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from neuroevo.kernels.encoder_weights import LANES, PANEL, TILE_TOKENS
from neuroevo.nets.lanes import Lanes, broadcast, call_llvm

FLOAT = ir.FloatType()
INT = ir.IntType(32)
LONG = ir.IntType(64)
FLOATS = ir.VectorType(FLOAT, LANES)
INTS = ir.VectorType(INT, LANES)
VECTOR = Lanes(LANES)
NUMBER = types.float32
ADDRESS = COUNT = types.int64
BYTE_WORDS = LANES // 4  # the words that a vector takes once it is rounded to bytes
ATTENTION_ROWS = 8  # the rows in a tile of either product of attention
HALVES = range(0, PANEL, LANES)  # where each vector of a panel begins
POWER_OF_TWO = (0.33718944, 0.65763628, 1.00172476)  # a parabola for 2 ** x between 0 and 1
FEATURES = ("+avx512vnni", "+avx512dq", "+avx512bw")
binding.initialize_native_asmparser()


def is_supported() -> bool:
    """Return whether the processor that numba compiles for has these instructions."""
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return all(feature in features for feature in FEATURES)


class _Loop(NamedTuple):
    """The left side of a product: `n_chunks` chunks, in each of which a row has `steps` consecutive words."""

    n_chunks: Any
    chunk_stride: Any
    steps: int
    prefetch: Callable[[Any, int], None] | None = None  # emits code for a chunk and a step


class _Code(ir.IRBuilder):
    """LLVM's builder, with shortcuts for words and vectors."""

    def moved(self, address: Any, words: Any) -> Any:
        return self.add(address, LONG(words) if isinstance(words, int) else words)

    def pointer(self, address: Any, kind: ir.Type, words: int = 0) -> Any:
        first = self.inttoptr(self.shl(address, LONG(2)), INT.as_pointer())
        return self.bitcast(self.gep(first, [LONG(words)]), kind.as_pointer())

    def read(self, address: Any, kind: ir.Type = FLOATS, words: int = 0) -> Any:
        return self.load(self.pointer(address, kind, words), align=4)

    def write(self, address: Any, value: Any, words: int = 0) -> None:
        self.store(value, self.pointer(address, value.type, words), align=4)

    def spread(self, address: Any, kind: ir.Type = FLOAT, words: int = 0) -> Any:
        """Read one word into every lane."""
        return broadcast(self, self.read(address, kind, words), LANES)

    def instruction(self, text: str, *vectors: Any, in_place: bool = False) -> Any:
        """Emit assembly, because the types of LLVM's own functions for it differ between versions."""
        constraints = ",".join(["=v", "0" if in_place else "v", *"v" * (len(vectors) - 1)])
        signature = ir.FunctionType(vectors[0].type, [vector.type for vector in vectors])
        return self.asm(signature, text, constraints, vectors, False)

    def larger(self, a: Any, b: Any) -> Any:
        return self.select(self.fcmp_ordered(">", a, b), a, b)

    def smaller(self, a: Any, b: Any) -> Any:
        return self.select(self.fcmp_ordered("<", a, b), a, b)

    def across(self, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Combine all the lanes into one number."""
        while width := vector.type.count // 2:
            lanes = (ir.VectorType(INT, width)(list(range(start, start + width))) for start in (0, width))
            vector = combine(*(self.shuffle_vector(vector, vector, half) for half in lanes))
        return self.extract_element(vector, INT(0))


def _function(result: Any, *kinds: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that emits LLVM code into one that compiled code calls, without the first argument."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def write(context: Any, builder: Any, _: Any, given: Any) -> Any:
            code = _Code(builder.block)
            values = (
                broadcast(code, value, LANES) if kind == VECTOR and value.type == FLOAT else value
                for value, kind in zip(given, kinds, strict=True)
            )
            returned = emit(code, *values)
            builder.position_at_end(code.block)
            return context.get_dummy_value() if returned is None else returned

        def typed(_: Any, *given: Any) -> Any:
            pairs = zip(given, kinds, strict=True)
            return result(*(NUMBER if found != kind == VECTOR else kind for found, kind in pairs)), write

        typed.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return intrinsic(typed)

    return decorate


load = _function(VECTOR, ADDRESS)(lambda code, address: code.read(address))
store = _function(types.void, ADDRESS, VECTOR)(lambda code, address, vector: code.write(address, vector))
number_at = _function(NUMBER, ADDRESS)(lambda code, address: code.read(address, FLOAT))
put = _function(types.void, ADDRESS, NUMBER)(lambda code, address, number: code.write(address, number))
spread = _function(VECTOR, VECTOR)(lambda code, number: number)
plus = _function(VECTOR, VECTOR, VECTOR)(lambda code, a, b: code.fadd(a, b))
minus = _function(VECTOR, VECTOR, VECTOR)(lambda code, a, b: code.fsub(a, b))
times = _function(VECTOR, VECTOR, VECTOR)(lambda code, a, b: code.fmul(a, b))
over = _function(VECTOR, VECTOR, VECTOR)(lambda code, a, b: code.fdiv(a, b))
fma = _function(VECTOR, VECTOR, VECTOR, VECTOR)(lambda code, a, b, c: call_llvm(code, "fma", a, b, c))
larger = _function(VECTOR, VECTOR, VECTOR)(lambda code, a, b: code.larger(a, b))
smaller = _function(VECTOR, VECTOR, VECTOR)(lambda code, a, b: code.smaller(a, b))
total_of = _function(NUMBER, VECTOR)(lambda code, vector: code.across(vector, code.fadd))
largest_of = _function(NUMBER, VECTOR)(lambda code, vector: code.across(vector, code.larger))
smallest_of = _function(NUMBER, VECTOR)(lambda code, vector: code.across(vector, code.smaller))


@_function(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def if_less(code: _Code, a: Any, b: Any, yes: Any, no: Any) -> Any:
    """Return `yes` in the lanes where `a` is less than `b`, and `no` in the others."""
    return code.select(code.fcmp_ordered("<", a, b), yes, no)


@_function(types.void, ADDRESS, VECTOR)
def store_bytes(code: _Code, address: Any, vector: Any) -> None:
    """Write the lowest byte of each lane. After `ROUNDER` was added, that is the rounded value."""
    code.write(address, code.trunc(code.bitcast(vector, INTS), ir.VectorType(ir.IntType(8), LANES)))


@_function(VECTOR, VECTOR, VECTOR)
def integer_minus(code: _Code, first: Any, second: Any) -> Any:
    """Return the difference as an integer, of two vectors to which `ROUNDER` was added."""
    return code.bitcast(code.sub(code.bitcast(first, INTS), code.bitcast(second, INTS)), FLOATS)


@_function(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def in_fours(code: _Code, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return words of four bytes: the lowest byte of each of these vectors."""
    words = INTS(None)
    for place, vector in enumerate((a, b, c, d)):
        shifted = code.shl(code.bitcast(vector, INTS), INTS(8 * place))
        words = code.or_(shifted, code.and_(words, INTS(2 ** (8 * place) - 1)))
    return code.bitcast(words, FLOATS)


@_function(VECTOR, VECTOR)
def power_of_two(code: _Code, x: Any) -> Any:
    """Return `2 ** x`, with a relative error of at most 0.2%."""
    fraction = code.instruction("vreduceps $$9, $1, $0", x)  # x - floor(x)
    power = FLOATS([POWER_OF_TWO[0]] * LANES)
    for coefficient in POWER_OF_TWO[1:]:
        power = call_llvm(code, "fma", power, fraction, FLOATS([coefficient] * LANES))
    return code.instruction("vscalefps $2, $1, $0", power, x)


@_function(VECTOR, VECTOR, VECTOR, VECTOR)
def looked_up(code: _Code, places: Any, first: Any, second: Any) -> Any:
    """Return entries of a table of two vectors, at `places` to which `ROUNDER` was added."""
    return code.instruction("vpermi2ps $3, $2, $0", places, first, second, in_place=True)


def _tile_sums(code: _Code, starts: list[list[Any]], left: Any, right: Any, loop: _Loop) -> Any:
    """Emit a product of unsigned and signed bytes, and return its sums as floats: a panel for each row.

    At each step, one word of each row at `left` meets the next `PANEL` words at `right`.
    """
    sums = [[cgutils.alloca_once_value(code, start) for start in row] for row in starts]
    with cgutils.for_range(code, loop.n_chunks) as chunk:
        rows = code.moved(left, code.mul(chunk.index, loop.chunk_stride))
        columns = code.moved(right, code.mul(chunk.index, LONG(loop.steps * PANEL)))
        for step in range(loop.steps):
            panel = [code.read(columns, INTS, step * PANEL + lane) for lane in HALVES]
            if loop.prefetch:
                loop.prefetch(chunk.index, step)
            for number, row in enumerate(sums):
                word = code.spread(rows, INT, number * loop.steps + step)
                for total, column in zip(row, panel, strict=True):
                    operands = code.load(total), word, column
                    code.store(code.instruction("vpdpbusd $3, $2, $0", *operands, in_place=True), total)
    return [[code.sitofp(code.load(total), FLOATS) for total in row] for row in sums]


@_function(types.void, COUNT, ADDRESS, ADDRESS, ADDRESS, COUNT, ADDRESS, COUNT, types.boolean, ADDRESS, COUNT)
def dense_tile(
    code: _Code,
    n_tokens: Any,
    levels: Any,
    grids: Any,
    panel: Any,
    n_inputs: Any,
    target: Any,
    stride: Any,
    adds: Any,
    ahead: Any,
    ahead_step: Any,
) -> None:
    """Multiply a tile of up to `TILE_TOKENS` quantised tokens by one panel of weights.

    Args:
        levels: the tile's `[n_inputs / LANES, TILE_TOKENS, LANES]` bytes.
        grids: for each token its scale, and its negated zero point.
        panel: as `encoder_weights.packed_dense` lays it out.
        target, stride: where the first token's results go, and the distance between tokens.
        adds: whether the results are added to what is there.
        ahead, ahead_step: weights to fetch into the cache meanwhile, and how far to advance for each vector.
    """
    prefetch_type = ir.FunctionType(ir.VoidType(), [INT.as_pointer()])

    def prefetch(chunk: Any, step: int) -> None:
        for half in range(len(HALVES)):
            vectors = code.add(
                code.mul(chunk, LONG(BYTE_WORDS * len(HALVES))), LONG(step * len(HALVES) + half)
            )
            address = code.pointer(code.moved(ahead, code.mul(vectors, ahead_step)), INT)
            code.asm(prefetch_type, "prefetcht1 ($0)", "r", [address], True)

    loop = _Loop(code.udiv(n_inputs, LONG(LANES)), LONG(TILE_TOKENS * BYTE_WORDS), BYTE_WORDS, prefetch)
    end = code.append_basic_block()
    switch = code.switch(n_tokens, end)
    for count in range(1, TILE_TOKENS + 1):
        switch.add_case(count, case := code.append_basic_block())
        code.position_at_end(case)
        weight_sums = [code.read(panel, INTS, lane) for lane in HALVES]
        zeros = (code.fptosi(code.spread(grids, FLOAT, 2 * token + 1), INTS) for token in range(count))
        starts = [[code.mul(zero, total) for total in weight_sums] for zero in zeros]
        sums = _tile_sums(code, starts, levels, code.moved(panel, 3 * PANEL), loop)
        scales = [code.read(panel, FLOATS, PANEL + lane) for lane in HALVES]
        biases = [code.read(panel, FLOATS, 2 * PANEL + lane) for lane in HALVES]
        for token, row in enumerate(sums):
            place = code.moved(target, code.mul(stride, LONG(token)))
            token_scale = code.spread(grids, FLOAT, 2 * token)
            for lane, total, scale, bias in zip(HALVES, row, scales, biases, strict=True):
                result = call_llvm(code, "fma", code.fmul(total, token_scale), scale, bias)
                residual = code.select(
                    broadcast(code, adds, LANES), code.read(place, FLOATS, lane), FLOATS(None)
                )
                code.write(place, code.fadd(result, residual), lane)
        code.branch(end)
    code.position_at_end(end)


@_function(types.void, ADDRESS, COUNT, COUNT, ADDRESS, VECTOR, ADDRESS, ADDRESS)
def score_tile(
    code: _Code,
    keys: Any,
    n_panels: Any,
    panel_stride: Any,
    queries: Any,
    scale: Any,
    biases: Any,
    target: Any,
) -> None:
    """Write the `[ATTENTION_ROWS, PANEL]` products of keys and queries, scaled, plus each key's bias.

    `keys` is `[n_panels, keys, PANEL]` unsigned bytes, and `queries` is `[features / 4, PANEL, 4]` bytes.
    """
    starts = [[INTS(None)] * len(HALVES)] * ATTENTION_ROWS
    sums = _tile_sums(code, starts, keys, queries, _Loop(n_panels, panel_stride, PANEL // 4))
    for key, row in enumerate(sums):
        bias = code.spread(biases, FLOAT, key)
        for lane, total in zip(HALVES, row, strict=True):
            code.write(target, call_llvm(code, "fma", total, scale, bias), key * PANEL + lane)


@_function(types.void, ADDRESS, ADDRESS, COUNT, ADDRESS, ADDRESS, ADDRESS, COUNT)
def mixing_tile(
    code: _Code, weights: Any, shares: Any, n_fours: Any, values: Any, grid: Any, target: Any, stride: Any
) -> None:
    """Write `PANEL` features of the weighted mean of the values, for `ATTENTION_ROWS` queries.

    Args:
        weights: `[n_fours, PANEL queries, 4 keys]` unsigned bytes.
        shares: for each query, 1 divided by the sum of its weights.
        values: `[n_fours, PANEL features, 4 keys]` bytes.
        grid: the `[2, PANEL]` steps and middles of their features.
    """
    starts = [[INTS(None)] * len(HALVES)] * ATTENTION_ROWS
    sums = _tile_sums(code, starts, weights, values, _Loop(n_fours, LONG(PANEL), 1))
    grids = [(code.read(grid, FLOATS, lane), code.read(grid, FLOATS, PANEL + lane)) for lane in HALVES]
    for query, row in enumerate(sums):
        place = code.moved(target, code.mul(stride, LONG(query)))
        share = code.spread(shares, FLOAT, query)
        for lane, total, step_and_middle in zip(HALVES, row, grids, strict=True):
            code.write(place, call_llvm(code, "fma", code.fmul(total, share), *step_and_middle), lane)
