"""Every kind of stage, compiled and compared with the reference, at sizes with ragged edges."""

import numpy as np
import pytest

from fusery.graph import Graph, Spec, ops
from fusery.graph import primitives as p
from tests.compiling import check_compiled, plan_of


def softmax(x, axis=-1):
    e = ops.unary("exp", x - ops.reduce("max", x, [axis], keepdims=True))
    return e / ops.reduce("add", e, [axis], keepdims=True)


def layer_norm(x, gain, bias):
    centred = x - ops.mean(x, [-1], keepdims=True)
    spread = ops.unary("sqrt", ops.mean(centred * centred, [-1], keepdims=True) + 1e-5)
    return centred / spread * gain + bias


def relu(x):
    return ops.binary("max", x, 0)


def swap(x):
    return ops.move_axis(x, -1, -2)


def conv(x, w, stride=1, pad=1, groups=1, dilation=1, spacing=1):
    each = [(n,) * (x.ndim - 2) for n in (stride, dilation, pad, pad, spacing)]
    return p.Conv(*each, groups)(x, w)


def max_pool(x):
    return p.Pool("max", (3, 3), (2, 2), (1, 1), (1, 1), (1, 1))(x)


def index_of(x, size):
    return ops.binary("mod", ops.cast(x * 1000, "int64"), 2 * size) - size


CASES = {
    "map": (lambda x, y: relu(ops.unary("sin", x) + y), (100_003,), (100_003,)),
    "scalar": (lambda x, y: x * y, (), ()),
    "outer": (lambda x, y: x * y, (37, 1), (1, 45)),
    "transpose": (lambda x, y: swap(x) + y, (3, 67, 45), (45, 67)),
    "flip and step": (lambda x: ops.sliced(x, [slice(None, None, -1), slice(1, None, 3)]), (9, 70)),
    "strides": (
        lambda x: [ops.sliced(x, [slice(1, 4), slice(None, None, n)]) * 2 for n in (-4, -1, 2, 7)],
        (5, 301),
    ),
    "sums of strides": (
        lambda x: [
            ops.reduce("add", ops.sliced(x, [slice(None, None, -2)] * 2), [axis]) for axis in (0, 1)
        ],
        (75, 91),
    ),
    "tangled reshape": (lambda x: swap(ops.reshape(swap(x), (6, 10))) + 1, (4, 15)),
    "softmax": (softmax, (301, 333)),
    "softmax of columns": (lambda x: softmax(x, 0), (130, 77)),
    "long softmax": (softmax, (5, 20_011)),
    "layer norm": (layer_norm, (130, 771), (771,), (771,)),
    "total": (lambda x: ops.reduce("add", x * x), (1003, 1001)),
    "column sums": (lambda x: ops.reduce("add", x, [0]), (1501, 77)),
    "scattered axes": (lambda x: ops.reduce("max", x, [0, 2, 4]), (3, 4, 5, 6, 7, 2)),
    "argmax": (lambda x: ops.arg_reduce("max", x, 1), (33, 70)),
    "any": (lambda x: ops.reduce("max", ops.compare("gt", x, 2), [1]), (33, 70)),
    "distances": (lambda x, y: ops.reduce("add", (x - y) * (x - y), [2]), (50, 1, 7), (1, 45, 7)),
    "dense": (lambda x, w, b: relu(ops.matmul(x, w) + b), (197, 171), (171, 333), (333,)),
    "transposed operands": (lambda a, b: ops.matmul(swap(a), swap(b)), (70, 128), (150, 70)),
    "batched": (ops.matmul, (3, 1, 17, 9), (4, 9, 32)),
    "deep": (ops.matmul, (7, 10_001), (10_001, 9)),
    "matrix by vector": (ops.matmul, (70, 333), (333,)),
    "vector by matrix": (ops.matmul, (333,), (333, 70)),
    "outer product": (ops.matmul, (33, 1), (1, 70)),
    "attention": (
        lambda q, k, v: ops.matmul(softmax(ops.matmul(q, swap(k)) * 0.25), v),
        *[(4, 100, 24)] * 3,
    ),
    "convolutions": (
        lambda x, v, w: conv(max_pool(relu(conv(x, v, 2, 2))), w),
        (2, 3, 31, 29),
        (20, 3, 5, 5),
        (33, 20, 3, 3),
    ),
    "depthwise": (lambda x, w: conv(x, w, groups=19), (2, 19, 11, 9), (19, 1, 3, 3)),
    "grouped": (lambda x, w: conv(x, w, groups=2, dilation=2), (2, 6, 11, 9), (10, 3, 3, 2)),
    "transposed convolution": (lambda x, w: conv(x, w, spacing=2), (2, 6, 11), (10, 6, 3)),
    "phases": (lambda x, w: conv(x, w, pad=2, spacing=2), (2, 40, 15, 11), (37, 40, 3, 4)),
    "empty phases": (lambda x, w: conv(x, w, pad=-2, spacing=3), (2, 90, 99), (90, 90, 2)),
    "concatenation": (lambda x, y: ops.concat([relu(x), swap(y)], 1), (9, 1), (40, 9)),
    "stack": (lambda x, y: ops.concat([x, y], 1), (40, 1), (40, 1)),
    "strided windows": (p.Pool("add", (3,), (2,), (1,), (0,), (1,)), (5, 67)),
    "along an axis": (
        lambda x, i: ops.gather(x, *ops.indices_along(index_of(i, 5), 0)),
        (5, 8),
        (3, 8),
    ),
    "sum of rows by index": (
        lambda x, i: [ops.reduce("add", ops.gather(x, index_of(i, 50)), [1])],
        (50, 73),
        (9, 21),
    ),
    "streamed": (ops.matmul, (5, 300), (300, 512)),
    "packed in bands": (
        lambda x, w, b: relu(ops.matmul(x, w) + b),
        (37, 701),
        (701, 256),
        (256,),
    ),
    "turned in bands": (lambda a, b: ops.matmul(a, swap(b)), (2, 401, 600), (2, 251, 600)),
    "bands of windows": (
        lambda x, w: conv(x, w, stride=2, pad=0),
        (2, 600, 9, 9),
        (251, 600, 1, 1),
    ),
    "padding": (lambda x: ops.pad(x, (1, 2), (3, -1), 7), (9, 40)),
    "scans": (
        lambda x: [p.Scan("add", 0)(x), p.Scan("add", 1)(x * x), p.Scan("max", 1)(x)],
        (50, 41),
    ),
    "sort": (lambda x: [p.ArgSort(axis)(ops.unary("rint", x * 3)) for axis in (0, 1)], (7, 41)),
    "rows by index": (lambda x, i: ops.gather(x, index_of(i, 50)) + 1, (50, 41), (3, 9)),
    "elements by index": (lambda x, i: ops.take(x, index_of(i, 41), 1), (50, 41), (19,)),
    "scatter": (
        lambda x, u, i: ops.scatter("add", x, u, index_of(i, 5)),
        (5, 41),
        (3, 9, 41),
        (3, 9),
    ),
}


def build(function, *shapes, weights=()):
    """The graph of a function and random arguments for it. `weights` lists argument numbers."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape).astype(np.float32) for shape in shapes]
    inputs = [p.Input(f"x{i}", Spec(shape), i in weights)() for i, shape in enumerate(shapes)]
    graph = Graph(function(*inputs), inputs, weights={f"x{i}": arrays[i] for i in weights})
    return graph, [array for i, array in enumerate(arrays) if i not in weights]


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(name):
    graph, arguments = build(*CASES[name])
    check_compiled(graph, *arguments)


@pytest.mark.parametrize("name", ["dense", "convolutions", "rows by index"])
def test_with_weights(name):
    graph, arguments = build(*CASES[name], weights=[1])
    check_compiled(graph, *arguments)


@pytest.mark.parametrize("name", ["packed in bands", "turned in bands"])
def test_a_large_operand_is_packed_by_the_product_itself(name):
    kernels = plan_of(build(*CASES[name])[0]).kernels.values()
    assert ["packs = 1" in kernel for kernel in kernels] == [True]


@pytest.mark.parametrize("option", ["fuse", "vectorize"])
@pytest.mark.parametrize("name", ["dense", "layer norm"])
def test_with_an_optimisation_off(name, option):
    graph, arguments = build(*CASES[name])
    check_compiled(graph, *arguments, options={option: False})
