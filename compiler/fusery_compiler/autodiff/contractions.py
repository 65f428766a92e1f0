"""Gradients of matrix products and convolutions, as more of the same."""

import math

from fusery.graph import Node, ops
from fusery.graph.matrices import swapped
from fusery.graph.primitives import Broadcast, Conv, MatMul, Windows
from fusery.graph.spec import Shape
from fusery.sizes import is_open, largest
from fusery_compiler.autodiff.rules import Cotangents, gradient_of


@gradient_of(MatMul)
def matmul(op: MatMul, grad: Node, out: Node, a: Node, b: Node) -> Cotangents:
    return _product_for(a, grad, swapped(b)), _product_for(b, swapped(a), grad)


def _product_for(x: Node, left: Node, right: Node) -> Node:
    """left @ right, the cotangent of x.

    If x repeats a matrix over some batch axes, those join the contraction, and the result is the
    cotangent of what x repeats: one product, and not a stack of them to add up.
    """
    source = x.operands[0] if isinstance(x.op, Broadcast) else x
    rows, columns = x.ndim - 2, x.ndim - 1
    summed = [axis for axis in range(rows) if source.shape[axis] != x.shape[axis]]
    if not summed or source.shape[rows:] != x.shape[rows:]:
        return MatMul()(left, right)
    kept = [axis for axis in range(rows) if axis not in summed]
    batch = [x.shape[axis] for axis in kept]
    depth = math.prod(x.shape[axis] for axis in summed) * left.shape[-1]

    def stacked(y: Node) -> Node:
        moved = ops.transpose(y, [*kept, *summed, rows, columns])
        return ops.reshape(moved, (*batch, depth, y.shape[-1]))

    return ops.reshape(MatMul()(swapped(stacked(swapped(left))), stacked(right)), source.shape)


@gradient_of(Conv)
def conv(op: Conv, grad: Node, out: Node, x: Node, w: Node) -> Cotangents:
    return _for_image(op, grad, x, w), _for_filters(op, grad, x, w)


def _for_image(op: Conv, grad: Node, x: Node, w: Node) -> Node:
    """The transposed convolution: strides and spacing change places, and filters turn round."""
    filters, channels, *window = w.shape
    grouped = ops.reshape(w, (op.groups, filters // op.groups, channels, *window))
    shape = (x.shape[1], filters // op.groups, *window)
    turned = ops.flip(ops.reshape(ops.move_axis(grouped, 1, 2), shape), range(2, w.ndim))
    before, after = [], []
    for axis, size in enumerate(window):
        image_span = (x.shape[axis + 2] - 1) * op.spacing[axis]
        grad_span = (grad.shape[axis + 2] - 1) * op.strides[axis]
        before.append((size - 1) * op.dilations[axis] - op.before[axis])
        after.append(image_span - grad_span + op.before[axis])
    back = Conv(op.spacing, op.dilations, tuple(before), tuple(after), op.strides, op.groups)
    return back(grad, turned)


def _for_filters(op: Conv, grad: Node, x: Node, w: Node) -> Node:
    """Where it can be, the convolution of each channel with each filter's cotangent, in which the
    images take the part of channels. The planner has faster ways with that than with a product."""
    plain = op.groups == 1 and {*op.strides, *op.dilations} == {1}
    if plain and not any(map(is_open, grad.shape[2:])) and is_wide(grad.shape, w.shape):
        return ops.move_axis(op(ops.move_axis(x, 0, 1), ops.move_axis(grad, 0, 1)), 0, 1)
    return filter_product(op, grad, x, w.shape)


def is_wide(w: Shape, result: Shape) -> bool:
    """Whether a convolution's window has more places than its result does."""
    return math.prod(w[2:]) > largest(math.prod(result[2:]))


def filter_product(op: Conv, grad: Node, x: Node, shape: Shape) -> Node:
    """For each group, [filters, places] times [places, channels * window]."""
    padded = ops.pad(x, op.before, op.after, 0, op.spacing)
    windows = Windows(shape[2:], op.strides, op.dilations)(padded)
    by_tap = [1, *range(x.ndim, windows.ndim), 0, *range(2, x.ndim)]
    places = grad.spec.size // shape[0]
    taps = (op.groups, math.prod(shape[1:]), places)
    right = ops.reshape(ops.transpose(windows, by_tap), taps)
    left = ops.reshape(ops.move_axis(grad, 1, 0), (op.groups, shape[0] // op.groups, places))
    return ops.reshape(MatMul()(left, swapped(right)), shape)
