"""Convolution and pooling as products and reductions over windows, with channels innermost.

The results are transposed back to channels-first, which costs nothing: the next layer's
transpose undoes it, and everything between them follows the order in which its operands lie.
"""

import math
from dataclasses import replace
from itertools import chain

from fusery.graph import Graph, Node, ops, origin
from fusery.graph.node import on_device
from fusery.graph.primitives import Conv, Pool, Windows, identity
from fusery.graph.spec import Shape
from fusery.sizes import (
    is_open,
)
from fusery_compiler.autodiff.contractions import filter_product, is_wide
from fusery_compiler.ir.backend import Traits
from fusery_compiler.ir.estimates import (
    volume,
)
from fusery_compiler.planner import byte_windows, taps, winograd
from fusery_compiler.planner.codes import Decoder
from fusery_compiler.planner.internal import RowMajor, fixed_nodes
from fusery_compiler.planner.policy import Policy

MOST_PHASES = 16
WORTH_PHASES = 2_000_000  # multiply-adds; each phase is one more kernel to compile


def expand_windows(graph: Graph, policy: Policy) -> Graph:
    fixed, originals, decoder = fixed_nodes(graph), iter(graph.nodes), Decoder()

    def expand(node: Node, original: Node) -> Node:
        if isinstance(node.op, Pool):
            return _pool(_trimmed(node.op, node.operands[0].shape), node.operands[0], decoder)
        if not isinstance(node.op, Conv):
            return node
        x, w = node.operands
        op, is_fixed, has_codes = node.op, original.operands[1] in fixed, decoder.decode(w)
        traits = (
            Traits() if policy.is_scripted or has_codes else policy.on(node.device).backend.traits
        )
        may_transform = traits.winograd
        if not (is_fixed or has_codes) and _is_for_filters(op, w, node):
            x, grad = ops.move_axis(x, 0, 1), ops.move_axis(w, 0, 1)
            shape = grad.shape[1], x.shape[1], *node.shape[2:]
            if tile := may_transform and winograd.best_tile(op, shape, grad.spec, False):
                return ops.move_axis(winograd.for_filters(op, x, grad, tile), 0, 1)
            return ops.move_axis(filter_product(op, grad, x, shape), 0, 1)
        if tile := may_transform and winograd.best_tile(op, w.shape, node.spec, is_fixed):
            return winograd.convolve(op, x, w, node.shape[2:], tile, is_fixed)
        return _by_phases(op, *byte_windows.with_whole_words(op, x, w, decoder), traits.lanes)

    def rule(node: Node) -> Node:
        with origin(node.origin), on_device(node.device):
            return ops.conform(expand(node, next(originals)), node.shape)

    return graph.rewrite(rule)


def _is_for_filters(op: Conv, w: Node, result: Node) -> bool:
    """Whether it has the form of the gradient of some filters, with a cotangent for its window."""
    plain = op.groups == 1 and {*op.strides, *op.dilations} == {1} and w.spec.kind == "f"
    return plain and not any(map(is_open, result.shape[2:])) and is_wide(w.shape, result.shape)


def _trimmed(op: Pool, shape: Shape) -> Pool:
    """Without the last taps, if they never meet x. Some models pool a whole image in that way."""
    window, after = list(op.window), list(op.after)
    for axis, (size, before, gap) in enumerate(zip(shape[-len(window) :], op.before, op.dilations)):
        if not any(map(is_open, (size, before, after[axis]))):
            spare = max(window[axis] - max(-(-(before + size) // gap), 1), 0)
            window[axis] -= spare
            after[axis] -= spare * gap
    return replace(op, window=tuple(window), after=tuple(after))


def _pool(op: Pool, x: Node, decoder: Decoder) -> Node:
    def pooled(x: Node) -> Node:
        padded = ops.pad(x, op.before, op.after, ops.constant(identity(op.fn, x.dtype)))
        windows = op.windows(padded)
        return ops.reduce(op.fn, windows, range(x.ndim, windows.ndim))

    return byte_windows.on_codes(pooled, op, x, decoder) or pooled(x)


def _by_phases(op: Conv, x: Node, w: Node, lanes: int) -> Node:
    """A transposed convolution, without multiplying by the zeros between x's elements.

    With those `s` apart, every s-th output meets x under the same taps. So each such phase of the
    outputs is a plain convolution with those taps, and the phases are then interleaved.
    """
    result = op.infer(x.spec, w.spec)
    spread = [i for i, s in enumerate(op.spacing) if s > 1 == op.strides[i] == op.dilations[i]]
    is_even = spread and all(w.shape[2 + i] % op.spacing[i] == 0 for i in spread)
    if is_even and lanes and op.groups == 1 and not any(map(is_open, op.before)):
        return _phases_as_filters(op, x, w, spread, result.shape, lanes)
    work = volume(result.shape) * math.prod(w.shape[1:])
    if (
        any(map(is_open, op.before))
        or not spread
        or math.prod(op.spacing) > MOST_PHASES
        or work < WORTH_PHASES
    ):
        match taps.best_direction(op, x, w, result.shape, lanes):
            case "groups":
                return taps.across_groups(op, x, w, lanes)
            case "rows":
                return taps.along_rows(op, x, w, result.shape, lanes)
        return _product(op, x, w)
    axis = spread[0]
    spacing, size = op.spacing[axis], result.shape[2 + axis]
    count = (size + spacing - 1) // spacing
    shape = _with((result.shape[0], *result.shape[2:], result.shape[1]), 1 + axis, count)

    def phase(number: int) -> Node:
        before, first = divmod(op.before[axis] - number, spacing)
        kept = ops.sliced(w, [slice(None)] * (2 + axis) + [slice(first, None, spacing)])
        if not kept.spec.size:
            return ops.full(shape, 0, x.dtype)
        after = count + kept.shape[2 + axis] - 1 - before - x.shape[2 + axis]
        plain = replace(
            op,
            before=_with(op.before, axis, before),
            after=_with(op.after, axis, after),
            spacing=_with(op.spacing, axis, 1),
        )
        return ops.conform(ops.move_axis(_by_phases(plain, x, kept, lanes), 1, -1), shape)

    apart = (*shape[: 2 + axis], 1, *shape[2 + axis :])
    stack = ops.concat([ops.reshape(phase(n), apart) for n in range(spacing)], 2 + axis)
    joined = ops.reshape(RowMajor()(stack), _with(shape, 1 + axis, count * spacing))
    return ops.move_axis(ops.sliced(joined, [slice(None)] * (1 + axis) + [slice(size)]), -1, 1)


def _phases_as_filters(
    op: Conv, x: Node, w: Node, spread: list[int], result: Shape, lanes: int
) -> Node:
    """Where all phases have as many taps, one convolution gives them side by side."""
    filters, channels, *window = w.shape
    rank = len(window)
    steps = [spacing if axis in spread else 1 for axis, spacing in enumerate(op.spacing)]
    skipped = [step - 1 - pad % step for step, pad in zip(steps, op.before)]
    counts = [(size + n + step - 1) // step for size, n, step in zip(result[2:], skipped, steps)]
    window = [size // step for size, step in zip(window, steps)]
    before, after = [pad // step for pad, step in zip(op.before, steps)], list(op.after)
    for axis in spread:
        after[axis] = counts[axis] + window[axis] - 1 - before[axis] - x.shape[2 + axis]
    spacing = tuple(old // step for old, step in zip(op.spacing, steps))
    plain = replace(op, before=tuple(before), after=tuple(after), spacing=spacing)

    phases, taps_of = range(3, 2 * rank + 2, 2), range(2, 2 * rank + 2, 2)
    w = ops.flip(ops.reshape(w, (filters, channels, *chain(*zip(window, steps)))), phases)
    w = ops.reshape(
        ops.transpose(w, (*phases, 0, 1, *taps_of)), (math.prod(steps) * filters, channels, *window)
    )
    y = ops.move_axis(_by_phases(plain, x, w, lanes), 1, -1)
    y = ops.conform(y, (result[0], *counts, w.shape[0]))
    y = ops.reshape(y, (result[0], *counts, *steps, filters))
    interleaved = chain(*zip(range(1, rank + 1), range(rank + 1, 2 * rank + 1)))
    y = ops.transpose(y, (0, *interleaved, 2 * rank + 1))
    y = ops.reshape(y, (result[0], *(n * step for n, step in zip(counts, steps)), filters))
    for axis, (first, size) in enumerate(zip(skipped, result[2:])):
        y = ops.slice_axis(y, 1 + axis, first, first + size)
    return ops.move_axis(y, -1, 1)


def _with(sizes: Shape, axis: int, size: int) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def _product(op: Conv, x: Node, w: Node) -> Node:
    rank, groups = x.ndim - 2, op.groups
    filters, channels, *window = w.shape
    x = ops.move_axis(x, 1, -1)
    x = RowMajor()(ops.pad(x, (*op.before, 0), (*op.after, 0), 0, (*op.spacing, 1)))
    windows = Windows(tuple(window), op.strides, op.dilations)(ops.move_axis(x, -1, 1))
    windows = ops.move_axis(windows, 1, -1)  # [batch, *positions, *window, channels]
    positions = windows.shape[: rank + 1]
    rows, places = math.prod(positions), math.prod(window)
    a = ops.move_axis(ops.reshape(windows, (rows, places, groups, channels)), 2, 0)
    b = ops.transpose(ops.reshape(w, (groups, filters // groups, channels, places)), (0, 3, 2, 1))
    product = ops.matmul(
        ops.reshape(a, (groups, rows, places * channels)),
        ops.reshape(b, (groups, places * channels, filters // groups)),
    )
    result = ops.reshape(ops.move_axis(product, 0, 1), (*positions, filters))
    return ops.move_axis(result, -1, 1)
