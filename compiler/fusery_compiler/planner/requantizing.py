"""Folds the scales that lie between a product of integers and the next rounding to integers.

`rint((sums * scale + bias) / step)` becomes `rint(sums * (scale / step) + bias / step)`, with both
quotients taken at load. The product has changed the last bits of what is rounded already.
"""

from typing import NamedTuple

from fusery.graph import Graph, Node, ops, origin
from fusery.graph import primitives as p
from fusery.graph.node import on_device
from fusery.graph.spec import FLOAT32, INT32
from fusery_compiler.planner.codes import Decoder
from fusery_compiler.planner.internal import NarrowProduct, fixed_nodes

DEEPEST = 12  # steps from a rounding back to its integers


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

    def rule(node: Node) -> Node:
        original = next(originals)
        if original in were_fixed:
            fixed.add(node)
        if original not in after_product or node.op != p.Unary("rint") or node.dtype != FLOAT32:
            return node
        with origin(node.origin), on_device(node.device):
            terms = _terms(node.operands[0], fixed, DEEPEST)
            if not terms:
                return node
            parts = [x * decoder.once(factor) for x, factor in terms if x]
            if offsets := [decoder.once(factor) for x, factor in terms if not x]:
                parts.append(sum(offsets[1:], offsets[0]))
            return node.op(sum(parts[1:], parts[0]))

    return graph.rewrite(rule)


def _terms(node: Node, fixed: set[Node], steps: int) -> list[_Term] | None:
    """A node as a sum of integers times factors, if it is one."""

    def of(x: Node) -> list[_Term] | None:
        return _terms(x, fixed, steps - 1)

    match node:
        case _ if node in fixed:
            return [_Term(None, node)]
        case Node(p.Cast(), [x]) if x.spec.kind in "iu":
            return [_Term(node, ops.full_like(node, 1))]
        case _ if not steps:
            pass
        case Node(p.Reshape() | p.Transpose() | p.Slice() as op, [x]) if terms := of(x):
            return [_Term(x and op(x), op(factor)) for x, factor in terms]
        case Node(p.Binary("add"), [x, y]) if (left := of(x)) and (right := of(y)):
            return left + right
        case Node(p.Binary("mul" | "div") as op, [x, y]) if y in fixed and (terms := of(x)):
            return [_Term(x, op(factor, y)) for x, factor in terms]
    return None
