"""Light loops as one kernel each."""

from functools import partial

import numpy as np
import pytest

from fusery import targets
from fusery.errors import FuseryError, OutOfRangeError, ShapeError, SizeError
from fusery.graph import Graph, Spec, control, ops, origin
from fusery.graph import primitives as p
from fusery.graph.interpreter import interpret
from fusery.graph.spec import REAL_DTYPES
from fusery.sizes import Dim, largest
from fusery_compiler.backends.cpu.procedures import strategy
from fusery_compiler.backends.cpu.procedures.strategy import Strategy
from fusery_compiler.ir import procedure_text
from fusery_compiler.ir.plan import Jump
from fusery_compiler.ir.procedures import Check, Loop, Swap, Wrap, Write, walk
from fusery_compiler.machines import machine
from fusery_compiler.passes import optimize
from tests.client.runtime.test_interrupts import signalled
from tests.compiler.loops import CASES, build, written
from tests.compiler.properties.random_loops import graph_and_inputs
from tests.compiler.test_jumps import check_counts
from tests.compiling import (
    BASE_TARGETS,
    artifact_of,
    check_compiled,
    plan_of,
    program_of,
    run_compiled,
)

RUNNABLE = [name for name in BASE_TARGETS if name in targets.runnable()]
RANDOM = np.random.default_rng(0)
read, less = ops.gather, lambda a, b: ops.compare("lt", a, b)


def put(x, value, *indices):
    return ops.scatter("set", x, value, *indices)


def repeated(count, step, *state):
    """For a `step` that gives one value, or several."""

    def body(*given):
        return True, *(new if isinstance(new := step(*given), tuple) else [new])

    return results if len(results := control.loop(body, state, count)) > 1 else results[0]


def graph_of(function, *arguments):
    inputs = [p.Input(f"x{i}", Spec(x.shape, x.dtype))() for i, x in enumerate(arguments)]
    return Graph(function(*inputs), inputs)


def procedure_of(graph):
    plan = plan_of(graph)
    assert not any(isinstance(step, Jump) for step in plan.run)
    (text,) = filter(procedure_text.is_procedure, plan.kernels.values())
    return procedure_text.read(text)


def statements(graph, *kinds):
    return [x for x in walk(procedure_of(graph).body.statements) if isinstance(x, kinds)]


def check_exactly(graph, *arguments, target="host"):
    ours = run_compiled(graph, *arguments, target=target)
    for x, expected in zip(ours, interpret(graph, *arguments), strict=True):
        np.testing.assert_array_equal(x.astype(float), expected.astype(float), strict=True)


def failure(graph, arguments):
    try:
        interpret(graph, *arguments)
    except FuseryError as error:
        return type(error)
    return None


def check_random_nest(seed, monkeypatch):
    monkeypatch.setattr(strategy, "TASK_CYCLES", 20)  # so that short loops get threads too
    if seed % 3:  # and vectors, whatever they cost
        monkeypatch.setattr(Strategy, "_side_by_side", lambda *_: 0)
        monkeypatch.setattr(strategy, "_LATENCY", 0.1)
    monkeypatch.setattr(strategy, "_SHORT_STEP", 1000)
    graph, arguments = graph_and_inputs(seed)
    target = RUNNABLE[-1] if seed % 7 else RUNNABLE[seed // 7 % len(RUNNABLE)]
    if failure(graph, arguments):
        graph = optimize(graph)  # which drops an index that nothing needs
    if error := failure(graph, arguments):
        with pytest.raises(error):
            run_compiled(graph, *arguments, target=target)
    else:
        check_exactly(graph, *arguments, target=target)


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(n, marks=pytest.mark.slow) for n in range(5, 12))]
)
def test_a_random_nest_matches_the_reference(seed, monkeypatch):
    check_random_nest(seed, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12, 400))
def test_more_random_nests_match_the_reference(seed, monkeypatch):
    check_random_nest(seed, monkeypatch)


@pytest.mark.parametrize("name", [name for name in CASES if name != "recurrence"])
def test_a_light_loop_is_one_kernel_however_often_it_runs(name):
    graph, arguments = build(*CASES[name])
    text = procedure_text.write(procedure_of(graph))
    assert text in plan_of(graph).kernels.values()
    check_counts(graph, arguments, counts=range(-1, 5))


def test_a_large_product_is_left_to_kernels_of_its_own_and_a_loop_beside_it_is_not():
    def steps(x):
        def step(_, y):
            return repeated(64, lambda i, z: put(z, read(z, i - 1) / 2, i), ops.matmul(y, x))

        return repeated(3, step, x)

    x = RANDOM.random((64, 64))
    plan = plan_of(graph := graph_of(steps, x))
    assert any(isinstance(step, Jump) for step in plan.run)
    assert any(map(procedure_text.is_procedure, plan.kernels.values()))
    check_compiled(graph, x, tolerance=1e-12)


def substitution(lower, b):
    def step(i, x):
        part = slice(ops.define_size(i, largest(b.shape[0])))
        row = read(ops.sliced(lower, [slice(None), part]), i)
        return put(x, (read(b, i) - ops.matmul(row, ops.sliced(x, [part]))) / read(lower, i, i), i)

    return repeated(b.shape[0], step, b)


def test_indices_that_are_in_range_are_not_checked_and_nothing_is_copied():
    arguments = RANDOM.random((70, 70)) + 70 * np.eye(70), RANDOM.random(70)
    graph = graph_of(substitution, *arguments)
    assert not statements(graph, Check, Wrap)
    assert len(statements(graph, Write)) == 1
    check_compiled(graph, *arguments, tolerance=1e-12)


def test_one_build_takes_every_size():
    n = Dim("n", 99)
    inputs = p.Input("lower", Spec((n, n), float))(), p.Input("b", Spec((n,), float))()
    program = program_of(graph := Graph(substitution(*inputs), inputs))
    assert not statements(graph, Wrap)
    for size in (1, 7, 8, 9, 41, 99):
        lower, b = np.tril(RANDOM.random((size, size))) + size * np.eye(size), RANDOM.random(size)
        np.testing.assert_allclose(program(lower, b), np.linalg.solve(lower, b), atol=1e-12)


@pytest.mark.parametrize("name", ["diffusion", "swapping"])
def test_a_stencil_trades_memories_and_copies_neither(name):
    graph = build(*CASES[name])[0]
    (steps,) = (x for x in statements(graph, Loop) if x.combiners is None)
    assert any(isinstance(x, Swap) for x in steps.body.statements)
    passes = [x for x in steps.body.statements if isinstance(x, Loop)]
    assert (
        sum(x.most > 70 or any(isinstance(y, Loop) for y in x.body.statements) for x in passes) == 1
    )


def escape_times(c):
    def step(i, counts):
        def turn(_, z, count):
            z = z * z + read(c, i)
            return less(ops.unary("abs", z), 2.0), z, count + 1

        zero = ops.constant(0.0), ops.constant(0)
        return put(counts, control.loop(turn, zero, 50)[1], i)

    return repeated(c.shape[0], step, ops.full(c.shape, 0, int))


def sparse_product(starts, columns, x):
    def row(i, y):
        first = read(starts, i)

        def term(k, y):
            return put(y, read(y, i) + read(x, read(columns, first + k)), i)

        return repeated(read(starts, i + 1) - first, term, y)

    return repeated(starts.shape[0] - 1, row, ops.full((starts.shape[0] - 1,), 0, float))


def knapsack(weights, values):
    def item(i, best):
        def room(t, best):
            taken = read(best, 60 - t - read(weights, i)) + read(values, i)
            return put(best, ops.binary("max", read(best, 60 - t), taken), 60 - t)

        return repeated(ops.binary("min", 61 - read(weights, i), 55), room, best)

    return repeated(weights.shape[0], item, ops.full((70,), 0, float))


def totals(x):
    def step(i, total, largest, count):
        value = read(x, i)
        term = ops.select(less(value, 2.0), ops.unary("sqrt", value) / 3, 0.0)
        larger = ops.select(less(largest, value), value, largest)
        return total + term, larger, count + ops.cast(less(value, 0.5), int)

    return repeated(x.shape[0], step, *map(ops.constant, (0.0, -1.0, 0)))


def histogram(x):
    def step(i, sums, counts):
        def taken():
            k = ops.cast(ops.unary("sqrt", read(x, i) / 3) * 9, int)
            return put(sums, read(sums, k) - read(x, i), k), put(counts, read(counts, k) + 1, k)

        return tuple(control.cond(less(read(x, i), 0.9), taken, lambda: (sums, counts)))

    return repeated(x.shape[0], step, ops.full((40,), 0, float), ops.full((40,), 0, int))


WITH_NANS = np.where(np.arange(301) % 7, RANDOM.random(301), np.nan)
SPARSE = np.arange(0, 6003, 3), RANDOM.integers(-50, 50, 6000), RANDOM.random(50)
# Whether each gets vectors and threads.
PROGRAMS = {
    "escape_times": (escape_times, [np.linspace(-2.1, 0.5, 1003)], True, True),
    "sparse_product": (sparse_product, SPARSE, None, True),
    "knapsack": (knapsack, [np.array([3, 0, 9, -2, 1, 20, -7]), RANDOM.random(7)], True, False),
    "histogram": (histogram, [WITH_NANS], False, False),
    "totals": (totals, [WITH_NANS], True, False),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_vectors_and_threads_change_no_bit(name):
    function, arguments, has_vectors, has_threads = PROGRAMS[name]
    graph = graph_of(function, *arguments)
    chosen = Strategy(procedure_of(graph), machine("x86-64-v4"), vectorize=True)
    assert has_vectors in (bool(chosen.vectors), None)
    assert bool(chosen.shared) == has_threads
    check_exactly(graph, *arguments)


@pytest.mark.parametrize(("ahead", "is_interleaved"), [(0, True), (1, False)])
def test_rows_take_turns_unless_one_would_overtake_the_last(ahead, is_interleaved):
    def sweep(u):
        def point(i, j, u, change):
            new = (read(u, i, j + 1 + ahead) + read(u, i + 1, j) + read(u, i + 2, j + 1)) / 3
            change = ops.binary("max", change, new - read(u, i + 1, j + 1))
            return put(u, new, i + 1, j + 1), change

        def row(i, *state):
            return tuple(repeated(20, partial(point, i), *state))

        return repeated(11, row, u, ops.constant(0.0))

    graph = graph_of(sweep, u := RANDOM.random((13, 22)))
    chosen = Strategy(procedure_of(graph), machine("x86-64-v4"), vectorize=True)
    assert bool(chosen.interleaved) == is_interleaved
    check_exactly(graph, u)


@pytest.mark.slow
@pytest.mark.parametrize("target", BASE_TARGETS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_target_builds_them(name, target):
    function, arguments, *_ = PROGRAMS[name]
    graph = graph_of(function, *arguments)
    assert artifact_of(graph, target=target).manifest.target == target
    if target in RUNNABLE:
        check_exactly(graph, *arguments, target=target)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
def test_every_dtype_moves_in_vectors_and_alone(dtype):
    def steps(x, order):
        def step(_, y):
            y = ops.binary("max", ops.flip(y, [0]), read(x, order))
            y = written(y, [slice(0, None, 2)], ops.reduce("min", ops.sliced(y, [slice(20, 30)])))
            return repeated(9, lambda i, z: put(z, read(z, i + 1), read(order, i)), y)

        return repeated(2, step, x)

    arguments = RANDOM.integers(0, 9, 77).astype(dtype), RANDOM.permutation(77)
    check_exactly(graph_of(steps, *arguments), *arguments)


def test_a_float_saturates_into_an_integer():
    def running(x):
        def step(i, y):
            return put(y, read(y, i - 1) ^ ops.cast(read(x, i), "int32"), i)

        return repeated(x.shape[0], step, ops.full(x.shape, 0, "int32"))

    x = np.array([1.9, -1.9, 2**31 - 0.5, 2**31, -(2**31), -(2**31) - 1, np.nan, np.inf, -np.inf])
    check_exactly(graph_of(running, x), x)


def test_an_index_out_of_range_is_named_with_its_line_and_the_program_runs_again():
    def looked_up(table, indices):
        def step(i, y):
            with origin("model.py:7"):
                return put(y, ops.unary("exp", read(table, read(indices, i))), i)

        return repeated(indices.shape[0], step, ops.full(indices.shape, 0, float))

    table, indices = RANDOM.random(10), RANDOM.integers(-10, 10, 20_003)
    program = program_of(graph_of(looked_up, table, indices))
    for place, bad in ((0, 10), (12_345, -11), (20_002, 2**63 - 1), (77, -(2**63))):
        with pytest.raises(OutOfRangeError, match=f"index {bad} is out .* of size 10") as caught:
            program(table, np.where(np.arange(20_003) == place, bad, indices))
        assert caught.value.where == "model.py:7"
    np.testing.assert_allclose(program(table, indices), np.exp(table[indices]))


def test_a_check_fails_only_in_a_lane_that_gets_to_it():
    def guarded(x, ends):
        def step(i, y):
            def taken():
                with origin("model.py:9"):
                    part = ops.sliced(x, [slice(ops.define_size(read(ends, i), 40))])
                    total = ops.reduce("add", part)
                    return [put(y, ops.ensure(total, less(total, 30.0), ShapeError, "too much"), i)]

            return control.cond(less(read(ends, i), 100), taken, lambda: [y])[0]

        return repeated(ends.shape[0], step, ops.full(ends.shape, -1, float))

    x, ends = np.ones(40), np.tile([3, 500, 0, 29, 100], 9)
    program = program_of(graph_of(guarded, x, ends))
    with pytest.raises(SizeError, match="is 41"):
        program(x, np.where(ends == 0, 41, ends))
    with pytest.raises(ShapeError, match="too much"):
        program(x, np.where(ends == 0, 30, ends))
    np.testing.assert_array_equal(program(x, ends), np.where(ends < 100, ends, -1))


def test_ctrl_c_stops_lanes_and_threads_that_would_never_end():
    def halvings(x):
        def step(i, y):
            def halve(_, value):
                return less(1.0, value / 2), value / 2

            return put(y, control.loop(halve, [read(x, i)])[0], i)

        return repeated(x.shape[0], step, x)

    x = np.full(5000, 12.0)
    program = program_of(graph_of(halvings, x))
    with signalled():
        program(np.where(np.arange(5000) == 4990, np.inf, x))
    np.testing.assert_array_equal(program(x), x / 16)
