"""A kernel under its built-in schedule: each task walks some blocks, through all the stages."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from fusery.graph import Node
from fusery.graph.spec import Shape
from fusery.sizes import (
    Dim,
    is_open,
    largest,
    minimum,
)
from fusery_compiler.backends import bodies
from fusery_compiler.backends.cpu import (
    amx,
    narrow,
    packing,
    payload,
    prefetching,
    streaming,
    tensors,
    tiles,
    unrolling,
)
from fusery_compiler.backends.cpu.blocks import Blocking
from fusery_compiler.backends.cpu.bundles import Bundle
from fusery_compiler.backends.cpu.entry import KernelModule, advanced
from fusery_compiler.backends.cpu.nests import (
    UNIT,
    Loop,
    Nest,
    goes_by_rows,
    nest_of,
    scattered_line,
)
from fusery_compiler.backends.cpu.payload import Starts
from fusery_compiler.backends.cpu.pieces import OpenNests
from fusery_compiler.ir.emitter import Value
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Stage, load
from fusery_compiler.machines import Machine

LADDER = (4, 2, 1)  # the heights of the tiles that take what whole ones leave of open rows


class BlockedModule(KernelModule):
    def __init__(
        self, blocking: Blocking, machine: Machine, symbol: str, choices: Mapping[str, int]
    ) -> None:
        super().__init__(blocking.kernel, machine, symbol)
        emit, self.blocking = self.emit, blocking
        self.tasks, self.scratch_bytes = largest(blocking.tasks), blocking.scratch_bytes
        self.choices, lanes = choices, machine.vector_bytes // 4
        self.nests = OpenNests(self, choices.get("line_width", lanes), lanes)
        self.products = [stage for stage in blocking.stages if stage.kind == "matmul"]
        self.streamed = streaming.stages(blocking, machine)
        for buffer, offset in blocking.scratch.items():
            self.locate(buffer, advanced(emit, self.scratch, offset))
        counted = blocking.kernel.dims or blocking.kernel.takes_over
        in_tiles = any(narrow.suits_amx(machine, stage) for stage in self.products)
        self.matrices = amx.MatrixUnit(self) if in_tiles else None
        share = (
            self.counted_share(blocking.tasks, math.prod(blocking.counts))
            if counted
            else self._share()
        )
        with emit.loop(*share) as number:
            self._block(number)
        if self.matrices:
            self.matrices.release()
        if self.streamed:
            streaming.emit_fence(emit)

    def _share(self) -> tuple[Value, Value]:
        """The range of blocks that these tasks are."""
        emit, per_task = self.emit, self.emit.constant(self.blocking.blocks_per_task)
        first, last = (emit.op("arith.muli", task, per_task) for task in (self.begin, self.end))
        return first, emit.op("arith.minsi", last, emit.constant(math.prod(self.blocking.counts)))

    def _block(self, number: Value) -> None:
        emit, blocking = self.emit, self.blocking
        corner = [number] * len(blocking.block)
        for axis in reversed(blocking.order):
            count = emit.constant(blocking.counts[axis])
            position = emit.op("arith.remui", number, count)
            corner[axis] = emit.op("arith.muli", position, emit.constant(blocking.block[axis]))
            number = emit.op("arith.divui", number, count)
        self._by_edge(corner, ())

    def _by_edge(self, corner: list[Value], sizes: Shape) -> None:
        """Branch on whether the block lies at the grid's edge, for each axis after `sizes`."""
        emit, axis = self.emit, len(sizes)
        if axis == len(corner):
            for part in self.blocking.parts:
                if isinstance(part, Bundle):
                    self._bundle(part, corner, sizes + part.frame[axis:])
                else:
                    self._stage(part, corner, sizes + part.sizes[axis:])
            return
        block = self.blocking.block[axis]
        whole, rest = divmod(self.blocking.kernel.grid[axis], block)
        if not rest:
            self._by_edge(corner, (*sizes, block))
            return
        if is_open(rest):
            with self._up_to(block, self.blocking.kernel.grid[axis], corner[axis]) as size:
                self._by_edge(corner, (*sizes, size))
            return
        inside = emit.value(
            f"arith.cmpi ult, {corner[axis]}, {emit.constant(whole * block)} : index", "i1"
        )
        with emit.region(f"scf.if {inside}"):
            self._by_edge(corner, (*sizes, block))
        with emit.region("else"):
            self._by_edge(corner, (*sizes, rest))

    def _up_to(self, most: int, size: int, start: Value) -> AbstractContextManager[Dim]:
        """As much of an axis as is left from `start`, but no more than `most`."""
        left = self.emit.op("arith.subi", self.emit.constant(size), start)
        return self.emit.extent(self.emit.op("arith.minsi", left, self.emit.constant(most)), most)

    def _starts(self, accesses: Iterable[Access], corner: list[Value]) -> Starts:
        emit, starts = self.emit, {}
        for access in accesses:
            terms = [] if access.buffer in self.blocking.scratch else zip(corner, access.strides)
            starts[access] = bodies.affine(emit, emit.constant(access.offset), list(terms))
        return starts

    def _bundle(self, bundle: Bundle, corner: list[Value], frame: Shape) -> None:
        self.paces = {}
        starts = self._starts(dict.fromkeys(map(bundle.base_of, bundle.stored)), corner)
        body = partial(unrolling.emit_bundle, bundle=bundle, frame=frame, machine=self.machine)
        self.call_nest("bundle", starts, body)

    def _stage(self, stage: Stage, corner: list[Value], sizes: Shape) -> None:
        nest = nest_of(stage, sizes)
        self.paces = prefetching.streams(self.blocking, nest, self.streamed)
        self.reserved = self.blocking.scratch_bytes  # what follows the locals lasts for one stage
        starts = self._starts((stage.target, *stage.loads, *self.paces), corner)
        if self.matrices and narrow.suits_amx(self.machine, stage):
            self.matrices.multiply(nest, starts)
        elif stage.bits:
            self._narrow_product(nest, starts, self.products.index(stage))
        elif stage.packs:
            self._product_in_bands(nest, starts)
        elif nest.form == "product":
            with self.over(nest.outer, starts) as starts:
                self._product(nest, starts, self.products.index(stage))
        elif stage.shift and (line := scattered_line(nest)):
            self._scatter_lines(line, stage.shift, starts)
        elif stage in self.streamed:
            self._stream(nest, starts)
        else:
            self.nests.run(nest, starts)

    def _stream(self, nest: Nest, starts: Starts) -> None:
        target, pointers = nest.stage.target, {b: self.pointers[b] for b in self.kernel.operands}
        with self.over(nest.outer, starts) as starts:
            is_possible = streaming.is_possible(self.emit, target.buffer, starts[target], pointers)
            for self.streams, header in ((True, f"scf.if {is_possible}"), (False, "else")):
                with self.emit.region(header):
                    self.nests.run(replace(nest, outer=()), starts)

    def _scatter_lines(self, nest: Nest, shift: Node, starts: Starts) -> None:
        emit, target, self.paces = self.emit, nest.stage.target, {}
        with self.over(nest.outer, starts) as starts:

            def read(access: Access, by: Value | None) -> Value:
                address = emit.op("arith.addi", starts[access], by) if by else starts[access]
                if access.buffer is IOTA:
                    return address
                return tensors.load(emit, self.memory[access.buffer], address)

            values: dict[Node, Value] = {}
            bodies.emit_nodes(emit, [shift], read, values)
            moved = emit.convert("arith.index_cast", values[shift], "index")
            at = {access: starts[access] for access in nest.stage.loads}
            at[target] = emit.op("arith.addi", starts[target], moved)
            self.nests.run(replace(nest, outer=()), at)

    def _product_in_bands(self, nest: Nest, starts: Starts) -> None:
        """Pack a band of b's rows into the scratch, multiply by it, and go on to the next."""
        emit, stage = self.emit, nest.stage
        a, b = stage.factors
        rows, columns, *_, depth = nest.inner
        index = self.products.index(stage)
        band = self.blocking.bands[index]
        panels = packing.Panels(b, depth, columns, band, stage.panel)
        self.reserve(panels.buffer)
        packed = panels.factor(len(stage.sizes))
        part = replace(stage, body=load(a) * load(packed), packs=False, layout=panels.layout)

        def multiply(starts: Starts, steps: int, adds: bool) -> None:
            for copy in panels.copies(steps):
                at = {x: emit.constant(x.offset) for x in (copy.stage.target, *copy.stage.reads)}
                at |= {x: emit.op("arith.addi", at[x], starts[b]) for x in copy.stage.reads}
                self.nests.run(copy, at)
            inner = (rows, columns, UNIT, UNIT, Loop(steps, depth.axis))
            at = {stage.target: starts[stage.target], a: starts[a], packed: emit.constant(0)}
            with self.over([loop for loop in nest.outer if not loop.stride(b)], at) as at:
                self._product(Nest(part, "product", (), inner), at, index, adds)

        with self.over([loop for loop in nest.outer if loop.stride(b)], starts) as starts:
            if is_open(depth.size):
                multiply(starts, minimum(depth.size, band), adds=False)
                with (
                    emit.loop(band, depth.size, band) as done,
                    self._up_to(band, depth.size, done) as steps,
                ):
                    multiply(self.moved(starts, depth, done), steps, adds=True)
                return
            first = depth.size % band or band
            multiply(starts, first, adds=False)
            if first < depth.size:
                with emit.loop(first, depth.size, band) as done:
                    multiply(self.moved(starts, depth, done), band, adds=True)

    def _product(self, nest: Nest, starts: Starts, index: int, adds: bool = False) -> None:
        """Whole panels, then a narrower one, which goes by way of the scratch unless it is whole
        vectors too."""
        emit, stage = self.emit, nest.stage
        rows, columns, *depth = nest.inner

        def multiply(part: Stage, count: int, width: int, at: Starts, adds: bool) -> None:
            piece = replace(nest, stage=part, inner=(rows, Loop(count, columns.axis), *depth))
            self._tiles(piece, at, index, width, adds)

        whole, rest = divmod(columns.size, stage.panel)
        if whole:
            multiply(stage, whole * stage.panel, stage.panel, starts, adds)
        if not rest:
            return
        starts = self.moved(starts, columns, emit.constant(whole * stage.panel))
        dtype = stage.target.buffer.dtype
        lanes = tiles.lanes(self.machine, dtype)
        width = stage.panel if is_open(rest) else -(-rest // lanes) * lanes
        if width == rest:
            multiply(stage, rest, rest, starts, adds)
            return
        strides = {rows.axis: width, columns.axis: 1}
        wide = self.reserve(Buffer(rows.size * width, dtype))
        tile = Access(wide, 0, tuple(strides.get(axis, 0) for axis in range(len(stage.sizes))))
        at = {access: starts[access] for access in stage.factors} | {tile: emit.constant(0)}
        multiply(replace(stage, target=tile), width * minimum(rest, 1), width, at, adds=False)
        result = load(stage.target) + load(tile) if adds else load(tile)
        copy = Stage("map", stage.sizes, result, stage.target)
        self.nests.run(
            Nest(copy, "line", (rows,), (Loop(rest, columns.axis),)),
            {tile: at[tile], stage.target: starts[stage.target]},
        )

    def _tiles(self, nest: Nest, starts: Starts, index: int, width: int, adds: bool) -> None:
        """A script tiles only what has a fixed size, so open rows and columns are walked here."""
        emit, (rows, columns, *depth) = self.emit, nest.inner
        by_panels = is_open(rows.size) and columns.size != width and not goes_by_rows(nest.stage)
        if by_panels or is_open(columns.size):
            panel = replace(nest, inner=(rows, columns._replace(size=width), *depth))
            with emit.loop(0, columns.size, width) as first:
                self._tiles(panel, self.moved(starts, columns, first), index, width, adds)
        elif is_open(rows.size):
            for part, row in self._by_rows(nest, self.choices.get(f"tile_rows_{index}", 1)):
                self._tiles(part, self._at_row(nest, starts, row), index, width, adds)
        else:
            self.call_nest(
                f"product{index}",
                starts,
                lambda e, o: payload.emit_product(e, nest, o, width, adds),
            )

    def _narrow_product(self, nest: Nest, starts: Starts, index: int) -> None:
        words, ahead = nest.stage.factors[1], prefetching.next_narrow_panel(self.blocking, nest)
        if ahead:
            distance = self.emit.constant(ahead.access.offset - words.offset)
            starts = starts | {ahead.access: self.emit.op("arith.addi", starts[words], distance)}
        panels_first = sorted(nest.outer, key=lambda loop: not loop.stride(words))
        with self.over(panels_first, starts) as starts:
            for part, row in self._by_rows(nest, self.choices[f"tile_rows_{index}"]):
                body = partial(narrow.emit_tile, nest=part, machine=self.machine, ahead=ahead)
                self.call_nest("narrow", self.moved(starts, nest.inner[0], row), body)

    def _by_rows(self, nest: Nest, tile: int) -> Iterator[tuple[Nest, Value]]:
        """Each tile of a product with its first row, from within the loops that this opens."""
        emit, (rows, *others) = self.emit, nest.inner
        lower = LADDER if is_open(rows.size) else [rows.size % tile]
        done, count = emit.constant(0), emit.constant(rows.size)
        for height in (tile, *(n for n in lower if 0 < n < tile)):
            if height <= largest(rows.size):
                left = emit.op("arith.subi", count, done)
                end = emit.op(
                    "arith.subi", count, emit.op("arith.remui", left, emit.constant(height))
                )
                with emit.loop(done, end, height) as row:
                    yield replace(nest, inner=(rows._replace(size=height), *others)), row
                done = end

    def _at_row(self, nest: Nest, starts: Starts, row: Value) -> Starts:
        """Each row prefetches the part of the next panel that follows that of the row before."""
        share = nest.stage.panel * nest.stage.depth // prefetching.OPEN_ROWS
        cursors = [access for access in self.paces if access in starts]
        ahead = {a: bodies.affine(self.emit, starts[a], [(row, share)]) for a in cursors}
        return self.moved(starts, nest.inner[0], row) | ahead
