"""The planner does as a back end answers, and a build runs only the back ends that it uses."""

import sys
from dataclasses import replace

import numpy as np
import pytest

import fusery as fy
from fusery import targets
from fusery.options import Options
from fusery_compiler import driver
from fusery_compiler.backends.cpu.backend import CpuBackend
from fusery_compiler.ir import dialect, reference
from fusery_compiler.ir.layout import Layout
from fusery_compiler.machines import machine
from tests.compiling import check_compiled, plan_of

A, B = (np.sin(np.arange(24 * n, dtype="float32")).reshape(24, n) for n in (9, 37))


def layer():
    return fy.trace(lambda a, b: np.tanh(a.T @ b), fy.Spec(A.shape), fy.Spec(B.shape))


def kernels_of(graph):
    return [dialect.read(source) for source in plan_of(graph).kernels.values()]


@pytest.fixture
def contrary(monkeypatch):
    """A back end that packs every b, two vectors at a time, and fuses nothing."""

    class Contrary(CpuBackend):
        def arrange(self, product):
            how = super().arrange(product)
            return replace(how, product=product, panel=width, packing="before")

        def refusal(self, old, new, joined):
            return "it would rather not"

    width = machine("host").vector_bytes // 2
    monkeypatch.setitem(driver.BACKENDS, "cpu", lambda target: Contrary(machine(target)))
    return width


def test_the_planner_follows_a_new_back_end(contrary):
    kernels = kernels_of(layer())
    assert {len(kernel.stages) for kernel in kernels} == {1}
    layouts = [kernel.stages[0].layout for kernel in kernels if kernel.stages[0].kind == "matmul"]
    assert layouts == [Layout(contrary, 24, np.dtype("float32"))]
    check_compiled(layer(), A, B)


def test_the_reference_reads_a_packed_operand_by_its_layout(contrary):
    [kernel] = [each for each in kernels_of(layer()) if each.stages[0].kind == "matmul"]
    [stage] = kernel.stages
    a, b = stage.factors
    padded = np.pad(B, [(0, 0), (0, -37 % contrary)])
    panels = padded.reshape(24, -1, contrary).transpose(1, 0, 2)
    assert panels.size == stage.layout.size(37) == b.buffer.size
    operands = {a.buffer: A.ravel(), b.buffer: panels.ravel()}
    operands[stage.target.buffer] = np.zeros(9 * 37, "float32")
    result = reference.evaluate(kernel, operands)[stage.target.buffer]
    np.testing.assert_allclose(result.reshape(9, 37), A.T @ B, atol=1e-4)


def test_a_cpu_build_runs_no_gpu_code():
    graph, target, modules = layer(), targets.host(), set()
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals.get("__name__", "")))
    try:
        plan = driver.plan_graph(graph, target, Options())
        code = {
            k: driver.compile_kernel(text, target, Options()) for k, text in plan.kernels.items()
        }
        driver.link(plan, code, target)
    finally:
        sys.setprofile(None)
    assert "fusery_compiler.backends.cpu.backend" in modules
    assert not [name for name in modules if name.startswith("fusery_compiler.backends.gpu")]
