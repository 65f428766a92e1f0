"""Whether the examples of a batch take the same way through a loop or a branch."""

from collections.abc import Collection, Iterator

from fusery.graph import primitives as p
from fusery.graph.control import Loop
from fusery.graph.dependence import dependents, inputs_behind, operands_behind, reached
from fusery.graph.node import Primitive

Varying = Collection[int]  # the positions of the operands in which examples differ


def results_vary(op: Primitive, varying: Varying) -> list[bool]:
    return [not behind.isdisjoint(varying) for behind in operands_behind(op)]


def parts_ways(op: Primitive, varying: Varying) -> bool:
    """Whether its own condition or number of steps may differ between examples."""
    if not isinstance(op, Loop):
        return bool(op.bodies) and 0 in varying
    deciding = reached(inputs_behind(op.bodies[0]), [0])
    return 0 in varying or any(i + 1 in varying for i in deciding)


def suits_a_batch(op: Primitive, varying: Varying) -> bool:
    """Whether the examples should go through it together.

    Where they part ways in a loop, those that go on have to be picked out again and again. That
    pays only if they then share a matrix or a filter.
    """
    every = list(_with_inner(op, varying))
    if any(isinstance(each, p.DefineSize) and differing for each, differing in every):
        return False
    if any(
        isinstance(each, p.MatMul | p.Conv) and len(differing) == 1 for each, differing in every
    ):
        return True
    has_loop = any(isinstance(each, Loop) for each, _ in every)
    return not (has_loop and any(parts_ways(*each) for each in every))


def _with_inner(op: Primitive, varying: Varying) -> Iterator[tuple[Primitive, Varying]]:
    yield op, varying
    inputs = {i - 1 for i in varying if i}
    if isinstance(op, Loop):
        inputs |= {k + 1 for k, varies in enumerate(results_vary(op, varying)) if varies}
        inputs.discard(0)
    for body in op.bodies:
        found = dependents(body.nodes, [body.inputs[i] for i in inputs])
        for node in body.nodes:
            yield from _with_inner(node.op, {i for i, x in enumerate(node.operands) if x in found})
