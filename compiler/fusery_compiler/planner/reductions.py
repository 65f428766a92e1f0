"""Stages for reductions and scans."""

import math
from dataclasses import replace

from fusery.graph.spec import BOOL, Shape, accumulator
from fusery.sizes import (
    is_open,
    largest,
)
from fusery_compiler.ir.estimates import (
    volume,
)
from fusery_compiler.ir.formulas import Formula, NotStridedError
from fusery_compiler.ir.kernel import (
    Access,
    Buffer,
    Kind,
    Stage,
    extent,
    load,
    strides_in_order,
)
from fusery_compiler.planner import lines
from fusery_compiler.planner.program import Program

# How many elements are added in one go. Longer sums become sums of sums, which keeps them accurate
# and lets threads share them in a way that depends on the shape alone.
ROW_CHUNK, COLUMN_CHUNK, PRODUCT_CHUNK = 4096, 256, 4096
_FEWEST_LINES = 16  # for which a step more pays
SERIAL_AXES = {"reduce": 2, "matmul": 3}  # the most that the back ends take


def reduce(program: Program, fn: str, x: Formula, axes: Shape, rows: int = COLUMN_CHUNK) -> Formula:
    """Down columns, it takes so many `rows` in one go."""
    shape = tuple(1 if i in axes else size for i, size in enumerate(x.shape))
    dtype = x.dtype
    x, dimensions = x.cast(accumulator(dtype)).by_dimension()
    summed = x.storage_order(axis for i in axes for axis in dimensions[i])
    if not summed:
        return x.cast(dtype)
    kept = [axis for axis in range(len(x.axes)) if axis not in summed]
    order = kept if program.policy.plain else x.storage_order(kept)
    if program.policy.simd and kept:
        depth = volume(x.axes[i] for i in summed)
        has_groups = lines.groups_of(x) == (order[-1], summed[-1])
        if has_groups and depth >= _FEWEST_LINES * x.axes[summed[-1]]:
            # Each group's members are combined last, so that the long sum runs over whole lines.
            by_axis = x.reshaped(x.axes)  # since one dimension may hold both lines and members
            members = reduce(program, fn, by_axis, tuple(summed[:-1]), rows)
            return reduce(program, fn, members, (summed[-1],)).reshaped(shape).cast(dtype)
        if depth <= COLUMN_CHUNK:
            x = lines.with_contiguous_columns(program, x, order[-1])
    buffer = program.buffer(extent(x.axes, kept), x.dtype, x)
    target = Access(buffer, 0, strides_in_order(x.axes, order))
    stage = Stage("reduce", x.axes, x.body, target, fn=fn)
    add_reduction(program, stage.regrouped([[i] for i in kept], [[i] for i in summed]), rows)
    return Formula(shape, tuple(x.axes[i] for i in kept), load(target.along(kept))).cast(dtype)


def add_reduction(program: Program, stage: Stage, rows: int = COLUMN_CHUNK) -> None:
    """Add a reduce or matmul stage, as two levels if it is long or has many serial axes."""
    stage = stage.coalesced()
    main = max(stage.loads, key=lambda a: a.footprint(stage.sizes), default=None)
    along_rows = stage.kind == "reduce" and main is not None and main.strides[-1] in (1, -1)
    limit = PRODUCT_CHUNK if stage.kind == "matmul" else ROW_CHUNK if along_rows else rows
    if stage.kind == "matmul":
        limit = min(limit, program.policy.backend.depth_chunk(stage) or limit)
    most = SERIAL_AXES[stage.kind]
    short = largest(stage.depth) <= 2 * limit
    if (short and stage.serial <= most) or program.policy.plain:
        program.add(stage)
        return

    axis = len(stage.sizes) - 1  # the serial axis that is cut into chunks
    while axis > max(len(stage.sizes) - most, stage.serial_axes[0]):
        if largest(math.prod(stage.sizes[axis:])) * 2 > limit:
            break
        axis -= 1
    size = stage.sizes[axis]
    limit = max(limit // largest(math.prod(stage.sizes[axis + 1 :])), 2)
    chunk = _chunk(size, limit, steps=(32, 4) if stage.kind == "matmul" else (32,))
    whole, rest = divmod(size, chunk)

    sizes = (*stage.sizes[:axis], whole + bool(rest))
    kept, partial = list(stage.parallel_axes), list(range(stage.serial_axes[0], axis + 1))
    layout = strides_in_order(sizes, kept + partial if along_rows else partial + kept)
    result = stage.target.buffer
    sums = Access(Buffer(math.prod(sizes), result.dtype, result.space), 0, layout)
    inner = len(stage.sizes) - axis
    target = replace(sums, strides=layout + (0,) * inner)
    program.add(replace(stage.split(axis, chunk), target=target, serial=inner))
    if rest:
        last = Access(sums.buffer, whole * layout[axis], layout[:axis] + (0,) * inner)
        part = replace(stage.narrowed(axis, whole * chunk, rest), target=last, serial=inner)
        # A product that reads b in place could not tell its lines from panels without a depth.
        if part.depth == 1 and part.panel and not (part.layout or part.bits):
            part = Stage("map", part.sizes, part.body, last)
        program.add(part)
    total = stage.target.along(range(axis + 1))
    add_reduction(program, Stage("reduce", sizes, load(sums), total, len(partial), stage.fn))


def _chunk(size: int, limit: int, steps: Shape) -> int:
    """At most `limit`, and a divisor of `size` if there is one among the multiples of a step."""
    if is_open(size):
        return size if largest(size) <= limit else limit
    steps = steps if limit >= 512 else (1,)
    sizes = (n for step in steps for n in range(limit // step * step, limit // 2, -step))
    return size if size <= limit else next((n for n in sizes if size % n == 0), limit)


def scan(program: Program, fn: str, x: Formula, axis: int) -> Formula:
    if x.shape[axis] == 1:
        return x
    terms = x.cast(accumulator(x.dtype))
    if program.policy.simd:  # a map is vectorised, but a scan's own body would not be
        terms = program.stored(terms)
    return along(program, "scan", fn, terms, axis).cast(x.dtype)


def suppress(program: Program, rows: Formula) -> Formula:
    flags = along(program, "suppress", "", rows.reshaped([rows.size]), 0)
    first = Access(flags.reads[0].buffer, 0, rows.shape[1:])
    return Formula(rows.shape[:1], rows.shape[:1], load(first)).coalesced().cast(BOOL)


def along(program: Program, kind: Kind, fn: str, x: Formula, dimension: int) -> Formula:
    x, dimensions = x.by_dimension()
    if len(dimensions[dimension]) > 1:
        raise NotStridedError
    (axis,) = dimensions[dimension]
    axes = range(len(x.axes))
    order = axes if program.policy.plain else x.storage_order(axes)
    target = Access(program.buffer(x.size, x.dtype, x), 0, strides_in_order(x.axes, order))
    stage = Stage(kind, x.axes, x.body, target, fn=fn)
    program.add(stage.regrouped([[i] for i in axes if i != axis], [[axis]]))
    return replace(x, body=load(target))
