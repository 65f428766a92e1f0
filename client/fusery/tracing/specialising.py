"""Which of its numbers `jit` compiles in: sizes, and what loops and branches need.

Such code asks for sizes and counts as freely as Python lets it. A count of steps stays an input
where it can. A size is worth a build of its own, until it keeps changing.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from fusery.array.tensor import POSITION
from fusery.errors import TraceError
from fusery.graph import Graph, Node, topological
from fusery.graph import primitives as p
from fusery.tracing import blame
from fusery.tracing.calls import Trace
from fusery.tracing.session import Entry, Session

_VALUES = 3  # of one size, that each get a build
_LONG, _MARGIN = 16, 2  # an integer so large, and so near the length of an axis, is a size


class Specialiser:
    def __init__(self) -> None:
        self._seen: defaultdict[str, set[bytes]] = defaultdict(set)

    def trace(self, record: Callable[[Collection[str]], Trace], made: list[Session]) -> Trace:
        """`record` traces with the named arguments compiled in, and adds its session to `made`."""
        try:
            trace = record(())
        except Exception as error:
            first = made[0]
            is_size = isinstance(error, TraceError) and error.details.get("need") == POSITION
            if not (first.has_loops or first.has_branches or is_size) or blame.is_deliberate(error):
                raise
            return self._after_refusal(record, first, error)
        session = trace.capture.session
        if session.loops and (names := self._steady({*_axes(session), *_sizes(trace)}, session)):
            with contextlib.suppress(Exception):
                return record(names)
        return trace

    def _after_refusal(
        self, record: Callable[[Collection[str]], Trace], first: Session, error: Exception
    ) -> Trace:
        """With ever more numbers compiled in. The last refusal is the one that none of it mends."""
        numbers = _numbers(first)
        whole = {x.source.name for x in numbers.values() if x.tensor.dtype.kind in "iu"}
        named = {x.source.name for x in numbers.values() if f"'{x.source.name}'" in str(error)}
        every = {x.source.name for x in numbers.values()}
        tried: list[set[str]] = [set()]
        for names in (named and named | set(_axes(first)), whole, every):
            if names not in tried:
                tried.append(names)
                try:
                    return record(names)
                except Exception as later:
                    error = later
        raise error

    def _steady(self, names: set[str], session: Session) -> set[str]:
        for entry in _numbers(session).values():
            if entry.source.name in names and len(seen := self._seen[entry.source.name]) <= _VALUES:
                seen.add(entry.value.tobytes())  # type: ignore[union-attr]
        return {name for name in names if len(self._seen[name]) <= _VALUES}


def _numbers(session: Session) -> dict[Node, Entry]:
    entries = session.entries.items()
    return {node: x for node, x in entries if x.tensor.scalar and x.value is not None}


def _axes(session: Session) -> Iterator[str]:
    """The integers that look like the length of an argument."""
    lengths = {n for x in session.entries.values() if x.value is not None for n in x.value.shape}
    for entry in _numbers(session).values():
        value = entry.value.item() if entry.value is not None else None
        if (
            type(value) is int
            and value >= _LONG
            and any(abs(value - n) <= _MARGIN for n in lengths)
        ):
            yield entry.source.name


def _sizes(trace: Trace) -> Iterator[str]:
    """The numbers that arithmetic makes a size of."""
    numbers = _numbers(trace.capture.session)
    if numbers and trace.outputs:
        found = _behind_sizes(Graph(trace.outputs))
        yield from (entry.source.name for node, entry in numbers.items() if node in found)


def _behind_sizes(graph: Graph) -> set[Node]:
    needed = list(graph.definitions)
    for node in graph.nodes:
        for body in node.op.bodies:
            inner = _behind_sizes(body)
            given = zip(reversed(body.inputs), reversed(node.operands))
            needed += (x for parameter, x in given if parameter in inner)
    return set(topological(needed, lambda x: isinstance(x.op, p.Elementwise | p.DefineSize)))
