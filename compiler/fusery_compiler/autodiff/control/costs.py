"""What computing a node again costs, as the number of bytes that could be recorded in that time."""

from math import inf

from fusery.graph import Node, ops
from fusery.graph import primitives as p
from fusery.graph.control import Loop
from fusery.sizes import largest
from fusery_compiler.autodiff import views
from fusery_compiler.autodiff.control import trips
from fusery_compiler.autodiff.control.undoing import bytes_of

_USUAL_STEPS = 100  # of a loop without a bound
_EACH_NODE = 2
_QUICK = {"neg", "abs", "not", "add", "sub", "mul", "max", "min", "and", "or", "xor"}
_SLOWER = {"div": 2, "sqrt": 3}
_FREE = (
    p.Input,
    p.Blank,
    p.Constant,
    p.SizeValue,
    p.DefineSize,
    p.Iota,
    p.Result,
    p.Broadcast,
    p.Windows,
)


def work(node: Node, ranges: trips.Ranges) -> int:
    size = largest(node.spec.size)
    if isinstance(node.op, _FREE) or views.is_view(node):
        return 0
    read = sum(largest(x.spec.size) for x in node.operands)
    match node.op:
        case p.Unary(fn) | p.Binary(fn) if fn not in _QUICK:
            return size * _SLOWER.get(fn, 10)
        case p.Elementwise():
            return size // 4
        case p.MatMul():
            return read + size * largest(node.operands[0].shape[-1]) // 8
        case p.Conv():
            return read + size * largest(node.operands[1].spec.size // node.shape[1]) // 8
        case p.ArgSort():
            return 100 * size
        case p.SetSlice() | p.Scatter():
            return 2 * largest(node.operands[1].spec.size)
    return _work_inside(node, ranges) if node.op.bodies else read


def work_of_step(control: Node, ranges: trips.Ranges) -> int:
    known, total = trips.ranges_inside(control, ranges), 0
    for body in control.op.bodies:
        inside = trips.ranges_of(body.inputs, known)
        total += sum(_EACH_NODE + work(node, inside) for node in body.nodes if node.operands)
    return total


def _is_copied(control: Node, operand: Node) -> bool:
    return operand.spec in control.op.results and not ops.is_blank(operand)


def _work_inside(control: Node, ranges: trips.Ranges) -> int:
    steps = 1.0
    if isinstance(control.op, Loop):  # one that may stop mostly does so long before its limit
        steps = trips.most_steps(control, ranges) / (8 if trips.may_stop(control) else 1)
    copies = sum(bytes_of(x.spec) for x in control.operands[2:] if _is_copied(control, x))
    return copies + int(work_of_step(control, ranges) * (_USUAL_STEPS if steps == inf else steps))
