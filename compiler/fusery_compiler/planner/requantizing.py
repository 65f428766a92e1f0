"""Folds the scales that lie between a product of integers and the next rounding to integers.

`rint((sums * scale + bias) / step)` becomes `rint(sums * (scale / step) + bias / step)`, with both
quotients taken at load. That changes the last bits of what is rounded, and so may tip a code.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from fusery.graph import Graph, Node, ops, origin
from fusery.graph import primitives as p
from fusery.graph.node import on_device
from fusery.graph.spec import FLOAT32, INT32, DType
from fusery_compiler.passes.constants import splat_value
from fusery_compiler.planner.codes import Decoder, limits
from fusery_compiler.planner.internal import NarrowProduct, fixed_nodes

DEEPEST = 12  # steps from a rounding back to its integers
LARGEST_FACTOR = 2.0**90  # far past every code, and still finite when an int32 multiplies it
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which is then in the lowest bits
_MOVES = (p.Reshape, p.Transpose, p.Slice)
_SHIFTS = (p.Binary("add"), p.Binary("min"), p.Binary("max"))  # by a zero point, and into a range


class _Term(NamedTuple):
    integers: Node | None  # as floats; None for a term that is only its factor
    factor: Node  # known at load


def fold_scales(graph: Graph) -> Graph:
    after_product: set[Node] = set()
    for node in graph.nodes:
        is_product = isinstance(node.op, NarrowProduct) and node.dtype == INT32
        if is_product or not after_product.isdisjoint(node.operands):
            after_product.add(node)
    if not after_product:
        return graph
    were_fixed, originals, decoder = fixed_nodes(graph), iter(graph.nodes), Decoder()
    fixed: set[Node] = set()
    folded: set[Node] = set()

    def rule(node: Node) -> Node:
        original = next(originals)
        if original in were_fixed:
            fixed.add(node)
        match node:
            case Node(p.Cast(), [Node(p.Binary("add"), [x, zero])]) if (
                x in folded and zero in fixed
            ):
                with origin(node.origin), on_device(node.device):
                    return _codes(x.operands[0], zero, node.dtype, decoder) or node
        if original not in after_product or node.op != p.Unary("rint") or node.dtype != FLOAT32:
            return node
        if not _becomes_codes(original, graph, were_fixed, DEEPEST):
            return node
        with origin(node.origin), on_device(node.device):
            match node.operands[0]:
                case Node(p.Binary("mul" | "div" as fn), [x, step]) if step in fixed:
                    if terms := _terms(x, fixed, DEEPEST):
                        node = node.op(_folded(terms, fn, decoder.once(step), decoder))
                        folded.add(node)
        return node

    return graph.rewrite(rule)


def _becomes_codes(node: Node, graph: Graph, fixed: set[Node], steps: int) -> bool:
    """Whether it is only cast to short integers, which all large numbers saturate alike."""

    def saturates(user: Node) -> bool:
        if isinstance(user.op, p.Cast):
            return user.spec.kind in "iu" and user.dtype.itemsize <= 2
        passes_on = isinstance(user.op, _MOVES) or user.op in _SHIFTS
        alone = fixed.issuperset(x for x in user.operands if x is not node)
        return passes_on and alone and _becomes_codes(user, graph, fixed, steps - 1)

    return steps > 0 and node not in graph.roots and all(map(saturates, graph.users[node]))


def _codes(x: Node, zero: Node, dtype: DType, decoder: Decoder) -> Node | None:
    """`rint(x) + zero`, saturated, in fewer float instructions. NaN gives the lowest code, which
    is a cast's 0 only if that is unsigned."""
    is_whole = splat_value(zero) == 0 or max(map(abs, limits(zero))) <= 2**16
    if dtype.kind != "u" or not is_whole:
        return None
    ends, zero = np.iinfo(dtype), decoder.once(zero)
    low, high = ends.min - zero, ends.max - zero
    x = ops.select(ops.compare("gt", x, low), x, low)
    x = ops.select(ops.compare("lt", x, high), x, high)
    return ops.cast(p.Bitcast(INT32)(x + _ROUNDER) + ops.cast(zero, INT32), dtype)


def _folded(terms: list[_Term], fn: str, step: Node, decoder: Decoder) -> Node:
    integers = [x for x, _ in terms if x]
    factors = [decoder.once(factor) for x, factor in terms if x]
    if offsets := [decoder.once(factor) for x, factor in terms if not x]:
        factors.append(sum(offsets[1:], offsets[0]))
    factors = _within_bounds(factors, fn, step)
    parts = [x * factor for x, factor in zip(integers, factors)] + factors[len(integers) :]
    return sum(parts[1:], parts[0])


def _within_bounds(factors: list[Node], fn: str, step: Node) -> list[Node]:
    """Each factor times or over the step. Where one would be huge, they shrink together, which
    keeps the sign of the sum. Infinities would make NaN of a zero, or of one another."""
    most = float(np.finfo(FLOAT32).max)
    finite = [ops.binary("min", ops.binary("max", x, -most), most) for x in factors]
    peak = reduce(lambda a, b: ops.binary("max", a, b), [ops.unary("abs", x) for x in finite])
    reach = ops.binary(fn, peak, step)
    is_huge = ops.compare("gt", ops.unary("abs", reach), LARGEST_FACTOR)
    bound = ops.select(ops.compare("lt", reach, 0), -ops.full_like(reach, 1), 1) * LARGEST_FACTOR
    return [ops.select(is_huge, x / peak * bound, ops.binary(fn, x, step)) for x in finite]


def _terms(node: Node, fixed: set[Node], steps: int) -> list[_Term] | None:
    """A node as a sum of integers times factors, if it is one."""

    def of(x: Node) -> list[_Term] | None:
        return _terms(x, fixed, steps - 1)

    match node:
        case _ if node in fixed:
            return [_Term(None, node)]
        case Node(p.Cast(), [x]) if x.spec.kind in "iu" and x.dtype.itemsize <= 4:
            return [_Term(node, ops.full_like(node, 1))]
        case _ if not steps:
            pass
        case Node(op, [x]) if isinstance(op, _MOVES) and (terms := of(x)):
            return [_Term(x and op(x), op(factor)) for x, factor in terms]
        case Node(p.Binary("add"), [x, y]) if (left := of(x)) and (right := of(y)):
            return left + right
        case Node(p.Binary("mul" | "div") as op, [x, y]) if y in fixed and (terms := of(x)):
            return [_Term(x, op(factor, y)) for x, factor in terms]
    return None
