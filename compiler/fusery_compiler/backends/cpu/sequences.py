"""Scans, sorts, scatters and suppression, which linalg cannot express, as plain loops."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fusery.graph import Node
from fusery.graph.primitives import identity
from fusery.graph.spec import FLOAT32, FLOAT64
from fusery_compiler.backends import bodies, elementwise
from fusery_compiler.backends.cpu import scans, sorting, tensors
from fusery_compiler.backends.cpu.nests import Loop, Nest
from fusery_compiler.backends.cpu.payload import Operands
from fusery_compiler.ir.emitter import Emitter, Value
from fusery_compiler.ir.kernel import IOTA, VALUES, Access, Buffer
from fusery_compiler.machines import Machine


def workspace(nest: Nest) -> Buffer | None:
    """The scratch that a nest needs: running totals, or room to order its items."""
    stage = nest.stage
    if stage.kind == "sort":
        return Buffer(sorting.room(nest.inner[0].size, stage.fn == VALUES), stage.body.dtype)
    if stage.kind == "suppress":
        return Buffer(2 * nest.inner[0].size, FLOAT32)
    if stage.kind == "scan":
        # Totals of float32 are kept in float64, so that long scans stay accurate.
        dtype = FLOAT64 if stage.body.dtype == FLOAT32 else stage.body.dtype
        return Buffer(nest.inner[1].size if len(nest.inner) > 1 else 1, dtype)
    return None


class _Loops:
    def __init__(self, emit: Emitter, nest: Nest, operands: Operands) -> None:
        self.emit, self.stage, self.operands = emit, nest.stage, operands
        self.indices: list[tuple[Value, Loop]] = []

    @contextmanager
    def over(self, *loops: Loop, skip: int = 0) -> Iterator[list[Value]]:
        """Open these loops, the last one without its first `skip` steps."""
        with ExitStack() as stack:
            opened = [self.emit.loop(skip if x is loops[-1] else 0, x.size) for x in loops]
            self.indices = list(zip(map(stack.enter_context, opened), loops))
            yield [index for index, _ in self.indices]

    def address(self, access: Access, shift: Value | None = None) -> Value:
        terms = [(index, loop.stride(access)) for index, loop in self.indices]
        terms += [(shift, 1)] if shift else []
        return bodies.affine(self.emit, self.operands.starts[access], terms)

    def read(self, access: Access, shift: Value | None) -> Value:
        address = self.address(access, shift)
        return address if access.buffer is IOTA else self.load(access.buffer, address)

    def compute(self, *roots: Node) -> list[Value]:
        values: dict[Node, Value] = {}
        bodies.emit_nodes(self.emit, roots, self.read, values)
        return [values[root] for root in roots]

    def row(self, access: Access, loop: Loop) -> sorting.Row:
        memory, start = self.operands.memory[access.buffer], self.operands.starts[access]
        window = tensors.window(self.emit, memory, start, (loop.size,), (loop.stride(access) or 1,))
        return sorting.Row(self.emit, window, loop.size, access.buffer.dtype)

    def load(self, buffer: Buffer, address: Value) -> Value:
        return tensors.load(self.emit, self.operands.memory[buffer], address)

    def get(self, buffer: Buffer, address: Value) -> Value:
        return elementwise.from_storage(self.emit, self.load(buffer, address), buffer.dtype)

    def put(self, buffer: Buffer, address: Value, value: Value) -> None:
        memory = self.operands.memory[buffer]
        raw = elementwise.to_storage(self.emit, value, buffer.dtype)
        self.emit.line(f"memref.store {raw}, {memory}[{address}] : {memory.type}")


def emit_sequence(
    emit: Emitter, machine: Machine, nest: Nest, operands: Operands, space: Buffer | None
) -> None:
    loops = _Loops(emit, nest, operands)
    if space is None:
        _scatter(emit, loops, nest)
    elif nest.stage.kind == "scan":
        _scan(emit, loops, nest, space)
    elif nest.stage.fn == VALUES:
        source, target = (loops.row(x, *nest.inner) for x in (*nest.stage.loads, nest.stage.target))
        sorting.sort_values(machine, source, target, operands.memory[space])
    else:
        _by_routine(emit, machine, loops, nest, space)


def _scatter(emit: Emitter, loops: _Loops, nest: Nest) -> None:
    stage, buffer = nest.stage, nest.stage.target.buffer
    with loops.over(*nest.inner):
        value, shift = loops.compute(*stage.bodies)
        address = loops.address(stage.target, emit.convert("arith.index_cast", shift, "index"))
        if stage.fn != "set":
            value = bodies.combine(emit, stage.fn, loops.get(buffer, address), value, buffer.dtype)
        loops.put(buffer, address, value)


def _scan(emit: Emitter, loops: _Loops, nest: Nest, totals: Buffer) -> None:
    stage = nest.stage
    widened = totals.dtype != stage.body.dtype
    # The sum of nothing is -0 here, so that a scan that starts with -0 keeps it.
    start = (
        -0.0 if stage.fn == "add" and totals.dtype == FLOAT64 else identity(stage.fn, totals.dtype)
    )
    first = emit.constant(0)
    if totals.size == 1:  # on the stack, where LLVM will turn it into a register
        memory = loops.operands.memory
        type = memory[totals].type
        memory[totals] = emit.value(f"memref.alloca({emit.constant(1)}) : {type}", type)
    with emit.loop(0, totals.size) as lane:
        loops.put(totals, lane, elementwise.literal(emit, start, totals.dtype))
    done = 0
    if scans.applies(nest):
        vectors = scans.VectorSum(emit, nest, loops.operands, totals)
        (vectors.along_row if len(nest.inner) == 1 else vectors.down_columns)()
        done = vectors.count
    with loops.over(*nest.inner, skip=done) as (_, *lanes):
        lane = lanes[0] if lanes else first
        (term,) = loops.compute(stage.body)
        term = emit.convert("arith.extf", term, "f64") if widened else term
        total = bodies.combine(emit, stage.fn, loops.get(totals, lane), term, totals.dtype)
        loops.put(totals, lane, total)
        total = emit.convert("arith.truncf", total, "f32") if widened else total
        loops.put(stage.target.buffer, loops.address(stage.target), total)


def _by_routine(emit: Emitter, machine: Machine, loops: _Loops, nest: Nest, space: Buffer) -> None:
    """Fill the workspace, and copy the results from where the routine says that they are."""
    stage, (loop,) = nest.stage, nest.inner
    count, memory = emit.constant(loop.size), loops.operands.memory[space]
    with loops.over(loop) as (index,):
        loops.put(space, index, *loops.compute(stage.body))
    if stage.kind == "sort":
        results = sorting.sort_indices(emit, machine, memory, loop.size)
    else:
        call = f"func.call @suppress({memory}, {count}) : ({memory.type}, index) -> index"
        results = emit.value(call, "index")
    with loops.over(loop) as (index,):
        result = loops.get(space, emit.op("arith.addi", results, index))
        loops.put(stage.target.buffer, loops.address(stage.target), result)
