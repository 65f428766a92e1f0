"""What a value is computed from, also where that goes through a loop or a branch."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from typing import TypeAlias

from fusery.graph.bodies import Body
from fusery.graph.control import Cond, Loop
from fusery.graph.node import Node, Primitive
from fusery.graph.primitives import Result
from fusery.sizes import Dim, dims_in

Follows: TypeAlias = Callable[[Node], bool]  # whether a dependence passes through a node
Positions: TypeAlias = frozenset[int]


def everything(node: Node) -> bool:
    return True


def definitions_for(node: Node, definitions: Mapping[Dim, Node]) -> list[Node]:
    """Those that give their values to the dims in a node's attributes and shape."""
    dims = dims_in([*node.op.open_sizes(), *node.shape]) if definitions else ()
    return [definitions[dim] for dim in dims if definitions.get(dim, node) is not node]


def _parents(node: Node, follows: Follows, definitions: Mapping[Dim, Node]) -> list[Node]:
    """For a result, these are only the operands of its loop or branch that reach it."""
    if not isinstance(node.op, Result):
        return [*node.operands, *definitions_for(node, definitions)]
    (control,) = node.operands
    reaching = operands_behind(control.op, follows)[node.op.index]
    return [*(control.operands[i] for i in reaching), *definitions_for(control, definitions)]


def dependents(
    nodes: Iterable[Node],
    sources: Collection[Node],
    follows: Follows = everything,
    definitions: Mapping[Dim, Node] | None = None,
) -> dict[Node, None]:
    """Of some nodes, operands first, the sources and all that depend on those."""
    found: dict[Node, None] = {}
    for node in nodes:
        parents = _parents(node, follows, definitions or {})
        if follows(node) and (node in sources or any(x in found for x in parents)):
            found[node] = None
    return found


def inputs_behind(body: Body, follows: Follows = everything) -> list[Positions]:
    """For each output, the inputs that it depends on."""
    found = {x: frozenset([i] if follows(x) else ()) for i, x in enumerate(body.inputs)}
    for node in body.nodes:
        if node not in found:
            parents = _parents(node, follows, body.defined_dims) if follows(node) else []
            found[node] = frozenset().union(*(found[x] for x in parents))
    return [found[node] for node in body.outputs]


@lru_cache(maxsize=128)
def operands_behind(op: Primitive, follows: Follows = everything) -> list[Positions]:
    """For each result of a loop or a branch, the operands that it depends on."""
    behind = [inputs_behind(body, follows) for body in op.bodies]
    if isinstance(op, Cond):
        return [frozenset({0, *(i + 1 for i in yes | no)}) for yes, no in zip(*behind)]
    if not isinstance(op, Loop):  # a map, whose inputs are its operands
        return behind[0]
    (steps,) = behind  # the body's input i, after the index, is the next value of its output i
    each = (reached(steps, [0, state]) for state in range(1, len(steps)))
    return [frozenset({0, *(i + 1 for i in inputs)}) for inputs in each]


def reached(steps: list[Positions], wanted: Iterable[int]) -> set[int]:
    """Some inputs of a loop's body, with those that they depend on in any number of steps."""
    found, pending = set(wanted), list(wanted)
    while pending:
        if (position := pending.pop()) < len(steps):
            pending += steps[position] - found
            found |= steps[position]
    return found
