"""What quantising does to results, from one build that runs both graphs side by side."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusery.client import Client
from fusery.errors import ArgumentError
from fusery.graph import Graph, Node, ops, topological
from fusery.graph.primitives import DefineSize, Input
from fusery.graph.spec import FLOAT64
from fusery.quantization.formats import Block
from fusery.quantization.narrowing import Narrower
from fusery.quantization.quantizing import graphs_of, narrow_layers


@dataclass(frozen=True)
class LayerError:
    weight: str
    format: str
    own: float  # when the layer is given the float graph's input
    total: float  # with all that the layers before it have added


@dataclass(frozen=True)
class Errors:
    """Each is the norm of the difference, over that of the float graph's value."""

    layers: tuple[LayerError, ...]
    outputs: dict[str, float]

    def __str__(self) -> str:
        rows = [("weight", "format", "own", "total")]
        rows += [(x.weight, x.format, f"{x.own:.2%}", f"{x.total:.2%}") for x in self.layers]
        rows += [(name, "output", "", f"{error:.2%}") for name, error in self.outputs.items()]
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{a:{width}}  {b:8} {c:>7} {d:>7}" for a, b, c, d in rows)


def quantization_errors(
    graph: Graph,
    format: str,
    samples: Iterable[Any],
    block: Block = None,
    activations: bool = True,
    skip: str | Iterable[str] = (),
    client: Client | None = None,
) -> Errors:
    """The errors that `quantize` causes with these settings, layer by layer.

    A sample is what one call takes: an array, a tuple of arguments, or a dict of them by name.
    """
    graph, *others = graphs_of(graph)
    if others:
        raise ArgumentError("errors are measured on one graph", hint="choose one of the shapes")
    calls = [samples] if isinstance(samples, np.ndarray | Mapping) else list(samples or ())
    if not calls:
        raise ArgumentError("there are no samples", hint="pass a list with the inputs of each call")
    narrow = narrow_layers([graph], format, block, activations, skip, progress=True)
    narrower = Narrower(activations)
    layers = {layer.node: layer for layer in narrow}
    new: dict[Node, Node] = {}
    pairs = []
    for node in graph.nodes:
        is_shared = isinstance(node.op, DefineSize)  # or the values could not be compared
        new[node] = node if is_shared else node.with_operands(new[x] for x in node.operands)
        if layer := layers.get(node):
            new[node] = narrower.apply(layer, narrow[layer], new[node])
            pairs += [(node, narrower.apply(layer, narrow[layer], node)), (node, new[node])]
    pairs += [(node, new[node]) for node in graph.outputs]
    errors = iter(_relative_errors(graph, pairs, calls, client or Client()))
    found = [LayerError(x.name, narrow[x].format.name, next(errors), next(errors)) for x in narrow]
    return Errors(tuple(found), dict(zip(graph.output_names, errors)))


def _relative_errors(
    graph: Graph, pairs: list[tuple[Node, Node]], calls: list[Any], client: Client
) -> list[float]:
    squares = ops.concat([part for pair in pairs for part in _squares(*pair)], 0)
    read = [node for node in topological([squares]) if isinstance(node.op, Input)]
    inputs = dict.fromkeys([*graph.inputs, *read])
    both = graph.replace(
        outputs=[squares], inputs=inputs, output_names=None, donated={}, results=None
    )
    run = client.compile(both).load()
    sums = [
        run(**x) if isinstance(x, Mapping) else run(*x) if isinstance(x, tuple) else run(x)
        for x in calls
    ]
    differences, sizes = np.sum(sums, 0, np.float64).reshape(-1, 2).T
    return list(
        map(float, np.sqrt(differences) / np.sqrt(np.maximum(sizes, np.finfo(FLOAT64).tiny)))
    )


def _squares(exact: Node, rough: Node) -> list[Node]:
    """The sums of squares of the difference and of the value. Equal infinities count for none."""
    exact, rough = ops.cast(exact, FLOAT64), ops.cast(rough, FLOAT64)
    difference = ops.select(ops.compare("eq", exact, rough), 0, exact - rough)
    size = ops.select(ops.compare("eq", ops.unary("abs", exact), np.inf), 0, exact)
    return [ops.reshape(ops.reduce("add", x * x), [1]) for x in (difference, size)]
