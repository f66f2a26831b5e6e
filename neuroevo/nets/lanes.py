"""SIMD vectors of float32 for numba. Each lane of a vector belongs to one row of a batch.

numba's automatic vectorisation keeps a sum over indexed sources in memory, whereas these vectors stay in
registers. A lane's arithmetic is the same at every vector width, so a row's scores never depend on its batch.

The width is part of a vector's type. A function learns it from an argument named `like`, which is a vector of
zeros, and numba compiles that function once for each width.
"""

import math
from collections.abc import Callable, Sequence
from functools import partialmethod, reduce
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from neuroevo.nets.operations import OPERATIONS

OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_INNER: dict[str, Any] = OPTIONS | {"no_cpython_wrapper": True}
# Decorators for functions that only compiled code calls.
inner: Any = numba.njit(**_INNER)
inlined: Any = numba.njit(forceinline=True, **_INNER)

TILE = 16  # this many lanes fill a cache line, and the widest register
LINE_BYTES = 64
FLOAT = ir.FloatType()
INT = ir.IntType(32)
ROUNDER = 1.5 * 2**23  # adding it rounds a float to an integer, which the lowest bits then hold
LOG_2_HIGH = 0.693359375  # the leading bits of log(2), so few that its multiples are exact


class Lanes(types.Type):
    """The numba type of a vector of `width` floats."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Lanes({width})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(FLOAT, lanes.width))


def call_llvm(builder: ir.IRBuilder, name: str, *vectors: ir.Value) -> ir.Value:
    """Call one of LLVM's built-in functions, such as `fma`, on float32 vectors of one width."""
    vector = vectors[0].type
    signature = ir.FunctionType(vector, [vector] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{vector.count}f32")
    return builder.call(function, vectors)


def broadcast(builder: ir.IRBuilder, number: ir.Value, width: int) -> ir.Value:
    """Build a vector that has `number` in each of its `width` lanes."""
    first = builder.insert_element(ir.VectorType(number.type, width)(None), number, INT(0))
    return _shuffled(builder, first, first, [0] * width)


class _Vector:
    """A wrapper whose Python operators emit LLVM instructions, so that `operations` can be run on it."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.type = ir.VectorType(FLOAT, value.type.count)

    def raw(self, other: "_Vector | float") -> ir.Value:
        return other.value if isinstance(other, _Vector) else self.type([float(other)] * self.type.count)

    def _arithmetic(self, name: str, swap: bool, other: "_Vector | float") -> "_Vector":
        arguments = (self.value, self.raw(other))[:: -1 if swap else 1]
        return _Vector(self.builder, getattr(self.builder, name)(*arguments))

    def _compare(self, sign: str, other: "_Vector | float") -> "_Vector":
        compare = self.builder.fcmp_unordered if sign == "!=" else self.builder.fcmp_ordered
        return _Vector(self.builder, compare(sign, self.value, self.raw(other)))

    __add__ = __radd__ = partialmethod(_arithmetic, "fadd", False)
    __mul__ = __rmul__ = partialmethod(_arithmetic, "fmul", False)
    __sub__ = partialmethod(_arithmetic, "fsub", False)
    __rsub__ = partialmethod(_arithmetic, "fsub", True)
    __truediv__ = partialmethod(_arithmetic, "fdiv", False)
    __rtruediv__ = partialmethod(_arithmetic, "fdiv", True)
    __or__ = partialmethod(_arithmetic, "or_", False)
    __neg__ = partialmethod(_arithmetic, "fmul", False, -1)
    __lt__ = partialmethod(_compare, "<")
    __le__ = partialmethod(_compare, "<=")
    __gt__ = partialmethod(_compare, ">")
    __eq__ = partialmethod(_compare, "==")  # type: ignore[assignment]
    __ne__ = partialmethod(_compare, "!=")  # type: ignore[assignment]

    def call(self, name: str, *others: "_Vector | float") -> "_Vector":
        return _Vector(self.builder, call_llvm(self.builder, name, self.value, *map(self.raw, others)))

    def where(self, yes: "_Vector | float", no: "_Vector | float") -> "_Vector":
        return _Vector(self.builder, self.builder.select(self.value, self.raw(yes), self.raw(no)))


def _series(x: Any, coefficients: list[float]) -> Any:
    """Evaluate a polynomial by Horner's rule. The constant coefficient comes first."""
    return reduce(lambda total, coefficient: x.call("fmuladd", total, coefficient), coefficients[::-1])


def _exp(x: Any) -> Any:
    """Compute exp(x) as 2^n exp(r) with a small r. LLVM's own would call the C library for each lane."""
    builder = x.builder
    whole = ir.VectorType(INT, x.type.count)
    x = (x < -104).where(-104, (x > 89).where(89, x))
    rounded = x * (1 / math.log(2)) + ROUNDER
    r = x - (rounded - ROUNDER) * LOG_2_HIGH - (rounded - ROUNDER) * (math.log(2) - LOG_2_HIGH)
    n = builder.sub(builder.bitcast(rounded.value, whole), builder.bitcast(x.raw(ROUNDER), whole))
    result = _series(r, [1 / math.factorial(k) for k in range(8)])
    half = builder.ashr(n, whole(1))
    for power in (half, builder.sub(n, half)):  # 2^n itself may not fit in a float
        bits = builder.shl(builder.add(power, whole(127)), whole(23))
        result = result * _Vector(builder, builder.bitcast(bits, x.type))
    return result


def _tanh(x: Any) -> Any:
    near_zero = x * _series(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])  # the other form loses digits
    return (x.call("fabs") < 0.25).where(near_zero, 1 - 2 / (_exp(2 * x) + 1))


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "where": _Vector.where,
    "exp": _exp,
    "tanh": _tanh,
    "abs": lambda x: x.call("fabs"),
    **{name: lambda x, name=name: x.call(name) for name in ("sin", "cos", "log")},
}


def _steps(builder: ir.IRBuilder, code: int, a: ir.Value, b: ir.Value) -> ir.Value:
    """Emit the operation `code`, by evaluating its source text from `OPERATIONS` on vectors."""
    for step in OPERATIONS[code]:
        a = eval(step, PRIMITIVES | {"a": _Vector(builder, a), "b": _Vector(builder, b)}).value
    return a


def _shuffled(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, order: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.VectorType(INT, len(order))(list(order)))


def _at(builder: ir.IRBuilder, values: ir.Value, start: ir.Value, like: ir.Value) -> ir.Value:
    return builder.bitcast(builder.gep(values, [start]), like.type.as_pointer())


def _slot(
    builder: ir.IRBuilder, values: ir.Value, slots: ir.Value, start: ir.Value, offset: int, like: ir.Value
) -> ir.Value:
    """Point to the vector in slot `slots[start + offset]` of `values`, `[slots, lanes]`."""
    slot = builder.load(builder.gep(builder.gep(slots, [start]), [INT(offset)]))
    return _at(
        builder, values, builder.mul(builder.zext(slot, start.type), start.type(like.type.count)), like
    )


# Each function below gets numba's types, and returns its signature and a function that writes its LLVM code.
# Compiled code calls it without the first argument.
instruction: Any = intrinsic(prefer_literal=True)


@instruction
def pointer(_: Any, address: Any, kind: Any) -> Any:
    """Make a pointer to memory that the caller keeps alive. Unlike an array, it is free to pass."""
    result = types.CPointer(kind.instance_type)

    def write(context: Any, builder: ir.IRBuilder, _: Any, given: Any) -> ir.Value:
        return builder.inttoptr(given[0], context.get_value_type(result))

    return result(types.int64, kind), write


@instruction
def zeros(_: Any, width: Any) -> Any:
    """Make a vector of zeros. `width` must be a constant."""
    lanes = Lanes(width.literal_value)
    return lanes(width), lambda context, *_: context.get_value_type(lanes)(None)


@instruction
def width_of(_: Any, lanes: Any) -> Any:
    """Return a vector's number of lanes."""
    return types.intp(lanes), lambda context, *_: context.get_constant(types.intp, lanes.width)


@instruction
def spread(_: Any, number: Any, like: Any) -> Any:
    """Make a vector with `number` in every lane."""
    return like(types.float32, like), lambda _, builder, __, given: broadcast(builder, given[0], like.width)


@instruction
def load(_: Any, values: Any, start: Any, like: Any) -> Any:
    """Read a vector that begins at `values[start]`."""

    def write(_: Any, builder: ir.IRBuilder, __: Any, given: Any) -> ir.Value:
        return builder.load(_at(builder, *given), align=4)

    return like(values, types.int64, like), write


@instruction
def repeated(_: Any, values: Any, start: Any, count: Any, like: Any) -> Any:
    """Read `count` numbers from `values[start]` on, and return `spread` of each, joined into one vector."""
    n = count.literal_value

    def write(_: Any, builder: ir.IRBuilder, __: Any, given: Any) -> ir.Value:
        numbers = builder.load(_at(builder, given[0], given[1], ir.VectorType(FLOAT, n)(None)), align=4)
        # Without the fence, LLVM loads each number on its own, and loads are what limits a sparse product.
        numbers = call_llvm(builder, "arithmetic.fence", numbers)
        return _shuffled(builder, numbers, numbers, [place // like.width for place in range(n * like.width)])

    return Lanes(n * like.width)(values, types.int64, count, like), write


@instruction
def gathered(_: Any, values: Any, slots: Any, start: Any, count: Any, like: Any) -> Any:
    """Read the vectors in `count` slots of `values`, `[slots, lanes]`, and join them into one vector.

    The slots are listed from `slots[start]` on. `count` is a constant power of two.
    """
    n = count.literal_value

    def write(_: Any, builder: ir.IRBuilder, __: Any, given: Any) -> ir.Value:
        values, slots, start, _, lanes = given
        parts = [builder.load(_slot(builder, values, slots, start, k, lanes), align=4) for k in range(n)]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [_shuffled(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
        return parts[0]

    return Lanes(n * like.width)(values, slots, types.int64, count, like), write


@instruction
def prefetch(_: Any, address: Any) -> Any:
    """Start to bring the line at this address into the second-level cache. Any address is safe."""

    def write(_: Any, builder: ir.IRBuilder, __: Any, given: Any) -> None:
        line = builder.inttoptr(given[0], cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [line.type, INT, INT, INT])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [line, INT(0), INT(2), INT(1)])  # to read, with some locality, as data

    return types.void(types.int64), write


@instruction
def store(_: Any, values: Any, start: Any, lanes: Any) -> Any:
    """Write a vector that begins at `values[start]`."""

    def write(_: Any, builder: ir.IRBuilder, __: Any, given: Any) -> None:
        builder.store(given[2], _at(builder, *given), align=4)

    return types.void(values, types.int64, lanes), write


@instruction
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute `a * b + c` in each lane."""
    return a(a, b, c), lambda _, builder, __, given: call_llvm(builder, "fmuladd", *given)


@instruction
def count_outside(_: Any, counts: Any, lanes: Any, low: Any, high: Any) -> Any:
    """Return `counts` with 1 added in each lane that is NaN or outside its bounds."""

    def write(_: Any, builder: ir.IRBuilder, __: Any, given: Any) -> ir.Value:
        counts, lanes, low, high = (_Vector(builder, vector) for vector in given)
        return (counts + (low <= lanes).where((lanes <= high).where(0, 1), 1)).value

    return counts(counts, lanes, low, high), write


@instruction
def total_of(_: Any, lanes: Any) -> Any:
    """Return the sum of a vector's lanes."""

    def write(_: Any, builder: ir.IRBuilder, __: Any, given: Any) -> ir.Value:
        total = given[0]
        width = lanes.width
        while width := width // 2:
            halves = (_shuffled(builder, total, total, range(at, at + width)) for at in (0, width))
            total = builder.fadd(*halves)
        return builder.extract_element(total, INT(0))

    return types.float32(lanes), write


@instruction
def transpose(_: Any, rows: Any, start: Any, values: Any, slots: Any, first: Any, like: Any) -> Any:
    """Copy a square block of inputs, so that each row's values land in that row's lane.

    `rows` holds the rows' addresses, and the block begins at column `start`. Its columns are written to
    the slots of `values` that are listed from `slots[first]` on.
    """
    width = like.width
    zipped = [[at + place // 2 + width * (place % 2) for place in range(width)] for at in (0, width // 2)]

    def write(_: Any, builder: ir.IRBuilder, __: Any, given: Any) -> None:
        rows, start, values, slots, first, like = given
        addresses = (builder.load(builder.gep(rows, [INT(row)])) for row in range(width))
        starts = (_at(builder, builder.inttoptr(row, values.type), start, like) for row in addresses)
        square = [builder.load(address, align=4) for address in starts]
        for _ in range(width.bit_length() - 1):  # this many perfect shuffles transpose it
            pairs = zip(square[: width // 2], square[width // 2 :], strict=True)
            square = [_shuffled(builder, *pair, order) for pair in pairs for order in zipped]
        for column, lanes in enumerate(square):
            builder.store(lanes, _slot(builder, values, slots, first, column, like), align=4)

    return types.void(rows, types.int64, values, slots, types.int64, like), write


@instruction
def operate(_: Any, code: Any, a: Any, b: Any) -> Any:
    """Apply `OPERATIONS[code]` in each lane. A constant `code` compiles without a branch."""

    def write(_: Any, builder: ir.IRBuilder, __: Any, given: Any) -> ir.Value:
        if isinstance(code, types.IntegerLiteral):
            return _steps(builder, code.literal_value, *given[1:])
        result = cgutils.alloca_once_value(builder, given[1])
        end = builder.append_basic_block()
        switch = builder.switch(given[0], end)
        for number in range(len(OPERATIONS)):
            switch.add_case(number, case := builder.append_basic_block())
            builder.position_at_end(case)
            builder.store(_steps(builder, number, *given[1:]), result)
            builder.branch(end)
        builder.position_at_end(end)
        return builder.load(result)

    return a(code, a, b), write
