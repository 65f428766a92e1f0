"""A later call sees every change to what the function read, however small."""

import builtins
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import sys
import types
import weakref

import numpy as np
import pytest

import fusery as fy
from tests.numpy_checks import assert_same


def follows(plain, *changes):
    """jit gives what the function gives, at first and after each change, which must show."""
    f, before = fy.jit(plain), None
    for change in (int, *changes):
        change()
        ours, expected = f(), plain()
        assert ours == expected != before
        assert f() == expected
        before = expected


def sets(owner, name, value):
    return lambda: setattr(owner, name, value)


def deletes(owner, name):
    return lambda: delattr(owner, name)


class Meta(type):
    pass


class Fallback:
    def __getattr__(self, name):
        if name != "extra":
            raise AttributeError(name)
        return 9


def classes():
    return {
        "plain": type("Plain", (), {}),
        "metaclass": Meta("Meta", (), {}),
        "dict": type("Table", (dict,), {}),
        "float": type("Metres", (float,), {}),
        "exception": type("Problem", (Exception,), {}),
        "named tuple": type("Pair", (collections.namedtuple("Pair", ""),), {}),
        "module": type("Net", (fy.nn.Module,), {}),
        "fallback": type("Lazy", (Fallback,), {}),
    }


def by_trying(owner):
    try:
        return owner.extra
    except AttributeError:
        return 1


READS = [
    lambda owner: getattr(owner, "extra", 1),
    lambda owner: owner.extra if hasattr(owner, "extra") else 1,
    by_trying,
]


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("kind", classes())
@pytest.mark.parametrize("instance", [False, True])
def test_an_attribute_comes_changes_and_goes(read, kind, instance):
    base = classes()[kind]
    derived = type(base)("Derived", (base,), {})
    owner = derived() if instance else derived
    places = [base, derived, owner][: 2 + instance]
    follows(
        lambda: read(owner),
        *(sets(place, "extra", 10 * i + k) for i, place in enumerate(places) for k in (2, 3)),
        *(deletes(place, "extra") for place in places[::-1]),
    )


@pytest.mark.parametrize("read", [*READS, lambda owner: vars(owner).get("extra", 1)])
@pytest.mark.parametrize(
    "make",
    [
        lambda: types.ModuleType("mine"),
        lambda: lambda: 0,
        lambda: functools.partial(max),
        lambda: type("Plain", (), {}),
        lambda: enum.Enum("Mode", "A", module=__name__),
        lambda: enum.Enum("Mode", "A", module=__name__).A,
        lambda: enum.IntEnum("Mode", "A", module=__name__).A,
        types.SimpleNamespace,
        collections.OrderedDict,
    ],
)
def test_other_holders_of_attributes(read, make):
    owner = make()
    changes = sets(owner, "extra", 2), sets(owner, "extra", 3), deletes(owner, "extra")
    follows(lambda: read(owner), *changes)


def test_a_metaclass_and_what_it_holds():
    made, scale = [], 2

    class Registering(type):
        shift = 0

        def __init__(cls, *args):
            made.append(cls)

        @property
        def double(cls):
            return cls.gain * scale + cls.shift

    class Config(metaclass=Registering):
        gain, table = 1, {"a": 0}

    f = fy.jit(lambda: Config.double + Config().table["a"])
    for scale in (2, 3):
        assert f() == scale
    follows(
        lambda: Config.double + Config().table["a"],
        sets(Config, "gain", 2),
        sets(Registering, "shift", 5),
        lambda: Config.table.update(a=1),
    )
    assert made == [Config]


def test_what_an_enum_or_a_subclass_of_dict_holds():
    class Mode(enum.Enum):
        FAST = [1]  # noqa: RUF012

    class Table(dict):
        defaults, w = {"a": 1}, np.ones(2)

    table = Table()
    follows(
        lambda: Mode.FAST.value[-1] + table.defaults["a"] + int(table.w.sum()),
        lambda: Mode.FAST.value.append(2),
        lambda: Table.defaults.update(a=5),
        lambda: Table.w.fill(3),
    )


def test_cached_properties():
    class Model:
        base = 1

        @functools.cached_property
        def gain(self):
            return self.base * 2

    def local():
        model = Model()
        first, model.base = model.gain, 5
        second, model.gain = model.gain, 7
        return first, second, model.gain

    model = Model()
    f = fy.jit(lambda: model.gain)
    assert f() == 2
    model.gain = 5
    assert f() == 5
    del model.gain
    model.base = 4
    assert f() == 8 and fy.jit(local)() == local()


def test_slots():
    class Slotted(Fallback):
        __slots__ = ("extra", "other")

    owner = Slotted()
    changes = sets(owner, "extra", 2), sets(owner, "other", 3), deletes(owner, "extra")
    follows(lambda: (owner.extra, getattr(owner, "other", 1)), *changes)


@pytest.mark.parametrize("store", [dict, weakref.WeakKeyDictionary])
def test_descriptors(store):
    class Field:
        def __init__(self):
            self.default, self.values = 1, store()

        def __get__(self, instance, owner):
            return self.values.get(instance, self.default)

        def __set__(self, instance, value):
            self.values[instance] = value

    class InDict:
        def __get__(self, instance, owner):
            return vars(instance).get("b", 0)

        def __set__(self, instance, value):
            vars(instance)["b"] = value

    class OnClass(property):
        def __get__(self, instance, owner):
            return self.fget(owner)

    class Model:
        a, b, c, base = Field(), InDict(), OnClass(lambda cls: cls.base), 0

    model = Model()
    follows(
        lambda: model.a + model.b + Model.c,
        sets(vars(Model)["a"], "default", 2),
        sets(model, "a", 3),
        sets(model, "b", 4),
        sets(model, "b", 5),
        sets(Model, "base", 6),
    )


@pytest.mark.parametrize(
    ("name", "wrap", "use"),
    [
        ("gain", property, lambda m: m.gain),
        ("gain", staticmethod, lambda m: type(m).gain()),
        ("gain", classmethod, lambda m: m.gain()),
        ("gain", functools.partialmethod, lambda m: m.gain()),
        ("gain", lambda f: f, lambda m: type(m).gain(m)),
        ("__call__", lambda f: f, lambda m: m()),
        ("__len__", lambda f: f, len),
        ("__getattr__", lambda f: f, lambda m: m.missing),
    ],
)
def test_members_that_are_replaced(name, wrap, use):
    settings = [1]
    kind = type("Model", (), {name: wrap(lambda *_: settings[0])})
    model = kind()
    changes = lambda: settings.insert(0, 2), sets(kind, name, wrap(lambda *_: 3))
    follows(lambda: use(model), *changes)


def test_classes_and_bases_that_are_replaced():
    first, second = (type("Base", (), {"gain": gain, "__version__": "1"}) for gain in (1, 2))
    derived = type("Derived", (first,), {})
    model = derived()
    follows(
        lambda: (type(model).gain, model.__version__, getattr(model, "__name__", "")),
        sets(derived, "__bases__", (second,)),
        sets(model, "__class__", first),
        sets(first, "__version__", "2"),
        sets(model, "__name__", "named"),
    )


def test_a_class_that_takes_over_every_attribute():
    table = {}

    class View:
        def __getattribute__(self, name):
            return table[name] if name in table else object.__getattribute__(self, name)

    view = View()
    changes = lambda: table.update(extra=2), lambda: table.update(extra=3), table.clear
    follows(lambda: getattr(view, "extra", 1), *changes)


def test_defaults_and_partials():
    class Bound(functools.partial):
        pass

    def add(a, b=1, *, c=1):
        return a + b + c

    bound = Bound(add, 1)
    follows(
        lambda: bound(),
        sets(add, "__defaults__", (2,)),
        lambda: add.__kwdefaults__.update(c=3),
        lambda: bound.keywords.update(b=5),
    )


def test_names_that_are_added(monkeypatch):
    def plain():
        try:
            return ADDED
        except NameError:
            return sum(name.startswith("LATE") for name in globals())

    follows(
        plain,
        lambda: monkeypatch.setitem(globals(), "LATE", 0),
        lambda: monkeypatch.setattr(builtins, "ADDED", 2, raising=False),
        lambda: monkeypatch.setattr(builtins, "ADDED", 3),
        lambda: monkeypatch.setitem(globals(), "ADDED", 4),
    )


def test_a_librarys_setting(monkeypatch):
    follows(lambda: sys.maxsize, lambda: monkeypatch.setattr(sys, "maxsize", 2**40))


def test_a_context_variable():
    gain = contextvars.ContextVar("gain", default=1)
    follows(lambda: gain.get(), lambda: gain.set(2), lambda: gain.set(3))


def test_the_type_of_a_key():
    x = np.array([100], "i1")
    f = fy.jit(lambda x, d: x * next(iter(d)))
    for key in (2, 2.0):
        assert_same(f(x, {key: 0}), x * key)


@dataclasses.dataclass(frozen=True)
class Key:
    value: object


class Name(enum.StrEnum):
    A = "a"


EQUAL = [
    (1, 1.0, True, np.int8(1), np.float32(1), np.True_, 1 + 0j),
    (0.0, -0.0, 0, False, np.float32(0), np.float32(-0.0), 0j, complex(0, -0.0)),
    ("a", Name.A, np.str_("a")),
    (range(0), range(2, 2), range(0, 1), range(0, 1, 2)),
]
NESTINGS = [
    lambda v: v,
    lambda v: {v: 0},
    lambda v: {v},
    lambda v: frozenset([v]),
    lambda v: [({(v, frozenset([v])): 0},)],
    lambda v: {Key(v): 0},
    lambda v: collections.OrderedDict({v: v}),
    lambda v: collections.Counter([v]),
    lambda v: types.MappingProxyType({v: 0}),
    lambda v: {v: 0}.keys(),
    lambda v: slice(v),
    lambda v: type("Row", (tuple,), {})([v]),
]


@pytest.mark.parametrize("nest", NESTINGS)
@pytest.mark.parametrize("static", [(), 0])
def test_values_that_are_equal_but_differ(nest, static):
    held = []
    passed, captured = fy.jit(lambda v: repr(v), static), fy.jit(lambda: repr(held[-1]))
    for value in (nest(v) for group in EQUAL for v in group):
        held[:] = [value]
        assert passed(value) == captured() == repr(value)


def test_nan_is_itself_and_keeps_its_sign(traces):
    sign = fy.jit(lambda d: str(np.copysign(1, *d)) + str([*d.values()]))
    for _ in range(2):
        assert [sign({float(v): "x"}) for v in ("nan", "-nan")] == ["1.0['x']", "-1.0['x']"]
    assert len(traces) == 2


def test_order():
    listed = fy.jit(lambda items: str(list(items)))
    shrunk = set(range(100))
    shrunk -= set(range(100)) - {7, 64, 33}
    for items in ({0: "", 8: ""}, {8: "", 0: ""}, {0, 8}, {*[8, 0]}, shrunk, frozenset([8, 0])):
        assert listed(items) == str(list(items))


def test_keys_and_settings_in_a_result_are_this_calls():
    f = fy.jit(lambda d, key: (dict.fromkeys(d, ""), key))
    for k in (1, 1.0, True):
        key = Key(lambda k=k: k)
        result = f({k: ""}, key)
        assert repr(result[0]) == repr({k: ""}) and result[1].value is key.value


def test_results_whose_paths_read_alike_keep_their_own_cotangents():
    one = np.float32(1)
    _, pullback = fy.vjp(lambda x: {1: x * 2, "1": x * 3}, one)
    assert pullback({"1": one, 1: one * 10}) == (23,)


def test_subclasses_that_are_added():
    base, made = type("Base", (), {}), []
    follows(
        lambda: tuple(kind.gain for kind in base.__subclasses__()),
        lambda: made.append(type("Derived", (base,), {"gain": 2})),
    )


def test_objects_in_an_array_and_the_factory_of_a_dict():
    layers, table = np.array([Fallback()]), collections.defaultdict(int)
    changes = sets(layers[0], "extra", 2), sets(table, "default_factory", list)
    follows(lambda: (layers[0].extra, table.default_factory), *changes)


def test_whole_objects_are_compared_shown_and_copied():
    @dataclasses.dataclass(slots=True)
    class Slotted:
        a: int = 1

    space, slotted = types.SimpleNamespace(a=1), Slotted()
    follows(
        lambda: (str(space), space == types.SimpleNamespace(a=1), copy.copy(slotted).a),
        sets(space, "b", 2),
        sets(slotted, "a", 2),
    )
