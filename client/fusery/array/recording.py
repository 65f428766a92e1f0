"""How values from outside become nodes, and how nodes become values again while tracing."""

import abc
import itertools
import os
import sys
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fusery.errors import FuseryError, OpenSizeError, TraceError
from fusery.graph import ops
from fusery.graph.bodies import is_parameter
from fusery.graph.interpreter import evaluate
from fusery.graph.node import Node, current_origin, topological
from fusery.graph.primitives import Input, Watch
from fusery.graph.spec import Array, Spec
from fusery.sizes import dims_in

_FUSERY = f"{Path(__file__).parents[1]}{os.sep}"
_RULES = tuple(f"{_FUSERY}{package}{os.sep}" for package in ("array", "nn"))
_SMALL = 1024  # elements of a literal that are not worth compressing
_NEARBY = 16  # nodes to look at before giving up on proving that a value is a literal
_numbers = itertools.count()

_OPEN_SIZE = (
    "an open size such as x.shape[0] works in arithmetic, shapes, slices, `if` and `for`: write "
    "into an array in place of a list"
)


class Recording(Protocol):
    """What arrays need from the trace that they are part of."""

    shows_layout: bool  # whether its results may depend on the strides of its inputs
    exact: bool  # whether traced integers may be negative, and their slices leave the array
    has_control: bool  # whether Python's loops or branches have made integers that may do so
    trusts_slices: bool  # whether it has taken one with traced ends to lie inside its array
    loops: set[Node]  # those that Python's became, which are never run while tracing
    unknown: set[Node]  # some nodes whose values only a call has

    @property
    def in_body(self) -> bool:
        """Whether the present code is part of a traced loop or branch."""

    @property
    def speculative(self) -> bool:
        """Whether jit has opened axes by itself, and can trace again with their numbers."""

    @property
    def last_scope(self) -> int:
        """When the innermost loop or branch began, by the clock of memories. Inputs are from 0."""

    def is_fine(self) -> Node | None:
        """Whether the call has passed no `raise` so far, or None if there is none to pass."""

    def capture(self, array: Array) -> Node:
        """The input that stands for an array from outside."""

    def note_write(self, memory: Any) -> None:
        """An array's memory is about to be written to."""

    def note_limit(self, error: FuseryError) -> None:
        """This is about to be raised where NumPy would raise nothing."""

    def may_pin(self, source: Node) -> bool:
        """Whether `pin` would give its value."""

    def pin(self, inputs: list[Node]) -> dict[Node, Array] | None:
        """The values of these inputs, if the trace can be made to hold for those values alone."""

    def value_for_text(self, node: Node) -> Array | None:
        """A value to make text of. Without one, the trace stands only if the text is just shown."""


active: ContextVar[Recording | None] = ContextVar("recording", default=None)


class UnknownValueError(TraceError):
    """Python asked for a value that is only known when the program runs."""

    code = "unknown_value"


def holding(array: Array, name: str | None = None) -> Node:
    """A weight that shares the array's memory."""
    spec = Spec(array.shape, array.dtype)
    return Input(name or f"array_{next(_numbers)}", spec, True).hold(array, lazy=not name)()


def capture(array: Array) -> Node:
    recording = active.get()
    return holding(array) if recording is None else recording.capture(array)


def is_exact() -> bool:
    return (recording := active.get()) is not None and (recording.exact or has_control())


def has_control() -> bool:
    return (recording := active.get()) is not None and (recording.has_control or recording.in_body)


def meets_control() -> bool:
    """The same, or the present code is part of a loop that may yet become a traced one."""
    return has_control() or ((recording := active.get()) is not None and recording.last_scope > 0)


def in_body() -> bool:
    return (recording := active.get()) is not None and recording.in_body


def is_speculative() -> bool:
    return (recording := active.get()) is not None and recording.speculative


def note_layout() -> None:
    """Something is about to depend on strides, even if nothing is ever written."""
    if (recording := active.get()) is not None:
        recording.shows_layout = True


def literal(value: Any, dtype: Any = None) -> Node:
    """A constant. A large one, such as a grid, is stored once along axes where it repeats."""
    with np.errstate(over="ignore"):
        array = whole = np.asarray(value, dtype)
    if array.size > _SMALL:
        for axis in range(array.ndim):
            first = array.take([0], axis)
            if np.broadcast_to(first, array.shape).tobytes() == array.tobytes():
                array = first
    return ops.broadcast_to(ops.constant(array), whole.shape)


def obvious_value(node: Node, within: int = _NEARBY) -> Array | None:
    """The value of a node that is a few steps from literals alone. This is cheap to ask."""
    pending = [node]
    for _ in range(within):
        last = pending.pop()
        if _is_source(last):
            return None
        pending.extend(last.operands)
        if not pending:
            return evaluate([node], {})[0]
    return None


def _is_source(node: Node) -> bool:
    if node.op.bodies:
        recording = active.get()
        return bool(node.op.open_sizes() or (recording and node in recording.loops))
    return node.op.distinct or bool(node.op.sized and node.op.open_sizes())


def sources_of(node: Node) -> list[Node]:
    """The inputs, open sizes and loops that it depends on."""
    return list(filter(_is_source, topological([node])))


def folded(node: Node) -> Array | None:
    """The value of a node, if it is fixed by literals and by what the trace can pin."""
    sources = sources_of(node)
    if any(isinstance(x.op, Watch) for x in sources):
        return None
    recording = active.get()
    known = recording.pin(sources) if recording and sources else None
    if sources and known is None:
        return None
    value = evaluate([node], known or {})[0].view()
    value.flags.writeable = False  # a write to it would be lost
    return value


def is_left_to_program(node: Node) -> bool:
    """Whether a value that Python's control flow asks for can only be had in a call."""
    if (recording := active.get()) is None:
        return False
    pending, seen = [node], {node}
    for each in pending:  # the nearest first, since what it depends on may be the whole graph
        if each in recording.unknown or (_is_source(each) and not recording.may_pin(each)):
            if recording.speculative and shapes_decide(node):
                return False  # jit then makes a build for the call's own shapes
            recording.unknown.add(node)
            return True
        pending += (x for x in each.operands if x not in seen)
        seen.update(each.operands)
    return False


def known(node: Node, need: str, hint: str) -> Array:
    """The value of a node while tracing, or else a refusal that says what needed it."""
    value = folded(node)
    if value is None:
        raise limit(unknown(node, need, hint))
    return value


def unknown(node: Node, need: str, hint: str) -> TraceError:
    sources = sources_of(node)
    if not any(x.op.distinct or x.op.bodies for x in sources):
        return needs_number(sources[0].op.open_sizes()[0], need)
    names = [x.op.name for x in sources if isinstance(x.op, Input) and not is_parameter(x)]
    source = f" from '{names[0]}'" if len(names) == 1 else ""
    return UnknownValueError(
        f"{need} needs the value of a traced {node.spec}{source}, which is only known at run time",
        hint=hint,
        where=current_origin(),
        details={"need": need},
    )


def needs_number(size: int, need: str) -> OpenSizeError:
    what, way_out = f"the size {size}", "or else give that axis a fixed size"
    if lines := [dim.source.origin for dim in dims_in([size]) if dim.source]:
        what = f"a size that {lines[0]} computes from data"
        way_out = "if it comes from an argument, list that in static_argnums"
    message = f"{need} depends on {what}, which is only known at run time"
    return OpenSizeError(message, hint=f"{_OPEN_SIZE}; {way_out}", where=current_origin())


def shapes_decide(*nodes: Node) -> bool:
    """Whether these are computed from the open sizes of the inputs, and from no other unknown."""
    sources = [source for node in nodes for source in sources_of(node)]
    dims = dims_in(size for x in sources for size in x.op.open_sizes())
    from_data = (x.op.distinct or x.op.bodies for x in sources)
    return bool(dims) and not any([*from_data, *(dim.source for dim in dims)])


def limit(error: FuseryError) -> FuseryError:
    """Mark an error as one that NumPy would not raise, so that catching it does not hide it."""
    if (recording := active.get()) is not None:
        recording.note_limit(error)
    return error


def is_asked_by_user() -> bool:
    """Whether the calling method, such as `__class__`, was called in a trace, and not by Fusery."""
    if active.get() is None:
        return False
    frame = sys._getframe(2)
    if frame.f_code is abc.ABCMeta.__instancecheck__.__code__:
        frame = sys._getframe(3)
    return not frame.f_code.co_filename.startswith(_FUSERY)


def is_asked_by_rule() -> bool:
    """Whether the calling property, such as `shape`, was read by a rule or a layer."""
    return sys._getframe(2).f_code.co_filename.startswith(_RULES)
