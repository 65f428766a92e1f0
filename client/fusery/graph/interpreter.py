"""The reference interpreter: what compiled code is checked against, never a stand-in for it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusery.errors import ArgumentError, FuseryError
from fusery.graph.graph import Graph, input_of
from fusery.graph.node import Node, topological
from fusery.graph.spec import Array, Spec


def evaluate(outputs: Sequence[Node], known: Mapping[Node, Array]) -> list[Array]:
    """The values of `outputs`, given those of the inputs that they need."""
    values = dict(known)
    nodes = [node for node in topological(outputs) if node not in known]
    uses = Counter([*outputs, *(x for node in nodes for x in node.operands)])
    for node in nodes:
        try:
            with np.errstate(all="ignore"):
                values[node] = np.asarray(node.op.evaluate(*[values[x] for x in node.operands]))
        except FuseryError as error:
            error.where = error.where or node.origin
            raise
        for operand in node.operands:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]
    return [values[node] for node in outputs]


def interpret(graph: Graph, /, *args: Any, **named: Any) -> list[Array]:
    """Run a graph on its inputs, given in order or by name, and on `graph.weights`."""
    passed = [input_of(node).name for node in graph.inputs if not input_of(node).weight]
    given = {**graph.weights, **dict(zip(passed, args)), **named}
    known = {}
    for node in graph.inputs:
        if (name := input_of(node).name) in given:
            known[node] = value = np.asarray(given[name])
            if (spec := Spec(value.shape, value.dtype)) != node.spec:
                raise ArgumentError(f"'{name}' must be {node.spec}, not {spec}")
    return evaluate(graph.outputs, known)
