"""What the rewritten statements and expressions of a traced function call."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusery.array import Tensor, dispatch, recording
from fusery.array.tensor import number
from fusery.graph import ops
from fusery.graph.spec import BOOL, FLOAT64, INT64
from fusery.tracing import session as sessions
from fusery.tracing.flow import branches, failures, loops, sequences
from fusery.tracing.flow.branches import Block, choose, negated, truth
from fusery.tracing.flow.heap import NONE, UNSET, Unset
from fusery.tracing.flow.merging import Maybe, flag_of
from fusery.tracing.flow.scopes import END, Exit, Flag, Site, refusal
from fusery.tracing.flow.sequences import elements, sequence

__all__ = ["NONE", "UNSET", "elements", "sequence", "truth"]

Names = tuple[tuple[str, ...], ...]  # the fields of a `Site`

CONTINUE, BREAK = Exit(skips=True), Exit(skips=True, leaves=True)
_CONVERSIONS = ((int, INT64), (float, FLOAT64), (bool, BOOL))


def returning(value: Any) -> Exit:
    return Exit(True, True, value)


def _nothing() -> None:
    return None


def if_(test: Any, yes: Block | None, no: Block | None, site: Names = ()) -> Block:
    """This and `then` give a block to call, so that what is known adds just one frame."""
    if not isinstance(flag := truth(test), Tensor):
        return (yes if flag else no) or _nothing
    reached = [block for block in (yes, no) if block]
    exit = branches.branch(flag, yes or _nothing, no or _nothing, Site(*site), reached)
    return lambda: exit


def then(exit: Exit | None, rest: Block, site: Names) -> Block:
    """The statements after one that may jump."""
    if exit is None or exit.skips is False:
        return rest
    result = branches.unless(exit.skips, exit, rest, Site(*site))
    return lambda: result


def result(exit: Exit | None) -> Any:
    """What the function returns."""
    if exit is None or isinstance(exit.returned, Unset):
        return None
    if isinstance(exit.returned, Maybe) and exit.returned.value is None:
        return None
    problem = "this call reaches the end of a function, which returns a value on its other paths"
    return checked(exit.returned, lambda: TypeError(problem))


def read(value: Any, name: str) -> Any:
    """A variable that may not be set."""
    if type(value) not in (Maybe, Unset):
        return value
    if value is NONE:
        return None
    if isinstance(value, Maybe) and value.otherwise is NONE:
        return checked(value, lambda: TypeError(f"'{name}' is None, which only `is` may test here"))
    problem = f"cannot access local variable '{name}' where it is not associated with a value"
    return checked(value, lambda: UnboundLocalError(problem))


def is_none(value: Any, name: str) -> Flag:
    if isinstance(value, Maybe) and value.otherwise is NONE and value.value is not None:
        return negated(value.is_set)
    return read(value, name) is None


def checked(value: Any, error: Callable[[], Exception]) -> Any:
    if isinstance(value, Unset):
        raise recording.limit(value.reason) if value.reason else error()
    if isinstance(value, Maybe):
        failures.fail_if(sessions.required(), negated(value.is_set), error(), may_be_caught=False)
        return value.value
    return value


def for_(items: Any, body: Callable[[Any], Any], orelse: Block | None, site: Names = ()) -> Exit:
    session = sessions.current()
    if session is None or (steps := sequences.steps_of(items)) is None:
        is_own = isinstance(items, sequences.Fresh)
        exit = loops.over_items(sequences.plain(items), body, Site(*site), is_own)
    else:
        exit = loops.Loop(
            session,
            [body],
            Site(*site),
            lambda k: body(steps.item(k)),
            steps.count,
            has_else=bool(orelse),
        ).run()
    return _after(exit, orelse, Site(*site))


def while_(test: Block, body: Block, orelse: Block | None, site: Names) -> Exit:
    if (session := sessions.current()) is None:  # the function has outlived its trace
        exit = loops.over_items(iter(lambda: bool(test()), False), lambda _: body(), Site(), True)
    else:
        exit = loops.Loop(
            session, [body, test], Site(*site), lambda _: body(), test=test, has_else=bool(orelse)
        ).run()
    return _after(exit, orelse, Site(*site))


def _after(exit: Exit, orelse: Block | None, site: Site) -> Exit:
    """A loop's exit, as that of a statement."""
    returns = flag_of(exit.returned)
    outer = Exit(returns, returns, exit.returned)
    if orelse is None or exit.leaves is True:
        return outer
    if not isinstance(exit.leaves, Tensor):
        return orelse() or END
    return branches.branch(exit.leaves, lambda: outer, orelse, site, [orelse])


def conditional(test: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Callable[[], Any]:
    if not isinstance(flag := truth(test), Tensor):
        return yes if flag else no
    value = choose(flag, yes, no)
    return lambda: value


def and_(left: Any, right: Callable[[], Any]) -> Any:
    flag = truth(left)
    return choose(flag, right, lambda: _as_tested(left, flag, False), right)


def or_(left: Any, right: Callable[[], Any]) -> Any:
    flag = truth(left)
    return choose(flag, lambda: _as_tested(left, flag, True), right, right)


def _as_tested(value: Any, flag: Flag, holds: bool) -> Any:
    """A traced bool is known within its branch."""
    if isinstance(flag, Tensor) and value.dtype == BOOL and value.scalar:
        return holds if value.weak else BOOL.type(holds)
    return value


def not_(value: Any) -> Flag:
    return negated(truth(value))


def convert(kind: Any, value: Any) -> Any:
    """`int(value)`, `float(value)` or `bool(value)`."""
    dtype = next((dtype for known, dtype in _CONVERSIONS if known is kind), None)
    is_real = isinstance(value, Tensor) and not value.ndim and value.dtype.kind != "c"
    if dtype is None or not is_real or not recording.is_left_to_program(value.node):
        return kind(value)
    return truth(value) if kind is bool else number(ops.cast(value.node, dtype))


def constructor(kind: Any) -> Any:
    """What to call for `np.ndarray(shape)`. The class has no stand-in, as it may be a base."""

    def make(shape: Any, dtype: Any = float, *rest: Any, **named: Any) -> Any:
        if rest or named.keys() - {"order"}:
            return kind(shape, dtype, *rest, **named)
        return dispatch.call(np.empty, shape, dtype, named.get("order") or "C")

    return make if kind is np.ndarray and sessions.current() else kind


@contextlib.contextmanager
def trying(caught: tuple[str, ...], may_be_traced: bool) -> Iterator[None]:
    """Around code whose exceptions of these classes are caught, as a program's cannot be."""
    if (session := sessions.current()) is None:
        yield
        return
    if session.in_body and not may_be_traced:
        raise refusal(
            "`except` cannot catch an error under a traced condition or in a traced loop",
            "test for that case with `if`",
        )
    before, session.caught = session.caught, [*session.caught, *caught]
    try:
        yield
    finally:
        session.caught = before
