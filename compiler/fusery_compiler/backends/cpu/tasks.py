"""A kernel under its built-in schedule: each task walks some blocks, through all the stages."""

import math
from dataclasses import replace

from fusery.graph.spec import Shape
from fusery_compiler.backends import bodies
from fusery_compiler.backends.cpu import packing, payload, prefetching, tiles
from fusery_compiler.backends.cpu.blocks import Blocking
from fusery_compiler.backends.cpu.entry import KernelModule, advanced
from fusery_compiler.backends.cpu.nests import UNIT, Loop, Nest, nest_of
from fusery_compiler.backends.cpu.payload import Starts
from fusery_compiler.ir.emitter import Value
from fusery_compiler.ir.kernel import Access, Buffer, Stage, load
from fusery_compiler.machines import Machine


class BlockedModule(KernelModule):
    def __init__(self, blocking: Blocking, machine: Machine, symbol: str) -> None:
        super().__init__(blocking.kernel, symbol)
        emit, self.blocking, self.machine = self.emit, blocking, machine
        self.tasks, self.scratch_bytes = blocking.tasks, blocking.scratch_bytes
        self.products = [stage for stage in blocking.stages if stage.kind == "matmul"]
        for buffer, offset in blocking.scratch.items():
            self.locate(buffer, advanced(emit, self.scratch, offset))
        per_task = emit.constant(blocking.blocks_per_task)
        first, last = (emit.op("arith.muli", task, per_task) for task in (self.begin, self.end))
        last = emit.op("arith.minsi", last, emit.constant(math.prod(blocking.counts)))
        with emit.loop(first, last) as number:
            self._block(number)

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
            for stage in self.blocking.stages:
                self._stage(stage, corner, sizes + stage.sizes[axis:])
            return
        block = self.blocking.block[axis]
        whole, rest = divmod(self.blocking.kernel.grid[axis], block)
        if not rest:
            self._by_edge(corner, (*sizes, block))
            return
        inside = emit.value(
            f"arith.cmpi ult, {corner[axis]}, {emit.constant(whole * block)} : index", "i1"
        )
        with emit.region(f"scf.if {inside}"):
            self._by_edge(corner, (*sizes, block))
        with emit.region("else"):
            self._by_edge(corner, (*sizes, rest))

    def _stage(self, stage: Stage, corner: list[Value], sizes: Shape) -> None:
        emit, nest = self.emit, nest_of(stage, sizes)
        self.paces = prefetching.streams(self.blocking, nest)
        self.reserved = self.blocking.scratch_bytes  # what follows the locals lasts for one stage
        starts = {}
        for access in (stage.target, *stage.loads, *self.paces):
            terms = [] if access.buffer in self.blocking.scratch else zip(corner, access.strides)
            starts[access] = bodies.affine(emit, emit.constant(access.offset), list(terms))
        if stage.packs:
            self._product_in_bands(nest, starts)
        elif nest.form == "product":
            with self.over(nest.outer, starts) as starts:
                self._product(nest, starts, f"product{self.products.index(stage)}")
        else:
            self.run(nest, starts)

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
                self.run(copy, at)
            inner = (rows, columns, UNIT, UNIT, Loop(steps, depth.axis))
            at = {stage.target: starts[stage.target], a: starts[a], packed: emit.constant(0)}
            with self.over([loop for loop in nest.outer if not loop.stride(b)], at) as at:
                self._product(Nest(part, "product", (), inner), at, f"product{index}", adds)

        with self.over([loop for loop in nest.outer if loop.stride(b)], starts) as starts:
            first = depth.size % band or band
            multiply(starts, first, adds=False)
            if first < depth.size:
                with emit.loop(first, depth.size, band) as done:
                    multiply(self.moved(starts, depth, done), band, adds=True)

    def _product(self, nest: Nest, starts: Starts, form: str, adds: bool = False) -> None:
        """Whole panels, then a narrower one, which goes by way of the scratch unless it is whole
        vectors too."""
        emit, stage = self.emit, nest.stage
        rows, columns, *depth = nest.inner

        def multiply(part: Stage, count: int, width: int, at: Starts, adds: bool) -> None:
            piece = replace(nest, stage=part, inner=(rows, Loop(count, columns.axis), *depth))
            self.call_nest(form, at, lambda e, o: payload.emit_product(e, piece, o, width, adds))

        whole, rest = divmod(columns.size, stage.panel)
        if whole:
            multiply(stage, whole * stage.panel, stage.panel, starts, adds)
        if not rest:
            return
        starts = self.moved(starts, columns, emit.constant(whole * stage.panel))
        dtype = stage.target.buffer.dtype
        lanes = tiles.lanes(self.machine, dtype)
        width = -(-rest // lanes) * lanes
        if width == rest:
            multiply(stage, rest, rest, starts, adds)
            return
        strides = {rows.axis: width, columns.axis: 1}
        wide = self.reserve(Buffer(rows.size * width, dtype))
        tile = Access(wide, 0, tuple(strides.get(axis, 0) for axis in range(len(stage.sizes))))
        at = {access: starts[access] for access in stage.factors} | {tile: emit.constant(0)}
        multiply(replace(stage, target=tile), width, width, at, adds=False)
        result = load(stage.target) + load(tile) if adds else load(tile)
        copy = Stage("map", stage.sizes, result, stage.target)
        self.run(
            Nest(copy, "line", (rows,), (Loop(rest, columns.axis),)),
            {tile: at[tile], stage.target: starts[stage.target]},
        )
