"""The outside world as a traced function sees it.

Every value that reaches the function, as an argument, a global, a closure or an attribute, gets a
stand-in. Arrays become tensors, functions become copies that see stand-ins in turn, and anything
that could be changed reports it. The session's guards keep what a later call has to check.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from fusery import trees
from fusery.tracing.capture.values import Values
from fusery.tracing.guards import Provenance, Role
from fusery.tracing.session import Session


class Capture:
    """The stand-ins of one trace. The rest of the tracer needs nothing else from this package."""

    def __init__(self, session: Session) -> None:
        self.session, self._values = session, Values(session)

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.session.running():
            token = current.set(self)
            try:
                yield
            finally:
                current.reset(token)

    def function(self, function: Any) -> Any:
        """The copy to call in place of a function."""
        return self._values.entry_point(function)

    def argument(self, value: Any, source: Provenance) -> Any:
        """An argument's stand-in, with the arrays in its records read at once and so in order."""
        result = self._values.rebind(value, source)
        is_input = source.role is Role.ARGUMENT and not self.session.reusable
        if source.role is Role.DONATED or is_input:
            trees.flatten(result)
        return result

    def report_writes(self) -> None:
        """Report the writes that did not announce themselves, since this was last asked."""
        self._values.functions.report_writes()
        self._values.report_writes()

    def original(self, value: Any) -> Any:
        """What a part of the result stands for."""
        if type(value) is tuple:  # a key
            return tuple(map(self.original, value))
        return self._values.original(value)

    def original_tree(self, tree: trees.Tree) -> trees.Tree:
        """The nesting of a result, with the user's own classes and settings in it."""
        children = tuple(map(self.original_tree, tree.children))
        keys = tuple(map(self.original, tree.keys))
        return replace(tree, kind=self.original(tree.kind), children=children, keys=keys)


current: ContextVar[Capture | None] = ContextVar("capture", default=None)
