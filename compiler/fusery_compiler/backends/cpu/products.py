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
from fusery_compiler.ir.kernel import Access, extent, runs
from fusery_compiler.ir.product import Arrangement, Product
from fusery_compiler.machines import Machine

CACHED_BYTES = 512 * 1024  # an operand this small can be reread for every block of rows
MANY_ROWS = 512  # beyond these, several blocks would each pack the same columns
PANEL_BYTES = 256  # adjacent rows of b that are no longer are as good as a panel
DEEP = 2048  # beyond this, the cache holds too few whole rows of a


def arrange(machine: Machine, product: Product) -> Arrangement:
    wide = accumulator(product.a.dtype)
    product = replace(product, a=product.a.cast(wide), b=product.b.cast(wide))
    if product.read_transposed:
        product = product.swapped()
    # The other way round, the result must be transposed, at about a cycle for each element.
    turning = product.span(product.batch + product.rows + product.columns)
    swaps = _time(machine, product.swapped()) + turning < _time(machine, product)
    if decide("swap", swaps, [False, True], product.describe):
        product = product.swapped()
    how = Arrangement(product, _copies_a(product), panel=_shape_of_tile(machine, product)[0])
    if _packs_b(machine, product):
        how = replace(how, packing="within" if _packs_as_it_goes(product) else "before")
    return _decided(machine, how)


def _decided(machine: Machine, how: Arrangement) -> Arrangement:
    """What the rules say, unless the schedule knows better."""
    product, about = how.product, how.product.describe
    lanes, columns = tiles.lanes(machine, product.b.dtype), product.sizes[product.columns[-1]]
    widths = range(lanes, min(largest(columns) + lanes, 4 * lanes + 1), lanes)
    packings = ["before"]
    if (b := product.b.access) and not (
        any(map(is_backward, b.strides)) or product.is_fixed(product.b)
    ):
        in_place = b.strides[product.columns[-1]] == 1 and not (is_open(columns) or columns % lanes)
        packings += ["within", "never"] if in_place else ["within"]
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
    return (stride % 512 == 0 and stride > 0 and columns >= 128) or _has_short_lines(product)


def _has_short_lines(product: Product) -> bool:
    """Whether a's rows come too few at a time to fill a tile, as the windows of a small image do,
    and there are enough columns to pay for putting them together."""
    access, sizes = product.a.access, product.sizes
    lines = runs(sizes, [access], product.rows) if access else []
    is_short = len(lines) > 1 and largest(extent(sizes, lines[-1])) <= 6
    return is_short and product.span(product.columns) >= 256


def _packs_b(machine: Machine, product: Product) -> bool:
    access, column = product.b.access, product.columns[-1]
    lanes = tiles.lanes(machine, product.b.dtype)
    if access is None or any(map(is_backward, access.strides)) or product.is_fixed(product.b):
        return True
    if (
        access.strides[column] != 1
        or is_open(product.sizes[column])
        or product.sizes[column] % lanes
    ):
        return True
    # In place, a panel is a line or two of each row. Rows a power of two apart share cache sets.
    stride = _depth_step(product, access)
    if stride == product.sizes[column] * product.b.dtype.itemsize <= PANEL_BYTES:
        return False
    taken = product.span(product.depth) * max(math.gcd(stride, 4096), 64)
    crowded = taken > 2 * machine.l1_bytes
    return crowded and product.span(product.rows) > tiles.FEW_ROWS


def _packs_as_it_goes(product: Product) -> bool:
    """Whether b changes with each call, and is too large for a packed copy to stay in the cache."""
    b, column = product.b.access, product.columns[-1]
    if b is None or any(map(is_backward, b.strides)) or product.is_fixed(product.b):
        return False
    rows, depth = product.span(product.rows), product.span(product.depth)
    if rows > MANY_ROWS and depth <= DEEP:
        return False
    return depth * product.span([column]) * b.buffer.dtype.itemsize > CACHED_BYTES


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
    depth = product.span(product.depth)
    panel, cycles = tiles.best_panel(machine, product.a.dtype, rows, columns, depth)
    return panel, waste * cycles * volume(sizes) / (rows * columns)


def _time(machine: Machine, product: Product) -> float:
    """Estimated cycles, copies included. Work on weights is free, being done at load."""

    def copying(x: Formula, axis: int) -> float:
        each = 0.3 if x.is_contiguous(axis) else 1.0
        return 0 if product.is_fixed(x) else product.size_of(x) * each

    time = _shape_of_tile(machine, product)[1]
    if _packs_b(machine, product):
        time += copying(product.b, product.columns[-1])
    if product.a.access is None or _copies_a(product):
        time += copying(product.a, product.depth[-1])
    elif _jumps(product):
        time += product.size_of(product.a) * 1.5
    return time
