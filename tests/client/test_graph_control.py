"""Loops and branches in the graph, under the reference interpreter."""

import numpy as np
import pytest

from fusery.errors import GraphError, LimitError, OutOfRangeError, ShapeError
from fusery.graph import Graph, Spec, control, ops
from fusery.graph import primitives as p
from fusery.graph.anonymous import anonymize
from fusery.graph.interpreter import interpret
from fusery.sizes import Dim


def prefix_sums(name="n"):
    """Each step sums a slice whose size it works out itself."""
    x = p.Input("x", Spec((Dim(name, 9),)))()

    def step(i, sums):
        head = ops.slice_axis(x, 0, 0, ops.define_size(i + 1, 9))
        return True, ops.scatter("set", sums, ops.reduce("add", head), i)

    return Graph(control.loop(step, [ops.full_like(x, 0)], x.shape[0]))


def halvings():
    """Of each of three numbers, until it is 1 or less."""
    x = p.Input("x", Spec((3,)))()

    def outer(i, total):
        def inner(_, value, count):
            return ops.compare("gt", value, 2), value / 2, count + 1

        start = ops.gather(x, i)
        return True, control.loop(inner, [start, total], go=ops.compare("gt", start, 1))[1]

    return Graph(control.loop(outer, [ops.constant(0)], 3))


def test_loops_count_stop_and_nest():
    x = np.float32([8, 1, 5])
    assert interpret(halvings(), x) == [6]
    np.testing.assert_array_equal(*interpret(prefix_sums(), x), np.cumsum(x))


def test_a_branch_that_is_not_taken_checks_no_index():
    x, i, take = (
        p.Input(*each)() for each in zip("xit", (Spec((3,)), control.COUNT, control.FLAG))
    )
    graph = Graph(control.cond(take, lambda: [ops.gather(x, i)], lambda: [ops.reduce("add", x)]))
    ones = np.ones(3, "float32")
    assert interpret(graph, ones, np.int64(7), np.False_) == [3]
    with pytest.raises(OutOfRangeError):
        interpret(graph, ones, np.int64(7), np.True_)


@pytest.mark.parametrize("make", [prefix_sums, halvings])
def test_files_and_uploads_keep_the_hash_and_the_results(make):
    graph, x = make(), np.float32([8, 1, 5])
    assert graph.to_data()["version"] == 4
    for copy in Graph.from_json(graph.to_json()), Graph.from_data(anonymize(graph).data), make():
        assert (copy.hash, anonymize(copy).data) == (graph.hash, anonymize(graph).data)
        np.testing.assert_array_equal(interpret(copy, x), interpret(graph, x))
    assert "test_graph_control" not in str(anonymize(graph).data)


def test_the_hash_sees_the_order_of_a_state_but_no_names():
    def swapping(order):
        state = [p.Input(name, Spec(()))() for name in "ab"]
        return Graph(control.loop(lambda _, *s: (True, s[order[0]], s[order[1]]), state, 3)).hash

    assert swapping([0, 1]) != swapping([1, 0])
    assert prefix_sums("n").hash == prefix_sums("m").hash


def test_a_body_applies_to_other_nodes_with_dims_of_its_own():
    [loop] = [node for node in prefix_sums().nodes if node.op.bodies]
    state, x = loop.operands[2:]
    for index in range(2):
        _, state = loop.op.bodies[0].applied([ops.constant(index), state, x])
    np.testing.assert_array_equal(*interpret(Graph(state), np.float32([8, 1, 5])), [8, 9, 0])


def test_what_does_not_fit_is_refused():
    x = p.Input("x", Spec((3,)))()
    with pytest.raises(ShapeError, match="step gives"):
        control.loop(lambda _, s: (True, ops.concat([s, s], 0)), [x], 2)
    [result] = control.loop(lambda _, s: (True, s + 1), [x], 2)
    with pytest.raises(GraphError, match="no result 1"):
        Graph(p.Result(1, x.spec)(*result.operands))
    with pytest.raises(GraphError, match="only a result"):
        Graph(~result.operands[0])

    def nested(depth, s):
        return control.loop(lambda _, s: (True, nested(depth - 1, s)), [s], 1)[0] if depth else s

    with pytest.raises(LimitError, match="32 deep"):
        Graph.from_data(Graph(nested(33, x)).to_data())
