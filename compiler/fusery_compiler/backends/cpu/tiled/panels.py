"""A product on one block: the loops over its bands, its panels and its tiles."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from fusery.graph.spec import INT64, Shape
from fusery.sizes import is_open, largest, maximum
from fusery_compiler.backends.cpu import epilogues, streaming
from fusery_compiler.backends.cpu.blocks import Blocking
from fusery_compiler.backends.cpu.entry import KernelModule
from fusery_compiler.backends.cpu.epilogues import Tiled
from fusery_compiler.backends.cpu.nests import (
    UNIT,
    Loop,
    Nest,
    goes_by_rows,
    nest_of,
    rows_of,
    runs_along_depth,
)
from fusery_compiler.backends.cpu.payload import Starts
from fusery_compiler.backends.cpu.prefetching import OPEN_ROWS, is_far
from fusery_compiler.backends.cpu.tiled import fetching, packing
from fusery_compiler.backends.cpu.tiled.code import Code, Place
from fusery_compiler.backends.cpu.tiled.inner import InnerProducts
from fusery_compiler.backends.cpu.tiled.outer import OuterProducts, Tile
from fusery_compiler.backends.elementwise.number import Number, where
from fusery_compiler.ir.emitter import Value
from fusery_compiler.ir.estimates import typical, volume
from fusery_compiler.ir.kernel import Access, Buffer, Stage, extent, load
from fusery_compiler.ir.layout import Layout

NEAR_BYTES = 64 * 1024  # rows and results that are no larger are not worth fetching
LEAD = 2048  # multiply-adds of vectors, by which a panel should be fetched before its turn
WORTH_FETCHING = 32  # multiply-adds of vectors in a row of a tile
WORTH_A_CALL = 32  # steps of a tile


class Turn(NamedTuple):
    """A block's place in the order of the blocks."""

    number: Value
    corner: list[Value]
    next_corner: list[Value]


class BlockProduct:
    """Tiles are `height` rows tall."""

    def __init__(
        self,
        module: KernelModule,
        code: Code,
        blocking: Blocking,
        part: Tiled,
        sizes: Shape,
        turn: Turn,
        height: int,
        unroll: int,
    ) -> None:
        self.module, self.code, self.emit, self.blocking = module, code, code.emit, blocking
        self.turn, self.height = turn, height
        self.stage = stage = part.product
        self.b, self.width = stage.factors[1], stage.panel
        self.nest = nest = nest_of(stage, sizes, epilogues.accesses(part.maps))
        self.rows, self.columns, *depth = nest.inner
        self.depth, *self.deeper = [loop for loop in depth if loop is not UNIT] or [UNIT]
        self.batches = [loop for loop in nest.outer if loop.stride(self.b)]
        self.more_rows = [loop for loop in nest.outer if not loop.stride(self.b)]
        self.band = min(blocking.band_of(stage), largest(self.depth.size))
        self.is_banded = self.band < largest(self.depth.size)
        self.kept = blocking.kept if stage.packs else None
        self.packs_each_panel = stage.packs and not self.kept
        self.as_read = self._with_copy() if stage.packs else stage
        self.by_rows = goes_by_rows(stage) and not (self.is_banded or self.packs_each_panel)
        self.tile = Tile(nest, self.width, unroll, part.maps, part.results)
        if typical(stage.depth) * self.width >= WORTH_FETCHING * code.lanes:
            far_a = is_far(blocking, stage.factors[0].buffer, NEAR_BYTES)
            self.tile = replace(
                self.tile,
                far_a=far_a and code.machine.fetches_rows_ahead,
                far_results=self._far_results(part),
                written=[*part.results, *(x.target for x in blocking.stages)],
                ahead=self._ahead(),
            )

    def run(self, starts: Starts) -> None:
        """`starts` has all the accesses of `tile`."""
        starts = {x: starts[x] for x in self.tile.accesses}
        if self.kept:
            starts[self.as_read.factors[1]] = self.emit.constant(0)
            self._keep(starts)
        with self.module.over(self.batches, starts) as starts, self._bands(starts) as starts:
            if self.by_rows:
                for height, row, at in self._tiles(starts):
                    for columns, first in self._panels():
                        here = self.module.moved(at, self.columns, first)
                        later = self._later(starts, first)
                        self._call(height, columns, here, later, row)
                return
            for columns, first in self._panels():
                later = self._later(starts, first)
                at = self.module.moved(starts, self.columns, first)
                if self.packs_each_panel:
                    at[self.as_read.factors[1]] = self.emit.constant(0)
                    self._pack(columns, self.steps, at)
                for height, row, here in self._tiles(at):
                    self._call(height, columns, here, later, row)

    @contextmanager
    def _bands(self, starts: Starts) -> Iterator[Starts]:
        """Sets `steps`, the depth of a band, and `top`, where it starts."""
        self.steps = self.depth
        if not self.is_banded:
            yield starts
            return
        with ExitStack() as stack:
            top = stack.enter_context(self.emit.loop(0, maximum(self.depth.size, 1), self.band))
            size = self.band
            if self.depth.size % self.band:
                size = stack.enter_context(self.module.up_to(self.band, self.depth.size, top))
            self.steps, self.top = self.depth._replace(size=size), self.code.integer(top)
            factors = {
                x: starts[x] for x in (*self.stage.factors, *self.as_read.factors) if x in starts
            }
            yield starts | self.module.moved(factors, self.depth, top)

    def _panels(self) -> Iterator[tuple[Loop, Value]]:
        """The columns of each, and the first of them, from within the loops that this opens."""
        emit, columns, width = self.emit, self.columns, self.width
        whole = columns.size // width * width if largest(columns.size) >= width else 0
        if whole:
            with emit.loop(0, whole, width) as first:
                yield columns._replace(size=width), first
        rest = columns.size - whole
        if is_open(rest):
            with (
                emit.loop(whole, columns.size, width) as first,
                self.module.up_to(width, columns.size, first) as rest,
            ):
                yield columns._replace(size=rest), first
        elif rest:
            yield columns._replace(size=rest), emit.constant(whole)

    def _tiles(self, starts: Starts) -> Iterator[tuple[int, Number, Starts]]:
        """The height of each, the rows that came before it, and where it starts."""
        code, before = self.code, self._earlier_blocks()
        with ExitStack() as loops:
            for loop in self.more_rows:
                index = loops.enter_context(self.emit.loop(0, loop.size))
                starts = self.module.moved(starts, loop, index)
                before = before * code.integer(loop.size) + code.integer(index)
            before *= code.integer(self.rows.size)
            for height, row in self.module.in_tiles(self.rows.size, self.height):
                yield height, before + code.integer(row), self.module.moved(starts, self.rows, row)

    def _keep(self, starts: Starts) -> None:
        """Pack the block's part of b, unless this thread's last block had the same."""
        code, part = self.code, self.code.integer(0)
        for axis, (first, size) in enumerate(zip(self.turn.corner, self.blocking.kernel.grid)):
            if self.b.strides[axis] or axis == self.columns.axis:
                part = part * code.integer(size) + code.integer(first)
        note = Place(self.emit, self.module.scratch, INT64) + 1
        with code.when(code.scalar(note) != part + 1):
            code.store(note, part + 1)
            for columns, first in self._panels():
                self._pack(columns, self.depth, self.module.moved(starts, self.columns, first))

    def _pack(self, columns: Loop, depth: Loop, starts: Starts) -> None:
        code, b, copy = self.code, self.b, self.as_read.factors[1]
        places = [code.place(self.module, x.buffer, starts[x]) for x in (b, copy)]
        sizes = [n for loop in (columns, depth) for n in (loop.size, loop.stride(b))]
        with code.function(self.module, places, [], sizes) as (body, places, _):
            packing.pack(body, b, depth, columns, self.width, *places)

    def _with_copy(self) -> Stage:
        """The product with panels in the scratch for its b."""
        stage, dtype = self.stage, self.b.buffer.dtype
        layout = Layout(self.width, self.depth.size if self.kept else self.band, dtype)
        buffer = self.kept or self.module.reserve(Buffer(layout.panel_size, dtype))
        strides = {self.columns.axis: layout.depth, self.depth.axis: layout.width}
        copy = Access(buffer, 0, tuple(strides.get(axis, 0) for axis in range(len(stage.sizes))))
        return replace(stage, body=load(stage.factors[0]) * load(copy), packs=False, layout=layout)

    def _call(
        self, height: int, columns: Loop, starts: Starts, later: Place | None, row: Number
    ) -> None:
        code = self.code
        inner = (self.rows._replace(size=height), columns, self.steps, *self.deeper)
        tile = replace(self.tile, nest=Nest(self.as_read, "product", (), inner))
        places = [code.place(self.module, x.buffer, starts[x]) for x in tile.accesses]
        places += [later] if later else []
        numbers = [row, self.top > 0, self._is_last_band()] if self.is_banded else [row]
        way = InnerProducts if runs_along_depth(self.stage) else OuterProducts
        inline = typical(self.stage.depth) < WORTH_A_CALL
        function = code.function(self.module, places, numbers, tile.sizes, inline)
        with function as (body, places, (row, *bands)):
            fetched = (places[-1], row) if later else None
            way(body, tile, dict(zip(tile.accesses, places)), fetched).run(*bands)

    def _is_last_band(self) -> Number:
        return self.top + self.band >= self.code.integer(self.depth.size)

    def _far_results(self, part: Tiled) -> list[Access]:
        """Those of the maps that follow the tile as passes, too, unless they go past the cache."""
        blocking = self.blocking
        passes = [each for each in blocking.stages if epilogues.is_alike(self.stage, each)]
        streamed = [each.target for each in streaming.stages(blocking)]
        return [
            x
            for x in dict.fromkeys([*part.results, *epilogues.accesses([*part.maps, *passes])])
            if self.columns.stride(x) == 1 and self.rows.stride(x) and x not in streamed
            if is_far(blocking, x.buffer, NEAR_BYTES) and not runs_along_depth(self.stage)
        ]

    def _sharing(self) -> tuple[int, int]:
        """How many blocks in a row read the same of b, and so fetch the next part between them,
        and how far away that lies."""
        blocking, count = self.blocking, 1
        if (
            self.is_banded or self.stage.packs
        ) and not self.kept:  # each of them goes through it afresh
            return 1, 0
        for axis in reversed(blocking.order):
            if blocking.counts[axis] != 1 and self.b.strides[axis]:
                return count, blocking.block[axis] * self.b.strides[axis]
            count *= blocking.counts[axis]
        return count, 0

    def _earlier_blocks(self) -> Number:
        count = self._sharing()[0]
        if count == 1 or is_open(count):
            return self.code.integer(0)
        return self.code.integer(self.turn.number).op("arith.remui", count)

    def _ahead(self) -> fetching.Panel | None:
        b, stage, blocking = self.b, self.stage, self.blocking
        count, beyond = self._sharing()
        if runs_along_depth(stage) and typical(rows_of(stage)) <= 2:  # hardware keeps up better
            return None
        if not is_far(blocking, b.buffer) or (
            not beyond and (self.by_rows or self.kept or count != 1)
        ):
            return None
        whole = blocking.block + stage.sizes[len(blocking.block) :]
        rows = count * extent(whole, [i for i in stage.parallel_axes if not b.strides[i]])
        rows = OPEN_ROWS if is_open(rows) else rows
        depth = self.band if self.is_banded else typical(self.depth.size)
        depth *= volume(loop.size for loop in self.deeper)
        down, across = self.depth.stride(b), self.columns.stride(b)
        if stage.layout or (across == 1 and down == self.width):
            return fetching.Panel(1, 0, depth * self.width, rows, depth)
        if self.deeper:
            return None
        if across == 1:
            return fetching.Panel(depth, down, self.width, rows, depth)
        return fetching.Panel(self.width, across, depth, rows, depth)

    def _later(self, starts: Starts, first: Value) -> Place | None:
        """The panel to fetch during the one at column `first` of the band that `starts` here."""
        code, b, ahead = self.code, self.b, self.tile.ahead
        if ahead is None:
            return None
        count, beyond = self._sharing()
        band, across = code.place(self.module, b.buffer, starts[b]), self.columns.stride(b)
        column = code.integer(first)
        if self.by_rows or self.kept or count != 1:
            return band + column * code.integer(across) + beyond
        onward = code.integer(0)
        for now, then, stride in zip(self.turn.corner, self.turn.next_corner, b.strides):
            onward += (code.integer(then) - code.integer(now)) * code.integer(stride)
        if self.is_banded:
            down = code.integer(self.depth.stride(b))
            onward = where(self._is_last_band(), onward - self.top * down, down * self.band)
        all_columns = code.integer((self.columns.size + self.width - 1) // self.width * self.width)
        each = ahead.rows * ahead.depth * self.width / code.lanes
        column += code.least(math.ceil(LEAD / each) * self.width, all_columns)
        wraps = column >= all_columns
        column = where(wraps, column - all_columns, column)
        return band + (column * code.integer(across) + where(wraps, onward, 0))
