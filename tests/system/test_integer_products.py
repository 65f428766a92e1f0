"""Products of integers are exact at the extremes, in each processor's own instructions."""

import subprocess
import sys

import numpy as np
import pytest

import fusery as fy
from fusery import targets
from fusery.graph import Graph, Spec, ops
from fusery.graph import primitives as p
from tests.compiler.test_narrow_products import weight
from tests.compiling import artifact_of, narrow_stages
from tests.emulation import emulator
from tests.system.test_every_target import RUNNERS

RANDOM = np.random.default_rng(0)
COLUMNS, BLOCK = 37, 32
LOAD = """
import sys, fusery as fy
try:
    fy.load(sys.argv[1])
except fy.errors.TargetError as error:
    print(error)
"""


def extremes(lines, depth, dtype, bits=8):
    """The first line is all one end of the range, the second all the other, and the rest mixed."""
    low = np.iinfo(dtype).min >> 8 - bits
    high = low + 2**bits - 1
    values = RANDOM.choice([low, high, low + 1, 1], (lines + 1, depth), p=[0.4, 0.4, 0.1, 0.1])
    values[:2] = [[low], [high]] if low else [[high], [low]]
    return values[:lines].astype(dtype)


def product(form, rows, depth, left, right, bits):
    """A graph, its argument and its exact result."""
    a, b = extremes(rows, depth, left), extremes(COLUMNS, depth, right, bits).T.copy()
    x = ops.cast(p.Input("x", Spec(a.shape, left))(), "int32")
    w = ops.cast(ops.binary("shr", weight(b << 8 - bits), 8 - bits), "int32")
    exact = a.astype(np.float64), b.astype(np.float64)
    if form == "zero points":
        zeros = np.array([3], left), extremes(3, COLUMNS, right, bits)[2]
        x, w = (y - ops.cast(weight(zero), "int32") for y, zero in zip((x, w), zeros))
        exact = exact[0] - zeros[0], exact[1] - zeros[1]
    if form == "blocks":  # with scales at which no sum is rounded
        scales = RANDOM.choice(np.float32([0.5, 1]), (-(-depth // BLOCK), 1, COLUMNS))
        each = ops.broadcast_to(weight(scales), (len(scales), BLOCK, COLUMNS))
        each = ops.sliced(ops.reshape(each, (len(scales) * BLOCK, COLUMNS)), [slice(depth)])
        x, w = ops.cast(x, "float32"), ops.cast(w, "float32") * each
        exact = exact[0], exact[1] * np.repeat(scales[:, 0], BLOCK, 0)[:depth]
    return Graph([ops.matmul(x, w)]), a, exact[0] @ exact[1]


QUICK = [("plain", 13, 4099, "uint8", "int8", 8), ("blocks", 5, 77, "int8", "uint8", 4)]
MORE = [
    ("zero points", 1, 37, "int8", "uint8", 8),
    ("plain", 1, 65_001, "int8", "uint8", 8),  # -128 * 255 * depth only just fits
    ("plain", 3, 4099, "int8", "int8", 8),
    ("zero points", 13, 4099, "uint8", "uint8", 8),
    ("plain", 1, 4099, "int8", "uint8", 4),
    ("zero points", 13, 301, "uint8", "int8", 4),
    ("blocks", 1, 77, "int8", "int8", 4),
    ("blocks", 1, 77, "int8", "uint8", 8),
    ("blocks", 13, 225, "int8", "int8", 8),
]


@pytest.mark.parametrize(
    "case",
    [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in MORE)],
    ids=lambda case: "-".join(map(str, case)),
)
@pytest.mark.parametrize(
    "target",
    [pytest.param(x, marks=[pytest.mark.slow] * ("windows" in x)) for x in targets.CPU_TARGETS],
)
def test_exact_wherever_it_can_run_and_built_elsewhere(target, case):
    graph, x, exact = product(*case)
    [(left, bits)] = narrow_stages(graph, target)
    assert (left.endswith("int8"), bits) == (True, case[-1])
    if target in RUNNERS:
        np.testing.assert_array_equal(*RUNNERS[target](graph, [x]), exact)
    else:
        assert artifact_of(graph, target=target).manifest.target == target


@pytest.mark.slow
def test_python_on_a_processor_without_the_instructions_gets_an_error(tmp_path):
    graph, _, _ = product(*QUICK[1])
    fy.Client().compile(graph, ["x86-64-v3-vnni"]).save(tmp_path / "model.fsy")
    command = [*emulator("x86-64-v3"), sys.executable, "-c", LOAD, tmp_path / "model.fsy"]
    # The client reads the real processor's features, and the library those that qemu gives it.
    printed = subprocess.check_output(command, text=True)
    assert ("processor" if "x86-64-v3-vnni" in targets.runnable() else "cannot run") in printed
