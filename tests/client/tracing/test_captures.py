"""jit sees changes to whatever the function captures."""

import argparse
import collections
import copy
import functools
import threading
import types
import typing

import numpy as np
import pytest
from numpy import zeros
from numpy.testing import assert_array_equal

import fusery as fy
from tests.numpy_checks import assert_same

X = np.array([1, 2, 3], "f4")
W = np.array([2, 2, 2], "f4")
SCALE = 2.0


def helper(x):
    z = zeros(3, "f4")
    z[:] = x * W
    return z * SCALE


def test_globals_of_helpers(monkeypatch, traces):
    monkeypatch.setitem(globals(), "W", W.copy())
    f = fy.jit(lambda x: helper(x))
    assert_array_equal(f(X), helper(X))
    W[0] = 5
    assert_array_equal(f(X), helper(X))
    monkeypatch.setitem(globals(), "W", X)
    assert_array_equal(f(X), helper(X))
    assert len(traces) == 1
    for name, value in [("W", X[:1]), ("SCALE", 3), ("W", 4), ("helper", lambda x: -x)]:
        monkeypatch.setitem(globals(), name, value)
        assert_array_equal(f(X), helper(X))


def test_a_float_that_keeps_changing_becomes_an_input(traces):
    rate = 1.0
    f = fy.jit(lambda x: x * rate)
    for rate in (1.0, 0.5, 0.25, 0.125, 1.0):
        assert_same(f(X), X * rate)
    assert len(traces) == 2


def test_a_changing_float_may_still_choose_a_branch():
    limit = 0.0
    f = fy.jit(lambda x: x if limit > 1 else -x)
    for limit in (0.0, 2.0, 0.5):
        assert_array_equal(f(X), X if limit > 1 else -X)


def test_closures_defaults_and_partials():
    w, b, c = X.copy(), X.copy(), X.copy()

    def inner(x, c, b=b):
        return x * w + b + c

    partial = functools.partial(inner, c=c)
    f = fy.jit(partial)
    assert_array_equal(f(X), partial(X))
    w = X * 3
    b += 1
    c += 2
    assert_array_equal(f(X), partial(X))


def test_containers():
    layers = [{"w": X}]

    def plain(x):
        for layer in layers:
            x = x * layer["w"] + layer.get("b", 0)
        return x

    f = fy.jit(plain)
    changes = [int, lambda: layers[0].update(w=W), lambda: layers[0].update(b=1)]
    for change in [*changes, lambda: layers.append({"w": X})]:
        change()
        assert_array_equal(f(X), plain(X))


class Base:
    gain = 1

    def __init__(self):
        self.w, self.calls = X.copy(), 0

    def forward(self, x):
        return np.array([x[2], x[1], x[0]]) * self.w * self.gain


class Model(Base):
    @property
    def bias(self):
        return getattr(self, "b", 0) * W

    def forward(self, x):
        assert isinstance(self, Base) and type(self) is Model
        return super().forward(x) + self.bias

    __call__ = forward


class Slotted:
    __slots__ = ("w",)


@pytest.mark.parametrize("reach", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
def test_objects(reach, monkeypatch):
    model = Model()
    f = fy.jit(reach(model))
    assert_array_equal(f(X), model(X))
    for owner, name, value in [(model, "w", W), (model, "b", 1), (Base, "gain", 2)]:
        monkeypatch.setattr(owner, name, value, raising=False)
        assert_array_equal(f(X), model(X))
    model.gain = 3
    assert_array_equal(f(X), model(X))


def test_an_attribute_that_is_not_read_may_change(traces):
    model = Model()
    f = fy.jit(model)
    for model.calls in range(3):
        f(X)
    assert len(traces) == 1


@pytest.mark.parametrize(
    "make", [types.SimpleNamespace, argparse.Namespace, Slotted, lambda: types.ModuleType("mine")]
)
def test_holders_of_attributes(make):
    holder = make()
    f = fy.jit(lambda x: holder.w * x)
    for holder.w in (X, W, 3):
        assert_array_equal(f(X), holder.w * X)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict])
def test_a_dict_with_attributes(kind):
    class Config(kind):
        def __getattr__(self, name):
            if name == "w":
                return self[name]
            raise AttributeError(name)

    config = Config(w=X)
    f = fy.jit(lambda x: config.w * x)
    for config["w"] in (X, W):
        assert_array_equal(f(X), config.w * X)
    assert_array_equal(fy.jit(lambda: [*config.values(), *copy.copy(config).values()])(), [W, W])


def test_other_containers_behave_as_they_do_outside():
    class Doubling(list):
        def __getitem__(self, index):
            return super().__getitem__(index) * 2

    counts, recent, doubling = collections.Counter("aab"), collections.deque([X], 1), Doubling([X])

    def plain(x):
        latest = recent.copy()
        latest.append(x + 1)
        return x * counts["a"] + counts["z"] + sum(latest) + doubling[0]

    assert_array_equal(fy.jit(plain)(X), plain(X))


def test_methods_of_named_tuples_and_single_dispatch():
    class Layer(typing.NamedTuple):
        w: np.ndarray

        def apply(self, x):
            return self._replace(w=np.array([x[0], x[0], x[0]]) * self.w * SCALE)

    @functools.singledispatch
    def gain(x):
        return 0

    gain.register(np.ndarray, lambda x: W)
    result = fy.jit(lambda layer, x: layer.apply(x * gain(x)))(Layer(X), X)
    assert type(result) is Layer
    assert_array_equal(result.w, X * 4)


def test_objects_made_or_copied_inside_are_local():
    model = Model()

    def plain(x):
        made, copied = Model(), copy.copy(model)
        made.w = copied.w = x
        return made(x) + copied(x)

    assert_array_equal(fy.jit(plain)(X), plain(X))


def test_imports_decorators_and_recursion():
    @np.errstate(all="ignore")
    def power(x, n):
        import numpy

        return power(x, n - 1) * numpy.array([x[0], x[1], x[2]]) if n else W

    assert_array_equal(fy.jit(power, static_argnums=1)(X, 2), W * X * X)


def test_captured_integers_and_masks_may_decide_shapes():
    keep, counts = np.array([True, False, True]), np.array([1, 2, 0])

    def plain(x):
        return x[keep], np.repeat(x, counts)

    f = fy.jit(plain)
    assert_same(f(X), plain(X))
    keep[1], counts[2] = True, 2
    assert_same(f(X), plain(X))


def test_a_captured_float_array_is_never_frozen():
    sign = np.ones(1)
    f = fy.jit(lambda x: x if sign[0] > 0 else -x)
    assert_array_equal(f(X), X)
    sign[0] = -1
    assert_array_equal(f(X), -X)


def test_what_a_librarys_object_holds(traces):
    settings, local = {"scale": 2}, threading.local()
    frozen, values, local.w = types.MappingProxyType(settings), settings.values(), X
    polynomial = np.poly1d([1.0, 2.0])

    def plain(x):
        return x * frozen["scale"] * local.w + sum(values), polynomial(x)

    f = fy.jit(plain)
    for change in (lambda: None, lambda: settings.update(scale=3), lambda: setattr(local, "w", W)):
        change()
        assert_same([f(X), f(X)], [plain(X)] * 2)
    assert len(traces) == 3


def test_code_that_is_replaced(monkeypatch):
    class Model:
        def scale(self):
            return 2

    def shift():
        return 1

    def plain(x):
        return x * model.scale() + shift() + abs(-1) + globals().get("EXTRA", 0)

    model, f = Model(), fy.jit(plain)
    for change in (
        lambda: None,
        lambda: setattr(Model, "scale", lambda self: 3),
        lambda: setattr(model, "scale", lambda: 4),
        lambda: setattr(shift, "__code__", (lambda: 5).__code__),
        lambda: monkeypatch.setitem(globals(), "abs", lambda number: 6),
        lambda: monkeypatch.setitem(globals(), "EXTRA", 7),
    ):
        change()
        assert_same(f(X), plain(X))


def test_tied_arrays_may_come_apart():
    a = b = X
    f = fy.jit(lambda x: a * x - b)
    assert_array_equal(f(X), X * X - X)
    b = W
    assert_array_equal(f(X), X * X - W)


def test_the_original_function_and_numpy_are_untouched():
    make = np.zeros
    fy.trace(helper, X)
    assert np.zeros is make is zeros and type(W) is np.ndarray and type(helper(X)) is np.ndarray


def test_an_installed_package_is_traced_through_its_own_functions_and_objects():
    source = """
import numpy as np
def pair(x):
    return np.array([x[0], x[0]])
class Pair:
    def __call__(self, x):
        return pair(x)
"""
    package = {"__name__": "installed"}
    exec(compile(source, "/lib/site-packages/installed/__init__.py", "exec"), package)
    for function in (package["pair"], functools.partial(package["pair"]), package["Pair"]()):
        assert fy.trace(function, X).outputs[0].shape == (2,)
    with pytest.raises(fy.FuseryError, match=r"fy\.asarray"):
        fy.trace(lambda x: package["pair"](x), X)
