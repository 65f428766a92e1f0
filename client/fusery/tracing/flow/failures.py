"""Exceptions that only some calls raise, since a traced condition leads to them.

The program carries the number of the first one that it met, and its loops stop there. It raises at
its end, so a body holds nothing but arithmetic for it.
"""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from fusery.array import Tensor
from fusery.errors import DTypeError, GraphError, TraceError, UnsupportedError
from fusery.graph import Node, ops
from fusery.graph.node import current_origin
from fusery.tracing import blame, ownership
from fusery.tracing.flow.scopes import Flag, refusal
from fusery.tracing.session import Session

_PYTHONS = (IndexError, ArithmeticError, UnboundLocalError, ValueError)
_OURS = (TraceError, UnsupportedError, DTypeError, GraphError)


def can_wait(error: Exception, session: Session) -> bool:
    """Whether Python would raise it too, and only where it reached that line."""
    if session.is_limit(error) or session.is_limit(error.__cause__):
        return False
    return blame.is_deliberate(error) or (
        isinstance(error, _PYTHONS) and not isinstance(error, _OURS)
    )


def fail_if(session: Session, flag: Flag, error: Exception, may_be_caught: bool = True) -> None:
    if may_be_caught and any(kind.__name__ in session.caught for kind in type(error).__mro__):
        raise refusal(
            f"a traced condition decides whether this raises {type(error).__name__}, within `try`",
            "test for that case with `if`, in place of `except`",
        ) from error
    number = ops.constant(session.failures.number_of(error, _line_of(error)))
    add(session, ops.select(flag.node, number, 0) if isinstance(flag, Tensor) else number)


def add(session: Session, number: Node) -> None:
    """The program fails with this number, unless it is 0, or there has been a failure."""
    memory = session.failures.memory
    if (fine := session.failures.is_fine()) is not None:
        number = ops.select(fine, number, memory.value)
    for scope in session.scopes:
        scope.note_write(memory)
    memory.replace(number)


@contextmanager
def apart(session: Session) -> Iterator[list[Node]]:
    """For code that becomes a graph of its own. The list gets its failure, if it may have one."""
    memory, found = session.failures.memory, list[Node]()
    for scope in session.scopes:
        scope.note_write(memory)
    before = memory.value
    memory.replace(clear := ops.constant(0))
    try:
        yield found
        found += [memory.value] * (memory.value is not clear)
    finally:
        memory.replace(before)


def _line_of(error: Exception) -> str:
    own = [step for step in traceback.walk_tb(error.__traceback__) if ownership.is_copy(step[0])]
    if not own:
        return current_origin()
    frame, line = own[-1]
    return f"{os.path.basename(frame.f_code.co_filename)}:{line}"
