"""Stages that give dims their values, and that check the conditions on them.

The dims that a call gives come in one more input, and those that depend on data go out in one more
output, so the C ABI knows nothing of either.
"""

from collections.abc import Set

from fusery.graph import Graph, Node
from fusery.graph.spec import INT64
from fusery.sizes import Condition, Dim, dims_in
from fusery_compiler.ir.formulas import Formula
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, load
from fusery_compiler.planner.checks import Requirement
from fusery_compiler.planner.program import Program


def size_value(size: int) -> Formula:
    return Formula((), (), load(Access(IOTA, size, ())))


class Dims:
    """Of a body, in which the `known` conditions have been checked."""

    def __init__(self, program: Program, graph: Graph, known: Set[Condition]) -> None:
        self._program, self._graph = program, graph
        self._waiting = {each: node for each, node in graph.conditions.items() if each not in known}
        self.known = set(known)
        self._check_conditions()

    def define(self, dim: Dim, value: Formula) -> Formula:
        program = self._program
        program.dims[dim] = program.scalar(value)
        # A pass may define one too, such as a tape's length. The check keeps its users after it.
        definition = self._graph.defined_dims.get(dim) or program.source
        assert definition is not None
        self._require(program.dims[dim], dim, definition)
        self._check_conditions()
        return size_value(dim)

    def _check_conditions(self) -> None:
        program = self._program
        for condition in list(self._waiting):
            if all(dim in program.dims for dim in dims_in([condition.left, condition.right])):
                margin = program.scalar(size_value(condition.margin))
                self._require(margin, condition, self._waiting.pop(condition))
                self.known.add(condition)

    def _require(self, value: Access, reason: Dim | Condition, node: Node) -> None:
        origin = node.origin if self._program.may_not_run else ""
        self._program.checks.append(Requirement(value, reason, origin))


class CallDims(Dims):
    """Of the whole graph as it came, since a pass may drop a node with a condition."""

    def __init__(self, program: Program, source: Graph) -> None:
        self._defined = list(source.defined_dims)
        self._output = Buffer(len(self._defined), INT64, "output", len(source.outputs))
        given = Buffer(len(source.given_dims), INT64, "input", len(source.slots))
        program.dims |= {dim: Access(given, i, ()) for i, dim in enumerate(source.given_dims)}
        program.checks += [Requirement(place, dim) for dim, place in program.dims.items()]
        super().__init__(program, source, set())

    def define(self, dim: Dim, value: Formula) -> Formula:
        size = super().define(dim, value)
        if dim in self._defined:
            self._program.scalar(size, Access(self._output, self._defined.index(dim), ()))
        return size
