"""Products under every arrangement and schedule. Sums of small integers are exact."""

import itertools
import random
import re

import numpy as np
import pytest

import fusery as fy
from fusery import runtime, targets
from fusery.options import Options
from fusery_compiler import driver, scheduling
from fusery_compiler.backends.cpu.nests import runs_along_depth
from fusery_compiler.ir import dialect
from fusery_compiler.transform import Script, mlir_context
from tests.compiling import plan_of, program_of
from tests.guarded_calls import guarded

EPILOGUES = [
    lambda y, row, full: y,
    lambda y, row, full: np.maximum(y + row, 0),
    lambda y, row, full: np.where(full > 0, y, full[..., :1]) * 2,
    lambda y, row, full: (y, y - full),
    lambda y, row, full: (y + row) % 7,
    lambda y, row, full: (y + full).max(axis=-1),
    lambda y, row, full: np.swapaxes(y + row, -1, -2),
]


def random_case(rng):
    """A function, the specs of its arguments, and the values of their dims at which to call it."""
    sizes = [rng.choice([rng.randint(2, 20), rng.randint(2, 150), 64]) for _ in range(3)]
    sizes[rng.randrange(3)] *= rng.choice([1, 1, 9])
    m, k, n = (
        fy.Dim(name, size, min=rng.randint(0, 1)) if rng.random() < 0.15 else size
        for name, size in zip("mkn", sizes)
    )
    batch = (3,) * rng.randint(0, 1)
    turn_a, turn_b, epilogue = rng.random() < 0.3, rng.random() < 0.5, rng.choice(EPILOGUES)
    if isinstance(n, fy.Dim) and not n.min:
        epilogue = EPILOGUES[1]

    def function(a, b, row, full):
        a, b = (np.swapaxes(x, -1, -2) if turn else x for x, turn in ((a, turn_a), (b, turn_b)))
        return epilogue(a @ b, row, full)

    of_a, of_b = (k, m) if turn_a else (m, k), (n, k) if turn_b else (k, n)
    shapes = [batch + of_a, batch * rng.randint(0, 1) + of_b, (n,), (*batch, m, n)]
    dtype = rng.choice(["float32"] * 4 + ["float64", "int32", "int8"])
    dims = [size for size in (m, k, n) if isinstance(size, fy.Dim)]
    calls = [{dim: pick(dim.min, dim.max) for dim in dims} for pick in (max, rng.randint, min)]
    return function, [fy.Spec(shape, dtype) for shape in shapes], calls if dims else [{}]


def random_choices(rng, source, target):
    text, defaults = driver.kernel_space(source, target, Options())
    with mlir_context():
        script = Script(text)
        choices = {x.name: rng.choice(x.options) for x in script.choices() if rng.random() < 0.5}
        choices = choices if script.active(defaults | choices) else {}
    kinds = [stage.kind for stage in dialect.read(source).stages]
    bands = {"band_0": rng.choice([7, 16, 48])} if "matmul" in kinds and rng.random() < 0.5 else {}
    return choices | bands


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 12)) for n in range(200)]
)
def test_any_arrangement_gives_the_product(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    function, specs, calls = random_case(rng)
    target = rng.choice([t for t in targets.runnable() if t not in targets.EXTENDED])
    graph, answers = fy.trace(function, *specs), {}
    for _ in range(3):  # an answer leads to other questions
        plan, asked = scheduling.plan_decided(graph, target, Options(), answers)
        answers = {key: rng.choice(x.options) for key, x in asked.items()} | answers
    kernels = {
        name: driver.compile_kernel(text, target, Options(), random_choices(rng, text, target))
        for name, text in plan.kernels.items()
    }
    run = runtime.load(driver.link(plan, kernels, target), graph.binding)
    for values in calls:
        arrays = [guarded(x.at(values).shape, x.dtype)[0] for x in specs]
        for array in arrays:
            array[...] = numbers.integers(-3, 4, array.shape)
        np.testing.assert_equal(run(*arrays), function(*arrays))


def product_kernel(function, *shapes, target="x86-64-v3"):
    plan = plan_of(fy.trace(function, *map(fy.Spec, shapes)), target=target)
    return next(text for text in plan.kernels.values() if "fusery.matmul" in text)


def stages_seen(source, target="x86-64-v3", **choices):
    seen = {}
    driver.compile_kernel(source, target, Options(), choices, seen.__setitem__)
    return seen


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
def test_a_tile_keeps_its_sums_in_registers(target):
    source = product_kernel(np.matmul, (261, 1023), (1023, 528), target=target)
    assert not re.search(r"[yz]mm.*%rsp|%rsp.*[yz]mm", stages_seen(source, target)["assembly"])


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
def test_the_sums_of_a_few_columns_are_not_joined_again_for_each_row(target):
    [source] = plan_of(fy.trace(np.matmul, fy.Spec((200,)), fy.Spec((200, 20)))).kernels.values()
    blocks = re.split(r"\.LBB\w+", stages_seen(source, target)["assembly"])
    steps = [block for block in blocks if "vfmadd" in block]
    assert steps and not any("vinsert" in block for block in steps)


@pytest.mark.parametrize(("function", "passes"), [(np.abs, 0), (np.tanh, 1)])
def test_only_a_cheap_epilogue_stays_in_registers(function, passes):
    source = product_kernel(lambda a, b, c: function(a @ b + c), (48, 40), (40, 48), (48,))
    assert stages_seen(source)["linalg"].count("linalg.generic") == passes


@pytest.mark.parametrize(("columns", "expected"), [(3, True), (96, False)])
def test_vectors_run_along_the_depth_where_columns_are_few(columns, expected):
    source = product_kernel(np.matmul, (1000, 256), (256, columns))
    assert runs_along_depth(dialect.read(source).stages[0]) == expected


def test_blocks_that_were_tuned_around_other_defaults_are_still_taken():
    source = product_kernel(np.matmul, (96, 40), (40, 48))
    compiled = driver.compile_kernel(source, "x86-64-v3", Options(), {"block_0": 7, "band_0": 24})
    assert compiled.notes["choices"].items() >= {"block_0": 7, "band_0": 24}.items()


def test_panels_that_a_thread_keeps_do_not_outlast_the_call():
    a, *others = np.random.default_rng(0).integers(-3, 4, (4, 200, 64)).astype("f4")
    run = program_of(fy.trace(lambda a, b, c: (a @ b.T, a @ c.T), a, a, a))
    for b, c in itertools.permutations(others, 2):
        np.testing.assert_equal(run(a, b, c), (a @ b.T, a @ c.T))


@pytest.mark.parametrize("shape", [(1003, 211), (301, 21, 37), (9, 30011)])
def test_several_rows_meet_a_vector_at_once(shape):
    numbers = np.random.default_rng(0)
    a, x = guarded(shape, np.dtype("f4"))[0], numbers.integers(-3, 4, shape[-1]).astype("f4")
    a[...] = numbers.integers(-3, 4, shape)
    assert runs_along_depth(dialect.read(product_kernel(np.matmul, a.shape, x.shape)).stages[0])
    np.testing.assert_equal(program_of(fy.trace(np.matmul, a, x))(a, x), a @ x)


@pytest.mark.parametrize(
    "function",
    [lambda a, x: a @ x + x @ a, lambda a, x: x @ a + a @ x, lambda a, x: a.T @ (a @ x)],
)
def test_products_of_vectors_share_a_pass_over_their_matrix(function):
    a = np.random.default_rng(0).integers(-1, 2, (1500, 1500)).astype("f4")
    graph = fy.trace(function, a, a[0])
    [shared] = [k for k in map(dialect.read, plan_of(graph).kernels.values()) if k.work > a.size]
    assert a.nbytes / shared.grid[0] < 400_000
    np.testing.assert_equal(program_of(graph)(a, a[0]), function(a, a[0]))


def test_a_result_may_replace_a_factor():
    def step(x, w):
        x[...] = x @ w + 1

    x, w = (np.random.default_rng(0).integers(-3, 4, (n, 96)).astype("f4") for n in (50, 96))
    expected = x @ w + 1
    program_of(fy.trace(step, x, w, donate_argnums=(0,)))(x, w)
    np.testing.assert_equal(x, expected)


@pytest.mark.parametrize("shapes", [((4097,), (64, 4097)), ((3, 4097), (5, 4097))])
def test_the_last_chunk_of_a_depth_may_be_one_term(shapes):
    a, b = (np.random.default_rng(0).integers(1, 4, shape).astype("float32") for shape in shapes)
    run = program_of(fy.trace(lambda a, b: a @ b.T, a, b))
    np.testing.assert_array_equal(run(a, b), a @ b.T)
