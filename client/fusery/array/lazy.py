"""Evaluating lazy tensors."""

from collections.abc import Iterable
from typing import Any

from fusery.array import pending, programs, recording
from fusery.array.memory import ArrayMemory
from fusery.errors import OutOfRangeError, TraceError
from fusery.graph import Graph, Node, topological
from fusery.graph.graph import input_of, nodes_for
from fusery.graph.node import current_origin
from fusery.graph.primitives import Constant, DefineSize, Input
from fusery.graph.spec import Array
from fusery.sizes import Dim, dims_in


def inputs_of(roots: Iterable[Node]) -> list[Node]:
    return [node for node in nodes_for(roots) if isinstance(node.op, Input)]


def is_lazy(node: Node) -> bool:
    """Whether a value comes from plain arrays alone, and not from a graph's parameters."""
    return _given_size(node) is None and all(input_of(x).lazy for x in inputs_of([node]))


def _given_size(node: Node) -> Dim | None:
    """A dim that it depends on, and that only a call of a graph gives a value."""
    dims = dims_in(size for x in nodes_for([node]) for size in x.op.open_sizes())
    return next((dim for dim in dims if not dim.source), None)


def is_known(node: Node) -> bool:
    """Whether `concrete` has a value for it."""
    return is_lazy(node) if recording.active.get() is None else recording.folded(node) is not None


def concrete(node: Node, need: str, hint: str) -> Array:
    """The value of a node, for Python's own use. Outside a trace it is compiled and run."""
    return evaluate(node) if recording.active.get() is None else recording.known(node, need, hint)


def evaluate(target: Node) -> Array:
    """Compile and run what a node needs.

    Every living tensor that shares work with it is computed too, and keeps just its value. So
    nothing is computed twice, and a loop starts each round from plain arrays.
    """
    for node in inputs_of([target]):
        if input_of(node).value is None:
            raise TraceError(
                f"this array has no value: it depends on the input '{input_of(node).name}'",
                hint="compile it with fy.Graph; if it is left over from a trace, return it instead",
                where=current_origin(),
            )
    if dim := _given_size(target):
        error = recording.needs_number(dim, "this value")
        creation = "np.zeros_like(x, shape=shape) and np.arange(n, like=x)"
        error.hint = f"outside fy.trace, make arrays with {creation}; {error.hint}"
        raise error
    if isinstance(target.op, Input) and target.op.value is not None:
        return target.op.value
    memories = _sharing_work_with(target)
    try:
        return _settle(target, memories)
    except OutOfRangeError:  # which may be another tensor's
        return _settle(target, [memory for memory in memories if memory.value is target])


def _settle(target: Node, memories: list[ArrayMemory]) -> Array:
    outputs = list(dict.fromkeys([target, *(memory.value for memory in memories)]))
    values = dict(zip(outputs, _run(outputs)))
    settled = {node: recording.holding(value) for node, value in values.items()}
    for memory in memories:
        memory.replace(settled[memory.value])
    return values[target]


def _sharing_work_with(target: Node) -> list[ArrayMemory]:
    memories = pending.memories()
    shares = {node for node in topological([target]) if node.operands}
    in_graph = set()  # a graph that is being built must keep its nodes
    for node in topological(memory.value for memory in memories):
        if isinstance(node.op, Input) and not node.op.lazy:
            in_graph.add(node)
        for group in (shares, in_graph):
            if not group.isdisjoint(node.operands):
                group.add(node)
    return [
        memory for memory in memories if memory.value in shares and memory.value not in in_graph
    ]


def _run(outputs: list[Node]) -> list[Array]:
    """Numbers become inputs too, so that a step with a new learning rate is the same program."""
    new: dict[Node, Node] = {}
    values: dict[Node, Any] = {}
    for node in nodes_for(outputs):
        op = node.op
        if isinstance(op, Input) or (isinstance(op, Constant) and not node.shape):
            new[node] = Input(f"array_{len(values)}", node.spec)()
            values[new[node]] = op.value if isinstance(op, Input) else op.evaluate()
        else:
            new[node] = node.with_operands([new[x] for x in node.operands])
    definitions = [x for x in new.values() if isinstance(x.op, DefineSize)]
    program = programs.load(Graph([new[x] for x in outputs], values, definitions=definitions))
    result = program.flat(*values.values())
    return [result] if len(outputs) == 1 else list(result)
