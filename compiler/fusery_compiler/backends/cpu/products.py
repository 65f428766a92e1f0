"""Which operand of a product runs along the vector lanes, and whether it is packed."""

import math
from dataclasses import replace

from fusery.graph.spec import accumulator
from fusery.sizes import (
    is_open,
    largest,
)
from fusery_compiler.backends.cpu import tiles
from fusery_compiler.ir.decisions import decide
from fusery_compiler.ir.estimates import (
    is_backward,
    typical,
    volume,
)
from fusery_compiler.ir.formulas import Formula
from fusery_compiler.ir.kernel import SMALL_WORK, Access, Stage, extent, runs
from fusery_compiler.ir.product import Arrangement, Product
from fusery_compiler.machines import Machine

CACHED_BYTES = 512 * 1024  # an operand this small can be reread for every block of rows
MANY_ROWS = 512  # for which any packing of b pays
PANEL_BYTES = 256  # adjacent rows of b that are no longer are as good as a panel
MANY_COLUMNS = 2048  # for which it pays to copy an a that is transposed
SMALL_RESULT = 400 * 400  # too few for threads to share, unless they share the depth too
DEEP = 4096  # enough for several threads to share
ACROSS_LANES = 2.5  # cycles, to add up the lanes of a vector


def arrange(machine: Machine, product: Product) -> Arrangement:
    wide = accumulator(product.a.dtype)
    product = replace(product, a=product.a.cast(wide), b=product.b.cast(wide))
    if not (product.rows and product.columns):
        product = product.swapped() if product.rows else product
        lines = 8 if machine.vector_registers > 16 else 4
        return Arrangement(product, not _lies_along_depth(product, product.a), panel=lines)
    if product.read_transposed:
        product = product.swapped()
    # The other way round, the result must be transposed, at about a cycle for each element.
    turning = product.span(product.batch + product.rows + product.columns)
    swaps = _time(machine, product.swapped()) + turning < _time(machine, product)
    if decide("swap", swaps, [False, True], product.describe):
        product = product.swapped()
    lines, time = _along_depth(machine, product)
    if lines and decide(
        "along_depth", time < _along_columns(machine, product), [False, True], product.describe
    ):
        copy_a, copy_b = (not _lies_along_depth(product, x) for x in (product.a, product.b))
        return Arrangement(product, copy_a, copy_b, panel=lines)
    how = Arrangement(product, _copies_a(product), panel=_shape_of_tile(machine, product)[0])
    if _packs_b(machine, product):
        how = replace(how, packing="within" if _can_pack_as_it_goes(product) else "before")
    return _decided(machine, how)


def takes_vector(product: Product) -> bool:
    """Of a matrix and a vector. A tile sums several rows at once, and then all their lanes."""
    product = product.swapped() if product.rows else product
    if not (product.columns and product.depth) or not _lies_along_depth(product, product.b):
        return False
    columns, line = (product.sizes[axes[-1]] for axes in (product.columns, product.depth))
    varies = product.depth[-1] in product.distinct(product.a)
    is_plain = varies and product.b.dtype == accumulator(product.b.dtype) and not is_open(columns)
    is_large = product.size_of(product.b) > SMALL_WORK
    return is_plain and is_large and columns >= 8 and typical(line) >= 16


def depth_chunk(product: Stage) -> int | None:
    results = volume(product.sizes[axis] for axis in product.parallel_axes)
    depth = typical(product.depth)
    if depth < DEEP or results > SMALL_RESULT or product.layout:
        return None
    return 512 if results * depth <= 2**26 else 1024


def _decided(machine: Machine, how: Arrangement) -> Arrangement:
    """What the rules say, unless the schedule knows better."""
    product, about = how.product, how.product.describe
    lanes, columns = tiles.lanes(machine, product.b.dtype), product.sizes[product.columns[-1]]
    widths = range(lanes, min(largest(columns) + lanes, 4 * lanes + 1), lanes)
    packings = ["before", *["within"] * _can_pack_as_it_goes(product)]
    packings += ["never"] * _can_read_in_place(machine, product)
    packing = decide("pack", how.packing or "never", packings, about)
    return replace(
        how,
        copy_a=decide("copy_a", how.copy_a, [False, True], about),
        panel=decide("panel", how.panel, widths, about),
        packing=None if packing == "never" else "within" if packing == "within" else "before",
    )


def _depth_step(product: Product, access: Access) -> int:
    """In bytes."""
    stride = access.strides[product.depth[-1]]
    return (typical(stride) | 1 if is_open(stride) else stride) * access.buffer.dtype.itemsize


def _is_transposed(product: Product) -> bool:
    """Whether a's rows lie next to each other, so that a tile can fetch those of the next."""
    return product.a.is_contiguous(product.rows[-1])


def _jumps(product: Product) -> bool:
    """Whether every step along a's depth leads to a part of memory that nothing has fetched."""
    access, itemsize = product.a.access, product.a.dtype.itemsize
    far = access is not None and _depth_step(product, access) >= 1024
    return far and product.size_of(product.a) * itemsize > CACHED_BYTES


def _copies_a(product: Product) -> bool:
    """Whether a's depth strides so far that the cache would hold little of it, or its rows do."""
    access, columns = product.a.access, product.span(product.columns)
    if access is None:
        return False
    stride = _depth_step(product, access)
    is_kept = product.is_fixed(product.a) or len(product.depth) > 1 or not _is_transposed(product)
    is_worst = stride % 4096 == 0 or product.span(product.depth) >= 512
    enough = 128 if is_kept else MANY_COLUMNS // 8 if is_worst else MANY_COLUMNS
    crowds = stride % 512 == 0 and stride > 0 and columns >= enough
    return crowds or _has_short_lines(product)


def _has_short_lines(product: Product) -> bool:
    """Whether a's rows come too few at a time to fill a tile, as the windows of a small image do,
    and there are enough columns to pay for putting them together."""
    access, sizes = product.a.access, product.sizes
    lines = runs(sizes, [access], product.rows) if access else []
    is_short = len(lines) > 1 and largest(extent(sizes, lines[-1])) <= 6
    return is_short and product.span(product.columns) >= 256


def _changing(product: Product) -> Access | None:
    """b, if it is another in each call and lies forwards in memory."""
    b = product.b.access
    return None if not b or any(map(is_backward, b.strides)) or product.is_fixed(product.b) else b


def _can_read_in_place(machine: Machine, product: Product) -> bool:
    b, column = _changing(product), product.columns[-1]
    if b is None or b.strides[column] != 1 or is_open(product.sizes[column]):
        return False
    has_masks = "avx2" in machine.features
    return has_masks or product.sizes[column] % tiles.lanes(machine, product.b.dtype) == 0


def _can_pack_as_it_goes(product: Product) -> bool:
    b = _changing(product)
    return b is not None and 1 in (b.strides[product.columns[-1]], b.strides[product.depth[-1]])


def _packs_b(machine: Machine, product: Product) -> bool:
    access, column = product.b.access, product.columns[-1]
    if access is None or not _can_read_in_place(machine, product):
        return True
    # In place, a panel is a line or two of each row. Rows a power of two apart share cache sets.
    stride = _depth_step(product, access)
    if stride == product.sizes[column] * product.b.dtype.itemsize <= PANEL_BYTES:
        return False
    taken = product.span(product.depth) * (128 if stride % 64 else math.gcd(stride, 4096))
    crowded = taken > machine.l1_bytes * (1 if _can_pack_as_it_goes(product) else 2)
    return product.span(product.rows) > (tiles.STREAMING_ROWS if crowded else MANY_ROWS)


def _rows_apart(product: Product) -> int:
    """In bytes, of a as it is read."""
    a = product.a.access
    step = a.strides[product.rows[-1]] if a and not _copies_a(product) else 1
    return 1 if is_open(step) else step * product.a.dtype.itemsize


def _shape_of_tile(machine: Machine, product: Product) -> tuple[int, float]:
    """The best panel width, and the cycles that the product then takes."""
    a, sizes = product.a.access, product.sizes
    rows = product.span(product.rows)
    if a and len(runs(sizes, [a], product.rows)) > 1 and not _has_short_lines(product):
        rows = product.span(product.rows[-1:])
    columns, waste = sizes[product.columns[-1]], 1.0
    if is_open(columns):  # the last panel is computed whole, so they are narrow
        usual, columns = typical(columns), 2 * tiles.lanes(machine, product.a.dtype)
        waste = max(columns / usual, 1)
    lanes, most = tiles.lanes(machine, product.a.dtype), 3 if machine.vector_registers <= 16 else 4
    needed = -(-columns // lanes)
    vectors, cycles = tiles.best_vectors(machine, rows, needed, _rows_apart(product), most)
    return vectors * lanes, waste * cycles * volume(sizes) / (rows * columns)


def _lies_along_depth(product: Product, x: Formula) -> bool:
    """And not along the columns too, as sliding windows do."""
    if x.access is None or any(map(is_backward, x.access.strides)):
        return False
    return x.access.strides[product.depth[-1]] == 1 != x.access.strides[product.columns[-1]]


def _time(machine: Machine, product: Product) -> float:
    """Estimated cycles, copies included."""
    return min(_along_columns(machine, product), _along_depth(machine, product)[1])


def _copying(product: Product, x: Formula, axis: int) -> float:
    """Work on weights is free, being done at load."""
    each = 0.3 if x.is_contiguous(axis) else 1.0
    return 0 if product.is_fixed(x) else product.size_of(x) * each


def _along_columns(machine: Machine, product: Product) -> float:
    time = _shape_of_tile(machine, product)[1]
    if _packs_b(machine, product):
        packing = _copying(product, product.b, product.columns[-1])
        within = product.size_of(product.b) * 0.4 if _can_pack_as_it_goes(product) else packing
        time += min(packing, within)
    if product.a.access is None or _copies_a(product):
        time += _copying(product, product.a, product.depth[-1])
    elif _jumps(product):
        time += product.size_of(product.a) * (0.3 if _is_transposed(product) else 1.5)
    return time


def _along_depth(machine: Machine, product: Product) -> tuple[int, float]:
    """The columns of a tile of inner products, and the cycles. 0 if it cannot be."""
    sizes, lanes = product.sizes, tiles.lanes(machine, product.a.dtype)
    columns, line = sizes[product.columns[-1]], product.span(product.depth[-1:])
    of_a, of_b = (set(product.distinct(x)) for x in (product.a, product.b))
    varies = product.depth[-1] in of_a & of_b and product.columns[-1] in of_b
    if is_open(columns) or line < 2 * lanes or not varies:
        return 0, math.inf
    rows = product.span(product.rows[-1:])
    lines, cycles = tiles.best_vectors(machine, rows, columns, _rows_apart(product), 5)
    steps = product.span(product.depth[:-1]) * -(-line // lanes)
    results = product.span(product.batch + product.rows + product.columns)
    # Unless the first-level cache holds one of the two, the loads wait for the second.
    smaller = min(map(product.size_of, (product.a, product.b))) // product.span(product.batch)
    slower = 1.1 if smaller * product.a.dtype.itemsize <= machine.l1_bytes else 1.4
    time = results * (slower * cycles / (rows * columns) * steps + ACROSS_LANES)
    for x in (product.a, product.b):
        time += 0 if _lies_along_depth(product, x) else _copying(product, x, product.depth[-1])
    return lines, time
