"""Sampling at places that are known only at run time."""

import math

from fusery.graph import Node, ops, sampling
from fusery.graph.axes import stack
from fusery.graph.ops import widen
from fusery.onnx.call import Call, rule, widened
from fusery.sizes import maximum


@rule("GridSample")
def grid_sample(op: Call, x: Node, grid: Node) -> Node:
    mode = op.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    padding = op.choice("padding_mode", "zeros", "border", "reflection")
    source = widen(x) if x.spec.kind == "f" else ops.cast(x, "float64")
    y = sampling.grid_sample(source, widen(grid), mode, padding, bool(op["align_corners"]))
    return ops.cast(y, x.dtype)


@rule("AffineGrid")
@widened
def affine_grid(op: Call, theta: Node, size: Node) -> Node:
    """ONNX's own function fails on a batch of one."""
    sizes = op.sizes(size, "size")[2:]
    coordinates = []
    for axis, count in reversed(list(enumerate(sizes))):
        offsets = ops.cast(ops.iota(sizes, axis) * 2 - (count - 1), theta.dtype)  # from the centre
        coordinates.append(offsets / (maximum(count - 1, 1) if op["align_corners"] else count))
    points = stack([*coordinates, ops.full(sizes, 1, theta.dtype)], -1)
    rows = ops.reshape(points, (math.prod(sizes), len(sizes) + 1))
    moved = ops.matmul(rows, ops.move_axis(theta, -1, -2))
    return ops.reshape(moved, (theta.shape[0], *sizes, len(sizes)))
