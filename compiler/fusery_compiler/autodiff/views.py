"""Reading part of an array as a node does, and writing that part back."""

from fusery.graph import Node, ops
from fusery.graph import primitives as p

REARRANGEMENTS = (p.Reshape, p.Transpose, p.Require)


def is_view(node: Node) -> bool:
    """Whether it holds elements of its first operand, each at most once."""
    if isinstance(node.op, p.Gather):
        return node.operands[1].spec.size == 1
    return isinstance(node.op, (p.Slice, *REARRANGEMENTS))


def read(view: Node, whole: Node) -> Node:
    """The same part of another array."""
    return view.op(whole, *view.operands[1:])


def written(view: Node, whole: Node, part: Node) -> Node:
    """The array with a new value for that part."""
    if _is_same_view(part, view) and part.operands[0] is whole:
        return whole
    match view.op:
        case p.Slice(starts, _, steps):
            return p.SetSlice(starts, steps)(whole, part)
        case p.Gather():
            return p.Scatter("set")(whole, part, *view.operands[1:])
    return put_back(view, part)


def put_back(rearranged: Node, value: Node) -> Node:
    """The inverse of a rearrangement, applied to another value."""
    if isinstance(rearranged.op, p.Transpose):
        return ops.untranspose(value, rearranged.op.perm)
    return ops.reshape(value, rearranged.operands[0].shape)


def overwritten(write: Node) -> Node:
    """What a SetSlice or a Scatter replaces."""
    old, part, *indices = write.operands
    if isinstance(write.op, p.SetSlice):
        return p.Slice(write.op.starts, part.shape, write.op.steps)(old)
    return p.Gather()(old, *indices)


def replaces(write: Node, view: Node) -> bool:
    """Whether a node sets just the part of an array that a view reads of one."""
    is_write = isinstance(write.op, p.SetSlice) or write.op == p.Scatter("set")
    return is_write and is_view(view) and _is_same_view(overwritten(write), view)


def _is_same_view(a: Node, b: Node) -> bool:
    return a.op == b.op and a.operands[1:] == b.operands[1:]


def is_zero(node: Node) -> bool:
    while isinstance(node.op, p.Broadcast | p.Reshape):
        node = node.operands[0]
    return node.op == p.Constant.of(0, node.dtype)
