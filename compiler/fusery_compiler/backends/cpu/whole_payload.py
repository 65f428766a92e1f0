"""Stages of a whole kernel as linalg on tensors, joined by SSA values.

Users' stored scripts match these ops by their names, order and shapes, so those must not change.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusery.graph import Node, topological
from fusery.graph.primitives import Binary, Cast
from fusery.graph.spec import Shape
from fusery.sizes import dims_in, is_open
from fusery_compiler.backends import bodies, elementwise, linalg
from fusery_compiler.backends.cpu import tensors
from fusery_compiler.backends.linalg import Operand
from fusery_compiler.ir.emitter import Emitter, Value, declared
from fusery_compiler.ir.estimates import growth, is_backward
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Load, Stage, loads, row_major


@dataclass(frozen=True)
class Window:
    """The elements of a buffer that an access visits, the longest stride first."""

    buffer: Buffer
    offset: int
    sizes: Shape
    strides: Shape

    @staticmethod
    def of(access: Access, sizes: Shape) -> tuple["Window", list[int]]:
        """Also gives the axis that runs along each of its dimensions."""
        axes = [axis for axis, stride in enumerate(access.strides) if stride and sizes[axis] != 1]
        axes.sort(key=lambda axis: _length(access.strides[axis]), reverse=True)
        shape = tuple(sizes[axis] for axis in axes)
        return Window(access.buffer, access.offset, shape, access.along(axes).strides), axes

    def is_reshape_of(self, other: "Window") -> bool:
        alike = self.offset == other.offset and math.prod(self.sizes) == math.prod(other.sizes)
        dense = all(window.strides == row_major(window.sizes) for window in (self, other))
        plain = sum(map(is_open, self.sizes)) < 2  # upstream expands into one open size at most
        return self == other or (alike and dense and plain)


def _length(stride: int) -> tuple[int, int]:
    return growth(stride) if is_open(stride) else (0, stride)


def is_gathered(node: Node) -> bool:
    """Whether a load has to compute its addresses, which an indexing map cannot."""
    assert isinstance(node.op, Load)
    return bool(node.operands) or any(map(is_backward, node.op.access.strides))


def _is_product(stage: Stage) -> bool:
    """Whether linalg would call it a contraction: two factors, and every loop in two operands."""
    if stage.fn != "add" or stage.body.op != Binary("mul"):
        return False
    used = []
    for node in stage.body.operands:
        while isinstance(node.op, Cast):
            node = node.operands[0]
        if not isinstance(node.op, Load) or node.op.access.buffer is IOTA or is_gathered(node):
            return False
        used.append(set(Window.of(node.op.access, stage.sizes)[1]))
    a, b = used
    if len(a | b) < len(stage.sizes) or not set(stage.serial_axes) <= a & b:
        return False
    vector_and_matrix = stage.serial == 1 and sorted(map(len, used)) == [1, 2]
    return stage.kind == "matmul" or vector_and_matrix


class Function:
    """Writes its `text` on construction. The `private` buffers are tensors only, in no memory.

    It takes a memref for each of its `arguments`, and then an index for each of its `dims`.
    """

    def __init__(self, name: str, stages: Sequence[Stage], private: frozenset[Buffer]) -> None:
        self.name, self.emit = name, Emitter()
        self.arguments: list[Window] = []
        self._parameters: list[Value] = []
        self._inputs: dict[Window, Value] = {}
        self._results: dict[Buffer, Value] = {}
        self.dims = dims_in(dim for stage in stages for dim in stage.dims)
        self.emit.dims = {dim: self.emit.fresh("index") for dim in self.dims}
        for stage in stages:
            self._stage(stage, stage.target.buffer in private)
        header = (
            f"func.func private @{name}({declared([*self._parameters, *self.emit.dims.values()])})"
        )
        self.text = f"{header} {{\n{self.emit}return\n}}\n"

    def _stage(self, stage: Stage, private: bool) -> None:
        emit, buffer = self.emit, stage.target.buffer
        window, axes = Window.of(stage.target, stage.sizes)
        if memref := None if private else self._argument(window):
            out = tensors.of(emit, memref, writable=True)
        else:
            out = tensors.empty(emit, window.sizes, buffer.dtype)
        if stage.kind == "map":
            result = self._generic(stage, Operand(out, axes))
        elif _is_product(stage):
            result = tensors.reshaped(emit, self._product(stage, Operand(out, axes)), window.sizes)
        else:
            result = self._generic(stage, Operand(tensors.cleared(emit, out, stage), axes))
        self._results[buffer] = result
        if memref:
            tensors.store(emit, result, memref)

    def _argument(self, window: Window) -> Value:
        element = elementwise.storage_type(window.buffer.dtype)
        memref = self.emit.fresh(tensors.window_type(window.sizes, window.strides, element))
        self.arguments.append(window)
        self._parameters.append(memref)
        return memref

    def _read(self, window: Window) -> Value:
        if window.buffer in self._results:
            return tensors.reshaped(self.emit, self._results[window.buffer], window.sizes)
        if window not in self._inputs:
            self._inputs[window] = tensors.of(self.emit, self._argument(window))
        return self._inputs[window]

    def _factor(self, stage: Stage, node: Node) -> Operand:
        """An operand of a product, widened first if it is stored in a narrower type."""
        [access] = loads([node])
        window, axes = Window.of(access, stage.sizes)
        if isinstance(node.op, Load):
            return Operand(self._read(window), axes)
        widening = replace(stage, kind="map", body=node).regrouped([[axis] for axis in axes], [])
        out = Operand(tensors.empty(self.emit, window.sizes, node.dtype), list(range(len(axes))))
        return Operand(self._generic(widening, out), axes)

    def _product(self, stage: Stage, out: Operand) -> Value:
        emit, sizes = self.emit, (*stage.sizes, 1)
        a, b = (self._factor(stage, node) for node in stage.body.operands)
        depth, unit = len(stage.sizes) - 1, len(stage.sizes)

        def padded(operand: Operand, axes: list[int]) -> Operand:
            return Operand(tensors.reshaped(emit, operand.value, [sizes[i] for i in axes]), axes)

        if stage.kind == "reduce":  # a vector and a matrix, which is a product of one row or column
            vector, matrix = sorted((a, b), key=lambda operand: len(operand.loops))
            if matrix.loops[0] == depth:
                a, b, out = padded(vector, [unit, depth]), matrix, padded(out, [unit, *out.loops])
            else:
                a, b, out = matrix, padded(vector, [depth, unit]), padded(out, [*out.loops, unit])
        order = [*out.loops, *stage.serial_axes]  # as the named products have their loops
        operands = a, b, Operand(tensors.cleared(emit, out.value, stage), out.loops)
        return linalg.product(emit, *(Operand(x, [*map(order.index, at)]) for x, at in operands))

    def _generic(self, stage: Stage, out: Operand) -> Value:
        emit, inputs, tables = self.emit, {}, {}
        counted: set[int] = set()
        for node in topological([stage.body]):
            if not isinstance(node.op, Load):
                continue
            access, buffer = node.op.access, node.op.access.buffer
            if buffer is not IOTA and not is_gathered(node):
                window, axes = Window.of(access, stage.sizes)
                inputs[access] = Operand(self._read(window), axes)
                continue
            counted.update(axis for axis, stride in enumerate(access.strides) if stride)
            if buffer is not IOTA:
                tables[buffer] = self._read(Window(buffer, 0, (buffer.size,), (1,)))
        # Tiling a reduction forgets to offset `linalg.index`, so there the indices are operands.
        # They also give a size to any loop that nothing else runs along.
        sized = {axis for _, axes in inputs.values() for axis in axes} - counted
        counters = {i: self._iota(stage.sizes[i], i) for i in stage.serial_axes if i not in sized}

        def body(*elements: Value) -> Value:
            stored = dict(zip(inputs, elements))
            indices = dict(zip(counters, elements[len(inputs) :]))

            def index(axis: int) -> Value:
                if axis in indices:
                    return emit.convert("arith.index_cast", indices[axis], "index")
                return linalg.index(emit, axis)

            def read(access: Access, shift: Value | None) -> Value:
                if shift is None and access in stored:
                    return stored[access]
                terms = [(index(i), stride) for i, stride in enumerate(access.strides) if stride]
                terms += [(shift, 1)] if shift else []
                address = bodies.affine(emit, emit.constant(access.offset), terms)
                if access.buffer is IOTA:
                    return address
                return tensors.extract(emit, tables[access.buffer], address)

            values: dict[Node, Value] = {}
            bodies.emit_nodes(emit, [stage.body], read, values)
            term = elementwise.to_storage(emit, values[stage.body], stage.body.dtype)
            if stage.kind == "map":
                return term
            return tensors.combined(emit, elements[-1], term, stage)

        return linalg.generic(emit, [*inputs.values(), *counters.values()], out, body)

    def _iota(self, size: int, axis: int) -> Operand:
        def body(_: Value) -> Value:
            return self.emit.convert("arith.index_cast", linalg.index(self.emit, 0), "i64")

        out = tensors.empty(self.emit, [size], IOTA.dtype)
        return Operand(linalg.elementwise(self.emit, [], out, body), [axis])
