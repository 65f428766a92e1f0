"""Move scale factors across products and sums, to where there are fewer elements to scale.

These change rounding, which products and reductions may do, and nothing else: a factor is moved
only if it cannot make an operand overflow.
"""

from fusery.graph import Graph, Node, ops, origin
from fusery.graph.primitives import Binary, Broadcast, MatMul, Reduce, Unary
from fusery.graph.spec import FLOAT32, FLOAT64, Shape
from fusery.sizes import largest
from fusery_compiler.ir.scales import can_move
from fusery_compiler.passes import Pass
from fusery_compiler.passes.constants import splat_value


def _absorb_scales(graph: Graph) -> Graph:
    alone: set[Node] = set()  # the rewritten nodes that have one user
    originals = iter(graph.nodes)
    outputs = set(graph.outputs)

    def rule(node: Node) -> Node:
        original = next(originals)
        if node.dtype in (FLOAT32, FLOAT64):
            with origin(node.origin):
                node = _scaled_operand(node, alone) or _scaled_result(node, alone) or node
        if len(graph.users[original]) == 1 and original not in outputs:
            alone.add(node)
        return node

    return graph.rewrite(rule).rewrite(_by_reciprocal).rewrite(_with_known_sign)


def _scaled_operand(node: Node, alone: set[Node]) -> Node | None:
    """(a @ b) * c is a @ (b * c), if b is small and c shrinks it moderately."""
    match node:
        case Node(Binary("mul" | "div" as fn), [Node(MatMul(), [a, b]) as product, scale]):
            pass
        case Node(Binary("mul" as fn), [scale, Node(MatMul(), [a, b]) as product]):
            pass
        case _:
            return None
    value = splat_value(scale)
    if value is None or product not in alone or 2 * largest(b.spec.size) > largest(node.spec.size):
        return None
    if not can_move(fn, value) or isinstance(b.op, Broadcast):
        return None
    return MatMul()(a, ops.binary(fn, b, float(value)))


def _softmax(node: Node) -> tuple[Node, Node] | None:
    """The terms and the totals of a softmax. Each term is at most 1, and each total at least 1."""
    match node:
        case Node(Binary("div"), [terms, Node(Broadcast(), [totals])]):
            axes = below_peak(terms)
            if axes and totals.op == Reduce("add", axes) and totals.operands == (terms,):
                return terms, totals
    return None


def below_peak(node: Node) -> Shape | None:
    """If a node is exp(x - max(x)), the axes of the maximum."""
    match node:
        case Node(Unary("exp"), [Node(Binary("sub"), [x, Node(Broadcast(), [peak])])]):
            if isinstance(peak.op, Reduce) and peak.op.fn == "max" and peak.operands == (x,):
                return peak.op.axes
    return None


def _scaled_result(node: Node, alone: set[Node]) -> Node | None:
    """softmax(x) @ v is (terms @ v) / totals, if v has fewer columns than rows."""
    if not isinstance(node.op, MatMul):
        return None
    weights, v = node.operands
    parts = _softmax(weights)
    if not parts or weights not in alone or largest(node.spec.size) >= largest(weights.spec.size):
        return None
    terms, totals = parts
    return MatMul()(terms, v) * (1 / totals) if totals.shape[-1] == 1 else None


def _by_reciprocal(node: Node) -> Node:
    parts = _softmax(node) if node.dtype in (FLOAT32, FLOAT64) else None
    with origin(node.origin):
        return parts[0] * (1 / parts[1]) if parts else node


def _with_known_sign(node: Node) -> Node:
    """-|x| changes nothing here, but tells the back end that a shorter exp will do."""
    if not below_peak(node):
        return node
    with origin(node.origin):
        return ops.unary("exp", -ops.unary("abs", node.operands[0]))


absorb_scales = Pass("absorb_scales", _absorb_scales)
