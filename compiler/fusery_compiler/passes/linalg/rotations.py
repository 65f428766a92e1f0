"""Plane rotations, and applying many sweeps of them to the rows of a matrix."""

from functools import partial
from typing import NamedTuple

from fusery.graph import Node, ops
from fusery_compiler.passes.linalg import lanes
from fusery_compiler.passes.linalg.lanes import at, repeat

STRIP = 64  # columns


class Rotation(NamedTuple):
    cosine: Node
    sine: Node

    def __call__(self, x: Node, y: Node) -> tuple[Node, Node]:
        return self.cosine * x + self.sine * y, self.cosine * y - self.sine * x


def clearing(x: Node, y: Node) -> tuple[Rotation, Node]:
    """The rotation that makes y 0, and what x becomes."""
    square = x * x + y * y
    is_clear = ops.compare("eq", y, 0) | ops.compare("lt", square, 1e-290)
    length = ops.unary("sqrt", square)
    rotation = Rotation(ops.select(is_clear, 1, x / length), ops.select(is_clear, 0, y / length))
    return rotation, ops.select(is_clear, x, length)


def in_strips(x: Node) -> Node:
    """With a first axis for strips of columns, each of which stays in the cache as it is turned."""
    rows, columns, count = x.shape
    strips = -(-columns // STRIP)
    width = columns if columns <= lanes.SMALL else -(-columns // (8 * strips)) * 8
    whole = ops.pad(x, [0, 0], [strips * width - columns, 0])
    return ops.move_axis(ops.reshape(whole, (rows, strips, width, count)), 1, 0)


def from_strips(x: Node, columns: int) -> Node:
    strips, rows, width, count = x.shape
    whole = ops.reshape(ops.move_axis(x, 0, 1), (rows, strips * width, count))
    return ops.slice_axis(whole, 1, 0, columns)


def turned(strips: Node, count: Node, starts: Node, ends: Node, rotations: Rotation) -> Node:
    """After `count` sweeps. From its start to its end, sweep k turns rows i and i + 1 by [k, i]."""

    def sweep(strip: Node, k: Node, x: Node) -> list[Node]:
        start, end = at(starts, k), at(ends, k)

        def step(index: Node, row: Node, x: Node) -> list[Node]:
            i = start + index
            rotation = Rotation(*(ops.gather(each, k, i) for each in rotations))
            done, row = rotation(row, ops.gather(x, strip, i + 1))
            return [row, ops.scatter("set", x, done, strip, i)]

        row, x = repeat(end - start, step, ops.gather(x, strip, start), x)
        return [ops.scatter("set", x, row, strip, end)]

    return repeat(
        strips.shape[0], lambda strip, x: repeat(count, partial(sweep, strip), x), strips
    )[0]
