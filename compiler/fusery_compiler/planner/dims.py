"""Stages that give dims their values, and that check the conditions on them.

The dims that a call gives come in one more input, and those that depend on data go out in one more
output, so the C ABI knows nothing of either.
"""

from fusery.graph import Graph
from fusery.graph.spec import INT64
from fusery.sizes import Dim, dims_in
from fusery_compiler.ir.formulas import Formula
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, load
from fusery_compiler.planner.checks import Requirement
from fusery_compiler.planner.program import Program


def size_value(size: int) -> Formula:
    return Formula((), (), load(Access(IOTA, size, ())))


class Dims:
    def __init__(self, program: Program, source: Graph) -> None:
        """Conditions are those of the graph as it came, since a pass may drop a node with one."""
        self._program, self._waiting = program, list(source.conditions)
        self._defined = list(source.defined_dims)
        self._output = Buffer(len(self._defined), INT64, "output", len(source.outputs))
        given = Buffer(len(source.given_dims), INT64, "input", len(source.slots))
        self._learn({dim: Access(given, i, ()) for i, dim in enumerate(source.given_dims)})

    def define(self, dim: Dim, value: Formula) -> Formula:
        place = self._program.scalar(value)
        self._learn({dim: place})
        reported = Access(self._output, self._defined.index(dim), ())
        self._program.scalar(size_value(dim), reported)
        return size_value(dim)

    def _learn(self, places: dict[Dim, Access]) -> None:
        program = self._program
        program.dims |= places
        program.checks += [Requirement(place, dim) for dim, place in places.items()]
        for condition in list(self._waiting):
            if all(dim in program.dims for dim in dims_in([condition.left, condition.right])):
                self._waiting.remove(condition)
                margin = program.scalar(size_value(condition.margin))
                program.checks.append(Requirement(margin, condition))
