"""Tell each body what the planner knows of the graph around it."""

import itertools
from dataclasses import replace

from fusery.graph import Graph, Node
from fusery.graph.bodies import Body
from fusery.graph.control import Control, Loop
from fusery.graph.graph import input_of
from fusery.sizes import Dim
from fusery_compiler.planner.internal import fixed_nodes


def adapt_bodies(graph: Graph) -> Graph:
    """An input of a body becomes a weight if it is given one, and no dim is defined twice."""
    taken, numbers = set(graph.dims), itertools.count()
    names = {dim.name for dim in graph.every_dim}

    def own(dim: Dim) -> Dim:
        if dim in taken:
            name = next(x for x in (f"{dim}_{n}" for n in numbers) if x not in names)
            dim = Dim(name, dim.max, dim.min)
        taken.add(dim)
        return dim

    def adapted(body: Body, fixed: list[bool]) -> Body:
        body = body.at({old: new for old in body.defined_dims if (new := own(old)) != old})
        weights = {
            x: replace(input_of(x), weight=True)()
            for x, is_fixed in zip(reversed(body.inputs), reversed(fixed))
            if is_fixed and not x.spec.is_open
        }
        body = body.substituted(weights, [weights.get(x, x) for x in body.inputs], body.outputs)
        return body.with_roots(visit(body).roots)

    def visit(outer: Graph) -> Graph:
        if not outer.has_bodies:
            return outer
        fixed, originals = fixed_nodes(outer), iter(outer.nodes)

        def rule(node: Node) -> Node:
            operands, op = next(originals).operands, node.op
            if not isinstance(op, Control):
                return node
            given = operands[2 + len(op.results) :] if isinstance(op, Loop) else operands[1:]
            flags = [x in fixed for x in given]
            return replace(node, op=op.with_bodies(lambda body: adapted(body, flags)))

        return outer.rewrite(rule)

    return visit(graph)
