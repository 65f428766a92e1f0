"""The inner loops of a nest as one linalg op on tensors, in a function of its own."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fusery.graph import Node, topological
from fusery.graph.primitives import identity
from fusery.graph.spec import BOOL
from fusery_compiler.backends import bodies, elementwise
from fusery_compiler.backends.cpu.nests import UNIT, Loop, Nest
from fusery_compiler.ir.emitter import Emitter, Value, declared, typed
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Load, Stage, loads

Starts: TypeAlias = dict[Access, Value]  # the element at which each access starts


@dataclass(frozen=True)
class Operands:
    """Within a nest's function: each buffer as a flat memref, and where each access starts."""

    memory: dict[Buffer, Value]
    starts: Starts


def _dimensions(sizes: Sequence[int]) -> str:
    return "".join(f"{size}x" for size in sizes)


def _window(
    emit: Emitter, memory: Value, start: Value, sizes: Sequence[int], strides: Sequence[int]
) -> Value:
    element = memory.type.removeprefix("memref<?x").removesuffix(">")
    type = f"memref<{_dimensions(sizes)}{element}, strided<{list(strides)}, offset: ?>>"
    where = f"offset: [{start}], sizes: {list(sizes)}, strides: {list(strides)}"
    return emit.value(
        f"memref.reinterpret_cast {memory} to {where} : {memory.type} to {type}", type
    )


def _tensor(emit: Emitter, memref: Value, writable: bool = False) -> Value:
    type = "tensor<" + memref.type.removeprefix("memref<").split(",")[0].removesuffix(">") + ">"
    flags = "restrict writable" if writable else "restrict"
    return emit.value(f"bufferization.to_tensor {memref} {flags} : {memref.type} to {type}", type)


def _store(emit: Emitter, result: Value, memref: Value) -> None:
    emit.line(
        f"bufferization.materialize_in_destination {result} in writable {memref}"
        f" : ({result.type}, {memref.type}) -> ()"
    )


def _map(rank: int, used: Sequence[int]) -> str:
    dimensions = ", ".join(f"d{i}" for i in range(rank))
    return f"affine_map<({dimensions}) -> ({', '.join(f'd{i}' for i in used)})>"


def _filled(emit: Emitter, tensor: Value, stage: Stage) -> Value:
    dtype = stage.target.buffer.dtype
    start = elementwise.literal(emit, identity(stage.fn, dtype), dtype)
    stored = elementwise.to_storage(emit, start, dtype)
    text = f"linalg.fill ins({typed([stored])}) outs({typed([tensor])}) -> {tensor.type}"
    return emit.value(text, tensor.type)


def emit_product(emit: Emitter, nest: Nest, operands: Operands, width: int, adds: bool) -> None:
    """The product on whole panels, each `width` columns wide, perhaps added to its target."""
    stage = nest.stage
    rows, columns, *depth = nest.inner
    panels, lanes = Loop(columns.size // width, columns.axis, width), Loop(width, None)
    loops = [*depth, panels, rows, lanes]

    def view(access: Access, used: list[int]) -> Value:
        strides = [1 if loops[i].axis is None else loops[i].stride(access) for i in used]
        sizes = [loops[i].size for i in used]
        return _window(
            emit, operands.memory[access.buffer], operands.starts[access], sizes, strides
        )

    used = [[0, 1, 4, 2], [3, 0, 1, 2, 5], [3, 4, 5]]
    a, b, out = (view(*each) for each in zip((*stage.factors, stage.target), used))
    inputs = [_tensor(emit, a), _tensor(emit, b)]
    sums = _tensor(emit, out, writable=True)
    if not adds:
        sums = _filled(emit, sums, stage)
    maps = ", ".join(_map(len(loops), each) for each in used)
    text = f"linalg.contract indexing_maps = [{maps}] ins({typed(inputs)})"
    _store(emit, emit.value(f"{text} outs({typed([sums])}) -> {sums.type}", sums.type), out)


class _Generic:
    """A map or a reduction as a `linalg.generic`.

    What is the same in all its iterations is computed before it. An operand with strided
    addresses is one of its inputs; any other is gathered in its body.
    """

    def __init__(self, emit: Emitter, nest: Nest, operands: Operands) -> None:
        self.emit, self.nest, self.operands = emit, nest, operands
        self.values: dict[Node, Value] = {}
        self.inputs: dict[Node, tuple[Value, list[int]]] = {}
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
                self.inputs[node] = _tensor(emit, self.view(access, start, used)), used
            else:
                self._prepare_gather(access, node.operands)

    def _prepare_gather(self, access: Access, shifts: Sequence[Node]) -> None:
        if access.buffer not in self.tables:
            self.tables[access.buffer] = _tensor(self.emit, self.operands.memory[access.buffer])
        along = self.nest.along
        if along.stride(access) != 1 or any(along.stride(each) for each in loads(shifts)):
            self.scattered.add(access)

    def _runs_along_vectors(self, loop: Loop, access: Access) -> bool:
        return (
            loop.stride(access) == 1 if self.nest.form == "transpose" else loop is self.nest.along
        )

    def view(self, access: Access, start: Value, used: list[int]) -> Value:
        loops = [self.nest.inner[i] for i in used]
        strides = [loop.stride(access) or 1 for loop in loops]
        memory = self.operands.memory[access.buffer]
        return _window(self.emit, memory, start, [loop.size for loop in loops], strides)

    def _read_once(self, access: Access, shift: Value | None) -> Value:
        address = self.operands.starts[access]
        if access.buffer is IOTA:
            return address
        address = self.emit.op("arith.addi", address, shift) if shift else address
        memory = self.operands.memory[access.buffer]
        element = elementwise.storage_type(access.buffer.dtype)
        return self.emit.value(f"memref.load {memory}[{address}] : {memory.type}", element)

    def _gather(self, access: Access, shift: Value | None) -> Value:
        emit = self.emit
        terms = [
            (emit.value(f"linalg.index {i} : index", "index"), loop.stride(access))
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
        table, element = self.tables[access.buffer], elementwise.storage_type(access.buffer.dtype)
        return emit.value(f"tensor.extract {table}[{address}] : {table.type}", element)

    def terms(self, out: Value) -> Value:
        """The body at every point of the inner loops."""
        emit, loops = self.emit, list(range(len(self.nest.inner)))
        with _generic(emit, list(self.inputs.values()), out, loops, len(loops)) as (result, raw):
            value = self._body(raw)
            emit.line(f"linalg.yield {typed([value])}")
        return result

    def totals(self, out: Value, parallel: list[int]) -> Value:
        """The body, combined into `out` along the other loops."""
        emit, stage, loops = self.emit, self.nest.stage, self.nest.inner
        inputs, element = list(self.inputs.values()), elementwise.storage_type(stage.body.dtype)
        everywhere = list(range(len(loops)))
        # Tiling a reduction along its vectors forgets to offset `linalg.index`, so there the terms
        # are an op of their own. Elsewhere, an empty operand tells linalg the sizes of the loops.
        apart = self.nest.form == "row"
        type = f"tensor<{_dimensions([loop.size for loop in loops])}{element}>"
        empty = emit.value(f"tensor.empty() : {type}", type)
        inputs = [(self.terms(empty), everywhere)] if apart else [*inputs, (empty, everywhere)]
        with _generic(emit, inputs, out, parallel, len(loops)) as (result, raw):
            term = raw[0] if apart else self._body(raw)
            if bodies.sums_products(stage):
                total = _contracted(emit, "arith.addf", raw[-1], term)
            else:  # a bool is combined as the byte that holds it
                dtype = np.dtype(np.uint8) if stage.body.dtype == BOOL else stage.body.dtype
                total = bodies.combine(emit, stage.fn, raw[-1], term, dtype)
            emit.line(f"linalg.yield {typed([total])}")
        return result

    def _body(self, raw: list[Value]) -> Value:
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


@contextmanager
def _generic(
    emit: Emitter, inputs: list[tuple[Value, list[int]]], out: Value, parallel: list[int], rank: int
) -> Iterator[tuple[Value, list[Value]]]:
    """Open a `linalg.generic` over tensors and the loops that index them.

    Gives its result, and an element of each operand.
    """
    tensors = [tensor for tensor, _ in inputs]
    maps = [_map(rank, used) for _, used in inputs] + [_map(rank, parallel)]
    kinds = ['"parallel"' if i in parallel else '"reduction"' for i in range(rank)]
    header = (
        f"linalg.generic {{indexing_maps = [{', '.join(maps)}],"
        f" iterator_types = [{', '.join(kinds)}]}}"
        f"{f' ins({typed(tensors)})' if tensors else ''} outs({typed([out])})"
    )
    result = emit.fresh(out.type)
    with emit.region(header, [result], f"-> {out.type}"):
        elements = [emit.fresh(re.split("[<x]", x.type)[-1][:-1]) for x in (*tensors, out)]
        emit.line(f"^bb0({declared(elements)}):")
        yield result, elements


def emit_generic(emit: Emitter, nest: Nest, operands: Operands) -> None:
    generic = _Generic(emit, nest, operands)
    generic.prepare()
    target = nest.stage.target
    parallel = {"line": [0], "transpose": [0, 1], "row": [], "columns": [0]}[nest.form]
    memref = generic.view(target, operands.starts[target], parallel)
    out = _tensor(emit, memref, writable=True)
    if nest.stage.kind == "reduce":
        _store(emit, generic.totals(_filled(emit, out, nest.stage), parallel), memref)
    else:
        _store(emit, generic.terms(out), memref)
