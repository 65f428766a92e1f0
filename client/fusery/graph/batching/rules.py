"""For each primitive, the same for all the examples of a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from fusery.graph import control, ops
from fusery.graph import primitives as p
from fusery.graph.node import Node, Primitive
from fusery.graph.spec import Spec
from fusery.sizes import is_open

R = TypeVar("R", bound=Callable[..., Node])


@dataclass(frozen=True)
class Value:
    """Each example's own value, along the first axis of `node`, or else one that all share."""

    node: Node
    varies: bool
    count: int  # of the examples

    @property
    def each(self) -> Node:
        """With that axis, in either case."""
        if self.varies:
            return self.node
        return ops.broadcast_to(self.node, (self.count, *self.node.shape))

    @property
    def spec(self) -> Spec:
        """Of one example."""
        return Spec(self.node.shape[self.varies :], self.node.dtype)


# A rule takes a primitive and a `Value` for each operand, of which at least one varies.
RULES: dict[type[Primitive], Callable[..., Node]] = {}


def batching_of(*kinds: type[Primitive]) -> Callable[[R], R]:
    def register(rule: R) -> R:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def rule_for(kind: type[Primitive]) -> Callable[..., Node] | None:
    return next((RULES[base] for base in kind.__mro__ if base in RULES), None)


def one_by_one(
    function: Callable[..., Sequence[Node]], values: Sequence[Value], results: Sequence[Spec]
) -> list[Node]:
    """A loop over the examples, for what they cannot do together."""
    count = values[0].count

    def step(index: Node, *stacks: Node) -> list[Node | bool]:
        own = function(*(ops.gather(x.node, index) if x.varies else x.node for x in values))
        return [True, *(ops.scatter("set", stack, x, index) for stack, x in zip(stacks, own))]

    stacks = [ops.blank((count, *spec.shape), spec.dtype) for spec in results]
    return control.loop(step, stacks, count) if count != 0 else stacks


@batching_of(p.Suppress)
def _each_alone(op: Primitive, *operands: Value) -> Node:
    spec = op.infer(*(x.spec for x in operands))
    return one_by_one(lambda *own: [op(*own)], operands, [spec])[0]


_ON_TRAILING_AXES = (p.Elementwise, p.Windows, p.Pool, p.Require, p.Assert, p.Pairs)
_ON_MATRICES = (p.Factor, p.Solve, p.PseudoInverse)


@batching_of(*_ON_TRAILING_AXES, *_ON_MATRICES, p.Watch, p.StopGradient, p.StraightThrough)
def _unchanged(op: Primitive, *operands: Value) -> Node:
    return op(*(x.each for x in operands))


@batching_of(p.Scan, p.ArgSort, p.Concat, p.Fourier)
def _along_axis(op: p.Scan | p.ArgSort | p.Concat | p.Fourier, *operands: Value) -> Node:
    return replace(op, axis=op.axis + 1)(*(x.each for x in operands))


@batching_of(p.Reduce)
def _reduce(op: p.Reduce, x: Value) -> Node:
    return p.Reduce(op.fn, tuple(axis + 1 for axis in op.axes))(x.node)


@batching_of(p.Reshape, p.Broadcast)
def _to_shape(op: p.Reshape | p.Broadcast, x: Value) -> Node:
    return replace(op, shape=(x.count, *op.shape))(x.node)


@batching_of(p.Transpose)
def _transpose(op: p.Transpose, x: Value) -> Node:
    return ops.transpose(x.node, [0, *(axis + 1 for axis in op.perm)])


@batching_of(p.Slice)
def _slice(op: p.Slice, x: Value) -> Node:
    return p.Slice((0, *op.starts), (x.count, *op.shape), (1, *op.steps))(x.node)


@batching_of(p.SetSlice)
def _set_slice(op: p.SetSlice, x: Value, patch: Value) -> Node:
    return p.SetSlice((0, *op.starts), (1, *op.steps))(x.each, patch.each)


def _with_example(indices: Sequence[Value]) -> list[Node]:
    each = [index.each for index in indices]
    return [ops.iota(each[0].shape, 0), *each]


@batching_of(p.Gather)
def _gather(op: p.Gather, x: Value, *indices: Value) -> Node:
    if not x.varies:
        return op(x.node, *(index.each for index in indices))
    if any(index.varies for index in indices):
        return op(x.node, *_with_example(indices))
    gathered = op(ops.move_axis(x.node, 0, len(indices)), *(index.node for index in indices))
    return ops.move_axis(gathered, indices[0].node.ndim, 0)


@batching_of(p.Scatter)
def _scatter(op: p.Scatter, x: Value, updates: Value, *indices: Value) -> Node:
    if any(index.varies for index in indices):
        return op(x.each, updates.each, *_with_example(indices))
    behind = ops.move_axis(x.each, 0, len(indices))
    patch = ops.move_axis(updates.each, 0, indices[0].node.ndim)
    return ops.move_axis(op(behind, patch, *(index.node for index in indices)), len(indices), 0)


def _swapped(x: Node) -> Node:
    return ops.move_axis(x, -1, -2)


@batching_of(p.MatMul)
def _matmul(op: p.MatMul, a: Value, b: Value) -> Node:
    if a.varies and b.varies:
        return op(a.node, b.node)
    if a.varies:
        return _by_shared(a.node, b.node)
    return _swapped(_by_shared(_swapped(b.node), _swapped(a.node)))


def _by_shared(a: Node, shared: Node) -> Node:
    """The examples' rows are the rows of one product."""
    count, *stack, rows, depth = a.shape
    tall = ops.reshape(ops.move_axis(a, 0, -3), (*stack, count * rows, depth))
    product = ops.reshape(p.MatMul()(tall, shared), (*stack, count, rows, shared.shape[-1]))
    return ops.move_axis(product, -3, 0)


@batching_of(p.Conv)
def _conv(op: p.Conv, x: Value, w: Value) -> Node:
    """Examples are more images, or more filters, or if they are both, more groups."""
    count, (images, channels, *sizes), (filters, *window) = x.count, x.spec.shape, w.spec.shape
    result = op.infer(x.spec, w.spec).shape
    if not w.varies:
        stacked = op(ops.reshape(x.node, (count * images, channels, *sizes)), w.node)
        return ops.reshape(stacked, (count, *result))
    if is_open(count) or count == 0 or (op.groups > 1 and not x.varies):
        return _each_alone(op, x, w)
    image = x.node
    if x.varies:
        op = replace(op, groups=op.groups * count)
        image = ops.reshape(ops.move_axis(image, 0, 1), (images, count * channels, *sizes))
    wide = op(image, ops.reshape(w.node, (count * filters, *window)))
    return ops.move_axis(ops.reshape(wide, (images, count, *result[1:])), 1, 0)
