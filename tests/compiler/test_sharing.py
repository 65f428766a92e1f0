"""The tasks that `explain` reports, and that plans have enough of them for many cores."""

import numpy as np
import pytest

import fusery as fy
from benchmarks.engines import on_fusery
from benchmarks.programs import with_numpy
from benchmarks.workloads import HEADLINE, Model
from fusery.options import Options
from fusery_compiler import driver
from fusery_compiler.explain import describe_threads
from fusery_compiler.ir.sharing import Sharing

TARGET = "x86-64-v3"


def only_kernel(function, *shapes):
    graph = fy.trace(function, *(fy.Spec(shape, "float32") for shape in shapes))
    [source] = driver.plan_graph(graph, TARGET, Options()).kernels.values()
    return source


def sharing_of(source, **choices):
    return driver.backend_of(TARGET, "cpu").sharing(source, Options(), choices)


def test_a_job_waits_for_its_last_task():
    sharing = Sharing(((4,), (1, 1, 1)))
    assert (sharing.tasks, sharing.work, sharing.serial_work) == (3, 7, 4)
    assert sharing.occupied([1, 1]) == 2 * (4 + 2)
    assert sharing.occupied([1, 1, 0.25]) == 2.25 * (4 + 4)


@pytest.mark.parametrize(
    ("function", "shapes"), [(np.tanh, [(300, 1001)]), (with_numpy.attention, [(3, 64, 16)] * 3)]
)
def test_the_tasks_are_those_of_the_compiled_kernel(function, shapes):
    source = only_kernel(function, *shapes)
    assert sharing_of(source).tasks == driver.compile_kernel(source, TARGET, Options()).tasks > 1


def test_blocks_at_the_edges_have_less_work():
    source = only_kernel(np.add, (500, 700), (700,))
    sharing = sharing_of(source, block_0=300, block_1=400)
    points = [300 * 400, 300 * 300, 200 * 400, 200 * 300]
    np.testing.assert_allclose(sharing.jobs[0], np.multiply(points, sharing.work / (500 * 700)))


def test_open_sizes_count_at_their_typical_values():
    typical, fixed = (only_kernel(np.tanh, (rows, 4096)) for rows in (fy.Dim("n", max=512), 64))
    assert sharing_of(typical).work == pytest.approx(sharing_of(fixed).work)
    assert sharing_of(typical).tasks > 16


def test_a_light_loop_is_serial_unless_its_steps_are_wide():
    def iterate(x):
        for _ in range(1000):
            x = x * x[::-1] + 1
        return x

    def serial_share(size):
        graph = fy.trace(iterate, fy.Spec(size, "float32"))
        return threads_of(graph, TARGET)["call"]["serial"]

    assert serial_share(16) == pytest.approx(1) and serial_share(500_000) < 0.01


def threads_of(graph, target):
    plan = driver.plan_graph(graph, target, Options())
    return describe_threads(plan, target, Options(), {name: {} for name in plan.kernels})


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4", "aarch64"])
@pytest.mark.parametrize(
    "workload",
    [
        pytest.param(each, id=each.name, marks=[pytest.mark.slow] * isinstance(each, Model))
        for each in HEADLINE
    ],
)
def test_the_headline_programs_keep_16_cores_busy(workload, target):
    call = threads_of(on_fusery.graph_of(workload), target)["call"]
    assert call["serial"] < 0.005
    assert call["busy_on_16"] > 0.6 and call["busy_on_mixed"] > 0.6
