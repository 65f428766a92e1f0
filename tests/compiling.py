"""Compile and run graphs in this process, with no service in between."""

from functools import cache

import numpy as np

from fusery import runtime, targets
from fusery.graph.interpreter import interpret
from fusery.options import Options
from fusery_compiler import driver
from fusery_compiler.driver import link
from fusery_compiler.ir import dialect
from fusery_compiler.ir.procedure_text import is_procedure

# The others differ from these only in how they multiply bytes, or in their operating system.
BASE_TARGETS = [t for t in targets.CPU_TARGETS if t not in (*targets.EXTENDED, "x86-64-v3-windows")]

compile_kernel = cache(driver.compile_kernel)


def plan_of(graph, options=None, target="host", place=None):
    return driver.plan_graph(graph, targets.resolve(target), Options.of(options), place=place)


def stages_of(graph, target="host"):
    """Those of all its kernels, at load too. A procedure has none."""
    sources = plan_of(graph, target=target).kernels.values()
    return [s for text in sources if not is_procedure(text) for s in dialect.read(text).stages]


def narrow_stages(graph, target="host"):
    """For each narrow product, the dtype of its left operand and the bits of its right one."""
    return [(s.reads[0].buffer.dtype.name, s.bits) for s in stages_of(graph, target) if s.bits]


def artifact_of(graph, options=None, target="host", place=None):
    target, options = targets.resolve(target), Options.of(options)
    plan = plan_of(graph, options, target, place)
    kernels = {key: compile_kernel(text, target, options) for key, text in plan.kernels.items()}
    return link(plan, kernels, target)


def program_of(graph, options=None, target="host", place=None):
    return runtime.load(artifact_of(graph, options, target, place), graph.binding, graph.weights)


def run_compiled(graph, *args, options=None, target="host", place=None):
    """The graph's outputs as a flat list."""
    result = program_of(graph, options, target, place).flat(*args)
    return [result] if len(graph.outputs) == 1 else list(result)


def check_compiled(graph, *args, tolerance=1e-5, **how):
    check_results(run_compiled(graph, *args, **how), interpret(graph, *args), tolerance)


def check_results(results, expected, tolerance=1e-5):
    """Compare floats relative to the largest value, and all else exactly."""
    for index, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"output {index}"
        if theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs, err_msg=f"output {index}")
        else:
            wide = np.complex128 if theirs.dtype.kind == "c" else np.float64
            ours, theirs = ours.astype(wide), theirs.astype(wide)
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(
                ours, theirs, 0, tolerance * scale, err_msg=f"output {index}"
            )
