"""Ctrl-C, and any other signal whose handler raises, stops a call."""

import os
import signal
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from fusery.graph import Graph, Spec, control, ops
from fusery.graph import primitives as p
from fusery.sizes import Dim
from tests.compiling import artifact_of, program_of
from tests.guarded_calls import guarded_call

N = p.Input("n", control.COUNT)()
MANY = 10**12


def products():
    x = ops.full((32, 32), 1, "float32")
    return Graph(control.loop(lambda _, y: (True, ops.matmul(y, y) / 32), [x], N))


def counting():
    return Graph(control.loop(lambda i, y: (True, y * 3 + i), [ops.constant(0)], N))


@contextmanager
def signalled(handler=signal.default_int_handler):
    timer = threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT])
    before, start = signal.signal(signal.SIGINT, handler), time.monotonic()
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)
    assert time.monotonic() - start < 5  # a tenth of a second, on a machine that is not busy


@pytest.mark.parametrize(("make", "expected"), [(products, np.ones((32, 32))), (counting, 5)])
def test_a_loop_stops_and_runs_again(make, expected):
    program = program_of(make())
    with signalled():
        program(np.array(MANY))
    np.testing.assert_array_equal(program(np.array(3)), expected)


def test_one_long_kernel_stops_and_runs_again():
    x = p.Input("x", Spec((Dim("n", 400_000),)))()
    pairs = ops.reshape(x, (*x.shape, 1)) - x
    nearest = ops.reduce("min", ops.unary("abs", pairs), [1])
    program = program_of(Graph([nearest]))
    with signalled():
        program(np.ones(400_000, "float32"))
    assert not program(np.ones(9, "float32")).any()


def test_a_kernel_of_minutes_has_tasks_of_moments():
    x = p.Input("x", Spec((10**6,)))()
    graph = Graph([ops.reduce("max", ops.reshape(x, (*x.shape, 1)) * x, [1])])
    assert max(kernel.tasks for kernel in artifact_of(graph).manifest.kernels) > 10**12 / 2**28


def test_a_call_through_the_c_abi_says_that_it_was_stopped():
    program = program_of(products())
    with signalled():
        status, _ = guarded_call(program, [], [np.array(MANY)])
        program._callee.failure({})(status, 0, 0)


def test_a_handler_that_does_not_raise_runs_during_the_call():
    seen = []

    def handler(*_):
        seen.append(True)
        if len(seen) == 2:
            raise KeyboardInterrupt
        threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT]).start()

    program = program_of(products())
    with signalled(handler):
        program(np.array(MANY))
    assert len(seen) == 2


def test_a_call_that_has_begun_to_update_its_arguments_gets_a_moment_to_finish():
    x = p.Input("x", Spec((32, 32)))()
    steps = control.loop(lambda _, y: (True, ops.matmul(y, y) / 32), [x], N)
    program = program_of(Graph(steps, [N, x], donated={0: x}))
    handled = []

    def handler(*_):
        handled.append(time.monotonic())
        raise KeyboardInterrupt

    with signalled(handler):
        program(np.array(MANY), np.ones((32, 32), "float32"))
    assert time.monotonic() - handled[0] > 0.4
