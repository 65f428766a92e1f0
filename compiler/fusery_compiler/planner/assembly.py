"""Stages for arrays that are put together from parts: concatenation, padding and slice updates."""

import math
from collections.abc import Sequence

from fusery.graph.primitives import SetSlice
from fusery.graph.spec import Shape
from fusery.sizes import (
    always,
)
from fusery_compiler.ir.estimates import (
    volume,
)
from fusery_compiler.ir.formulas import Formula, sliced
from fusery_compiler.ir.kernel import Access, load, strides_in_order
from fusery_compiler.planner.program import Program

_FEW_PLANES, _LONG_PLANE = 4, 256


def _blank(
    program: Program,
    shape: Shape,
    parts: Sequence[Formula],
    row_major: bool,
    outermost: int | None = None,
) -> Formula:
    """A new buffer, its dimensions in the order in which the largest part is stored."""
    order = list(range(len(shape)))
    if not (program.policy.plain or row_major):
        main = max(parts, key=lambda x: volume(x.shape) if x.reads else 0)
        x, dimensions = main.by_dimension()
        innermost = {axes[-1]: i for i, axes in enumerate(dimensions) if axes}
        ordered = (innermost[axis] for axis in x.storage_order(innermost))
        order = [next(ordered) if axes else i for i, axes in enumerate(dimensions)]
    order.sort(key=lambda axis: axis != outermost)
    buffer = program.buffer(math.prod(shape), parts[0].dtype, *parts)
    return Formula(
        shape, shape, load(Access(buffer, 0, strides_in_order(shape, order)))
    ).coalesced()


def concat(program: Program, axis: int, shape: Shape, row_major: bool, *parts: Formula) -> Formula:
    # Parts that alternate, as in np.stack([x, y], -1), would be written an element at a time. As
    # planes they are written in vectors, and whatever needs them side by side transposes them.
    alternate = shape[axis] == len(parts) <= _FEW_PLANES and set(shape[axis + 1 :]) <= {1}
    in_planes = alternate and program.policy.simd and volume(shape[:axis]) >= _LONG_PLANE
    result = _blank(program, shape, parts, row_major, axis if in_planes else None)
    starts = [0] * len(shape)
    for part in parts:
        program.write(part, sliced(result, starts, part.shape))
        starts[axis] += part.shape[axis]
    return result


def set_slice(
    program: Program, op: SetSlice, row_major: bool, x: Formula, patch: Formula
) -> Formula:
    regions = _around(op, x.shape, patch.shape)
    kept = [sliced(x, starts, shape) for starts, shape in regions]
    result = _blank(program, x.shape, [x, patch], row_major)
    writes = [(part, sliced(result, *region)) for part, region in zip(kept, regions)]
    # Into a padded buffer the patch goes last, so that it can be part of the kernel that makes it.
    writes.append((patch, sliced(result, op.starts, patch.shape, op.steps)))
    if program.policy.simd and not x.reads and set(op.steps) == {1}:
        writes.reverse()  # a constant border may join that kernel too, from the inside out
    for part, place in writes:
        program.write(part, place)
    return result


def begin(program: Program, op: SetSlice, row_major: bool, x: Formula, patch: Formula) -> Formula:
    """The first patch of a blank array, whose other elements need no value."""
    return update(program, op, _blank(program, x.shape, [x, patch], row_major), patch)


def update(program: Program, op: SetSlice, x: Formula, patch: Formula) -> Formula:
    """Write the patch into x's own buffer."""
    program.write(patch, sliced(x, op.starts, patch.shape, op.steps))
    return x


def _around(op: SetSlice, shape: Shape, patch: Shape) -> list[tuple[Shape, Shape]]:
    """The starts and shapes of boxes that cover whatever the patch does not."""
    if any(step != 1 for step in op.steps):
        return [((0,) * len(shape), shape)]
    boxes = []
    for axis, (start, size) in enumerate(zip(op.starts, patch)):
        for begin, end in ((0, start), (start + size, shape[axis])):
            if not always(begin - end):
                starts = (*op.starts[:axis], begin, *(0 for _ in shape[axis + 1 :]))
                boxes.append((starts, (*patch[:axis], end - begin, *shape[axis + 1 :])))
    return boxes
