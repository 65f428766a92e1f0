"""Two instructions of AVX-512 that make functions short, on scalars and vectors of any length."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fusery.graph.spec import FLOAT32
from fusery_compiler.backends.elementwise.control import lane, shuffled, some_lanes, spread
from fusery_compiler.backends.elementwise.number import Number
from fusery_compiler.ir.emitter import Value, names, types

_BYTES = 64
_ANY_LANE = -1


def entry(table: Sequence[float], index: Number) -> Number:
    """Of a table that fills two registers. The index is in the low bits of a float."""

    def permuted(x: Number) -> Number:
        half, type = len(table) // 2, x.value.type
        parts = (", ".join(f"{c:.17e}" for c in part) for part in (table[:half], table[half:]))
        low, high = (x.scope.emit.constant(f"dense<[{part}]>", type) for part in parts)
        return _intrinsic("vpermi2var", x, [low, x.bits.value, high])

    return _by_register(permuted, index)


def scaled(x: Number, exponent: Number) -> Number:
    """x times 2 to the floor of a float, rounded once."""

    def scale(a: Number, b: Number) -> Number:
        emit = a.scope.emit
        every_lane, usual_rounding = emit.constant(-1, f"i{a.scope.lanes}"), emit.constant(4, "i32")
        return _intrinsic("mask.scalef", a, [a.value, b.value, a.value, every_lane, usual_rounding])

    return _by_register(scale, x, exponent)


def _intrinsic(name: str, like: Number, operands: Sequence[Value]) -> Number:
    callee = f'"llvm.x86.avx512.{name}.{"ps" if like.dtype == FLOAT32 else "pd"}.512"'
    type = like.value.type
    text = f"llvm.call_intrinsic {callee}({names(operands)}) : ({types(operands)}) -> {type}"
    return replace(like, value=like.scope.emit.value(text, type))


def _by_register(function: Callable[..., Number], *operands: Number) -> Number:
    lanes, width = operands[0].scope.lanes, _BYTES // operands[0].dtype.itemsize
    if lanes is None:
        return lane(function(*(spread(x, width) for x in operands)), 0)
    parts = []
    for first in range(0, lanes, width):
        picks = [i if i < lanes else _ANY_LANE for i in range(first, first + width)]
        parts.append(function(*(some_lanes(x, picks) for x in operands)))
    while len(parts) > 1:
        width *= 2
        parts = [shuffled(a, b, range(width)) for a, b in zip(parts[::2], parts[1::2] + parts[:1])]
    return some_lanes(parts[0], range(lanes))
