"""Kernels that start with a product: a block computes one tile, and its epilogue from registers.

Rows, columns and depth may each be several axes of the stage, which is all that a convolution needs.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusery_compiler import elementwise
from fusery_compiler.gpu import grids
from fusery_compiler.gpu.cores import Core, RegisterCore, TensorCore, Tile
from fusery_compiler.gpu.hardware import BUSY_BLOCKS, THREADS, Gpu, power_of_two, steps
from fusery_compiler.gpu.lanes import (
    Point,
    aligned_lanes,
    copy,
    emit_lanes,
    fill,
    generic,
    give,
    stage_lanes,
)
from fusery_compiler.gpu.thread import Index, Thread
from fusery_compiler.kernel import Access, Kernel, Stage

MOST_LANES = 8


@dataclass(frozen=True)
class _Axes:
    """Some axes of a stage, counted as one."""

    stage: Stage
    axes: Sequence[int]

    @property
    def size(self) -> int:
        return math.prod(self.stage.sizes[axis] for axis in self.axes)

    def digits(self, index: Index) -> dict[int, Index]:
        return dict(zip(self.axes, index.digits([self.stage.sizes[axis] for axis in self.axes])))

    def is_contiguous(self, access: Access) -> bool:
        return bool(self.axes) and access.strides[self.axes[-1]] == 1

    def lanes(self, access: Access, most: int) -> int:
        if not self.is_contiguous(access):
            return 1
        return aligned_lanes([access], self.axes[-1], self.stage.sizes[self.axes[-1]], most)


def _point(thread: Thread, stage: Stage, indices: Mapping[int, Index]) -> Point:
    return Point(thread, [indices.get(axis, thread.zero) for axis in range(len(stage.sizes))])


class Products:
    """The payload of a kernel, for the choices of schedules/products.mlir."""

    script = "products"

    def __init__(self, kernel: Kernel, choices: Mapping[str, int], gpu: Gpu) -> None:
        self._kernel, stage = kernel, kernel.stages[0]
        a, b = stage.factors
        if stage.column_axis is not None and not b.strides[stage.column_axis]:
            a, b = b, a  # neighbouring threads take neighbouring columns, and should store so too
        self._factors = a, b
        axes = sorted(stage.parallel_axes, key=lambda axis: -stage.target.strides[axis])
        self._rows = _Axes(stage, [i for i in axes if not b.strides[i]])
        self._columns = _Axes(stage, [i for i in axes if b.strides[i] and not a.strides[i]])
        self._batch = _Axes(stage, [i for i in axes if b.strides[i] and a.strides[i]])
        self._depth = _Axes(stage, stage.serial_axes)
        suited = gpu.tensor_cores and TensorCore.takes(a.buffer.dtype, b.buffer.dtype)
        self._core: type[Core] = TensorCore if suited else RegisterCore
        sides = self._core.sides(stage.body.dtype)
        rows, columns = self._default_sides(sides)
        rows = min(max(choices.get("tile_rows", rows), sides[0]), sides[-1])
        columns = min(max(choices.get("tile_columns", columns), sides[0]), sides[-1])
        self._tile = Tile(rows, columns, self._core.depth(rows, columns), stage.body.dtype)
        self.choices = {"tile_rows": rows, "tile_columns": columns}
        self.choices["unroll"] = choices.get("unroll", 16)
        self._counts = self._tile_counts(rows, columns)
        self.blocks = math.prod(self._counts)

    def _tile_counts(self, rows: int, columns: int) -> list[int]:
        return [self._batch.size, steps(self._rows.size, rows), steps(self._columns.size, columns)]

    def _default_sides(self, sides: Sequence[int]) -> tuple[int, int]:
        """The largest tile that leaves enough blocks to fill a GPU."""
        rows, columns = (
            min(max(power_of_two(axes.size), sides[0]), sides[-1])
            for axes in (self._rows, self._columns)
        )
        while max(rows, columns) > 32 and math.prod(self._tile_counts(rows, columns)) < BUSY_BLOCKS:
            rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
        return rows, columns

    def emit(self, thread: Thread) -> None:
        tile, core = self._tile, self._core(thread, self._tile)
        batch, row, column = thread.block.digits(self._counts)
        row, column, fixed = row * tile.rows, column * tile.columns, self._batch.digits(batch)
        sides = (self._rows, row, tile.rows), (self._columns, column, tile.columns)
        a, b = (
            _Feed(core, access, fixed, self._depth, *side)
            for access, side in zip(self._factors, sides)
        )
        # Each step's operands are fetched into registers while the step before is multiplied.
        count = steps(self._depth.size, tile.depth)
        a.fetch(thread.zero)
        b.fetch(thread.zero)
        with thread.loop(count) as step:
            a.share()
            b.share()
            thread.barrier()
            with thread.when(step + 1 < count):
                a.fetch((step + 1) * tile.depth)
                b.fetch((step + 1) * tile.depth)
            core.multiply(a.panel, b.panel)
            thread.barrier()
        self._finish(core, fixed, row, column)

    def _finish(self, core: Core, fixed: dict[int, Index], row: Index, column: Index) -> None:
        """Run the other stages, which are maps, on each run of columns that a thread holds."""
        thread, kernel = core.thread, self._kernel
        rank, axis = len(kernel.grid), (self._columns.axes or [0])[-1]
        lanes = self._columns.lanes(kernel.stages[0].target, core.run)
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
                point = _point(thread, product, indices)
                sums = core.sums.lanes(piece * lanes, lanes)
                copy(thread.emit, sums, point.view(product.target, lanes))
                for stage in maps:
                    emit_lanes(point, stage, rank, lanes, point.view(stage.target, lanes))


class _Feed:
    """Brings one operand's part of each step from global memory, by registers, to shared memory."""

    def __init__(
        self,
        core: Core,
        access: Access,
        fixed: dict[int, Index],
        depth: _Axes,
        side: _Axes,
        first: Index,
        length: int,
    ) -> None:
        self._core, self._access, self._fixed = core, access, fixed
        self._depth, self._side, self._first = depth, side, first
        self._deep = depth.is_contiguous(access) or not side.is_contiguous(access)
        self._lanes = (depth if self._deep else side).lanes(access, MOST_LANES)
        self._length = length
        self._pieces = length * core.tile.depth // self._lanes
        self._turns = steps(self._pieces, THREADS)
        element = elementwise.storage_type(access.buffer.dtype)
        self._held = core.thread.allocate(self._turns * self._lanes, element, "private")
        self.panel = core.panel(length, access.buffer.dtype, self._deep)

    def _piece(self, turn: Index) -> tuple[Index, Index]:
        """Where a turn's lanes start along the side and the depth. Neighbours read side by side."""
        start = (turn * THREADS + self._core.thread.id) * self._lanes
        if self._deep:
            along, down = start.digits([self._length, self._core.tile.depth])
        else:
            down, along = start.digits([self._core.tile.depth, self._length])
        return along, down

    def fetch(self, start: Index) -> None:
        thread, lanes, depth = self._core.thread, self._lanes, self._depth
        works = thread.id < self._pieces if self._pieces < THREADS else None
        with thread.loop(self._turns, unroll=self._turns) as turn:
            along, down = self._piece(turn)
            # Past the last row, any row will do. Past the depth, only zeros add nothing.
            along = (self._first + along).at_most(self._side.size - (1 if self._deep else lanes))
            down, held = start + down, self._held.lanes(turn * lanes, lanes)
            zero = "0.0" if held.element.startswith("f") else "0"
            fill(thread.emit, held, thread.emit.constant(zero, held.element))
            inside = down < depth.size if depth.size % self._core.tile.depth else None
            with thread.when(works, inside):
                indices = self._fixed | self._side.digits(along) | depth.digits(down)
                point = _point(thread, depth.stage, indices)
                copy(thread.emit, point.view(self._access, lanes), held)

    def share(self) -> None:
        thread, lanes, panel = self._core.thread, self._lanes, self.panel
        works = thread.id < self._pieces if self._pieces < THREADS else None
        with thread.when(works), thread.loop(self._turns, unroll=self._turns) as turn:
            stride = panel.depth_stride if self._deep else panel.side_stride
            shared = panel.memory.lanes(panel.address(*self._piece(turn)), lanes, stride)
            with generic(thread.emit, [self._held.lanes(turn * lanes, lanes), shared]) as (raw, _):
                give(thread.emit, self._core.converted(raw, self._access.buffer.dtype))
