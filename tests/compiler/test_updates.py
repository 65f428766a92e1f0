"""Updates of donated arrays, which write only their part."""

import ctypes
import math
import random

import numpy as np
import pytest

from fusery.errors import OutOfRangeError, SizeError
from fusery.graph import Graph, Spec, ops
from fusery.graph import primitives as p
from fusery.graph.interpreter import interpret
from fusery.runtime import abi
from fusery.sizes import Dim, substitute
from fusery_compiler.ir import dialect
from fusery_compiler.ir.plan import Launch
from tests.compiling import check_results, plan_of, program_of

ALL = slice(None)


def written(x, slices, patch):
    every = [*slices, *[ALL] * (x.ndim - len(slices))]
    starts, shape, steps = zip(*map(ops.region, x.shape, every))
    return p.SetSlice(starts, steps)(x, ops.conform(patch, shape))


def directly(cache, row, at, new):
    return written(cache, [slice(row, row + 1), ALL, slice(at, at + new.shape[2])], new)


def through_a_slice(cache, row, at, new):
    part = ops.reshape(ops.slice_axis(cache, 0, row, row + 1), cache.shape[1:])
    part = written(part, [ALL, slice(at, at + new.shape[2])], ops.reshape(new, new.shape[1:]))
    return written(cache, [slice(row, row + 1)], ops.reshape(part, (1, *part.shape)))


def by_indices(cache, row, at, new):
    part = ops.move_axis(ops.slice_axis(cache, 0, row, row + 1), 2, 0)
    places = p.Iota(new.shape[2])() + ops.constant(at, "int64")
    part = p.Scatter("set")(part, ops.move_axis(new, 2, 0), places)
    return written(cache, [slice(row, row + 1)], ops.move_axis(part, 0, 2))


def decoder(write, capacity, n, layers=3):
    """Each layer writes keys, takes a view of them, writes values, and then reads both."""
    x, position = p.Input("x", Spec((1, 2, n, 4)))(), p.Input("at", Spec((), "int64"))()
    cache = donor = p.Input("cache", Spec((2 * layers, 2, capacity, 4)))()
    at, y = ops.define_size(position, 40), x
    for row in range(0, 2 * layers, 2):
        cache = write(cache, row, at, y * 2)
        keys = ops.sliced(cache, [slice(row, row + 1), ALL, slice(at + n)])
        cache = write(cache, row + 1, at, y + 1)
        values = ops.sliced(cache, [slice(row + 1, row + 2), ALL, slice(at + n)])
        y = ops.unary("sin", y + ops.reduce("add", keys * values, [2], keepdims=True) / 50)
    return Graph([y, cache], [x, position, donor], donated={1: donor})


def elements_visited(graph):
    """With every dim at 5, by all kernels but the copy that a call in place leaves out."""
    plan = plan_of(graph)
    kernels = [dialect.read(plan.kernels[x.kernel]) for x in plan.run if isinstance(x, Launch)]
    assert sum(kernel.takes_over for kernel in kernels) == len(graph.donated)
    return sum(
        substitute(math.prod(stage.sizes), dict.fromkeys(kernel.dims, 5))
        for kernel in kernels
        for stage in kernel.stages
        if not kernel.takes_over
    )


def check_in_place(program, graph, *arguments):
    expected = [np.array(x) for x in interpret(graph, *arguments)]
    results = program.flat(*arguments)
    check_results(results if len(expected) > 1 else [results], expected)
    for index, donor in graph.donated.items():
        check_results([arguments[graph.inputs.index(donor)]], [expected[index]])


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("n", [1, Dim("n", 8)], ids=["fixed", "open"])
@pytest.mark.parametrize("write", [directly, through_a_slice, by_indices])
def test_the_work_does_not_depend_on_the_capacity(write, n):
    small, large = (elements_visited(decoder(write, capacity, n)) for capacity in (64, 4096))
    assert small == large


@pytest.mark.parametrize("write", [directly, through_a_slice, by_indices])
def test_later_reads_see_the_update(write):
    graph, cache = decoder(write, 64, Dim("n", 8), layers=2), normal(4, 2, 64, 4)
    program = program_of(graph)
    for at, n in ((0, 8), (8, 1), (40, 3)):
        check_in_place(program, graph, normal(1, 2, n, 4), np.int64(at), cache)


def test_only_the_part_of_an_older_version_that_is_needed_is_copied():
    x = p.Input("x", Spec((1000, 8)))()
    new = written(x, [slice(1, 3)], ops.slice_axis(x, 0, 0, 2) + 1)
    graph = Graph([new, ops.slice_axis(x, 0, 2, 5) * ops.slice_axis(new, 0, 0, 3)], donated={0: x})
    assert elements_visited(graph) <= 8 * (2 + 2 + 3 + 3)
    check_in_place(program_of(graph), graph, normal(1000, 8))


def test_an_output_in_other_memory_gets_a_copy_first():
    x = p.Input("x", Spec((300, 500)))()
    graph = Graph([written(x, [slice(2, 3)], ops.full((1, 500), 7, "float32"))], donated={0: x})
    program, given, result = program_of(graph), normal(300, 500), np.zeros((300, 500), np.float32)
    library = program._callee.library
    size = library.arena_bytes(library.runtime.table, abi.RUN)
    arena = np.zeros(size + 64, np.uint8)
    inputs, outputs = ((ctypes.c_void_p * 1)(each.ctypes.data) for each in (given, result))
    start = -(-arena.ctypes.data // 64) * 64
    call = abi.Call(inputs, outputs, program.prepared.ctypes.data, start, size)
    assert library.run(library.runtime.table, call) == 0
    check_results([given, result], [normal(300, 500), *interpret(graph, given)])


@pytest.mark.parametrize("index, size, error", [(9, 1, OutOfRangeError), (1, 9, SizeError)])
def test_a_failed_check_leaves_the_array_alone(index, size, error):
    x, y = p.Input("x", Spec((6,)))(), p.Input("y", Spec((4,)))()
    i, n = (p.Input(name, Spec((), "int64"))() for name in "in")
    new = written(x, [slice(4)], y)
    outputs = [new, ops.gather(new, i), ops.slice_axis(y, 0, 0, ops.define_size(n, 4))]
    values = np.zeros(6, np.float32)
    with pytest.raises(error):
        run = program_of(Graph(outputs, [x, y, i, n], donated={0: x}))
        run(values, normal(4), np.int64(index), np.int64(size))
    assert not values.any()


def random_updates(seed):
    """A chain of updates whose patches, and the other results, read any of its versions."""
    rng = random.Random(seed)
    shape = tuple(rng.choice([1, 4, 6, 6, 40]) for _ in range(3))
    x, index = p.Input("x", Spec(shape))(), p.Input("index", Spec((3,), "int64"))()
    versions, others = [x], []

    def box(whole, part):
        steps = [rng.choice([1, 1, 1, -1]) if size > 1 else 1 for size in part]
        lows = [rng.randint(0, extent - size) for extent, size in zip(whole, part)]
        starts = [low + (size - 1) * (step < 0) for low, size, step in zip(lows, part, steps)]
        return p.Slice(tuple(starts), tuple(part), tuple(steps))

    def read(part):
        fitting = [v for v in versions if all(a >= b for a, b in zip(v.shape, part))]
        if not fitting:
            return ops.cast(ops.iota(part, 2), "float32")
        a, b = (box(v.shape, part)(v) for v in rng.choices(fitting, k=2))
        total = ops.reduce("add", b, [rng.randrange(3)], keepdims=True)
        product = ops.matmul(a, ops.matmul(ops.move_axis(b, 1, 2), b)) / 100
        return rng.choice([a, a + b, ops.unary("sin", a + total), ops.unary("tanh", product)])

    def update(old, depth):
        way = rng.choice(["set", "set", "scatter", "slice", "slice", "turn", "flat"][: 7 - depth])
        region = box(old.shape, [rng.choice([n, 1, rng.randint(1, n)]) for n in old.shape])
        if way == "scatter":
            fn = rng.choice(["set", "add"])
            new = p.Scatter(fn)(
                old, read((3, *old.shape[1:])), ops.binary("mod", index, old.shape[0])
            )
        elif way == "turn":
            new = ops.move_axis(update(ops.move_axis(old, 2, 0), depth + 1), 0, 2)
        elif way == "flat":
            new = ops.reshape(update(ops.reshape(old, old.shape[::-1]), depth + 1), old.shape)
        else:
            patch = update(region(old), depth + 2) if way == "slice" else read(region.shape)
            new = p.SetSlice(region.starts, region.steps)(old, patch)
        versions.append(new)
        return new

    last = x
    for _ in range(rng.randint(1, 4)):
        last = update(last, 0)
    for _ in range(rng.randint(0, 2)):
        others.append(read([rng.choice([n, rng.randint(1, n)]) for n in shape]))
    graph = Graph([last, *others], [x, index], donated={0: x})
    return graph, normal(*shape), np.array(rng.choices(range(40), k=3))


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(s, marks=pytest.mark.slow) for s in range(8, 150))]
)
def test_random_updates_match_numpy(seed):
    graph, *arguments = random_updates(seed)
    expected = [np.array(x) for x in interpret(graph, *arguments)]
    results = program_of(graph, {"fuse": seed % 5 != 4}).flat(*arguments)
    check_results(results if len(expected) > 1 else [results], expected, 1e-3)
