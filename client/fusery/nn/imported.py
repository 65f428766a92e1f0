"""A graph as a module, so that an imported model can be fine-tuned or built upon."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fusery.array import Tensor
from fusery.errors import ArgumentError
from fusery.graph import Graph, Node, ops
from fusery.graph.gradients import dims_for, float_inputs, substitute
from fusery.graph.graph import input_of
from fusery.graph.node import current_origin
from fusery.nn.module import Module
from fusery.nn.operands import Value, node_of
from fusery.sizes import dims_in, is_open
from fusery.sizes.solving import check_range
from fusery.trees import flatten


class GraphModule(Module):
    """Its parameters are copies of the weights that the shell patterns in `train` match.

    The other weights stay fixed. It is called as the compiled graph would be.
    """

    def __init__(self, graph: Graph, train: str | Iterable[str] = "*") -> None:
        self.graph = graph
        names = [name for name in float_inputs(graph, train) if name in graph.weights]
        self.weights = {name: np.array(graph.weights[name], order="C") for name in names}

    def forward(self, *args: Value, **named: Value) -> Any:
        graph = self.graph
        passed = [input_of(node).name for node in graph.inputs if not input_of(node).weight]
        leaves = flatten(args)[0]
        if sorted([*passed[: len(leaves)], *named]) != sorted(passed) or len(leaves) > len(passed):
            raise ArgumentError(f"the graph takes {', '.join(passed)}", where=current_origin())
        values = {**graph.weights, **self.weights, **dict(zip(passed, leaves)), **named}
        needed = [*graph.slots, *(node for node in graph.inputs if node.spec.is_open)]
        inputs = _at_their_sizes({node: _fitted(node, values) for node in needed})
        outputs = [Tensor(node) for node in substitute(graph, inputs)]
        if graph.results:
            return graph.results.unflatten(outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _fitted(node: Node, values: dict[str, Value]) -> Node:
    name = input_of(node).name
    if name not in values:
        raise ArgumentError(f"the graph has no value for its weight '{name}'")
    given = node_of(values[name])
    if (given.ndim, given.spec.kind) != (node.ndim, node.spec.kind):
        raise _misfit(node, given)
    return ops.cast(given, node.dtype)


def _at_their_sizes(inputs: dict[Node, Node]) -> dict[Node, Node]:
    """The graph holds only for sizes that agree, and that lie within its bounds."""
    dims, checked = dims_for(inputs), {}
    for node, given in inputs.items():
        shape = node.spec.at(dims).shape
        if (given := ops.conform(given, shape)).shape != shape:
            raise _misfit(node, given)
        for dim in dims_in(node.shape):
            if not is_open(size := dims[dim]):
                check_range(dim, size, f"'{input_of(node).name}'")
            given = ops.require(ops.require(given, dim.min, size), size, dim.max)
        checked[node] = given
    return checked


def _misfit(node: Node, given: Node) -> ArgumentError:
    message = f"'{input_of(node).name}' must be {node.spec}, not {given.spec}"
    return ArgumentError(message, where=current_origin())
