"""3 x 3 convolutions by Winograd's minimal filtering, which trades multiplications for additions.

The image is cut into tiles of m x m outputs. Each tile and each filter is evaluated at (m + 2)^2
points, the values are multiplied and summed over the channels, and the outputs are interpolated.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from fusery.graph import Node, Spec, ops
from fusery.graph.primitives import Conv, Windows
from fusery.graph.spec import FLOAT32, Array, Shape
from fusery.sizes import is_open
from fusery_compiler.ir.decisions import decide
from fusery_compiler.ir.estimates import (
    typical,
)
from fusery_compiler.planner.internal import ChainedProduct, Finished, RowMajor

# With infinity. Points near 1 in size keep the rounding errors small.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
PANELS = (64, 48, 32)  # widths in which a product can read its operand where it was made


def best_tile(op: Conv, w: Shape, result: Spec, is_fixed: bool) -> int | None:
    """The m that should be fastest, or None if direct convolution is."""
    plain = op.groups == 1 and {*op.strides, *op.dilations, *op.spacing} == {1}
    if not plain or w[2:] != (3, 3) or result.dtype != FLOAT32:
        return None
    if any(is_open(n) or n < 32 for n in w[:2]):
        return None
    (batch, filters, height, width), channels = map(typical, result.shape), w[1]

    def cycles(m: int | None) -> float:
        points = (m + 2) ** 2 if m else 9
        tiles = batch * math.ceil(height / (m or 1)) * math.ceil(width / (m or 1))
        transforms = tiles * (channels + filters) / 2 if m else 0
        multiplying = tiles * channels * filters / 24
        # Fixed filters come from memory meanwhile. Others are first made, in each call.
        fetching = channels * filters * (1 if is_fixed else 1.5)
        both = max(multiplying, fetching) + 0.2 * fetching if is_fixed else multiplying + fetching
        return points * (both + transforms)

    best = min([None, *POINTS], key=cycles) or 0
    return (
        decide("winograd", best, [0, *POINTS], lambda: f"{channels} channels -> {result}") or None
    )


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
    """Each row's linear combination of the parts, stacked along a new axis.

    The points come in pairs of opposite sign, so rows are spelled such that they have terms in
    common, which a kernel computes once.
    """
    spell = _by_pairs if len(matrix) < len(parts) else _even_and_odd
    rows = [spell(row, parts) for row in matrix]
    apart = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
    return RowMajor()(ops.concat([ops.reshape(row, apart) for row in rows], axis))


def _even_and_odd(row: Array, parts: Sequence[Node]) -> Node:
    """Of a row that belongs to a point."""
    even, odd = row[::2], row[1::2]
    if not (even.any() and odd.any()):
        return _weighted(row, parts)
    sign = np.sign(odd[odd != 0][-1])
    return _weighted([1, sign], [_weighted(even, parts[::2]), _weighted(odd * sign, parts[1::2])])


def _by_pairs(row: Array, parts: Sequence[Node]) -> Node:
    """Of a row that has a column for each point."""
    pairs = [
        _weighted([1, np.sign(row[i] * row[i + 1])], parts[i : i + 2])
        for i in range(1, len(parts) - 1, 2)
    ]
    return _weighted([row[0], *row[1:-1:2], row[-1]], [parts[0], *pairs, parts[-1]])


def _weighted(factors: Iterable[float], parts: Sequence[Node]) -> Node:
    terms = [(float(by), x) for by, x in zip(factors, parts) if by]
    (by, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if by == 1 else total * by
    for by, x in rest:
        total = total - x if by == -1 else total + (x if by == 1 else x * by)
    return total


def _unstacked(x: Node, axis: int) -> list[Node]:
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return [ops.reshape(ops.slice_axis(x, axis, i, i + 1), shape) for i in range(x.shape[axis])]


def convolve(op: Conv, x: Node, w: Node, size: Sequence[int], m: int, is_fixed: bool) -> Node:
    """`size` is the result's image."""
    _, of_filter, of_output = matrices(m)
    batch, (filters, channels), side = x.shape[0], w.shape[:2], m + 2
    down, across = ((n + m - 1) // m for n in size)
    x = _at_points(op, x, size, m, channels)
    if is_fixed:
        # As one formula, it is computed by the stage that packs it.
        taps = RowMajor()(ops.reshape(ops.transpose(w, (2, 3, 1, 0)), (9, channels, filters)))
        factors = ops.constant(np.kron(of_filter, of_filter).T[..., None, None], FLOAT32)
        terms = [a * b for a, b in zip(_unstacked(factors, 0), _unstacked(taps, 0))]
        w = sum(terms[1:], terms[0])
    else:
        w = RowMajor()(ops.transpose(_in_panels(w, 0), (0, 2, 3, 4, 1)))
        w = _combined(of_filter, _unstacked(w, 2), 2)  # [panels, channels, side, 3, width]
        w = _combined(of_filter, [ops.move_axis(part, 2, 0) for part in _unstacked(w, 3)], 1)
        w = _as_matrices(w)

    if _in_one_kernel(batch * down * across, channels, filters):
        y = ChainedProduct(batch * down * across)(x, w)
    else:
        y = Finished()(ops.matmul(x, w))
    y = ops.reshape(y, (side, side, batch, down, across, filters))
    y = ops.transpose(y, (0, 2, 3, 4, 1, 5))
    y = _combined(of_output, _unstacked(y, 0), 2)  # [batch, down, m, across, side, filters]
    y = _combined(of_output, _unstacked(y, 4), 4)
    y = ops.reshape(y, (batch, down * m, across * m, filters))
    return ops.move_axis(ops.sliced(y, [slice(None), slice(size[0]), slice(size[1])]), -1, 1)


def _in_one_kernel(tiles: int, channels: int, filters: int) -> bool:
    """Whether a few tiles at a time go through all three steps, which reads the filters again for
    each few. Otherwise each step is a kernel, and all the tiles pass through memory."""
    weight = channels * filters // (channels + filters)
    default = weight <= 128 and typical(tiles) >= 5 * max(weight, 24)

    def about() -> str:
        return f"{tiles} tiles of {channels} channels -> {filters}"

    return decide("winograd in one kernel", default, [False, True], about)


def for_filters(op: Conv, x: Node, grad: Node, m: int) -> Node:
    """The gradient of the filters: the same steps backwards, with the sum over the tiles."""
    _, of_filter, of_output = matrices(m)
    (_, filters, *size), channels, side = grad.shape, x.shape[1], m + 2
    x = _at_points(op, x, size, m, _panel(channels))
    grad = ops.pad(ops.move_axis(grad, 1, -1), (0, 0, 0), (*(-n % m for n in size), 0))
    grad = _transformed(of_output.T, grad, m, size, _panel(filters))
    w = ops.reshape(ops.matmul(ops.move_axis(x, 1, 2), grad), (side, side, channels, filters))
    w = _combined(of_filter.T, [ops.move_axis(part, 1, 0) for part in _unstacked(w, 0)], 1)
    w = _combined(of_filter.T, _unstacked(w, 2), 2)  # [channels, 3, 3, filters]
    return ops.move_axis(w, -1, 0)


def _at_points(op: Conv, x: Node, size: Sequence[int], m: int, width: int) -> Node:
    after = [pad + (n + m - 1) // m * m - n for pad, n in zip(op.after, size)]
    x = Finished()(ops.pad(ops.move_axis(x, 1, -1), (*op.before, 0), (*after, 0)))
    return _transformed(matrices(m)[0], x, m, size, width)


def _transformed(matrix: Array, x: Node, m: int, size: Sequence[int], width: int) -> Node:
    """From [batch, height, width, channels] to [points, tiles, channels], stored in panels."""
    down, across = ((n + m - 1) // m for n in size)
    batch, *_, channels = x.shape
    taps = matrix.shape[1]
    x = Windows((taps, taps), (m, m), (1, 1))(ops.move_axis(x, -1, 1))
    x = ops.conform(ops.move_axis(x, 1, -1), (batch, down, across, taps, taps, channels))
    x = _combined(matrix, _unstacked(x, 3), 3)
    columns = _unstacked(x, 4)  # each is [batch, down, across, side, channels]
    parts = [ops.transpose(_in_panels(part, 4, width), (3, 4, 0, 1, 2, 5)) for part in columns]
    return _as_matrices(_combined(matrix, parts, 1))


def _panel(columns: int) -> int:
    return next((width for width in PANELS if columns % width == 0), columns)


def _in_panels(x: Node, axis: int, width: int = 0) -> Node:
    width = width or _panel(x.shape[axis])
    return ops.reshape(x, (*x.shape[:axis], x.shape[axis] // width, width, *x.shape[axis + 1 :]))


def _as_matrices(x: Node) -> Node:
    """From [side, side, panels, *rows, width] to [points, rows, columns]."""
    side, _, panels, *rows, width = x.shape
    return ops.reshape(ops.move_axis(x, 2, -2), (side**2, math.prod(rows), panels * width))
