"""Roots of unity. They are formulas over indices, so a graph holds none of their values."""

import math

from fusery.graph import Node, ops
from fusery.graph.node import Operand
from fusery.graph.spec import FLOAT64, DType
from fusery_compiler.passes.complex_math import Parts
from fusery_compiler.planner.internal import RowMajor


def cosines(steps: Node, period: int, quarters: Operand, dtype: DType, scale: float = 1) -> Node:
    """`scale * cos(2 pi (steps / period + quarters / 4))`, whose zeros are exact.

    The angle is brought next to 0 in integers, where rounding it costs least.
    """
    offset = (ops.constant(quarters) if isinstance(quarters, int) else quarters) + 2
    turn = ops.binary("mod", steps * 4 + offset * period, 4 * period)
    to_zero = period - ops.unary("abs", turn - 2 * period)
    sine = ops.unary("sin", ops.cast(to_zero, FLOAT64) * (math.pi / 2 / period))
    return RowMajor()(ops.cast(sine * scale, dtype))


def roots(steps: Node, period: int, dtype: DType) -> Parts:
    """`exp(2 pi i steps / period)`."""
    return Parts(cosines(steps, period, 0, dtype), cosines(steps, period, -1, dtype))
