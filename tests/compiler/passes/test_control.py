"""Passes over loops and branches, under the reference interpreter."""

import numpy as np
import pytest

from fusery.errors import OutOfRangeError
from fusery.graph import Graph, Spec, control, ops
from fusery.graph import primitives as p
from fusery.graph.interpreter import interpret
from fusery.options import Options
from fusery.sizes import Dim
from fusery_compiler.passes import optimize

x, w = p.Input("x", Spec(3))(), p.Input("w", Spec((3, 3)))()
n, flag = p.Input("n", control.COUNT)(), p.Input("flag", control.FLAG)()
X, W = np.float32([1, 2, 3]), np.eye(3, dtype="float32")[::-1] / 2


def optimized(outputs, count=3):
    graph = Graph(outputs, [x, w, n, flag])
    result = optimize(graph)
    for holds in (np.True_, np.False_):
        arguments = X, W, np.int64(count), holds
        for pair in zip(interpret(result, *arguments), interpret(graph, *arguments)):
            np.testing.assert_allclose(*pair, 1e-6)
    return result


def tags(graph):
    return [node.op.tag for node in graph.nodes]


def only_control(graph):
    [node] = [node for node in graph.nodes if node.op.bodies]
    return node


def test_a_loop_carries_only_what_changes_and_is_needed():
    def step(_, total, term, unchanged, unused):
        return (
            True,
            total + term * unchanged,
            term + 1,
            unchanged * 1,
            unused + ops.reduce("add", w),
        )

    total, _, unchanged, _ = control.loop(step, [x, x, x, x], n)
    result = optimized([total, unchanged])
    loop = only_control(result)
    assert (len(loop.op.results), loop.operands[2:], result.outputs[1]) == (2, (x, x, x), x)
    assert loop.op.is_counted


def test_what_a_loop_does_not_change_is_hoisted_unless_it_may_fail():
    def step(_, total):
        looked_up = ops.unary("exp", ops.gather(w, n + 9))
        return True, total + ops.unary("tanh", ops.matmul(w, x)) + looked_up

    result = optimized(control.loop(step, [x], n), count=0)
    inside = tags(only_control(result).op.bodies[0])
    assert ("matmul" in inside, "gather" in inside, "matmul" in tags(result)) == (False, True, True)


def test_a_product_is_hoisted_out_of_two_loops():
    def outer(_, a):
        return True, *control.loop(lambda _, b: (True, b + ops.matmul(w, x)), [a], n)

    assert "matmul" in tags(optimized(control.loop(outer, [x], n)))


@pytest.mark.parametrize(("count", "is_hoisted"), [(3, True), (n, False)])
def test_the_products_of_every_row_are_one_if_the_loop_takes_them_all(count, is_hoisted):
    def step(t, h):
        row = ops.gather(w + x, 2 - t)
        return True, h * ops.matmul(row, -w) + ops.matmul(w * x, row)

    result = optimized(control.loop(step, [x], count))
    assert ("matmul" not in tags(only_control(result).op.bodies[0])) == is_hoisted


def test_known_conditions_and_counts_leave_nothing_behind():
    [chosen] = control.cond(ops.compare("lt", ops.constant(1), 2), lambda: [x + 1], lambda: [-x])
    [never] = control.loop(lambda _, s: (True, s * 2), [x], 0)
    same, _ = control.cond(flag, lambda: [x, x + 1], lambda: [x, x + 2])
    assert not optimized([chosen, never, same]).has_bodies


def test_a_branch_keeps_only_the_results_that_are_used():
    first, _ = control.cond(flag, lambda: [x + 1, w], lambda: [x * 2, -w])
    assert only_control(optimized([first])).operands == (flag, x)


def test_a_loop_over_constants_is_not_run():
    [endless] = control.loop(lambda _, s: (True, s + 1), [ops.constant(0)])
    assert optimize(Graph([endless, ops.gather(x, endless)])).has_bodies


def test_a_known_bad_index_fails_only_in_a_call_that_gets_there():
    def bad():
        return [ops.gather(x, ops.constant(7)) + ops.gather(ops.constant(X), ops.constant(9))]

    graph = optimize(Graph(control.cond(flag, bad, lambda: [ops.reduce("add", x)]), [x, flag]))
    assert interpret(graph, X, np.False_) == [6]
    with pytest.raises(OutOfRangeError):
        interpret(graph, X, np.True_)


def test_a_body_keeps_the_conditions_of_the_nodes_that_it_loses():
    y = p.Input("y", Spec((Dim("m", 9),)))()
    graph = Graph(control.cond(flag, lambda: [ops.require(-y, 4, y.shape[0])], lambda: [y]))
    taken = only_control(optimize(graph)).op.bodies[0]
    assert "require" not in tags(taken)
    assert list(map(str, taken.conditions)) == ["4 <= m"]
    assert list(Graph(taken.applied([y])).conditions) == list(taken.conditions)


def test_float_type_reaches_the_state():
    graph = Graph(control.loop(lambda _, s: (True, s / 3), [x], 2))
    result = optimize(graph, Options(float_type="float16"))
    assert only_control(result).op.results == (Spec(3, "float16"),)
    np.testing.assert_allclose(*interpret(result, X), X / 9, 2e-3)


def test_deep_nests_take_no_long_time():
    def nested(depth, s):
        def step(_, a, unused):
            return True, nested(depth - 1, a), unused + 1

        return control.loop(step, [s, s], 1)[0] if depth else s + 1

    optimized([nested(30, x)])
