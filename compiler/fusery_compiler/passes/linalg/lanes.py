"""How the algorithms see a stack of matrices, and the steps that they share.

Every array has the stack as its last axis, the *lanes*, so that small matrices fill vectors. Large
ones come one at a time, in a single lane, and are worked in blocks so that products do most of it.
What is finished is masked where a step is small, and left out of a `window` where it is large.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from fusery.graph import Node, control, ops
from fusery.graph.node import Operand
from fusery.graph.primitives import Input, SetSlice, Slice
from fusery.graph.spec import FLOAT64, Spec
from fusery.sizes import largest

SMALL = 32  # rows of a matrix that is worked on whole
BLOCK = 16  # rows of a block of a larger one
Algorithm: TypeAlias = Callable[..., Sequence[Node]]


def for_stack(function: Algorithm, rank: int, *stacks: Node) -> list[Node]:
    """`function` of arrays whose first `rank` axes are the stack, as they are of its results."""
    shape = stacks[0].shape[:rank]
    count = math.prod(shape)
    flat = [ops.reshape(x, (count, *x.shape[rank:])) for x in stacks]
    if count == 1 or all(largest(math.prod(x.shape[1:])) <= SMALL**2 for x in flat):
        results = function(*(ops.move_axis(x, 0, -1) for x in flat))
        results = [ops.move_axis(x, -1, 0) for x in results]
    else:
        results = _one_at_a_time(function, flat)
    return [ops.reshape(x, (*shape, *x.shape[1:])) for x in results]


def _one_at_a_time(function: Algorithm, stacks: list[Node]) -> list[Node]:
    count = stacks[0].shape[0]
    samples = function(*(Input("", Spec((*x.shape[1:], 1), x.dtype))() for x in stacks))

    def step(i: Node, *results: Node) -> list[Node]:
        made = function(*(ops.reshape(at(x, i), (*x.shape[1:], 1)) for x in stacks))
        return [put(x, i, ops.reshape(y, x.shape[1:])) for x, y in zip(results, made)]

    return repeat(count, step, *(ops.full((count, *x.shape[:-1]), 0, x.dtype) for x in samples))


def repeat(count: Operand, step: Callable[..., Sequence[Node]], *state: Node) -> list[Node]:
    """`state = step(index, *state)`, so many times."""
    return control.loop(lambda *given: [True, *step(*given)], state, count)


def at(x: Node, index: Node) -> Node:
    return ops.gather(x, index)


def put(x: Node, index: Node, value: Node) -> Node:
    return ops.scatter("set", x, value, index)


def rows_at(x: Node, index: Node) -> Node:
    """`x[index]` for a matrix, with a list of rows for each lane."""
    if index.shape[1] == 1:
        return at(x, ops.reshape(index, index.shape[:1]))
    return ops.move_axis(ops.gather(ops.move_axis(x, 2, 1), index, ops.iota(index.shape, 1)), 1, 2)


def numbered(x: Node, relation: str, index: Operand) -> Node:
    """Whether the number of each of x's rows has this relation to an index."""
    return ops.compare(relation, ops.iota((x.shape[0], *(1,) * (x.ndim - 1)), 0), index)


def element(x: Node, index: Operand) -> Node:
    """`x[index]` for a vector, with an index for each lane or for all. Beyond its ends it is 0."""
    return total(ops.select(numbered(x, "eq", index), x, 0))


def total(x: Node, axis: int = 0) -> Node:
    return ops.reduce("add", x, [axis])


def magnitude(x: Node) -> Node:
    return ops.unary("abs", x)


def unless_zero(x: Node) -> Node:
    """x as a divisor."""
    return ops.select(ops.compare("eq", x, 0), 1, x)


def column(x: Node) -> Node:
    """A vector as a matrix. As it is, it broadcasts as a row."""
    return ops.reshape(x, (x.shape[0], 1, x.shape[1]))


def transposed(x: Node) -> Node:
    return ops.transpose(x, (1, 0, 2))


def triangle(x: Node, relation: str) -> Node:
    """Whether the row's number has this relation to the column's."""
    return numbered(x, relation, ops.iota((x.shape[1], 1), 0))


def identity(rows: int, columns: int, lanes: int) -> Node:
    blank = zeros(rows, columns, lanes)
    return ops.select(triangle(blank, "eq"), 1, blank)


def zeros(*shape: int) -> Node:
    return ops.full(shape, 0, FLOAT64)


def product(a: Node, b: Node) -> Node:
    return ops.move_axis(ops.matmul(ops.move_axis(a, 2, 0), ops.move_axis(b, 2, 0)), 0, 2)


def padded(x: Node, axis: int = 0, value: float = 0) -> Node:
    """x, with whole blocks along an axis."""
    after = [-size % BLOCK if i == axis else 0 for i, size in enumerate(x.shape)]
    return ops.pad(x, [0] * x.ndim, after, value)


def in_blocks(x: Node, value: float = 0) -> Node:
    """x, with a first axis that counts the blocks of its rows."""
    whole = padded(x, 0, value)
    return ops.reshape(whole, (whole.shape[0] // BLOCK, BLOCK, *x.shape[1:]))


def joined(blocks: Node, rows: int | None = None) -> Node:
    whole = ops.reshape(blocks, (blocks.shape[0] * blocks.shape[1], *blocks.shape[2:]))
    return ops.slice_axis(whole, 0, 0, rows)


def as_size(index: Node, count: int) -> int:
    """The index of a loop of `count` steps, to slice by."""
    return ops.define_size(index, count - 1)


def window(x: Node, starts: Sequence[int], sizes: Sequence[int] = ()) -> Node:
    """A part that is known to fit. On further axes it starts at 0, and reaches the end."""
    starts = _from_corner(x, starts)
    rest = (extent - start for extent, start in zip(x.shape, starts))
    return Slice(starts, (*sizes, *[*rest][len(sizes) :]), (1,) * x.ndim)(x)


def with_window(x: Node, starts: Sequence[int], part: Node) -> Node:
    part = ops.reshape(part, (1,) * (x.ndim - part.ndim) + part.shape)
    return SetSlice(_from_corner(x, starts), (1,) * x.ndim)(x, part)


def _from_corner(x: Node, starts: Sequence[int]) -> tuple[int, ...]:
    return *starts, *(0,) * (x.ndim - len(starts))


def first_row(x: Node) -> Node:
    return ops.reshape(window(x, [], [1]), x.shape[1:])


def advanced(x: Node, index: Node, own: Node, later: Node) -> Node:
    """x, with `own` as the row or block at an index, and those after it from `later`."""
    rest = ops.select(numbered(x, "eq", index), own, x)
    return ops.select(numbered(x, "gt", index), ops.reshape(later, x.shape), rest)
