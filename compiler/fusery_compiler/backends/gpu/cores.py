"""Two ways for a block to multiply panels in shared memory: plain arithmetic, and tensor cores."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from fusery.graph.spec import BFLOAT16, FLOAT16, SHORT_NAMES, DType, kind_of
from fusery_compiler.backends import elementwise, linalg
from fusery_compiler.backends.gpu.hardware import THREADS, VECTOR_BYTES
from fusery_compiler.backends.gpu.thread import FlatArray, Index, Thread
from fusery_compiler.ir.emitter import Value, names, types
from fusery_compiler.ir.kernel import row_major


@dataclass(frozen=True)
class Tile:
    """What a block computes, and how much of the depth it takes at each step."""

    rows: int
    columns: int
    depth: int
    dtype: DType  # of the sums


@dataclass(frozen=True)
class Panel:
    """One step of an operand in shared memory. Its side is the tile's rows or its columns."""

    memory: FlatArray
    side_stride: int
    depth_stride: int
    size: int
    dtype: DType  # of the operand
    start: Index | int = 0

    def address(self, along: Index, down: Index) -> Index:
        return along * self.side_stride + down * self.depth_stride + self.start

    def turned(self, place: Index) -> "Panel":
        """Another of the panels in a ring."""
        return replace(self, start=place * self.size)


class Core(ABC):
    """Each thread holds `size` of the tile's sums, in runs of `run` adjacent columns."""

    run: int

    def __init__(self, thread: Thread, tile: Tile) -> None:
        self.thread, self.tile = thread, tile
        self.size = tile.rows * tile.columns // THREADS
        self.sums = thread.allocate(self.size, elementwise.register_type(tile.dtype), "private")
        zero = elementwise.literal(thread.emit, 0, tile.dtype)
        linalg.fill(thread.emit, zero, self.sums.lanes(thread.zero, self.size))

    @staticmethod
    @abstractmethod
    def sides(dtype: DType) -> tuple[int, ...]:
        """The numbers of rows and of columns that a tile may have."""

    @staticmethod
    @abstractmethod
    def depth(rows: int, columns: int, dtype: DType) -> int: ...

    @abstractmethod
    def panel(self, length: int, dtype: DType, deep: bool, ring: int) -> Panel:
        """Room for `ring` steps of an operand. If `deep`, it arrives in lines along the depth."""

    @abstractmethod
    def converted(self, raw: Value, dtype: DType) -> Value:
        """A stored element as a panel holds it."""

    @abstractmethod
    def multiply(self, a: Panel, b: Panel) -> None: ...

    @abstractmethod
    def place(self, run: Index) -> tuple[Index, Index]:
        """The row and the first column, in the tile, of one of this thread's runs."""


class RegisterCore(Core):
    """The threads form a square, and each adds up outer products of a few rows and columns.

    A thread with eight columns has them as two runs of four, half a tile apart, so that its
    neighbours' loads fall in other banks of shared memory. Rows are laid out likewise.
    """

    SIDE = 16

    def __init__(self, thread: Thread, tile: Tile) -> None:
        super().__init__(thread, tile)
        rows, columns = tile.rows // self.SIDE, tile.columns // self.SIDE
        height, self.run = min(rows, 4), min(columns, 4)
        self._shape = [rows // height, height, columns // self.run, self.run]
        down, across = thread.id.digits([self.SIDE, self.SIDE])
        self._row, self._column = down * height, across * self.run

    @staticmethod
    def sides(dtype: DType) -> tuple[int, ...]:
        return (16, 32, 64, 128) if dtype.itemsize <= 4 else (16, 32, 64)

    @staticmethod
    def depth(rows: int, columns: int, dtype: DType) -> int:
        depth = 8 if rows == columns == 128 else 16 if max(rows, columns) > 32 else 32
        return depth if dtype.itemsize <= 4 else depth // 2

    def panel(self, length: int, dtype: DType, deep: bool, ring: int) -> Panel:
        pitch = length + max(VECTOR_BYTES // self.tile.dtype.itemsize, 4)
        size = self.tile.depth * pitch
        memory = self.thread.allocate(ring * size, self.sums.element, "workgroup")
        return Panel(memory, 1, pitch, size, dtype)

    def converted(self, raw: Value, dtype: DType) -> Value:
        return elementwise.from_storage(self.thread.emit, raw, dtype)

    def multiply(self, a: Panel, b: Panel) -> None:
        emit, shape = self.thread.emit, self._shape

        def mine(panel: Panel, first: Index, runs: int, run: int) -> Value:
            strides = [panel.depth_stride, self.SIDE * run, 1]
            return panel.memory.view(first + panel.start, [self.tile.depth, runs, run], strides)

        def add_product(x: Value, y: Value, sum: Value) -> Value:
            if kind_of(self.tile.dtype) == "f":
                return emit.op("math.fma", x, y, sum)
            return emit.op("arith.addi", emit.op("arith.muli", x, y), sum)

        sums = self.sums.view(self.thread.zero, shape, row_major(shape))
        factors = [
            linalg.Operand(mine(a, self._row, *shape[:2]), [0, 1, 2]),
            linalg.Operand(mine(b, self._column, *shape[2:]), [0, 3, 4]),
        ]
        linalg.generic(emit, factors, linalg.Operand(sums, [1, 2, 3, 4]), add_product, "product")

    def place(self, run: Index) -> tuple[Index, Index]:
        band, row, stripe = run.digits(self._shape[:3])
        down = band * (self.SIDE * self._shape[1]) + row
        return self._row + down, self._column + stripe * (self.SIDE * self.run)


class TensorCore(Core):
    """Two rows of four warps, each of which covers its part with 16 x 8 x 16 `mma.sync`s."""

    run = 2
    WARPS = (2, 4)
    M, N, K = 16, 8, 16
    PADDING = 8  # of a panel's lines, so that the eight of a matrix lie in different banks
    SHARED_BYTES, LONGEST_RING = 48 * 1024, 4

    def __init__(self, thread: Thread, tile: Tile) -> None:
        super().__init__(thread, tile)
        rows, columns = tile.rows // self.WARPS[0], tile.columns // self.WARPS[1]
        self._down, self._across = rows // self.M, columns // self.N
        row, column, self._lane = thread.id.digits([*self.WARPS, thread.gpu.warp])
        self._row, self._column = row * rows, column * columns
        step_bytes = 2 * (tile.rows + tile.columns) * (tile.depth + self.PADDING)
        self.ring = min(self.SHARED_BYTES // step_bytes, self.LONGEST_RING)

    @staticmethod
    def takes(a: DType, b: DType) -> bool:
        return a == b and a in (FLOAT16, BFLOAT16)

    @staticmethod
    def sides(dtype: DType) -> tuple[int, ...]:
        return (32, 64, 128)

    @staticmethod
    def depth(rows: int, columns: int, dtype: DType) -> int:
        return 32

    def panel(self, length: int, dtype: DType, deep: bool, ring: int) -> Panel:
        """It keeps the operand's own orientation, since `ldmatrix` transposes for nothing."""
        lines, width = (length, self.tile.depth) if deep else (self.tile.depth, length)
        pitch = width + self.PADDING
        memory = self.thread.allocate(ring * lines * pitch, "i16", "workgroup")
        side_stride, depth_stride = (pitch, 1) if deep else (1, pitch)
        return Panel(memory, side_stride, depth_stride, lines * pitch, dtype)

    def converted(self, raw: Value, dtype: DType) -> Value:
        return raw

    def _fragment(self, panel: Panel, first: Index, length: int, down: int) -> Value:
        """Load `length` x 16 elements as 8 x 8 matrices. Each lane points at a line of one."""
        count, memory = length // 8, panel.memory
        matrix, line = self._lane // 8, self._lane % 8
        corner = panel.address(first + matrix % count * 8, matrix // count % 2 * 8 + down)
        address = corner + line * max(panel.side_stride, panel.depth_stride)
        transpose = "true" if panel.side_stride == 1 else "false"
        how = f"{{numTiles = {2 * count} : i32, transpose = {transpose}}}"
        bits, type = (f"vector<{2 * count}x2x{x}>" for x in ("i16", SHORT_NAMES[panel.dtype]))
        source = f"{memory.memref}[{address.value}] {how} : {memory.memref.type}"
        loaded = self.thread.emit.value(f"nvgpu.ldmatrix {source} -> {bits}", bits)
        return self.thread.emit.convert("vector.bitcast", loaded, type)

    def multiply(self, a: Panel, b: Panel) -> None:
        rows = [self._row + i * self.M for i in range(self._down)]
        columns = [self._column + j * self.N for j in range(self._across)]
        for down in range(0, self.tile.depth, self.K):
            rights = [self._fragment(b, column, self.N, down) for column in columns]
            for i, row in enumerate(rows):
                left = self._fragment(a, row, self.M, down)
                for j, right in enumerate(rights):
                    self._add_product(left, right, 4 * (i * self._across + j))

    def _add_product(self, left: Value, right: Value, start: int) -> None:
        emit, sums = self.thread.emit, self.sums.memref
        where = f"{sums}[{self.thread.index(start).value}] : {sums.type}, vector<4xf32>"
        old = emit.value(f"vector.load {where}", "vector<4xf32>")
        operands = [left, right, emit.convert("vector.shape_cast", old, "vector<2x2xf32>")]
        how = f"{{mmaShape = [{self.M}, {self.N}, {self.K}]}}"
        text = f"nvgpu.mma.sync({names(operands)}) {how} : ({types(operands)}) -> vector<2x2xf32>"
        new = emit.convert("vector.shape_cast", emit.value(text, "vector<2x2xf32>"), old.type)
        emit.line(f"vector.store {new}, {where}")

    def place(self, run: Index) -> tuple[Index, Index]:
        i, j, half = run.digits([self._down, self._across, 2])
        row = self._row + i * self.M + half * 8 + self._lane // 4
        return row, self._column + j * self.N + self._lane % 4 * 2
