"""Which nodes of the graph each kernel computes.

A stage remembers only the node at which it was written. The nodes inlined into it lie between
that one and those whose buffers it reads.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fusery.graph import Graph, Node
from fusery.graph import primitives as p
from fusery_compiler.ir.kernel import Buffer, Kernel, Stage
from fusery_compiler.planner.internal import Attention, Scores, Sort

_NEVER_INLINED = (p.Input, p.Result, p.MatMul, p.Scatter, Attention)


class Members:
    def __init__(self, graph: Graph, slots: Sequence[Node], kernels: Sequence[Kernel]) -> None:
        self._slots = slots
        self._position = {node: index for index, node in enumerate(graph.every_node)}
        self._makers: dict[Buffer, set[Node]] = defaultdict(set)
        self._edges: dict[Node, set[Node]] = defaultdict(set)  # what all of a node's stages read
        self._home: dict[Node, Kernel] = {}  # where a node is finished
        for kernel in kernels:
            for stage in of_nodes(kernel):
                source = _source(stage)
                self._makers[stage.target.buffer].add(source)
                self._edges[source] |= self._read_by(stage)
                if not _checks_indices(stage):
                    self._home[source] = kernel

    def computed_by(self, kernel: Kernel) -> list[Node]:
        inlined = [node for stage in of_nodes(kernel) for node in self._inlined(stage)]
        sources = [_source(stage) for stage in of_nodes(kernel)]
        return self._in_order(inlined + [x for x in sources if self._home.get(x) is kernel])

    def served_by(self, kernel: Kernel) -> list[Node]:
        """Nodes that are computed later, from operands that this kernel only lays out or checks."""
        copies = [s for s in of_nodes(kernel) if self.stored_by(s) not in self._inlined(s)]
        return self._in_order(x for x in map(_source, copies) if self._home.get(x) is not kernel)

    def stored_by(self, stage: Stage) -> Node:
        """A map that is written for a product, a scan or the like stores one of its operands."""
        source = _source(stage)
        if stage.kind == "map" and isinstance(
            source.op, p.MatMul | p.Scan | p.ArgSort | Sort | Scores
        ):
            reached = self._inlined(stage) | self._read_by(stage)
            return next((x for x in source.operands if x in reached), source)
        return source

    def _in_order(self, nodes: Iterable[Node]) -> list[Node]:
        found = {node for node in nodes if not isinstance(node.op, p.Input)}
        return sorted(found, key=self._position.__getitem__)

    def _read_by(self, stage: Stage) -> set[Node]:
        buffers = [access.buffer for access in stage.reads]
        slots = {buffer.index for buffer in buffers if buffer.space == "input"}
        inputs = {self._slots[slot] for slot in slots - {len(self._slots)}}  # the last holds dims
        return {node for buffer in buffers for node in self._makers[buffer]} | inputs

    def _inlined(self, stage: Stage) -> set[Node]:
        """The nodes before its source, but for those that feed only that node's other stages."""
        source, read = _source(stage), self._read_by(stage)
        region: set[Node] = set()
        pending = list(source.operands)
        while pending:
            node = pending.pop()
            if node in region or node in self._edges[source] or isinstance(node.op, _NEVER_INLINED):
                continue
            region.add(node)
            pending += node.operands
        literals: set[Node] = set()
        fed: set[Node] = set()
        for node in self._in_order(region):
            if all(x in literals for x in node.operands):
                literals.add(node)
            elif any(x in fed or x in read for x in node.operands):
                fed.add(node)
        return literals | fed


def of_nodes(kernel: Kernel) -> list[Stage]:
    """Its stages, but for those that only work out a size, which belong to no node."""
    return [stage for stage in kernel.stages if stage.source]


def _source(stage: Stage) -> Node:
    assert stage.source is not None, "only the stages of sizes have none"
    return stage.source


def _checks_indices(stage: Stage) -> bool:
    return stage.kind == "reduce" and isinstance(_source(stage).op, p.Gather | p.Scatter)
