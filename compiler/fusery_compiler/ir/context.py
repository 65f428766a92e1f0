"""MLIR contexts, their diagnostics as plain data, and walks over their operations."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from mlir import ir

from fusery.errors import ScheduleError

Diagnostic: TypeAlias = dict[str, Any]  # severity, message, location, and notes of the same form
_LONGEST_MESSAGE = 2000  # a note may quote a whole function


@contextmanager
def mlir_context(dialects: Sequence[str] | None = None) -> Iterator[ir.Context]:
    """A fresh current context. It starts no threads, so that the process can still fork.

    Loading every dialect takes 10 ms. Text and passes load their own, so a caller that knows
    which `dialects` it builds ops of can name just those.
    """
    with ir.Context(load_on_create_dialects=dialects) as context, ir.Location.unknown():
        context.enable_multithreading(False)
        yield context


class _Kept(threading.local):
    def __init__(self) -> None:
        self.contexts: dict[Callable[[], None], ir.Context] = {}


_kept = _Kept()


@contextmanager
def kept_context(set_up: Callable[[], None]) -> Iterator[ir.Context]:
    """Make current the context that `set_up` has run in, once for each thread.

    Loading dialects and freeing them takes as long as a small kernel does. Nothing that a user
    wrote should be parsed in such a context, which never forgets a type or an attribute.
    """
    if set_up not in _kept.contexts:
        with mlir_context([]) as context:
            set_up()
        _kept.contexts[set_up] = context
    with _kept.contexts[set_up] as context, ir.Location.unknown():
        yield context


def operations(root: ir.Operation) -> Iterator[ir.Operation]:
    """`root` and everything within it, each operation before those that it holds."""
    pending = [root.operation]
    while pending:
        op = pending.pop()
        yield op
        inner = [child for region in op.regions for block in region for child in block]
        pending.extend(child.operation for child in reversed(inner))


def place(location: ir.Location) -> str | None:
    """A location as `file:line:column`."""
    if location.is_a_file():
        name = "<text>" if location.filename == "-" else location.filename
        return f"{name}:{location.start_line}:{location.start_col}"
    if location.is_a_name():
        return place(location.child_loc) or str(location.name_str)
    if location.is_a_callsite():
        return place(location.callee)
    if location.is_a_fused():
        return next(filter(None, map(place, location.locations)), None)
    return None


def plain(diagnostic: ir.Diagnostic | ir.DiagnosticInfo) -> Diagnostic:
    return {
        "severity": diagnostic.severity.name.lower(),
        "message": str(diagnostic.message)[:_LONGEST_MESSAGE],
        "location": place(diagnostic.location),
        "notes": [plain(note) for note in diagnostic.notes],
    }


@contextmanager
def listening(context: ir.Context, listener: Callable[[Diagnostic], None]) -> Iterator[None]:
    """Hand every diagnostic to `listener`, rather than to the terminal."""

    def handle(diagnostic: ir.Diagnostic) -> bool:
        listener(plain(diagnostic))
        return True

    with context.attach_diagnostic_handler(handle):
        yield


def failure(
    kind: type[ScheduleError], what: str, diagnostics: Sequence[Diagnostic]
) -> ScheduleError:
    """An error that leads with the first thing MLIR complained of, and carries the rest."""
    first = next((d for d in diagnostics if d["severity"] == "error"), None)
    reason = first and first["message"].partition("\n")[0].removesuffix(" -> ")  # IR may follow
    return kind(
        f"{what}: {reason}" if reason else what,
        where=first["location"] if first else None,
        details={"diagnostics": list(diagnostics)},
    )


def invalid(op: ir.Operation, message: str, hint: str | None = None) -> ScheduleError:
    where = place(op.location)
    diagnostic: Diagnostic = {
        "severity": "error",
        "message": message,
        "location": where,
        "notes": [],
    }
    return ScheduleError(message, hint=hint, where=where, details={"diagnostics": [diagnostic]})
