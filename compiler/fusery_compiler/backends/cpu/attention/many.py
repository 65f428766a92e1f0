"""Attention for many queries, which run along the vectors.

Keys and values are then read an element at a time, where they lie, and a softmax never looks across
the lanes. Only the queries are transposed, on the way in, and the results on the way out.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fusery.sizes import is_open
from fusery_compiler.backends.cpu.attention.softmax import Position, Softmax, higher, term
from fusery_compiler.backends.cpu.attention.vectors import Vectors
from fusery_compiler.backends.cpu.shuffles import transposed
from fusery_compiler.backends.cpu.writing import Index
from fusery_compiler.backends.elementwise.control import Variable
from fusery_compiler.backends.elementwise.number import Number, fma
from fusery_compiler.ir.attention import CROWDED_PITCH, Attention
from fusery_compiler.ir.estimates import typical
from fusery_compiler.ir.kernel import Access, Buffer

UNROLL = 4  # steps of a product
Element = Callable[[Number, Number], Number]  # of a block, by its key and its place along that


class ManyQueries(Softmax):
    """`count` queries from the corner on, in `vectors` vectors. A tile has `tile` such lines."""

    def __init__(
        self,
        code: Vectors,
        parts: Attention,
        corner: Position,
        count: Number,
        vectors: int,
        tile: int,
    ) -> None:
        super().__init__(code, parts, corner)
        self.count, self.tile, self.rows = count, tile, vectors * self.lanes
        self.starts, self.axis = range(0, self.rows, self.lanes), parts.query_axis
        # Short blocks follow the edge of a causal mask more closely.
        slopes = parts.masking and any(a.strides[self.axis or 0] for a in parts.masks)
        self.key_block = tile * (4 if slopes else 16)

    @contextmanager
    def each_query(self) -> Iterator[Position]:
        with self.code.loop(0, self.count) as row:
            yield self._at(row)

    def _at(self, row: Index, key: Number | None = None) -> Position:
        at = self.corner if key is None else self.at_key(key)
        return at | {self.axis: self.corner[self.axis] + row}

    def _square(self, start: Number) -> list[Position]:
        """The queries of one vector. The last stands in for those that are missing."""
        return [self._at(self.code.least(start + i, self.count - 1)) for i in range(self.lanes)]

    def start(self) -> None:
        code, parts = self.code, self.parts
        self.queries = self.scratch(self.padded(self.depth) * self.rows)
        self.terms = self.scratch(self.key_block * self.rows)
        self.sums = self.scratch(self.padded(self.columns) * self.rows, 0)
        self.peaks = [Variable(self.constant(self.lowest)) for _ in self.starts]
        self.totals = [Variable(self.constant(0)) for _ in self.starts]
        with (
            code.loop(0, self.rows, self.lanes) as start,
            code.loop(0, self.depth, self.lanes) as d,
        ):
            lines = [
                self.piece(parts.queries, at, parts.depth_axis, d) for at in self._square(start)
            ]
            for i, line in enumerate(transposed(lines)):
                code.store(self.queries, (d + i) * self.rows + start, self.scaled(line))

    def _score(self, dot: Number, start: int, key: Number) -> Number:
        return self.score(dot, self._at(start, key), self.axis, self.count - start)

    def heights(self, first: Number, count: Index, dot: Number) -> Iterator[tuple[Number, Number]]:
        with self.code.loop(first, first + count) as key:
            for start, peak in zip(self.starts, self.peaks):
                yield self._score(dot, start, key) - peak.get(), self.code.first(self.count - start)

    def attend(self, first: Number, count: Number) -> None:
        old = [peak.get() for peak in self.peaks]
        self._scores(first, count)
        self._add_values(first, count, self._softmax(old, count))

    def _scores(self, first: Number, count: Number) -> None:
        """The last key stands in for those that a tile lacks."""
        code = self.code
        element = self._block(self.parts.keys, self.parts.depth_axis, first, count)
        with code.loop(0, count, self.tile) as top:
            self._prefetch(first + top)
            keys = [code.least(top + i, count - 1) for i in range(self.tile)]
            tile = self._product(
                self.queries, self.depth, lambda d: [element(j, d) for j in keys], self.tile
            )
            for i, (key, line) in enumerate(zip(keys, tile)):
                for start, dot, peak in zip(self.starts, line, self.peaks):
                    score = self._score(dot, start, first + key)
                    code.store(self.terms, (top + i) * self.rows + start, score)
                    peak.set(higher(peak.get(), score))

    def _prefetch(self, key: Number) -> None:
        """The first tiles fetch the next block's queries, and the place of this one's results."""
        code, parts = self.code, self.parts
        tiles = -(-max(typical(self.sizes[parts.key_axis]), 1) // self.tile)
        share = min(-(-self.rows // tiles), self.tile)
        first = key / self.tile * share
        with code.when(first < self.rows), code.loop(first, first + share) as row:
            self.fetch(
                parts.queries, self._at(row + self.rows), parts.depth_axis, range(self.depth)
            )
            self.fetch(parts.stage.target, self._at(row), parts.column_axis, range(self.columns))

    def _softmax(self, old: Sequence[Number], count: Number) -> list[Number]:
        """Turn the scores into terms. Gives the factors by which the older sums shrink."""
        code, new = self.code, [peak.get() for peak in self.peaks]
        added = [Variable(self.constant(0)) for _ in self.starts]
        with code.loop(0, count, unroll=2) as key:
            for start, peak, total in zip(self.starts, new, added):
                place = key * self.rows + start
                code.store(self.terms, place, each := term(code.load(self.terms, place), peak))
                total.set(total.get() + each)
        factors = list(map(term, old, new))
        for total, factor, more in zip(self.totals, factors, added):
            total.set(fma(total.get(), factor, more.get()))
        return factors

    def _add_values(self, first: Number, count: Number, factors: Sequence[Number]) -> None:
        code = self.code
        element = self._block(self.parts.values, self.parts.column_axis, first, count)

        def add(left: Number, width: int) -> None:
            columns = [left + i for i in range(width)]
            tile = self._product(
                self.terms, count, lambda j: [element(j, i) for i in columns], width
            )
            for column, line in zip(columns, tile):
                for start, factor, more in zip(self.starts, factors, line):
                    place = column * self.rows + start
                    code.store(self.sums, place, fma(code.load(self.sums, place), factor, more))

        rest = self.columns % self.tile
        with code.loop(0, self.columns - rest, self.tile) as left:
            add(left, self.tile)
        if rest:
            add(code.integer(self.columns - rest), rest)

    def _product(
        self, lines: Buffer, steps: Index, factors: Callable[[Number], list[Number]], height: int
    ) -> list[list[Number]]:
        """A tile in registers: for each factor, the sum over the steps of it times a line."""
        code = self.code
        tile = [[Variable(self.constant(0)) for _ in self.starts] for _ in range(height)]
        with code.loop(0, steps, unroll=UNROLL) as step:
            line = [code.load(lines, step * self.rows + start) for start in self.starts]
            for sums, factor in zip(tile, map(code.spread, factors(step))):
                for total, x in zip(sums, line):
                    total.set(fma(x, factor, total.get()))
        return [[total.get() for total in sums] for sums in tile]

    def _block(self, access: Access, axis: int, first: Number, count: Number) -> Element:
        """Keys or values are copied only if they must be widened, or would crowd the cache."""
        code, stride = self.code, access.strides[self.parts.key_axis]
        crowded = not is_open(stride) and stride * self.dtype.itemsize % CROWDED_PITCH == 0
        if access.buffer.dtype == self.dtype and not crowded:
            return lambda key, i: code.scalar(
                access.buffer, self.address(access, self.at_key(first + key) | {axis: i})
            )
        width = self.padded(self.sizes[axis])
        copy = self.scratch(self.key_block * width)
        with code.loop(0, count) as key:
            for i, piece in enumerate(self.line(access, self.at_key(first + key), axis)):
                code.store(copy, key * width + i * self.lanes, piece)
        return lambda key, i: code.scalar(copy, key * width + i)

    def finish(self) -> None:
        code, inverses = self.code, self.scratch(self.rows)
        for first, total in zip(self.starts, self.totals):
            code.store(inverses, first, self.inverse(total.get()))
        with code.loop(0, self.count, self.lanes) as start:
            inverse = code.load(inverses, start)
            with code.loop(0, self.columns, self.lanes) as left:
                places = [(left + i) * self.rows + start for i in range(self.lanes)]
                results = transposed([code.load(self.sums, at) * inverse for at in places])
                # Backwards, so that the last query's own result is written after its stand-ins'.
                for at, result in reversed(list(zip(self._square(start), results))):
                    self.write(at, left, result)
