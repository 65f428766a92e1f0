"""How a stage's accesses and products are spelled in linalg."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fusery.graph import Node
from fusery.graph.primitives import Binary
from fusery.graph.spec import DType, Shape
from fusery_compiler.backends import elementwise
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Load, Stage, row_major


@dataclass(frozen=True)
class View:
    """The elements of a buffer that an access visits, the longest stride first."""

    buffer: Buffer
    offset: int
    sizes: Shape
    strides: Shape

    @staticmethod
    def of(access: Access, sizes: Shape) -> tuple["View", list[int]]:
        axes = [axis for axis, stride in enumerate(access.strides) if stride and sizes[axis] > 1]
        axes.sort(key=lambda axis: -access.strides[axis])
        shape = tuple(sizes[axis] for axis in axes)
        return View(access.buffer, access.offset, shape, access.along(axes).strides), axes

    @property
    def is_dense(self) -> bool:
        return self.strides == row_major(self.sizes)

    @property
    def type(self) -> str:
        layout = "" if self.is_dense else f", strided<{list(self.strides)}>"
        return f"memref<{_shaped(self.sizes, self.buffer.dtype)}{layout}>"

    def is_reshape_of(self, other: "View") -> bool:
        alike = self.offset == other.offset and math.prod(self.sizes) == math.prod(other.sizes)
        return self == other or (alike and self.is_dense and other.is_dense)


def is_gathered(node: Node) -> bool:
    """Whether a load has to compute its addresses, which an indexing map cannot."""
    assert isinstance(node.op, Load)
    return bool(node.operands) or min(node.op.access.strides, default=0) < 0


def _shaped(sizes: Sequence[int], dtype: DType) -> str:
    return "".join(f"{size}x" for size in sizes) + elementwise.storage_type(dtype)


def tensor_type(sizes: Sequence[int], dtype: DType) -> str:
    return f"tensor<{_shaped(sizes, dtype)}>"


def indexing_maps(rank: int, operands: Sequence[Sequence[int]]) -> str:
    def listed(axes: Sequence[int]) -> str:
        return ", ".join(f"d{axis}" for axis in axes)

    maps = [f"affine_map<({listed(range(rank))}) -> ({listed(axes)})>" for axes in operands]
    return f"indexing_maps = [{', '.join(maps)}]"


def is_product(stage: Stage) -> bool:
    """Whether linalg would call it a contraction: two factors, and every loop in two operands."""
    if stage.fn != "add" or stage.body.op != Binary("mul"):
        return False
    used = []
    for factor in stage.body.operands:
        while factor.op.tag == "cast":
            factor = factor.operands[0]
        if (
            not isinstance(factor.op, Load)
            or factor.op.access.buffer is IOTA
            or is_gathered(factor)
        ):
            return False
        used.append(set(View.of(factor.op.access, stage.sizes)[1]))
    if (
        used[0] | used[1] != set(range(len(stage.sizes)))
        or not set(stage.serial_axes) <= used[0] & used[1]
    ):
        return False
    vector_and_matrix = stage.serial == 1 and sorted(map(len, used)) == [1, 2]
    return stage.kind == "matmul" or vector_and_matrix


def product_op(maps: list[list[int]]) -> str:
    """The most specific op for a product whose loops are those of its result, then its depth."""
    rank = max(map(max, maps)) + 1
    named = {
        "linalg.matmul": [[0, 2], [2, 1], [0, 1]],
        "linalg.batch_matmul": [[0, 1, 3], [0, 3, 2], [0, 1, 2]],
    }
    for name, usual in named.items():
        if maps == usual:
            return name
        if all(ours in (its, [*its[:-2], its[-1], its[-2]]) for ours, its in zip(maps, usual)):
            return f"{name} {indexing_maps(rank, maps)}"  # with a transposed operand
    return f"linalg.contract {indexing_maps(rank, maps)}"
