"""Forward derivatives, Jacobians and Hessians, as in JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fusery import trees
from fusery.array import asarray, dispatch
from fusery.errors import ArgumentError, DTypeError
from fusery.graph import Node, batching, ops
from fusery.graph.node import current_origin
from fusery.graph.primitives import Gradient, Iota, Tangent
from fusery.sizes import largest
from fusery.tracing import calls
from fusery.tracing.calls import Traceable
from fusery.tracing.gradients import Watched, call_watched, seeds_for, watching, with_aux
from fusery.tracing.jitting import Jitted, traceable_of, transformed


def jvp(
    fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`fn(*primals)`, and its derivative in the direction of `tangents`."""
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise ArgumentError(
            "jvp takes a tuple of arguments, and a tuple of their tangents",
            hint="write fy.jvp(fn, (x,), (dx,))",
            where=current_origin(),
        )
    result: tuple[Any, ...] = _jvp(fn, tuple(primals), tuple(tangents), has_aux)
    return result


def _push_forward(
    fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool
) -> tuple[Any, ...]:
    names = calls.parameter_names(fn, len(primals))
    watched = [Watched(x, name, "have the function capture it") for x, name in zip(primals, names)]
    arguments = tuple(x.argument for x in watched)
    marked = {node for x in watched for node in x.marked}
    seeds = {
        x: dx for x, dx in seeds_for(arguments, tangents, "tangent", "argument") if x in marked
    }
    value, aux = with_aux(call_watched(traceable_of(fn), arguments, {}, watched), has_aux)

    def tangent(leaf: Any) -> Any:
        node = asarray(leaf).node
        if seeds and node.spec.kind in "fc":
            return dispatch.fresh(Tangent()(node, *seeds, *seeds.values()))
        return dispatch.fresh(ops.full_like(node, 0))

    return value, trees.map_leaves(tangent, value), *[aux] * has_aux


# The function is an argument, so that a loop over fy.jvp traces it once.
_jvp = Jitted(Traceable(_push_forward), opens_axes=False)


def jacobian(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Jitted:
    """The derivative of each result by each of the arguments in `argnums`.

    A block has the axes of its result and then those of its argument, and blocks nest likewise.
    """
    traceable, chosen = traceable_of(fn), calls.positions(argnums, "argnums")

    @functools.wraps(fn, updated=())
    def differentiate(*args: Any, **kwargs: Any) -> Any:
        watched, result = watching(traceable, chosen, args, kwargs)
        value, aux = with_aux(result, has_aux)
        leaves, tree = trees.flatten(value)
        results = [asarray(leaf).node for leaf in leaves]
        blocks = _blocks(results, [x for each in watched for x in each.marked])

        def row(y: Node) -> Any:
            def block(x: Node) -> Any:
                shape = (*y.shape, *x.shape)
                return dispatch.fresh(blocks.get((y, x)) or ops.full(shape, 0, x.dtype))

            found = tuple(each.tree.unflatten(map(block, each.nodes)) for each in watched)
            return found[0] if isinstance(argnums, int) else found

        derivative = tree.unflatten(map(row, results))
        return (derivative, aux) if has_aux else derivative

    return transformed(fn, differentiate)


def hessian(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Jitted:
    """The Jacobian of the Jacobian."""
    return jacobian(jacobian(fn, argnums, has_aux), argnums, has_aux)


def _blocks(results: Sequence[Node], watched: Sequence[Node]) -> dict[tuple[Node, Node], Node]:
    """By columns or by rows, whichever are fewer. Columns win a tie, since they record nothing."""
    for node in (*results, *watched):
        if node.spec.kind != "f":
            raise DTypeError(
                f"a Jacobian needs real float results and arguments, not {node.spec}",
                hint="pass has_aux=True to return anything else; take complex numbers as two parts",
                where=current_origin(),
            )
    rows, columns = (sum(largest(x.spec.size) for x in nodes) for nodes in (results, watched))
    found: dict[tuple[Node, Node], Node] = {}
    if columns <= rows:
        for x in watched:
            along = _for_each_element(x, lambda dx, x=x: [Tangent()(y, x, dx) for y in results])
            found |= {(y, x): ops.move_axis(block, 0, -1) for y, block in zip(results, along)}
    else:
        for y in results:
            along = _for_each_element(y, lambda dy, y=y: [Gradient()(x, y, dy) for x in watched])
            found |= {(y, x): block for x, block in zip(watched, along)}
    return {
        (y, x): ops.cast(ops.reshape(block, (*y.shape, *x.shape)), x.dtype)
        for (y, x), block in found.items()
    }


def _for_each_element(node: Node, derivatives: Callable[..., list[Node]]) -> list[Node]:
    """Stacked, for each array like `node` that has a 1 among zeros."""
    size = node.spec.size
    if size == 1:
        return [ops.reshape(x, (1, *x.shape)) for x in derivatives(ops.full_like(node, 1))]
    places = ops.cast(Iota(size)(), "int32" if largest(size) < 2**31 else "int64")  # more lanes
    own, others = (ops.reshape(places, x) for x in [(size, *[1] * node.ndim), (1, *node.shape)])
    return batching.vectorized(derivatives, [ops.cast(ops.compare("eq", own, others), node.dtype)])
