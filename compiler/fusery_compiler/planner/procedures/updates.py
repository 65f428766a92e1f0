"""Slice updates and scatters, into an array that may be written or into a copy of it."""

from collections.abc import Sequence

from fusery.graph import Node, ops
from fusery.graph import primitives as p
from fusery_compiler.ir.linear import ZERO
from fusery_compiler.planner.procedures import arrays, copies, rules
from fusery_compiler.planner.procedures.arrays import Array
from fusery_compiler.planner.procedures.code import Code, Index
from fusery_compiler.planner.procedures.control import for_each, is_tiny
from fusery_compiler.planner.procedures.rules import Sizes
from fusery_compiler.planner.versions import is_update


def is_one_region(node: Node) -> bool:
    """Whether an update changes just one view of its array, and not a list of them."""
    return isinstance(node.op, p.SetSlice) or node.operands[2].spec.size == 1


def replaces_region(node: Node) -> bool:
    return is_update(node) and is_one_region(node) and getattr(node.op, "fn", "set") == "set"


def region(code: Code, node: Node, sizes: Sizes, x: Array, indices: Sequence[Array]) -> Array:
    """The view of x that holds all that an update changes."""
    if isinstance(node.op, p.SetSlice):
        shape = sizes(node.operands[1].shape)
        return rules.sliced(code, x, sizes(node.op.starts), shape, node.op.steps)
    if not is_one_region(node):
        return x
    ones = indices[0].shape
    return rules.picked(
        code, x, rules.subscripts(code, node, x, indices, (ZERO,) * len(ones)), ones
    )


def in_place(code: Code, node: Node, target: Array, patch: Array, *indices: Array) -> None:
    """`target` is the update's `region`."""
    fn = getattr(node.op, "fn", "set")

    def combine(part: Array, new: Array) -> None:
        if fn != "set":
            new = rules.mapped(code, p.Binary(fn), part.dtype, arrays.renewed(code, part), new)
        copies.assign(code, part, new)

    if is_one_region(node):
        combine(target, patch)
        return
    patch, *lists = (
        copies.stored(code, x) if copies.overlaps(code, x, target) else x for x in (patch, *indices)
    )

    def visit(where: Index) -> None:
        part = rules.picked(code, target, rules.subscripts(code, node, target, lists, where))
        combine(part, rules.picked(code, patch, where))

    for_each(code, lists[0].shape, visit, is_independent=False)


def with_room(code: Code, node: Node, sizes: Sizes, x: Array) -> Array:
    """A copy of x, which may lack what an update will replace."""
    op = node.op
    if ops.is_blank(node.operands[0]) and not is_tiny(x.shape):
        return arrays.blank(code, x.dtype, x.shape)
    if not isinstance(op, p.SetSlice) or set(op.steps) != {1} or is_tiny(x.shape) or x.has_checks:
        return copies.stored(code, x)
    starts, shape = sizes(op.starts), sizes(node.operands[1].shape)
    if any(size.known == 0 for size in shape):  # which may start anywhere
        return copies.stored(code, x)
    copy = arrays.blank(code, x.dtype, x.shape)
    for axis, (start, size) in enumerate(zip(starts, shape)):
        for begin, end in ((ZERO, start), (start + size, x.shape[axis])):
            corner = (*starts[:axis], begin, *(ZERO for _ in shape[axis + 1 :]))
            box = (*shape[:axis], end - begin, *x.shape[axis + 1 :])
            copies.fill(code, *(rules.sliced(code, each, corner, box) for each in (copy, x)))
    return copy
