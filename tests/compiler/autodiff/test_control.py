"""Derivatives of loops and branches, on the interpreter: their values, and what they record."""

import numpy as np
import pytest

from fusery.graph import Graph, Spec, control, ops
from fusery.graph import primitives as p
from fusery.graph.interpreter import interpret
from fusery.sizes import Dim, largest
from fusery_compiler.autodiff import differentiate
from fusery_compiler.passes import optimize, simplify
from tests.compiling import program_of

N = 5


def sin(x):
    return ops.unary("sin", x)


def total(x):
    return ops.reduce("add", x)


def repeat(count, step, *state):
    """`step(index, *state)` gives the new state."""

    def always(*carried):
        new = step(*carried)
        return [True, *(new if isinstance(new, list | tuple) else [new])]

    return control.loop(always, state, count)


def put(array, value, *indices):
    return ops.scatter("set", array, value, *indices)


def head(row, count):
    return ops.slice_axis(row, 0, 0, ops.define_size(count, N))


def recurrence(a):
    return repeat(7, lambda i, h: sin(ops.matmul(a, h)), ops.gather(a, ops.constant(0)))[0]


def swapped(a):
    return repeat(4, lambda i, x, y, z: (y * z, x, z + 1), a, a * 0.5, ops.full_like(a, 1))[0]


def linear(a):
    def smooth(_, u):
        return p.SetSlice((1, 0), (1, 1))(
            u, (ops.slice_axis(u, 0, 1, N) + ops.slice_axis(u, 0, 0, -1)) / 2
        )

    return repeat(6, smooth, a)[0]


def fixed_point(a):
    def step(_, x):
        new = ops.unary("cos", x) * a / 4
        return ops.compare("gt", total(ops.unary("abs", new - x)), 1e-13), new

    return control.loop(step, [ops.full_like(a, 0)])[0]


def never(a):
    return control.loop(lambda _, x: (True, sin(x)), [a], go=ops.compare("lt", total(a), 0))[0]


def cholesky(a):
    def row(i, low):
        def rest(j, low):
            count = ops.define_size(j, N)
            left, right = (ops.gather(ops.slice_axis(low, 1, 0, count), k) for k in (i, j))
            return ops.gather(a, i, j) - total(left * right)

        (low,) = repeat(i, lambda j, x: put(x, rest(j, x) / ops.gather(x, j, j), i, j), low)
        return put(low, ops.unary("sqrt", rest(i, low) + 9), i, i)

    return repeat(N, row, ops.full_like(a, 0))[0]


def pivoted(a):
    """It finds an index in the array that it then writes, in a branch."""

    def step(k, x):
        best = ops.arg_reduce("max", ops.take(x, k, 1), 0)
        swap = lambda: [put(put(x, ops.gather(x, best), k), ops.gather(x, k), best)]  # noqa: E731
        (y,) = control.cond(ops.compare("ne", best, k), swap, lambda: [x])
        return put(y, sin(total(y * y) / 9), best, k)

    return repeat(N, step, a)[0]


def through_views(a):
    def step(i, x):
        part = ops.slice_axis(x, 0, 1, ops.define_size(i + 1, N, 1))
        columns = ops.transpose(part, [1, 0])
        new = put(columns, ops.gather(columns, i) * total(sin(x)), i)
        return p.SetSlice((1, 0), (1, 1))(x, ops.transpose(new, [1, 0]))

    return repeat(N, step, a / 9)[0]


def ragged(a):
    def step(i, x):
        return sin(x + total(ops.unary("exp", head(x * ops.gather(a, i), i))))

    return repeat(N, step, a_row(a))[0]


def newton_each(a):
    def root(i, x):
        def improve(_, y):
            step = (y * y - total(ops.gather(x, i))) / (2 * y)
            return ops.compare("gt", ops.unary("abs", step), 1e-14), y - step

        (bounded,) = control.loop(improve, [ops.constant(1.0)], 30)
        (endless,) = control.loop(improve, [bounded + 1])
        return put(x, bounded * endless, N - 1 - i, i)

    return repeat(N, root, a)[0]


def sparse(a):
    starts, flat = ops.constant([0, 3, 3, 9, 14]), ops.reshape(a, [N * N])

    def row(i, y):
        first = ops.gather(starts, i)
        term = lambda k, y: put(y, sin(ops.gather(y, i) + ops.gather(flat, first + k)), i)  # noqa: E731
        return repeat(ops.gather(starts, i + 1) - first, term, y)

    return repeat(4, row, ops.full([4], 0, a.dtype))[0]


def two_arrays(a):
    """Each inner loop reads of the other's array what was there before."""

    def step(i, x, y):
        s, t = total(ops.gather(x, i)), total(ops.gather(y, i))
        scale = lambda by, z: repeat(2, lambda j, z: put(z, sin(total(z) * by), i, j), z)[0]  # noqa: E731
        return scale(t / 9, x), scale(s / 9, y)

    x, y = repeat(3, step, a, a * a)
    return x * y


def guarded(a):
    """The branch that is not taken would give NaN."""

    def step(i, s):
        x = ops.gather(a, i, i) - 0.55
        root = lambda: [s * ops.unary("sqrt", x) + total(ops.matmul(sin(a * s), a))]  # noqa: E731
        return (
            control.cond(ops.compare("gt", x, 0), root, lambda: [ops.unary("log", -x) + s])[0] / 9
        )

    return repeat(N, step, ops.constant(1.0))[0]


def loop_in_branch(a):
    return control.cond(
        ops.compare("gt", total(a), 0), lambda: [recurrence(a)], lambda: [a_row(a)]
    )[0]


def a_row(a):
    return ops.gather(a, ops.constant(2))


def descent(a):
    """With a gradient inside the body, and a value that stops one."""

    def step(_, x):
        watched = p.Watch()(x)
        loss = total(sin(watched * a))
        slope = p.Gradient()(watched, loss, ops.full_like(loss, 1))
        return x - 0.1 * slope + 0 * p.StopGradient()(x)

    return repeat(3, step, a)[0]


def repeated_pullback(a):
    watched = p.Watch()(a)
    y = sin(watched * ops.transpose(watched, [1, 0]))
    return repeat(3, lambda _, v: p.Gradient()(watched, y, v), a)[0]


def repeated_indices(a):
    def step(i, x):
        places = ops.binary("mod", ops.constant([0, 2, 0]) + i, N)
        added = ops.scatter(
            "add", x, sin(ops.gather(x, N - 1 - places)) * total(x * x) / 99, places
        )
        return put(added, sin(ops.gather(a, places)), ops.binary("min", places, 3))

    return repeat(3, step, a)[0]


PROGRAMS = [
    *(recurrence, swapped, linear, fixed_point, never, cholesky, pivoted, through_views, ragged),
    *(newton_each, sparse, two_arrays, guarded, loop_in_branch, descent, repeated_pullback),
    repeated_indices,
]
POINT, DIRECTION = np.random.default_rng(0).uniform(0.2, 0.9, (2, N, N))


def graph_of(function, spec=Spec((N, N), "float64")):  # noqa: B008
    x = p.Input("x", spec)()
    return Graph([function(x)], [x])


def gradient(function):
    def differentiated(x):
        watched = p.Watch()(x)
        loss = total(sin(function(watched)))
        return p.Gradient()(watched, loss, ops.full_like(loss, 1))

    return differentiated


def tangent(function):
    return lambda x: p.Tangent()(function(w := p.Watch()(x)), w, ops.constant(DIRECTION))


def expanded(graph, **room):
    return simplify(differentiate(simplify(graph), **room))


def value(function, **room):
    return interpret(expanded(graph_of(function), **room), POINT)[0]


def slope(function, step=1e-6):
    graph = expanded(graph_of(function))
    (high,), (low,) = (interpret(graph, POINT + way * DIRECTION) for way in (step, -step))
    return (high - low) / (2 * step)


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-7, equal_nan=False)


@pytest.mark.parametrize("program", PROGRAMS)
def test_first_derivatives_in_any_room(program):
    along, found = slope(program), value(gradient(program))
    close(value(tangent(program)), along)
    close(np.vdot(found, DIRECTION), np.vdot(np.cos(value(program)), along))
    np.testing.assert_allclose(value(gradient(program), room=1), found, rtol=1e-11, atol=1e-14)


QUICK = (recurrence, guarded)


@pytest.mark.parametrize("room", [1, 2**20])
@pytest.mark.parametrize(
    "program", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in PROGRAMS]
)
def test_second_derivatives(program, room):
    first = gradient(program)
    along = slope(first)
    close(value(tangent(first), room=room), along)
    if room > 1 or program is recurrence:
        found = value(gradient(first), room=room)
        close(np.vdot(found, DIRECTION), np.vdot(np.cos(value(first)), along))


def carried(program, **room):
    """The shapes of the arrays that the gradient's loops hand from step to step."""
    graph = expanded(graph_of(gradient(program)), **room)
    loops = [node for node in graph.every_node if isinstance(node.op, control.Loop)]
    return {tuple(map(largest, spec.shape)) for node in loops for spec in node.op.results}


def test_linear_steps_record_nothing():
    def counting(a):
        def step(_, k, x):
            return ops.compare("lt", k, 3), k + 1, put(x, ops.gather(x, k) * 2, k + 1)

        return control.loop(step, [ops.constant(0), a])[1]

    assert carried(linear) == {(N, N)}
    assert carried(counting) == {(), (N, N)}


def test_a_step_that_writes_one_element_records_and_adds_no_array():
    graph = expanded(graph_of(gradient(cholesky)))
    assert carried(cholesky) == {(N, N), (N - 1,), (N,), (N, N - 1)}
    inside = set(graph.every_node) - set(graph.nodes)
    computed = [x for x in inside if isinstance(x.op, p.Elementwise | p.Broadcast)]
    assert max(largest(x.spec.size) for x in computed) == N


def test_memory_does_not_grow_with_the_number_of_steps():
    def decay(steps):
        return lambda a: repeat(steps, lambda _, x: x - sin(x) / steps, a)[0]

    room = 3 * POINT.nbytes
    few, many = (carried(decay(steps), room=room) for steps in (10**3, 10**12))
    assert few == many == {(), (N, N), (3, N, N), (13, N, N), (13,)}
    found = value(gradient(decay(400)), room=room)  # which takes some steps four times
    np.testing.assert_allclose(found, value(gradient(decay(400))), rtol=1e-12)


def test_a_tangent_may_come_from_the_loop_that_it_goes_through():
    def along_result(x):
        y = swapped(watched := p.Watch()(x))
        return p.Tangent()(y, watched, y)

    direction = ops.constant(value(swapped))
    wanted = value(lambda x: p.Tangent()(swapped(w := p.Watch()(x)), w, direction))
    close(value(along_result), wanted)


def test_open_sizes():
    def program(a):
        step = lambda i, x: put(x, sin(ops.gather(x, i) * total(x)), i)  # noqa: E731
        return repeat(a.shape[0], step, a)[0]

    for room in (1, 2**20):
        graph = expanded(graph_of(gradient(program), Spec((Dim("n", 64), N), "float64")), room=room)
        close(*interpret(graph, POINT), value(gradient(program)))


@pytest.mark.parametrize(
    "program",
    [x if x is fixed_point else pytest.param(x, marks=pytest.mark.slow) for x in PROGRAMS],
)
def test_compiled(program):
    found = program_of(graph_of(gradient(program))).flat(POINT)
    np.testing.assert_allclose(found, value(gradient(program)), rtol=1e-10, atol=1e-13)


def test_a_step_that_never_runs_has_no_say_in_the_gradient():
    def program(x):
        count = ops.cast(total(x), "int64")
        return repeat(count, lambda i, s: s * total(ops.unary("sqrt", x)), total(x))[0]

    [found] = interpret(optimize(graph_of(gradient(program))), np.zeros_like(POINT))
    np.testing.assert_array_equal(found, 1)
