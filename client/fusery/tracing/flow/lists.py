"""A list that is kept in an array, so that a traced loop can index it, write to it and extend it.

What it cannot do as Python's would, it refuses. `listing.py` then goes back to Python's.
"""

import dis
import math
import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

from fusery import trees
from fusery.array import Tensor, recording
from fusery.array.convert import asarray
from fusery.array.memory import ArrayMemory, clock
from fusery.array.tensor import number
from fusery.graph import ops
from fusery.graph.node import current_origin, is_users
from fusery.graph.spec import INT64
from fusery.tracing import session as sessions
from fusery.tracing.flow import failures, kinds, overflow
from fusery.tracing.flow.forms import Form, list_refusal
from fusery.tracing.flow.heap import Snapshot
from fusery.tracing.flow.scopes import Scope
from fusery.tracing.listing import Layout

_SPARE = 64  # items, for those that are appended after a loop
_MOST_BYTES = 2**34


def made(items: Any, span: Any, levels: int) -> Any:
    """The value of an expression that makes a list, and so many `levels` of new lists in all."""
    if (session := sessions.current()) is None or type(items) is not list:
        return items
    maker = current_origin(), span
    if (layouts := session.listing.layouts.get(maker)) is not None:
        return Rows(layouts.setdefault(_setting(session.listing.caller), Layout()), items, levels)
    session.listing.makers[id(items)] = items, maker
    return items


def _setting(caller: int) -> tuple[Any, ...]:
    """The calls that lead here, and the dtypes of their arrays.

    A function that is called on floats and on integers must not give both lists the wider type.
    """
    found: list[Any] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and id(frame) != caller:
        if is_users(frame):
            dtypes = {name: x.dtype for name, x in frame.f_locals.items() if kinds.is_array(x)}
            found.append((frame.f_lineno, frame.f_lasti, *dtypes.items()))
        frame = frame.f_back
    return tuple(found)


def _form_of(item: Any) -> Form:
    if isinstance(item, Rows):
        inner = item.form
        level, nesting = (list, len(item)), inner.nesting[len(item.place) :]
        form = Form(inner.kind, (level, *nesting))
    elif type(item) in (list, tuple) and item:
        inner, *others = dict.fromkeys(map(_form_of, item))
        for other in others:
            if type(item) is tuple and other.kind.spec.kind != inner.kind.spec.kind:
                raise list_refusal("a tuple in this list holds numbers of several kinds")
            inner = inner.joined(other)
        form = Form(inner.kind, ((type(item), len(item)), *inner.nesting))
    else:
        return Form.of_leaf(item)
    if not form.kind.scalar:
        raise list_refusal("this list holds lists or tuples of arrays")
    return form


class Rows:
    """The items are the first rows of an array. They are copies, so what they copy is frozen."""

    place: tuple[Any, ...] = ()  # of a list within one, the indices that lead to it

    def __init__(self, layout: Layout, items: list[Any], levels: int) -> None:
        self._layout, self._levels, self._born = layout, levels, next(clock)
        self._is_iterated = False
        self._first: Any = len(items)
        self._count = ArrayMemory(ops.constant(len(items))) if layout.room else None
        for form in dict.fromkeys(map(_form_of, items)):
            layout.form = layout.form or form  # no list of this layout has an array yet
            self._widen(form)
        if layout.form is None:
            return
        if 0 < layout.room < len(items):
            self._make_room(len(items))
        self._array = self.form.blank(layout.room or len(items))
        if items:
            self._array[: len(items)] = asarray(arrays_for_lists(items), self._array.dtype)
            for item in items * (levels <= len(self.form.nesting) or not self.form.kind.scalar):
                _freeze(item)

    @property
    def form(self) -> Form:
        if not isinstance(self._layout.form, Form):
            raise list_refusal("nothing shows what this list holds")
        return self._layout.form

    @property
    def length(self) -> Any:
        """An int, which may be traced."""
        if self.place:
            return self.form.nesting[len(self.place) - 1][1]
        if self._count is None:
            return self._first
        known = recording.obvious_value(self._count.node)
        return number(self._count.node) if known is None else int(known)

    def as_array(self) -> Tensor:
        if self.place:
            return Tensor(self._array[self.place].node)
        if self._count is None:
            return Tensor(self._array.node)
        if isinstance(length := self.length, Tensor):
            length = ops.define_size(length.node, self._layout.room)
        return Tensor(ops.slice_axis(self._array.node, 0, 0, length))

    @property
    def reader(self) -> Callable[[Any], Any]:
        """From a call's value of `as_array` to the list."""
        return partial(self.form.listed, level=len(self.place))

    def item_in_turn(self, index: Any) -> Any:
        """For a loop over it, which has already asked for the length."""
        self._is_iterated = True
        return self[index]

    def __len__(self) -> int:
        return int(self.length)

    def __iter__(self) -> Iterator[Any]:
        index = 0
        while index < len(self):
            yield self[index]
            index += 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._part(index)
        place, form = (*self.place, self._position(index)), self.form
        if len(place) <= len(form.nesting):
            inner = object.__new__(Rows)
            vars(inner).update(vars(self), place=place)
            return inner if form.nesting[len(place) - 1][0] is list else tuple(inner)
        item = form.kind.tensor(self._array[place].node, ())
        _freeze(item)
        return item

    def _part(self, key: slice) -> "Rows":
        if len(self.place) < len(self.form.nesting):
            self._share_rows()
        rows = self.as_array()[key]
        inner = Form(self.form.kind, self.form.nesting[len(self.place) :])
        part = Rows(_Fixed(inner, shares_rows=True), [], 0)
        part._array, part._first = Tensor(rows.node), rows.shape[0]
        return part

    def __setitem__(self, index: Any, item: Any) -> None:
        if isinstance(index, slice) or len(self.place) < len(self.form.nesting):
            raise list_refusal("this replaces a slice of a list, or a list within one")
        if self.place and (self._layout.shares_rows or self._levels <= len(self.place)):
            raise list_refusal("this writes to a list within a list, which may have another name")
        form = _form_of(item)
        self._widen(Form(form.kind, self.form.nesting + form.nesting))
        self._store((*self.place, self._position(index)), item)

    def append(self, item: Any, is_new: bool = False) -> None:
        """An item that `is_new` has no other name."""
        if self.place or self._is_iterated:
            raise list_refusal(
                "this appends to a list within a list, or to one that a loop goes over"
            )
        form = _form_of(item)
        self._widen(form)
        if not is_new and any(kind is list for kind, _ in form.nesting):
            self._share_rows()
        self._make_room(self._longest())
        assert self._count is not None
        self._store((length := self.length,), item)
        self._count.store(asarray(length + 1, INT64).node)

    def _longest(self) -> float:
        """With one more item for each step of the traced loops that it has outlived."""
        session = sessions.required()
        loops = (x for x in session.scopes if isinstance(x, Scope) and x.born > self._born)
        steps = math.prod(x.steps for x in loops if x.is_traced)
        growth = session.listing.growth
        before: float = next((most for rows, most in reversed(growth) if rows is self), self._first)
        growth.append((self, before + steps))
        return before + steps

    def _position(self, index: Any) -> Any:
        if isinstance(index, Tensor) and (index.ndim or index.dtype.kind not in "iu"):
            raise list_refusal("a list is indexed by something other than an integer")
        index = index if isinstance(index, Tensor) else operator.index(index)
        if self.place or self._count is None:
            return index  # which the array checks
        length = self.length
        place = index + (index < 0) * length
        is_outside = (place < 0) | (place >= length)
        if isinstance(is_outside, Tensor):
            failures.fail_if(sessions.required(), is_outside, IndexError("list index out of range"))
        elif is_outside:
            raise IndexError("list index out of range")
        return place

    def _store(self, place: tuple[Any, ...], item: Any) -> None:
        kind = self.form.kind
        value = asarray(arrays_for_lists(item), kind.spec.dtype).node
        if kind.weak and kind.spec.dtype == INT64 and not value.shape:
            value = overflow.checked_item(value)
        self._array[place] = Tensor(value)
        _freeze(item)

    def _widen(self, form: Form) -> None:
        known = self._layout.form
        if (wider := form if known is None else known.joined(form)) != known:
            self._learn(form=wider)

    def _make_room(self, count: float) -> None:
        if count * self.form.kind.spec.dtype.itemsize * math.prod(self.form.shape) > _MOST_BYTES:
            raise list_refusal("this list grows without a bound")
        if count > self._layout.room:
            self._learn(room=int(count) + _SPARE)

    def _share_rows(self) -> None:
        if not self._layout.shares_rows:
            self._learn(shares_rows=True)

    def _learn(self, **facts: Any) -> None:
        if isinstance(self._layout, _Fixed):
            raise list_refusal("this changes the type or the length of a slice of a list")
        vars(self._layout).update(facts)
        raise sessions.required().listing.again()

    def freeze(self) -> None:
        for memory in (self._array.storage.memory, self._count):
            if memory is not None:
                memory.before_write = _refuse_write

    def __add__(self, other: Any) -> Any:
        return [*self, *other] if isinstance(other, list | Rows) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        """Python asks this for `+=` too, and extends the list in place only if it declines."""
        is_sum = isinstance(other, list) and _is_at_plus(sys._getframe(1))
        return [*other, *self] if is_sum else NotImplemented

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise list_refusal(
            "a list that a traced loop changes is used in a way that needs Python's own"
        )

    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __repr__ = __array__ = __reduce_ex__ = _refuse
    __iadd__ = __mul__ = __rmul__ = __delitem__ = _refuse
    __hash__ = None  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        if hasattr(list, name) or name == "_array":
            self._refuse()
        raise AttributeError(f"'list' object has no attribute '{name}'")

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return list if recording.is_asked_by_user() else Rows


class _Fixed(Layout):
    """Of a list that no expression made, and of which nothing can be learnt for the next trace."""


def arrays_for_lists(value: Any) -> Any:
    """For NumPy, which takes a list as an array."""
    if type(value) in (list, tuple) and any(type(x) in (Rows, list, tuple) for x in value):
        return type(value)(map(arrays_for_lists, value))
    return value.as_array() if isinstance(value, Rows) else value


def as_pythons(value: Any) -> Any:
    """With Python's own lists, whose lengths are then fixed."""
    if not any(isinstance(x, Rows) for x in trees.flatten(value)[0]):
        return value
    return trees.map_leaves(lambda x: as_pythons(list(x)) if isinstance(x, Rows) else x, value)


def _is_at_plus(frame: FrameType) -> bool:
    steps = dis.get_instructions(frame.f_code)
    return any(x.offset == frame.f_lasti and x.argrepr == "+" for x in steps)


def check_identity(a: Any, b: Any) -> None:
    """Each read of an item makes a new object, so `is` cannot tell whether two are the same."""
    rows = [x for x in (a, b) if isinstance(x, Rows) or type(x) is list]
    arrays = [x for x in (a, b) if kinds.is_array(x)]
    are_rows = len(rows) == 2 and any(getattr(x, "place", ()) for x in rows)
    are_items = sum(x.storage.memory.before_write is _refuse_write for x in arrays) == 2
    if a is not b and (are_rows or are_items):
        raise list_refusal("this asks whether an item of a list is another one")


def _freeze(item: Any) -> None:
    """A write through either name would not reach the other."""
    if isinstance(item, Rows):
        item.freeze()
    elif kinds.is_array(item):
        for memory in item.storage.memory.sharers():
            memory.before_write = _refuse_write
    elif type(item) in (list, tuple):
        for each in item:
            _freeze(each)
        if type(item) is list:
            sessions.required().frozen.append(partial(_check_unchanged, Snapshot(item, "")))


def _check_unchanged(snapshot: Snapshot) -> None:
    if snapshot.changes() != {}:
        _refuse_write()


def _refuse_write() -> None:
    raise list_refusal("this changes an item of a list that may have another name")
