import numpy as np
import pytest

from fusery.errors import CompileError
from fusery.graph import Graph, Node, Spec, ops, origin
from fusery.graph import primitives as p
from fusery.graph.interpreter import interpret
from fusery.options import Options
from fusery_compiler.passes import on, optimize, rewrites, run_passes

x, y = p.Input("x", Spec(3))(), p.Input("y", Spec(3))()


def test_inputs_donations_and_origins_are_kept():
    with origin("model.py:5"):
        graph = Graph([ops.select(ops.constant(False), y, x / 4)], [y, x], donated={0: x})
    result = optimize(graph)
    assert (result.inputs, result.donated) == ((y, x), {0: x})
    assert {node.origin for node in result.nodes if node is not x} == {"model.py:5"}


def test_two_watches_of_one_value_are_not_merged():
    a, b = p.Watch()(x), p.Watch()(x)
    assert len(rewrites("nothing")(Graph([a * b])).nodes) == 4


def test_every_pass_is_observed_and_no_mark_remains():
    watched, seen = p.Watch()(x), []
    gradient = p.Gradient()(watched, watched * p.StopGradient()(watched), y)
    result = optimize(Graph([gradient]), Options(), lambda name, graph: seen.append(name))
    assert seen == ["simplify", "differentiate", "simplify"]
    assert [node.op.tag for node in result.nodes] == ["input", "input", "binary"]


@pytest.mark.parametrize(
    "replace",
    [
        lambda node: ops.cast(node.operands[0], "int8"),
        lambda node: Node(p.Reshape((4,)), node.operands, node.spec),
        lambda node: p.Reshape((4,))(node),
        lambda node: p.Input("z", node.spec)(),
    ],
)
def test_a_faulty_pass_is_named_as_our_bug(replace):
    with pytest.raises(CompileError, match=r"(?s)the pass 'faulty'.*a bug in Fusery"):
        run_passes(Graph([-x]), [rewrites("faulty", on(p.Unary)(replace))])


def test_a_long_chain_and_its_gradient_need_no_recursion():
    value = watched = p.Watch()(x)
    for _ in range(3000):
        value = -value
    assert optimize(Graph([value, p.Gradient()(watched, value, y)])).outputs == (x, y)


def test_float_type_changes_what_is_computed_but_not_the_signature():
    masked = ops.select(ops.compare("lt", x, 0), ops.full_like(x, -1e30), x / y)
    graph = Graph([masked, p.Bitcast(np.dtype("int32"))(-x), y])
    result = optimize(graph, Options(float_type="float16"))
    computed = [node for node in result.nodes if isinstance(node.op, p.Binary | p.Select)]
    assert {node.dtype.name for node in computed} == {"float16"}
    a, b = np.float32([1, 2, -1]), np.float32([3, 0.1, 1])
    quotient, bits, same = interpret(result, a, b)
    assert quotient.tolist() == [float(np.float16(1 / 3)), 20, -65504]
    assert bits.tolist() == (-a).view("int32").tolist()
    assert same.tolist() == b.tolist()
