"""An attention kernel's entry point, which picks a way by the number of queries."""

from collections.abc import Callable

from fusery.graph.spec import INT64
from fusery.sizes import always, is_open, largest, maximum, minimum
from fusery_compiler.backends.cpu import tiles
from fusery_compiler.backends.cpu.attention.few import FewQueries
from fusery_compiler.backends.cpu.attention.many import ManyQueries
from fusery_compiler.backends.cpu.attention.softmax import Position
from fusery_compiler.backends.cpu.attention.vectors import Vectors
from fusery_compiler.backends.cpu.blocks import MOST_TASKS, TASK_WORK
from fusery_compiler.backends.cpu.entry import KernelModule
from fusery_compiler.backends.elementwise.number import Number
from fusery_compiler.ir.attention import Attention
from fusery_compiler.ir.kernel import Kernel, extent
from fusery_compiler.machines import Machine

VECTORS = 2  # of queries in a block


class AttentionModule(KernelModule):
    def __init__(self, kernel: Kernel, machine: Machine, symbol: str) -> None:
        super().__init__(kernel, machine, symbol)
        self.parts = parts = Attention(kernel.stages[0])
        self.sizes, lanes = parts.stage.sizes, tiles.lanes(machine, parts.score.dtype)
        self.code = Vectors(self, machine, lanes)
        self.tile = 8 if machine.vector_registers > 16 else 6 if machine.fma else 4
        self.few, self.block = lanes // 2, VECTORS * lanes
        many = minimum(maximum(parts.query_count - self.few, 0), 1)
        self.per_head = (parts.query_count + self.block - 1) // self.block
        per_group = 1 + many * (extent(self.sizes, parts.group_axes) * self.per_head - 1)
        blocks = extent(self.sizes, parts.batch_axes) * per_group
        rows = extent(self.sizes, parts.stage.parallel_axes) // self.sizes[parts.column_axis]
        head = self.sizes[parts.depth_axis] + self.sizes[parts.column_axis]
        work = rows * self.sizes[parts.key_axis] * head
        tasks = minimum(minimum(maximum(work // TASK_WORK, 1), MOST_TASKS), blocks)
        self.tasks = largest(tasks)
        with self.emit.loop(*self.counted_share(tasks, blocks)) as index:
            value = self.emit.convert("arith.index_cast", index, "i64")
            number = Number(self.code.scalars, value, INT64)
            self._either(
                parts.query_count, self.few, lambda: self._few(number), lambda: self._many(number)
            )

    def _either(
        self, size: int, limit: int, within: Callable[[], None], beyond: Callable[[], None]
    ) -> None:
        if always(limit - size):
            within()
        elif always(size - limit - 1):
            beyond()
        else:
            with self.code.when(self.code.integer(size) <= limit):
                within()
            with self.code.otherwise():
                beyond()

    def _corner(self, number: Number, axes: list[int]) -> Position:
        corner: Position = {}
        for axis in reversed(axes):
            size = self.code.integer(self.sizes[axis])
            corner[axis], number = number % size, number / size
        self.reserved = 0  # each way has the whole scratch
        return corner

    def _few(self, number: Number) -> None:
        corner = self._corner(number, self.parts.batch_axes)
        FewQueries(self.code, self.parts, corner, self.few).run()

    def _many(self, number: Number) -> None:
        code, parts = self.code, self.parts
        per_head, queries = code.integer(self.per_head), parts.query_count
        first = number % per_head * self.block
        count = code.least(code.integer(queries) - first, self.block)

        def run(vectors: int) -> None:
            corner = self._corner(number / per_head, parts.batch_axes + parts.group_axes)
            corner[parts.query_axis] = first
            ManyQueries(code, parts, corner, count, vectors, self.tile).run()

        if always(code.lanes - queries):
            run(1)
        elif not is_open(queries) and (queries - 1) % self.block >= code.lanes:
            run(VECTORS)
        else:
            with code.when(count <= code.lanes):
                run(1)
            with code.otherwise():
                run(VECTORS)
