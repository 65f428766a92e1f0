"""The panels into which a product copies its b, one band of rows after another."""

from collections.abc import Iterator
from dataclasses import replace

from fusery_compiler.backends.cpu.nests import Loop, Nest, nest_of
from fusery_compiler.ir.estimates import (
    growth,
)
from fusery_compiler.ir.kernel import Access, Buffer, Stage, load
from fusery_compiler.ir.layout import Layout
from fusery_compiler.ir.product import into_panels


class Panels:
    """One band of one block's columns of b."""

    def __init__(self, b: Access, depth: Loop, columns: Loop, band: int, width: int) -> None:
        self.b, self.depth, self.columns = b, depth, columns
        self.layout = Layout(width, band, b.buffer.dtype)
        self.buffer = Buffer(self.layout.size(columns.size), self.layout.dtype)

    def factor(self, rank: int) -> Access:
        """How a stage with that many axes reads it."""
        strides = {self.depth.axis: self.layout.width, self.columns.axis: self.layout.depth}
        return Access(self.buffer, 0, tuple(strides.get(axis, 0) for axis in range(rank)))

    def copies(self, rows: int) -> Iterator[Nest]:
        """Fill its first rows. Their loads count from where the band starts in b."""
        source = Access(self.b.buffer, 0, (self.columns.stride(self.b), self.depth.stride(self.b)))
        target = Access(self.buffer, 0, (1, self.layout.width))
        copy = Stage("map", (self.columns.size, rows), load(source), target)
        for stage in into_panels(copy, self.layout):
            nest = nest_of(stage, stage.sizes)
            in_order = sorted(
                nest.outer,
                key=lambda loop: [growth(loop.stride(a)) for a in stage.reads],
                reverse=True,
            )
            yield replace(nest, outer=tuple(in_order))
