"""Branches, loops and single lanes, for the slow paths of the library's functions."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fusery.graph.spec import INT64
from fusery_compiler.backends.elementwise.library import Algorithm, call_cold, extract, insert
from fusery_compiler.backends.elementwise.number import Number, Scope, signed, unsigned, where
from fusery_compiler.ir.emitter import Value, declared, typed, types


class Variable:
    """A number on the stack, which LLVM turns into a register."""

    def __init__(self, first: Number) -> None:
        self._first, self._emit = first, first.scope.emit
        with self._emit.at_start():
            text = f"llvm.alloca {self._emit.constant(1, 'i64')} x {first.value.type}"
            self._place = self._emit.value(f"{text} : (i64) -> !llvm.ptr", "!llvm.ptr")
        self.set(first)

    def get(self) -> Number:
        type = self._first.value.type
        value = self._emit.value(f"llvm.load {self._place} : !llvm.ptr -> {type}", type)
        return replace(self._first, value=value)

    def set(self, x: Number) -> None:
        self._emit.line(f"llvm.store {typed([x.value, self._place])}")


def _yield(*results: Number) -> None:
    results[0].scope.emit.line(f"scf.yield {typed([x.value for x in results])}")


def reduced(x: Number, how: str) -> Number:
    """All the lanes combined, by one of MLIR's kinds of reduction."""
    if x.scope.lanes is None:
        return x
    scalars = replace(x.scope, lanes=None)
    type = scalars.type(x.dtype)
    text = f"vector.reduction <{how}>, {typed([x.value])} into {type}"
    return Number(scalars, scalars.emit.value(text, type), x.dtype)


def _any(condition: Number) -> Value:
    return reduced(condition, "or").value


def rarely(condition: Number, slow: Algorithm, operands: Sequence[Number], usual: Number) -> Number:
    """`where(condition, slow(*operands), usual)`, which calls `slow` only if a lane needs it.

    `slow` is kept out of line. It sees every lane, so it must be safe on any input.
    """
    emit = usual.scope.emit
    result = emit.fresh(usual.value.type)
    with emit.region(f"scf.if {_any(condition)} -> {result.type}", [result], footer="else"):
        _yield(where(condition, call_cold(slow, *operands), usual))
    with emit.region(""):
        _yield(usual)
    return Number(usual.scope, result, usual.dtype)


def repeat(
    going: Callable[..., Number], step: Callable[..., Sequence[Number]], *start: Number
) -> list[Number]:
    """Replace the state by `step(*state)` for as long as `going(*state)` holds in any lane."""
    scope, emit = start[0].scope, start[0].scope.emit
    tested, stepped, results = ([emit.fresh(x.value.type) for x in start] for _ in range(3))

    def numbers(values: Sequence[Value]) -> list[Number]:
        return [Number(scope, value, x.dtype) for value, x in zip(values, start)]

    initial = ", ".join(f"{name} = {x.value}" for name, x in zip(tested, start))
    header = f"scf.while ({initial}) : ({types(results)}) -> ({types(results)})"
    with emit.region(header, results, footer="do"):
        emit.line(f"scf.condition({_any(going(*numbers(tested)))}) {typed(tested)}")
    with emit.region(""):
        emit.line(f"^step({declared(stepped)}):")
        _yield(*step(*numbers(stepped)))
    return numbers(results)


def lane_by_lane(algorithm: Algorithm) -> Algorithm:
    """An algorithm on vectors, from one on scalars that is then compiled only once."""
    return functools.partial(_each_lane, algorithm=algorithm)


def _each_lane(*operands: Number, algorithm: Algorithm) -> Number:
    first = operands[0]
    emit, type = first.scope.emit, first.value.type
    if first.scope.lanes is None:
        return call_cold(algorithm, *operands)
    zero, one, end = (emit.constant(index) for index in (0, 1, first.scope.lanes))
    index, so_far, result = emit.fresh("index"), emit.fresh(type), emit.fresh(type)
    carried = f"iter_args({so_far} = {first.value}) -> {type}"
    with emit.region(f"scf.for {index} = {zero} to {end} step {one} {carried}", [result]):
        answer = call_cold(algorithm, *(lane(x, index) for x in operands))
        emit.line(f"scf.yield {typed([insert(emit, answer.value, so_far, index)])}")
    return replace(first, value=result)


def spread(x: Number, lanes: int | None) -> Number:
    """A scalar in so many lanes. A vector stays as it is."""
    if x.scope.lanes or not lanes:
        return x
    scope = replace(x.scope, lanes=lanes)
    value = scope.emit.convert("vector.broadcast", x.value, scope.type(x.dtype))
    return Number(scope, value, x.dtype)


def counting(scope: Scope) -> Number:
    steps = scope.emit.constant(f"dense<{list(range(scope.lanes or 0))}>", scope.type(INT64))
    return Number(scope, steps, INT64)


def lane(x: Number, index: Value | int) -> Number:
    scalars = replace(x.scope, lanes=None)
    return Number(scalars, extract(scalars.emit, x.value, index, scalars.type(x.dtype)), x.dtype)


def shuffled(a: Number, b: Number, indices: Sequence[int]) -> Number:
    """Lanes of either. Those of `b` count on from those of `a`."""
    scope = replace(a.scope, lanes=len(indices))
    text = f"vector.shuffle {a.value}, {b.value} {list(indices)} : {types([a.value, b.value])}"
    return Number(scope, scope.emit.value(text, scope.type(a.dtype)), a.dtype)


def some_lanes(x: Number, indices: Sequence[int]) -> Number:
    return shuffled(x, x, indices)


def look_up(words: Sequence[int], index: Number) -> Number:
    """`words[index]`, for a scalar index into unsigned words that are as wide as it is."""
    scope, dtype = replace(index.scope, lanes=len(words)), unsigned(index.dtype)
    literal = f"dense<{np.array(words, dtype).view(signed(dtype)).tolist()}>"
    table = Number(scope, scope.emit.constant(literal, scope.type(dtype)), dtype)
    return lane(table, scope.emit.convert("arith.index_cast", index.value, "index"))
