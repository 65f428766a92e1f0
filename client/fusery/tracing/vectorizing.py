"""`fy.vmap`, as in JAX."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fusery import sizes, trees
from fusery.array import Tensor, asarray, dispatch
from fusery.array.memory import ArrayMemory, clock
from fusery.errors import ArgumentError, ShapeError, TraceError
from fusery.graph import Node, batching, ops
from fusery.graph.dependence import dependents
from fusery.graph.graph import nodes_for
from fusery.graph.node import current_origin
from fusery.sizes import dims_in
from fusery.tracing import calls, session
from fusery.tracing.flow import failures
from fusery.tracing.jitting import Jitted, traceable_of, transformed


def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Jitted:
    """A function that applies `fn` to each example along an axis, and stacks the results.

    An axis is an int, or None for a value that the examples share. Axes may nest as the arguments
    and results do. Keyword arguments have their examples along axis 0.
    """
    traceable = traceable_of(fn)

    @functools.wraps(fn, updated=())
    def over_examples(*args: Any, **kwargs: Any) -> Any:
        names = calls.parameter_names(fn, len(args))[: len(args)]
        leaves, tree = trees.flatten((args, kwargs))
        positional, named = tree.children
        paths = [x for name, each in zip(names, positional.children) for x in each.paths(name)]
        paths += named.paths()
        given = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        axes = [*_axes_of(positional, given, "in_axes"), *[0] * named.size]
        batches = _batches({i: x for i, x in enumerate(leaves) if axes[i] is not None}, axes, paths)
        results = _Results(out_axes)

        def for_one(*rows: Node) -> list[Node]:
            own = {i: _example(row, paths[i]) for i, row in zip(batches, rows)}
            inside = tree.unflatten(own.get(i, x) for i, x in enumerate(leaves))
            with failures.apart(trace := session.required()) as failure, _own_writes_only(trace):
                stacked = results.to_stack(calls.inline(traceable, *inside), rows) or [rows[0]]
            raised.extend(failure)
            return [*stacked, *failure]

        raised: list[Node] = []
        stacks = batching.vectorized(for_one, list(batches.values()))
        if raised:
            failures.add(session.required(), ops.binary("max", ops.reduce("max", stacks[-1]), 0))
        return results.from_stacks(stacks)

    return transformed(fn, over_examples)


def _axes_of(tree: trees.Tree, axes: Any, what: str) -> Iterator[int | None]:
    """For each leaf. One axis stands for all that nests below its place."""
    if axes is None or type(axes) is int:
        yield from [axes] * tree.size
        return
    if isinstance(axes, dict) and set(axes) == set(tree.keys):
        axes = [axes[key] for key in tree.keys]
    elif not isinstance(axes, tuple | list) or tree.keys or len(axes) != len(tree.children):
        found = f"are {list(tree.keys) or len(tree.children)} items" if tree.kind else "is an array"
        raise ArgumentError(
            f"{what} has {axes!r} where there {found}",
            hint="give an int or None, or a tuple or a dict of them that nests as the values do",
            where=current_origin(),
        )
    for child, own in zip(tree.children, axes):
        yield from _axes_of(child, own, what)


def _batches(leaves: dict[int, Any], axes: Sequence[Any], paths: Sequence[str]) -> dict[int, Node]:
    """With their examples along the first axis."""
    found = {}
    for i, leaf in leaves.items():
        node = asarray(leaf).node
        if not -node.ndim <= axes[i] < node.ndim:
            raise ShapeError(
                f"cannot map over axis {axes[i]} of '{paths[i]}', which is {node.spec}",
                hint="if all examples share it, give None for it in in_axes",
                where=current_origin(),
            )
        found[i] = ops.move_axis(node, axes[i], 0)
    if not found:
        raise ArgumentError("vmap needs an argument to map over", where=current_origin())
    if (count := sizes.common(x.shape[0] for x in found.values())) is None:
        listed = ", ".join(f"'{paths[i]}' has {x.shape[0]}" for i, x in found.items())
        raise ShapeError(f"the numbers of examples differ: {listed}", where=current_origin())
    return {i: ops.conform(x, (count, *x.shape[1:])) for i, x in found.items()}


class _Example:
    """The code for one example, as a scope of the trace."""

    is_traced, can_undo = False, True

    def __init__(self, trace: session.Session) -> None:
        self.born, self._failures = next(clock), trace.failures.memory

    def note_write(self, memory: ArrayMemory) -> None:
        if memory.born < self.born and memory is not self._failures:
            raise TraceError(
                "a function under vmap writes to an array that all examples share",
                hint="write to a .copy() of it, and return what you need",
                where=current_origin(),
            )

    def note_change(self, holder: Any, name: str) -> None:
        pass


@contextmanager
def _own_writes_only(trace: session.Session) -> Iterator[None]:
    trace.scopes.append(_Example(trace))
    try:
        yield
    finally:
        trace.scopes.pop()


def _example(row: Node, name: str) -> Tensor:
    memory = ArrayMemory(row)
    memory.before_write = session.refusing_writes(name)
    return Tensor.over(memory, scalar=not row.ndim)


class _Results:
    """What the function gives for one example."""

    def __init__(self, out_axes: Any) -> None:
        self._out_axes = out_axes

    def to_stack(self, result: Any, rows: Sequence[Node]) -> list[Node]:
        self._leaves, self._tree = trees.flatten(result)
        self._axes = list(_axes_of(self._tree, self._out_axes, "out_axes"))
        nodes = [asarray(leaf).node for leaf in self._leaves]
        every = nodes_for(nodes)
        definitions = {
            dim: dim.source for x in every for dim in dims_in(x.op.open_sizes()) if dim.source
        }
        varying = dependents(every, rows, definitions=definitions)
        for node, axis in zip(nodes, self._axes):
            if any(dim.source in varying for dim in dims_in(node.shape)):
                raise ShapeError(
                    f"the examples' results may differ in shape: each is {node.spec}",
                    hint="write them into an array of a fixed size, or use np.where for a mask",
                    where=node.origin,
                )
            if axis is None and node in varying:
                raise ArgumentError(
                    "out_axes has None for a result that depends on the example",
                    where=current_origin(),
                )
        return [node for node, axis in zip(nodes, self._axes) if axis is not None]

    def from_stacks(self, stacks: Sequence[Node]) -> Any:
        rest = iter(stacks)
        return self._tree.unflatten(
            leaf if axis is None else dispatch.fresh(ops.move_axis(next(rest), 0, axis))
            for leaf, axis in zip(self._leaves, self._axes)
        )
