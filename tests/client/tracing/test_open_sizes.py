"""Open sizes as traced code meets them: shapes, slices, bounds, gradients and layers."""

import numpy as np
import pytest

import fusery as fy
from fusery import nn
from fusery.errors import OpenSizeError, ShapeError, SizeError
from fusery.graph.integers import DEFAULT_BOUND
from fusery.graph.interpreter import interpret
from fusery.graph.primitives import SetSlice
from tests.numpy_checks import assert_same, in_numpy

N, M = fy.Dim("n", max=64), fy.Dim("m", max=64, min=0)


def numbers(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def rows(size=N):
    return fy.Spec((size, 4), "float64")


def run(graph, *args):
    results = interpret(graph, *args)
    return graph.results.unflatten(results) if graph.results else results[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(x.shape[0] * 2, -1) / np.sqrt(x.size) * np.shape(x)[0] ** -0.5,
        lambda x: x.reshape(np.prod(x.shape)) + np.arange(x.size) + np.ones(x.shape).ravel(),
        lambda x: (x[: x.shape[0] // 2], x[-1], x[::-2], x[1:] - x[:-1], x[x.shape[0] - 1]),
        lambda x: np.where(np.arange(x.shape[0])[:, None] < min(x.shape[0], 3), x, 0),
        lambda x: (np.tri(x.shape[0]) @ x, np.eye(x.shape[0]), np.linspace(0, 1, x.shape[0])),
        lambda x: np.pad(x, ((0, -x.shape[0] % 8), (0, 0))).reshape(-1, 8, 4),
        lambda x: x if x.shape == x.shape and x.size and 0 < x.shape[0] != 65 else None,
        lambda x: (x * isinstance(x.shape[0], int), x * (getattr(x, "shape")[0] == 1)),  # noqa: B009
        lambda x: (x[x > 0].mean(), x[np.where(x[:, 0] > 0)], np.bincount((x > 0).sum(1))),
        lambda x: (np.repeat(x, (x > 0).sum(1), 0), np.zeros((x > 0).sum()), x[: x.argmax() % 2]),
        lambda x: (x[np.arange(len(x)), 1] / len(x), x * len(x[x > 0]), np.stack(list(x.T))),
        lambda x: (np.indices(x.shape), np.mgrid[: len(x), 1:3], np.ogrid[0 : len(x) : 3j, :2]),
        lambda x: (np.r_[7, 1 : len(x)], np.triu_indices(len(x), 1), np.diag_indices(len(x))),
        lambda x: (np.delete(x, -1, 0), np.delete(x, x.argmax()), np.delete(x, x[:, 0] > 0, 0)),
        lambda x: (x[x > 1] - x[x > 1][:1], np.histogram(x[x > 2], 3), x[1:] - x[1:2]),
    ],
)
def test_one_graph_serves_every_size(function):
    graph = fy.trace(function, rows())
    for length in (1, 2, 7, 64):
        assert_same(run(graph, numbers(length, 4)), in_numpy(function, numbers(length, 4)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.hanning(len(x)),
        lambda x: [x[i] for i in range(x.shape[0])],
        lambda x: list(x),
        lambda x: x * (x.shape[0] in (1, 2)),
        lambda x: [x, -x][N % 2],
        lambda x: x * {1: 2}.get(x.shape[0], 3),
        lambda x: np.insert(x, 0, 1, 0),
    ],
)
def test_what_needs_the_number_names_the_line(function):
    with pytest.raises(OpenSizeError, match="fixed size") as caught:
        fy.trace(function, rows())
    assert caught.value.where == f"test_open_sizes.py:{function.__code__.co_firstlineno}"


@pytest.mark.parametrize(
    ("function", "length"),
    [
        (lambda x, y: x.max(0), 0),
        (lambda x, y: x.argmin(), 0),
        (lambda x, y: x[3], 3),
        (lambda x, y: x.squeeze(), 1),
        (lambda x, y: x + y, 1),
        (lambda x, y: np.zeros_like(x + y), 1),  # where only the shape is used
        (lambda x, y: np.array_equal(x, y), 1),
        (lambda x, y: np.split(x, 2), 3),
        (lambda x, y: np.average(x, 0, y[:, 0]), 3),
        (lambda x, y: np.gradient(x, y[:, 0], axis=0), 3),
        (lambda x, y: np.cov(x, y, rowvar=False, aweights=y[:, 0] ** 2), 3),
    ],
)
def test_a_size_at_which_the_graph_would_be_wrong_is_an_error(function, length):
    graph = fy.trace(function, rows(M), rows(N))
    x = numbers(4, 4)
    assert_same(run(graph, x, x), function(x, x))
    with pytest.raises(SizeError):
        run(graph, numbers(length, 4), x)


def test_a_size_of_at_most_1_broadcasts():
    def spread(x):
        y = np.zeros((3, 4))
        y[:] = x[1:2]
        return y * x[-1:]

    x = numbers(2, 4)
    graph = fy.trace(spread, rows(M))
    assert_same(fy.Client().compile(graph).load()(x), spread(x))
    with pytest.raises(SizeError):
        run(graph, x[:1])


def decode(cache, x, at):
    n = x.shape[0]
    for layer in range(len(cache)):
        keys = cache[layer]
        keys[:, at : at + n] = x
        seen = np.arange(at + n) <= np.arange(at, at + n)[:, None]
        x = np.where(seen, x @ keys[0, : at + n].T, 0) @ cache[layer, 1, : at + n] / 8
    return x


@pytest.mark.parametrize("at", [0, fy.Spec((), "int32"), fy.Dim("at", max=19, min=0)])
def test_a_cache_is_written_in_one_slice_a_layer_under_one_definition(at):
    graph = fy.trace(decode, fy.Spec((3, 2, 20, 4), "float64"), rows(), at, donate_argnums=0)
    writes = [node for node in graph.nodes if isinstance(node.op, SetSlice)]
    assert [node.shape for node in writes] == [(3, 2, 20, 4)] * 3
    assert [(dim.name, dim.max) for dim in graph.defined_dims] == [("at", 19)]
    cache, dtype = numbers(3, 2, 20, 4), graph.inputs[2].dtype
    for start, n in [(0, 5), (5, 1), (13, 7)]:
        result, updated = interpret(graph, cache, numbers(n, 4), dtype.type(start))
        assert_same((result, updated), (decode(cache, numbers(n, 4), start), cache))
    for start in (-1, 19, 99):
        with pytest.raises(SizeError):
            interpret(graph, cache, numbers(2, 4), dtype.type(start))


def test_a_dim_that_is_both_an_axis_and_an_argument_must_agree():
    graph = fy.trace(lambda n, x: x.reshape(n, 2, 2), N, rows())
    assert run(graph, 3, numbers(3, 4)).shape == (3, 2, 2)
    with pytest.raises(SizeError):
        run(graph, 2, numbers(3, 4))


def test_traces_share_no_dim():
    def count(k):
        return np.flatnonzero(np.arange(5) < k)

    graphs = [fy.trace(count, fy.Dim("k", max=9)) for _ in range(2)]
    assert [run(graph, 2).tolist() for graph in graphs] == [[0, 1]] * 2


def test_the_hint_raises_a_default_bound():
    size = DEFAULT_BOUND + 1
    with pytest.raises(SizeError, match=rf"(?s)k is {size}.*np.minimum\(size, {size}\).*Dim"):
        fy.Client().compile(fy.trace(lambda k: np.arange(k), 3)).load()(size)
    assert len(run(fy.trace(lambda k: np.arange(np.minimum(k, size)), 3), size)) == size
    assert len(run(fy.trace(lambda k: np.arange(k), fy.Dim("k", max=size)), size)) == size


def test_a_slice_reaches_the_end_of_an_array_beyond_the_default_bound():
    x = np.arange(2 * DEFAULT_BOUND, dtype="i4")
    graph = fy.trace(lambda x, at: x[at : at + 2], x, 0)
    assert_same(run(graph, x, len(x) - 2), x[-2:])


def test_gradients_flow_through_sizes_that_depend_on_data():
    def total(x, i):
        repeated = np.repeat(x[:, 0], (x > 0).sum(1))
        return (x[x > 0] ** 2).mean() + x[i : i + 2].sum() + repeated.sum() + np.unique(x)[-1]

    x, gradient = numbers(5, 4), fy.trace(fy.grad(total), rows(), 0)
    wanted = 2 * x * (x > 0) / (x > 0).sum() + (x == x.max())
    wanted[1:3] += 1
    wanted[:, 0] += (x > 0).sum(1)
    assert_same(fy.Client().compile(gradient).load()(x, 1), wanted)


def test_parameters_take_dims():
    x = fy.parameter("x", (N, 4), "float64")
    bias = fy.parameter("bias", (x.shape[0],), "float64")
    graph = fy.Graph([x.reshape(2 * N, 2)[: x.shape[0]].sum(1) * N + bias])
    a, b = numbers(3, 4), numbers(3)
    assert_same(run(graph, a, b), a.reshape(6, 2)[:3].sum(1) * 3 + b)
    with pytest.raises(OpenSizeError, match="like=x"):
        np.zeros(x.shape)
    made = np.zeros_like(x, shape=(x.shape[0], 1)) + np.arange(x.shape[0], like=x)[:, None]
    assert run(fy.Graph([made + 0 * x]), a)[:, 1].tolist() == [0, 1, 2]
    with pytest.raises(ShapeError, match=r"fy\.Dim"):
        fy.parameter("x", (None, 4))


def test_a_lazy_tensor_has_its_true_size():
    t = np.flatnonzero(fy.Tensor(np.array([0, 3, 0, 1])) > 0)
    assert t.shape == (2,) and t.numpy().tolist() == [1, 3]


def test_layers_and_losses():
    model = nn.Sequential(
        nn.Conv1d(2, 4, 3, padding=1), nn.BatchNorm(4), nn.MultiheadAttention(6, 2), nn.Flatten()
    )

    def loss(model, x, labels):
        return nn.functional.cross_entropy(model(x), labels, label_smoothing=0.1)

    specs = fy.Spec((N, 2, 6)), fy.Spec([fy.Dim("labels", 9)], "int64")
    graph = fy.trace(loss, model, *specs, donate_argnums=0)
    weights = fy.trees.flatten(model)[0]
    for batch in (1, 5):
        given = numbers(batch, 2, 6).astype("f4"), np.arange(batch)
        fixed = fy.trace(loss, model, *given, donate_argnums=0)
        assert_same(interpret(graph, *weights, *given), interpret(fixed, *weights, *given))


def test_a_module_of_an_open_graph_holds_within_its_bounds():
    w = numbers(4, 4)
    module = nn.GraphModule(fy.trace(lambda x: (x @ w)[x[:, 0] > 0][:64], rows()))
    x = numbers(9, 4)
    wanted = (x @ w)[x[:, 0] > 0]
    assert_same(module(x).numpy(), wanted)
    graph = fy.trace(lambda x: module(x), rows(fy.Dim("batch", 100)))
    assert_same(run(graph, x), wanted)
    for call in (module, lambda x: run(graph, x)):
        with pytest.raises(SizeError, match="64"):
            call(numbers(65, 4))
