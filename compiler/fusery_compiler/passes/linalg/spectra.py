"""Eigenvalues of symmetric matrices, and singular values, by QR sweeps with implicit shifts.

The matrix is first reduced to its diagonal `d` and one beside it, `e`. Here `e[i]` joins `d[i - 1]`
and `d[i]`, and both its ends are 0. A sweep chases a bulge down the last run in which no `e` is 0.
Where a lane has no bulge its rotations change nothing, so that all lanes can go together.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeAlias

import numpy as np

from fusery.errors import LinAlgError
from fusery.graph import Node, control, ops
from fusery.graph.primitives import ArgSort, Bitcast
from fusery.graph.primitives.linalg import TIE
from fusery.graph.spec import FLOAT64, INT64
from fusery_compiler.passes.linalg import lanes, reflections, rotations
from fusery_compiler.passes.linalg.lanes import at, column, element, magnitude, numbered, put
from fusery_compiler.passes.linalg.rotations import Rotation, clearing

_EPSILON = 2.0**-53
_NEGLIGIBLE = _EPSILON**2  # in a matrix whose largest element is about 1
_SWEEPS = 30  # for each value, at the most; two are usual
_AT_ONCE = 32  # sweeps whose rotations are applied to the vectors of a large matrix together


# From a rotation and d[i], e[i + 1], d[i + 1]: their new values, and each side's rotation.
Turn: TypeAlias = Callable[[Rotation, Node, Node, Node], tuple[list[Node], list[Rotation]]]
# From d and e: d as the sweep needs it, and the two diagonals whose eigenvalues give the shift.
Prepare: TypeAlias = Callable[[Node, Node], tuple[Node, Node, Node]]


def eigh(a: Node, vectors: bool) -> list[Node]:
    """The eigenvalues in ascending order, and if wanted the eigenvectors as columns."""
    a, scale, finite = _scaled(a)
    d, e, way = reflections.tridiagonal(a)
    d, *rows = _diagonalized(d, e, int(vectors), _as_they_are, _turn_symmetric, "Eigenvalues")
    order = ArgSort(0)(d)
    results = [_ordered(d, order) * scale]
    if vectors:
        found = way.undone(lanes.rows_at(rows[0], order))
        results.append(lanes.transposed(found * _signs(found)))
    return [ops.select(finite, x, np.nan) for x in results]


def _as_they_are(d: Node, e: Node) -> tuple[Node, Node, Node]:
    return d, d, e


def _turn_symmetric(
    rotation: Rotation, top: Node, beside: Node, bottom: Node
) -> tuple[list[Node], list[Rotation]]:
    (a, b), (c, d) = rotation(top, beside), rotation(beside, bottom)
    return [*rotation(a, c), rotation(b, d)[1]], [rotation]


def svd(a: Node, width: int) -> list[Node]:
    """The singular values in descending order and, unless `width` is 0, that much of U, and V."""
    m, n, _ = a.shape
    a, scale, finite = _scaled(a)
    d, e, left, right = reflections.bidiagonal(a)
    d, *rows = _diagonalized(d, e, 2 if width else 0, _squared, _turn_bidiagonal, "SVD")
    order = ArgSort(0)(-magnitude(d))
    d = _ordered(d, order)
    results = [magnitude(d) * scale]
    if width:
        v = right.undone(lanes.rows_at(rows[0], order))
        signs = _signs(v)
        u = lanes.rows_at(rows[1], order) * signs * column(_sign(d))
        u = ops.pad(u, [0, 0, 0], [width - n, m - n, 0])
        u = ops.select(numbered(u, "lt", n), u, lanes.identity(*u.shape))
        results += [lanes.transposed(left.undone(u)), lanes.transposed(v * signs)]
    return [ops.select(finite, x, np.nan) for x in results]


def _squared(d: Node, e: Node) -> tuple[Node, Node, Node]:
    """The diagonals of B'B. A 0 in d would stop the bulge, and something negligible does not."""
    before, after = _neighbours(e)
    joined = ops.compare("ne", before, 0) | ops.compare("ne", after, 0)
    d = ops.select(joined & ops.compare("lt", magnitude(d), _NEGLIGIBLE), _NEGLIGIBLE, d)
    return d, d * d + before * before, ops.pad(d * after, [1, 0], [0, 0])


def _turn_bidiagonal(
    right: Rotation, top: Node, beside: Node, bottom: Node
) -> tuple[list[Node], list[Rotation]]:
    top, beside = right(top, beside)
    left, top = clearing(top, right.sine * bottom)
    return [top, *left(beside, right.cosine * bottom)], [right, left]


def _diagonalized(
    d: Node, e: Node, sides: int, prepare: Prepare, turn: Turn, what: str
) -> list[Node]:
    """d once e is 0, and for so many sides the rows that their rotations make of the identity."""
    n, count = d.shape
    at_once = _AT_ONCE if n > lanes.SMALL else 1

    def sweep(
        k: Node, d: Node, e: Node, _: Node, starts: Node, ends: Node, *log: Node
    ) -> list[Node]:
        d, *shifting = prepare(d, e)
        start, end, d, e, *logged = _swept(d, e, shifting, turn, k, log)
        e = _deflated(d, e)
        return [_is_unfinished(e), d, e, k + 1, put(starts, k, start), put(ends, k, end), *logged]

    def sweeps(_: Node, d: Node, e: Node, *state: Node) -> list[Node]:
        d, e, *log = control.loop(sweep, [d, e, *state[sides:]], at_once)
        pairs = zip(state[:sides], log[3::2], log[4::2])
        turned = (
            rotations.turned(x, log[0], log[1], log[2], Rotation(*angles)) for x, *angles in pairs
        )
        return [_is_unfinished(e), d, e, *turned, *log]

    e = _deflated(d, ops.pad(e, [1, 0], [0, 0]))
    vectors = [rotations.in_strips(lanes.identity(n, n, count))] * sides
    # How many sweeps there were, where each started and ended, and each side's cosines and sines.
    log = [ops.constant(0, INT64), *[ops.full([at_once], 0, INT64)] * 2]
    log += [lanes.zeros(at_once, n, count)] * (2 * sides)
    most = _SWEEPS * n // at_once
    d, e, *state = control.loop(sweeps, [d, e, *vectors, *log], most, _is_unfinished(e))
    d = ops.ensure(d, ~_is_unfinished(e), LinAlgError, f"{what} did not converge")
    return [d, *(rotations.from_strips(x, n) for x in state[:sides])]


def _swept(
    d: Node, e: Node, shifting: Sequence[Node], turn: Turn, k: Node, log: Sequence[Node]
) -> list[Node]:
    """The sweep's first and last row, d, e, and the log with its rotations in row k."""
    places, is_joined = ops.iota(e.shape, 0), ops.compare("ne", e, 0)
    high = ops.reduce("max", ops.select(is_joined, places, 0), [0])
    low = ops.reduce("max", ops.select(~is_joined & numbered(e, "lt", high), places, 0), [0])
    diagonal, beside = shifting
    shift = _wilkinson(element(diagonal, high - 1), element(beside, high), element(diagonal, high))
    first_x, first_bulge = element(diagonal, low) - shift, element(beside, low + 1)
    start = ops.reduce("min", ops.select(ops.compare("gt", high, 0), low, d.shape[0]))

    def step(index: Node, bulge: Node, d: Node, e: Node, *log: Node) -> list[Node]:
        i = start + index
        is_first = ops.compare("eq", low, i)
        x, bulge = ops.select(is_first, first_x, at(e, i)), ops.select(is_first, first_bulge, bulge)
        rotation, x = clearing(x, bulge)
        (top, between, bottom), sides = turn(rotation, at(d, i), at(e, i + 1), at(d, i + 1))
        below = at(e, i + 2)
        return [
            sides[-1].sine * below,
            _written(d, i, top, bottom),
            _written(e, i, ops.select(is_first, 0, x), between, sides[-1].cosine * below),
            *(ops.scatter("set", y, part, k, i) for y, part in zip(log, chain(*sides))),
        ]

    end = ops.reduce("max", high)
    return [start, end, *lanes.repeat(end - start, step, lanes.zeros(d.shape[1]), d, e, *log)[1:]]


def _written(x: Node, first: Node, *rows: Node) -> Node:
    for offset, row in enumerate(rows):
        x = put(x, first + offset, row)
    return x


def _wilkinson(top: Node, beside: Node, bottom: Node) -> Node:
    """The eigenvalue of a symmetric 2 by 2 matrix that is nearer to its last element."""
    half, square = (top - bottom) * 0.5, beside * beside
    root = ops.binary("copysign", ops.unary("sqrt", half * half + square), half)
    return bottom - square / lanes.unless_zero(half + root)


def _deflated(d: Node, e: Node) -> Node:
    before, after = _neighbours(ops.pad(magnitude(d), [1, 0], [1, 0]))
    return ops.select(
        ops.compare("gt", magnitude(e), (before + after) * _EPSILON + _NEGLIGIBLE), e, 0
    )


def _neighbours(x: Node) -> tuple[Node, Node]:
    return ops.slice_axis(x, 0, 0, -1), ops.slice_axis(x, 0, 1, None)


def _is_unfinished(e: Node) -> Node:
    return ops.reduce("max", ops.compare("ne", e, 0))


def _scaled(a: Node) -> tuple[Node, Node, Node]:
    """a over a power of two near its largest element, that power, and whether a is finite."""
    size = ops.reduce("max", magnitude(a), [0, 1])
    finite = ops.compare("lt", size, np.inf)
    exponent = Bitcast(INT64)(ops.binary("max", size, 2.0**-1022)) & (0x7FF << 52)
    scale = Bitcast(FLOAT64)(exponent)
    return ops.select(finite, a / scale, 0), scale, finite


def _ordered(x: Node, order: Node) -> Node:
    return ops.gather(x, *ops.indices_along(order, 0))


def _sign(x: Node) -> Node:
    return ops.select(ops.compare("lt", x, 0), ops.full_like(x, -1), 1)


def _signs(rows: Node) -> Node:
    """The sign of the first largest element of each row."""
    size = magnitude(rows)
    is_largest = ops.compare("ge", size, ops.reduce("max", size, [1], keepdims=True) * TIE)
    places = ops.iota(rows.shape, 1)
    first = ops.reduce("min", ops.select(is_largest, places, rows.shape[1]), [1], keepdims=True)
    return column(_sign(lanes.total(ops.select(ops.compare("eq", places, first), rows, 0), 1)))
