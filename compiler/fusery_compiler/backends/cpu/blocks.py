"""Cut a kernel's grid into blocks that suit the caches, and its blocks into tasks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from fusery.graph.primitives import Select
from fusery.graph.spec import Shape
from fusery.sizes import is_open, largest, maximum, minimum
from fusery_compiler.backends.cpu import epilogues, narrow, tiles, windows
from fusery_compiler.backends.cpu.bundles import Bundle, bundled
from fusery_compiler.backends.cpu.epilogues import Tiled
from fusery_compiler.backends.cpu.nests import (
    Nest,
    goes_by_rows,
    nest_of,
    rows_of,
    runs_along_depth,
    streams_b,
    vectors_in_a_row,
)
from fusery_compiler.ir import memory
from fusery_compiler.ir.estimates import modest, typical
from fusery_compiler.ir.grids import within_block
from fusery_compiler.ir.kernel import Access, Buffer, Kernel, Stage, extent
from fusery_compiler.ir.layout import Layout
from fusery_compiler.ir.plan import ALIGNMENT
from fusery_compiler.machines import Machine

TASK_WORK = 40_000  # a few microseconds, which is worth handing to another thread
MOST_TASKS = 256  # unless each would be longer than this, which an interrupt has to wait for
LONGEST_TASK = 2**28
BAND = 256  # deep enough that loading and storing a tile's sums costs little
SMALL_B = 512 * 1024  # bytes, which every thread may as well read
EXTRA_PACKS = 3
ROOMY = 96
BUNDLED_LINE = 256


@dataclass(frozen=True)
class Blocking:
    """A kernel whose local buffers have shrunk to one block and have their place in the scratch."""

    kernel: Kernel
    block: Shape
    bands: dict[int, int]  # by the number of a product: the rows of b that it takes at once
    order: Shape  # the grid's axes, from the one that changes least often
    parts: tuple[Stage | Bundle | Tiled, ...]
    scratch: dict[Buffer, int]
    scratch_bytes: int
    kept: Buffer | None  # there too: the panels that a thread has packed, for its next blocks
    prefetches: bool = True
    streams: bool = False  # whether its large results go past the cache

    def band_of(self, product: Stage) -> int:
        number = [stage for stage in self.stages if stage.kind == "matmul"].index(product)
        return self.bands.get(number, largest(product.depth))

    @property
    def stages(self) -> list[Stage]:
        """Those that are in no bundle and no tile's epilogue."""
        parts = (part.product if isinstance(part, Tiled) else part for part in self.parts)
        return [part for part in parts if isinstance(part, Stage)]

    @property
    def counts(self) -> Shape:
        return tuple(
            (size + block - 1) // block for size, block in zip(self.kernel.grid, self.block)
        )

    @property
    def blocks_per_task(self) -> int:
        return -(-math.prod(self.counts) // self._tasks_wanted)

    @property
    def tasks(self) -> int:
        if self.kernel.dims:
            return minimum(self._tasks_wanted, math.prod(self.counts))
        return -(-math.prod(self.counts) // self.blocks_per_task)

    @property
    def _tasks_wanted(self) -> int:
        work = sum(math.prod(stage.sizes) * stage.step_work for stage in self.kernel.stages)
        usual = minimum(maximum(work // TASK_WORK, 1), MOST_TASKS)
        if largest(work) <= MOST_TASKS * LONGEST_TASK:
            return usual
        return maximum(usual, minimum(work // LONGEST_TASK, 2**20))


def blocking(
    kernel: Kernel, machine: Machine, block: Shape, bands: dict[int, int], vectorize: bool
) -> Blocking:
    sizes: dict[Buffer, int] = {}

    def shrunk(access: Access) -> Access:
        if access.buffer not in kernel.locals:
            return access
        squeeze = partial(within_block, local=access, grid=kernel.grid, block=block)
        sizes[access.buffer] = largest(squeeze(access.buffer.size)) * access.buffer.dtype.itemsize
        return Access(access.buffer, squeeze(access.offset), tuple(map(squeeze, access.strides)))

    def within(part: Stage | Bundle) -> Stage | Bundle:
        if isinstance(part, Stage):
            return part.reindexed(part.sizes, shrunk)
        return replace(part, stages=tuple(x.reindexed(x.sizes, shrunk) for x in part.stages))

    shrunken = [within(part) for part in (bundled(kernel) if vectorize else kernel.stages)]
    parts = tuple(epilogues.tiled(kernel, block, shrunken))
    used = [[*x.reads, x.target] if isinstance(x, Stage) else x.stored for x in parts]
    touched = [[access.buffer for access in accesses] for accesses in used]

    def can_replace(step: int, new: Buffer, old: Buffer) -> bool:
        stage = parts[step]
        # LLVM would turn a select over its own operand into a masked store, which is slow.
        if not isinstance(stage, Stage) or isinstance(stage.body.op, Select):
            return False
        return memory.stage_can_replace(stage, new, old)

    scratch, size = memory.lay_out(touched, sizes, can_replace)
    if kept := _kept_panels(kernel, machine, block):  # the pool's words come first
        start = ALIGNMENT + memory.aligned(kept.nbytes)
        scratch = {buffer: start + offset for buffer, offset in scratch.items()} | {kept: ALIGNMENT}
        size += start
    return Blocking(
        kernel,
        block,
        bands,
        default_order(kernel),
        parts,
        scratch,
        size,
        kept,
    )


def _kept_panels(kernel: Kernel, machine: Machine, block: Sequence[int]) -> Buffer | None:
    """All that a block needs of a b which it packs, if that stays in the cache."""
    stage, *others = kernel.stages
    if not stage.packs or any(other.packs for other in others):
        return None
    b, sizes = stage.factors[1], (*block, *stage.sizes[len(block) :])
    axes = [i for i in stage.parallel_axes if b.strides[i] and sizes[i] != 1]
    if b.buffer in kernel.written or set(axes) - {stage.column_axis}:
        return None
    layout = Layout(stage.panel, largest(stage.depth), b.buffer.dtype)
    kept = Buffer(layout.size(largest(sizes[stage.column_axis or 0])), layout.dtype)
    return kept if kept.nbytes <= machine.l2_bytes // 2 else None


def _products(kernel: Kernel) -> list[Stage]:
    return [stage for stage in kernel.stages if stage.kind == "matmul"]


def default_order(kernel: Kernel) -> Shape:
    """Threads take runs of blocks, so they divide the larger operand of a product between them,
    or its rows if the result is larger still. Blocks that share packed panels follow each other."""
    kernel, axes = kernel.resized(modest) if kernel.dims else kernel, range(len(kernel.grid))
    for stage in _products(kernel):
        a, b = stage.factors
        of_a, of_b, results = (x.footprint(stage.sizes) for x in (a, b, stage.target))
        is_small = of_b * b.buffer.dtype.itemsize <= SMALL_B and of_b < results
        larger = b if stage.packs or (of_b > of_a and not is_small) else a
        return tuple(sorted(axes, key=lambda i: (not larger.strides[i], not b.strides[i])))
    return tuple(axes)


def multiples(kernel: Kernel) -> list[int]:
    """What each size of a block must be a multiple of, unless it is the whole axis."""
    steps = [1] * len(kernel.grid)
    for stage in _products(kernel):
        if stage.column_axis is not None and stage.column_axis < len(steps):
            steps[stage.column_axis] = math.lcm(steps[stage.column_axis], stage.panel)
    return steps


def _near(size: int, wanted: int, step: int) -> int:
    """A multiple of `step` close to `wanted`: a divisor of `size`, so that no edge is left over."""
    if wanted * 4 >= size * 3:
        return size
    steps = max(round(wanted / step), 1)
    nearby = sorted(range(-(-steps * 2 // 3), steps * 3 // 2 + 1), key=lambda n: abs(n - steps))
    if divisor := next((n * step for n in nearby if size % (n * step) == 0), None):
        return divisor
    count = -(-size // (steps * step))
    return min(-(-size // (count * step)) * step, size)


def estimated(kernel: Kernel) -> Kernel:
    """With numbers for its open sizes, large enough that blocks which suit them suit any."""
    return (
        kernel.resized(lambda size: max(typical(size), min(largest(size), ROOMY)))
        if kernel.dims
        else kernel
    )


def tile_rows(machine: Machine, nest: Nest) -> int:
    a, tall = nest.stage.factors[0], nest.inner[0]
    apart = 1 if is_open(tall.stride(a)) else tall.stride(a) * a.buffer.dtype.itemsize
    return tiles.tile_rows(machine, tall.size, vectors_in_a_row(machine, nest.stage), apart)


def default_bands(kernel: Kernel, machine: Machine, block: Shape) -> dict[int, int]:
    is_kept = _kept_panels(kernel, machine, block) is not None
    kernel = estimated(kernel)
    found = {
        index: _band(machine, stage, block + stage.sizes[len(block) :], is_kept and stage.packs)
        for index, stage in enumerate(_products(kernel))
    }
    return {index: band for index, band in found.items() if band}


def _band(machine: Machine, product: Stage, sizes: Sequence[int], is_kept: bool) -> int | None:
    """How much of its outermost loop of depth a block takes at a time, if it is to have a knob."""
    if product.bits or not product.serial:
        return None
    if streams_b(product):  # memory likes few streams, but each band loads and stores the sums
        return next(n for n in (16, 32, 64) if n >= 4 * rows_of(product) or n == 64)
    (a, b), axis = product.factors, product.serial_axes[0]
    itemsize, size = b.buffer.dtype.itemsize, product.sizes[axis]
    rows = extent(sizes, [i for i in product.parallel_axes if not b.strides[i]])
    # The cache holds this panel and the next, and the rows of a if they meet several.
    most = machine.l2_bytes // (3 if product.layout else 4) // (product.panel * itemsize)
    if is_kept:
        most = product.depth
    elif product.packs and sizes[product.column_axis or 0] > product.panel:
        most = min(most, max(machine.l2_bytes // 2 // (rows * itemsize), BAND))
    if runs_along_depth(product) and typical(rows) > 2:
        most = machine.l1_bytes * 2 // (5 * product.panel * itemsize) * 2
    for factor in (a,) if product.packs else (a, b):
        if (apart := factor.strides[-1] * itemsize) >= 1024:  # such rows use few of its sets
            most = min(most, BAND * 2048 // max(math.gcd(apart, 4096), 1024))
    if product.depth <= most or (rows <= tiles.FEW_ROWS and product.layout):
        return size if product.packs and not is_kept else None
    wanted = max(most * size // product.depth, 1)
    count, step = -(-size // wanted), 16 if wanted >= 64 else 1
    return -(-size // (count * step)) * step


def default_block(kernel: Kernel, machine: Machine) -> Shape:
    true_kernel, kernel = kernel, estimated(kernel)
    grid = kernel.grid
    block = [1] * len(grid)
    products = _products(kernel)
    parts = bundled(kernel)
    if len(products) == 1 and isinstance(parts[0], Bundle):
        block[:] = _rows_after_bundle(kernel)
        _fit_bundles(kernel, machine, parts, block)
        return tuple(block)
    if products and (len(products) > 1 or kernel.stages[0].kind != "matmul"):
        return _chain_block(kernel)
    if products:
        _fit_product(true_kernel, machine, block)
    for stage in parts:
        if isinstance(stage, Bundle):
            continue
        if stage.work * 64 < kernel.work:  # such as a square root for each row
            continue
        nest = nest_of(stage, stage.sizes)
        wanted = {"line": 32, "transpose": 32, "columns": 2048, "sequence": 512}.get(nest.form, 0)
        if products:
            wanted = min(wanted, 16)
        wanted = min(wanted, max(_most_points(kernel), 64))
        if nest.form == "line" and not products:
            _join_short_lines(stage, nest.inner[0].size, grid, block)
        for loop in nest.inner:
            if wanted and loop.axis is not None and loop.axis < len(grid):
                step = math.lcm(multiples(kernel)[loop.axis], 8)
                if products and block[loop.axis] == 12:  # keep whole register tiles
                    step = math.lcm(step, 12)
                if block[loop.axis] < wanted:
                    block[loop.axis] = _near(grid[loop.axis], wanted, step)
    if not products:
        _fill_cache(kernel, machine, block, _fit_bundles(kernel, machine, parts, block))
    return tuple(block)


def _fit_bundles(
    kernel: Kernel, machine: Machine, parts: Sequence[Stage | Bundle], block: list[int]
) -> Shape:
    """Grow the block to whole tiles and long lines. Gives the sides of a tile on the grid."""
    steps = [1] * len(block)
    for bundle in (part for part in parts if isinstance(part, Bundle)):
        tile = windows.best_tile(machine, bundle, bundle.frame)
        for axis, size in enumerate(kernel.grid):
            is_lanes = axis == bundle.lanes_axis
            steps[axis] = max(steps[axis], tile.counts[axis] * (tile.width if is_lanes else 1))
            block[axis] = _near(size, BUNDLED_LINE if is_lanes else block[axis], steps[axis])
    return tuple(steps)


def _rows_after_bundle(kernel: Kernel) -> Shape:
    """For a product whose rows a bundle makes, as in Winograd's convolution. Each block reads all
    of b, so it takes more rows the larger that is beside its own operands."""
    (stage,) = _products(kernel)
    depth, columns = stage.depth, stage.columns
    fewest = 24 if kernel.stages[0].kind == "reduce" else 12  # a transform takes more of the cache
    rows, block = min(max(depth * columns // (depth + columns) // 2, fewest), 48), []
    for size in reversed(kernel.grid):
        block.append(_near(size, rows, 1))
        rows = max(round(rows / block[-1]), 1)
    return tuple(reversed(block))


def _chain_block(kernel: Kernel) -> Shape:
    """For a chain of small products: as little as gives each stage whole lines and tiles."""
    grid, block = kernel.grid, [1] * len(kernel.grid)
    for stage in kernel.stages:
        loops = nest_of(stage, stage.sizes).inner
        if stage.kind == "matmul":
            rows = nest_of(stage, (*block, *stage.sizes[len(grid) :])).inner[0]
            loops = loops[1:] if typical(rows.size) >= 4 else loops
        for loop in loops if stage.kind == "matmul" or stage.work * 256 >= kernel.work else ():
            if loop.axis is not None and loop.axis < len(grid):
                block[loop.axis] = _near(
                    grid[loop.axis], 64, math.lcm(multiples(kernel)[loop.axis], 8)
                )
    return tuple(block)


def _most_points(kernel: Kernel) -> int:
    """Of a block that is no longer than a task may be."""
    return math.prod(kernel.grid) * LONGEST_TASK // max(kernel.work, 1)


def _join_short_lines(stage: Stage, length: int, grid: Shape, block: list[int]) -> None:
    """Where lines are cut from longer rows, as in packing, read the rows in long pieces."""
    for access in stage.reads:
        for axis, size in enumerate(grid):
            if access.strides[axis] == length < 128 and stage.target.strides[axis] != length:
                block[axis] = max(block[axis], _near(size, 256 // length, 1))


def _fill_cache(kernel: Kernel, machine: Machine, block: list[int], steps: Shape) -> None:
    """Grow the block from the inside, until its stages meet in the first-level cache."""
    grid = kernel.grid
    points = math.prod(grid)
    if len(kernel.stages) > 1:
        elements = max(math.prod(stage.sizes) for stage in kernel.stages) // points
        # The tuner finds that rows of a few vectors or less do best in a third as much.
        wanted = machine.l1_bytes // (96 if 8 <= elements < 32 else 32) // elements
    else:
        wanted = points
    wanted = min(wanted, max(points * TASK_WORK // kernel.work, points // MOST_TASKS))
    wanted = min(wanted, _most_points(kernel))
    for axis in reversed(range(len(grid))):
        room = wanted * block[axis] // math.prod(block)
        if room > block[axis]:
            block[axis] = _near(
                grid[axis], room, 32 if room >= 64 and steps[axis] == 1 else steps[axis]
            )


def _fit_product(true_kernel: Kernel, machine: Machine, block: list[int]) -> None:
    """Rows of a that stay in the second-level cache, while panels of b pass by."""
    kernel, true_grid = estimated(true_kernel), true_kernel.grid
    grid, products = kernel.grid, _products(kernel)
    stage = products[0]
    b, column = stage.factors[1], stage.column_axis
    assert column is not None
    itemsize, depth = b.buffer.dtype.itemsize, stage.depth
    vectors = vectors_in_a_row(machine, stage)
    tile = 12 if stage.bits else tile_rows(machine, nest_of(stage, stage.sizes))
    has_passes = len(list(epilogues.tiled(kernel, grid, kernel.stages))) > 1
    row_axes = [i for i in range(len(grid)) if not any(s.factors[1].strides[i] for s in products)]
    row_axes.sort(key=lambda axis: stage.target.strides[axis])
    b_is_cached = depth * stage.sizes[column] * itemsize <= machine.l2_bytes // 4

    def shaped(rows: int, columns: int) -> list[int]:
        sizes = [1] * len(grid) + list(stage.sizes[len(grid) :])
        sizes[column] = columns
        for axis in row_axes:
            if is_open(true_grid[axis]):
                sizes[axis] = max(
                    min(-(-rows // 24) * 24 if rows > 1 else 1, largest(true_grid[axis])), 1
                )
            else:
                is_tall = rows >= 24 if stage.bits else axis == row_axes[0]
                sizes[axis] = _near(grid[axis], rows, tile if is_tall else 1)
            rows = max(rows // sizes[axis], 1)
        return sizes

    def time(sizes: list[int]) -> float:
        """Relative to the multiply-adds: traffic, spills from the caches, and idle threads."""
        rows, columns = extent(sizes, row_axes), sizes[column]
        tall = nest_of(stage, tuple(sizes)).inner[0].size
        tiling = tiles.best_rows(machine, tall, vectors)[1] / (tall * vectors / 2)
        is_kept = _kept_panels(true_kernel, machine, sizes[: len(grid)]) is not None
        band = _band(machine, stage, sizes, is_kept)
        steps = depth * band // stage.sizes[stage.serial_axes[0]] if band else depth
        spills_a = rows * steps * itemsize > machine.l2_bytes * 0.6
        traffic = (0.2 if b_is_cached or is_kept else 2) / rows + 8 / steps * (steps < depth)
        if stage.packs:  # a thread packs afresh as it starts, and when it takes another's blocks
            extra = EXTRA_PACKS * columns / stage.columns
            packs = (1 + extra) / rows_of(stage) if is_kept else 1 / rows
            traffic += packs * (12 if b.strides[column] == 1 else 16)
        if stage.bits or goes_by_rows(stage):
            cut = 3 if stage.bits else 3 + 1024 / depth  # a shallow one mostly writes
            traffic += cut / columns * (columns < stage.sizes[column]) + 0.03 * spills_a
        elif columns < stage.sizes[column] or spills_a:
            traffic += 1 / (min(stage.panel, columns) if spills_a else columns)
        if streams_b(stage):
            traffic += 4096 / steps / columns + 12 / rows
        result = extent(sizes, stage.parallel_axes) * itemsize
        spills = 0.02 * (result > machine.l1_bytes) * has_passes
        if has_passes or steps < depth:
            spills += 0.1 * max(result * 4 / machine.l2_bytes - 1, 0)
        count = math.prod(
            max(modest(n) // size, 1) if is_open(n) else n / size
            for n, size in zip(true_grid, sizes)
        )
        edges = sum(not is_open(n) and n % size > 0 for n, size in zip(true_grid, sizes))
        is_lopsided = count < 8 and math.ceil(count) % 2  # even two threads could not share them
        idle = (1.5 + is_lopsided) / count if kernel.work > 2 * TASK_WORK else 0
        return tiling * (1 + traffic + spills + 0.01 * edges * has_passes) * (1 + idle)

    widths = [stage.sizes[column]]
    if column < len(grid):
        widths = [_near(grid[column], 16 << n, multiples(kernel)[column]) for n in range(9)]
    heights = [12, 24, 48, 72, 96, 144, 240] + [504] * stage.packs
    if narrow.suits_amx(machine, stage):
        heights = [48, 96]
    options = [shaped(rows, columns) for rows in heights for columns in widths]
    block[:] = min(options, key=time)[: len(grid)]
