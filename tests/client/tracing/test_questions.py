"""Questions of class and identity get the answers that they get outside a trace."""

import abc
import collections.abc
import copy
import dataclasses
import enum
import functools
import inspect
import math
import numbers
import operator
import types
import typing
import weakref

import numpy as np
import pytest

import fusery as fy

X = np.array([1, 2, 3], "f4")
VALUES = [X, X.astype("i1"), np.array(1.0), np.float64(1), 1.0, np.float32(1), 1, np.int64(1), True]


def by_pattern(v):
    match v:
        case np.ndarray(ndim=0):
            return "no axes"
        case np.ndarray(shape=(n,), dtype=np.float32):
            return f"{n} floats"
        case np.ndarray():
            return "array"
        case np.float32() | np.integer():
            return "scalar"
        case bool():
            return "bool"
        case int(n) | float(n):
            return type(n).__name__


def by_abstract_pattern(v):
    match v:
        case [*_]:
            return "sequence"
        case collections.abc.Iterable():
            return "iterable"
        case numbers.Integral():
            return "whole"
    return "other"


def by_trying(v):
    try:
        return len(v.shape)
    except AttributeError:
        return "number"


@functools.singledispatch
def by_dispatch(v):
    return "other"


by_dispatch.register(np.ndarray, lambda v: "array")
by_dispatch.register(numbers.Integral, lambda v: "whole")
by_dispatch.register(np.float32, lambda v: "single")


class Dispatching:
    @functools.singledispatchmethod
    def name(self, v):
        return "other"

    @name.register
    def _(self, v: float):
        return "float"


class Uncopied(enum.Enum):
    ONE = 1

    def ask(self, v):
        return f"{isinstance(v, np.ndarray)} {isinstance(v, numbers.Real)} {v.__class__}"


@typing.runtime_checkable
class Shaped(typing.Protocol):
    shape: tuple


without_source = eval("lambda v: [type(x) is np.float32 for x in [v]][0]")
QUESTIONS = [
    *(by_pattern, by_abstract_pattern, by_trying, by_dispatch, without_source),
    lambda v: Dispatching().name(v),
    lambda v: Uncopied.ONE.ask(v),
    lambda v: np.asarray(v).dtype.type is np.float32,
    lambda v: np.asarray(v).dtype.type is not np.float32,
    lambda v: np.asarray(v).dtype is np.dtype("f4"),
    lambda v: operator.is_(np.asarray(v).dtype.type, np.float32),
    lambda v: id(np.asarray(v).dtype.type) == id(np.float32),
    lambda v: {np.float32: 1, np.int8: 2}.get(np.asarray(v).dtype.type, 0),
    lambda v: issubclass(type(v), (np.float32, int)),
    lambda v: v.__class__ is np.ndarray,
    lambda v: v.__class__.__name__ + type(v).__name__ + getattr(v, "__class__").__name__,  # noqa: B009
    lambda v: operator.attrgetter("__class__")(v) is type(v),
    lambda v: type(v) is np.float64 or type(v) in (int, np.float32),
    lambda v: type(v * 2).__name__ + type(v > 0).__name__ + type(np.sum(v)).__name__,
    lambda v: type(copy.copy(v)).__name__ + type(copy.deepcopy([v])[0]).__name__,
    lambda v: isinstance(v, numbers.Number) + 2 * isinstance(v, numbers.Integral),
    lambda v: isinstance(v, collections.abc.Sized) + 2 * isinstance(v, collections.abc.Hashable),
    lambda v: isinstance(v, float | np.int64) + 2 * isinstance(v, (np.generic, (bool,))),
    lambda v: isinstance(v, Shaped) + 2 * isinstance(v, typing.SupportsIndex),
    lambda v: str(np.shape(v == None)) + str(np.shape(v != "auto")),  # noqa: E711
    lambda v: np.isscalar(v) + 2 * callable(v) + 4 * ("shape" in dir(v)),
]


@pytest.mark.parametrize("question", QUESTIONS)
def test_the_class_of_a_traced_value(question):
    f = fy.jit(lambda v: question(v))
    for value in [*VALUES, *VALUES[::-1]]:
        assert f(value) == question(value), value


def by_literal(n):
    match n:
        case 1:
            return 1
    return 0


def by_singleton(n):
    match n > 0:
        case True:
            return 1
    return 0


def by_method(n):
    try:
        return n.bit_length()
    except AttributeError:
        return 0


@pytest.mark.parametrize("question", [by_literal, by_singleton, by_method, lambda n: n in (1, 2)])
def test_a_question_about_the_value_is_refused(question):
    with pytest.raises(fy.FuseryError, match="static_argnums"):
        fy.jit(question)(1)
    assert fy.jit(question, static_argnums=0)(1) == 1


def test_a_graphs_flag_is_an_input_and_is_not_true():
    with pytest.raises(fy.FuseryError, match="static_argnums"):
        fy.trace(lambda x, flag: x if flag is True else -x, X, True)


class Meta(type):
    pass


class Thing:
    def __init__(self):
        self.hook = self.method

    def method(self):
        pass


class Other(Thing, metaclass=Meta):
    pass


@dataclasses.dataclass(frozen=True)
class Point:
    x: int


def closure(n):
    return lambda: n


PAIRS = [
    (Thing(), Thing()),
    (Thing, Other),
    (Point("a"), Point("b")),
    (closure(1), closure(1)),
    (by_pattern, by_trying),
    (functools.partial(max, 1), functools.partial(max, 1)),
    (np, math),
    (np.float32, np.float64),
    (np.tanh, np.sum),
    (max, isinstance),
    (print, math.sin),
    (Uncopied.ONE, Uncopied),
    (("a", Thing), ("a", Other)),
]


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_identity_and_equality_of_stand_ins(first, second):
    table, members, frozen = {first: "first"}, {first}, frozenset([first])
    proxy, nested = types.MappingProxyType(table), {(1, first): "nested"}
    questions = [
        lambda v: v is first,
        lambda v: v == first,
        lambda v: v != first,
        lambda v: v in [None, first],
        lambda v: v in members,
        lambda v: v in frozen,
        lambda v: table.get(v, "") + proxy.get(v, "") + nested.get((1, v), ""),
        lambda v: {first: 1}.get(v, 0),
        lambda v: next(iter(table)) is v,
        lambda v: id(v) == id(first),
        lambda v: type(v) is type(first),
        lambda v: f"{type(v)} {v.__class__} {callable(v)} {isinstance(v, type)}",
        lambda v: f"{inspect.isclass(v)} {inspect.ismodule(v)} {inspect.isfunction(v)}",
    ]
    for index, question in enumerate(questions):
        for order in [(first, second), (second, first)]:
            f = fy.jit(question)
            assert [f(v) for v in order] == [question(v) for v in order], index


@pytest.mark.parametrize("make", [X.copy, lambda: [1], lambda: {"a": X}, Thing, lambda: (X,)])
def test_one_object_under_two_names(make):
    a, b = make(), make()

    def plain(p, q):
        return p is q, p is a, q is not b

    f = fy.jit(plain)
    for pair in [(a, b), (a, a), (b, b), (b, a), (a, b)]:
        assert f(*pair) == plain(*pair)


def test_bound_methods_and_weak_tables():
    thing = Thing()
    table = weakref.WeakKeyDictionary({thing: 2})
    f = fy.jit(lambda v: (v.hook == v.method, table.get(v, 0)))
    assert (f(thing), f(Thing())) == ((True, 2), (True, 0))


def test_a_class_may_be_registered_later():
    class Layer(abc.ABC):  # noqa: B024
        pass

    @functools.singledispatch
    def name(v):
        return "other"

    def plain(v):
        return isinstance(v, Layer), isinstance(Thing(), Layer), issubclass(Thing, Layer), name(v)

    f = fy.jit(plain)
    for change in (int, lambda: Layer.register(Thing), lambda: name.register(Thing, lambda v: "")):
        change()
        assert f(Thing()) == plain(Thing())


def test_patterns_on_the_users_classes():
    @collections.abc.Sequence.register
    class Empty:
        def __len__(self):
            return 0

    def plain(v):
        match v:
            case Point("a"):
                return 1
            case Other():
                return 2
            case Thing() | {"k": _}:
                return 3
            case []:
                return 5
        return 4

    f = fy.jit(plain)
    for v in (Point("a"), Point("b"), Other(), Thing(), {"k": X}, {}, Empty()):
        assert f(v) == plain(v)


def test_a_librarys_cache_keeps_nothing_traced():
    @functools.cache
    def class_name(v):
        return type(v)

    thing = Thing()
    fy.jit(lambda v: class_name(v) is None)(thing)
    assert class_name(thing) is Thing
