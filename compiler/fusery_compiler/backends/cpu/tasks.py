"""A kernel's module: the entry point, which walks the blocks, and a function for each nest."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from fusery.graph.spec import Shape
from fusery_compiler.backends import bodies, elementwise
from fusery_compiler.backends.cpu import packing, payload, prefetching, sequences, tiles
from fusery_compiler.backends.cpu.blocks import Blocking
from fusery_compiler.backends.cpu.nests import UNIT, Loop, Nest, nest_of
from fusery_compiler.backends.cpu.payload import Operands, Starts
from fusery_compiler.ir.emitter import Emitter, Value, declared, names, types
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Stage, load
from fusery_compiler.ir.memory import aligned
from fusery_compiler.machines import Machine

POINTER = "!llvm.ptr"
_DESCRIPTOR = "!llvm.struct<(ptr, ptr, i64, array<1 x i64>, array<1 x i64>)>"


def memref_at(emit: Emitter, pointer: Value, buffer: Buffer) -> Value:
    """A raw pointer as a flat memref."""
    descriptor = emit.value(f"llvm.mlir.poison : {_DESCRIPTOR}", _DESCRIPTOR)
    zero, size, one = (emit.constant(n, "i64") for n in (0, buffer.size, 1))
    for place, field in (
        ("0", pointer),
        ("1", pointer),
        ("2", zero),
        ("3, 0", size),
        ("4, 0", one),
    ):
        text = f"llvm.insertvalue {field}, {descriptor}[{place}] : {_DESCRIPTOR}"
        descriptor = emit.value(text, _DESCRIPTOR)
    type = f"memref<?x{elementwise.storage_type(buffer.dtype)}>"
    return emit.convert("builtin.unrealized_conversion_cast", descriptor, type)


def advanced(emit: Emitter, pointer: Value, count: int, element: str = "i8") -> Value:
    return emit.value(
        f"llvm.getelementptr {pointer}[{count}] : ({POINTER}) -> {POINTER}, {element}", POINTER
    )


def operand_at(emit: Emitter, operands: Value, index: int, buffer: Buffer) -> Value:
    slot = advanced(emit, operands, index, POINTER)
    return memref_at(
        emit, emit.value(f"llvm.load {slot} : {POINTER} -> {POINTER}", POINTER), buffer
    )


class KernelModule:
    """Writes the module on construction. `text` and `scratch_bytes` are the results."""

    def __init__(self, blocking: Blocking, machine: Machine, symbol: str) -> None:
        self.blocking, self.machine = blocking, machine
        self.scratch_bytes = self.reserved = blocking.scratch_bytes
        self.emit = emit = Emitter()
        self.functions: dict[str, str] = {}  # the name of each, by the rest of its text
        self.paces: dict[Access, float] = {}  # what the nest being written prefetches
        self.products = [stage for stage in blocking.stages if stage.kind == "matmul"]

        operands, self.scratch, begin, end = map(emit.fresh, (POINTER, POINTER, "index", "index"))
        with emit.region(f"func.func @{symbol}({declared([operands, self.scratch, begin, end])})"):
            self.memory = {
                buffer: operand_at(emit, operands, index, buffer)
                for index, buffer in enumerate(blocking.kernel.operands)
            }
            for buffer, offset in blocking.scratch.items():
                self.memory[buffer] = memref_at(emit, advanced(emit, self.scratch, offset), buffer)
            per_task = emit.constant(blocking.blocks_per_task)
            first, last = (emit.op("arith.muli", task, per_task) for task in (begin, end))
            last = emit.op("arith.minsi", last, emit.constant(math.prod(blocking.counts)))
            with emit.loop(first, last) as number:
                self._block(number)
            emit.line("return")

        parts = [f"func.func private @{name}{rest}" for rest, name in self.functions.items()]
        self.text = "".join([str(emit), *parts, *sequences.helpers(blocking.stages)])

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
        self.reserved = self.blocking.scratch_bytes
        starts = {}
        for access in (stage.target, *stage.loads, *self.paces):
            terms = [] if access.buffer in self.blocking.scratch else zip(corner, access.strides)
            starts[access] = bodies.affine(emit, emit.constant(access.offset), list(terms))
        if stage.packs:
            self._product_in_bands(nest, starts)
        else:
            self._nest(nest, starts)

    def _nest(self, nest: Nest, starts: Starts) -> None:
        with self._over(nest.outer, starts) as starts:
            if nest.form == "product":
                self._product(nest, starts, f"product{self.products.index(nest.stage)}")
            elif nest.form == "sequence":
                space = sequences.workspace(nest)
                extra = [self._reserve(space)] if space else []
                self._call(
                    nest.form,
                    starts,
                    lambda e, o: sequences.emit_sequence(e, nest, o, space),
                    extra,
                )
            else:
                contiguous = nest.form != "line" or nest.inner[0].stride(nest.stage.target) <= 1
                form = nest.form if contiguous else "sequence"
                self._call(form, starts, lambda e, o: payload.emit_generic(e, nest, o))

    @contextmanager
    def _over(self, loops: Sequence[Loop], starts: Starts) -> Iterator[Starts]:
        """Open these loops, and give where each access starts within them."""
        with ExitStack() as stack:
            for loop in loops:
                starts = self._moved(
                    starts, loop, stack.enter_context(self.emit.loop(0, loop.size))
                )
            yield starts

    def _moved(self, starts: Starts, loop: Loop, by: Value) -> Starts:
        return {a: bodies.affine(self.emit, x, [(by, loop.stride(a))]) for a, x in starts.items()}

    def _product_in_bands(self, nest: Nest, starts: Starts) -> None:
        """Pack a band of b's rows into the scratch, multiply by it, and go on to the next."""
        emit, stage = self.emit, nest.stage
        a, b = stage.factors
        rows, columns, *_, depth = nest.inner
        index = self.products.index(stage)
        band = self.blocking.bands[index]
        panels = packing.Panels(b, depth, columns, band, stage.panel)
        self._reserve(panels.buffer)
        packed = panels.factor(len(stage.sizes))
        part = replace(stage, body=load(a) * load(packed), packs=False)

        def multiply(starts: Starts, steps: int, adds: bool) -> None:
            for copy in panels.copies(steps):
                at = {x: emit.constant(x.offset) for x in (copy.stage.target, *copy.stage.reads)}
                at |= {x: emit.op("arith.addi", at[x], starts[b]) for x in copy.stage.reads}
                self._nest(copy, at)
            inner = (rows, columns, UNIT, UNIT, Loop(steps, depth.axis))
            at = {stage.target: starts[stage.target], a: starts[a], packed: emit.constant(0)}
            with self._over([loop for loop in nest.outer if not loop.stride(b)], at) as at:
                self._product(Nest(part, "product", (), inner), at, f"product{index}", adds)

        with self._over([loop for loop in nest.outer if loop.stride(b)], starts) as starts:
            first = depth.size % band or band
            multiply(starts, first, adds=False)
            if first < depth.size:
                with emit.loop(first, depth.size, band) as done:
                    multiply(self._moved(starts, depth, done), band, adds=True)

    def _product(self, nest: Nest, starts: Starts, form: str, adds: bool = False) -> None:
        """Whole panels, then a narrower one, which goes by way of the scratch unless it is whole
        vectors too."""
        emit, stage = self.emit, nest.stage
        rows, columns, *depth = nest.inner

        def multiply(part: Stage, count: int, width: int, at: Starts, adds: bool) -> None:
            piece = replace(nest, stage=part, inner=(rows, Loop(count, columns.axis), *depth))
            self._call(form, at, lambda e, o: payload.emit_product(e, piece, o, width, adds))

        whole, rest = divmod(columns.size, stage.panel)
        if whole:
            multiply(stage, whole * stage.panel, stage.panel, starts, adds)
        if not rest:
            return
        starts = self._moved(starts, columns, emit.constant(whole * stage.panel))
        dtype = stage.target.buffer.dtype
        lanes = tiles.lanes(self.machine, dtype)
        width = -(-rest // lanes) * lanes
        if width == rest:
            multiply(stage, rest, rest, starts, adds)
            return
        strides = {rows.axis: width, columns.axis: 1}
        wide = self._reserve(Buffer(rows.size * width, dtype))
        tile = Access(wide, 0, tuple(strides.get(axis, 0) for axis in range(len(stage.sizes))))
        at = {access: starts[access] for access in stage.factors} | {tile: emit.constant(0)}
        multiply(replace(stage, target=tile), width, width, at, adds=False)
        result = load(stage.target) + load(tile) if adds else load(tile)
        copy = Stage("map", stage.sizes, result, stage.target)
        self._nest(
            Nest(copy, "line", (rows,), (Loop(rest, columns.axis),)),
            {tile: at[tile], stage.target: starts[stage.target]},
        )

    def _reserve(self, buffer: Buffer) -> Buffer:
        """Place a buffer that lives for one stage, after the locals."""
        start = advanced(self.emit, self.scratch, self.reserved)
        self.memory[buffer] = memref_at(self.emit, start, buffer)
        self.reserved += aligned(buffer.nbytes)
        self.scratch_bytes = max(self.scratch_bytes, self.reserved)
        return buffer

    def _call(
        self,
        form: str,
        starts: Starts,
        body: Callable[[Emitter, Operands], None],
        extra: Sequence[Buffer] = (),
    ) -> None:
        """Call a function with this body, written now unless an equal one exists."""
        buffers = [*dict.fromkeys(a.buffer for a in starts if a.buffer is not IOTA), *extra]
        arguments = [*(self.memory[buffer] for buffer in buffers), *starts.values()]
        inner = Emitter()
        parameters = [inner.fresh(argument.type) for argument in arguments]
        operands = Operands(
            dict(zip(buffers, parameters)), dict(zip(starts, parameters[len(buffers) :]))
        )
        attributes = f'attributes {{form = "{form}", llvm.linkage = #llvm.linkage<internal>}}'
        with inner.region(f"({declared(parameters)}) {attributes}"):
            paces = {access: pace for access, pace in self.paces.items() if access in starts}
            prefetching.emit_cursors(inner, paces, operands)
            body(inner, operands)
            inner.line("return")
        name = self.functions.setdefault(str(inner), f"nest{len(self.functions)}")
        self.emit.line(f"func.call @{name}({names(arguments)}) : ({types(arguments)}) -> ()")
