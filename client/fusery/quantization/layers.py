"""Finds the products, convolutions and look-ups that read weights, and how they read them."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusery.errors import ArgumentError
from fusery.graph import Graph, Node, topological
from fusery.graph import primitives as p
from fusery.graph.graph import input_of
from fusery.graph.interpreter import evaluate
from fusery.graph.spec import Array
from fusery.runtime import arrays

_MOVES = (p.Reshape, p.Transpose, p.Slice, p.Concat)
_UNCHANGED = (p.Cast, p.StopGradient)  # as far as a value that is about to be rounded cares
_ARITHMETIC = tuple(map(p.Binary, ("add", "sub", "mul", "div")))


@dataclass(frozen=True, eq=False)
class Layer:
    """A node with an operand that is made of weights, and is summed along one axis."""

    node: Node
    side: int  # which operand that is
    view: Node  # the operand, before it is repeated for each matrix of a stack
    axis: int  # of the view
    weights: Mapping[str, Array]  # those behind the view, the largest first
    is_fixed: bool  # its other operands do not vary either
    is_inner: bool  # a look-up whose rows only join what products have made

    @property
    def name(self) -> str:
        return next(iter(self.weights))

    @property
    def is_lookup(self) -> bool:
        return isinstance(self.node.op, p.Gather)

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.node.op, p.Conv)

    @property
    def channels(self) -> int:
        return self.view.shape[self.axis]

    @property
    def depth(self) -> int:
        """How many weights go into one element of the result."""
        return math.prod(self.view.shape[1:]) if self.is_convolution else self.channels

    @property
    def rows(self) -> int:
        return self.view.spec.size // self.depth

    def values(self) -> Array:
        """The view, with its summed axis last. Only a few views, such as a join, make a copy."""
        return np.moveaxis(_evaluate(self.view, self.weights), self.axis, -1)

    @cached_property
    def identity(self) -> Hashable:
        """Equal for layers that read the same numbers in the same order, as tied ones do."""
        values = self.values().squeeze()
        if np.may_share_memory(values, self.weights[self.name]):
            return values.ctypes.data, values.shape, values.strides, values.dtype, self.depth
        return _steps(self.view), self.axis, self.depth


def layers_of(graph: Graph) -> list[Layer]:
    views: set[Node] = set()
    varying: set[Node] = set()
    multiplied: set[Node] = set()  # what comes after a product
    readers = []
    for node in graph.nodes:
        if _varies(node) or not varying.isdisjoint(node.operands):
            varying.add(node)
            if isinstance(node.op, p.MatMul | p.Conv) or not multiplied.isdisjoint(node.operands):
                multiplied.add(node)
        elif _is_view(node, views):
            views.add(node)
            continue
        readers += [(node, side, axis) for side, axis in _summed_axes(node)]
    layers = []
    for node, side, axis in readers:
        view = _unstacked(node.operands[side], views)
        if view in views and view.spec.size:
            inner = isinstance(node.op, p.Gather) and _only_joins(node, graph, multiplied)
            weights = _weights(view, graph)
            layers.append(
                Layer(node, side, view, axis % view.ndim, weights, node not in varying, inner)
            )
    return layers


def multiplied_in_bodies(graph: Graph) -> set[str]:
    """The names of the weights that reach a product or a convolution inside a loop or a branch."""
    found: set[str] = set()

    def visit(inner: Graph, behind: dict[Node, set[str]]) -> None:
        for node in inner.nodes:
            names = [behind.get(x, set()) for x in node.operands]
            if isinstance(node.op, p.MatMul | p.Conv) and inner is not graph:
                found.update(*names)
            elif isinstance(node.op, (*_MOVES, *_UNCHANGED, p.Broadcast)) or all(names):
                behind.setdefault(node, set()).update(*names)
            for body in node.op.bodies:
                visit(body, dict(zip(reversed(body.inputs), map(set, reversed(names)))))

    weights = (x for x in graph.inputs if input_of(x).weight and x.spec.kind == "f" and x.ndim > 1)
    if graph.has_bodies:
        visit(graph, {x: {input_of(x).name} for x in weights})
    return found


def _varies(node: Node) -> bool:
    """From call to call, or under differentiation."""
    if isinstance(node.op, p.Input):
        return not node.op.weight
    return isinstance(node.op, p.Watch | p.Derivative) or bool(node.op.open_sizes())


def _is_view(node: Node, views: set[Node]) -> bool:
    """Whether a node that does not vary is a float weight that is moved, scaled or added to."""
    if node.spec.kind != "f":
        return False
    if isinstance(node.op, p.Input):
        return True
    if isinstance(node.op, p.Gather):  # such as a permutation, but not a few rows of a table
        return node.operands[0] in views and node.spec.size >= node.operands[0].spec.size
    if node.op in _ARITHMETIC:
        return not views.isdisjoint(node.operands)
    return isinstance(node.op, _MOVES + _UNCHANGED) and views.issuperset(node.operands)


def _only_joins(rows: Node, graph: Graph, multiplied: set[Node]) -> bool:
    """Rotary angles and masks do. An embedding starts a model's work."""
    waiting, seen, joins = [rows], {rows}, []
    while waiting:
        node = waiting.pop()
        for user in set(graph.users[node]) - seen:
            seen.add(user)
            if isinstance(user.op, (*_MOVES, *_UNCHANGED, p.Broadcast)) or user.op == p.Unary(
                "neg"
            ):
                waiting.append(user)
            else:
                others = set(user.operands) - {node}
                joins.append(isinstance(user.op, p.Elementwise) and bool(others & multiplied))
    return bool(joins) and all(joins)


def _summed_axes(node: Node) -> list[tuple[int, int]]:
    """The operands that may be weights, each with the axis along which its blocks lie."""
    match node:
        case Node(p.MatMul()):
            return [(0, -1), (1, -2)]
        case Node(p.Conv()):
            return [(1, 1)]
        case Node(p.Gather(), [table, *indices]) if table.ndim > len(indices):
            return [(0, -1)]
    return []


def _unstacked(operand: Node, views: set[Node]) -> Node:
    match operand:
        case Node(p.Broadcast(), [x]) if x in views and x.shape[-2:] == operand.shape[-2:]:
            return x
    return operand


def _weights(view: Node, graph: Graph) -> dict[str, Array]:
    inputs = [node for node in topological([view]) if isinstance(node.op, p.Input)]
    inputs.sort(key=lambda node: (node.spec.kind != "f", -node.spec.size))
    names = [input_of(node).name for node in inputs]
    ports = {port.name: port for port in graph.binding.inputs}
    for name in names:
        if name not in graph.weights:
            raise ArgumentError(
                f"weight '{name}' has no value to quantise",
                hint="give it one with graph.replace(weights=...), or --weights",
            )
    return {name: arrays.checked(graph.weights[name], ports[name]) for name in names}


def _evaluate(view: Node, weights: Mapping[str, Array]) -> Array:
    if isinstance(view.op, p.Input):
        return weights[view.op.name]
    if not isinstance(view.op, _MOVES + _UNCHANGED):
        inputs = [node for node in topological([view]) if isinstance(node.op, p.Input)]
        return evaluate([view], {node: weights[input_of(node).name] for node in inputs})[0]
    operands = [_evaluate(x, weights) for x in view.operands]
    if len({x.dtype for x in operands}) > 1:
        operands = [x.astype(view.dtype) for x in operands]
    return operands[0] if isinstance(view.op, _UNCHANGED) else view.op.evaluate(*operands)


def _steps(view: Node) -> Hashable:
    numbers = {node: number for number, node in enumerate(topological([view]))}
    return tuple((node.op, *(numbers[x] for x in node.operands)) for node in numbers)
