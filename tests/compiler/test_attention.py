"""Attention as one kernel: its spellings, its sizes, and the keys that it skips."""

import ctypes
import math
import mmap

import numpy as np
import pytest

import fusery as fy
from fusery import targets
from fusery.graph import Graph, Spec, composites, ops
from fusery.graph import primitives as p
from fusery.graph.interpreter import interpret
from fusery.options import Options
from fusery.sizes import Dim
from fusery_compiler import scheduling
from fusery_compiler.ir import dialect
from fusery_compiler.ir.attention import Attention
from fusery_compiler.ir.plan import Launch
from tests.compiler.properties.checks import run_optimized
from tests.compiling import check_results, compile_kernel, plan_of, program_of
from tests.guarded_calls import guarded
from tests.scheduling import planned, script

slow = pytest.mark.slow


def normal(*shape, dtype="float32", seed=0):
    array, _ = guarded(shape, np.dtype(dtype))
    array[...] = np.random.default_rng([seed, *shape]).normal(size=shape)
    return array


def attentions(plan):
    kernels = [dialect.read(plan.kernels[x.kernel]) for x in plan.run if isinstance(x, Launch)]
    return [Attention(k.stages[0]) for k in kernels if k.stages[0].kind == "attention"]


def terms(s, axis=-1):
    return np.exp(s - s.max(axis, keepdims=True))


def softmax(s, axis=-1):
    e = terms(s, axis)
    return e / e.sum(axis, keepdims=True)


def causal(q, k):
    n, m = q.shape[-2], k.shape[-2]
    return np.arange(m) <= np.arange(n)[:, None] + (m - n)


def repeated(x):
    return np.repeat(x, 3, axis=0)


def scores(q, k):
    return q @ repeated(k).swapaxes(1, 2) / math.sqrt(q.shape[-1])


def plain(q, k, v):
    return softmax(scores(q, k)) @ repeated(v)


def divided_after(q, k, v):
    e = terms(scores(q, k))
    return e @ repeated(v) / e.sum(-1, keepdims=True)


def times_the_inverse(q, k, v):
    e = terms(scores(q, k))
    return (1 / e.sum(-1)[..., None] * e) @ repeated(v)


def heads_as_rows(q, k, v):
    (h, n, d), (g, m, e) = q.shape, v.shape
    s = (q.reshape(g, -1, d) @ k.swapaxes(1, 2)).reshape(h, n, m) / 4
    return (softmax(np.where(causal(q, k), s, -1e9)).reshape(g, -1, m) @ v).reshape(h, n, e)


def by_broadcasting(q, k, v):
    s = q.reshape(2, 3, *q.shape[1:]) * 0.3 @ k[:, None].swapaxes(-1, -2)
    return softmax(s + np.where(causal(q, k), 0, -np.inf).astype("float32")) @ v[:, None]


def by_einsum(q, k, v):
    q, k, v = (x.swapaxes(0, 1) for x in (q, k, v))
    e = terms(np.einsum("qhgd,khd->hgqk", q.reshape(len(q), 2, 3, -1), k) / 4)
    return np.einsum("hgqk,khd->qhgd", e, v) / e.sum(-1).transpose(2, 0, 1)[..., None]


def keys_first(q, k, v):
    s = np.einsum("hkd,hqd->hkq", repeated(k) / 4, q)
    return np.einsum("hkd,hkq->hqd", repeated(v), softmax(s, axis=1))


def capped_with_a_bias(q, k, v):
    bias = np.linspace(-2, 2, 6 * q.shape[1] * k.shape[1], dtype="float32").reshape(
        6, -1, k.shape[1]
    )
    s = 5 * np.tanh(scores(q, k) / 5) + bias
    return softmax(np.where(~causal(q, k), -np.inf, s)) @ repeated(v)


def in_float64(q, k, v):
    s = q @ repeated(k).swapaxes(1, 2) / np.sqrt(q.shape[-1])
    return softmax(s - 1e9 * ~causal(q, k)) @ repeated(v)


SPELLINGS = {
    divided_after: None,
    times_the_inverse: None,
    heads_as_rows: "selected",
    by_broadcasting: "added",
    by_einsum: None,
    keys_first: None,
    capped_with_a_bias: "selected",
    in_float64: "added",
}


def operands(n, m, d=20, e=12):
    return normal(6, n, d), normal(2, m, d, seed=1), normal(2, m, e, seed=2)


@pytest.mark.parametrize("n, m", [pytest.param(1, 150, marks=slow), (37, 70)])
@pytest.mark.parametrize("function", SPELLINGS)
def test_every_spelling_is_one_kernel_that_matches_numpy(function, n, m):
    arrays = operands(n, m)
    graph = fy.trace(function, *arrays)
    (found,) = attentions(plan_of(graph))
    assert n == 1 or found.masking == SPELLINGS[function]
    assert plan_of(graph).arena_bytes < 6 * n * m * 4
    check_results([program_of(graph)(*arrays)], [function(*arrays)])


def test_half_floats_are_attended_to_in_float32():
    arrays = [x.astype("float16") for x in operands(20, 40)]
    graph = fy.trace(plain, *arrays)
    assert attentions(plan_of(graph))
    check_results([program_of(graph)(*arrays)], [plain(*arrays)], 2e-3)


def test_rows_with_no_key_may_be_given_weights_of_zero():
    def guarded_softmax(q, k, v, seen):
        weights = softmax(np.where(seen, scores(q, k), -np.inf))
        return np.where(seen.any(-1, keepdims=True), weights, 0) @ repeated(v)

    arrays = [*operands(20, 40), np.tri(20, 40, -2, bool)]
    arrays[2][0, 39, 1] = np.inf
    graph = fy.trace(guarded_softmax, *arrays)
    assert attentions(plan_of(graph))
    with np.errstate(invalid="ignore"):
        check_results([program_of(graph)(*arrays)], [guarded_softmax(*arrays)])


def along_the_queries(q, k, v):
    return softmax(scores(q, k), axis=1) @ repeated(v)


def divided_by_other_rows(q, k, v):
    e = terms(scores(q, k))
    return e @ repeated(v) / e.sum(-1)[:, None, :]


def with_its_weights(q, k, v):
    weights = softmax(scores(q, k))
    return weights @ repeated(v) + weights


def one_after_another(q, k, v):
    return softmax(plain(q, k, v)) @ repeated(v)


def with_its_heads_mixed(q, k, v):
    s = scores(q, k).reshape(3, 2, 12, 12).swapaxes(0, 1).reshape(6, 12, 12)
    return softmax(s) @ repeated(v).reshape(2, 3, 12, 12).swapaxes(0, 1).reshape(6, 12, 12)[::-1]


@pytest.mark.parametrize(
    "function",
    [
        along_the_queries,
        divided_by_other_rows,
        with_its_weights,
        one_after_another,
        with_its_heads_mixed,
    ],
)
def test_what_only_looks_like_attention_stays_right(function):
    arrays = operands(12, 12, 12, 12)
    check_results([program_of(fy.trace(function, *arrays))(*arrays)], [function(*arrays)])


def decoder(mask, dtype="float32", heads_first=True, d=64, whole=False):
    """Queries from position `at` on, over a cache: up to the last of them, or all of it."""
    n, position = Dim("n", 100), p.Input("at", Spec((), "int64"))()
    q, at = p.Input("q", Spec((6, n, d)))(), ops.define_size(position, 200)
    caches = [p.Input(x, Spec((2, 300, d) if heads_first else (300, 2, d), dtype))() for x in "kv"]

    def live(x):
        x = x if heads_first else ops.move_axis(x, 0, 1)
        x = ops.cast(x if whole else ops.slice_axis(x, 1, 0, at + n), "float32")
        x = ops.broadcast_to(ops.reshape(x, (2, 1, *x.shape[1:])), (2, 3, *x.shape[1:]))
        return ops.reshape(x, (6, *x.shape[2:]))

    k, v = map(live, caches)
    s = ops.matmul(q, ops.move_axis(k * 0.125, 1, 2))
    distance = ops.iota(s.shape[1:], 0) + ops.constant(at, "int64") - ops.iota(s.shape[1:], 1)
    return Graph(
        [ops.matmul(composites.softmax(mask(s, distance), [-1]), v)], [q, *caches, position]
    )


def selected(fill, nearest=0):
    return lambda s, distance: ops.select(ops.compare("ge", distance, nearest), s, fill)


def added(fill):
    return lambda s, distance: s + selected(fill)(ops.full(distance.shape, 0, "float32"), distance)


def window(s, distance):
    return selected(-math.inf)(ops.select(ops.compare("lt", distance, 20), s, -math.inf), distance)


@pytest.mark.parametrize(
    "mask, dtype, heads_first, d, target",
    [
        (selected(-math.inf), "float32", True, 64, "host"),
        (added(-1e9), "float16", False, 24, "x86-64-v3"),
        pytest.param(window, "bfloat16", False, 128, "host", marks=slow),
        pytest.param(window, "float16", True, 10, "x86-64-v2", marks=slow),
    ],
)
def test_a_cache_is_read_in_place_at_every_size(mask, dtype, heads_first, d, target):
    graph = decoder(mask, dtype, heads_first, d)
    target = target if target in targets.runnable() else "host"
    assert plan_of(graph, target=target).arena_bytes <= 6 * 100 * d * 4 + 1024  # the scaled queries
    program, shape = program_of(graph, target=target), graph.inputs[1].shape
    k, v = (normal(*shape, dtype=graph.inputs[1].dtype, seed=i) for i in (1, 2))
    for n in (1, 2, 4, 5, 8, 9, 16, 17, 33, 100):
        for at in (0, 63, 200):
            arguments = normal(6, n, d), k, v, np.int64(at)
            check_results([program(*arguments)], interpret(graph, *arguments))


MASKS = {
    "-inf": selected(-math.inf, 3),  # which leaves the first rows with no key at all
    "finite": selected(-1e9, 3),
    "mild": selected(-5.0),
    "added": added(-math.inf),
    "added finite": added(-1e9),
}


@pytest.mark.parametrize(
    "mask",
    ["finite", "added", *(pytest.param(x, marks=slow) for x in ("-inf", "mild", "added finite"))],
)
def test_skipping_masked_keys_changes_no_result(mask):
    graph = decoder(MASKS[mask], d=16, whole=True)
    assert attentions(plan_of(graph))[0].masking
    program = program_of(graph)
    for n, at in ((1, 0), (1, 10), (40, 0)):
        for operand in range(3):
            for odd in (math.nan, math.inf, -math.inf, 1e12):
                arrays = [normal(6, n, 16), normal(2, 300, 16, seed=1), normal(2, 300, 16, seed=2)]
                arrays[operand][1, 250 if operand else 0, 3] = odd
                expected = interpret(graph, *arrays, np.int64(at))[0]
                np.testing.assert_allclose(program(*arrays, np.int64(at)), expected, 1e-4, 1e-5)


@pytest.mark.parametrize("mask", ["-inf", pytest.param("finite", marks=slow)])
def test_masked_keys_are_not_read(mask):
    """They lie in pages that may not be read."""
    graph = decoder(MASKS[mask], heads_first=False, whole=True)
    k, v, q = normal(300, 2, 64, seed=1), normal(300, 2, 64, seed=2), normal(6, 40, 64)
    program, expected = program_of(graph), interpret(graph, q, k, v, np.int64(10))[0]
    start = -(-k[128:].ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
    size = ctypes.c_size_t(k.ctypes.data + k.nbytes - start)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), size, 0) == 0
    for n in (1, 40):
        check_results([program(q[:, :n], k, v, np.int64(10))], [expected[:, :n]])


def test_the_kernel_agrees_with_its_reference():
    plan = plan_of(fy.trace(heads_as_rows, *operands(20, 40)))
    target, source = targets.resolve("host"), plan.kernels[plan.run[-1].kernel]
    assert "attention" in plan.run[-1].label
    compiled = compile_kernel(source, target, Options())
    assert scheduling.check(source, target, compiled).notes["checked"]


@pytest.mark.parametrize("named", [False, True])
def test_a_script_sees_plain_products(named):
    arrays = operands(20, 40)
    graph = fy.trace(by_einsum, *arrays)
    (kernel,) = [x.kernel for x in plan_of(graph).run if "attention" in x.label]
    scope = f', fusery.kernels = ["{kernel}"]' if named else ""
    text = script("transform.apply_cse to %root : !op", attributes=scope)
    plan, recipes = planned(graph, text)
    assert not attentions(plan) and any(recipe.script for recipe in recipes.values())
    check_results([fy.Client().compile(graph, schedule=text).load()(*arrays)], [by_einsum(*arrays)])


def test_explain_shows_one_kernel_for_all_of_it():
    explanation = fy.Client().explain(fy.trace(heads_as_rows, *operands(20, 40)))
    computed = [explanation.values[each].op for each in explanation.kernels[-1].computes]
    assert {"scores", "select", "attention"} <= set(computed)


def test_gradients_pass_through_it():
    arrays = operands(5, 7)
    graph = fy.trace(fy.value_and_grad(lambda q, k, v: np.sin(plain(q, k, v)).sum()), *arrays)
    check_results(program_of(graph).flat(*arrays), run_optimized(graph, *arrays))


@pytest.mark.parametrize(
    ("tokens", "heads", "is_gathered"),
    [(50, 16, True), (50, 12, False), (Dim("n", max=8192), 12, True)],
)
def test_keys_that_lie_between_other_heads_are_gathered_for_many_queries(
    tokens, heads, is_gathered
):
    def by_token(q, k, v):
        q, k, v = (x.swapaxes(0, 1) for x in (q, k, v))
        return softmax(q @ k.swapaxes(1, 2)) @ v

    graph = fy.trace(by_token, *[Spec((tokens, heads, 32))] * 3)
    [parts] = attentions(plan_of(graph))
    pitches = {access.strides[parts.key_axis] for access in (parts.keys, parts.values)}
    assert pitches == {32 if is_gathered else heads * 32}
    arrays = [normal(50, heads, 32, seed=seed) for seed in range(3)]
    check_results([program_of(graph)(*arrays)], [by_token(*arrays)])
