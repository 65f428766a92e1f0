"""Loops and branches as functions, as in JAX. Outside a trace, each compiles as `jit` does."""

import functools
from collections.abc import Callable
from typing import Any

from fusery import trees
from fusery.array import Tensor, asarray, sizing
from fusery.array.memory import ArrayMemory, clock
from fusery.array.tensor import traced
from fusery.errors import ArgumentError, ShapeError
from fusery.graph import ops
from fusery.graph.node import current_origin
from fusery.graph.spec import Spec
from fusery.sizes import common, largest
from fusery.tracing import calls, session
from fusery.tracing.calls import Traceable
from fusery.tracing.capture import current
from fusery.tracing.flow import branches, kinds
from fusery.tracing.flow.rolling import Plan, roll
from fusery.tracing.flow.scopes import END, Exit, Flag, Scope, Site, refusal
from fusery.tracing.jitting import Jitted, traceable_of

Function = Callable[..., Any]


def while_loop(cond: Function, body: Function, state: Any) -> Any:
    """`while cond(state): state = body(state)`, and then the state."""
    return _compiled(_while_loop)(cond, body, state)


def scan(
    step: Function, carry: Any, xs: Any = None, length: Any = None, reverse: bool = False
) -> tuple[Any, Any]:
    """`carry, y = step(carry, x)` for each row of `xs`. Gives the carry, and the ys stacked."""
    return _compiled(_scan, 3, 4)(step, carry, xs, length, reverse)  # type: ignore[no-any-return]


def cond(condition: Any, yes: Function, no: Function, *args: Any) -> Any:
    """`yes(*args) if condition else no(*args)`. Only the one that is chosen runs."""
    is_flag = isinstance(condition, bool) and session.current() is None
    return _compiled(_cond)(int(condition) if is_flag else condition, yes, no, *args)


@functools.cache
def _compiled(function: Function, *static: int) -> Jitted:
    """The user's functions are its arguments, so that a second call traces nothing."""
    return Jitted(Traceable(function, static), opens_axes=False)


def _call(function: Function, *args: Any) -> Any:
    """The arrays that a function is given are its own."""
    return calls.inline(traceable_of(function), trees.map_leaves(_own, args), {})


def _own(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return Tensor.over(ArrayMemory(leaf.node), leaf.scalar, leaf.weak)
    return asarray(leaf).copy() if hasattr(leaf, "ndim") and leaf.ndim else leaf


def _reached(*functions: Function) -> list[Any]:
    capture = current.get()
    assert capture is not None
    return [capture.function(traceable_of(x).function) for x in functions]


def _flag(value: Any, what: str) -> Flag:
    if not kinds.is_number(value):
        raise ArgumentError(
            f"{what} must be one bool, not {kinds.describe(value)}",
            hint="use .any() or .all(), or np.where to choose for each element",
            where=current_origin(),
        )
    return branches.truth(value)


def _roll(
    functions: list[Any], state: list[Any], step: Any, count: int | Tensor | None, go: Flag
) -> None:
    """`step` changes the one item of `state`."""
    scope = Scope(session.required(), [*_reached(*functions), state], Site())
    scope.heap.snapshots[id(state)].name = "the state"
    roll(scope, Plan(step, count, go, kinds.Rules(ops.next_serial(), may_vary=False)))


def _as_before(new: Any, old: Any) -> Any:
    """A dict of the state may come back with its keys in another order."""
    if isinstance(new, dict) and isinstance(old, dict) and new.keys() == old.keys():
        return {key: _as_before(new[key], old[key]) for key in old}
    if type(new) in (list, tuple) and isinstance(old, list | tuple) and len(new) == len(old):
        return type(new)(map(_as_before, new, old))
    return new


def _while_loop(cond: Function, body: Function, first: Any) -> Any:
    state = [trees.map_leaves(_own, first)]

    def goes_on() -> Flag:
        return _flag(_call(cond, state[0]), "the condition of while_loop")

    def step(_: Tensor) -> tuple[Flag, Exit]:
        state[0] = trees.map_leaves(_own, _as_before(_call(body, state[0]), state[0]))
        return goes_on(), END

    if (go := goes_on()) is not False:
        _roll([body, cond], state, step, None, go)
    return trees.map_leaves(_own, state[0])


def _scan(function: Function, first: Any, xs: Any, length: Any, reverse: bool) -> tuple[Any, Any]:
    state, (leaves, tree) = [trees.map_leaves(_own, first)], trees.flatten(xs)
    rows = [asarray(x) for x in leaves]
    size = _length(rows, length)
    count = traced(size)
    stacks: dict[tuple[int, Spec], Tensor] = {}  # a later pass may find a y to be wider
    last: list[Any] = []

    def stack_for(place: int, y: Tensor) -> Tensor:
        key = place, y.node.spec
        if key not in stacks:
            stacks[key] = Tensor(ops.full((size, *y.node.shape), 0, y.dtype))
            stacks[key].storage.memory.born = born
        return stacks[key]

    def step(index: Tensor) -> tuple[Flag, Exit]:
        at = count - 1 - index if reverse else index
        x = tree.unflatten(row[at] if size != 0 else row.sum(0).astype(row.dtype) for row in rows)
        result = _call(function, state[0], x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            message = "the step of scan must return a pair, (carry, y)"
            raise ArgumentError(message, hint="y may be None", where=current_origin())
        state[0] = trees.map_leaves(_own, _as_before(result[0], state[0]))
        found, nesting = trees.flatten(result[1])
        ys = [asarray(y) for y in found]
        if any(kinds.is_defined_since(y.node.shape, first_dim) for y in ys):
            raise refusal("the shape of a y of scan changes from step to step", "pad it")
        last[:] = nesting, [stack_for(place, y) for place, y in enumerate(ys)]
        for stack, y in zip(last[1], ys) if size != 0 else ():
            stack[at] = y
        return True, END

    born, first_dim = next(clock), ops.next_serial()
    _roll([function], state, step, count, True)
    return trees.map_leaves(_own, state[0]), last[0].unflatten(last[1])


def _length(rows: list[Tensor], length: Any) -> int:
    if any(not row.ndim for row in rows) or (not rows and length is None):
        message = "scan needs arrays with an axis to go along, or else length="
        raise ArgumentError(message, where=current_origin())
    found = [row.node.shape[0] for row in rows]
    if length is not None:
        found.append(sizing.size_of(length))
    if (size := common(found)) is None or largest(size) < 0:
        message = f"scan cannot go along the lengths {', '.join(map(str, found))}"
        raise ShapeError(message, hint="give all of xs one length", where=current_origin())
    rows[:] = [sizing.conformed(row, (size, *row.node.shape[1:])) for row in rows]
    return size


def _cond(condition: Any, yes: Function, no: Function, *args: Any) -> Any:
    flag = _flag(condition, "the condition of cond")
    if not isinstance(flag, Tensor):
        return _call(yes if flag else no, *args)
    results: list[Any] = []

    def run(function: Function) -> Exit:
        results.append(trees.map_leaves(_own, _call(function, *args)))
        return Exit(returned=_as_before(results[-1], results[0]))

    reached = _reached(yes, no)
    chosen = branches.branch(flag, lambda: run(yes), lambda: run(no), Site(), reached, strict=True)
    return trees.map_leaves(_own, chosen.returned)
