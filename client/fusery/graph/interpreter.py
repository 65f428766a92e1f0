"""The reference interpreter: what compiled code is checked against, never a stand-in for it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusery.errors import ArgumentError, FuseryError
from fusery.graph.graph import Graph, conditions_of, input_of
from fusery.graph.node import Node, topological
from fusery.graph.primitives import DefineSize
from fusery.graph.spec import Array, Spec
from fusery.sizes import Dim
from fusery.sizes.solving import Solver, check_range, unmet


def evaluate(
    outputs: Sequence[Node], known: Mapping[Node, Array], dims: Mapping[Dim, int] | None = None
) -> list[Array]:
    """The values of `outputs`, given those of the inputs. Definitions of sizes must come first."""
    values, dims = dict(known), dict(dims or {})
    nodes = [node for node in topological(outputs) if node not in known]
    uses = Counter([*outputs, *(x for node in nodes for x in node.operands)])
    for node in nodes:
        try:
            with np.errstate(all="ignore"):
                value = _step(node, [values[x] for x in node.operands], dims)
            values[node] = value if node.op.bodies else np.asarray(value)
        except FuseryError as error:
            error.where = error.where or node.origin
            raise
        for operand in node.operands:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]
    return [values[node] for node in outputs]


def _step(node: Node, operands: list[Array], dims: dict[Dim, int]) -> Array:
    if isinstance(node.op, DefineSize):
        dims[node.op.dim] = int(operands[0])
        check_range(node.op.dim, dims[node.op.dim], "the data")
    elif dims:
        for condition in conditions_of(node):
            if condition.at(dims).never_holds:
                raise unmet(condition, dims)
    return node.op.at(dims).evaluate(*operands)


def interpret(graph: Graph, /, *args: Any, **named: Any) -> list[Array]:
    """Run a graph on its inputs, given in order or by name, and on `graph.weights`."""
    passed = [input_of(node).name for node in graph.inputs if not input_of(node).weight]
    given = {**graph.weights, **dict(zip(passed, args)), **named}
    known = {
        node: np.asarray(given[name])
        for node in graph.inputs
        if (name := input_of(node).name) in given
    }
    fitting = {node: value.shape for node, value in known.items() if value.ndim == node.ndim}
    solver = Solver([node.shape for node in fitting], [input_of(node).name for node in fitting])
    dims = solver.solve(list(fitting.values()))
    for node, value in known.items():
        if (spec := Spec(value.shape, value.dtype)) != node.spec.at(dims):
            raise ArgumentError(f"'{input_of(node).name}' must be {node.spec}, not {spec}")
    return evaluate(graph.roots, known, dims)[len(graph.definitions) :]
