"""Asking for gradients of a graph that already exists, such as an imported model."""

import difflib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from fusery import sizes
from fusery.errors import ArgumentError
from fusery.graph import ops
from fusery.graph.graph import Graph, input_of
from fusery.graph.node import Node, origin
from fusery.graph.primitives import DefineSize, Gradient, Input, Watch
from fusery.sizes import Dim
from fusery.sizes.solving import Solver
from fusery.trees import LEAF, Tree


def dims_for(inputs: Mapping[Node, Node]) -> dict[Dim, int]:
    """The sizes that stand for the dims of some inputs, in the nodes that replace those."""
    dims: dict[Dim, int] = {}
    given = [node.shape for node in inputs.values()]
    for dim, (axis, scale, rest) in Solver([node.shape for node in inputs], []).steps.items():
        size = given[axis.array][axis.number] - sizes.substitute(rest, dims)
        dims[dim] = size // (sizes.substitute(scale, dims) or 1)
    return dims


def substitute(
    graph: Graph, inputs: Mapping[Node, Node], defined: Mapping[Dim, Dim] | None = None
) -> list[Node]:
    """The graph's outputs, computed from other nodes in place of some of its inputs.

    Where those have other sizes in place of the graph's dims, so have the outputs.
    `defined` gives other names and bounds to dims that depend on data.
    """
    dims = dims_for(inputs)
    new = {old: ops.conform(node, old.spec.at(dims).shape) for old, node in inputs.items()}
    for node in graph.nodes:
        if node in new:
            continue
        operands = [new[x] for x in node.operands]
        with origin(node.origin):
            if isinstance(node.op, DefineSize):
                dim = defined[node.op.dim] if defined else node.op.dim
                fresh = ops.define_size(operands[0], dim.max, dim.min, dim.name if defined else "")
                dims[node.op.dim] = fresh
                new[node] = fresh.source
            elif dims and not isinstance(node.op, Input):
                new[node] = node.op.at(dims)(*_agreeing(node, operands, dims))
            else:  # by a call, which a loop or a branch that is being made takes note of
                new[node] = node if tuple(operands) == node.operands else node.op(*operands)
    return [new[node] for node in graph.outputs]


def _agreeing(node: Node, operands: list[Node], dims: Mapping[Dim, int]) -> list[Node]:
    """Sizes that were spelled alike need not be so once they are simplified under other bounds."""
    return [ops.conform(new, old.spec.at(dims).shape) for old, new in zip(node.operands, operands)]


def float_inputs(graph: Graph, patterns: str | Iterable[str]) -> dict[str, Node]:
    """The float inputs with these names, and the float weights that these shell patterns match."""
    floats = {input_of(node).name: node for node in graph.inputs if node.spec.kind in "fc"}
    weights = [name for name, node in floats.items() if input_of(node).weight]
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = [pattern] if pattern in floats else [n for n in weights if fnmatchcase(n, pattern)]
        if not found:
            near = difflib.get_close_matches(pattern, floats, cutoff=0)
            raise ArgumentError(
                f"no float weight or input matches '{pattern}'",
                hint=f"the nearest names are {', '.join(near)}" if near else None,
            )
        chosen.update(found)
    return {name: node for name, node in floats.items() if name in chosen}


def with_gradients(
    graph: Graph, weights: str | Iterable[str] = "*", output: str | None = None
) -> Graph:
    """The graph with a further output `grad.NAME` for each of the chosen weights or inputs.

    They are gradients of `output`, by default the first one. If that is not a single number, the
    graph also takes its cotangent, as a last input named `grad.OUTPUT`.
    """
    names = graph.output_names
    index = names.index(output) if output in names else 0
    if not names or output not in (None, *names):
        raise ArgumentError(f"there is no output '{output}'", hint=f"use one of {', '.join(names)}")
    watched = {node: Watch()(node) for node in float_inputs(graph, weights).values()}
    outputs = substitute(graph, watched)
    result, inputs, arguments = outputs[index], list(graph.inputs), graph.arguments
    if result.spec.size == 1:
        cotangent = ops.full_like(result, 1)
    else:
        cotangent = Input(f"grad.{names[index]}", result.spec)()
        inputs.append(cotangent)
        arguments = arguments and Tree(arguments.kind, (*arguments.children, LEAF))
    return graph.replace(
        outputs=[*outputs, *(Gradient()(x, result, cotangent) for x in watched.values())],
        output_names=[*names, *(f"grad.{input_of(node).name}" for node in watched)],
        inputs=inputs,
        arguments=arguments,
        results=None,
        definitions=(),
    )
