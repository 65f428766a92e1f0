"""Gradients, as in JAX. These only ask for them: the compiler works them out."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fusery import trees
from fusery.array import Tensor, asarray, dispatch
from fusery.array.convert import node_as, operand, weak_type
from fusery.array.memory import ArrayMemory
from fusery.errors import ArgumentError, DTypeError, ShapeError
from fusery.graph import Node, ops
from fusery.graph.node import current_origin
from fusery.graph.primitives import Gradient, StopGradient, Watch
from fusery.tracing import calls, effects, session
from fusery.tracing.calls import Traceable
from fusery.tracing.jitting import Jitted, traceable_of, transformed

_OTHER_ARGUMENT = "choose another argument with argnums"


def stop_gradient(x: Any) -> Any:
    """`x`, or the arrays nested in it, as values that gradients do not flow through."""

    def stop(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return Tensor.over(ArrayMemory(StopGradient()(leaf.node)), leaf.scalar, leaf.weak)

    return trees.map_leaves(stop, x)


class Watched:
    """An argument to differentiate by, marked as such."""

    def __init__(self, argument: Any, name: str, way_out: str = _OTHER_ARGUMENT) -> None:
        leaves, self.tree = trees.flatten(argument)
        tensors = [x if isinstance(x, Tensor) else _as_input(x) for x in leaves]
        in_record = self.tree.kind is not None and trees.is_record(self.tree.kind)
        self.nodes: list[Node] = []
        for index, (x, is_buffer) in enumerate(zip(tensors, self.tree.in_buffers())):
            if x.node.spec.kind not in "fc" and not (in_record or is_buffer):
                raise DTypeError(
                    f"cannot differentiate by '{name}', which holds {x.node.spec}",
                    hint=f"cast it to a float type, or {way_out}",
                    where=current_origin(),
                )
            if x.node.spec.kind in "fc" and not is_buffer:
                tensors[index] = Tensor.over(_watched(x, name), x.scalar, x.weak)
            self.nodes.append(tensors[index].node)
        new = (x.node for x, old in zip(tensors, leaves) if x is not old)
        self.marked = dict.fromkeys(node for node in new if isinstance(node.op, Watch))
        self.name, self.argument = name, self.tree.unflatten(tensors)
        self._given = _by_path(self.argument, name)

    def report_changes(self) -> None:
        """The function is given a copy of the nesting, so what it puts there would be lost."""
        now, before = _by_path(self.argument, self.name), self._given
        changed = [path for path in (*before, *now) if now.get(path) is not before.get(path)]
        trace = session.current()
        if trace and (changed or trees.flatten(self.argument)[1] != self.tree):
            advice = "under a gradient, update a buffer in place, as in self.mean[...] = value"
            effect = effects.write([*changed, self.name][0], is_argument=True)
            trace.report(effect._replace(advice=f"{advice}, and change nothing else"))

    def gradient(self, results: Sequence[Node], cotangents: Sequence[Node]) -> Any:
        return self.tree.unflatten(
            dispatch.fresh(
                Gradient()(node, *results, *cotangents)
                if results and node in self.marked
                else ops.full_like(node, 0)
            )
            for node in self.nodes
        )


def _by_path(argument: Any, name: str) -> dict[str, Any]:
    leaves, tree = trees.flatten(argument)
    return dict(zip(tree.paths(name), leaves))


def _as_input(leaf: Any) -> Tensor:
    tensor = asarray(leaf)
    return Tensor.over(tensor.storage, not isinstance(leaf, np.ndarray), bool(weak_type(leaf)))


def _watched(x: Tensor, name: str) -> ArrayMemory:
    memory = ArrayMemory.strided(Watch()(x.node), x.storage.strides)
    memory.before_write = session.refusing_writes(name)
    return memory


def call_watched(
    traceable: Traceable, args: Sequence[Any], kwargs: dict[str, Any], watched: Iterable[Watched]
) -> Any:
    result = calls.inline(traceable, args, kwargs)
    for argument in () if traceable.assume_pure else watched:
        argument.report_changes()
    return result


def watching(
    traceable: Traceable, chosen: Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Watched], Any]:
    """The chosen arguments, and the result of a call in which they are watched."""
    if outside := [i for i in chosen if not -len(args) <= i < len(args)]:
        raise ArgumentError(
            f"argnums has {outside[0]}, but {len(args)} arguments are passed by position",
            where=current_origin(),
        )
    names = calls.parameter_names(traceable.function, len(args))
    places = [i % len(args) for i in chosen]
    watched = {i: Watched(args[i], names[i]) for i in places}
    inside = [watched[i].argument if i in watched else x for i, x in enumerate(args)]
    return [watched[i] for i in places], call_watched(traceable, inside, kwargs, watched.values())


def seeds_for(values: Any, seeds: Any, seed: str, value: str) -> list[tuple[Node, Node]]:
    """Each float among nested values, with its tangent or cotangent. The words are for errors."""
    (leaves, tree), (parts, nesting) = trees.flatten(values), trees.flatten(seeds)
    nodes = dict(zip(tree.routes(), (asarray(leaf).node for leaf in leaves)))
    given = dict(zip(nesting.routes(), map(operand, parts)))
    if given.keys() != nodes.keys():
        raise ShapeError(f"the {seed} must nest as the {value} does", where=current_origin())
    pairs = [
        (node, ops.conform(node_as(given[path], node.dtype), node.shape))
        for path, node in nodes.items()
        if node.spec.kind in "fc"
    ]
    for node, part in pairs:
        if part.shape != node.shape:
            message = f"the {value} {node.spec} cannot have a {seed} of shape {part.shape}"
            raise ShapeError(message, where=current_origin())
    return pairs


def with_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ArgumentError("with has_aux, the function must return a pair", where=current_origin())
    return result[0], result[1]


def _scalar(value: Any) -> Node:
    if isinstance(value, tuple | list | dict) or value is None:
        raise ShapeError(
            f"a gradient needs one scalar result, not a {type(value).__name__}",
            hint="pass has_aux=True to return (loss, anything else), or use fy.vjp",
            where=current_origin(),
        )
    node = asarray(value).node
    if node.shape or node.spec.kind != "f":
        to_float = "take its .real or abs()" if node.spec.kind == "c" else "cast it to a float type"
        raise (ShapeError if node.shape else DTypeError)(
            f"a gradient needs a float scalar result, not {node.spec}",
            hint="sum it, or use fy.vjp" if node.shape else to_float,
            where=current_origin(),
        )
    return node


def _differentiated(
    fn: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool, with_value: bool
) -> Jitted:
    traceable, chosen = traceable_of(fn), calls.positions(argnums, "argnums")

    @functools.wraps(fn, updated=())
    def differentiate(*args: Any, **kwargs: Any) -> Any:
        watched, result = watching(traceable, chosen, args, kwargs)
        value, aux = with_aux(result, has_aux)
        loss = _scalar(value)
        seed = ops.full_like(loss, 1)
        gradients = tuple(each.gradient([loss], [seed]) for each in watched)
        gradient = gradients[0] if isinstance(argnums, int) else gradients
        if with_value:
            return result, gradient
        return (gradient, aux) if has_aux else gradient

    return transformed(fn, differentiate)


def grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Jitted:
    """The gradient of a function with a scalar result, by the arguments in `argnums`."""
    return _differentiated(fn, argnums, has_aux, with_value=False)


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Jitted:
    """Like `grad`, giving `(fn's result, gradient)`."""
    return _differentiated(fn, argnums, has_aux, with_value=True)


def vjp(fn: Callable[..., Any], *args: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fn(*args)`, and a function from a cotangent of that to a cotangent for each argument."""
    if session.current() is not None:
        value, pullback, aux = _traced_vjp(fn, args, has_aux)
    else:
        # The backward program repeats the forward one, on the arguments as they are now.
        saved = trees.map_leaves(lambda x: x.copy() if hasattr(x, "copy") else x, args)
        value, aux = with_aux(_forward(fn, *args), has_aux)
        pullback = functools.partial(_backward, fn, saved, has_aux)
    return (value, pullback, aux) if has_aux else (value, pullback)


def _traced_vjp(
    fn: Callable[..., Any], args: Sequence[Any], has_aux: bool
) -> tuple[Any, Callable[[Any], Any], Any]:
    names = calls.parameter_names(fn, len(args))
    watched = [Watched(argument, name) for argument, name in zip(args, names)]
    result = call_watched(traceable_of(fn), [x.argument for x in watched], {}, watched)
    value, aux = with_aux(result, has_aux)
    results = trees.map_leaves(lambda leaf: Tensor(asarray(leaf).node), value)  # as they are now

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        pairs = seeds_for(results, cotangent, "cotangent", "result")
        return tuple(x.gradient([y for y, _ in pairs], [dy for _, dy in pairs]) for x in watched)

    return value, pullback, aux


def _call(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args)


def _pull_back(fn: Callable[..., Any], args: Sequence[Any], has_aux: bool, cotangent: Any) -> Any:
    return _traced_vjp(fn, args, has_aux)[1](cotangent)


# The function is an argument of these, so that a loop over fy.vjp traces it once. Shapes that
# differ from call to call are mostly those of different functions.
_forward = Jitted(Traceable(_call), opens_axes=False)
_backward = Jitted(Traceable(_pull_back), opens_axes=False)
