"""`a.T @ a` is symmetric, so the blocks below its diagonal are copies of those above."""

from fusery.graph import Node, ops
from fusery.graph import primitives as p
from fusery.sizes import is_open
from fusery_compiler.ir.estimates import typical
from fusery_compiler.planner.internal import RowMajor
from fusery_compiler.planner.policy import Policy

_STRIP = 128  # columns at least, so that each row that is read serves enough of them
_MOST_STRIPS = 6  # each is a kernel to compile
_DEEP = 192  # below this, to multiply is nearly as quick as to copy


def halve_symmetric(node: Node, policy: Policy) -> Node:
    if not (_is_symmetric(node) and policy.on(node.device).backend.traits.simd):
        return node
    a, b = node.operands
    size = node.shape[0]
    if is_open(size) or size < 2 * _STRIP or typical(a.shape[1]) < _DEEP:
        return node
    width = -(-size // (32 * min(size // _STRIP, _MOST_STRIPS))) * 32
    a = RowMajor()(a)  # once for all the strips, whose tiles would each stride through it
    result = ops.blank(node.shape, node.dtype)
    for start in range(0, size, width):
        end = min(start + width, size)
        strip = p.MatMul()(ops.slice_axis(a, 0, 0, end), ops.slice_axis(b, 1, start, end))
        result = p.SetSlice((0, start), (1, 1))(result, strip)
        if start:
            above = ops.slice_axis(strip, 0, 0, start)
            result = p.SetSlice((start, 0), (1, 1))(result, ops.transpose(above, (1, 0)))
    return result


def _is_symmetric(node: Node) -> bool:
    if not isinstance(node.op, p.MatMul) or node.ndim != 2:
        return False
    pairs = node.operands, node.operands[::-1]
    return any(x.op == p.Transpose((1, 0)) and x.operands[0] is y for x, y in pairs)
