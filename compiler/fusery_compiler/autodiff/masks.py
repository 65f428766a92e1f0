"""Keeping what a select leaves out from poisoning a gradient.

The cotangent of an element that is not selected is 0, but the chain rule goes on to multiply it by
derivatives, which may be NaN or infinite there. So a cotangent has a mask, false where it is known
to be 0, that follows it back and clears those products. A mask broadcasts against its value, and
None stands for true everywhere.
"""

import functools
import operator
from collections.abc import Sequence
from typing import TypeAlias

from fusery.graph import Node, ops
from fusery.graph.primitives import (
    Binary,
    Broadcast,
    Concat,
    Elementwise,
    Reduce,
    Reshape,
    Select,
    StraightThrough,
    Transpose,
    Unary,
    Watch,
)
from fusery_compiler.autodiff.rules import RULES

Mask: TypeAlias = Node | None


def union(masks: Sequence[Mask]) -> Mask:
    """The mask of a sum of cotangents."""
    known = dict.fromkeys(mask for mask in masks if mask is not None)
    return None if None in masks else functools.reduce(operator.or_, known)


def cleared(node: Node, mask: Mask, share: Node) -> Node:
    """What the rule for `node` gave an operand, with 0 where the mask of `node` is false."""
    multiplies = isinstance(node.op, Unary | Binary | Reduce) and node.op.fn not in ("add", "sub")
    return ops.select(mask, share, 0) if mask is not None and multiplies else share


def of_operands(node: Node, mask: Mask) -> Sequence[Mask]:
    """The masks of the operands' cotangents, as far as they follow without a reduction."""
    match node.op:
        case Select():
            chosen = node.operands[0]
            chosen = chosen.operands[0] if isinstance(chosen.op, Broadcast) else chosen
            return None, *(side if mask is None else mask & side for side in (chosen, ~chosen))
        case Elementwise() | Reduce() | Watch() | StraightThrough():
            return [mask] * len(node.operands)
        case Broadcast() if mask is not None:
            fits = all(n in (1, size) for n, size in zip(mask.shape, node.operands[0].shape))
            return [mask if fits else None]
        case Reshape() | Transpose() | Concat() if mask is not None:
            whole = ops.broadcast_to(mask, node.shape)
            return RULES[type(node.op)](node.op, whole, node, *node.operands)
    return [None] * len(node.operands)
