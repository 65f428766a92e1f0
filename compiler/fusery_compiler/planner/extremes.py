"""Finds where the extreme of a long row is in one pass over it, where its spelling takes two.

The pass finds the extreme of each part. Only the first part that has the row's is searched.
"""

from fusery.graph import Node, ops
from fusery.graph import primitives as p
from fusery.graph.spec import INT32
from fusery_compiler.passes.constants import is_place, is_splat
from fusery_compiler.planner.policy import Policy

_PART = 1024
_LONG = 32 * _PART  # a shorter row is still in the cache for its second pass


def search_one_part(node: Node, policy: Policy) -> Node:
    if not (policy.on(node.device).backend.traits.simd and (searched := _searched(node))):
        return node
    fn, x = searched
    *rows, length = x.shape
    # A part can be gathered only from memory, and to store an array costs more than a pass.
    if length < _LONG or isinstance(x.op, p.Elementwise):
        return node
    axis, count = len(rows), length // _PART
    parts = ops.reshape(ops.slice_axis(x, axis, 0, count * _PART), (*rows, count, _PART))
    extremes = ops.reduce(fn, parts, [-1])
    if length % _PART:  # the last part overlaps the one before, which wins a tie
        last = ops.slice_axis(x, axis, length - _PART, length)
        extremes = ops.concat([extremes, ops.reduce(fn, last, [-1], keepdims=True)], axis)
    best = ops.arg_reduce(fn, extremes, axis, keepdims=True)
    start = ops.binary("min", best * _PART, length - _PART)
    part = ops.take_along(x, start + ops.iota((*rows, _PART), axis), axis)
    return ops.cast(start + ops.arg_reduce(fn, part, axis, keepdims=True), INT32)


def _searched(node: Node) -> tuple[str, Node] | None:
    """The extreme and the array, if the node is the last step of `ops.arg_reduce` along rows."""
    along = (node.ndim - 1,)
    if node.op != p.Reduce("min", along) or node.dtype != INT32 or node.operands[0].spec.is_open:
        return None
    match node.operands[0]:
        case Node(p.Select(), [found, places, beyond]):
            if not (is_place(places, along[0]) and is_splat(beyond, places.shape[-1])):
                return None
        case _:
            return None
    match found:
        case Node(p.Binary("or"), [equal, Node(p.Compare("ne"), [x, same])]) if x is same:
            pass
        case Node(p.Compare("eq"), [x, _]) if x.spec.kind != "f":
            equal = found
        case _:
            return None
    match equal:
        case Node(p.Compare("eq"), [own, Node(p.Broadcast(), [Node(p.Reduce(fn, axes), [whole])])]):
            if own is x is whole and axes == along and fn in ("max", "min"):
                return fn, x
    return None
