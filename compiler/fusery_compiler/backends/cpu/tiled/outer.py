"""The tile whose vectors run along the columns: each step adds an outer product to its sums."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from fusery.graph import Node, topological
from fusery.graph.primitives import Constant, Elementwise
from fusery.graph.spec import accumulator
from fusery.sizes import is_open, largest
from fusery_compiler.backends import elementwise
from fusery_compiler.backends.cpu import epilogues
from fusery_compiler.backends.cpu.nests import UNIT, Loop, Nest
from fusery_compiler.backends.cpu.tiled import fetching
from fusery_compiler.backends.cpu.tiled.code import Code, Place
from fusery_compiler.backends.cpu.writing import Index
from fusery_compiler.backends.elementwise.control import Variable
from fusery_compiler.backends.elementwise.number import Number, fma
from fusery_compiler.ir.estimates import typical, volume
from fusery_compiler.ir.kernel import Access, Load, Stage

SHALLOW = 64  # steps, in which a tile is done before its own results could arrive


@dataclass(frozen=True)
class Tile:
    """The nest has the tile's rows and columns. Only the last panel has fewer than its `width`."""

    nest: Nest
    width: int
    unroll: int
    epilogue: Sequence[Stage]
    stored: Sequence[Access]  # of the sums and of what the epilogue makes of them
    far_a: bool = False  # whether to fetch the rows below
    far_results: Sequence[Access] = ()  # read or written with each result, and worth fetching
    written: Sequence[Access] = ()
    ahead: fetching.Panel | None = None

    @property
    def accesses(self) -> list[Access]:
        stage = self.nest.stage
        made = [epilogues.result_of(stage), *(each.target for each in self.epilogue)]
        operands = [x for x in epilogues.accesses(self.epilogue) if x not in made]
        found = [*stage.factors, made[0], *self.stored, *operands, *self.far_results]
        return list(dict.fromkeys(found))

    @property
    def sizes(self) -> list[int]:
        strides = [loop.stride(x) for loop in self.nest.inner[:2] for x in self.accesses]
        strides += [loop.stride(x) for loop in self.nest.inner for x in self.nest.stage.factors]
        pitch = [self.ahead.pitch] if self.ahead else []
        return [*(loop.size for loop in self.nest.inner), *strides, *pitch]


class OuterProducts:
    """Writes a tile. `later` is the panel to fetch, with the number of the tile's first row."""

    def __init__(
        self,
        code: Code,
        tile: Tile,
        places: Mapping[Access, Place],
        later: tuple[Place, Number] | None,
    ) -> None:
        self.code, self.tile, self.places, self.later = code, tile, places, later
        self.stage = tile.nest.stage
        self.rows, self.columns, *depth = tile.nest.inner
        *self.outer, self.depth = [loop for loop in depth if loop is not UNIT] or [UNIT]
        self.result = epilogues.result_of(self.stage)
        self.vectors = [
            (row, column)
            for row in range(self.rows.size)
            for column in range(0, min(largest(self.columns.size), tile.width), code.lanes)
        ]
        zero = code.vectors.constant(0, self.result.buffer.dtype)
        self.sums = [Variable(zero) for _ in self.vectors]

    def run(self, resumes: Number | None = None, is_last: Number | None = None) -> None:
        """In bands, it is told whether one came before and whether none follows."""
        if resumes is not None:
            with self.code.when(resumes):
                for vector, total in zip(self.vectors, self.sums):
                    total.set(self._read(self.result, *vector))
        self._multiply()
        if is_last is None or not self.tile.epilogue:
            self._finish()
            return
        with self.code.when(is_last):
            self._finish()
        with self.code.otherwise():
            for vector, total in zip(self.vectors, self.sums):
                self._write(self.result, total.get(), *vector)

    def _finish(self) -> None:
        for vector, total in zip(self.vectors, self.sums):
            results = {self.result: total.get()}
            for stage in self.tile.epilogue:
                results[stage.target] = self._evaluate(stage.body, results, *vector)
            for access in self.tile.stored:
                self._write(access, results[access], *vector)

    def _multiply(self) -> None:
        code, depth = self.code, self.depth
        a, b = (self.places[access] for access in self.stage.factors)
        done = code.integer(0)
        with ExitStack() as loops:
            for loop in self.outer:
                index = loops.enter_context(code.loop(0, loop.size))
                a, b = self._moved(a, b, loop, index)
                done = done * code.integer(loop.size) + index
            whole = depth.size // self.pace * self.pace if largest(depth.size) >= self.pace else 0
            if whole:
                self._spans(a, b, done * code.integer(depth.size), whole)
            if whole != depth.size:
                self._rest(a, b, whole)

    @property
    def pace(self) -> int:
        """How much of the depth the body of the innermost loop takes."""
        return self.tile.unroll

    def _spans(self, a: Place, b: Place, done: Number, depth: int) -> None:
        code, tile, pace = self.code, self.tile, self.pace
        if not (tile.ahead or tile.far_a or tile.far_results):
            self._steps(a, b, 0, depth, pace)
            return
        span = tile.ahead.span(b.line, self.rows.size) if tile.ahead else fetching.SPAN
        span = depth if not is_open(depth) and depth < 2 * span else -(-span // pace) * pace
        with code.loop(0, depth, span) as top:
            a, b = self._moved(a, b, self.depth, top)
            self._fetch(a, done + top, span)
            is_even = not is_open(depth) and depth % span == 0
            steps = span if is_even else code.least(code.integer(depth) - top, span)
            self._steps(a, b, 0, steps, pace)

    def _rest(self, a: Place, b: Place, begin: int) -> None:
        self._steps(a, b, begin, self.depth.size, 1)

    def _steps(self, a: Place, b: Place, begin: Index, end: Index, count: int) -> None:
        """So many at a time."""
        code, (of_a, of_b) = self.code, self.stage.factors
        is_padded = self.stage.layout is not None
        with code.loop(begin, end, count) as first:
            a, b = self._moved(a, b, self.depth, first)
            sums = [total.get() for total in self.sums]
            columns = [column for row, column in self.vectors if not row]
            for step in range(count):
                line = [
                    code.load(
                        b + (step * self.depth.stride(of_b) + column),
                        None if is_padded else self.columns.size - column,
                    )
                    for column in columns
                ]
                for row in range(self.rows.size):
                    offset = step * self.depth.stride(of_a) + row * self.rows.stride(of_a)
                    factor = code.spread(code.scalar(a + offset))
                    for index, x in enumerate(line, row * len(line)):
                        sums[index] = add_product(sums[index], factor, x)
                    code.keep_order()
            for total, x in zip(self.sums, sums):
                total.set(x)

    def _moved(self, a: Place, b: Place, loop: Loop, by: Number) -> tuple[Place, Place]:
        of_a, of_b = (self.code.integer(loop.stride(x)) for x in self.stage.factors)
        return a + by * of_a, b + by * of_b

    def _fetch(self, a: Place, done: Number, steps: int) -> None:
        code, tile, height = self.code, self.tile, self.rows.size
        if tile.ahead and self.later:
            tile.ahead.fetch(code, *self.later, done, steps, height)
        if tile.far_a:
            across, down = (loop.stride(self.stage.factors[0]) for loop in (self.rows, self.depth))
            fetching.next_rows(a, height, across, down, steps)
        depth = volume(loop.size for loop in (*self.outer, self.depth))
        count = min(-(-height * steps // depth), height)
        first = code.least(done.op("arith.divui", steps) * count, height - count)
        first += height * (depth < SHALLOW)
        for access in tile.far_results:
            # That would fetch into the first-level cache, where the rows of two tiles may not fit.
            to_write = access in tile.written and depth >= SHALLOW
            stride = self.rows.stride(access)
            start = self.places[access] + first * code.integer(stride)
            for row in range(count):
                length = min(typical(self.columns.size), tile.width)
                fetching.fetch_line(
                    start + row * stride, length, is_aligned=True, to_write=to_write
                )

    def _evaluate(
        self, body: Node, results: Mapping[Access, Number], row: int, column: int
    ) -> Number:
        code = self.code
        values: dict[Node, Number] = {}
        for node in topological([body]):
            dtype = accumulator(node.dtype)
            match node.op:
                case Load(access) if access in results:
                    values[node] = results[access]
                case Load(access):
                    values[node] = self._read(access, row, column)
                case Constant():
                    literal = elementwise.literal(code.emit, node.op.evaluate()[()], node.dtype)
                    values[node] = code.spread(Number(code.scalars, literal, dtype))
                case Elementwise():
                    operands = [values[x].value for x in node.operands]
                    dtypes = [x.dtype for x in node.operands]
                    value = elementwise.apply(code.emit, node.op, operands, dtypes, code.lanes)
                    values[node] = Number(code.vectors, value, dtype)
        return values[body]

    def _read(self, access: Access, row: int, column: int) -> Number:
        start = self.places[access] + row * self.rows.stride(access)
        if not self.columns.stride(access):
            return self.code.spread(self.code.scalar(start))
        return self.code.load(start + column, self.columns.size - column)

    def _write(self, access: Access, x: Number, row: int, column: int) -> None:
        at = self.places[access] + (row * self.rows.stride(access) + column)
        self.code.store(at, x, self.columns.size - column)


def add_product(total: Number, a: Number, b: Number) -> Number:
    return fma(a, b, total) if total.kind == "f" else a * b + total
