"""How a product's right operand lies once it is packed."""

from dataclasses import dataclass

from fusery.graph.spec import DType


@dataclass(frozen=True)
class Layout:
    """A matrix as [panel, row, column in the panel], so that a tile reads it straight through.

    Zeros fill up the last panel. An access to it steps `width` for each row and `depth` for each
    column, which leads to the first column of every panel. The others follow that one.
    """

    width: int  # the columns of a panel
    depth: int  # its rows
    dtype: DType

    @property
    def panel_size(self) -> int:
        return self.depth * self.width

    def size(self, columns: int) -> int:
        """Open columns have a last panel even where they turn out to need none."""
        return (columns // self.width + bool(columns % self.width)) * self.panel_size
