"""One value for each variable, where several paths meet: after a branch, or at a loop's head."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from fusery import trees
from fusery.array import Tensor
from fusery.array.memory import ArrayMemory
from fusery.graph import Node, ops
from fusery.graph.control import COUNT
from fusery.graph.node import current_origin
from fusery.graph.spec import Shape, Spec
from fusery.tracing.flow import kinds
from fusery.tracing.flow.heap import NONE, UNSET, Place, Snapshot, Unset
from fusery.tracing.flow.kinds import Kind, Mismatch, Rules, is_array
from fusery.tracing.flow.scopes import Exit, Flag, Outcome, Scope, StateError, refusal
from fusery.tracing.guards import same

Key = Place | str  # a string names a field of an `Exit`

ANY: Any = object()  # on a path where nothing reads the value
_ATOMS = (type(None), str, bytes, type, np.dtype, range)
_NUMBERS = "only numbers and arrays may differ, in one nesting: stand for the rest with a number"
_SHAPES = (
    "give it one shape on every path, as by starting it with np.zeros; for an array "
    "that grows, make one of the largest size, write into that, and count"
)


@dataclass(frozen=True)
class Maybe:
    """In a variable that only some paths have set."""

    value: Any
    is_set: Tensor
    otherwise: Unset = UNSET


def flag_of(value: Any) -> Flag:
    """Whether a variable is set."""
    return value.is_set if isinstance(value, Maybe) else not isinstance(value, Unset)


@dataclass(frozen=True)
class _Column:
    """A number or an array that differs between the paths."""

    kind: Kind
    values: tuple[Any, ...]
    lengths: tuple[Shape, ...]  # for each axis that varies, its size on each path


@dataclass(frozen=True, eq=False)
class _Same:
    value: Any


@dataclass(frozen=True)
class _Form:
    """How to put a value together. A part is the number of a column, or what all paths have."""

    is_set: int | _Same
    tree: trees.Tree
    leaves: tuple[int | _Same, ...]
    otherwise: Unset


@dataclass(frozen=True)
class _Set:
    """What a variable holds on a path that may have set it."""

    given: Any
    leaves: list[Any]
    tree: trees.Tree
    value: Any


class Merger:
    """Lays some variables out as nodes, in a way that suits their values on every path."""

    def __init__(
        self,
        scope: Scope,
        paths: Sequence[Outcome],
        keys: Sequence[Key],
        rules: Rules,
        unread: Sequence[Key] = (),
    ) -> None:
        """Nothing reads the values that the `unread` have on the first path."""
        self.scope, self.rules = scope, rules
        self.columns: list[_Column] = []
        self._numbers: dict[Hashable, int] = {}
        self._sources: list[tuple[str, Any]] = []
        rows = [self._read(path, keys) for path in paths]
        # Every read of these checks that they are set, and so can also refuse.
        self._checked = {x for row in rows for x in keys if isinstance(row[x], Unset)}
        self._checked.discard("returned")
        rows[0] |= dict.fromkeys(unread, ANY)
        self.forms = {key: self._form(key, [row[key] for row in rows]) for key in keys}
        self._lengths: dict[Shape, int] = {}  # with their bounds
        for column in self.columns:
            for axis, sizes in zip(column.kind.varying, column.lengths):
                self._lengths[sizes] = column.kind.spec.shape[axis]
        self._arrays = [i for i, column in enumerate(self.columns) if not column.kind.scalar]
        self.sharers = {i: self._sharers(self.columns[i].values) for i in self._arrays}
        self._pairs = [
            pair for pair in itertools.combinations(self._arrays, 2) if self._meet(*pair)
        ]

    def _read(self, path: Outcome, keys: Sequence[Key]) -> dict[Key, Any]:
        row: dict[Key, Any] = {}
        with self.scope.resumed(path):
            for key in keys:
                given = getattr(path.exit, key) if isinstance(key, str) else key.get()
                value = given.value if isinstance(given, Maybe) else given
                self._sources.append((_name(key), value))
                if isinstance(given, Unset):
                    row[key] = given
                    continue
                leaves, tree = trees.flatten(value)
                for leaf in leaves:  # `x[mask]` is gathered when first asked: on its own path
                    kinds.shape_of(leaf)
                row[key] = _Set(given, leaves, tree, value)
        return row

    def _form(self, key: Key, values: list[Any]) -> _Form | Unset:
        unset = [x for x in values if isinstance(x, Unset)]
        found = [x for x in values if isinstance(x, _Set)]
        partly = [x.given.otherwise for x in found if isinstance(x.given, Maybe)]
        otherwise = NONE if {*unset, *partly} == {NONE} else UNSET
        if not found or any(x.reason for x in unset):
            return next((x for x in unset if x.reason), otherwise)
        tree, count = found[0].tree, len(self.columns)
        try:
            if NONE in unset and not (partly or self.rules.may_be_none):
                raise self._mismatch(key, [None, found[0].value])
            if other := next((x for x in found if x.tree != tree), None):
                raise self._mismatch(key, [found[0].value, other.value])
            flags = [x if x is ANY else flag_of(getattr(x, "given", x)) for x in values]
            rows = [x.leaves if isinstance(x, _Set) else [ANY] * tree.size for x in values]
            leaves = tuple(self._part(key, column) for column in zip(*rows))
            return _Form(self._part(key, tuple(flags)), tree, leaves, otherwise)
        except StateError as error:
            if key not in self._checked or NONE in unset:
                raise refusal(error.message, error.hint or _SHAPES) from None
            del self.columns[count:]
            self._numbers = {name: i for name, i in self._numbers.items() if i < count}
            return Unset(error)  # which matters only if something reads it

    def _part(self, key: Key, values: tuple[Any, ...]) -> int | _Same:
        first, *others = given = [x for x in values if x is not ANY]
        if all(_is_same(first, x) for x in others) and (others or self._outlives(first)):
            return _Same(first)
        name = tuple(id(x.storage) if is_array(x) else id(x) for x in values)
        if name not in self._numbers:
            try:
                kind = kinds.common(given, self.rules)
            except Mismatch:
                raise self._mismatch(key, given) from None
            shapes = [(0,) * kind.spec.ndim if x is ANY else kinds.shape_of(x) for x in values]
            lengths = tuple(tuple(shape[axis] for shape in shapes) for axis in kind.varying)
            self._numbers[name] = len(self.columns)
            self.columns.append(_Column(kind, values, lengths))
        return self._numbers[name]

    def _outlives(self, value: Any) -> bool:
        """Whether a value that one path has means the same after it."""
        if isinstance(value, Tensor):
            return isinstance(value.storage, ArrayMemory) and value.storage.born < self.scope.born
        is_plain = isinstance(value, _ATOMS) or kinds.is_numeric(value)
        is_function = isinstance(value, FunctionType) and not value.__closure__
        return is_plain or is_function or self.scope.heap.has(value)

    def _mismatch(self, key: Key, values: Sequence[Any]) -> StateError:
        first, *others = dict.fromkeys(map(kinds.describe, values))
        then = others[-1] if others else "a different one"
        message = f"{_name(key)} is {first} on one path through this code and {then} on another"
        hint = _SHAPES if all(map(kinds.is_numeric, values)) else _NUMBERS
        return StateError(message, hint=hint, where=current_origin())

    def _sharers(self, values: Sequence[Any]) -> set[ArrayMemory]:
        return {y for x in values if is_array(x) for y in x.storage.memory.sharers()}

    def forget_first_path(self) -> None:
        """For after a loop that surely takes a step, whose first arrays may then be left behind."""
        self.sharers = {i: self._sharers(self.columns[i].values[1:]) for i in self._arrays}

    def _meet(self, first: int, second: int) -> bool:
        """Whether two arrays may share memory on one path."""
        pairs = zip(self.columns[first].values, self.columns[second].values)
        arrays = ((a.storage, b.storage) for a, b in pairs if is_array(a) and is_array(b))
        return any(a.memory in b.memory.sharers() for a, b in arrays)

    @property
    def layout(self) -> Any:
        """It is equal for two mergers whose values are alike."""

        def plain(part: int | _Same) -> Any:
            return part if isinstance(part, int) else [id(part.value)]

        forms = {
            key: (form.tree, form.otherwise, *map(plain, (form.is_set, *form.leaves)))
            if isinstance(form, _Form)
            else (form.reason is None, form.is_none)
            for key, form in self.forms.items()
        }
        older = [{x for x in each if x.born < self.scope.born} for each in self.sharers.values()]
        order = list(self._lengths)
        columns = [(x.kind, list(map(order.index, x.lengths))) for x in self.columns]
        return forms, columns, older, self._pairs

    @property
    def specs(self) -> list[Spec]:
        return [*(column.kind.spec for column in self.columns), *[COUNT] * len(self._lengths)]

    def nodes(self, path: int) -> list[Node | None]:
        """The values on one path, whose state must be the present one. None suits any."""
        values = ((column.kind, column.values[path]) for column in self.columns)
        return [
            *(None if x is ANY else kind.node(x) for kind, x in values),
            *(ops.constant(sizes[path], COUNT.dtype) for sizes in self._lengths),
        ]

    def tensors(self, nodes: Sequence[Node]) -> list[Tensor]:
        """For each column. An array knows which others it may be."""
        lengths = zip(self._lengths.items(), nodes[len(self.columns) :])
        dims = {sizes: ops.define_size(node, bound) for (sizes, bound), node in lengths}
        tensors = [
            column.kind.tensor(node, [dims[sizes] for sizes in column.lengths])
            for column, node in zip(self.columns, nodes)
        ]
        for index, others in self.sharers.items():
            for other in others:
                tensors[index].storage.memory.may_be(other)
        for first, second in self._pairs:
            tensors[first].storage.memory.may_be(tensors[second].storage.memory)
        return tensors

    def assign(self, tensors: Sequence[Any], but: Sequence[Key] = ()) -> Exit:
        """Set the variables from the values of the columns, and give the fields of the exit."""

        def value_of(part: int | _Same) -> Any:
            return tensors[part] if isinstance(part, int) else part.value

        fields, frozen = {}, self.scope.session.frozen
        for key, form in self.forms.items():
            value: Any = form
            if isinstance(form, _Form):
                value = form.tree.unflatten(map(value_of, form.leaves))
                frozen += (_frozen(x, _name(key)) for x in _containers(value))
                if (is_set := value_of(form.is_set)) is not True:
                    value = Maybe(value, is_set, form.otherwise)
            if isinstance(key, str):
                fields[key] = value
            elif key not in but:
                key.set(value)
        return Exit(**fields)

    def freeze_sources(self) -> None:
        """The merged containers are copies, so no write to their sources would reach them."""
        for name, value in self._sources:
            self.scope.session.frozen += (_frozen(x, name) for x in _containers(value))


def _name(key: Key) -> str:
    return "the result" if isinstance(key, str) else key.label


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor) or a is b:
        return a is b
    return (isinstance(a, _ATOMS) or kinds.is_numeric(a)) and same(a, b)


def _containers(value: Any) -> Iterator[Any]:
    """The parts of a nest that can be changed."""
    if trees.is_record(value.__class__) and hasattr(value, "__dict__"):
        value = vars(value)
    if isinstance(value, list | dict):
        yield value
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _containers(item)


def _frozen(container: Any, name: str) -> Any:
    snapshot, where = Snapshot(container, name), current_origin()

    def check() -> None:
        if snapshot.changes() != {}:
            raise StateError(
                f"a container is changed after this code has chosen among several for {name}",
                hint="change a copy, such as list(x), or set its items in place of the whole",
                where=where,
            )

    return check
