"""Seeing inside a build: its stages, kernels, memory and picture. See docs/explain.md."""

import json
from functools import partial

from fusery.builds.request import Request
from fusery.documents import Data
from fusery.explain.explanation import Explanation, Explanations
from fusery.graph import Graph
from fusery.service.connection import Connection

__all__ = ["Explanation", "Explanations", "explain"]


def explain(connection: Connection, request: Request) -> Explanation | Explanations:
    def ask(graph: Graph, target: str, kernels: list[str] | None) -> Data:
        payload = request.settings() | {"kernels": kernels}
        result = connection.start("explain", payload, graph, target).wait()
        return dict(json.loads(connection.blob(result["blob"])))

    found = [
        Explanation(graph, target, request.options, partial(ask, graph, target))
        for graph in request.graphs
        for target in request.targets
    ]
    return found[0] if len(found) == 1 else Explanations(found)
