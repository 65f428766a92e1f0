"""The tile whose vectors run along the depth: each result is the inner product of two lines.

It needs no packing and no whole vectors of columns, but ends with sums across the lanes.
"""

from functools import cached_property

from fusery_compiler.backends.cpu.shuffles import sums_of_lanes
from fusery_compiler.backends.cpu.tiled.code import Place
from fusery_compiler.backends.cpu.tiled.outer import OuterProducts, add_product
from fusery_compiler.backends.cpu.writing import Index
from fusery_compiler.backends.elementwise.control import Variable, shuffled


class InnerProducts(OuterProducts):
    @property
    def pace(self) -> int:
        return self.code.lanes

    @cached_property
    def partial(self) -> list[list[Variable]]:
        """By row and column."""
        zero = self.code.vectors.constant(0, self.result.buffer.dtype)
        return [[Variable(zero) for _ in range(self.columns.size)] for _ in range(self.rows.size)]

    def _multiply(self) -> None:
        partial, lanes, columns = self.partial, self.code.lanes, self.columns.size
        super()._multiply()
        together = max(lanes // columns, 1)  # rows whose results fit in one vector
        for (row, column), total in zip(self.vectors, self.sums):
            if row % together == 0:
                lines = partial[row : row + together]
                results = sums_of_lanes(
                    [x.get() for line in lines for x in line[column : column + lanes]]
                )
            first = row % together * columns
            total.set(total.get() + shuffled(results, results, range(first, first + lanes)))

    def _rest(self, a: Place, b: Place, begin: int) -> None:
        self._steps(a, b, begin, self.depth.size, self.depth.size - begin)

    def _steps(self, a: Place, b: Place, begin: Index, end: Index, count: int) -> None:
        code, (of_a, of_b) = self.code, self.stage.factors
        with code.loop(begin, end, code.lanes) as first:
            a, b = a + first, b + first
            columns = range(self.columns.size)
            lines = [code.load(b + column * self.columns.stride(of_b), count) for column in columns]
            for row, sums in enumerate(self.partial):
                factor = code.load(a + row * self.rows.stride(of_a), count)
                for total, x in zip(sums, lines):
                    total.set(add_product(total.get(), factor, x))
                code.keep_order()
