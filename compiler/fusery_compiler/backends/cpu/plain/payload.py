"""A whole kernel as linalg on tensors, its stages joined by SSA values.

That is one function, `@kernel`, unless a stage reads part of an earlier one's result, or is no
linalg op at all. The kernel is then several parts, which meet in memory.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusery.graph import Node, topological
from fusery.graph.primitives import identity
from fusery.graph.spec import BOOL, DType, Shape
from fusery_compiler.backends import bodies, elementwise
from fusery_compiler.backends.cpu.plain.forms import (
    View,
    indexing_maps,
    is_gathered,
    is_product,
    product_op,
    tensor_type,
)
from fusery_compiler.ir.emitter import Emitter, Value, declared, typed
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Kernel, Load, Stage, loads

Operand = tuple[Value, list[int]]  # a tensor, and the loop that runs along each of its dimensions


@dataclass(frozen=True)
class Function:
    name: str
    arguments: tuple[View, ...]
    text: str


def parts_of(kernel: Kernel) -> list[Function | Stage]:
    """Functions of linalg, and between them the scans, sorts and scatters."""
    groups: list[list[Stage]] = []
    for stage in map(_simplified, kernel.stages):
        if groups and _is_linalg(stage) and _can_follow(groups[-1], stage):
            groups[-1].append(stage)
        else:
            groups.append([stage])
    parts: list[Function | Stage] = []
    for group in groups:
        if not _is_linalg(group[0]):
            parts.append(group[0])
            continue
        others = [stage for other in groups if other is not group for stage in other]
        shared = {access.buffer for stage in others for access in (stage.target, *stage.reads)}
        name = f"kernel_{len(parts)}" if parts else "kernel"
        parts.append(_Writer(kernel.locals - shared).function(name, group))
    return parts


def _is_linalg(stage: Stage) -> bool:
    return stage.kind in ("map", "reduce", "matmul")


def _simplified(stage: Stage) -> Stage:
    if stage.kind == "matmul":
        return stage.coalesced()
    parallel = [[axis] for axis in stage.parallel_axes if stage.sizes[axis] > 1]
    return stage.regrouped(parallel, [[axis] for axis in stage.serial_axes])


def _can_follow(group: Sequence[Stage], stage: Stage) -> bool:
    """Whether all that the stage has to do with the group can be said by SSA values."""
    written = {each.target.buffer: View.of(each.target, each.sizes)[0] for each in group}
    read = {access.buffer for each in group for access in each.reads}
    if not _is_linalg(group[0]) or stage.target.buffer in read | written.keys():
        return False
    for node in topological(stage.bodies):
        if isinstance(node.op, Load) and (earlier := written.get(node.op.access.buffer)):
            view, _ = View.of(node.op.access, stage.sizes)
            if is_gathered(node) or not view.is_reshape_of(earlier):
                return False
    return True


class _Writer:
    def __init__(self, private: frozenset[Buffer]) -> None:
        self.emit, self.private = Emitter(), private
        self.arguments: list[tuple[View, Value]] = []
        self.inputs: dict[View, Value] = {}
        self.results: dict[Buffer, tuple[View, Value]] = {}

    def function(self, name: str, stages: Sequence[Stage]) -> Function:
        for stage in stages:
            self._stage(stage)
        views, values = zip(*self.arguments)
        text = f"func.func private @{name}({declared(values)}) {{\n{self.emit}return\n}}\n"
        return Function(name, views, text)

    def _stage(self, stage: Stage) -> None:
        emit, buffer = self.emit, stage.target.buffer
        view, axes = View.of(stage.target, stage.sizes)
        memref = None if buffer in self.private else self._argument(view)
        out = (
            self._tensor(view, memref, "writable")
            if memref
            else self._empty(view.sizes, buffer.dtype)
        )
        if stage.kind == "map":
            result = self._generic(stage, (out, axes))
        elif is_product(stage):
            result = self._product(stage, view, (out, axes))
        else:
            result = self._generic(stage, (self._filled(out, stage), axes))
        self.results[buffer] = view, result
        if memref:
            emit.line(
                f"bufferization.materialize_in_destination {result} in writable {memref}"
                f" : ({result.type}, {memref.type}) -> ()"
            )

    def _argument(self, view: View) -> Value:
        self.arguments.append((view, self.emit.fresh(view.type)))
        return self.arguments[-1][1]

    def _tensor(self, view: View, memref: Value, flag: str = "") -> Value:
        type = tensor_type(view.sizes, view.buffer.dtype)
        text = f"bufferization.to_tensor {memref} restrict {flag} : {memref.type} to {type}"
        return self.emit.value(text, type)

    def _empty(self, sizes: Sequence[int], dtype: DType) -> Value:
        type = tensor_type(sizes, dtype)
        return self.emit.value(f"tensor.empty() : {type}", type)

    def _filled(self, out: Value, stage: Stage) -> Value:
        emit, dtype = self.emit, stage.target.buffer.dtype
        start = elementwise.literal(emit, identity(stage.fn, dtype), dtype)
        stored = elementwise.to_storage(emit, start, dtype)
        text = f"linalg.fill ins({typed([stored])}) outs({typed([out])}) -> {out.type}"
        return emit.value(text, out.type)

    def _read(self, view: View) -> Value:
        if view.buffer in self.results:
            written, result = self.results[view.buffer]
            return self._reshaped(result, written.sizes, view.sizes, view.buffer.dtype)
        if view not in self.inputs:
            self.inputs[view] = self._tensor(view, self._argument(view))
        return self.inputs[view]

    def _reshaped(self, tensor: Value, old: Shape, new: Shape, dtype: DType) -> Value:
        if old == new:
            return tensor
        emit, flat, type = (
            self.emit,
            tensor_type([math.prod(old)], dtype),
            tensor_type(new, dtype),
        )
        if len(old) > 1:
            text = f"tensor.collapse_shape {tensor} [{list(range(len(old)))}]"
            tensor = emit.value(f"{text} : {tensor.type} into {flat}", flat)
        if len(new) > 1:
            text = (
                f"tensor.expand_shape {tensor} [{list(range(len(new)))}] output_shape {list(new)}"
            )
            tensor = emit.value(f"{text} : {flat} into {type}", type)
        return tensor

    def _factor(self, stage: Stage, node: Node) -> Operand:
        """An operand of a product, widened first if it is stored in a narrower type."""
        [access] = loads([node])
        view, axes = View.of(access, stage.sizes)
        if isinstance(node.op, Load):
            return self._read(view), axes
        widening = replace(stage, kind="map", body=node).regrouped([[axis] for axis in axes], [])
        out = self._empty(view.sizes, node.dtype), list(range(len(axes)))
        return self._generic(widening, out), axes

    def _product(self, stage: Stage, view: View, out: Operand) -> Value:
        emit, dtype, sizes = self.emit, stage.body.dtype, (*stage.sizes, 1)
        a, b = (self._factor(stage, node) for node in stage.body.operands)
        depth, unit = len(stage.sizes) - 1, len(stage.sizes)

        def padded(operand: Operand, axes: list[int]) -> Operand:
            old, new = (tuple(sizes[axis] for axis in each) for each in (operand[1], axes))
            return self._reshaped(operand[0], old, new, dtype), axes

        if stage.kind == "reduce":  # a vector and a matrix, which is a product of one row or column
            vector, matrix = sorted((a, b), key=lambda operand: len(operand[1]))
            if matrix[1][0] == depth:
                a, b, out = padded(vector, [unit, depth]), matrix, padded(out, [unit, *out[1]])
            else:
                a, b, out = matrix, padded(vector, [depth, unit]), padded(out, [*out[1], unit])
        loops = out[1] + list(stage.serial_axes)
        maps = [[loops.index(axis) for axis in axes] for _, axes in (a, b, out)]
        zeros = self._filled(out[0], stage)
        operands = f"ins({typed([a[0], b[0]])}) outs({typed([zeros])})"
        result = emit.value(f"{product_op(maps)} {operands} -> {zeros.type}", zeros.type)
        return self._reshaped(result, tuple(sizes[axis] for axis in out[1]), view.sizes, dtype)

    def _generic(self, stage: Stage, out: Operand) -> Value:
        emit, inputs, tables = self.emit, {}, {}
        counted: set[int] = set()
        for node in topological([stage.body]):
            if not isinstance(node.op, Load):
                continue
            access, buffer = node.op.access, node.op.access.buffer
            if buffer is not IOTA and not is_gathered(node):
                view, axes = View.of(access, stage.sizes)
                inputs[access] = self._read(view), axes
                continue
            counted.update(axis for axis, stride in enumerate(access.strides) if stride)
            if buffer is not IOTA:
                tables[buffer] = self._read(View(buffer, 0, (buffer.size,), (1,)))
        # Tiling a reduction forgets to offset `linalg.index`, so there the indices are operands.
        # They also give a size to any loop that nothing else runs along.
        sized = {axis for _, axes in inputs.values() for axis in axes} - counted
        counters = {
            i: (self._iota(stage.sizes[i]), [i]) for i in stage.serial_axes if i not in sized
        }

        def body(elements: list[Value]) -> Value:
            stored, indices = (
                dict(zip(inputs, elements)),
                dict(zip(counters, elements[len(inputs) :])),
            )

            def index(axis: int) -> Value:
                if axis in indices:
                    return emit.convert("arith.index_cast", indices[axis], "index")
                return emit.value(f"linalg.index {axis} : index", "index")

            def read(access: Access, shift: Value | None) -> Value:
                if shift is None and access in stored:
                    return stored[access]
                terms = [
                    (index(axis), stride) for axis, stride in enumerate(access.strides) if stride
                ]
                terms += [(shift, 1)] if shift else []
                address = bodies.affine(emit, emit.constant(access.offset), terms)
                if access.buffer is IOTA:
                    return address
                table, element = (
                    tables[access.buffer],
                    elementwise.storage_type(access.buffer.dtype),
                )
                return emit.value(f"tensor.extract {table}[{address}] : {table.type}", element)

            values: dict[Node, Value] = {}
            bodies.emit_nodes(emit, [stage.body], read, values)
            term = elementwise.to_storage(emit, values[stage.body], stage.body.dtype)
            if stage.kind == "map":
                return term
            dtype = np.dtype(np.uint8) if stage.body.dtype == BOOL else stage.body.dtype
            return bodies.combine(emit, stage.fn, elements[-1], term, dtype)

        return self._loops([*inputs.values(), *counters.values(), out], len(stage.sizes), body)

    def _iota(self, size: int) -> Value:
        def body(elements: list[Value]) -> Value:
            index = self.emit.value("linalg.index 0 : index", "index")
            return self.emit.convert("arith.index_cast", index, "i64")

        return self._loops([(self._empty([size], IOTA.dtype), [0])], 1, body)

    def _loops(
        self, operands: list[Operand], rank: int, body: Callable[[list[Value]], Value]
    ) -> Value:
        """A `linalg.generic` whose last operand is its output."""
        emit = self.emit
        *inputs, out = [tensor for tensor, _ in operands]
        kinds = ['"parallel"' if axis in operands[-1][1] else '"reduction"' for axis in range(rank)]
        maps = indexing_maps(rank, [axes for _, axes in operands])
        header = f"linalg.generic {{{maps}, iterator_types = [{', '.join(kinds)}]}}"
        header += f" ins({typed(inputs)})" if inputs else ""
        result = emit.fresh(out.type)
        with emit.region(f"{header} outs({typed([out])})", [result], f"-> {out.type}"):
            scalars = [x.type[len("tensor<") : -1].rpartition("x")[2] for x in (*inputs, out)]
            elements = [emit.fresh(scalar) for scalar in scalars]
            emit.line(f"^bb0({declared(elements)}):")
            emit.line(f"linalg.yield {typed([body(elements)])}")
        return result
