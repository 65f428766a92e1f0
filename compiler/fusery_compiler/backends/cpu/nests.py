"""How a stage runs on one block: which loops become one linalg op, and which stay outside."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from fusery.graph.primitives import Binary
from fusery.graph.spec import Shape
from fusery.sizes import largest
from fusery_compiler.backends.cpu.tiles import STREAMING_ROWS, lanes
from fusery_compiler.ir.estimates import (
    growth,
    is_backward,
    typical,
    volume,
)
from fusery_compiler.ir.kernel import IOTA, Access, Stage, extent, load, loads, runs
from fusery_compiler.machines import Machine

Form: TypeAlias = Literal["line", "transpose", "row", "columns", "product", "sequence"]
NOMINAL_LANES = 8
NEAR = 7  # up to this stride, it pays to load what lies between the lanes too


class Loop(NamedTuple):
    size: int
    axis: int | None  # of the stage; None for a loop of one step that only fills a place
    step: int = 1

    def stride(self, access: Access) -> int:
        return 0 if self.axis is None else access.strides[self.axis] * self.step


UNIT = Loop(1, None)


@dataclass(frozen=True)
class Nest:
    """Each form has a fixed list of inner loops, so that one schedule serves every stage.

    line       [along the vectors]
    transpose  [along the vectors that are read, along those that are written]
    row        [serial, serial along the vectors]
    columns    [along the vectors, serial, serial]
    product    [rows, columns, serial, serial, serial]
    sequence   the serial loops and then at most one parallel one, not vectorised
    """

    stage: Stage
    form: Form
    outer: tuple[Loop, ...]
    inner: tuple[Loop, ...]

    @property
    def along(self) -> Loop:
        """The loop along which a map or a reduction reads its vectors."""
        return self.inner[-1 if self.form == "row" else 0]


def nest_of(stage: Stage, sizes: Shape, beside: Sequence[Access] = ()) -> Nest:
    """The nest that runs a stage over the given sizes of its axes. Its parallel loops also suit the
    accesses `beside` it."""

    def loops(axes: list[int], others: Sequence[Access] = ()) -> list[Loop]:
        accesses = [stage.target, *stage.loads, *others]
        return [Loop(extent(sizes, run), run[-1]) for run in runs(sizes, accesses, axes)]

    column = stage.column_axis if stage.kind == "matmul" else None
    axes = [axis for axis in stage.parallel_axes if axis != column]
    parallel = loops(
        sorted(axes, key=lambda axis: growth(stage.target.strides[axis]), reverse=True), beside
    )
    serial = loops(list(stage.serial_axes))
    form: Form
    if column is not None:
        b = stage.factors[1]
        rows = [loop for loop in parallel if not loop.stride(b)]
        tall = max(reversed(rows), key=lambda loop: min(typical(loop.size), 24), default=UNIT)
        form, inner = "product", [tall, Loop(sizes[column], column), *_padded(serial, 3)]
    elif stage.kind == "reduce":
        form, inner = _reduction(stage, parallel, _padded(serial, 2))
    elif stage.kind == "map":
        form, inner = _map(stage, parallel)
    else:
        lanes = [loop for loop in parallel if loop.stride(stage.target) == 1]
        form, inner = "sequence", [*_padded(serial, 1), *(lanes if stage.kind != "sort" else [])]
    return Nest(stage, form, tuple(loop for loop in parallel if loop not in inner), tuple(inner))


def scattered_line(nest: Nest) -> Nest | None:
    """A scatter of whole lines, as a map of each to the place that its index gives."""
    stage, (*serial, line) = nest.stage, nest.inner
    if stage.shift is None or line.axis not in stage.parallel_axes:
        return None
    is_whole = not any(line.stride(access) for access in loads([stage.shift]))
    if not is_whole or typical(line.size) < NOMINAL_LANES or stage.target in stage.loads:
        return None
    body = stage.body if stage.fn == "set" else Binary(stage.fn)(load(stage.target), stage.body)
    plain = Stage("map", stage.sizes, body, stage.target)
    return Nest(plain, "line", (*nest.outer, *serial), (line,))


def runs_along_depth(product: Stage) -> bool:
    """Whether its vectors do, since they cannot run along the columns of its b."""
    is_packed = product.layout or product.packs or product.bits
    return not is_packed and product.factors[1].strides[product.column_axis or 0] != 1


def vectors_in_a_row(machine: Machine, product: Stage) -> int:
    """Of a tile's sums."""
    together = 1 if runs_along_depth(product) else lanes(machine, product.target.buffer.dtype)
    return product.panel // together


def rows_of(product: Stage) -> int:
    b = product.factors[1]
    return extent(product.sizes, [i for i in product.parallel_axes if not b.strides[i]])


def streams_b(product: Stage) -> bool:
    """Whether b is large and read in place, so best taken a few whole rows at a time."""
    if product.dims or product.bits or product.serial != 1 or product.layout or product.packs:
        return False
    b, column = product.factors[1], product.column_axis or 0
    span = b.strides[-1] * product.sizes[-1] * b.buffer.dtype.itemsize
    is_wide = b.strides[-1] > 2 * product.panel and b.strides[column] == 1
    return is_wide and span > 256 * 1024 and rows_of(product) <= STREAMING_ROWS


def goes_by_rows(product: Stage) -> bool:
    """Whether the cache holds all the panels of b, so that it matters more to go through a and the
    result in order."""
    if runs_along_depth(product):
        return typical(rows_of(product)) >= product.columns
    return typical(product.depth) <= 128


def _padded(loops: list[Loop], count: int) -> list[Loop]:
    return [UNIT] * (count - len(loops)) + loops


def _strided(stage: Stage, loop: Loop) -> list[Access]:
    return [access for access in stage.reads if loop.stride(access) not in (0, 1)]


def _time_along(stage: Stage, loop: Loop) -> float:
    """Instructions per element, if the vectors run along a loop."""
    return stage.cost / min(typical(loop.size), NOMINAL_LANES) + 2 * len(_strided(stage, loop))


def _map(stage: Stage, loops: list[Loop]) -> tuple[Form, list[Loop]]:
    written = min(loops, key=lambda loop: growth(loop.stride(stage.target)), default=UNIT)
    strided = _strided(stage, written)
    plain = not stage.shifted and all(access.buffer is not IOTA for access in stage.loads)
    if strided and plain and written.stride(stage.target) == 1:
        for read in loops:
            forwards = not any(
                is_backward(x.stride(a)) for x in (read, written) for a in stage.reads
            )
            if forwards and all(read.stride(a) == 1 for a in strided):
                return "transpose", [read, written]
    return "line", [written]


def _reduction(stage: Stage, parallel: list[Loop], serial: list[Loop]) -> tuple[Form, list[Loop]]:
    lanes = next((loop for loop in parallel if loop.stride(stage.target) == 1), None)
    if lanes:
        # Along a row, every result ends with a sum across the lanes.
        along_row = _time_along(stage, serial[-1]) + 8 / volume(loop.size for loop in serial)
        # Short rows that follow one another are cheap to shuffle into columns.
        strides = [lanes.stride(access) for access in _strided(stage, lanes)]
        are_short = bool(strides) and all(n == stage.depth and largest(n) <= NEAR for n in strides)
        if are_short or _time_along(stage, lanes) <= along_row:
            return "columns", [lanes, *serial]
    return "row", serial
