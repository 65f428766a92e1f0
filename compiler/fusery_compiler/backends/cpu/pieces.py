"""Maps and reductions along open loops, as loops over pieces of a fixed size.

Every piece is then a nest like any other, and the same scripts vectorise it. The last few elements
of a line are one masked vector, by way of the stack, which LLVM turns into registers.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fusery.graph import ops
from fusery.graph.primitives import Binary, identity
from fusery.sizes import is_open, largest
from fusery_compiler.backends import linalg
from fusery_compiler.backends.cpu.entry import KernelModule
from fusery_compiler.backends.cpu.nests import UNIT, Loop, Nest
from fusery_compiler.backends.cpu.payload import Starts
from fusery_compiler.backends.cpu.tiles import SQUARE_SIDE
from fusery_compiler.ir.emitter import Value
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Stage, load, readdress

ROW_TOTALS = 32  # partial results of a reduction along the vectors


class _Piece(NamedTuple):
    loop: Loop
    starts: Starts
    mask: Value | None = None  # the lanes that exist


class OpenNests:
    """Runs them in a module. A whole piece has `width` elements, and a masked one `lanes`."""

    def __init__(self, module: KernelModule, width: int, lanes: int) -> None:
        self.module, self.emit = module, module.emit
        self.width, self.lanes = width, min(lanes, width)

    def run(self, nest: Nest, starts: Starts) -> None:
        if nest.form == "sequence" or not any(is_open(loop.size) for loop in nest.inner):
            self.module.run(nest, starts)
            return
        way = {"line": self._line, "transpose": self._transpose, "row": self._row}
        with self.module.over(nest.outer, starts) as starts:
            way.get(nest.form, self._columns)(nest, starts)

    def _line(self, nest: Nest, starts: Starts) -> None:
        for piece in self._pieces(nest.stage, nest.along, starts, self.width):
            self._map(nest.stage, piece)

    def _transpose(self, nest: Nest, starts: Starts) -> None:
        """Whole squares, and what is left line by line."""
        cut = next(i for i, loop in enumerate(nest.inner) if is_open(loop.size))
        for loop, at, _ in self._pieces(None, nest.inner[cut], starts, SQUARE_SIDE):
            other = nest.inner[1 - cut]
            if loop.size == 1:
                self.run(Nest(nest.stage, "line", (), (other,)), at)
            else:
                self.run(
                    Nest(nest.stage, "transpose", (), (other, loop) if cut else (loop, other)), at
                )

    def _row(self, nest: Nest, starts: Starts) -> None:
        stage, (outer, along) = nest.stage, nest.inner
        whole = along._replace(size=min(self.width, ROW_TOTALS))
        totals, held = self._totals(stage, whole)
        with self.module.over([outer], starts) as within:
            for piece in self._pieces(stage, along, within, whole.size):
                self._accumulate(stage, totals, piece._replace(starts=piece.starts | held))
        last = Nest(replace(stage, body=load(totals)), "row", (), (UNIT, whole))
        self.module.run(last, held | {stage.target: starts[stage.target]})

    def _columns(self, nest: Nest, starts: Starts) -> None:
        stage, (along, *serial) = nest.stage, nest.inner
        for piece in self._pieces(stage, along, starts, self.width):
            totals, held = self._totals(stage, piece.loop)
            with self.module.over(serial, piece.starts) as within:
                self._accumulate(stage, totals, piece._replace(starts=within | held))
            copy = Stage("map", stage.sizes, load(totals), stage.target)
            self._map(copy, piece._replace(starts=piece.starts | held))

    def _pieces(
        self, stage: Stage | None, loop: Loop, starts: Starts, width: int
    ) -> Iterator[_Piece]:
        """Yields from within the loops that it opens. With a stage, the last may be masked."""
        emit = self.emit
        whole = loop.size // width * width if largest(loop.size) >= width else 0

        def piece(size: int, first: Value, mask: Value | None = None) -> _Piece:
            return _Piece(loop._replace(size=size), self.module.moved(starts, loop, first), mask)

        if whole:
            with emit.loop(0, whole, width) as first:
                yield piece(width, first)
        rest = loop.size - whole
        if not is_open(rest):
            yield from [piece(rest, emit.constant(whole))] if rest else []
        elif stage and _can_mask(stage, loop):
            with emit.loop(whole, loop.size, self.lanes) as first:
                left, type = (
                    emit.op("arith.subi", emit.constant(loop.size), first),
                    f"vector<{self.lanes}xi1>",
                )
                yield piece(
                    self.lanes, first, emit.value(f"vector.create_mask {left} : {type}", type)
                )
        else:
            with emit.loop(whole, loop.size) as first:
                yield piece(1, first)

    def _totals(self, stage: Stage, loop: Loop) -> tuple[Access, Starts]:
        """A partial result for each step of a loop, on the stack and cleared."""
        dtype = stage.body.dtype
        strides = tuple(int(axis == loop.axis) for axis in range(len(stage.sizes)))
        totals = Access(self.module.on_stack(Buffer(loop.size, dtype)), 0, strides)
        held = {totals: self.emit.constant(0)}
        clear = Stage("map", stage.sizes, ops.constant(identity(stage.fn, dtype), dtype), totals)
        self._map(clear, _Piece(loop, held))
        return totals, held

    def _accumulate(self, stage: Stage, totals: Access, piece: _Piece) -> None:
        body = Binary(stage.fn)(load(totals), stage.body)
        self._map(Stage("map", stage.sizes, body, totals), piece)

    def _map(self, stage: Stage, piece: _Piece) -> None:
        loop, starts, mask = piece
        copies: dict[Access, Access] = {}
        if mask:
            zero = self.emit.constant(0)
            for access in dict.fromkeys([*stage.reads, stage.target]):
                if loop.stride(access):
                    buffer = self.module.on_stack(Buffer(loop.size, access.buffer.dtype))
                    copies[access] = replace(access, buffer=buffer)
                    if access in stage.reads:
                        self._store(self._load(access, starts, mask), buffer, zero)
        body = readdress(stage.body, lambda access: copies.get(access, access))
        inner = replace(stage, body=body, target=copies.get(stage.target, stage.target))
        at = {a: zero if a in copies.values() else starts[a] for a in (inner.target, *inner.loads)}
        self.module.run(Nest(inner, "line", (), (loop,)), at, inline=True)
        if mask:
            result = self._load(inner.target, at)
            self._store(result, stage.target.buffer, starts[stage.target], mask)

    def _load(self, access: Access, starts: Starts, mask: Value | None = None) -> Value:
        memory = self.module.memory[access.buffer]
        element = linalg.element_of(memory)
        place, type = f"{memory}[{starts[access]}]", f"vector<{self.lanes}x{element}>"
        if mask is None or access.buffer in self.module.stack:
            return self.emit.value(f"vector.load {place} : {memory.type}, {type}", type)
        zeros = self.emit.constant(f"dense<{'0.0' if element[0] == 'f' else 0}>", type)
        types = f"{memory.type}, {mask.type}, {type} into {type}"
        return self.emit.value(f"vector.maskedload {place}, {mask}, {zeros} : {types}", type)

    def _store(self, value: Value, buffer: Buffer, start: Value, mask: Value | None = None) -> None:
        emit, memory = self.emit, self.module.memory[buffer]
        place = f"{memory}[{start}]"
        if mask and buffer not in self.module.stack:
            types = f"{memory.type}, {mask.type}, {value.type}"
            emit.line(f"vector.maskedstore {place}, {mask}, {value} : {types}")
            return
        if mask:  # a masked store would keep it out of the registers
            old = emit.value(f"vector.load {place} : {memory.type}, {value.type}", value.type)
            text = f"arith.select {mask}, {value}, {old} : {mask.type}, {value.type}"
            value = emit.value(text, value.type)
        emit.line(f"vector.store {value}, {place} : {memory.type}, {value.type}")


def _can_mask(stage: Stage, loop: Loop) -> bool:
    """Whether what varies along a loop is contiguous. A gather's own address is always in range."""
    varying = [a for a in (stage.target, *stage.loads) if a.buffer is not IOTA and loop.stride(a)]
    return all(loop.stride(a) == 1 and a.buffer not in stage.shifted for a in varying)
