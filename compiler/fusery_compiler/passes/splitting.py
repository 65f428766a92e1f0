"""The first pass splits each complex value into two real ones, so that no other meets one."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeAlias, cast

from fusery.errors import UnsupportedError
from fusery.graph import Graph, Node, Spec, complexes, ops, origin
from fusery.graph import primitives as p
from fusery.graph.bodies import Body
from fusery.graph.control import Control
from fusery.graph.graph import input_of
from fusery.graph.spec import BOOL, FLOAT_OF
from fusery.sizes import largest
from fusery_compiler.passes import complex_math
from fusery_compiler.passes.complex_math import Parts
from fusery_compiler.passes.constants import known_value

Value: TypeAlias = Node | Parts

_MOVES = (p.Reshape, p.Transpose, p.Broadcast, p.Slice, p.SetSlice, p.Concat, p.Windows, p.Gather)
_PART_BY_PART = (*_MOVES, p.Select, p.Require, p.Watch, p.StopGradient, p.StraightThrough)


def has_complex(graph: Graph) -> bool:
    return any(x.spec.kind == "c" for x in (*graph.inputs, *graph.every_node))


def with_real_ports(graph: Graph) -> Graph:
    """The graph for the same bytes, in the same slots, with pairs for its complex ones."""
    ports = {
        x: replace(input_of(x), spec=p.Pairs().infer(x.spec))()
        for x in graph.slots
        if x.spec.kind == "c"
    }
    if not ports and all(x.spec.kind != "c" for x in graph.outputs):
        return graph
    new = {x: p.Pairs()(port) for x, port in ports.items()}
    for node in graph.nodes:
        if node not in new:
            new[node] = node.with_operands(new[x] for x in node.operands)
    return graph.replace(
        outputs=[p.Pairs()(new[x]) if x.spec.kind == "c" else new[x] for x in graph.outputs],
        inputs=[ports.get(x, x) for x in graph.inputs],
        donated={index: ports.get(x, x) for index, x in graph.donated.items()},
        definitions=[new[x] for x in graph.definitions],
    )


def split_complex(graph: Graph) -> Graph:
    given = {x: Parts.of(p.Pairs()(x)) for x in graph.slots if x.spec.kind == "c"}
    new = _split(graph, {**given})

    def result(node: Node) -> Node:
        with origin(node.origin):
            if isinstance(value := new[node], Parts):
                return p.Pairs()(_interleaved(value))
            source = new[node.operands[0]] if isinstance(node.op, p.Pairs) else None
            return _interleaved(source) if isinstance(source, Parts) else value

    return graph.with_roots(map(result, graph.roots))


def _interleaved(z: Parts) -> Node:
    """By a transpose, which stores whole vectors, and not every other element twice."""
    if z.pairs or not z.re.ndim:
        return z.pairs or complexes.paired(z.re, z.im)
    planes = ops.concat([ops.reshape(x, (1, *x.shape)) for x in (z.re, z.im)], 0)
    return ops.move_axis(planes, 0, -1)


def _split(graph: Graph, new: dict[Node, Value]) -> dict[Node, Value]:
    for node in graph.nodes:
        if node not in new:
            with origin(node.origin):
                new[node] = _short_comparison(node, new) or _value(
                    node, [new[x] for x in node.operands]
                )
    return new


def _split_body(body: Body) -> Body:
    """It takes and gives two values in place of each complex one."""
    if not has_complex(body):
        return body
    given: dict[Node, Value] = {x: x for x in body.inputs}
    for x in body.inputs:
        if x.spec.kind == "c":
            spec = Spec(x.shape, FLOAT_OF[x.dtype])
            re, im = (p.Input(f"{input_of(x).name}.{part}", spec)() for part in ("real", "imag"))
            given[x] = Parts(re, im)
    new = _split(body, given)
    outputs, inputs, definitions = (
        _flat(new[x] for x in nodes) for nodes in (body.outputs, body.inputs, body.definitions)
    )
    return body.replace(outputs=outputs, inputs=inputs, definitions=definitions, output_names=None)


def _flat(values: Iterable[Value]) -> list[Node]:
    return [x for z in values for x in ((z.re, z.im) if isinstance(z, Parts) else (z,))]


def _value(node: Node, operands: list[Any]) -> Value:
    op = node.op
    if isinstance(op, Control):
        return op.with_bodies(_split_body)(*_flat(operands))
    if isinstance(op, p.Result):
        (control,), earlier = operands, node.operands[0].op.results[: op.index]
        first = op.index + sum(spec.kind == "c" for spec in earlier)
        spec = control.op.results[first]
        re, im = (p.Result(index, spec)(control) for index in (first, first + 1))
        return Parts(re, im) if node.spec.kind == "c" else re
    if all(x.spec.kind != "c" for x in (node, *node.operands)):
        return node.with_operands(operands)
    match op:
        case p.Constant():
            return Parts(ops.constant(op.evaluate().real), ops.constant(op.evaluate().imag))
        case p.Blank():
            re, im = (ops.blank((), FLOAT_OF[node.dtype]) for _ in range(2))
            return Parts(re, im)
        case p.Pairs():
            (z,) = operands
            return z.pairs or complexes.paired(z.re, z.im) if isinstance(z, Parts) else Parts.of(z)
        case p.Cast():
            return _cast(node, *operands)
        case p.Unary(fn):
            return complex_math.UNARY[fn](*operands)
        case p.Binary("pow") if (exponent := _literal(node.operands[1])) is not None:
            return complex_math.literal_power(operands[0], complex(exponent))
        case p.Binary(fn):
            return complex_math.BINARY[fn](*operands)
        case p.Compare(fn):
            a, b = operands
            return ops.binary("and" if fn == "eq" else "or", op(a.re, b.re), op(a.im, b.im))
        case p.MatMul() | p.Conv():
            return _product(op, *operands)
        case p.Reduce("mul", axes):
            return functools.reduce(_multiplied_out, axes, cast(Parts, operands[0]))
        case p.Scan("mul", axis):
            return _running_product(operands[0], axis)
        case p.Gradient():
            return _gradient(operands)
        case p.Tangent():
            result, seeds = operands[0], _flat(operands[1:])
            if isinstance(result, Node):
                return op(result, *seeds)
            return Parts(op(result.re, *seeds), op(result.im, *seeds))
    if not isinstance(op, _PART_BY_PART) and getattr(op, "fn", "") not in ("add", "set"):
        raise UnsupportedError(f"{op.tag} takes no complex numbers", where=node.origin)
    re, im = (op(*(getattr(x, part, x) for x in operands)) for part in ("re", "im"))
    is_real = all(z.is_real for z in operands if isinstance(z, Parts))
    return Parts(re, im, is_real=is_real and isinstance(op, _MOVES))


def _cast(node: Node, x: Value) -> Value:
    if isinstance(x, Node):
        re = ops.cast(x, FLOAT_OF[node.dtype])
        return Parts(re, ops.full_like(re, 0), is_real=True)
    if node.dtype == BOOL:
        return ~complex_math.is_zero(x)
    return x.each(lambda part: ops.cast(part, FLOAT_OF[node.dtype]))


def _literal(node: Node) -> Any:
    """The number that every element is, or None."""
    while isinstance(node.op, p.Broadcast | p.Reshape):
        node = node.operands[0]
    value = known_value(node) if node.spec.size == 1 else None
    return None if value is None else value.item()


def _short_comparison(node: Node, new: dict[Node, Value]) -> Node | None:
    """`abs(z) > 2`, as in an escape-time fractal, compares squares and takes no root."""
    if node.op not in (p.Compare("lt"), p.Compare("le")):
        return None
    for side, bound in (node.operands, node.operands[::-1]):
        match side:
            case Node(p.Reshape(), [Node(p.Slice(starts), [Node(p.Pairs(), [length])])]) if (
                length.op == p.Unary("abs") and length.shape == side.shape and not any(starts)
            ):
                z, limit = new[length.operands[0]], _literal(bound)
                if isinstance(z, Parts) and limit is not None and 2**-40 < limit < 2**40:
                    return _compared_with(z, ops.full_like(side, limit), node, side)
    return None


def _compared_with(z: Parts, limit: Node, comparison: Node, side: Node) -> Node:
    square = z.re * z.re + z.im * z.im
    if side is comparison.operands[0]:
        return comparison.op(square, limit * limit)
    # An infinite part makes the magnitude infinite, even beside a NaN.
    beyond = [complex_math.is_infinite(part) for part in (z.re, z.im)]
    return functools.reduce(operator.or_, beyond, comparison.op(limit * limit, square))


def _product(op: p.MatMul | p.Conv, a: Parts, b: Parts) -> Parts:
    if a.is_real or b.is_real:
        return b.each(lambda x: op(a.re, x)) if a.is_real else a.each(lambda x: op(x, b.re))
    return Parts(op(a.re, b.re) - op(a.im, b.im), op(a.re, b.im) + op(a.im, b.re))


def _between(z: Parts, axis: int, start: int | None, stop: int | None, step: int = 1) -> Parts:
    return z.each(lambda x: ops.slice_axis(x, axis, start, stop, step))


def _with_ones(z: Parts, axis: int, count: int) -> Parts:
    before, after = [count * (i == axis) for i in range(z.re.ndim)], [0] * z.re.ndim
    return Parts(ops.pad(z.re, before, after, 1), ops.pad(z.im, before, after, 0))


def _multiplied_out(z: Parts, axis: int) -> Parts:
    """The product along an axis, by halves."""
    size = z.re.shape[axis]
    width = 1 << max(largest(size) - 1, 0).bit_length()
    z = _with_ones(z, axis, width - size)
    while width := width // 2:
        z = _between(z, axis, 0, width) * _between(z, axis, width, None)
    return z


def _running_product(z: Parts, axis: int) -> Parts:
    """Each step doubles the number of factors that an element holds."""
    shape = z.re.shape
    for bit in range(max(largest(shape[axis]) - 1, 0).bit_length()):
        earlier = _between(_with_ones(z, axis, 1 << bit), axis, 0, shape[axis])
        has_earlier = ops.compare("ge", ops.iota(shape, axis), 1 << bit)
        z = complex_math.choose(has_earlier, z * earlier.each(lambda x: ops.conform(x, shape)), z)
    return z


def _gradient(operands: list[Value]) -> Value:
    """As in JAX, cotangents and gradients are the conjugates of what the two parts' would be."""
    watched, *rest = operands
    results, cotangents = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    seeds = _flat(
        [*results, *(Parts(z.re, -z.im) if isinstance(z, Parts) else z for z in cotangents)]
    )
    if isinstance(watched, Node):
        return p.Gradient()(watched, *seeds)
    return Parts(p.Gradient()(watched.re, *seeds), -p.Gradient()(watched.im, *seeds))
