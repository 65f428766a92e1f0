"""Operators that make a tensor from attributes and shapes."""

import math

import numpy as np
from onnx import numpy_helper

from fusery.errors import GraphError
from fusery.graph import Node, ops
from fusery.graph.ops import widen
from fusery.graph.spec import FLOAT32, INT64
from fusery.onnx.call import Call, rule
from fusery.onnx.tensors import dtype_of
from fusery.sizes import maximum

_LISTED = {"value_float": FLOAT32, "value_floats": FLOAT32, "value_int": INT64, "value_ints": INT64}


@rule("Constant")
def constant(op: Call) -> Node:
    if len(op.attributes) != 1:
        raise GraphError("Constant needs exactly one value")
    [form] = op.attributes
    if form in _LISTED:
        tensor = numpy_helper.from_array(np.array(op[form], _LISTED[form]))
        return op.tensor(tensor)
    return op.words.constant(op[form]) if "string" in form else op.tensor(op[form])


@rule("ConstantOfShape")
def constant_of_shape(op: Call, shape: Node) -> Node:
    given = op.tensor(op["value"]) if "value" in op.attributes else ops.constant(0, FLOAT32)
    value = ops.constant(op.static(given, "value").reshape(()))
    value = op.sub_bytes.cast(value, op.sub_bytes.dtype_of(given))
    return ops.broadcast_to(value, op.sizes(shape, "shape"))


@rule("Shape")
def shape_of(op: Call, x: Node) -> Node:
    return op.statics.shape(x.shape[op.get("start") : op.get("end")])


@rule("Size")
def size_of(op: Call, x: Node) -> Node:
    return ops.reshape(op.statics.shape((x.spec.size,)), ())


@rule("Range")
def arange(op: Call, start: Node, limit: Node, delta: Node | None = None) -> Node:
    delta = delta or ops.constant(1, start.dtype)  # which only ONNX Runtime's may leave out
    begin, end, stride = (widen(ops.reshape(x, ())) for x in (start, limit, delta))
    count = _count(op, begin, end, stride)
    return ops.cast(begin + ops.cast(ops.iota([count], 0), begin.dtype) * stride, start.dtype)


def _count(op: Call, start: Node, limit: Node, delta: Node) -> int:
    if all(map(op.statics.is_fixed, (start, limit, delta))):
        first, last, step = (op.scalar(x, "bounds") for x in (start, limit, delta))
        if start.spec.kind == "f":
            return max(math.ceil((last - first) / step), 0)
        return len(range(first, last, step))
    first, last, step = (ops.cast(x, f"{x.spec.kind}8") for x in (start, limit, delta))
    if start.spec.kind == "f":
        steps = ops.unary("ceil", (last - first) / step)
    else:  # with a positive divisor, which open sizes need
        sign = ops.select(ops.compare("lt", step, 0), -1, ops.full_like(step, 1))
        steps = -ops.binary("floordiv", (first - last) * sign, step * sign)
    [count] = op.terms(steps, "length")
    if isinstance(count, Node):
        return op.size(ops.binary("max", count, 0), 0)
    return count if op.statics.arithmetic.at_least_0(count) else maximum(count, 0)


@rule("EyeLike")
def eye_like(op: Call, x: Node) -> Node:
    dtype = dtype_of(op["dtype"]) if "dtype" in op.attributes else x.dtype
    diagonal = ops.iota(x.shape, 1) - ops.iota(x.shape, 0)
    return ops.cast(ops.compare("eq", diagonal, op["k"]), dtype)


@rule("OneHot")
def one_hot(op: Call, indices: Node, depth: Node, values: Node) -> Node:
    [size] = op.sizes(depth, "depth")
    axis = ops.normalize_axis(op["axis"], indices.ndim + 1)
    before, after = indices.shape[:axis], indices.shape[axis:]
    [index] = ops.as_indices(ops.reshape(indices, (*before, 1, *after)))
    if op.version >= 11:
        index = ops.select(ops.compare("lt", index, 0), index + size, index)
    off, on = (ops.slice_axis(values, 0, i, i + 1) for i in (0, 1))
    return ops.select(ops.compare("eq", ops.iota((*before, size, *after), axis), index), on, off)
