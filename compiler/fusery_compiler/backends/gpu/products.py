"""Kernels that start with a product: a block computes one tile, and its epilogue from registers.

Rows, columns and depth may each be several axes, which is all that a convolution needs.
"""

import math
from collections.abc import Mapping, Sequence

from fusery_compiler.backends import elementwise, linalg
from fusery_compiler.backends.gpu import grids
from fusery_compiler.backends.gpu.cores import Core, RegisterCore, TensorCore, Tile
from fusery_compiler.backends.gpu.factors import Factor
from fusery_compiler.backends.gpu.hardware import BUSY_BLOCKS, Gpu, power_of_two, steps
from fusery_compiler.backends.gpu.lanes import emit_lanes, stage_lanes
from fusery_compiler.backends.gpu.operand_loads import (
    Axes,
    Operand,
    load_asynchronously,
    load_through_registers,
    point_at,
)
from fusery_compiler.backends.gpu.thread import Index, Thread
from fusery_compiler.ir.estimates import growth, typical
from fusery_compiler.ir.kernel import Kernel


class Products:
    """The payload of a kernel, for the choices of schedules/products.mlir."""

    script = "products"

    def __init__(self, kernel: Kernel, choices: Mapping[str, int], gpu: Gpu) -> None:
        self._kernel, stage = kernel, kernel.stages[0]
        a, b = Factor.pair(stage)
        if stage.column_axis is not None and not b.varies(stage.column_axis):
            a, b = b, a  # neighbouring threads take neighbouring columns, and should store so too
        self._factors = a, b
        axes = sorted(
            stage.parallel_axes, key=lambda i: growth(stage.target.strides[i]), reverse=True
        )
        self._rows = Axes(stage, [i for i in axes if not b.varies(i)])
        self._columns = Axes(stage, [i for i in axes if b.varies(i) and not a.varies(i)])
        self._batch = Axes(stage, [i for i in axes if b.varies(i) and a.varies(i)])
        self._sizes = [self._batch.size, self._rows.size, self._columns.size]
        self._depth = Axes(stage, stage.serial_axes)
        suited = gpu.tensor_cores and TensorCore.takes(a.value.dtype, b.value.dtype)
        self._core: type[Core] = TensorCore if suited else RegisterCore
        sides = self._core.sides(stage.body.dtype)
        rows, columns = self._default_sides(sides)
        rows, columns = choices.get("tile_rows", rows), choices.get("tile_columns", columns)
        dtype = stage.body.dtype
        self._tile = Tile(rows, columns, self._core.depth(rows, columns, dtype), dtype)
        self.choices = {"tile_rows": rows, "tile_columns": columns}
        self.choices["unroll"] = choices.get("unroll", 16)
        self.choices |= {"least_side": sides[0], "most_side": sides[-1]}
        self._counts = _tile_counts(self._sizes, rows, columns)
        self.blocks = math.prod(self._counts)

    def _default_sides(self, sides: Sequence[int]) -> tuple[int, int]:
        """The largest tile that leaves enough blocks to fill a GPU."""
        sizes = list(map(typical, self._sizes))
        rows, columns = (min(max(power_of_two(size), sides[0]), sides[-1]) for size in sizes[1:])
        while (
            max(rows, columns) > 32 and math.prod(_tile_counts(sizes, rows, columns)) < BUSY_BLOCKS
        ):
            rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
        return rows, columns

    def emit(self, thread: Thread, block: Index) -> None:
        tile, core = self._tile, self._core(thread, self._tile)
        batch, row, column = block.digits(self._counts)
        row, column, fixed = row * tile.rows, column * tile.columns, self._batch.digits(batch)
        sides = (self._rows, row, tile.rows), (self._columns, column, tile.columns)
        a, b = (
            Operand(thread, factor, fixed, self._depth, tile.depth, *side)
            for factor, side in zip(self._factors, sides)
        )
        count = steps(self._depth.size, tile.depth)
        if isinstance(core, TensorCore) and min(a.lanes, b.lanes) > 1:
            load_asynchronously(core, a, b, count)
        else:
            load_through_registers(core, a, b, count)
        self._finish(core, fixed, row, column)

    def _finish(self, core: Core, fixed: dict[int, Index], row: Index, column: Index) -> None:
        """Run the other stages, which are maps, on each run of columns that a thread holds."""
        thread, kernel = core.thread, self._kernel
        rank, axis = len(kernel.grid), (self._columns.axes or [0])[-1]
        lanes = self._columns.lanes([kernel.stages[0].target], core.run)
        for stage in kernel.stages[1:]:
            lanes = stage_lanes(stage, axis, lanes)
        kernel = grids.with_small_locals(grids.widened(kernel, axis, lanes))
        product, *maps = kernel.stages
        count = core.size // lanes
        with thread.loop(count, unroll=count) as piece:
            down, across = core.place(piece * lanes // core.run)
            down, across = row + down, column + across + piece * lanes % core.run
            inside = [
                index < axes.size if axes.size % side else None
                for index, axes, side in (
                    (down, self._rows, self._tile.rows),
                    (across, self._columns, self._tile.columns),
                )
            ]
            with thread.when(*inside):
                for buffer in filter(kernel.locals.__contains__, kernel.buffers):
                    element = elementwise.storage_type(buffer.dtype)
                    thread.memory[buffer] = thread.allocate(buffer.size, element, "private")
                indices = fixed | self._rows.digits(down) | self._columns.digits(across)
                indices[axis] //= lanes
                point = point_at(thread, product, indices)
                sums = core.sums.lanes(piece * lanes, lanes)
                linalg.copy(thread.emit, sums, point.view(product.target, lanes))
                for stage in maps:
                    emit_lanes(point, stage, rank, lanes, point.view(stage.target, lanes))


def _tile_counts(sizes: Sequence[int], rows: int, columns: int) -> list[int]:
    batch, height, width = sizes
    return [batch, steps(height, rows), steps(width, columns)]
