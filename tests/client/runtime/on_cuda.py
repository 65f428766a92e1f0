"""CUDA programs called from Python. test_gpus.py runs this on the double, and on hardware."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

import fusery as fy
from fusery import runtime
from fusery.errors import ArgumentError, OutOfRangeError, SizeError
from fusery.graph import Graph, ops
from fusery.graph import primitives as p
from fusery.graph.spec import BFLOAT16
from fusery.runtime import DeviceArray, cuda
from tests import gpus
from tests.compiling import artifact_of, program_of

RNG = np.random.default_rng(0)
W, X = (RNG.standard_normal((8, 8)).astype("float32") for _ in range(2))


def network(x):
    return np.tanh(x @ W) @ W


def load(function, *arguments, donated=False, place=None):
    graph = fy.trace(function, *arguments)
    graph = graph.replace(donated={0: graph.inputs[0]}) if donated else graph
    return program_of(graph, target=gpus.real_cuda(), place=place)


@cache
def shared_network():
    return load(network, X)


def uploaded(array, offset=0):
    block = cuda.Block(array.nbytes + offset)
    cuda.copy(block.address + offset, array.ctypes.data, array.nbytes)
    return DeviceArray(block.address + offset, fy.Spec(array.shape, array.dtype), block)


def by_interface(array, **changes):
    interface = array.__cuda_array_interface__ | changes
    return SimpleNamespace(__cuda_array_interface__=interface, owner=array)


def by_dlpack(array):
    return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, atol=1e-4)


def test_host_arrays_give_host_arrays():
    result = shared_network()(X)
    assert type(result) is np.ndarray
    assert_close(result, network(X))


@pytest.mark.parametrize("offset", [0, 4])
@pytest.mark.parametrize("protocol", [lambda array: array, by_interface, by_dlpack])
def test_device_arrays_give_device_arrays(protocol, offset):
    run = shared_network()
    first = run(protocol(uploaded(X, offset)))
    second = run(protocol(first))
    assert isinstance(second, DeviceArray)
    assert_close(first, network(X))
    assert_close(second, network(network(X)))


@pytest.mark.parametrize("protocol", [by_interface, by_dlpack])
def test_bfloat16_survives_both_protocols(protocol):
    x = X.astype(BFLOAT16)
    assert (load(lambda x: x + x, x)(protocol(uploaded(x))).numpy() == x + x).all()


def test_some_arguments_may_stay_on_the_host():
    assert_close(load(lambda x, y, z: x * y + z, X, X, 0.5)(uploaded(X), X.T, 0.5), X * X.T + 0.5)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: uploaded(X[:4]), r"expected f32\[8,8\], not f32\[4,8\]"),
        (lambda: by_interface(uploaded(X), typestr="<i4"), r"not i32\[8,8\]"),
        (lambda: by_interface(uploaded(X), strides=(4, 32)), "must be contiguous"),
        (lambda: by_interface(uploaded(X), typestr="<U2"), "cannot use this"),
    ],
)
def test_a_wrong_device_array_is_refused(value, message):
    with pytest.raises(ArgumentError, match=message):
        shared_network()(value())


@pytest.mark.parametrize("where", [np.copy, uploaded, lambda x: uploaded(x, 4)])
def test_a_donated_array_is_updated_in_place_unless_an_index_is_bad(where):
    good, bad = np.arange(8)[::-1].copy(), np.full(8, 8)
    run, x = load(lambda x, i: x + x[i], X, good, donated=True), where(X)
    with pytest.raises(OutOfRangeError, match="index 8"):
        run(x, bad)
    assert_close(x, X)
    assert run(x, good) is x
    assert_close(x, X + X[good])


def test_an_argument_that_is_returned_is_copied_on_the_gpu():
    x = uploaded(X)
    same, negated = load(lambda x: (x, -x), X)(x)
    assert same.address != x.address
    assert_close(same, X)
    assert_close(negated, -X)


def test_a_donated_device_array_must_be_writeable_and_apart():
    run, x = load(lambda x, y: x + y.T, X, X, donated=True), uploaded(X)
    with pytest.raises(ArgumentError, match="shares memory"):
        run(x, x)
    with pytest.raises(ArgumentError, match="read-only"):
        run(by_interface(x, data=(x.address, True)), X)


def test_a_mixed_program_copies_device_arrays():
    assert_close(load(network, X, place={"tanh": "cpu"})(uploaded(X)), network(X))


def test_several_shapes_pick_by_a_device_array():
    graphs = [fy.trace(network, x) for x in (X, X[:4])]
    parts = [(artifact_of(graph, target=gpus.real_cuda()), graph.binding) for graph in graphs]
    assert_close(runtime.load_shapes(parts, graphs[0].weights)(uploaded(X[:4])), network(X[:4]))


ROWS = fy.Spec((fy.Dim("rows", 8, min=0), 8))


def load_open(function, *specs, donated=False, place=None):
    inputs = [p.Input(f"x{i}", spec)() for i, spec in enumerate(specs)]
    graph = Graph(function(*inputs), inputs, donated={0: inputs[0]} if donated else {})
    return program_of(graph, target=gpus.real_cuda(), place=place)


def open_network(x):
    return ops.matmul(ops.unary("tanh", ops.matmul(x, ops.constant(W))), ops.constant(W))


def test_device_arrays_of_open_sizes_go_in_and_come_out_at_their_own():
    run = load_open(open_network, ROWS)
    for rows, protocol, offset in ((8, by_dlpack, 0), (3, by_interface, 4), (0, by_interface, 0)):
        result = run(protocol(uploaded(X[:rows], offset)))
        assert isinstance(result, DeviceArray) and result.shape == (rows, 8)
        assert_close(result, network(X[:rows]))
    with pytest.raises(SizeError, match="rows is 16, by axis 0 of 'x0'"):
        run(uploaded(np.vstack([X, X])))
    with pytest.raises(ArgumentError, match=r"expected f32\[rows,8\], not f32\[16,4\]"):
        run(uploaded(X.reshape(16, 4)))


def test_a_size_may_come_from_a_device_array():
    def first_rows(x, count):
        return -p.Slice((0, 0), (ops.define_size(count, 6), 8), (1, 1))(x)

    run = load_open(first_rows, ROWS, fy.Spec((), "int64"))
    for count in (6, 0, 2):
        result = run(uploaded(X), uploaded(np.array(count)))
        assert isinstance(result, DeviceArray) and result.shape == (count, 8)
        assert_close(result, -X[:count])
    with pytest.raises(SizeError, match="is 7, by the data"):
        run(uploaded(X), 7)
    with pytest.raises(SizeError, match="but rows is 2"):
        run(uploaded(X[:2]), 3)


def test_a_donated_device_array_of_an_open_size_may_lie_next_to_another():
    run, both = load_open(lambda x, y: x + y, ROWS, ROWS, donated=True), uploaded(X)
    x, y = (DeviceArray(both.address + at, fy.Spec((4, 8)), both) for at in (0, X.nbytes // 2))
    assert run(x, y) is x
    assert_close(both, np.vstack([X[:4] + X[4:], X[4:]]))


def test_a_mixed_program_copies_device_arrays_of_open_sizes():
    run = load_open(open_network, ROWS, place={"tanh": "cpu"})
    assert_close(run(uploaded(X[:5])), network(X[:5]))


def test_threads_may_call_at_once():
    inputs = [X * scale for scale in range(24)]
    with ThreadPoolExecutor(4) as threads:
        for x, result in zip(inputs, threads.map(shared_network(), inputs)):
            assert_close(result, network(x))


def test_a_profile_times_kernels_and_transfers():
    labels = " ".join(row.label for row in shared_network().profile(X))
    assert "matmul" in labels and "to the GPU" in labels
    assert_close(shared_network()(X), network(X))


def test_a_forked_child_is_told_that_it_cannot_use_the_gpu():
    run = shared_network()
    if not (child := os.fork()):
        try:
            run(X)
        except fy.FuseryError as error:
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
