"""Narrow products with few rows, which only wait for their weights: a warp sums each result.

Tiles would be mostly empty, and too few to keep the memory busy.
"""

from collections.abc import Mapping
from dataclasses import replace

from fusery.sizes import bounds, maximum, minimum
from fusery_compiler.backends.gpu import grids
from fusery_compiler.backends.gpu.factors import Factor
from fusery_compiler.backends.gpu.hardware import THREADS, Gpu, steps
from fusery_compiler.backends.gpu.products import Products
from fusery_compiler.backends.gpu.rowwise import RowWise
from fusery_compiler.backends.gpu.stages import ROW_THREADS
from fusery_compiler.backends.gpu.thread import Index, Thread
from fusery_compiler.ir.kernel import Kernel, extent

FEW = 8  # half of the smallest tile


def payload(
    kernel: Kernel, defaults: Mapping[str, int], choices: Mapping[str, int], gpu: Gpu
) -> "RowWise | Products | FewOrManyRows":
    """For a kernel that starts with a narrow product. `defaults` are for a `RowWise`."""
    least, most = bounds(extent(kernel.grid, _row_axes(kernel)))
    if most <= FEW:
        return _as_sums(kernel, {**defaults, **choices})
    tiles = Products(kernel, choices, gpu)
    return tiles if least > FEW else FewOrManyRows(kernel, _as_sums(kernel, defaults), tiles)


class FewOrManyRows:
    """Both forms in one kernel, between which each call's number of rows decides."""

    def __init__(self, kernel: Kernel, sums: RowWise, tiles: Products) -> None:
        self._sums, self._tiles = sums, tiles
        self.script, self.choices = tiles.script, tiles.choices
        rows = _row_axes(kernel)
        self._rows = extent(kernel.grid, rows)
        columns = extent(kernel.grid, [i for i in range(len(kernel.grid)) if i not in rows])
        teams = THREADS // sums.choices["team"]
        self.blocks = maximum(steps(minimum(self._rows, FEW) * columns, teams), tiles.blocks)

    def emit(self, thread: Thread, block: Index) -> None:
        rows = thread.index(self._rows)
        for form, suits in ((self._sums, rows < FEW + 1), (self._tiles, rows > FEW)):
            with thread.when(suits, block < form.blocks):
                form.emit(thread, block)


def _row_axes(kernel: Kernel) -> list[int]:
    _, weights = Factor.pair(kernel.stages[0])
    return [axis for axis in range(len(kernel.grid)) if not weights.varies(axis)]


def _as_sums(kernel: Kernel, choices: Mapping[str, int]) -> RowWise:
    """The rows go last, so that the warps which read the same weights are neighbours."""
    product, *maps = kernel.stages
    sums = replace(kernel, stages=(replace(product, kind="reduce"), *maps))
    return RowWise(grids.reordered(sums, _row_axes(kernel)), {"team": ROW_THREADS, **choices})
