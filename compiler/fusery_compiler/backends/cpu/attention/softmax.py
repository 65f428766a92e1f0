"""What both ways to run attention share: the walk over blocks of keys, and the scores.

Each row keeps the peak of its scores so far, and its sums of terms and of weighted values relative
to that peak. A block of keys whose terms are all exactly 0 is skipped.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TypeAlias

import numpy as np

from fusery.graph import Node, topological
from fusery.graph.primitives import Constant, Elementwise
from fusery.graph.spec import BOOL, FLOAT32, accumulator
from fusery_compiler.backends import elementwise
from fusery_compiler.backends.cpu.attention.vectors import Vectors
from fusery_compiler.backends.cpu.narrow import LINE_BYTES
from fusery_compiler.backends.cpu.writing import Index
from fusery_compiler.backends.elementwise.control import Variable, reduced
from fusery_compiler.backends.elementwise.number import Number, at_least, fma, where
from fusery_compiler.backends.elementwise.vector_math.exponentials import capped_exp
from fusery_compiler.ir.attention import Attention
from fusery_compiler.ir.kernel import Access, Buffer, Load

Position: TypeAlias = dict[int | None, Number]  # an index for some axes, the outermost first


class Softmax(ABC):
    """Writes the code for one block of queries."""

    key_block: int

    def __init__(self, code: Vectors, parts: Attention, corner: Position) -> None:
        self.code, self.parts, self.corner, self.lanes = code, parts, corner, code.lanes
        self.sizes, self.dtype = parts.stage.sizes, parts.score.dtype
        self.depth, self.columns = self.sizes[parts.depth_axis], self.sizes[parts.column_axis]

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def attend(self, first: Number, count: Number) -> None:
        """Take in a block of keys."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def each_query(self) -> AbstractContextManager[Position]: ...

    @abstractmethod
    def heights(self, first: Number, count: Index, dot: Number) -> Iterator[tuple[Number, Number]]:
        """From within its loops: vectors of the scores above their peaks that some keys would have
        with this dot product, and which of their lanes exist."""

    def run(self) -> None:
        code, keys = self.code, self.sizes[self.parts.key_axis]
        self.spoilt = self.scratch(
            self.padded(self.columns), 0
        )  # NaN where a skipped value is not finite
        self.start()
        query_sum = Variable(self.constant(0))
        if self.parts.masking == "added":
            with self.each_query() as at:
                self._add_magnitudes(query_sum, self.parts.queries, at)
        with code.loop(0, keys, self.key_block) as first:
            count = code.least(code.integer(keys) - first, self.key_block)
            if not self.parts.masking:
                self.attend(first, count)
            else:
                needed = Variable(self._matters(first, 1, self.constant(0)))  # a quick first look
                with code.when(~needed.get()):
                    needed.set(self._matters(first, count, self._worst(first, count, query_sum)))
                with code.when(needed.get()):
                    self.attend(first, count)
                with code.otherwise():
                    self._skip(first, count)
        self.finish()

    def _matters(self, first: Number, count: Index, dot: Number) -> Number:
        floor = -200 if self.dtype == FLOAT32 else -1000  # far below the least exp that is not 0
        found = Variable(self.code.vectors.constant(False, BOOL))
        for heights, exist in self.heights(first, count, dot):
            found.set(found.get() | (~(heights < floor) & exist))
        return reduced(found.get(), "or")

    def _worst(self, first: Number, count: Number, query_sum: Variable) -> Number:
        """What stands for every dot product of the block. See `Attention.masking`."""
        if self.parts.masking == "selected":
            return self.constant(math.nan)
        key_sum = Variable(self.constant(0))
        with self.code.loop(first, first + count) as key:
            self._add_magnitudes(key_sum, self.parts.keys, self.at_key(key))
        queries, keys = (self.code.across(operator.add, x.get()) for x in (query_sum, key_sum))
        return self.scaled(queries * keys * 2)

    def _add_magnitudes(self, total: Variable, access: Access, at: Position) -> None:
        first, *rest = map(abs, self.line(access, at, self.parts.depth_axis))
        total.set(total.get() + sum(rest, first))

    def _skip(self, first: Number, count: Number) -> None:
        """A weight of 0 still makes NaN of a value that is NaN or infinite."""
        code, starts = self.code, range(0, self.columns, self.lanes)
        sums = [Variable(code.load(self.spoilt, start)) for start in starts]
        with code.loop(first, first + count) as key:
            values = self.line(self.parts.values, self.at_key(key), self.parts.column_axis)
            for total, value in zip(sums, values):
                total.set(fma(value, 0, total.get()))
        for start, total in zip(starts, sums):
            code.store(self.spoilt, start, total.get())

    def scaled(self, x: Number) -> Number:
        """A query or a dot product, with the scale that `score` leaves out."""
        if not (node := self._scaling):
            return x
        return self._applied(node, [x, self._applied(node.operands[1], [])])

    @property
    def _scaling(self) -> Node | None:
        return self.parts.scaling if self.parts.dot.dtype == self.dtype else None

    def score(self, dot: Number, at: Position, axis: int | None, count: Index) -> Number:
        """A vector of scores along an axis. What is the same in every lane stays a scalar."""
        code, parts = self.code, self.parts
        first, *steps = parts.from_dot[1 if self._scaling else 0 :]
        values = {first: dot.astype(first.dtype)}
        needed = [x for node in steps for x in node.operands if x not in parts.from_dot]
        for node in (*topological(needed), *steps):
            match node.op:
                case Load(access) if axis is not None and access.strides[axis]:
                    address = self.address(access, at)
                    values[node] = code.load(access.buffer, address, access.strides[axis], count)
                case Load(access):
                    values[node] = code.scalar(access.buffer, self.address(access, at))
                case _:
                    values[node] = self._applied(node, [values[x] for x in node.operands])
        return values[parts.score]

    def _applied(self, node: Node, operands: list[Number]) -> Number:
        code = self.code
        scope = code.vectors if any(x.scope.lanes for x in operands) else code.scalars
        if isinstance(node.op, Constant):
            value = elementwise.literal(code.emit, node.op.evaluate()[()], node.dtype)
        else:
            assert isinstance(node.op, Elementwise)
            values = [(code.spread(x) if scope.lanes else x).value for x in operands]
            dtypes = [x.dtype for x in node.operands]
            value = elementwise.apply(code.emit, node.op, values, dtypes, scope.lanes)
        return Number(scope, value, accumulator(node.dtype))

    def address(self, access: Access, at: Position) -> Number:
        address = self.code.integer(access.offset)
        for axis, index in at.items():
            if axis is not None and access.strides[axis]:
                address += index * self.code.integer(access.strides[axis])
        return address

    def at_key(self, key: Number) -> Position:
        return self.corner | {self.parts.key_axis: key}

    def piece(self, access: Access, at: Position, axis: int, start: Index) -> Number:
        """One vector of a query, a key or a value."""
        code, size = self.code, self.sizes[axis]
        address = self.address(access, at | {axis: code.integer(start)})
        count = size - start if size % self.lanes else None
        return code.load(access.buffer, address, access.strides[axis], count).astype(self.dtype)

    def line(self, access: Access, at: Position, axis: int) -> list[Number]:
        return [self.piece(access, at, axis, i) for i in range(0, self.sizes[axis], self.lanes)]

    def fetch(self, access: Access, at: Position, axis: int, part: range) -> None:
        """Prefetch part of a line, if its elements are adjacent."""
        address = self.address(access, at)
        if access.strides[axis] == 1:
            for start in part[:: LINE_BYTES // access.buffer.dtype.itemsize]:
                self.code.prefetch(access.buffer, address + start)

    def write(self, at: Position, start: Index, result: Number) -> None:
        code, target = self.code, self.parts.stage.target
        address = self.address(target, at | {self.parts.column_axis: code.integer(start)})
        result += code.load(self.spoilt, start) if self.parts.masking else -0.0
        count = self.columns - start if self.columns % self.lanes else None
        code.store(target.buffer, address, result, count)

    def inverse(self, total: Number) -> Number:
        """With no keys at all, the result is an empty sum."""
        return where(
            self.code.spread(self.code.integer(self.sizes[self.parts.key_axis]) > 0), 1 / total, 0
        )

    def constant(self, value: float) -> Number:
        return self.code.vectors.constant(value, self.dtype)

    @property
    def lowest(self) -> float:
        """The first peak. It is finite, so that the term of -inf is 0 even before any other."""
        return float(np.finfo(self.dtype).min)

    def padded(self, size: int) -> int:
        return -(-size // self.lanes) * self.lanes

    def scratch(self, size: int, fill: float | None = None, used: Index | None = None) -> Buffer:
        buffer = self.code.module.reserve(Buffer(size, self.dtype))
        if fill is not None:
            with self.code.loop(0, size if used is None else used, self.lanes) as start:
                self.code.store(buffer, start, self.constant(fill))
        return buffer


def higher(peak: Number, score: Number) -> Number:
    """A NaN is passed over here, since it makes NaN of its own term."""
    return at_least(peak, score)


def term(score: Number, peak: Number) -> Number:
    return capped_exp(score - peak)
