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
    window,
    with_window,
)


def forward(lower: Node, diagonal: Node, b: Node) -> Node:
    """Solve a lower triangular system. Only what lies below the diagonal of `lower` is read."""
    strict = ops.select(lanes.triangle(lower, "gt"), lower, 0)
    if b.shape[0] <= lanes.SMALL:
        return _substituted(strict, diagonal, b)
    whole, sides = lanes.padded(lanes.padded(strict, 1)), in_blocks(b)
    diagonals = in_blocks(diagonal, 1)

    def step(k: Node, x: Node) -> list[Node]:
        done = lanes.as_size(k, x.shape[0]) * lanes.BLOCK
        rows = window(whole, [done], [lanes.BLOCK])
        rest = at(sides, k) - product(
            window(rows, [], [lanes.BLOCK, done]), window(joined(x), [], [done])
        )
        corner = window(rows, [0, done], [lanes.BLOCK] * 2)
        return [put(x, k, _substituted(corner, at(diagonals, k), rest))]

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
    if n <= lanes.SMALL:
        columns, order, places = _eliminated(transposed(a), places, 0, n)
    else:
        order = in_blocks(ops.full_like(places, 0))
        state = lanes.padded(transposed(a)), order, places
        columns, order, places = repeat(order.shape[0], _lu_block, *state)
        columns, order = window(columns, [], [n]), joined(order, n)
    return [lanes.rows_at(transposed(columns), order), order, places]


def _lu_block(k: Node, columns: Node, order: Node, places: Node) -> list[Node]:
    first, start = k * lanes.BLOCK, lanes.as_size(k, order.shape[0]) * lanes.BLOCK
    count = ops.binary("min", places.shape[0] - first, lanes.BLOCK)
    panel, pivots, places = _eliminated(
        window(columns, [start], [lanes.BLOCK]), places, first, count
    )
    columns = with_window(columns, [start], panel)
    lower = ops.select(numbered(panel, "lt", places - first), panel, 0)
    later = window(columns, [start + lanes.BLOCK])
    corner, beside = (lanes.rows_at(transposed(x), pivots) for x in (lower, later))
    upper = forward(corner, lanes.zeros(*pivots.shape) + 1, beside)
    later -= product(transposed(upper), lower)
    return [with_window(columns, [start + lanes.BLOCK], later), put(order, k, pivots), places]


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
    if n <= lanes.SMALL:
        return [transposed(_roots(transposed(a), n))]
    whole = lanes.padded(lanes.padded(transposed(a), 1))
    blocks = whole.shape[0] // lanes.BLOCK

    def step(k: Node, upper: Node) -> list[Node]:
        done = lanes.as_size(k, blocks) * lanes.BLOCK
        above = window(upper, [0, done], [done])
        known = product(window(transposed(above), [], [lanes.BLOCK]), above)
        rows = window(whole, [done, done], [lanes.BLOCK]) - known
        count = ops.binary("min", n - k * lanes.BLOCK, lanes.BLOCK)
        return [with_window(upper, [done, done], _roots(rows, count))]

    (upper,) = repeat(blocks, step, lanes.zeros(*whole.shape))
    return [transposed(window(upper, [], [n, n]))]


def _roots(rows: Node, count: Node | int) -> Node:
    """The first rows of the upper factor."""

    def step(j: Node, rows: Node) -> list[Node]:
        own = at(rows, j)
        square = at(own, j)
        root = ops.select(ops.compare("le", square, 0), 0, ops.unary("sqrt", square))
        row = advanced(lanes.zeros(*own.shape), j, root, own / root)
        return [advanced(rows, j, row, rows - column(window(row, [], rows.shape[:1])) * row)]

    return repeat(count, step, rows)[0]
