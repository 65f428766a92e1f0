"""Kernels under a user's script, compiled and checked in this process."""

from dataclasses import replace

import numpy as np
import pytest

import fusery as fy
from fusery import runtime, targets
from fusery import schedule as fs
from fusery.errors import ScheduleError, SilenceableError, WrongResultError
from fusery.graph.interpreter import interpret
from fusery.options import Options
from fusery_compiler import scheduling
from fusery_compiler.transform import Script, mlir_context
from tests.compiling import compile_kernel, plan_of
from tests.scheduling import MATCH, TILE_AND_VECTORIZE, planned, scheduled_artifact, script, tiling

HOST = targets.host()
EVERY_OP = "%all = transform.structured.match interface{LinalgOp} in %root : (!op) -> !op"


def normal(*shape, dtype="float32"):
    return np.random.default_rng(len(shape) + sum(shape)).standard_normal(shape).astype(dtype)


def assert_right(function, text, *args):
    graph = fy.trace(function, *args)
    artifact = scheduled_artifact(graph, text)
    results = runtime.load(artifact, graph.binding, graph.weights).flat(*args)
    results = results if isinstance(results, tuple) else [results]
    for ours, theirs in zip(results, interpret(graph, *args), strict=True):
        tolerance = 1e-2 if ours.dtype == np.float16 else 1e-4
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)
    return [kernel for kernel in artifact.manifest.kernels if kernel.notes.get("script")]


def layer(x, w, b):
    return np.maximum(x @ w + b, 0)


@pytest.mark.parametrize("vectorize", [0, 1])
@pytest.mark.parametrize("size", [8, 16, 32])
def test_each_candidate_is_right_on_a_matmul(size, vectorize):
    with mlir_context():
        selections = {"tile_size": size, "vectorize": vectorize}
        text = Script(TILE_AND_VECTORIZE.read_text()).resolve(selections).text
    assert len(assert_right(np.matmul, text, normal(64, 24), normal(24, 32))) == 1


def by_registers(root):
    panel, _ = fs.fuse(fs.match(root, "linalg.generic"), [0, 16], parallel=True)
    _, rows = fs.fuse(panel, [6])
    fs.peel(rows)
    fs.canonicalize(root)
    fs.tile(fs.match(root, "linalg.matmul"), [0, 0, 1])
    fs.vectorize(fs.match(root))
    fs.hoist(root)


def test_a_parallel_loop_around_everything_becomes_tasks():
    arguments = normal(20, 33), normal(33, 64), normal(64)
    [kernel] = assert_right(layer, fs.define(by_registers), *arguments)
    assert kernel.tasks == 4


TILE = "%t, %l:3 = transform.structured.tile_using_for %m tile_sizes [4, 8, 4] : (!op) -> (!op, !op, !op, !op)"  # noqa: E501
FUNCTION = '%f = transform.structured.match ops{["func.func"]} in %root : (!op) -> !op'
UPSTREAM = {
    "partial tiles": [MATCH, TILE],
    "masked": [MATCH, TILE, "transform.structured.vectorize %t vector_sizes [4, 8, 4] : !op"],
    "forall": [
        MATCH,
        "transform.structured.tile_using_forall %m num_threads [3, 2] : (!op) -> (!op, !op)",
    ],
    "fused into partial tiles": [
        MATCH.replace("matmul", "generic"),
        "transform.structured.fuse %m tile_sizes [4, 8] : (!op) -> (!op, !op, !op)",
    ],
    "padded": [
        MATCH,
        TILE,
        """transform.structured.pad %t {padding_values = [0.0 : f32, 0.0 : f32, 0.0 : f32],
            padding_dimensions = [0, 1, 2]} : (!op) -> (!op, !op, !op)""",
        FUNCTION,
        "transform.structured.vectorize_children_and_apply_patterns %f : (!op) -> !op",
    ],
    "packed": [MATCH, "transform.structured.pack %m packed_sizes = [4, 8, 4] : (!op) -> (!op)"],
    "split reduction": [
        MATCH,
        "transform.structured.split_reduction %m {split_factor = 2}",
        "    : (!op) -> (!op, !op, !op, !op)",
    ],
    "lowered to outer products": [
        MATCH,
        TILE.replace("4, 8, 4", "1, 19, 5"),
        FUNCTION,
        "%g = transform.structured.vectorize_children_and_apply_patterns %f : (!op) -> !op",
        """%h = transform.bufferization.one_shot_bufferize layout{IdentityLayoutMap} %g
            {bufferize_function_boundaries = false} : (!op) -> !op
        transform.apply_patterns to %h {
          transform.apply_patterns.vector.lower_contraction lowering_strategy = outerproduct
          transform.apply_patterns.vector.transfer_to_scf max_transfer_rank = 1
        } : !op""",
    ],
    "bufferized and promoted": [
        MATCH,
        TILE,
        FUNCTION,
        "%g = transform.bufferization.one_shot_bufferize %f : (!op) -> !op",
        MATCH.replace("%m", "%n").replace("%root", "%g"),
        "transform.structured.promote %n {operands_to_promote = [0, 1]} : (!op) -> !op",
    ],
}


@pytest.mark.parametrize("name", UPSTREAM)
def test_what_an_upstream_script_leaves_undone_still_lowers(name):
    arguments = normal(13, 10), normal(10, 19), normal(19)
    assert len(assert_right(layer, script(*UPSTREAM[name]), *arguments)) == 1


def test_every_kind_of_stage_has_a_plain_form():
    def mixed(x, y, ids, half):
        e = np.exp(x - x.max(-1, keepdims=True))
        scores = np.einsum("bij,bkj->bik", y, y)
        return (
            e / e.sum(-1, keepdims=True),
            np.cumsum(scores * 2, axis=1) + 1,
            np.concatenate([x[::-1], x[ids] * 2]).argmax(0),
            np.sort(x + 1, axis=0),
            half @ half.T,
            (x > 0).any(1),
            x.T @ x[:, 0],
        )

    arguments = normal(6, 9), normal(2, 5, 3), np.array([1, -1, 4]), normal(4, 7, dtype="float16")
    assert len(assert_right(mixed, script(EVERY_OP), *arguments)) >= 5


@pytest.mark.parametrize(
    ("function", "a", "b"),
    [
        (lambda a, b: a @ b.T, (8, 5), (7, 5)),
        (np.matmul, (2, 4, 5), (5, 7)),
        (np.matmul, (1, 5), (5, 7)),
        (np.matmul, (8, 5), (5, 1)),
    ],
)
def test_any_2d_product_is_a_matmul(function, a, b):
    assert len(assert_right(function, script(tiling([0, 0, 2])), normal(*a), normal(*b))) == 1


def test_a_kernel_holds_one_product_so_that_one_parameter_will_do():
    text = script("%k = transform.param.constant 64 -> !p", tiling("[%k]"))
    x, w, v = normal(256, 8), normal(8, 64), normal(64, 8)

    def attend(x):
        scores = x @ w
        return np.exp(scores - scores.max(1, keepdims=True)) @ v

    assert len(assert_right(attend, text, x)) == 2


def test_working_in_place_survives_any_order():
    graph = fy.trace(lambda x: x - x.max(1, keepdims=True), normal(4, 16))
    graph = fy.Graph(graph.outputs, donated={0: graph.inputs[0]})
    text = script(
        MATCH.replace("matmul", "generic"),
        "%max, %sub = transform.split_handle %m : (!op) -> (!op, !op)",
        "transform.structured.fuse %sub tile_sizes [1, 4] : (!op) -> (!op, !op, !op)",
    )
    x = normal(4, 16)
    expected = x - x.max(1, keepdims=True)
    runtime.load(scheduled_artifact(graph, text), graph.binding).flat(x)
    np.testing.assert_array_equal(x, expected)


def two_layers():
    w, v = normal(16, 32), normal(32, 8)
    return fy.trace(
        lambda x, y: (np.tanh(x @ w) @ v, np.exp(y).sum(1)), normal(8, 16), normal(3, 50)
    )


def test_other_kernels_keep_their_defaults():
    graph = two_layers()
    usual = plan_of(graph)
    plan, recipes = planned(graph, script(tiling([4])))
    assert [recipe.plain for recipe in recipes.values()] == [True, True]
    assert plan.kernels.keys() - recipes.keys() <= usual.kernels.keys()

    first = next(step.kernel for step in usual.run if "tanh" in step.label)
    naming = script(tiling([4]), attributes=f', fusery.kernels = ["{first[:8]}"]')
    plan, recipes = planned(graph, naming)
    assert len(recipes) == 1
    assert plan.kernels.keys() - recipes.keys() <= usual.kernels.keys()

    plan, recipes = planned(graph, script(tiling([4]).replace("matmul", "conv_2d")))
    assert (plan, recipes) == (usual, {})


def test_naming_an_absent_kernel_lists_those_there_are():
    with pytest.raises(ScheduleError, match=r"none of the kernels(.|\n)*matmul"):
        planned(two_layers(), script(tiling([4]), attributes=', fusery.kernels = ["zz"]'))


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("transform.split_handle %m : (!op) -> (!op, !op)", SilenceableError, "2 payloads"),
        (
            "transform.structured.tile_using_forall %m tile_sizes [0, 0, 4] : (!op) -> (!op, !op)",
            ScheduleError,
            "data race",
        ),
        ("transform.structured.vectorize %m : !op", ScheduleError, "lanes"),
        (
            f"{TILE}\ntransform.structured.vectorize %t vector_sizes [4, [8], 4] : !op",
            ScheduleError,
            "scalable",
        ),
        (
            f"{TILE.replace('8', '5')}\ntransform.structured.vectorize %t : !op",
            SilenceableError,
            r"structured.vectorize failed(.|\n)*give vector_sizes",
        ),
    ],
)
def test_a_script_that_goes_wrong_on_a_kernel_says_so(line, error, message):
    with pytest.raises(error, match=message):
        scheduled_artifact(
            fy.trace(np.matmul, normal(512, 512), normal(512, 512)), script(MATCH, line)
        )


@pytest.mark.parametrize(("reduction", "neutral"), [(np.max, "0xFF800000"), (np.min, "0x7F800000")])
def test_the_check_catches_an_extreme_padded_with_zeros(reduction, neutral):
    def padding_with(value):
        return script(
            MATCH.replace("matmul", "generic"),
            f"""transform.structured.pad %m pad_to_multiple_of [16] {{padding_dimensions = [1],
                padding_values = [{value} : f32, 0.0 : f32]}} : (!op) -> (!op, !op, !op)""",
        )

    arguments = (-abs(normal(3, 77)),)
    assert assert_right(lambda x: reduction(x, 1), padding_with(neutral), *arguments)
    with pytest.raises(WrongResultError):
        scheduled_artifact(fy.trace(lambda x: reduction(x, 1), *arguments), padding_with("0.0"))


def test_the_check_catches_another_kernels_code():
    def only_kernel(function):
        [source] = plan_of(fy.trace(function, normal(5, 40))).kernels.values()
        return source, compile_kernel(source, HOST, Options())

    source, right = only_kernel(lambda x: np.tanh(x).sum(1))
    _, wrong = only_kernel(lambda x: np.tanh(x)[:, :-1].sum(1))
    assert scheduling.check(source, HOST, right).notes["checked"] is True
    with pytest.raises(WrongResultError, match="5 of the 5 elements"):
        scheduling.check(source, HOST, wrong)
    with pytest.raises(WrongResultError):
        scheduling.check(source, HOST, replace(right, tasks=0))
