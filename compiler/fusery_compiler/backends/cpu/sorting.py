"""Stable sorts on top of the network: of values alone, and of the indices of int64 keys."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fusery.graph.spec import BOOL, FLOAT64, INT64, DType
from fusery.sizes import largest
from fusery_compiler.backends.cpu import tensors
from fusery_compiler.backends.cpu.network import SPARE, Network
from fusery_compiler.backends.elementwise.control import Variable, counting, reduced, spread
from fusery_compiler.backends.elementwise.number import Number, Scope, isnan, where
from fusery_compiler.ir.emitter import Emitter, Value, typed, types
from fusery_compiler.machines import Machine

_INDEX_BITS, _KEY_BITS = 16, 45
_NORMAL = 1 << (_INDEX_BITS + _KEY_BITS)  # as a float's exponent, neither subnormal nor NaN


@dataclass(frozen=True)
class Row:
    """The first `count` elements of a memref with one axis."""

    emit: Emitter
    memory: Value
    count: int
    dtype: DType

    def element(self, at: Number) -> Number:
        value = tensors.load(self.emit, self.memory, _index(at))
        return Number(Scope(self.emit), value, self.dtype)

    def put(self, x: Number, at: Number) -> None:
        self.emit.line(f"memref.store {x.value}, {self.memory}[{_index(at)}] : {self.memory.type}")

    def read(self, lanes: int, padding: Number) -> Iterator[tuple[Value, Number]]:
        """Each vector and where it starts, from within the loops that this opens."""
        scope = Scope(self.emit, lanes)
        type = scope.type(self.dtype)
        for at, bounds in self._lines(lanes):
            text = f"vector.transfer_read {self.memory}[{at}], {padding.value} {bounds}"
            value = self.emit.value(f"{text} : {self.memory.type}, {type}", type)
            yield at, Number(scope, value, self.dtype)

    def write(self, lanes: int, line: Callable[[Value], Number]) -> None:
        for at, bounds in self._lines(lanes):
            x = line(at).value
            text = f"vector.transfer_write {x}, {self.memory}[{at}] {bounds}"
            self.emit.line(f"{text} : {types([x, self.memory])}")

    def _lines(self, lanes: int) -> Iterator[tuple[Value, str]]:
        whole = self.count // lanes * lanes
        if largest(whole):
            with self.emit.loop(0, whole, lanes) as at:
                yield at, "{in_bounds = [true]}"
        if whole != self.count:
            with self.emit.loop(whole, self.count, lanes) as at:
                yield at, ""


def room(count: int, gives_values: bool) -> int:
    """The elements of space that a sort needs."""
    return (count if gives_values else 4 * count) + SPARE


def sort_values(machine: Machine, source: Row, target: Row, space: Value) -> None:
    emit, dtype, scalars = source.emit, source.dtype, Scope(source.emit)
    net = Network(emit, machine, space, source.count, dtype)
    lines = source.read(net.lanes, scalars.constant(net.highest, dtype))
    if dtype.kind != "f":
        net.sort(lines)
    else:
        has_ties = Variable(scalars.constant(False, BOOL))
        net.sort((at, _without_nan(x, has_ties)) for at, x in lines)
        with emit.region(f"scf.if {has_ties.get().value}"):
            _restore_ties(source, Row(emit, space, source.count, dtype), net.lanes)
    target.write(net.lanes, net.load)


def _without_nan(x: Number, has_ties: Variable) -> Number:
    """Notes whether there is a NaN or a -0, which the network takes for an infinity or any zero."""
    found = isnan(x) | (x.bits == np.iinfo(x.bits.dtype).min)
    has_ties.set(has_ties.get() | reduced(found, "or"))
    return where(x < np.inf, x, np.inf)


def _restore_ties(source: Row, result: Row, lanes: int) -> None:
    """Put the zeros and the NaNs back in their order. All else goes to the place after the end."""
    emit = source.emit
    count, lower = _integer(emit, source.count), Variable(Scope(emit, lanes).constant(0, INT64))
    for _, x in source.read(lanes, Scope(emit).constant(1, source.dtype)):
        lower.set(lower.get() + (x <= 0).astype(INT64))
    zeros, nans = Variable(reduced(lower.get(), "add")), Variable(count)  # where each kind ends
    for at in _each(emit, 0, source.count):
        x, place = source.element(count - 1 - at), count
        for end, is_one in ((zeros, x == 0), (nans, isnan(x))):
            end.set(end.get() - is_one.astype(INT64))
            place = where(is_one, end.get(), place)
        result.put(x, place)


def sort_indices(emit: Emitter, machine: Machine, space: Value, count: int) -> Value:
    """Of the keys at the start of `space`. Gives where in it their indices then lie, in order.

    Each key shares one word with its index, so no two words are equal and ties keep their order.
    The words are positive floats, whose minimum and maximum every processor has. Keys that lie too
    far apart lose their low bits. If that shows, or there are very many, a radix sort runs instead.
    """
    size, start = emit.constant(count), emit.fresh("index")
    is_done = Variable(Scope(emit).constant(False, BOOL))
    with emit.region(f"scf.if {(_integer(emit, count) <= 1 << _INDEX_BITS).value}"):
        keys = tensors.window(emit, space, None, (count,), (1,))
        words = tensors.window(emit, space, size, (count + SPARE,), (1,))
        is_done.set(_sort_words(machine, *(Row(emit, x, count, INT64) for x in (keys, words))))
    with emit.region(f"scf.if {is_done.get().value} -> index", [start]):
        emit.line(f"scf.yield {typed([size])}")
    with emit.region("else"):
        call = f"func.call @radix_sort({space}, {size}) : ({space.type}, index) -> index"
        emit.line(f"scf.yield {emit.value(call, 'index')} : index")
    return start


def _sort_words(machine: Machine, keys: Row, indices: Row) -> Number:
    """Whether the order that it leaves is right."""
    emit = keys.emit
    net = Network(emit, machine, indices.memory, keys.count, FLOAT64)
    vectors = Scope(emit, net.lanes)
    least, shift = _range(keys, vectors)

    def word(at: Value, key: Number) -> Number:
        index = spread(_integer(emit, at), net.lanes) + counting(vectors)
        rise = key - spread(least, net.lanes)
        bits = rise.op("arith.shrui", spread(shift, net.lanes)) << _INDEX_BITS
        x = (bits | index | _NORMAL).view(FLOAT64)
        return where(index < spread(_integer(emit, keys.count), net.lanes), x, net.highest)

    net.sort((at, word(at, key)) for at, key in keys.read(net.lanes, least))
    with emit.loop(0, keys.count, net.lanes) as at:
        net.store(net.load(at).bits & (1 << _INDEX_BITS) - 1, at)
    in_order = Variable(Scope(emit).constant(True, BOOL))
    with emit.region(f"scf.if {(shift != 0).value}"):
        for rank in _each(emit, 1, keys.count):
            before, after = (keys.element(indices.element(at)) for at in (rank - 1, rank))
            in_order.set(in_order.get() & (before <= after))
    return in_order.get()


def _range(keys: Row, vectors: Scope) -> Sequence[Number]:
    """The least key, and how many low bits must go for the others to fit."""
    emit, limits = keys.emit, np.iinfo(INT64)
    ends = {"minsi": Variable(vectors.constant(limits.max, INT64))}
    ends["maxsi"] = Variable(vectors.constant(limits.min, INT64))
    for _, x in keys.read(vectors.lanes or 1, keys.element(_integer(emit, 0))):
        for which, end in ends.items():
            end.set(end.get().op(f"arith.{which}", x))
    least, most = (reduced(end.get(), which) for which, end in ends.items())
    return least, (64 - _KEY_BITS - (most - least).op("math.ctlz")).op("arith.maxsi", 0)


def _each(emit: Emitter, begin: int, end: int) -> Iterator[Number]:
    with emit.loop(begin, end) as at:
        yield _integer(emit, at)


def _integer(emit: Emitter, x: Value | int) -> Number:
    index = x if isinstance(x, Value) else emit.constant(x)
    return Number(Scope(emit), emit.convert("arith.index_cast", index, "i64"), INT64)


def _index(x: Number) -> Value:
    return x.scope.emit.convert("arith.index_cast", x.value, "index")
