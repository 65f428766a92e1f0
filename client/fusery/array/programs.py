"""The programs that `jit` and lazy tensors have loaded, so that an equal graph loads once."""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

from fusery.graph import Graph, Node
from fusery.graph.graph import input_of
from fusery.graph.primitives import Input
from fusery.options import Options

if TYPE_CHECKING:
    from fusery.client import Client
    from fusery.runtime import Program

_MOST_PROGRAMS = 128
_SETTINGS = ("FUSERY_URL", "FUSERY_TOKEN", "FUSERY_CACHE")
_loaded: OrderedDict[Hashable, "Program"] = OrderedDict()
_lock = threading.Lock()


def flat_graph(
    outputs: Sequence[Node], inputs: Sequence[Node], donated: Mapping[int, Node] | None = None
) -> Graph:
    """A graph that takes each of `inputs` on every call, even those that are weights."""
    graph = Graph(outputs, inputs, donated=donated)
    weights = [node for node in inputs if input_of(node).weight]
    if not weights:
        return graph
    new = {node: Input(f"array #{i}", node.spec)() for i, node in enumerate(weights)}
    for node in graph.nodes:
        new.setdefault(node, node.with_operands([new[x] for x in node.operands]))
    return Graph(
        [new[x] for x in outputs],
        [new.get(x, x) for x in inputs],
        donated=donated,
        definitions=[new[x] for x in graph.definitions],
    )


def load(graph: Graph, options: Options | None = None, client: "Client | None" = None) -> "Program":
    """The program for a flat graph whose inputs are in the order of its slots."""
    from fusery.client import Client  # only here: building a graph needs no client

    service = client or tuple(map(os.environ.get, _SETTINGS))
    lines = frozenset(node.origin for node in graph.every_node)  # which run-time errors name
    key = graph.hash, tuple(node.spec for node in graph.inputs), lines, Options.of(options), service
    with _lock:
        if key in _loaded:
            _loaded.move_to_end(key)
            return _loaded[key]
    program = cast("Program", (client or Client()).compile(graph, options=options).load())
    with _lock:
        _loaded[key] = program
        if len(_loaded) > _MOST_PROGRAMS:
            _loaded.popitem(last=False)
    return program
