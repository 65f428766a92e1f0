"""Householder reflections: QR, and the reductions to two or three diagonals.

A reflection is `I - tau v v'`, with LAPACK's choice of signs. A matrix here is a list of the
vectors that are reflected, so a row holds a column of what the user gave.
"""

from collections.abc import Callable
from typing import NamedTuple

from fusery.graph import Node, ops
from fusery_compiler.passes.linalg import lanes
from fusery_compiler.passes.linalg.elimination import forward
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
    total,
    transposed,
    window,
    with_window,
    zeros,
)


class Reflections(NamedTuple):
    vectors: Node
    tau: Node

    def undone(self, x: Node) -> Node:
        """The vectors x, reflected by the last and so on to the first."""
        vectors, tau = (ops.flip(y, [0]) for y in self)
        one: Callable[..., Node] = _reflected
        if tau.shape[0] > lanes.SMALL:
            vectors, tau, one = in_blocks(vectors), in_blocks(tau), _reflected_by_block
        return repeat(tau.shape[0], lambda k, x: [one(x, at(vectors, k), at(tau, k))], x)[0]


def _reflection(x: Node, j: Node | int) -> tuple[Node, Node, Node]:
    """v and tau that clear a vector beyond its element j, and what that element becomes."""
    x = ops.select(numbered(x, "ge", j), x, 0)
    scale = lanes.unless_zero(ops.reduce("max", lanes.magnitude(x), [0]))
    head, tail = lanes.element(x, j) / scale, ops.select(numbered(x, "gt", j), x / scale, 0)
    squares = total(tail * tail)
    is_clear = ops.compare("eq", squares, 0)
    new = -ops.binary("copysign", ops.unary("sqrt", head * head + squares), head)
    v = ops.select(numbered(x, "eq", j), 1, tail / ops.select(is_clear, 1, head - new))
    return v, ops.select(is_clear, 0, (new - head) / new), ops.select(is_clear, head, new) * scale


def _reflected(x: Node, v: Node, tau: Node) -> Node:
    return x - column(total(x * v, 1) * tau) * v


def _reflected_by_block(x: Node, vectors: Node, tau: Node) -> Node:
    """All at once, as `I - V' T V`. The inverse of T is a triangle of `V V'`, around `1 / tau`."""
    vectors = ops.select(column(ops.compare("ne", tau, 0)), vectors, 0)
    across, (width, count) = transposed(vectors), tau.shape
    unit = lanes.identity(width, width, count)
    t = transposed(forward(product(vectors, across), 1 / lanes.unless_zero(tau), unit))
    return x - product(product(x, across), product(t, vectors))


def qr(a: Node) -> list[Node]:
    """LAPACK's form: each column with R down to the diagonal and v below it, and each tau."""
    n = a.shape[1]
    if n <= lanes.SMALL:
        return _triangularized(transposed(a), 0)

    def step(k: Node, blocks: Node, taus: Node) -> list[Node]:
        first = k * lanes.BLOCK
        panel, tau = _triangularized(at(blocks, k), first)
        later = _reflected_by_block(joined(blocks), vectors_in(panel, first), tau)
        return [advanced(blocks, k, panel, later), put(taus, k, tau)]

    blocks = in_blocks(transposed(a))
    results = repeat(blocks.shape[0], step, blocks, zeros(*blocks.shape[:2], a.shape[2]))
    return [joined(x, n) for x in results]


def _triangularized(columns: Node, first: Node | int) -> list[Node]:
    def step(j: Node, columns: Node, taus: Node) -> list[Node]:
        own = at(columns, j)
        v, tau, head = _reflection(own, j + first)
        done = advanced(own, j + first, head, v)
        return [advanced(columns, j, done, _reflected(columns, v, tau)), put(taus, j, tau)]

    return repeat(columns.shape[0], step, columns, zeros(columns.shape[0], columns.shape[2]))


def vectors_in(columns: Node, first: Node | int = 0) -> Node:
    """Each v of LAPACK's form, whose columns start with the number `first`."""
    places = ops.iota((columns.shape[1], 1), 0) - first
    rest = ops.cast(numbered(columns, "eq", places), columns.dtype)
    return ops.select(numbered(columns, "lt", places), columns, rest)


def tridiagonal(a: Node) -> tuple[Node, Node, Reflections]:
    """The diagonal of a symmetric matrix's form, what lies beside it, and the way there."""
    n, _, count = a.shape

    def step(index: Node, a: Node, vectors: Node, *found: Node) -> list[Node]:
        j = lanes.as_size(index, n)
        rest = window(a, [j, j])
        row = lanes.first_row(rest)
        v, tau, beside = _reflection(row, 1)
        image = total(rest * v, 1) * tau
        w = image - total(image * v) * tau * 0.5 * v
        return [
            with_window(a, [j, j], rest - (column(v) * w + column(w) * v)),
            with_window(vectors, [j, j], v),
            *(put(x, index, y) for x, y in zip(found, (lanes.first_row(row), beside, tau))),
        ]

    line = zeros(n, count)
    _, vectors, diagonal, beside, tau = repeat(n, step, a, zeros(*a.shape), line, line, line)
    return diagonal, beside, Reflections(vectors, tau)


def bidiagonal(a: Node) -> tuple[Node, Node, Reflections, Reflections]:
    """The same for a tall matrix, with the reflections from the left and from the right."""
    m, n, count = a.shape

    def step(index: Node, columns: Node, us: Node, vs: Node, *found: Node) -> list[Node]:
        """The first reflection is applied along with the second, which saves a pass."""
        j = lanes.as_size(index, n)
        rest = window(columns, [j, j])
        u, left, head = _reflection(lanes.first_row(rest), 0)
        along_u = total(rest * u, 1) * left
        v, right, beside = _reflection(lanes.first_row(transposed(rest)) - along_u, 1)
        along_v = (total(rest * column(v)) - total(along_u * v) * u) * right
        return [
            with_window(columns, [j, j], rest - column(along_u) * u - column(v) * along_v),
            with_window(us, [j, j], u),
            with_window(vs, [j, j], v),
            *(put(x, index, y) for x, y in zip(found, (head, beside, left, right))),
        ]

    blank = zeros(n, m, count), zeros(n, n, count), *[zeros(n, count)] * 4
    _, u, v, diagonal, beside, left, right = repeat(n, step, transposed(a), *blank)
    return diagonal, beside, Reflections(u, left), Reflections(v, right)
