"""Seeing inside a build: its stages, kernels, memory and picture. See docs/explain.md."""

import json
from functools import partial
from typing import TYPE_CHECKING

from fusery.documents import Data
from fusery.explain.explanation import Explanation, Explanations
from fusery.graph import Graph
from fusery.service.request import Request

if TYPE_CHECKING:
    from fusery.client import Client

__all__ = ["Explanation", "Explanations", "explain"]


def explain(client: "Client", request: Request) -> Explanation | Explanations:
    def ask(graph: Graph, target: str, kernels: list[str] | None) -> Data:
        task = client._start("explain", request.settings() | {"kernels": kernels}, graph, target)
        return dict(json.loads(client._cache.fetch(task.wait()["blob"], client._service)))

    found = [
        Explanation(graph, target, request.options, partial(ask, graph, target))
        for graph in request.graphs
        for target in request.targets
    ]
    return found[0] if len(found) == 1 else Explanations(found)
