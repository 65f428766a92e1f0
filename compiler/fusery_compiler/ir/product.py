"""A matrix product before it is a stage, and the ways in which a back end may want its operands."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from fusery.graph import ops
from fusery.graph.spec import Shape
from fusery_compiler.ir.estimates import (
    volume,
)
from fusery_compiler.ir.formulas import Formula
from fusery_compiler.ir.kernel import Stage, extent, loads
from fusery_compiler.ir.layout import Layout


@dataclass(frozen=True)
class Product:
    """Both operands over the same axes: those of the batch, then rows, columns and depth."""

    a: Formula
    b: Formula
    batch: list[int]
    rows: list[int]
    columns: list[int]
    depth: list[int]
    is_fixed: Callable[[Formula], bool]  # whether an operand can be copied once, and ahead
    read_transposed: bool  # whether its user wants the rows as the last axis

    @property
    def sizes(self) -> Shape:
        return self.a.axes

    def describe(self) -> str:
        """Its sizes, as in "3136 x 576 @ 576 x 64 float32, b fixed"."""
        m, n, k = (extent(self.sizes, axes) for axes in (self.rows, self.columns, self.depth))
        batch = f"{extent(self.sizes, self.batch)} of " if self.batch else ""
        fixed = "".join(f", {x} fixed" for x in "ab" if self.is_fixed(getattr(self, x)))
        return f"{batch}{m} x {k} @ {k} x {n} {self.a.dtype}{fixed}"

    def swapped(self) -> "Product":
        """The transposed product."""
        return replace(self, a=self.b, b=self.a, rows=self.columns, columns=self.rows)

    def distinct(self, x: Formula) -> list[int]:
        """The axes along which an operand varies."""
        accesses = loads([x.body])
        return [i for i in range(len(self.sizes)) if any(a.strides[i] for a in accesses)]

    def size_of(self, x: Formula) -> int:
        return self.span(self.distinct(x))

    def span(self, axes: list[int]) -> int:
        """The typical size of these axes together."""
        return volume(self.sizes[axis] for axis in axes)


@dataclass(frozen=True)
class Arrangement:
    product: Product  # perhaps swapped, or with its operands in other types
    copy_a: bool = False  # into row-major order, though it could be read where it lies
    copy_b: bool = False
    panel: int = 0  # how many columns of b are read at a time, if they must be adjacent
    packing: Literal["before", "within"] | None = None  # when b is copied into such panels


def into_panels(copy: Stage, layout: Layout) -> Iterator[Stage]:
    """The stages that pack a matrix, given one that copies all its columns, the first axis, into
    the first panel."""
    whole, rest = divmod(copy.sizes[0], layout.width)
    if whole:
        panels = copy.split(0, layout.width)
        strides = (layout.panel_size, *panels.target.strides[1:])
        yield replace(panels, target=replace(panels.target, strides=strides))
    if rest:
        last = replace(copy, target=copy.target.moved(whole * layout.panel_size))
        yield replace(last, body=ops.constant(0, layout.dtype)).narrowed(0, 0, layout.width)
        yield replace(copy.narrowed(0, whole * layout.width, rest), target=last.target)
