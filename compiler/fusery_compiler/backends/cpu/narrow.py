"""The register tile of a product whose right operand is narrow, written in vectors.

linalg has no word for these instructions, so no script has a say in it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from fusery.graph.spec import FLOAT32, INT32, DType, Shape
from fusery.sizes import is_open, largest
from fusery_compiler.backends import bodies, elementwise
from fusery_compiler.backends.cpu import dots
from fusery_compiler.backends.cpu.nests import UNIT, Loop, Nest, nest_of
from fusery_compiler.backends.cpu.payload import Operands
from fusery_compiler.backends.elementwise.number import Number, Scope, signed
from fusery_compiler.ir.emitter import Emitter, Value
from fusery_compiler.ir.kernel import Access, Stage
from fusery_compiler.ir.narrow import Panels, Parts, group
from fusery_compiler.machines import Machine

STEPS = 8  # of four bytes or one float, in the body of the loop along the depth
MOST_UNROLLED = 16  # sums; with more, LLVM would load early and spill one of them
AHEAD = 2048  # bytes of b that are fetched before they are needed
LINE_BYTES = 64
AMX_SIDE = 16  # the rows of a matrix register, and the words in one
AMX_FEWEST = 4  # of either: with fewer, vectors are as fast


def panels(machine: Machine, columns: int, is_blocked: bool, of_bytes: bool) -> Panels:
    """Tall tiles read b from the second-level cache least often. Few go four vectors wide, and
    none with blocks, where a tile has two sets of sums."""
    lanes = machine.vector_bytes // 4
    suits = (machine.vector_registers > 16 and lanes == 4) or (of_bytes and _splits_bytes(machine))
    is_wide = suits and not (is_blocked or columns % (4 * lanes))
    vectors = 4 if is_wide else 2 if columns > lanes else 1
    others = [] if "amx-int8" in machine.features else [n * lanes for n in (1, 2, 3, 4)]
    widths = tuple(width for width in others if columns % width == 0)
    return Panels(vectors * lanes, "x86" in machine.triple, widths)


def _splits_bytes(machine: Machine) -> bool:
    """AVX2 alone multiplies bytes in two halves. A large tile shares the work of splitting them,
    which gains more than it loses by keeping its sums on the stack."""
    return machine.vector_bytes == 32 and "avxvnni" not in machine.features


def tile_rows(machine: Machine, nest: Nest) -> int:
    """As many as the registers hold, or fewer if that spares a last tile that is very low."""
    stage, rows = nest.stage, nest.inner[0]
    sums = stage.panel // (machine.vector_bytes // 4) * (2 if Parts.of(stage).b_scales else 1)
    most = 4 if machine.vector_registers <= 16 else min(24 // sums, 12)
    if _splits_bytes(machine) and (stage.bits, stage.panel, stage.body.dtype) == (8, 32, INT32):
        most = 8
    apart = rows.stride(stage.factors[0]) * stage.factors[0].buffer.dtype.itemsize
    if not is_open(apart) and apart % 4096 == 0:  # all rows compete for one set of the cache
        most = min(most, 6)
    if is_open(rows.size):
        return most
    if most == 12 and rows.size * sums <= 28:  # which just fits, and spares a second tile
        return rows.size
    tiles = -(-rows.size // most)
    return -(-rows.size // tiles)


def suits_amx(machine: Machine, stage: Stage) -> bool:
    """Scales along the depth would send the sums through memory after every step."""
    if "amx-int8" not in machine.features or stage.bits != 8 or stage.body.dtype != INT32:
        return False
    rows, *_, words, _ = nest_of(stage, stage.sizes).inner
    a = stage.factors[0]
    fits = a.buffer.dtype.kind == "u" and words.stride(a) == 4
    return fits and min(largest(rows.size), amx_step(words)) >= AMX_FEWEST


def amx_step(words: Loop) -> int:
    return next(n for n in range(AMX_SIDE, 0, -1) if words.size % n == 0)


class Ahead(NamedTuple):
    """The panel after this one, of which each row fetches a share while it is multiplied."""

    access: Access
    rows: int


def emit_tile(
    emit: Emitter, operands: Operands, nest: Nest, machine: Machine, ahead: Ahead | None
) -> None:
    """All the rows of a nest, for one panel."""
    _Tile(emit, nest, operands, machine, ahead).emit_all()


class _Sums:
    """A vector for each row and each part of the panel, on the stack until LLVM sees to it."""

    def __init__(self, scope: Scope, shape: Shape, dtype: DType) -> None:
        self.scope, self.dtype, self.type = scope, dtype, f"memref<{scope.type(dtype)}>"
        self.cells = [
            [scope.emit.value(f"memref.alloca() : {self.type}", self.type) for _ in range(shape[1])]
            for _ in range(shape[0])
        ]

    def get(self, row: int, part: int) -> Number:
        text = f"memref.load {self.cells[row][part]}[] : {self.type}"
        return Number(
            self.scope, self.scope.emit.value(text, self.scope.type(self.dtype)), self.dtype
        )

    def put(self, row: int, part: int, x: Number) -> None:
        self.scope.emit.line(f"memref.store {x.value}, {self.cells[row][part]}[] : {self.type}")

    def set(self, value_of: Callable[[int, int], Number]) -> None:
        for row, cells in enumerate(self.cells):
            for part in range(len(cells)):
                self.put(row, part, value_of(row, part))


class _Tile:
    def __init__(
        self, emit: Emitter, nest: Nest, operands: Operands, machine: Machine, ahead: Ahead | None
    ) -> None:
        self.emit, self.ahead = emit, ahead
        self.operands, self.machine, self.stage = operands, machine, nest.stage
        self.parts, self.bits = Parts.of(nest.stage), nest.stage.bits
        self.lanes = machine.vector_bytes // 4
        self.scope = Scope(self.emit, self.lanes, machine.fma)
        self.rows, _, *depth = nest.inner
        self.depth = [loop for loop in depth if loop is not UNIT][
            : -1 if group(self.bits) > 1 else None
        ]
        self.shape = self.rows.size, nest.stage.panel // self.lanes
        self.starts = dict(operands.starts)
        self.of_floats = self.parts.a.buffer.dtype == FLOAT32

    def emit_all(self) -> None:
        scales = [access for access in self.parts[2:] if access]
        count = max(
            (i + 1 for i, loop in enumerate(self.depth) if any(map(loop.stride, scales))), default=0
        )
        sums = totals = _Sums(self.scope, self.shape, FLOAT32 if self.of_floats else INT32)
        if scales:
            totals = _Sums(self.scope, self.shape, FLOAT32)
            totals.set(lambda *_: self.scope.constant(0, FLOAT32))
        with self._over(self.depth[:count]):
            start = self.parts.starts
            sums.set(
                lambda row, _: (
                    self._of_row(start, row) if start else self.scope.constant(0, sums.dtype)
                )
            )
            self._sum(sums, self.depth[count:] or [UNIT])
            if scales:
                self._scale(sums, totals)
        target = self.stage.target
        for row in range(self.shape[0]):
            for part in range(self.shape[1]):
                value, memory = totals.get(row, part).value, self.operands.memory[target.buffer]
                at = self._address(target, row * self.rows.stride(target) + part * self.lanes)
                self.emit.line(
                    f"vector.store {value}, {memory}[{at}] : {memory.type}, {value.type}"
                )

    def _sum(self, sums: _Sums, loops: Sequence[Loop]) -> None:
        *outer, last = loops
        codes = group(self.bits)
        most = max(STEPS // (codes if self.of_floats else codes // 4), 1)
        if math.prod(self.shape) > MOST_UNROLLED:
            most = 1
        count = next(n for n in range(most, 0, -1) if last.size % n == 0)
        with self._over([*outer, Loop(last.size // count, last.axis, last.step * count)]):
            a_step, b_step = last.stride(self.parts.a), last.stride(self.parts.words)
            self._prefetch(count * b_step)
            (self._add_floats if self.of_floats else self._add_bytes)(
                sums, [(i * a_step, i * b_step) for i in range(count)]
            )

    def _add_floats(self, sums: _Sums, words: Sequence[tuple[int, int]]) -> None:
        for a_offset, b_offset in words:
            line = self._of_panel(self.parts.words, b_offset)
            for code in range(group(self.bits)):
                b = [dots.widened(word, self.bits, code) for word in line]
                for row in range(self.shape[0]):
                    a = self._of_row(self.parts.a, row, a_offset + code)
                    for part, wide in enumerate(b):
                        sums.put(row, part, dots.add_product(sums.get(row, part), a, wide))

    def _add_bytes(self, sums: _Sums, words: Sequence[tuple[int, int]]) -> None:
        dot = dots.for_bytes(self.machine, self.bits, self.parts.a.buffer.dtype)
        partial: dict[tuple[int, int], Number] = {}
        for a_offset, b_offset in words:
            line = self._of_panel(self.parts.words, b_offset)
            for quarter in range(group(self.bits) // 4):
                b = [dots.bytes_of(word, self.bits, quarter) for word in line]
                for row in range(self.shape[0]):
                    a = self._of_row(self.parts.a, row, a_offset + 4 * quarter)
                    for part, codes in enumerate(b):
                        if (row, part) not in partial:
                            partial[row, part] = dot.start(sums.get(row, part))
                        partial[row, part] = dot.add(partial[row, part], a, codes)
        sums.set(lambda row, part: dot.finish(sums.get(row, part), partial[row, part]))

    def _scale(self, sums: _Sums, totals: _Sums) -> None:
        assert self.parts.b_scales
        of_a, of_b = (
            self.parts.a_scales,
            [x.astype(FLOAT32) for x in self._of_panel(self.parts.b_scales)],
        )

        def total(row: int, part: int) -> Number:
            scale = of_b[part] * self._of_row(of_a, row) if of_a else of_b[part]
            return dots.add_product(
                totals.get(row, part), sums.get(row, part).astype(FLOAT32), scale
            )

        totals.set(total)

    @contextmanager
    def _over(self, loops: Sequence[Loop]) -> Iterator[None]:
        before = self.starts
        with ExitStack() as stack:
            for loop in (loop for loop in loops if loop.size > 1):
                index = stack.enter_context(self.emit.loop(0, loop.size))
                self.starts = {
                    x: bodies.affine(self.emit, at, [(index, loop.stride(x))])
                    for x, at in self.starts.items()
                }
            yield
        self.starts = before

    def _address(self, access: Access, offset: int) -> Value:
        return self.emit.op("arith.addi", self.starts[access], self.emit.constant(offset))

    def _load(self, access: Access, offset: int, count: int) -> Value:
        memory = self.operands.memory[access.buffer]
        type = f"vector<{count}x{elementwise.storage_type(access.buffer.dtype)}>"
        return self.emit.value(
            f"vector.load {memory}[{self._address(access, offset)}] : {memory.type}, {type}", type
        )

    def _of_panel(self, access: Access, offset: int = 0) -> list[Number]:
        """One line of a panel."""
        dtype = access.buffer.dtype
        raw = (
            self._load(access, offset + part * self.lanes, self.lanes)
            for part in range(self.shape[1])
        )
        return [
            Number(self.scope, x, signed(dtype) if dtype.itemsize == 2 else dtype).view(dtype)
            for x in raw
        ]

    def _of_row(self, access: Access, row: int, offset: int = 0) -> Number:
        """Four bytes, whatever they hold, in every lane."""
        dtype = access.buffer.dtype
        loaded = self._load(access, row * self.rows.stride(access) + offset, 4 // dtype.itemsize)
        if dtype.itemsize == 1:
            dtype, loaded = INT32, self.emit.convert("vector.bitcast", loaded, "vector<1xi32>")
        return Number(
            self.scope, self.emit.convert("vector.broadcast", loaded, self.scope.type(dtype)), dtype
        )

    def _prefetch(self, elements: int) -> None:
        """Hardware stops at the end of each page, and a panel is read straight through."""
        emit, words, first = self.emit, self.parts.words, self.operands.starts
        self._fetch(self._address(words, AHEAD // words.buffer.dtype.itemsize), elements, 3)
        if self.ahead and (height := self.shape[0]) > 1:
            access, rows = self.ahead
            done = emit.op("arith.subi", self.starts[words], first[words])
            done = emit.op("arith.muli", done, emit.constant(height))
            done = emit.op("arith.divui", done, emit.constant(rows))
            self._fetch(emit.op("arith.addi", first[access], done), elements * height // rows, 2)

    def _fetch(self, start: Value, elements: int, locality: int) -> None:
        emit, buffer = self.emit, self.parts.words.buffer
        memory = self.operands.memory[buffer]
        for offset in range(0, max(elements, 1), LINE_BYTES // buffer.dtype.itemsize):
            place = f"{memory}[{emit.op('arith.addi', start, emit.constant(offset))}]"
            emit.line(f"memref.prefetch {place}, read, locality<{locality}>, data : {memory.type}")
