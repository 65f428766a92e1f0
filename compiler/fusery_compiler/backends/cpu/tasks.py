"""A kernel under its built-in schedule: each task walks some blocks, through all the stages."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from fusery.graph import Node
from fusery.graph.spec import Shape
from fusery.sizes import (
    is_open,
    largest,
)
from fusery_compiler.backends import bodies
from fusery_compiler.backends.cpu import (
    amx,
    narrow,
    prefetching,
    repeats,
    streaming,
    tensors,
    tiles,
    unrolling,
)
from fusery_compiler.backends.cpu.blocks import Blocking
from fusery_compiler.backends.cpu.bundles import Bundle
from fusery_compiler.backends.cpu.entry import KernelModule, advanced, opaque
from fusery_compiler.backends.cpu.epilogues import Tiled
from fusery_compiler.backends.cpu.nests import (
    Nest,
    nest_of,
    scattered_line,
)
from fusery_compiler.backends.cpu.payload import Starts
from fusery_compiler.backends.cpu.phases import phases_of, step_of
from fusery_compiler.backends.cpu.pieces import OpenNests
from fusery_compiler.backends.cpu.pipelining import Pipeline
from fusery_compiler.backends.cpu.tiled.code import Code
from fusery_compiler.backends.cpu.tiled.panels import BlockProduct, Turn
from fusery_compiler.ir.emitter import Value
from fusery_compiler.ir.kernel import IOTA, Access, Stage
from fusery_compiler.machines import Machine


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
        self.streamed = streaming.stages(blocking)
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
        step = step_of(blocking.kernel, choices.get("line_width", 0))
        if phases := phases_of(blocking.kernel, step):
            Pipeline(self, blocking, phases, step).run(*share)
        else:
            with emit.loop(*share) as number:
                self._block(opaque(emit, number))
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
        corner = self._corner(number)
        if self.products:
            following = self.emit.op("arith.addi", number, self.emit.constant(1))
            self.turn = Turn(number, corner, self._corner(following))
        self._by_edge(corner, ())

    def _corner(self, number: Value) -> list[Value]:
        emit, blocking = self.emit, self.blocking
        corner = [number] * len(blocking.block)
        for axis in reversed(blocking.order):
            count = emit.constant(blocking.counts[axis])
            position = emit.op("arith.remui", number, count)
            corner[axis] = emit.op("arith.muli", position, emit.constant(blocking.block[axis]))
            number = emit.op("arith.divui", number, count)
        return corner

    def _by_edge(self, corner: list[Value], sizes: Shape) -> None:
        """Branch on whether the block lies at the grid's edge, for each axis after `sizes`."""
        emit, axis = self.emit, len(sizes)
        if axis == len(corner):
            for part in self.blocking.parts:
                self.reserved = self.blocking.scratch_bytes  # what follows lasts for one part
                if isinstance(part, Bundle):
                    self._bundle(part, corner, sizes + part.frame[axis:])
                elif isinstance(part, Tiled):
                    self._product(part, corner, sizes + part.product.sizes[axis:])
                else:
                    self._stage(part, corner, sizes + part.sizes[axis:])
            return
        block = self.blocking.block[axis]
        whole, rest = divmod(self.blocking.kernel.grid[axis], block)
        if not rest:
            self._by_edge(corner, (*sizes, block))
            return
        if is_open(rest):
            with self.up_to(block, self.blocking.kernel.grid[axis], corner[axis]) as size:
                self._by_edge(corner, (*sizes, size))
            return
        inside = emit.value(
            f"arith.cmpi ult, {corner[axis]}, {emit.constant(whole * block)} : index", "i1"
        )
        with emit.region(f"scf.if {inside}"):
            self._by_edge(corner, (*sizes, block))
        with emit.region("else"):
            self._by_edge(corner, (*sizes, rest))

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
        starts = self._starts((stage.target, *stage.loads, *self.paces), corner)
        if self.matrices and narrow.suits_amx(self.machine, stage):
            self.matrices.multiply(nest, starts)
        elif stage.bits:
            self._narrow_product(nest, starts, self.products.index(stage))
        elif stage.shift and (line := scattered_line(nest)):
            self._scatter_lines(line, stage.shift, starts)
        elif stage in self.streamed:
            self._stream(nest, starts)
        elif count := repeats.lines_together(nest, self.nests.lanes):
            repeats.run(self, nest, starts, count)
        else:
            self.nests.run(nest, starts)

    def _stream(self, nest: Nest, starts: Starts) -> None:
        target = nest.stage.target
        with self.over(nest.outer, starts) as starts:
            is_possible = streaming.is_possible(self, target.buffer, starts[target])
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

    def _product(self, part: Tiled, corner: list[Value], sizes: Shape) -> None:
        stage = part.product
        index = self.products.index(stage)
        height, unroll = (self.choices.get(f"{x}_{index}", 0) for x in ("tile_rows", "unroll"))
        lanes = tiles.lanes(self.machine, stage.body.dtype) if height else 1  # no schedule
        code = Code(self.emit, self.machine, lanes)
        product = BlockProduct(
            self, code, self.blocking, part, sizes, self.turn, height or 1, unroll or 1
        )
        product.run(self._starts(product.tile.accesses, corner))

    def _narrow_product(self, nest: Nest, starts: Starts, index: int) -> None:
        words, ahead = nest.stage.factors[1], prefetching.next_narrow_panel(self.blocking, nest)
        if ahead:
            distance = self.emit.constant(ahead.access.offset - words.offset)
            starts = starts | {ahead.access: self.emit.op("arith.addi", starts[words], distance)}
        panels_first = sorted(nest.outer, key=lambda loop: not loop.stride(words))
        with self.over(panels_first, starts) as starts:
            rows, *others = nest.inner
            for height, row in self.in_tiles(rows.size, self.choices[f"tile_rows_{index}"]):
                part = replace(nest, inner=(rows._replace(size=height), *others))
                body = partial(narrow.emit_tile, nest=part, machine=self.machine, ahead=ahead)
                self.call_nest("narrow", self.moved(starts, rows, row), body)
