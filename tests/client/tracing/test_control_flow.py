"""Python's loops and branches on traced values, against CPython and NumPy."""

import collections
import contextlib
import dataclasses
import itertools
import math
import types
import warnings

import numpy as np
import pytest

import fusery as fy
from fusery.errors import OutOfRangeError, RaisedError, TraceError
from fusery.graph import primitives as p
from fusery.graph.control import Cond, Loop
from fusery.graph.interpreter import interpret
from fusery_compiler.passes import optimize
from tests.numpy_checks import assert_same, check, in_numpy, interpreted, optimized

X = np.sin(np.arange(40.0) * 3)
CASES, REFUSALS = [], {}


def case(function):
    CASES.append(function)
    return function


def refused(pattern, line):
    """`line` counts from the `def`."""
    return lambda function: REFUSALS.setdefault(function, (pattern, line)) and function


def nodes_of(kind, function, *args):
    return [x for x in fy.trace(function, *args).every_node if isinstance(x.op, kind)]


@case
def branches(x, n):
    if x[0] > 0.5:
        y = x * 2
    elif 0 <= x[1] < n <= 5 and not x[2] > 0:
        y = x + 1
    else:
        y = -x
    return y, x[3] if n else x[4], (n and x[5] > 0) or n - 2, n or 7


@case
def a_handler_of_another_class_hinders_nothing(x, n):
    for _ in range(n):
        try:
            if n > 99:
                raise ValueError
            x = x + {}["step"]
        except KeyError:
            with contextlib.suppress(ZeroDivisionError):
                x = x * 2
    return x


@case
def jumps(x, n):
    total = np.float64(0)
    for i in range(len(x)):
        if x[i] < -0.9:
            continue
        if i > 9 * n:
            break
        for j in range(n):
            if x[j] > x[i] + 1.05:
                return total, i
        total += x[i]
    else:
        total = -total
    return total, -1


@case
def a_selection_is_made_only_in_its_branch(x, n):
    y = x[x > 0]
    if n < 2:
        y = x[x > x[n + 38]]
    return y.sum()


@case
def a_shrinking_set_marks_its_places(x, n):
    marks, places = np.zeros(40), np.arange(40)
    while len(x):
        x = x * 2 + n / 100 + 0.001
        gone = abs(x) > 1
        marks[places[gone]] = x[gone]
        x, places = x[~gone], places[~gone]
    return marks


@case
def items_are_pythons_numbers(x, n):
    small, total = (x * 100).astype("i1"), 0
    for i in range(40):
        total += small[i].item() * 3 + small.item(n) + (x[i] > 0).item()
    return total


@case
def a_check_runs_only_where_python_runs_it(x, n):
    i = 0
    while i < len(x) and x[i] < 2:
        i += 1
    for j in range(2):  # whose index is known, and out of range in a branch that is not taken
        if x[j] > 1:
            i += x[j + 39] > 0
    return i, x[n + 38] if n < 2 else x[0]


@case
def sequences(x, n):
    m, out = x.reshape(20, 2).copy(), np.zeros(50)
    for i, (row, value) in enumerate(zip(m, reversed(x)), 3):
        row[0] += value
        out[i] = row.sum()
    for i, j in itertools.product(range(20), range(2)):
        out[i + j] -= m[i, j]
    for i, j in np.ndindex(m.shape):
        out[-i] += m[i, j] * j
    for i in itertools.count(n):
        if x[i] > 0.9:
            break
    for weight, k in zip([1.0, 2.0, 3.0], range(9)):
        if x[k + n] < 0:
            break
        out[0] += weight
    return m, out, i


@case
def slices(x, n):
    m, out = np.outer(x[:8], x[8:16]), np.zeros(40)
    for i in range(40):
        out[i] = x[i : i + 3].sum() + x[i - 2 : i + 1].sum() + x[-i:] @ x[-i:] + x[:i:-2].sum()
        m[i % 8, : i - 30] += 1
        m[i % 8][i % 5] = m[:, i % 3].max()
    for i in range(2, n + 4):
        out[i * i :: i] = 0
    return m, out


@case
def scratch_of_an_argument_s_size(x, n):
    table = np.empty(n + 1)
    for i in range(n + 1):
        table[i] = x[:i].sum()
    return table


@case
def swaps(x, n):
    a, b = first, second = x.copy(), np.zeros_like(x)
    for count in (41, n):
        for _ in range(count):
            b[1:-1] = (a[2:] + a[:-2]) / 2
            a, b = b, a
    return a, b, first, second


@case
def swaps_unless_it_stops(x, n):
    a, b = first, second = x.copy(), np.ndarray(x.shape, dtype=x.dtype)
    b[:] = 0
    for step in range(50):
        b[1:-1] = (a[2:] + a[:-2]) / 3
        if abs(b).max() < 0.1 ** (n + 1):
            break
        if step % 3:
            a, b = b, a
    return a, first, second


@case
def tables(x, n):
    moves, total, grid = [1, 0, -1.5], 0, x.copy()
    grid.shape = 8, 5
    for value in x:
        k = int(value * 2.9)
        if k not in (0, n) and k + 1 in range(3):
            total += moves[k] * (4, 5, 6)[k]
    return total, grid


@case
def pivots(x, n):
    x = x.copy()
    for i in range(len(x)):
        best = max(range(i, len(x)), key=lambda k: abs(x[k]))
        x[i], x[best] = x[best], x[i]
    return x


@case
def scalars_widen(x, n):
    total, narrow, count, wrapping, least = 0, 0, False, 1, 10**12
    for value, small in zip(x, (x * 100).astype(np.int32)):
        total += value
        narrow += value.astype(np.float32)
        count += 1
        wrapping = wrapping * 31 + small
        least = min(least, small)
    return total, narrow, count, wrapping, int(least)


@case
def a_first_step_unlike_the_rest(x, n):
    best, rows, whole, previous = None, 0, np.arange(2), None
    for row in np.stack([x, -x], 1):
        if best is None or row[0] > best:
            best = row[0]
        rows, whole = rows + row, whole * 0.5
    while previous is None or previous > n + 1:
        previous = 40.0 if previous is None else previous / (2 + x[0])
    return best, rows, whole, previous


@case
def set_inside(x, n):
    for i in range(n + 1):
        if i:
            last = before  # noqa: F821
        before, row = x[i], x[:i]
    if n > 1:
        extra = last
    return i, row, extra if n > 1 else before


@case
def none_until_found(x, n):
    found = None
    for i in range(len(x)):
        if x[i] > 0.4 * n and (found is None or x[i] > x[found]):
            found = i
    if found is None:
        return -1
    return found


@case
def integers_that_fit(x, n):
    masked, reduced, capped = n, 7, 1
    for value in x:
        k = int(abs(value) * 99)
        masked = (masked * 6364136223846793005 + k) & 0xFFFFFFFFFF
        reduced = (reduced * 31 + k) % 1_000_003
        capped = capped * 10 if capped < 10**18 and k > n else capped
    return masked, reduced, capped


@case
def shrinks(x, n):
    while x.size > 3 + n:
        x = x[x > x.min()] * 0.9
    return x


@case
def numbers(x, n):
    k = int(x[1] * 90)
    whole = math.gcd(k, 8), math.isqrt(k + n), round(x[2] * 9), abs(-k), math.floor(x[3])
    return *whole, float(k) / 2, bool(n), math.isclose(x[0], 0, abs_tol=1e-9), max(x), min(n, k, 2)


@case
def comprehensions(x, n):
    total = sum(x[i] * x[j] for i in range(n) for j in range(i, 40) if x[j] > 0)
    largest = max(abs(a - b) for a, b in zip(x, x[n:]))
    return total + x[0], largest, any(v > n for v in x), all(x[i] < 1 for i in range(n))


def clipped(values, limit):
    for i in range(len(values)):
        if values[i] > limit:
            values[i] = limit


class Base:
    def step(self, value):
        return value / 2


class Body(Base):
    def __init__(self, position):
        self.position, self.__steps = position, 0

    def step(self, value):
        while self.position > value:
            self.position = super().step(self.position)
            self.__steps += 1
        return self.__steps


@case
def calls_and_objects(x, n):
    x, body, state, hits = x.copy(), Body(x[1] * 99), {"sum": 0.0, "pair": [0, 1]}, 0

    def note(value):
        nonlocal hits
        if value > 0:
            hits += 1
            state["sum"] += value
            state["pair"][0], state["pair"][1] = state["pair"][1], state["pair"][0]

    clipped(x[::2], 0.5)
    for value in x:
        note(value)
    return x, body.step(n + 0.5), state["sum"], state["pair"], hits


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class State:
    point: Point
    time: float


@case
def nests_of_values(x, n):
    state, layers = State(Point(x[0], x[1]), 0.0), [x[:2], x[2:5]]
    while state.time < n:
        state = State(Point(state.point.y, -state.point.x), state.time + 0.4)
        layers = [np.tanh(layer) for layer in layers]
    return tuple(state.point), layers


@case
def local_classes(x, n):
    class Tally:
        count = 0

        @classmethod
        def add(cls, value):
            if value > 0:
                cls.count += n

    for value in x:
        Tally.add(value)
    return Tally.count


@case
def needs_the_index(x, n):
    weights, history, names = list(range(40)), [], {"w7": 5}
    for i in range(40):
        x = x * 0.5 + weights[i]
    for i in range(40):
        history.append(x[i])
    for i in range(40):
        x = x + names.get(f"w{i}", 0)
    for i in range(41):
        try:
            x = x + x[i] / 99
        except IndexError:
            x = -x
    numbers = iter(range(99))
    for _ in range(40):
        x = x + next(numbers)
    return x, np.stack(history)


@case
def needs_a_result_afterwards(x, n):
    count = 0
    for i in range(40):
        x, count = x * 0.9, count + i % 2
    return [x, -x][count - 19]


@case
def large_integers(x, n):
    total, factorial, halves = x * 0, 1, x * 0
    for k in range(1, 40):
        factorial *= k
        total += x**k / factorial
    for k in range(70):
        halves += x * 2**-k + x / 2**k
    return total, halves


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_one_graph_agrees_with_python_on_every_path(function):
    graph = fy.trace(function, X, 2)
    for x, n in (X, 0), (X, 3), (X[::-1].copy(), 2):
        expected = fy.trees.flatten(in_numpy(function, x, n))[0]
        for ours, wanted in zip(interpret(graph, x, n), expected, strict=True):
            np.testing.assert_allclose(ours, wanted, 1e-6 if ours.dtype == "f4" else 1e-12)
            assert ours.shape == np.shape(wanted)


def test_scalars_get_the_dtypes_that_they_have_in_numpy():
    check(scalars_widen, X, 1)
    check(a_first_step_unlike_the_rest, X, 1)


@pytest.mark.slow
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_compiled(function):
    results = fy.jit(function)(X.copy(), 3), in_numpy(function, X, 3)
    for a, b in zip(*(fy.trees.flatten(x)[0] for x in results), strict=True):
        np.testing.assert_allclose(a, b, 1e-6)


def stepping(steps):
    def run(x):
        for _ in range(steps):
            x = np.sin(x) + 0.5
        return x

    return run


def test_a_short_range_unrolls_and_a_long_one_is_traced_once():
    assert not nodes_of(Loop, stepping(10), X)
    sizes = {len(fy.trace(stepping(steps), X).every_node) for steps in (100, 10**9)}
    assert len(sizes) == 1 and len(nodes_of(Loop, stepping(100), X)) == 1


def test_a_nest_of_short_ranges_stays_loops():
    def product(a):
        c = np.zeros_like(a)
        for i in range(20):
            for j in range(20):
                for k in range(20):
                    term = a[i, k] * a[k][j]
                    c[i][j] += term
        return c

    loops = nodes_of(Loop, product, np.ones((20, 20)))
    assert [(x.op.is_counted, len(x.op.results)) for x in loops] == [(True, 1)] * 3
    assert len(nodes_of(p.Scatter | p.SetSlice, product, np.ones((20, 20)))) == 1


def test_two_steps_do_not_copy_an_inner_loop():
    def nest(x):
        for i in range(2):
            for j in range(2):
                for k in range(40):
                    x = x * 0.5 + x[k] * i + j
        return x

    assert len(nodes_of(p.Gather, nest, X)) == 1
    assert not nodes_of(Loop, stepping(2), X)


def appends(x):
    states, totals, times, t = [x], [], [], 0
    for _ in range(50):
        x = np.sin(x[::-1]) + 1
        t += 0.5
        states.append(x)
        totals.append(x.sum())
        times.append(t)
    return np.array(states), np.array(totals), x.astype("f") * times[-1]


def appends_copies(x):
    x, states = x.copy(), []
    for i in range(50):
        x[i % 40] += 1
        states.append(x.copy())
    states[30][0] = 7
    return np.stack(states)


def comprehends(x):
    return np.array([a * x[i - 1] for i, a in enumerate(x)])


@pytest.mark.parametrize("function", [appends, appends_copies, comprehends])
def test_a_list_may_grow_in_a_loop_that_stays_one(function):
    assert len(nodes_of(Loop, function, X)) == 1
    assert_same(interpreted(function, X), function(X))
    assert_same(optimized(function, X), function(X))


def test_the_rows_of_a_list_become_one_array_again():
    assert len(optimize(fy.trace(appends, X)).nodes) < 100


def test_a_list_of_views_copies_nothing():
    assert not nodes_of(Loop, lambda a: [a[i] for i in range(40)][7], np.outer(X, X))


def test_a_gradient_goes_through_a_growing_list():
    def loss(x):
        return np.sum(np.array([np.sin(x[i] * x[i - 1]) for i in range(40)]))

    slopes = np.cos(X * np.roll(X, 1))
    wanted = slopes * np.roll(X, 1) + np.roll(slopes * X, -1)
    assert_same(optimized(fy.grad(loss), X), wanted)


def appends_one_array(x):
    x, states = x.copy(), []
    for i in range(40):
        x[i] += 1
        states.append(x)
    return np.array(states)


def writes_the_last_item(x):
    states = []
    for _ in range(40):
        x = np.sin(x[::-1])
        states.append(x)
    x[0] = 7
    return np.array(states)


def writes_through_the_list(x):
    states = []
    for _ in range(40):
        x = np.sin(x[::-1])
        states.append(x)
    states[-1][0] = 7
    return x


def reads_the_list_by_another_name(x):
    totals = seen = [x[0]]
    for i in range(40):
        totals.append(seen[-1] + x[i])
    return np.array(totals)


def lists_views(x):
    a = np.outer(x, x)
    rows = [row[1:] for row in a]
    a[20] = 0
    return np.array(rows)


@pytest.mark.parametrize(
    "function",
    [
        appends_one_array,
        writes_the_last_item,
        writes_through_the_list,
        reads_the_list_by_another_name,
        lists_views,
    ],
)
def test_the_items_of_a_list_keep_their_other_names(function):
    assert_same(interpreted(function, X), function(X))


def test_a_few_steps_over_large_arrays_keep_their_shapes_fixed():
    def halves(x):
        for level in range(12):
            for _ in range(100):
                x = x[::-1] * 0.5
            x[: 4096 >> level] += 1
        return x

    graph = fy.trace(halves, np.ones(4096))
    assert sum(isinstance(x.op, Loop) for x in graph.nodes) == 12 and not graph.every_dim


def test_a_long_while_on_python_s_numbers_is_a_loop():
    def run(x):
        time = 0
        while time < 10:
            x, time = x * 0.99, time + 0.125
        return x

    assert len(nodes_of(Loop, run, X)) == 1
    check(run, X)


def test_a_cheap_branch_is_a_select_and_one_that_may_fail_is_not():
    assert not nodes_of(Cond, lambda a, b: a + 1 if a > b else -b, 1.0, 2.0)
    assert nodes_of(Cond, lambda a: np.sqrt(a) if a > 0 else a, 1.0)


def test_an_open_size_counts_and_decides():
    def run(x):
        total = 0.0
        for row in x:
            total += row[0]
        return total if len(x) > 2 else -total

    graph = fy.trace(run, fy.Spec((fy.Dim("n", 20), 2), "float64"))
    for length in (1, 20):
        assert_same(interpret(graph, X.reshape(20, 2)[:length])[0], run(X.reshape(20, 2)[:length]))


class Singular(Exception):
    pass


def guarded(x, n):
    assert n >= 0, "no steps"
    while n != 0:  # which would never end after a failed assertion
        if x[n] > 0.9:
            raise Singular(f"row {n}")
        last, n = x[n], n - 1
    return last


def test_a_graph_raises_where_python_would():
    graph = fy.trace(guarded, X, 1)
    assert interpret(graph, X, 5) == [X[1]]
    for n, name, line in (
        (-1, "AssertionError", 1),
        (30, "Singular", 4),
        (0, "UnboundLocalError", 6),
    ):
        with pytest.raises(RaisedError, match=name) as caught:
            interpret(graph, X, n)
        assert caught.value.where.endswith(f":{guarded.__code__.co_firstlineno + line}")
    with pytest.raises(OutOfRangeError):
        interpret(graph, X, 40)


def test_jit_raises_the_function_s_own_exceptions():
    run = fy.jit(guarded)
    for n, kind in (-1, AssertionError), (30, Singular), (0, UnboundLocalError), (40, IndexError):
        with pytest.raises(kind):
            run(X, n)
    assert run(X, 5) == X[1]


def test_an_index_behind_a_raise_does_not_fail_first():
    def lookup(x, n):
        if n >= len(x):
            raise KeyError(n)
        return x[n]

    with pytest.raises(RaisedError, match="KeyError"):
        interpret(fy.trace(lookup, X, 1), X, 40)


def test_an_integer_that_data_makes_too_large_is_an_error():
    def product(x):
        total = 1
        for value in x:
            total *= int(value) + 1
        return total

    graph = fy.trace(product, X)
    assert interpret(graph, X * 0 + 1) == [2**40]
    with pytest.raises(RaisedError, match="64 bits"):
        interpret(graph, X * 0 + 2)
    assert len(nodes_of(p.Assert, integers_that_fit, X, 1)) == 1  # for `capped`


def test_an_example_of_vmap_may_raise():
    graph = fy.trace(fy.vmap(guarded, (None, 0)), X, np.array([1, 2]))
    assert interpret(graph, X, np.array([4, 2]))[0].tolist() == [X[1]] * 2
    with pytest.raises(RaisedError, match="Singular"):
        interpret(graph, X, np.array([4, 30]))


def relax(steps, n, a):
    scratch = np.zeros(n)
    for _ in range(steps):
        for i in range(1, n):
            scratch[i] = a[i - 1]
        a += scratch


def test_jit_updates_arguments_compiles_sizes_in_and_leaves_steps_open(traces):
    run = fy.jit(relax)
    assert [x.spec.shape for x in run.graph(3, 40, X).inputs] in ([(), (40,)], [(40,), ()])
    for steps in (3, 0, 50):
        ours, expected = X.copy(), X.copy()
        count = len(traces)
        assert run(steps, 40, ours) is relax(steps, 40, expected)
        assert_same(ours, expected)
    assert len(traces) == count


def test_an_updated_argument_must_not_overlap_another():
    def shift(a, b):
        for i in range(39):
            a[i + 1] = b[i]

    run, x = fy.jit(shift), X.copy()
    run(x, X)
    with pytest.raises(fy.FuseryError, match="shares memory with 'b'"):
        run(x, x)


def test_jit_compiles_in_a_number_that_a_loop_needs():
    def powers(x, n):
        found = []
        for k in range(n):
            found.append(x**k)
        return np.stack(found)

    assert fy.jit(powers).graph(X, 3).outputs[0].shape == (3, 40)
    assert fy.jit(lambda x, n: x[::n]).graph(X, 4).outputs[0].shape == (10,)
    assert fy.trace(powers, X, 3, static_argnums=1).outputs[0].shape == (3, 40)


def test_a_donated_object_is_updated_on_the_paths_that_are_taken():
    def run(state, items):
        for _ in range(50):
            if state.x[0] < 3:
                state.x = state.x + 0.25
                items["y"] = items["y"] * 2

    given = types.SimpleNamespace(x=np.zeros(2)), {"y": np.ones(1)}
    graph = fy.jit(run, donate_argnums=(0, 1)).graph(*given)
    named = {"state.x": np.zeros(2), "items.y": np.ones(1)}
    results = interpret(graph, **named)
    assert sorted(x.tolist() for x in results) == [[3, 3], [4096]]


def test_gradients_flow_through_the_path_that_is_taken():
    def root(a):
        if a <= 0:
            return a * 3
        x = a
        while abs(x * x - a) > 1e-12:
            x = (x + a / x) / 2
        return x

    slope = fy.grad(root)
    assert (slope(4.0), slope(-1.0)) == pytest.approx((0.25, 3))


def test_effects_happen_as_often_as_in_python_or_are_refused(capsys):
    def chatty(x):
        for i in range(40):
            x = x + 1
            if i % 20 == 19:
                print("step")
        return x

    def warning(x):
        if x[0] > 1:
            warnings.warn("large", stacklevel=1)
        return x

    fy.trace(chatty, X, assume_pure=True)
    for function in warning, lambda x: x[0] > 1 and print("large"):
        with warnings.catch_warnings(action="error"), pytest.raises(TraceError, match="condition"):
            fy.trace(function, X, assume_pure=True)
    assert capsys.readouterr().out == "step\n" * 2


@refused("'found' grows.*array of the largest size", 3)
def growing_list(x, n):
    found = []
    for value in x:
        if value > 0:
            found.append(value)
    return found


@refused(r"'x' is f64\[40\].*f64\[41\].*largest size", 1)
def growing_array(x, n):
    while x.sum() < 9:
        x = np.append(x, 1)
    return x


@refused("the result is f64.40. .* None", 1)
def result_of_two_kinds(x, n):
    if n:
        return x
    return None


@refused("which array this writes to.*copy", 3)
def write_to_either(x, n):
    a, b = x * 2, x * 3
    chosen = a if n else b
    chosen[0] = 1
    return a


@refused("whose dtype.*astype", 2)
def write_to_either_dtype(x, n):
    chosen = np.arange(40) if n else x * 2
    chosen[0] = 0.5
    return chosen


@refused("container is changed", 2)
def write_to_either_list(x, n):
    a, b = [x[0]], [x[1]]
    chosen = a if n else b
    chosen[0] = 1.0
    return a


@refused("recursion.*loop", 1)
def recursion(x, n):
    return x if n <= 0 else recursion(x, n - 1) * 2


@refused("within `try`.*`if`", 2)
def caught(x, n):
    try:
        if n:
            raise ValueError
    except ValueError:
        return -x
    return x


@refused("KeyError, within `try`", 2)
def caught_key(x, n):
    try:
        if n:
            raise KeyError
    except (AttributeError, KeyError):
        return -x
    return x


@refused("ValueError, within `try`", 2)
def suppressed(x, n):
    with contextlib.suppress(ValueError):
        if n:
            raise ValueError
    return x


@refused("iterator.*range", 2)
def iterator(x, n):
    values = (value for value in (1, 2, 3))
    for value in values:
        if value > n:
            break
    return next(values)


@refused("too many steps.*'found' grows", 2)
def endless_list(x, n):
    found = []
    for _ in range(10**8):
        found.append(x + 1)
    return found


@pytest.mark.parametrize("function", REFUSALS, ids=lambda function: function.__name__)
def test_refusal(function):
    pattern, line = REFUSALS[function]
    with pytest.raises(TraceError, match=f"(?s){pattern}") as caught:
        fy.trace(function, X, 2)
    first = function.__code__.co_firstlineno + 1
    assert caught.value.where == f"test_control_flow.py:{first + line}"


def test_a_function_without_source_is_refused_and_fy_cond_is_the_way_out():
    scope = {"fy": fy}
    exec("plain = lambda x: x if x[0] > 0 else -x", scope)
    exec("explicit = lambda x: fy.cond(x[0] > 0, lambda: x, lambda: -x)", scope)
    with pytest.raises(TraceError, match=r"(?s)<string>:1.*source.*fy\.cond"):
        fy.trace(scope["plain"], X)
    assert_same(interpreted(scope["explicit"], X), -X)


def test_source_that_was_edited_since_is_not_used(tmp_path):
    file, scope = tmp_path / "edited.py", {}
    text = "def f(x):\n    return x + 1 if x[0] > 0 else x\n"
    exec(compile(text, str(file), "exec"), scope)
    file.write_text(text.replace("+", "-"))
    with pytest.raises(TraceError, match="source"):
        fy.trace(scope["f"], X)


@pytest.mark.slow
def test_numba_s_functions_and_ranges():
    numba = pytest.importorskip("numba")
    half = numba.njit(lambda value: value / 2 if value > 0 else value)

    def total(x, n):
        result = 0.0
        for i in numba.prange(n):
            result += half(x[i])
        return result

    assert interpreted(numba.njit(total), X, 9) == pytest.approx(total(X, 9))
