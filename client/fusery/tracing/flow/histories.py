"""Lists that gain one number or array in each step, as by `errors.append(e)` or a comprehension.

Steps that Python runs add to the list itself. Those of a traced loop write the rows of an array,
whose views join the list afterwards. Rows are copies, so a loop stays unrolled if that could show.
Unlike one in `lists.py`, the list stays Python's own, so anything may be done with it afterwards.
"""

from collections.abc import Callable, Iterable
from typing import Any, cast

from fusery import trees
from fusery.array import Tensor, recording
from fusery.array.convert import asarray
from fusery.array.memory import ArrayMemory, clock
from fusery.errors import UnsupportedError
from fusery.tracing import session as sessions
from fusery.tracing.flow import kinds, loops, sequences
from fusery.tracing.flow.forms import Form
from fusery.tracing.flow.heap import Heap
from fusery.tracing.flow.lists import Rows, made
from fusery.tracing.flow.merging import Maybe
from fusery.tracing.flow.scopes import END, Exit, Site
from fusery.tracing.flow.unrolled import SHORT

_LONGEST = 100_000  # items, each of which takes a few nodes

Append = Callable[[int, Any], None]  # is given the number of a list, and its new item
Body = Callable[[Any, Append], Any]


def listed(items: Any, element: Callable[[Any], Any], span: Any, levels: int) -> Any:
    """`[element(x) for x in items]`, with the arguments of `made`."""
    steps = sequences.steps_of(items)
    if steps is None or not _is_long(steps.count):
        return made([element(item) for item in sequences.plain(items)], span, levels)
    result = made([], span, levels)

    def body(item: Any, append: Append) -> None:
        if isinstance(result, Rows):
            result.append(element(item), is_new=levels > 1)
        else:
            append(0, element(item))

    _run(steps, body, [element], [result], [result], ())
    return result


def for_(items: Any, body: Body, lists: Callable[[], Any], site: Any) -> Exit:
    """A loop without jumps, whose body appends once to each of the lists, and names none."""
    if sessions.current() is not None and (steps := sequences.steps_of(items)) is not None:
        return _run(steps, body, [body], lists(), lists, site)
    for item in sequences.plain(items):
        body(item, _appending_to(lists()))
    return END


def _is_long(count: Any) -> bool:
    return isinstance(count, int) and SHORT < count <= _LONGEST and sessions.current() is not None


def _appending_to(lists: Any) -> Append:
    return lambda which, item: lists[which].append(item)


def _run(
    steps: sequences.Steps, body: Body, blocks: list[Any], lists: Any, holder: Any, site: Any
) -> Exit:
    """`blocks` reach all that the body does, and `holder` reaches the lists."""
    is_plain = all(type(x) is list for x in lists) and len(set(map(id, lists))) == len(lists)
    history = _History(steps, body, blocks, lists) if is_plain and _is_long(steps.count) else None

    def step(k: Any) -> None:
        if history and isinstance(k, Tensor):
            history.record(k)
        else:
            body(steps.item(k), _appending_to(lists))

    exit = loops.Loop(sessions.required(), [*blocks, holder], Site(*site), step, steps.count).run()
    if history:
        history.extend_lists()
    return exit


class _History:
    """What the traced steps of one loop add to its lists."""

    def __init__(self, steps: sequences.Steps, body: Body, blocks: list[Any], lists: Any) -> None:
        self.steps, self.body, self.blocks, self.lists = steps, body, blocks, lists
        self.lengths, self.born = list(map(len, lists)), next(clock)
        self.count = cast(int, steps.count)
        self.rows: dict[tuple[int, Form], Tensor] = {}  # the passes over a body may widen a form
        self.forms: dict[int, Form] = {}
        self.shared: dict[int, set[ArrayMemory]] = {}  # for each list whose items have other names

    def record(self, k: Tensor) -> None:
        given, items, heap = self.steps.item(k), dict[int, Any](), Heap(self.blocks)
        if any(map(heap.has, self.lists)):
            raise _refusal("the loop may read a list that it appends to", *self.lists)
        versions = {x: x.version for x in _memories([*heap.values, given])}
        start = next(clock)
        self.body(given, items.__setitem__)
        writes = any(x.version != version for x, version in versions.items())
        named = _memories(Heap(self.blocks).values)
        for which, item in items.items():
            if not kinds.is_numeric(item) or (value := asarray(item).node).spec.is_open:
                problem = "a list grows by something other than a number or a fixed array"
                raise _refusal(problem, self.lists[which])
            if kinds.is_array(item) and item.storage.memory.born < self.born:
                raise _refusal("a list grows by views, which cost nothing unless they are copied")
            own = _memories([item])
            others = named | _memories(x for i, x in items.items() if i != which)
            if own & others or any(x.born < start for x in own):
                if writes:
                    raise _refusal("the loop may write to an array that it has put in a list")
                self.shared[which] = own
            form = self.forms[which] = Form.of_leaf(item)
            self._rows(which, form)[k] = Tensor(value)

    def _rows(self, which: int, form: Form) -> Tensor:
        if (which, form) not in self.rows:
            rows = self.rows[which, form] = form.blank(self.count)
            rows.storage.memory.born = self.born
        return self.rows[which, form]

    def extend_lists(self) -> None:
        for which, form in self.forms.items():
            items, rows, kind = self.lists[which], self.rows[which, form], form.kind
            if which in self.shared:
                rows.storage.memory.before_write = _refuse_write
                for other in self.shared[which] | _memories(Heap(self.blocks).values):
                    rows.storage.memory.may_be(other)
            for k in range(len(items) - self.lengths[which], len(rows)):
                items.append(kind.tensor(rows[k].node, ()) if kind.scalar else rows[k, ...])


def _memories(values: Iterable[Any]) -> set[ArrayMemory]:
    """Those that a write to any of these could reach."""
    found = set()
    for value in values:
        if isinstance(value, Maybe | tuple):
            found |= _memories(trees.flatten(getattr(value, "value", value))[0])
        elif kinds.is_array(value):
            found.update(getattr(value, "whole", value).storage.memory.sharers())
    return found


def _refusal(problem: str, *lists: Any) -> Exception:
    """`lists` would do if they were kept in arrays."""
    for items in lists:
        sessions.required().listing.want(items)
    return recording.limit(UnsupportedError(problem, hint="write into an array, or append a copy"))


def _refuse_write() -> None:
    raise _refusal("this writes to an item of a list that may have another name")
