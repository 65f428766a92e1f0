"""Stages for gathers and scatters.

Indices are clamped where they are used, so no access is ever out of bounds. Their extremes are
computed on the side, and checked between kernels.
"""

from collections.abc import Sequence
from dataclasses import replace

from fusery.graph import Node, ops
from fusery.graph.spec import INT64, Shape, accumulator
from fusery.sizes import (
    always,
    is_open,
)
from fusery_compiler.ir.formulas import Formula, NotStridedError, aligned
from fusery_compiler.ir.kernel import IOTA, Access, Load, Stage, load, readdress, row_major
from fusery_compiler.planner import reductions
from fusery_compiler.planner.checks import Bounds
from fusery_compiler.planner.program import Program


def _known_in_range(index: Formula, size: int) -> Access | None:
    """The index as an affine function of the loop indices, if it is one and stays in range."""
    op = index.body.op
    if not isinstance(op, Load) or op.access.buffer is not IOTA:
        return None
    lowest, highest = op.access.extremes(index.axes)
    return op.access if always(lowest) and always(size - 1 - highest) else None


def check_bounds(program: Program, node: Node, index: Formula, size: int) -> None:
    if _known_in_range(index, size):
        return
    flat = index.reshaped((index.size,))
    extremes = []
    for fn in ("min", "max")[: 1 if flat.size == 1 and program.may_not_run else 2]:
        extreme = reductions.reduce(program, fn, flat, (0,))
        if is_open(size) or program.may_not_run:  # even weights can be checked only in a call
            extreme = Formula((), (), load(program.scalar(extreme)))
        elif flat.size == 1:
            extreme = Formula.stored(program.buffer(1, INT64, flat), (1,))
            program.write(flat, extreme)
        extremes.append(extreme.reads[0].buffer)
    length = [program.size(size)] if is_open(size) else []
    origin = program.source.origin if program.source and program.names_origins else ""
    program.checks.append(Bounds((extremes[0], extremes[-1], *length), size, node, origin))


def _address(
    indices: Sequence[Formula], sizes: Shape, strides: Sequence[int]
) -> tuple[Access, Node]:
    """The sum of index * stride, as an affine part and a part known only at run time."""
    affine = Access(IOTA, 0, (0,) * len(indices[0].axes))
    terms = []
    for index, size, stride in zip(indices, sizes, strides):
        if known := _known_in_range(index, size):
            steps = tuple(a + b * stride for a, b in zip(affine.strides, known.strides))
            affine = Access(IOTA, affine.offset + known.offset * stride, steps)
        else:
            length, last, step = (_term(n, index) for n in (size, size - 1, stride))
            wrapped = ops.select(ops.compare("lt", index.body, 0), index.body + length, index.body)
            terms.append(ops.binary("min", ops.binary("max", wrapped, 0), last) * step)
    return affine, sum(terms[1:], terms[0]) if terms else ops.constant(0, INT64)


def _term(size: int, beside: Formula) -> Node:
    """A size, for the body of a formula."""
    if is_open(size):
        return load(Access(IOTA, size, (0,) * len(beside.axes)))
    return ops.constant(size, INT64)


def _padded(body: Node, count: int) -> Node:
    """The body in a loop nest with `count` more axes at the end."""
    return readdress(body, lambda a: replace(a, strides=a.strides + (0,) * count))


def gather(program: Program, shape: Shape, x: Formula, *indices: Formula) -> Formula:
    table, dimensions = x.by_dimension()
    indexed = dimensions[: len(indices)]
    if any(len(axes) > 1 for axes in indexed):
        raise NotStridedError
    where = aligned(indices)
    access = table.access
    assert access is not None
    strides = [access.strides[axes[0]] if axes else 0 for axes in indexed]
    affine, shift = _address(where, x.shape, strides)
    rest = [axis for axes in dimensions[len(indices) :] for axis in axes]
    walk = affine.strides + access.along(rest).strides
    body = load(
        Access(access.buffer, access.offset + affine.offset, walk), _padded(shift, len(rest))
    )
    return Formula(shape, where[0].axes + tuple(table.axes[axis] for axis in rest), body)


def scatter(program: Program, fn: str, x: Formula, updates: Formula, *indices: Formula) -> Formula:
    wide = accumulator(x.dtype)
    count = indices[0].size
    updates, (listed, rest) = (
        updates.cast(wide).reshaped((count, updates.size // count)).by_dimension()
    )
    template = Formula((count,), tuple(updates.axes[i] for i in listed), ops.constant(0, INT64))
    if aligned([template, *indices])[0].axes != template.axes:
        finer = aligned([template, *indices])[0].axes
        updates = updates.refined(finer + tuple(updates.axes[i] for i in rest))
        template = replace(template, axes=finer)
    where = [index.coalesced().refined(template.axes) for index in indices]
    affine, shift = _address(where, x.shape, row_major(x.shape))

    result = Formula.stored(program.buffer(x.size, wide, x, updates, *indices), x.shape)
    program.write(x.cast(wide), result)
    serial = len(template.axes)
    strides = affine.strides + row_major(updates.axes[serial:])
    target = Access(result.reads[0].buffer, affine.offset, strides)
    shift = _padded(shift, len(rest))
    stage = Stage("scatter", updates.axes, updates.body, target, fn=fn, shift=shift)
    axes = [[axis] for axis in range(len(updates.axes))]
    program.add(stage.regrouped(axes[serial:], axes[:serial]))
    return result.cast(x.dtype)


def scatter_into(
    program: Program, fn: str, x: Formula, updates: Formula, *indices: Formula
) -> None:
    """Change x, a view of a buffer, where it lies."""
    count = indices[0].size
    listed = updates.reshaped((count, updates.size // count)).by_dimension()[0]
    place = gather(program, listed.shape, x, *indices).by_dimension()[0]
    listed, place = aligned([listed, place])
    assert isinstance(place.body.op, Load)
    target, (shift,) = place.body.op.access, place.body.operands
    stage = Stage("scatter", listed.axes, listed.body, target, fn=fn, shift=shift)
    serial, parallel = listed.axes_within(listed.shape)
    program.add(stage.regrouped([[i] for i in parallel], [[i] for i in serial]))
