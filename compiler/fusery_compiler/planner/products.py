"""Stages for matrix products: which operand runs along the vector lanes, and how it is packed."""

import math
from dataclasses import dataclass, replace

from fusery.graph import Node, ops
from fusery.graph.primitives import Binary, Cast
from fusery.graph.spec import BFLOAT16, FLOAT16, FLOAT32, Shape, accumulator
from fusery.placement import CPU
from fusery_compiler.backends.cpu import tiles
from fusery_compiler.ir import formulas
from fusery_compiler.ir.formulas import Formula
from fusery_compiler.ir.kernel import (
    Access,
    Stage,
    extent,
    load,
    loads,
    row_major,
    runs,
    strides_in_order,
    structure_of,
)
from fusery_compiler.machines import Machine
from fusery_compiler.planner import reductions
from fusery_compiler.planner.fusion import CACHED_BYTES
from fusery_compiler.planner.program import Program

MANY_ROWS = 512  # beyond these, several blocks would each pack the same columns
DEEP = 2048  # beyond this, the cache holds too few whole rows of a


@dataclass(frozen=True)
class Product:
    """Both operands over the same axes: those of the batch, then rows, columns and depth."""

    a: Formula
    b: Formula
    batch: list[int]
    rows: list[int]
    columns: list[int]
    depth: list[int]

    @property
    def sizes(self) -> Shape:
        return self.a.axes

    def swapped(self) -> "Product":
        """The transposed product."""
        return Product(self.b, self.a, self.batch, self.columns, self.rows, self.depth)

    def distinct(self, x: Formula) -> list[int]:
        """The axes along which an operand varies."""
        accesses = loads([x.body])
        return [i for i in range(len(self.sizes)) if any(a.strides[i] for a in accesses)]

    def size_of(self, x: Formula) -> int:
        return extent(self.sizes, self.distinct(x))


def matmul(program: Program, read_transposed: bool, a: Formula, b: Formula) -> Formula:
    *batch, m, k = a.shape
    n = b.shape[-1]
    shape, dtype, wide = (*batch, m, n), a.dtype, accumulator(a.dtype)
    a = formulas.broadcast(a.reshaped((*batch, m, 1, k)), (*shape, k))
    b = formulas.transposed(b, (*range(len(batch)), len(batch) + 1, len(batch)))
    b = formulas.broadcast(b.reshaped((*batch, 1, n, k)), (*shape, k))
    a, b = formulas.aligned([a.by_dimension()[0], b.by_dimension()[0]])
    units = list(enumerate(row_major(a.axes)))
    bounds = [(k * n * m, math.inf), (k * n, k * n * m), (k, k * n), (1, k)]
    product = Product(
        a, b, *[[i for i, unit in units if low <= unit < high] for low, high in bounds]
    )
    product = _with_batches_as_rows(product)

    if not (product.rows and product.columns and product.depth):
        # Nothing is read twice, so there is nothing to tile for.
        a, b = (_view(program, product, x) if _repeated(product, x) else x for x in (a, b))
        terms = formulas.applied(Binary("mul"), a.cast(wide), b.cast(wide))
        total = reductions.reduce(program, "add", terms, (len(shape),))
        return total.reshaped(shape).cast(dtype)

    if machine := program.policy.machine:
        product = replace(product, a=a.cast(wide), b=b.cast(wide))
        wanted, other = (
            (product.swapped(), product) if read_transposed else (product, product.swapped())
        )
        turning = math.prod(shape)  # the cycles to transpose the result
        faster = _time(program, machine, other) + turning < _time(program, machine, wanted)
        product = other if faster else wanted
        panel = _shape_of_tile(machine, product)[0]
        a = _view(program, product, product.a, copy=_copies_a(product))
        b, needs_panels = product.b, _packs_b(program, machine, product)
        packs = needs_panels and _packs_as_it_goes(program, replace(product, a=a))
        if needs_panels and not packs:
            b = _packed(program, product, panel)
    else:
        if program.policy.device != CPU:
            a, b = (before_widening(x) or x for x in (a, b))
        sides = (a, product.rows), (b, product.columns)
        a, b = (_view(program, product, x, _suits_no_gpu(program, product, x, s)) for x, s in sides)
        panel, packs = 0, False
    kept = sorted(product.batch + product.rows + product.columns)
    order = product.batch + product.rows + product.columns if program.policy.relayout else kept
    buffer = program.buffer(extent(product.sizes, kept), wide, a, b)
    target = Access(buffer, 0, strides_in_order(product.sizes, order))
    body = ops.cast(a.body, wide) * ops.cast(b.body, wide)
    stage = Stage("matmul", product.sizes, body, target, len(product.depth), "add")
    reductions.add_reduction(program, replace(stage, panel=panel, packs=packs))
    result = Formula(shape, tuple(product.sizes[i] for i in kept), load(target.along(kept)))
    return result.coalesced().cast(dtype)


def before_widening(x: Formula) -> Formula | None:
    """What x was cast from, if it is half floats as float32, which a GPU reads as they are.

    NumPy's product of bfloat16 arrays is such, and would otherwise miss the tensor cores.
    """
    match x.body:
        case Node(Cast(), [half]) if x.dtype == FLOAT32 and half.dtype in (FLOAT16, BFLOAT16):
            return replace(x, body=half)
    return None


def _with_batches_as_rows(product: Product) -> Product:
    """A batch axis along which b is broadcast is only more rows."""
    varying = product.distinct(product.b)
    shared = [axis for axis in product.batch if axis not in varying]
    batch = [axis for axis in product.batch if axis in varying]
    return replace(product, batch=batch, rows=shared + product.rows)


def _repeated(product: Product, x: Formula) -> bool:
    return product.size_of(x) < x.size


def _view(program: Program, product: Product, x: Formula, copy: bool = False) -> Formula:
    """An operand as a view of a buffer, over the product's axes."""
    if x.access and not copy and min(x.access.strides) >= 0:
        return x
    used = product.distinct(x)
    sizes = tuple(product.sizes[axis] for axis in used)
    once = x.reindexed(sizes, sizes, lambda access: access.along(used))
    order = list(range(len(used)))
    if program.policy.relayout and not copy:
        order = once.storage_order(order)
    buffer = program.buffer(once.size, x.dtype, x)
    strides = strides_in_order(sizes, order)
    program.add(Stage("map", sizes, once.body, Access(buffer, 0, strides)))
    spread = dict(zip(used, strides))
    access = Access(buffer, 0, tuple(spread.get(axis, 0) for axis in range(len(x.axes))))
    return replace(x, body=load(access))


def _is_contiguous(x: Formula, axis: int) -> bool:
    return all(access.strides[axis] in (0, 1) for access in x.reads)


def _suits_no_gpu(program: Program, product: Product, x: Formula, side: list[int]) -> bool:
    """Whether these are weights that a GPU could read in wide loads only after a copy at load."""
    scattered = not any(_is_contiguous(x, axes[-1]) for axes in (side, product.depth))
    return program.policy.device != CPU and scattered and program.is_fixed(x)


def _jumps(product: Product) -> bool:
    """Whether every step along a's depth leads to a part of memory that nothing has fetched."""
    access, itemsize = product.a.access, product.a.dtype.itemsize
    far = access is not None and access.strides[product.depth[-1]] * itemsize >= 1024
    return far and product.size_of(product.a) * itemsize > CACHED_BYTES


def _copies_a(product: Product) -> bool:
    """Whether a's depth strides so far that the cache would hold little of it."""
    access, columns = product.a.access, extent(product.sizes, product.columns)
    if access is None:
        return False
    stride = access.strides[product.depth[-1]] * product.a.dtype.itemsize
    return stride % 512 == 0 and stride > 0 and columns >= 128


def _packs_b(program: Program, machine: Machine, product: Product) -> bool:
    access, column = product.b.access, product.columns[-1]
    lanes = tiles.lanes(machine, product.b.dtype)
    if access is None or min(access.strides) < 0 or program.is_fixed(product.b):
        return True
    if access.strides[column] != 1 or product.sizes[column] % lanes:
        return True
    # In place, a panel is a line or two of each row. Rows a power of two apart share cache sets.
    stride = access.strides[product.depth[-1]] * product.b.dtype.itemsize
    taken = extent(product.sizes, product.depth) * max(math.gcd(stride, 4096), 64)
    crowded = taken > 2 * machine.l1_bytes
    return crowded and extent(product.sizes, product.rows) > tiles.FEW_ROWS


def _shape_of_tile(machine: Machine, product: Product) -> tuple[int, float]:
    """The best panel width, and the cycles that the product then takes."""
    a, sizes = product.a.access, product.sizes
    rows = extent(sizes, product.rows)
    if a and len(runs(sizes, [a], product.rows)) > 1:
        rows = sizes[product.rows[-1]]
    columns = sizes[product.columns[-1]]
    panel, cycles = tiles.best_panel(machine, product.a.dtype, rows, columns)
    return panel, cycles * math.prod(sizes) / (rows * columns)


def _time(program: Program, machine: Machine, product: Product) -> float:
    """Estimated cycles, copies included. Work on weights is free, being done at load."""

    def copying(x: Formula, axis: int) -> float:
        each = 0.3 if _is_contiguous(x, axis) else 1.0
        return 0 if program.is_fixed(x) else product.size_of(x) * each

    time = _shape_of_tile(machine, product)[1]
    if _packs_b(program, machine, product):
        time += copying(product.b, product.columns[-1])
    if product.a.access is None or _copies_a(product):
        time += copying(product.a, product.depth[-1])
    elif _jumps(product):
        time += product.size_of(product.a) * 1.5
    return time


def _packs_as_it_goes(program: Program, product: Product) -> bool:
    """Whether b changes with each call, and is too large for a packed copy to stay in the cache."""
    b, column = product.b.access, product.columns[-1]
    if b is None or min(b.strides) < 0 or program.is_fixed(product.b):
        return False
    if len(runs(product.sizes, [b, *product.a.reads], product.depth)) > 1:
        return False
    rows, depth = extent(product.sizes, product.rows), extent(product.sizes, product.depth)
    if rows > MANY_ROWS and depth <= DEEP:
        return False
    return depth * product.sizes[column] * b.buffer.dtype.itemsize > CACHED_BYTES


def _packed(program: Program, product: Product, panel: int) -> Formula:
    """b as [batch, panel, depth, column in the panel], so that a tile reads it straight through."""
    b, sizes, column = product.b, product.sizes, product.columns[-1]
    outer = [axis for axis in product.distinct(b) if axis not in (column, *product.depth)]
    depth = extent(sizes, product.depth)
    slab = math.ceil(sizes[column] / panel) * depth * panel
    buffer = program.buffer(extent(sizes, outer) * slab, b.dtype, b)
    strides = [
        slab * across + panel * down
        for across, down in zip(
            strides_in_order(sizes, outer), strides_in_order(sizes, product.depth)
        )
    ]
    strides[column] = 1
    used = [[axis] for axis in (column, *outer, *product.depth)]
    copy = Stage("map", sizes, b.body, Access(buffer, 0, tuple(strides))).regrouped(used, [])
    # The steps of a loop often multiply by the same b, which is then packed once.
    contents = (structure_of(copy.body), copy.sizes, depth, panel)
    if contents not in program.packed:
        program.packed[contents] = buffer
        _fill_panels(program, copy, depth, panel)
    strides[column] = depth
    return replace(b, body=load(Access(program.packed[contents], 0, tuple(strides))))


def _fill_panels(program: Program, copy: Stage, depth: int, panel: int) -> None:
    """Cut a copy's first axis, the columns, into panels. Zeros fill up the last one."""
    whole, rest = divmod(copy.sizes[0], panel)
    if whole:
        panels = copy.split(0, panel)
        target = replace(panels.target, strides=(depth * panel, *panels.target.strides[1:]))
        program.add(replace(panels, target=target))
    if rest:
        last = copy.target.moved(whole * depth * panel)
        zeros = replace(copy, body=ops.constant(0, copy.body.dtype)).narrowed(0, 0, panel)
        program.add(replace(zeros, target=last))
        program.add(replace(copy.narrowed(0, whole * panel, rest), target=last))
