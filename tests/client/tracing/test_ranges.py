"""jit opens the axes that vary, and gives NumPy's result or error where an open build cannot."""

import math
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import fusery as fy
from fusery import nn
from fusery.array import programs
from fusery.errors import VersionError
from fusery.graph.interpreter import interpret
from tests.numpy_checks import assert_same, in_numpy


def agree(function, calls, **settings):
    compiled = fy.jit(function, **settings)
    for args in calls:
        assert_same(compiled(*args), in_numpy(function, *args))
    return compiled


def line(length):
    return np.arange(length, dtype="f4")


def test_one_build_for_a_range_and_another_beyond_it(graphs, traces):
    def scaled(x, y, unread):
        assert x.shape == y.shape
        return (x + y) / unread.shape[0]

    calls = [(line(n), line(n), line(n + 1)) for n in (3, 4, 1, 900, 3, 77)]
    compiled = agree(scaled, [*calls, (line(10)[::2], line(5), line(2))])
    assert len(graphs) == len(traces) == 2
    for n in (1500, 8000):
        assert compiled(line(n), line(n), line(2))[-1] == n - 1
    assert len(graphs) == 3


def test_a_shape_with_a_build_of_its_own_keeps_it():
    compiled = agree(lambda x: x + 1, [(line(3),), (line(4),)])
    compiled._general.clear()
    assert compiled._latest((line(3),), {}).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x[i] for i in range(len(x))),
        lambda x: x / 2 ** x.shape[0],
        lambda x: x * len(f"{x.shape}"),
    ],
)
def test_a_function_that_needs_the_number_gets_a_build_for_each_shape(function, traces):
    agree(function, [(line(n),) for n in (2, 3, 12)])
    assert len(traces) == 4  # one of them to find that out


@pytest.fixture
def interpreted(monkeypatch, graphs):
    """Where only the choice of graphs is in question. It gives their hashes."""

    def load(graph, *_):
        graphs.append(graph.hash)
        return SimpleNamespace(
            fast=lambda *_: NotImplemented, flat=lambda *a: interpret(graph, *a)[0]
        )

    monkeypatch.setattr(programs, "load", load)
    return graphs


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / len(x),
        lambda x: x[x > 5].mean(),
        lambda x: x[x > 5].shape[0],
        lambda x: x[: math.trunc(len(x) / 2) * 2] / math.sqrt(len(x)) * len(x) ** -0.5,
    ],
)
def test_what_needs_no_number_gets_two_builds(function, interpreted):
    agree(function, [(line(n),) for n in (8, 9, 1, 2, 12)])
    assert len(interpreted) == 2


@pytest.mark.parametrize(
    "number",
    [
        lambda n: (n | 1) * 6364136223846793005 % 1000,
        lambda n: math.ceil(n / 2) ** 30 % 7,
        lambda n: ((n | 1) << 58) % 7,
        lambda n: abs((n - 3) ** 0.5),
        lambda n: 1 / (n / 2 - 1),
        lambda n: (n - 2) ** -1,
        lambda n: math.log(n - 2),
        lambda n: math.exp(n * 9),
    ],
)
def test_arithmetic_on_a_size_stays_pythons(number, interpreted):
    compiled = fy.jit(lambda x: x * number(len(x)))
    for x in map(np.ones, (4, 5, 2, 99)):
        try:
            wanted = x * number(len(x))
        except (ArithmeticError, ValueError) as error:
            with pytest.raises(type(error)):
                compiled(x)
        else:
            assert_same(compiled(x), wanted)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i + 8 : i + 12],
        lambda x, i: x[i - 1 : i + 1],
        lambda x, i: np.extract(x > i, x),
        lambda x, i: x[np.nonzero(x > i)],
    ],
)
def test_slices_that_cannot_fit_and_selections_from_nothing(function, interpreted):
    agree(function, [(line(9), 0), (line(0), 0)])


def test_a_size_stays_a_python_int():
    compiled = fy.jit(lambda x: (x, x.shape[0]))
    assert [type(compiled(line(n))[1]) for n in (3, 4)] == [int, int]


def test_sizes_that_break_a_condition_give_what_numpy_gives():
    calls = [(line(a), line(b)) for a, b in [(4, 4), (5, 5), (6, 1), (7, 7)]]
    compiled = agree(lambda x, y: x + y + x[3], calls)
    with pytest.raises(ValueError, match="do not broadcast"):
        compiled(line(5), line(6))
    with pytest.raises(IndexError):
        compiled(line(2), line(2))


def test_an_error_that_only_an_open_axis_causes_is_not_caught(interpreted):
    def either(x, y):
        try:
            return x + y
        except ValueError:
            return -x

    agree(either, [(line(n), line(2000)) for n in (3, 4, 1)])


def test_effects_are_not_repeated(capsys):
    def talk(x):
        print("traced")
        return x * float(len(x))

    def warn(x):
        warnings.warn("traced", stacklevel=1)
        return x * float(len(x))

    talking, warning = fy.jit(talk, assume_pure=True), fy.jit(warn)
    with pytest.warns(UserWarning) as caught:
        for n in (2, 3):
            assert talking(line(n))[1] == warning(line(n))[1] == n
    assert capsys.readouterr().out.count("traced") == len(caught) == 2


def test_traced_ends_follow_python(graphs):
    compiled = agree(lambda x, i: x[i : i + 4] * 2, [(line(9), i) for i in (0, 5, 2)])
    assert len(graphs) == 1
    for i in (7, 20, -6, -2, -99, 2**40, 1):
        assert_same(compiled(line(9), i), line(9)[i : i + 4] * 2)
    assert len(set(graphs)) == 2


def test_a_write_that_does_not_fit_changes_nothing():
    def store(cache, k, at):
        cache += 1
        cache[:, at : at + k.shape[0]] = k

    ours, numpys, compiled = np.zeros((2, 9), "f4"), np.zeros((2, 9), "f4"), fy.jit(store, (), 0)
    for n, at in [(3, 0), (1, 3), (2, 4), (2, -4), (1, 9), (4, 5)]:
        compiled(ours, line(n), at)
        store(numpys, line(n), at)
        assert_same(ours, numpys)
    with pytest.raises(ValueError, match="cannot assign"):
        compiled(ours, line(3), 7)
    assert_same(ours, numpys)


def test_training_on_batches_of_any_size(graphs):
    def losses(sizes):
        nn.manual_seed(0)
        model = nn.Linear(1, 1)
        step = nn.training_step(model, nn.SGD(model, 0.1), lambda m, x: (m(x) ** 2).mean())
        return [step(np.ones((n, 1), "f4")) for n in sizes]

    varying = losses([2, 3, 1, 40])
    assert len(graphs) == 2
    assert_same(varying, losses([2] * 4))


def test_a_service_that_refuses_open_sizes_is_asked_once(monkeypatch):
    refused, load = [], programs.load

    def only_fixed(graph, *rest):
        if graph.dims:
            refused.append(graph)
            raise VersionError("this service reads version 1")
        return load(graph, *rest)

    monkeypatch.setattr(programs, "load", only_fixed)
    agree(lambda x: x + 1, [(line(n),) for n in (3, 4, 5)])
    assert len(refused) == 1
