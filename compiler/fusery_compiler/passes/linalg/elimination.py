"""Triangular solves, and the LU and Cholesky factorisations."""

from fusery.graph import Node, ops
from fusery.graph.spec import INT64
from fusery_compiler.passes.linalg import lanes
from fusery_compiler.passes.linalg.lanes import (
    advanced,
    at,
    column,
    in_blocks,
    joined,
    numbered,
    product,
    put,
    repeat,
    transposed,
)


def forward(lower: Node, diagonal: Node, b: Node) -> Node:
    """Solve a lower triangular system. Only what lies below the diagonal of `lower` is read."""
    strict = ops.select(lanes.triangle(lower, "gt"), lower, 0)
    if b.shape[0] <= lanes.BLOCK:
        return _substituted(strict, diagonal, b)
    blocks, diagonals, sides = (
        in_blocks(lanes.padded(strict, 1)),
        in_blocks(diagonal, 1),
        in_blocks(b),
    )

    def step(k: Node, x: Node) -> list[Node]:
        rows = at(blocks, k)
        rest = at(sides, k) - product(rows, joined(x))
        return [put(x, k, _substituted(lanes.block_of_columns(rows, k), at(diagonals, k), rest))]

    return joined(repeat(sides.shape[0], step, lanes.zeros(*sides.shape))[0], b.shape[0])


def backward(upper: Node, diagonal: Node, b: Node) -> Node:
    """The same for an upper triangle."""
    x = forward(ops.flip(upper, [0, 1]), ops.flip(diagonal, [0]), ops.flip(b, [0]))
    return ops.flip(x, [0])


def _substituted(strict: Node, diagonal: Node, b: Node) -> Node:
    def step(i: Node, x: Node) -> list[Node]:
        known = lanes.total(column(at(strict, i)) * x)
        return [put(x, i, (at(b, i) - known) / at(diagonal, i))]

    return repeat(b.shape[0], step, lanes.zeros(*b.shape))[0]


def lu(a: Node) -> list[Node]:
    """L and U in one matrix, the order of a's rows in it, and the place of each in that order.

    Rows are not swapped as it goes: a row's place says whether it has been a pivot yet.
    """
    n, _, count = a.shape
    places = ops.full((n, count), n, INT64)
    if n <= lanes.BLOCK:
        columns, order, places = _eliminated(transposed(a), places, 0, n)
    else:
        blocks = in_blocks(transposed(a))
        order = ops.full((*blocks.shape[:2], count), 0, INT64)
        blocks, order, places = repeat(blocks.shape[0], _lu_block, blocks, order, places)
        columns, order = joined(blocks, n), joined(order, n)
    return [lanes.rows_at(transposed(columns), order), order, places]


def _lu_block(k: Node, blocks: Node, order: Node, places: Node) -> list[Node]:
    first = k * lanes.BLOCK
    count = ops.binary("min", places.shape[0] - first, lanes.BLOCK)
    panel, pivots, places = _eliminated(at(blocks, k), places, first, count)
    lower = ops.select(numbered(panel, "lt", places - first), panel, 0)
    columns = joined(blocks)
    corner, beside = (lanes.rows_at(transposed(x), pivots) for x in (lower, columns))
    upper = forward(corner, lanes.zeros(*pivots.shape) + 1, beside)
    later = columns - product(transposed(upper), lower)
    return [advanced(blocks, k, panel, later), put(order, k, pivots), places]


def _eliminated(columns: Node, places: Node, first: Node | int, count: Node | int) -> list[Node]:
    """Columns after `count` steps with partial pivoting, their pivots' rows, and the places."""
    width, n, stack = columns.shape

    def step(j: Node, columns: Node, pivots: Node, places: Node) -> list[Node]:
        own, free = at(columns, j), ops.compare("eq", places, n)
        best = ops.arg_reduce("max", ops.select(free, lanes.magnitude(own), -1), 0, keepdims=True)
        row = ops.reshape(lanes.rows_at(transposed(columns), best), (width, stack))
        is_pivot = numbered(own, "eq", best)
        factors = own / lanes.unless_zero(at(row, j))
        new = advanced(columns, j, factors, columns - column(row) * factors)
        return [
            ops.select(free & ~is_pivot, new, columns),
            put(pivots, j, ops.reshape(best, (stack,))),
            ops.select(is_pivot, j + first, places),
        ]

    return repeat(count, step, columns, ops.full((width, stack), 0, INT64), places)


def cholesky(a: Node) -> list[Node]:
    """The lower factor, which has a 0 on its diagonal if a is not positive definite."""
    n = a.shape[0]
    if n <= lanes.BLOCK:
        return [transposed(_roots(transposed(a), None))]
    blocks = in_blocks(lanes.padded(transposed(a), 1))

    def step(k: Node, upper: Node) -> list[Node]:
        above = joined(upper)
        known = product(transposed(lanes.block_of_columns(above, k)), above)
        count = ops.binary("min", n - k * lanes.BLOCK, lanes.BLOCK)
        return [put(upper, k, _roots(at(blocks, k) - known, (k, count)))]

    (upper,) = repeat(blocks.shape[0], step, lanes.zeros(*blocks.shape))
    return [ops.slice_axis(transposed(joined(upper, n)), 0, 0, n)]


def _roots(rows: Node, part: tuple[Node, Node] | None) -> Node:
    """All the rows of the upper factor, or a `part`: the number of a block, and its height."""

    def step(j: Node, rows: Node) -> list[Node]:
        own, place = at(rows, j), j + part[0] * lanes.BLOCK if part else j
        square = at(own, place)
        root = ops.select(ops.compare("le", square, 0), 0, ops.unary("sqrt", square))
        row = advanced(lanes.zeros(*own.shape), place, root, own / root)
        factors = at(in_blocks(row), part[0]) if part else row
        return [advanced(rows, j, row, rows - column(factors) * row)]

    return repeat(part[1] if part else rows.shape[0], step, rows)[0]
