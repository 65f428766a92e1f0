"""Plain calls, sets of shapes, profiles and memory, with open sizes."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fusery as fy
from fusery import runtime
from fusery.errors import ArgumentError, OutOfMemoryError, PaddingWarning, SizeError
from fusery.graph import ops
from fusery.graph.primitives import Input
from tests.compiling import artifact_of, plan_of, program_of

n = fy.Dim("n", 4096)


def graph_of(function, *shapes, **how):
    inputs = [Input(name, fy.Spec(shape))() for name, shape in zip("xyz", shapes)]
    return fy.Graph([function(*inputs)], inputs, **how)


def doubling(*shape):
    return graph_of(lambda x: x * 2, shape)


def load_together(graphs, pad=None):
    return runtime.load_shapes([(artifact_of(g), g.binding) for g in graphs], None, pad)


@pytest.fixture(scope="module")
def double():
    return program_of(doubling(n, 4))


def rows(count):
    return np.arange(count * 4, dtype="f4").reshape(count, 4)


def test_arguments_need_not_be_dense_arrays(double):
    import torch

    x = rows(6)
    for given in (x[::2], np.asfortranarray(x), x.astype(">f4"), x.tolist(), torch.tensor(x)):
        np.testing.assert_array_equal(double(given), 2 * np.asarray(given))
    with pytest.raises(ArgumentError, match=r"expected f32\[n,4\], not f32\[6,3\]"):
        double(x[:, :3])


def test_threads_call_with_sizes_of_their_own(double):
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda count: double(rows(count)), range(1, 1500, 7))
    assert all(np.array_equal(y, 2 * rows(len(y))) for y in results)


def test_a_donated_argument_is_updated():
    x = Input("x", fy.Spec((n, 4)))()
    run, given = program_of(fy.Graph([x * 2], donated={0: x})), rows(6)
    assert run(given) is given
    run(given[::2])
    np.testing.assert_array_equal(given, rows(6) * np.tile([[4], [2]], (3, 1)))


def test_outputs_of_nearby_sizes_share_a_block(double):
    assert len({double(rows(count)).ctypes.data for count in range(2600, 3000, 10)}) == 1


def test_a_broken_condition_names_its_axes_and_the_way_out():
    specs = fy.Spec(n), fy.Spec(fy.Dim("m", 9))
    run = program_of(fy.trace(lambda x, y, at: x + y + np.ones(20)[at : at + len(x)], *specs, 0))
    one, four = np.ones(1, "f4"), np.ones(4, "f4")
    with pytest.raises(SizeError, match=r"(?s)n is 1 \(by axis 0 of 'x'\).*does not broadcast"):
        run(one, four, 0)
    with pytest.raises(SizeError, match=r"(?s)at \+ n <= 20, .* at \+ n is 22.*lie in its array"):
        run(four, four, 18)


def test_an_error_names_the_axis_and_the_bound():
    run = program_of(graph_of(lambda x, y: x * 2, (n,), (n + fy.Dim("past", 8),)))
    wanted = r"past is 9, by axis 0 of 'y' \(past \+ n = 11\), .* takes 1 to 8"
    with pytest.raises(SizeError, match=wanted):
        run(np.ones(2, "f4"), np.ones(11, "f4"))


def test_a_profile_makes_up_sizes_that_fit_together():
    run = program_of(graph_of(lambda x, y: x + y, (n,), (fy.Dim("m", 100),)))
    assert run.profile().seconds > 0 and run.profile(*np.ones((2, 3), "f4")).seconds > 0


def outer_products(x):
    pairs = ops.reshape(x, (x.shape[0], 1)) * x
    return ops.reduce("add", ops.matmul(pairs, pairs), [1])


def test_resident_memory_follows_the_sizes_that_were_used():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    run = program_of(graph_of(outer_products, (fy.Dim("n", 2**18),)))
    assert run.manifest.memory.arena > 2**38
    before = resident()
    assert run(np.ones(300, "f4")).tolist() == [300 * 300] * 300
    assert resident() - before < 32 << 20
    with pytest.raises(OutOfMemoryError, match="a call of these sizes needs"):
        run(np.ones(2**18, "f4"))


def test_bounds_that_nothing_can_address_are_refused_by_the_planner():
    with pytest.raises(OutOfMemoryError, match=r"lower the max of n \(now 1,073,741,824\)"):
        plan_of(graph_of(outer_products, (fy.Dim("n", 2**30),)))


def test_a_set_prefers_exact_shapes_and_then_the_tightest_bounds():
    run = load_together([doubling(n, 4), doubling(3, 4), doubling(fy.Dim("n", 8), 4)], {"x": 0})
    for count, index in ((3, 1), (2, 2), (9, 0)):
        assert run._choose([rows(count)])[0] is run.programs[index]
        np.testing.assert_array_equal(run(rows(count)), 2 * rows(count))
    with pytest.raises(SizeError, match="takes 1 to 4096"):
        run(rows(5000))
    with pytest.raises(ArgumentError, match="no shape was built"):
        run(np.ones((3, 5), "f4"))


@pytest.mark.parametrize(
    ("function", "changes"),
    [
        (lambda x, mask: x + ops.reduce("add", x), False),
        (lambda x, mask: x + ops.reduce("add", (x + 1) * mask) / ops.reduce("add", mask), False),
        (lambda x, mask: x + ops.mean(x), True),
        (lambda x, mask: x + ops.reduce("max", x), True),
        (lambda x, mask: ops.flip(x, [0]), True),
    ],
)
def test_padding_warns_where_it_changes_results(function, changes):
    graphs = [graph_of(function, (size,), (size,)) for size in (4, 8)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load_together(graphs, {"x": 0, "y": 0})
    assert [each.category for each in caught] == [PaddingWarning] * changes
    assert all("fy.Dim" in str(each.message) for each in caught)
