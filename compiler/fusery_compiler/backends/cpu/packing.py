"""The panels into which a product copies its b, one band of rows after another."""

from collections.abc import Iterator
from dataclasses import replace

from fusery.graph import ops
from fusery_compiler.backends.cpu.nests import Loop, Nest, nest_of
from fusery_compiler.ir.kernel import Access, Buffer, Stage, load


class Panels:
    """A buffer of [panel, row in the band, column in the panel], for one block's columns."""

    def __init__(self, b: Access, depth: Loop, columns: Loop, band: int, width: int) -> None:
        self.b, self.depth, self.columns, self.band, self.width = b, depth, columns, band, width
        self.buffer = Buffer(-(-columns.size // width) * band * width, b.buffer.dtype)

    def factor(self, rank: int) -> Access:
        """How a stage with that many axes reads it."""
        strides = {self.depth.axis: self.width, self.columns.axis: self.band}
        return Access(self.buffer, 0, tuple(strides.get(axis, 0) for axis in range(rank)))

    def copies(self, rows: int) -> Iterator[Nest]:
        """Fill its first rows. Their loads count from where the band starts in b."""
        down, across, width = self.depth.stride(self.b), self.columns.stride(self.b), self.width
        whole, rest = divmod(self.columns.size, width)
        source = Access(self.b.buffer, 0, (width * across, down, across))
        target = Access(self.buffer, 0, (self.band * width, width, 1))
        copy = Stage("map", (whole, rows, width), load(source), target)
        last = copy.narrowed(0, whole, 1)
        zeros = replace(last, body=ops.constant(0, self.buffer.dtype))
        for stage in [copy] * (whole > 0) + [zeros, last.narrowed(2, 0, rest)] * (rest > 0):
            nest = nest_of(stage, stage.sizes)
            in_order = sorted(nest.outer, key=lambda loop: -loop.stride(source))
            yield replace(nest, outer=tuple(in_order))
