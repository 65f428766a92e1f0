"""The inner loops of a nest as one linalg op on tensors, in a function of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fusery.graph import Node, topological
from fusery_compiler.backends import bodies, elementwise, linalg
from fusery_compiler.backends.cpu import tensors
from fusery_compiler.backends.cpu.nests import UNIT, Loop, Nest
from fusery_compiler.backends.linalg import Operand
from fusery_compiler.ir.emitter import Emitter, Value
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Load, loads

Starts: TypeAlias = dict[Access, Value]  # the element at which each access starts


@dataclass(frozen=True)
class Operands:
    """Within a nest's function: each buffer as a flat memref, and where each access starts."""

    memory: dict[Buffer, Value]
    starts: Starts


class _Generic:
    """A map or a reduction as a `linalg.generic`.

    What is the same in all its iterations is computed before it. An operand with strided
    addresses is one of its inputs; any other is gathered in its body.
    """

    def __init__(self, emit: Emitter, nest: Nest, operands: Operands) -> None:
        self.emit, self.nest, self.operands = emit, nest, operands
        self.values: dict[Node, Value] = {}
        self.inputs: dict[Node, Operand] = {}
        self.tables: dict[Buffer, Value] = {}
        self.scattered: set[Access] = set()  # gathers whose lanes are not next to each other

    def prepare(self) -> None:
        emit, loops = self.emit, self.nest.inner
        for node in topological([self.nest.stage.body]):
            known = [self.values[x] for x in node.operands if x in self.values]
            steady = len(known) == len(node.operands)
            access = node.op.access if isinstance(node.op, Load) else None
            used = [i for i, loop in enumerate(loops) if access and loop.stride(access)]
            if steady and not used:
                self.values[node] = bodies.emit_node(emit, node, known, self._read_once)
            elif access is None or access.buffer is IOTA:
                continue
            elif steady:
                start = self.operands.starts[access]
                for shift in known:
                    start = emit.op(
                        "arith.addi", start, emit.convert("arith.index_cast", shift, "index")
                    )
                used = [i for i, loop in enumerate(loops) if i in used or loop is UNIT]
                used.sort(key=lambda i: self._runs_along_vectors(loops[i], access))
                self.inputs[node] = Operand(
                    tensors.of(emit, self.window(access, start, used)), used
                )
            else:
                self._prepare_gather(access, node.operands)

    def _prepare_gather(self, access: Access, shifts: Sequence[Node]) -> None:
        if access.buffer not in self.tables:
            self.tables[access.buffer] = tensors.of(self.emit, self.operands.memory[access.buffer])
        along = self.nest.along
        if along.stride(access) != 1 or any(along.stride(each) for each in loads(shifts)):
            self.scattered.add(access)

    def _runs_along_vectors(self, loop: Loop, access: Access) -> bool:
        return (
            loop.stride(access) == 1 if self.nest.form == "transpose" else loop is self.nest.along
        )

    def window(self, access: Access, start: Value, used: list[int]) -> Value:
        loops = [self.nest.inner[i] for i in used]
        sizes, strides = tuple(x.size for x in loops), tuple(x.stride(access) or 1 for x in loops)
        return tensors.window(self.emit, self.operands.memory[access.buffer], start, sizes, strides)

    def _read_once(self, access: Access, shift: Value | None) -> Value:
        address = self.operands.starts[access]
        if access.buffer is IOTA:
            return address
        address = self.emit.op("arith.addi", address, shift) if shift else address
        return tensors.load(self.emit, self.operands.memory[access.buffer], address)

    def _gather(self, access: Access, shift: Value | None) -> Value:
        emit = self.emit
        terms = [
            (linalg.index(emit, i), loop.stride(access))
            for i, loop in enumerate(self.nest.inner)
            if loop.stride(access)
        ]
        address = bodies.affine(emit, self.operands.starts[access], terms)
        if access.buffer is IOTA:
            return address
        address = emit.op("arith.addi", address, shift) if shift else address
        if access in self.scattered:
            # This changes nothing, but stops the vectoriser taking the sum for a plain load.
            address = emit.op("arith.maxsi", address, emit.constant(0))
        return tensors.extract(emit, self.tables[access.buffer], address)

    def terms(self, out: Value) -> Operand:
        """The body at every point of the inner loops."""
        loops, inputs = list(range(len(self.nest.inner))), list(self.inputs.values())
        return Operand(linalg.generic(self.emit, inputs, Operand(out, loops), self._body), loops)

    def totals(self, out: Operand) -> Value:
        """The body, combined into `out` along the other loops."""
        emit, stage, loops = self.emit, self.nest.stage, self.nest.inner
        # Tiling a reduction along its vectors forgets to offset `linalg.index`, so there the terms
        # are an op of their own. Elsewhere, an empty operand tells linalg the sizes of the loops.
        apart = self.nest.form == "row"
        empty = tensors.empty(emit, [loop.size for loop in loops], stage.body.dtype)
        everywhere = Operand(empty, list(range(len(loops))))
        inputs = [self.terms(empty)] if apart else [*self.inputs.values(), everywhere]

        def add_term(*raw: Value) -> Value:
            term = raw[0] if apart else self._body(*raw)
            if bodies.sums_products(stage):
                return _contracted(emit, "arith.addf", raw[-1], term)
            return tensors.combined(emit, raw[-1], term, stage)

        return linalg.generic(emit, inputs, out, add_term)

    def _body(self, *raw: Value) -> Value:
        emit, stage, values = self.emit, self.nest.stage, self.values
        for node, value in zip(self.inputs, raw):
            values[node] = elementwise.from_storage(emit, value, node.dtype)
        if bodies.sums_products(stage):
            bodies.emit_nodes(emit, stage.body.operands, self._gather, values)
            return _contracted(emit, "arith.mulf", *[values[x] for x in stage.body.operands])
        bodies.emit_nodes(emit, [stage.body], self._gather, values)
        return elementwise.to_storage(emit, values[stage.body], stage.body.dtype)


def _contracted(emit: Emitter, name: str, a: Value, b: Value) -> Value:
    return emit.value(f"{name} {a}, {b} fastmath<contract> : {a.type}", a.type)


def emit_generic(emit: Emitter, nest: Nest, operands: Operands) -> None:
    generic = _Generic(emit, nest, operands)
    generic.prepare()
    target = nest.stage.target
    parallel = {"line": [0], "transpose": [0, 1], "row": [], "columns": [0]}[nest.form]
    memref = generic.window(target, operands.starts[target], parallel)
    out = tensors.of(emit, memref, writable=True)
    if nest.stage.kind == "reduce":
        result = generic.totals(Operand(tensors.cleared(emit, out, nest.stage), parallel))
    else:
        result = generic.terms(out).value
    tensors.store(emit, result, memref)
