"""3 x 3 convolutions by Winograd's minimal filtering, which trades multiplications for additions.

The image is cut into tiles of m x m outputs. Each tile and each filter is evaluated at (m + 2)^2
points, the values are multiplied and summed over the channels, and the outputs are interpolated.
"""

import math
from collections.abc import Sequence

import numpy as np

from fusery.graph import Node, ops
from fusery.graph.primitives import Conv
from fusery.graph.spec import FLOAT32, Array
from fusery_compiler.ir.estimates import (
    typical,
)
from fusery_compiler.planner.internal import RowMajor

# With infinity. Points near 1 in size keep the rounding errors small.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


def best_tile(op: Conv, x: Node, w: Node, result: Node) -> int | None:
    """The m that should be fastest, or None if direct convolution is."""
    plain = op.groups == 1 and {*op.strides, *op.dilations, *op.spacing} == {1}
    if not plain or w.shape[2:] != (3, 3) or x.dtype != FLOAT32 or min(w.shape[:2]) < 32:
        return None
    batch, filters, height, width = map(typical, result.shape)
    channels = x.shape[1]

    def cycles(m: int | None) -> float:
        points = (m + 2) ** 2 if m else 9
        tiles = batch * math.ceil(height / (m or 1)) * math.ceil(width / (m or 1))
        transforms = tiles * (channels + filters) if m else 0
        fetching = channels * filters / 2  # the weights come from memory, once
        return points * (tiles * channels * filters / 16 + transforms + fetching)

    return min([None, *POINTS], key=cycles)


def matrices(m: int) -> tuple[Array, Array, Array]:
    """The transforms of the input, of the filter and of the output (Cook and Toom's)."""
    points = np.array(POINTS[m], float)
    others = [np.delete(points, i) for i in range(len(points))]
    basis = [np.append(np.poly(rest)[::-1], 0) for rest in others]
    scales = [np.prod(point - rest) for point, rest in zip(points, others)]

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    of_filter = powers(3) / np.array([*scales, 1])[:, None]
    return np.vstack([*basis, np.poly(points)[::-1]]), of_filter, powers(m).T


def _combined(matrix: Array, parts: Sequence[Node], axis: int) -> Node:
    """Each row's linear combination of the parts, stacked along a new axis."""
    rows = []
    for row in matrix:
        terms = [x if by == 1 else x * float(by) for by, x in zip(row, parts) if by]
        total = sum(terms[1:], terms[0])
        rows.append(ops.reshape(total, (*total.shape[:axis], 1, *total.shape[axis:])))
    return RowMajor()(ops.concat(rows, axis))


def _unstacked(x: Node, axis: int) -> list[Node]:
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return [ops.reshape(ops.slice_axis(x, axis, i, i + 1), shape) for i in range(x.shape[axis])]


def _every(x: Node, axis: int, step: int, start: int, count: int) -> Node:
    part = ops.slice_axis(x, axis, start, start + (count - 1) * step + 1, step)
    return ops.conform(part, (*x.shape[:axis], count))


def convolve(op: Conv, x: Node, w: Node, size: Sequence[int], m: int) -> Node:
    """x and the result are [batch, height, width, channels]; `size` is the result's image."""
    of_input, of_filter, of_output = matrices(m)
    batch, (filters, channels), side = x.shape[0], w.shape[:2], m + 2
    down, across = ((n + m - 1) // m for n in size)
    after = [pad + count * m - n for pad, count, n in zip(op.after, (down, across), size)]
    x = RowMajor()(ops.pad(x, (*op.before, 0), (*after, 0)))

    rows = [_every(x, 1, m, i, down) for i in range(side)]
    x = _combined(of_input, rows, 2)  # [batch, down, side, width, channels]
    columns = [_every(x, 3, m, i, across) for i in range(side)]
    x = _combined(of_input, [ops.move_axis(part, 2, 0) for part in columns], 1)
    x = ops.reshape(x, (side**2, batch * down * across, channels))

    taps = ops.reshape(ops.transpose(w, (2, 3, 1, 0)), (9, channels * filters))
    w = ops.matmul(ops.constant(np.kron(of_filter, of_filter), FLOAT32), RowMajor()(taps))
    y = ops.matmul(x, ops.reshape(w, (side**2, channels, filters)))

    y = ops.transpose(
        ops.reshape(y, (side, side, batch, down, across, filters)), (0, 2, 3, 4, 1, 5)
    )
    y = _combined(of_output, _unstacked(y, 0), 2)  # [batch, down, m, across, side, filters]
    y = _combined(of_output, _unstacked(y, 4), 4)
    y = ops.reshape(y, (batch, down * m, across * m, filters))
    return ops.sliced(y, [slice(None), slice(size[0]), slice(size[1])])
