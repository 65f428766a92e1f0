"""Attention for a few queries, as in decoding, where the time goes to reading keys and values.

Each block of those is read once, where it lies, and stays in the cache for the queries of all the
heads that share it. The keys run along the vectors of the scores.
"""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager

from fusery_compiler.backends.cpu.attention.softmax import Position, Softmax, higher, term
from fusery_compiler.backends.cpu.attention.vectors import Vectors
from fusery_compiler.backends.cpu.shuffles import sums_of_lanes
from fusery_compiler.backends.cpu.writing import Index
from fusery_compiler.backends.elementwise.control import Variable
from fusery_compiler.backends.elementwise.number import Number, fma, where
from fusery_compiler.ir.attention import Attention
from fusery_compiler.ir.estimates import divides
from fusery_compiler.ir.kernel import Access, Buffer, extent

MOST_TOGETHER = 7  # rows that share each load of a key or a value


class FewQueries(Softmax):
    """All the queries of a group of heads, each of which has at most `most`. They are its rows."""

    key_block = 64

    def __init__(self, code: Vectors, parts: Attention, corner: Position, most: int) -> None:
        super().__init__(code, parts, corner)
        heads = extent(self.sizes, parts.group_axes)
        self.rows, self.most_rows = heads * parts.query_count, heads * most
        self.together = max(n for n in range(1, MOST_TOGETHER + 1) if divides(n, self.rows))
        self.width = self.padded(self.columns)

    def _at(self, row: Number) -> Position:
        at = dict(self.corner)
        for axis in self.parts.group_axes:
            at[axis], row = row % self.sizes[axis], row / self.sizes[axis]
        return at | {self.parts.query_axis: row}

    @contextmanager
    def each_query(self) -> Iterator[Position]:
        with self.code.loop(0, self.rows) as row:
            yield self._at(row)

    def start(self) -> None:
        def for_each_row(size: int, fill: float) -> Buffer:
            return self.scratch(self.most_rows * size, fill, self.rows * size)

        self.parts_of_dots = self.scratch(self.together * self.key_block * self.lanes)
        self.terms = self.scratch(self.together * self.key_block)
        self.factors = self.scratch(self.together * self.lanes)
        self.sums = for_each_row(self.width, 0)
        self.peaks = for_each_row(self.lanes, self.lowest)  # the same in every lane
        self.totals = for_each_row(self.lanes, 0)  # a part in each lane

    def _score(self, dot: Number, row: Number, key: Number, left: Number) -> Number:
        axis = self.parts.key_axis
        return self.score(dot, self._at(row) | {axis: key}, axis, left)

    def heights(self, first: Number, count: Index, dot: Number) -> Iterator[tuple[Number, Number]]:
        code = self.code
        with code.loop(0, self.rows) as row, code.loop(0, count, self.lanes) as start:
            peak, left = code.load(self.peaks, row * self.lanes), count - start
            yield self._score(dot, row, first + start, left) - peak, code.first(left)

    def attend(self, first: Number, count: Number) -> None:
        code = self.code
        with code.loop(0, self.rows, self.together) as top:
            if self.parts.keys.strides[self.parts.key_axis] == 1:
                self._dots_along_keys(top, first, count)
            else:
                self._dots_along_depth(top, first, count)
            with code.loop(0, self.together) as i:
                self._softmax(i, top + i, first, count)
            self._add_values(top, first, count)

    def _dots_along_depth(self, top: Number, first: Number, count: Number) -> None:
        code, parts, axis = self.code, self.parts, self.parts.depth_axis
        queries = [self.line(parts.queries, self._at(top + i), axis) for i in range(self.together)]
        with code.loop(0, count) as key:
            self._prefetch(parts.keys, first + key, axis, range(self.depth))
            line = self.line(parts.keys, self.at_key(first + key), axis)
            for i, query in enumerate(queries):
                total = query[0] * line[0]
                for a, b in zip(query[1:], line[1:]):
                    total = fma(a, b, total)
                code.store(self.parts_of_dots, (key + i * self.key_block) * self.lanes, total)
        with code.loop(0, self.together) as row, code.loop(0, count, self.lanes) as start:
            place = row * self.key_block + start
            lines = [(place + i) * self.lanes for i in range(self.lanes)]
            dots = sums_of_lanes([code.load(self.parts_of_dots, at) for at in lines])
            code.store(self.terms, place, dots)

    def _dots_along_keys(self, top: Number, first: Number, count: Number) -> None:
        code, parts, keys = self.code, self.parts, self.parts.keys
        with code.loop(0, count, self.lanes) as start:
            dots = [Variable(self.constant(0)) for _ in range(self.together)]
            with code.loop(0, self.depth) as d:
                address = self.address(keys, self.at_key(first + start) | {parts.depth_axis: d})
                line = code.load(keys.buffer, address, 1, count - start).astype(self.dtype)
                for i, dot in enumerate(dots):
                    address = self.address(parts.queries, self._at(top + i) | {parts.depth_axis: d})
                    query = code.scalar(parts.queries.buffer, address).astype(self.dtype)
                    dot.set(fma(line, code.spread(query), dot.get()))
            for i, dot in enumerate(dots):
                code.store(self.terms, start + i * self.key_block, dot.get())

    def _softmax(self, i: Number, row: Number, first: Number, count: Number) -> None:
        """Turn a row's dot products into terms, and note the factor by which its sums shrink."""
        code, own = self.code, row * self.lanes
        old = code.load(self.peaks, own)
        peak, added = Variable(old), Variable(self.constant(0))
        with code.loop(0, count, self.lanes) as start:
            place, left = i * self.key_block + start, count - start
            score = self._score(self.scaled(code.load(self.terms, place)), row, first + start, left)
            code.store(self.terms, place, score := where(code.first(left), score, -math.inf))
            peak.set(higher(peak.get(), score))
        code.store(self.peaks, own, new := code.across(higher, peak.get()))
        with code.loop(0, count, self.lanes) as start:
            place = i * self.key_block + start
            code.store(self.terms, place, each := term(code.load(self.terms, place), new))
            added.set(added.get() + each)
        code.store(self.factors, i * self.lanes, factor := term(old, new))
        code.store(self.totals, own, fma(code.load(self.totals, own), factor, added.get()))

    def _add_values(self, top: Number, first: Number, count: Number) -> None:
        code, values, axis = self.code, self.parts.values, self.parts.column_axis
        span = max(code.registers * 3 // 4 // self.together, 1) * self.lanes
        for left in range(0, self.columns, span):
            columns = range(left, min(left + span, self.columns))
            starts = columns[:: self.lanes]
            tile = [[Variable(self.constant(0)) for _ in starts] for _ in range(self.together)]
            with code.loop(0, count) as key:
                self._prefetch(values, first + key, axis, columns)
                line = [self.piece(values, self.at_key(first + key), axis, x) for x in starts]
                for i, sums in enumerate(tile):
                    weight = code.spread(code.scalar(self.terms, key + i * self.key_block))
                    for total, value in zip(sums, line):
                        total.set(fma(value, weight, total.get()))
            for i, sums in enumerate(tile):
                factor = code.load(self.factors, i * self.lanes)
                for start, more in zip(starts, sums):
                    at = (top + i) * self.width + start
                    code.store(self.sums, at, fma(code.load(self.sums, at), factor, more.get()))

    def _prefetch(self, access: Access, key: Number, axis: int, part: range) -> None:
        """The same part of the key or the value that is a block further on."""
        self.fetch(access, self.at_key(key + self.key_block), axis, part)

    def finish(self) -> None:
        code = self.code
        with code.loop(0, self.rows) as row:
            total = code.across(operator.add, code.load(self.totals, row * self.lanes))
            at, inverse = self._at(row), self.inverse(total)
            for start in range(0, self.columns, self.lanes):
                self.write(at, start, code.load(self.sums, row * self.width + start) * inverse)
