"""One model at several shapes."""

import hashlib

from fusery.graph import Graph
from fusery.graph.spec import Array


class GraphSet(tuple[Graph, ...]):
    """The graphs of one model at several shapes. They compile to one build and share weights."""

    @property
    def weights(self) -> dict[str, Array]:
        return {name: array for graph in self for name, array in graph.weights.items()}

    @property
    def hash(self) -> str:
        return hashlib.sha256(" ".join(graph.hash for graph in self).encode()).hexdigest()
