"""Loops and branches as jumps in the table of steps."""

import math
import random

import numpy as np
import pytest

from fusery import targets
from fusery.errors import OutOfRangeError, SizeError
from fusery.graph import Graph, Spec, control, ops, origin
from fusery.graph import primitives as p
from fusery.graph.interpreter import interpret
from fusery.options import Options
from fusery.sizes import Dim, largest
from fusery_compiler import driver
from fusery_compiler.ir import dialect
from fusery_compiler.ir.plan import Jump, Launch, Require
from fusery_compiler.ir.plan_format import decode_plan, encode_plan
from fusery_compiler.planner import procedures, updates
from fusery_compiler.planner.procedures import lowering
from tests.compiler import loops
from tests.compiler import test_kernels as patterns
from tests.compiler.loops import CASES, WIDE, build
from tests.compiler.properties.random_jumps import random_jumps
from tests.compiling import check_results, plan_of, program_of, run_compiled


@pytest.fixture(autouse=True)
def every_loop_is_heavy(monkeypatch):
    monkeypatch.setattr(procedures, "lowered", lambda node: None)


def check_counts(graph, arguments, counts=range(5)):
    program = program_of(graph)
    for count in counts:
        given = [np.array(count), *(x.copy() for x in arguments)]
        expected = [np.array(x) for x in interpret(graph, *given)]
        results = program.flat(*given)
        check_results(results if type(results) is tuple else [results], expected)


def stages_in_loop(plan):
    """Those between the start of the first loop and its last jump back."""
    repeats = [i for i, x in enumerate(plan.run) if isinstance(x, Jump) and x.target <= i]
    steps = plan.run[plan.run[repeats[-1]].target : repeats[-1]]
    kernels = [dialect.read(plan.kernels[x.kernel]) for x in steps if isinstance(x, Launch)]
    return [stage for kernel in kernels for stage in kernel.stages]


def elements(stage):
    return largest(math.prod(stage.sizes))


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference_however_often_it_runs(name):
    check_counts(*build(*CASES[name]), counts=range(-1, 5))


@pytest.mark.parametrize("name", ["diffusion", "swapping", "wave"])
def test_a_stencil_is_not_copied(name):
    stages = stages_in_loop(plan_of(build(*CASES[name])[0]))
    large = [stage for stage in stages if elements(stage) > WIDE]
    assert large
    assert all(stage.body.operands for stage in large)


def test_an_update_writes_only_its_part_through_loops_and_branches():
    def outer(n, x):
        def bump(i, x):
            row = ops.gather(x, i)
            taken = ops.compare("gt", ops.reduce("add", ops.matmul(row, x)), 0)
            return True, *control.cond(taken, lambda: [ops.scatter("add", x, row, i)], lambda: [x])

        return control.loop(lambda _, x: (True, *control.loop(bump, [x], n)), [x], n)

    graph, arguments = build(outer, (WIDE, WIDE), donated={0: 0})
    plan = plan_of(graph)
    assert all(elements(x) <= WIDE for x in stages_in_loop(plan) if x.kind != "reduce")
    assert plan.arena_bytes < 4 * WIDE * WIDE
    check_counts(graph, arguments, [0, 3])


def test_an_operand_is_packed_before_the_loop_or_at_load():
    each_call, at_load = (plan_of(build(*CASES["recurrence"], weights=x)[0]) for x in ((), [1]))
    assert (len(each_call.prepare), len(at_load.prepare)) == (0, 1)
    for plan in each_call, at_load:
        assert all(elements(x) < 48 * 48 for x in stages_in_loop(plan) if x.kind != "matmul")
    check_counts(*build(*CASES["recurrence"], weights=[1]), [7])


def test_the_count_changes_nothing_but_a_constant():
    short, long = (
        plan_of(build(lambda _, u, count=count: loops.diffusion(count, u), (WIDE, WIDE))[0])
        for count in (10, 1_000_000)
    )
    assert (short.kernels, short.run) == (long.kernels, long.run)
    assert decode_plan(encode_plan(short)) == short


def test_values_from_before_a_loop_survive_it():
    def reusing(n, x):
        doubled = ops.matmul(x, x)
        corner = ops.slice_axis(doubled, 0, 0, 1)
        a, b = control.loop(lambda _, a, b: (True, ops.matmul(b, doubled), a), [doubled] * 2, n)
        return [a + corner, b + doubled]

    check_counts(*build(reusing, (6, 6)))


def test_a_check_fails_only_where_it_runs_and_names_its_line():
    def looking_up(n, x, table):
        def step(i, x):
            with origin("solver.py:7"):
                return True, ops.matmul(x, x) + ops.gather(table, i)

        def never():
            return [ops.gather(table, ops.constant(9))]

        [first] = control.cond(ops.compare("lt", n, 0), never, lambda: [ops.reduce("add", table)])
        return [*control.loop(step, [x], n), first]

    graph, (x,) = build(looking_up, (4, 4), (3,), weights=[1])
    program = program_of(graph)
    with pytest.raises(IndexError, match=r"(?s)solver\.py:7.*index 3 is out of range"):
        program(np.array(4), x)
    with pytest.raises(OutOfRangeError, match="index 9"):
        program(np.array(-1), x)
    check_results(program(np.array(3), x), interpret(graph, np.array(3), x))


def test_a_condition_that_no_step_changes_is_checked_once_if_any_runs():
    x, n = p.Input("x", Spec((Dim("m", 9),)))(), p.Input("n", control.COUNT)()
    outputs = control.loop(lambda _, y: (True, y + p.Slice((3,), (1,), (1,))(y)), [x], n)
    graph, ones = Graph(outputs, [n, x]), np.ones(4, "float32")
    *_, back = steps = plan_of(graph).run
    assert not any(isinstance(step, Require) for step in steps[back.target :])
    program = program_of(graph)
    assert (program(np.array(2), ones)[0], program(np.array(0), ones[:3])[0]) == (4, 1)
    with pytest.raises(SizeError, match="4 <= m"):
        program(np.array(1), ones[:3])


def test_sizes_are_checked_in_the_steps_that_run():
    x, n = p.Input("x", Spec((Dim("m", 9),)))(), p.Input("n", control.COUNT)()

    def step(i, total):
        with origin("solver.py:9"):
            head = p.Slice((0,), (ops.define_size(i, 6),), (1,))(x)
        return True, total + ops.reduce("add", head)

    def twice(_, total):  # so that one body defines its dim in two places
        [total] = control.loop(step, [total], n)
        return True, *total.operands[0].op.every_result(n, ops.constant(True), total, x)

    graph = Graph(control.loop(twice, [ops.constant(0, "float32")], 2), [n, x])
    program, ones = program_of(graph), np.ones(9, "float32")
    assert program(np.array(4), ones[:3]) == 4 * (0 + 1 + 2 + 3)
    for count, length in (5, 3), (8, 9):
        with pytest.raises(SizeError, match=r"solver\.py:9"):
            program(np.array(count), ones[:length])


@pytest.mark.parametrize(
    "seed", [n if n < 4 else pytest.param(n, marks=pytest.mark.slow) for n in range(60)]
)
def test_random_loops_match_the_reference(seed, monkeypatch):
    """With an odd seed, some of the loops are one kernel."""
    if seed % 2:
        rng, lowered = random.Random(seed), lowering.lowered
        monkeypatch.setattr(
            procedures, "lowered", lambda x: lowered(x) if rng.random() < 0.5 else None
        )
    monkeypatch.setattr(updates, "LARGE_BYTES", 64 if seed % 4 else 2**20)
    graph, arguments = random_jumps(seed)
    expected = [np.array(x) for x in interpret(graph, *arguments)]
    check_results(run_compiled(graph, *arguments), expected)


def test_a_light_loop_counts_by_the_value_from_before_an_update(monkeypatch):
    monkeypatch.undo()
    x, at = p.Input("x", Spec((4,), "int64"))(), p.Input("at", control.COUNT)()
    count = ops.gather(x, at) + 1
    cleared = ops.scatter("set", x, ops.constant(0), at)
    graph = Graph(
        control.loop(lambda _, y: (True, y + 1), [cleared], count), [x, at], donated={0: x}
    )
    assert program_of(graph)(np.array([5, 5, 5, 5]), np.array(1)).tolist() == [11, 6, 11, 11]


@pytest.mark.parametrize("side", [20, 96, 128])
def test_weights_that_multiply_a_vector_are_laid_out_at_load(side):
    def powers(n, x, w):
        return control.loop(lambda _, y: (True, ops.matmul(w, y) / 4), [x], n)

    graph, arguments = build(powers, (side,), (side, side), weights=[1])
    assert len(plan_of(graph).prepare) == 1
    check_counts(graph, arguments, [2])


@pytest.mark.parametrize("fn", ["set", "add", "max"])
def test_rows_are_scattered_in_vectors_and_in_order(fn):
    x, rows = (p.Input(name, Spec((5, Dim("m", 99))))() for name in ("x", "rows"))
    index = ops.constant([3, -2, 0, 3, 1])
    graph = Graph([ops.scatter(fn, x, ops.unary("exp", rows), index)], [x, rows])
    source, seen = list(plan_of(graph).kernels.values())[-1], {}
    driver.compile_kernel(source, targets.host(), Options(), observe=seen.__setitem__)
    assert 'form = "sequence"' not in seen["linalg"]
    for width in (3, 83):
        arguments = np.random.default_rng(0).standard_normal((2, 5, width), "float32")
        check_results(run_compiled(graph, *arguments), interpret(graph, *arguments))


def attending(x, keys):
    weights = patterns.softmax(ops.matmul(x, patterns.swap(keys)))
    return ops.matmul(weights, keys)


BODIES = {
    "attention": (attending, (2, 9, 16), (2, 20, 16)),
    "convolution": (lambda x, w: patterns.conv(x, w) / 9, (1, 4, 7, 6), (4, 4, 3, 3)),
    "sort": (lambda x, y: ops.gather(x, p.ArgSort(0)(x + y)), (9,), (9,)),
    "half floats": (lambda x, y: ops.cast(ops.cast(x, "float16") + 1, "float32") * y, (9,), (9,)),
    "empty": (lambda x, y: x + ops.reduce("add", y), (0, 3), (0,)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BODIES)
def test_every_kind_of_kernel_runs_in_a_loop(name):
    function, *shapes = BODIES[name]

    def repeated(n, x, w):
        return control.loop(lambda i, y, total: (True, function(y, w), total + i), [x, n], n)

    graph, arguments = build(repeated, *shapes, weights=[1])
    check_counts(graph, arguments, [0, 2])
    labels = [step.label for step in plan_of(graph).run if isinstance(step, Launch)]
    assert any("attention" in label for label in labels) == (name == "attention")
