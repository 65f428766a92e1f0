"""Adding up the parts of a cotangent, so that a part which is mostly zeros costs little."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from fusery.graph import Node, ops
from fusery.graph.primitives import Gather, Scatter, SetSlice, Slice
from fusery_compiler.autodiff import stencils, views


class Patch(NamedTuple):
    """The cotangent of a view or a gather, which has yet to be added where it lies."""

    view: Node
    parts: Sequence["Part"]


Part: TypeAlias = Node | Patch


def total(of: Node, parts: Sequence[Part]) -> Node:
    """The cotangent of a node. Patches are written into the sum of the other parts."""
    whole = [part for part in parts if isinstance(part, Node)]
    result = _sum(whole) if whole else ops.full_like(of, 0)
    patches = [part for part in parts if isinstance(part, Patch)]
    shifts = [(x.view, total(x.view, x.parts)) for x in patches if stencils.is_shift(x.view)]
    if shared := stencils.sharing(shifts):
        result, done = stencils.added(result, shared), {view for view, _ in shared}
        patches = [patch for patch in patches if patch.view not in done]
    for patch in sorted(patches, key=lambda each: not _fills_hole(each, result)):
        result = _patched(result, patch)
    return result


def _fills_hole(patch: Patch, whole: Node) -> bool:
    """A write leaves zeros in the cotangent of what it replaces, as in `a[i] += x`."""
    return views.replaces(whole, patch.view) and views.is_zero(whole.operands[1])


def _patched(whole: Node, patch: Patch) -> Node:
    view, parts = patch
    if _fills_hole(patch, whole):
        return views.written(view, whole.operands[0], total(view, parts))
    is_dense = any(isinstance(part, Node) for part in parts)
    if isinstance(view.op, Gather) and (is_dense or not views.is_view(view)):
        return Scatter("add")(whole, total(view, parts), *view.operands[1:])
    before = [] if views.is_zero(whole) else [views.read(view, whole)]
    return views.written(view, whole, total(view, [*before, *parts]))


def _sum(parts: Sequence[Node]) -> Node:
    """A slice's cotangent is added where it lies, so that n slices cost O(n)."""
    result, *rest = sorted(parts, key=_is_padded)
    for part in rest:
        if _is_padded(part):
            assert isinstance(part.op, SetSlice)
            patch = part.operands[1]
            region = Slice(part.op.starts, patch.shape, part.op.steps)
            result = part.op(result, region(result) + patch)
        else:
            result = result + part
    return result


def _is_padded(node: Node) -> bool:
    """Whether `node` is a patch on a background of zeros."""
    return isinstance(node.op, SetSlice) and views.is_zero(node.operands[0])
