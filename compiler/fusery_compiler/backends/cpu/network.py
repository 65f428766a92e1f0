"""A bitonic sorting network, which compares vectors and never branches on what they hold.

Blocks are sorted in registers. Two runs are merged as soon as both are whole, while they are still
in the cache. A merge always puts the larger element later, so any length will do.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from fusery.graph.spec import INT64, DType
from fusery.sizes import is_open, largest
from fusery_compiler.backends import linalg
from fusery_compiler.backends.elementwise.control import (
    Variable,
    counting,
    reduced,
    shuffled,
    some_lanes,
    spread,
)
from fusery_compiler.backends.elementwise.number import Number, Scope, where
from fusery_compiler.ir.emitter import Emitter, Value
from fusery_compiler.ir.kernel import LONG_SORT
from fusery_compiler.machines import Machine

REGISTERS = 8  # of a block, and of a step through memory
SPARE = 256  # elements after the last, for the rest of its block and one more vector


class Network:
    """Sorts `count` elements, none of them NaN, at the start of a space as wide as their dtype."""

    def __init__(
        self, emit: Emitter, machine: Machine, space: Value, count: int, dtype: DType
    ) -> None:
        self.emit, self.space, self.count, self.dtype = emit, space, count, dtype
        enough = 1 << max(largest(count) - 1, 3).bit_length()
        self.lanes = min(machine.vector_bytes // dtype.itemsize, enough // 4)
        self.block = min(REGISTERS * self.lanes, enough)
        self.end = emit.constant((count + self.block - 1) // self.block * self.block)
        self.highest = np.inf if dtype.kind == "f" else np.iinfo(dtype).max

    def sort(self, vectors: Iterable[tuple[Value, Number]]) -> None:
        """Of these vectors, each with its place. The last is filled up with the `highest`."""
        emit, filled = self.emit, (self.count + self.lanes - 1) // self.lanes * self.lanes
        with emit.loop(filled, self._plus(self.end, self.lanes), self.lanes) as at:
            self.store(Scope(emit, self.lanes).constant(self.highest, self.dtype), at)
        for at, x in vectors:
            self.store(x, at)
        run, block = self._sorted_run(), emit.constant(self.block)
        with emit.loop(0, self.end, self.block) as at:
            with self._when("ult", run, block), self._in_registers(at) as registers:
                registers.sort()
            if largest(self.count) > self.block:
                self._merge_up_to(at, emit.op("arith.maxui", run, block))

    def _sorted_run(self) -> Value:
        """A power of two, such that the elements descend only at its multiples."""
        emit, scope = self.emit, Scope(self.emit, self.lanes)
        if is_open(self.count) or self.count < LONG_SORT:
            return emit.constant(1)
        descents = Variable(scope.constant(2**62, INT64))
        with emit.loop(0, self.end, self.lanes) as at:
            start = Number(Scope(emit), emit.convert("arith.index_cast", at, "i64"), INT64)
            places = spread(start, self.lanes) + counting(scope) + 1
            falls = self.load(at) > self.load(self._plus(at, 1))
            descents.set(descents.get() | where(falls, places, 0))
        bits = reduced(descents.get(), "or")
        return emit.convert("arith.index_cast", (bits & -bits).value, "index")

    def _merge_up_to(self, at: Value, shortest: Value) -> None:
        """Merge the pairs of runs that end with this block."""
        emit, end, zero = self.emit, self._plus(at, self.block), self.emit.constant(0)
        whole = emit.op("arith.andi", end, emit.op("arith.subi", zero, end))
        limit = emit.op("arith.select", self._compare("eq", end, self.end), end, whole)
        with (
            self._series(shortest, "shli", 1, "ult", limit) as run,
            self._when("ne", emit.op("arith.andi", at, run), zero),
        ):
            length = emit.op("arith.addi", run, run)
            self._merge(emit.op("arith.andi", at, emit.op("arith.subi", zero, length)), end, length)

    def _merge(self, start: Value, end: Value, length: Value) -> None:
        emit, bits = self.emit, REGISTERS.bit_length() - 1
        part = self._part(start, length, is_mirrored=True)
        with emit.loop(start, end, self.block) as at:
            with (
                self._series(part, "shrui", bits, "ugt", emit.constant(self.block)) as span,
                self._when("eq", emit.op("arith.andi", at, self._plus(span, -1)), emit.constant(0)),
            ):
                self._part(at, span, is_mirrored=False)
            with self._in_registers(at) as block:
                block.merge()

    def _part(self, start: Value, length: Value, is_mirrored: bool) -> Value:
        """Cut a bitonic sequence, or two sorted ones, into bitonic parts that are in order.

        Gives their length. The vector after the end stands in for all that lie beyond it.
        """
        emit, half = self.emit, REGISTERS // 2
        part = emit.op("arith.divui", length, emit.constant(REGISTERS))
        end = emit.op("arith.minui", emit.op("arith.addi", start, part), self.end)
        mirror = self._plus(length, -self.lanes)
        with emit.loop(start, end, self.lanes) as first:
            places = [first]
            while len(places) < REGISTERS:
                places.append(emit.op("arith.addi", places[-1], part))
            if is_mirrored:
                places[half:] = [emit.op("arith.xori", at, mirror) for at in places[:half]][::-1]
            places = [emit.op("arith.minui", at, self.end) for at in places]
            rows, distance = list(map(self.load, places)), half
            if is_mirrored:  # these lanes may stay backwards, since a part is then still bitonic
                rows[half:] = [some_lanes(x, range(self.lanes)[::-1]) for x in rows[half:]]
            while distance:
                _exchange(rows, REGISTERS - 1 if is_mirrored and distance == half else distance)
                distance //= 2
            for x, at in zip(rows, places):
                self.store(x, at)
        return part

    @contextmanager
    def _in_registers(self, start: Value) -> Iterator["_Block"]:
        places = [self._plus(start, i) for i in range(0, self.block, self.lanes)]
        yield (block := _Block(list(map(self.load, places)), self.lanes))
        for x, at in zip(block.in_order(), places):
            self.store(x, at)

    def load(self, at: Value) -> Number:
        scope, type = Scope(self.emit, self.lanes), self._stored_type
        value = self.emit.value(f"vector.load {self.space}[{at}] : {self.space.type}, {type}", type)
        return Number(scope, self._viewed(value, scope.type(self.dtype)), self.dtype)

    def store(self, x: Number, at: Value) -> None:
        value, space = self._viewed(x.value, self._stored_type), self.space
        self.emit.line(f"vector.store {value}, {space}[{at}] : {space.type}, {value.type}")

    @property
    def _stored_type(self) -> str:
        return f"vector<{self.lanes}x{linalg.element_of(self.space)}>"

    def _viewed(self, x: Value, type: str) -> Value:
        return x if x.type == type else self.emit.convert("arith.bitcast", x, type)

    def _plus(self, index: Value, more: int) -> Value:
        return self.emit.op("arith.addi", index, self.emit.constant(more))

    def _compare(self, how: str, a: Value, b: Value) -> Value:
        return self.emit.value(f"arith.cmpi {how}, {a}, {b} : index", "i1")

    def _when(self, how: str, a: Value, b: Value) -> AbstractContextManager[None]:
        return self.emit.region(f"scf.if {self._compare(how, a, b)}")

    @contextmanager
    def _series(self, first: Value, shift: str, by: int, how: str, end: Value) -> Iterator[Value]:
        """A loop over an index that is shifted in each step, while it compares so with the end."""
        emit = self.emit
        given, value, last = map(emit.fresh, ["index"] * 3)
        with emit.region(f"scf.while ({given} = {first}) : (index) -> index", [last]):
            emit.line(f"scf.condition({self._compare(how, given, end)}) {given} : index")
        with emit.region("do"):
            emit.line(f"^bb0({value}: index):")
            yield value
            emit.line(f"scf.yield {emit.op(f'arith.{shift}', value, emit.constant(by))} : index")


class _Block:
    """Elements in registers, which are only ever compared lane by lane.

    `bits` says which bit of an element's rank each bit of its place stands for, from those that
    number the lanes to those that number the registers. A shuffle trades one of each kind.
    """

    def __init__(self, rows: list[Number], lanes: int) -> None:
        self.rows, self.lanes, self.lane_bits = rows, lanes, lanes.bit_length() - 1
        self.bits = list(range((len(rows) * lanes).bit_length() - 1))

    def sort(self) -> None:
        """The first order is of no account, so the busiest bits start among the registers."""
        self.bits.reverse()
        levels = range(1, len(self.bits) + 1)
        self._run([(bit, level) for level in levels for bit in reversed(range(level))])

    def merge(self) -> None:
        self._run([(bit, len(self.bits)) for bit in reversed(range(len(self.bits)))])

    def _run(self, steps: Sequence[tuple[int, int]]) -> None:
        """Each step orders the ranks that differ in one bit: downwards where its other is set."""
        for number, step in enumerate(steps):
            coming = [bit for later in steps[number:] for bit in later] + sorted(self.bits)[::-1]
            for bit in set(step) & set(self.bits[: self.lane_bits]):
                self._trade(bit, max(self.bits[self.lane_bits :], key=coming.index))
            _exchange(self.rows, *map(self._between_registers, step))

    def _between_registers(self, bit: int) -> int:
        return 1 << self.bits.index(bit) - self.lane_bits if bit in self.bits else 0

    def in_order(self) -> list[Number]:
        while (high := max(self.bits[: self.lane_bits], default=-1)) >= self.lane_bits:
            self._trade(high, min(self.bits[self.lane_bits :]))
        self._arrange(sorted(self.bits))
        return self.rows

    def _trade(self, a: int, b: int) -> None:
        self._arrange([{a: b, b: a}.get(bit, bit) for bit in self.bits])

    def _arrange(self, bits: list[int]) -> None:
        """No register may need the lanes of more than two."""
        lanes, moves, rows = self.lanes, list(enumerate(map(self.bits.index, bits))), []
        for first in range(0, len(self.rows) * lanes, lanes):
            old = [sum((first + i >> new & 1) << at for new, at in moves) for i in range(lanes)]
            a, b = min(old) // lanes, max(old) // lanes
            picks = [at % lanes + lanes * (at // lanes != a) for at in old]
            rows.append(shuffled(self.rows[a], self.rows[b], picks))
        self.rows, self.bits = rows, bits


def _exchange(rows: list[Number], apart: int, downwards: int = 0) -> None:
    """Order each vector and the one whose number differs in these bits."""
    for i in range(len(rows)):
        if i < (j := i ^ apart):
            rows[i], rows[j] = _ordered(rows[i], rows[j])[:: -1 if i & downwards else 1]


def _ordered(a: Number, b: Number) -> list[Number]:
    if a.kind != "f":
        return [a.op(f"arith.{end}{'si' if a.kind == 'i' else 'ui'}", b) for end in ("min", "max")]
    type = a.value.type
    texts = [f"arith.{end}numf {a.value}, {b.value} fastmath<nnan, nsz>" for end in ("min", "max")]
    return [Number(a.scope, a.scope.emit.value(f"{x} : {type}", type), a.dtype) for x in texts]
