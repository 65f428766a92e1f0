"""Products in AMX, whose instructions few processors have and qemu lacks. A double plays them."""

import ctypes
import threading
from collections import defaultdict

import numpy as np
import pytest

import fusery as fy
from fusery import runtime, targets
from fusery.graph import Graph, Spec, ops
from fusery.graph import primitives as p
from fusery.graph.interpreter import interpret
from fusery.options import Options
from fusery_compiler import driver
from fusery_compiler.backends.cpu.amx import MatrixUnit
from fusery_compiler.ir.emitter import names, types
from tests.compiler.test_narrow_products import extremes, weight
from tests.compiling import check_results, plan_of

INSTRUCTIONS = ["ldtilecfg", "tilerelease", "tilezero", "tileloadd64", "tilestored64", "tdpbusd"]


def bytes_at(address, count):
    return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(address))


class Registers:
    """What a processor would fault on is an exception here."""

    tiles = None

    def ldtilecfg(self, address, *_):
        config = bytes_at(address, 64)
        widths, heights = config[16:48].view(np.uint16), config[48:]
        assert config[0] == 1 and not (config[1:16].any() or widths[8:].any() or heights[8:].any())
        assert all(0 < h <= 16 and 0 < w <= 64 and w % 4 == 0 for h, w in zip(heights[:8], widths))
        self.tiles = [np.zeros(shape, np.uint8) for shape in zip(heights[:8], widths)]

    def tilerelease(self, *_):
        self.tiles = None

    def tilezero(self, register, *_):
        self.tiles[register][:] = 0

    def tileloadd64(self, register, address, stride):
        for i, row in enumerate(self.tiles[register]):
            row[:] = bytes_at(address + i * stride, len(row))

    def tilestored64(self, register, address, stride):
        for i, row in enumerate(self.tiles[register]):
            bytes_at(address + i * stride, len(row))[:] = row

    def tdpbusd(self, total, a, b):
        a, b = self.tiles[a].astype(np.int32), self.tiles[b].view(np.int8)
        sums = self.tiles[total].view(np.int32)
        product = a @ b.reshape(len(b), -1, 4).swapaxes(1, 2).reshape(4 * len(b), -1)
        assert product.shape == sums.shape
        sums += product


@pytest.fixture
def compiled(monkeypatch):
    """Builds a graph for this machine as if it had AMX, with calls for the instructions."""
    by_thread, played, target = defaultdict(Registers), set(), targets.host()

    @ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
    def play(number, *operands):
        try:
            getattr(by_thread[threading.get_ident()], INSTRUCTIONS[number])(*operands)
            played.add(INSTRUCTIONS[number])
        except Exception as error:  # ctypes would only print it
            played.add(error)

    def call(unit, name, *operands):
        emit, numbers = unit.emit, (INSTRUCTIONS.index(name), *operands, 0, 0, 0)[:4]
        values = [emit.constant(x, "i64") if isinstance(x, int) else x for x in numbers]
        address = emit.constant(ctypes.cast(play, ctypes.c_void_p).value, "i64")
        function = emit.convert("llvm.inttoptr", address, "!llvm.ptr")
        emit.line(f"llvm.call {function}({names(values)}) : !llvm.ptr, ({types(values)}) -> ()")

    def build(graph):
        with monkeypatch.context() as patch:
            patch.setitem(targets.CPU_FEATURES, target, targets.CPU_FEATURES[target] | {"amx-int8"})
            patch.setattr(MatrixUnit, "_call", call)
            plan = plan_of(graph, target=target)
            code = {k: driver.compile_kernel(x, target, Options()) for k, x in plan.kernels.items()}
        return runtime.load(driver.link(plan, code, target), graph.binding, graph.weights)

    yield build
    assert played <= set(INSTRUCTIONS) and "tilestored64" in played


def integers(x):
    return ops.cast(x, "int32")


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (fy.Dim("rows", 200, min=0), 80, 37),
        slow(fy.Dim("rows", 5), 64, 64),
        slow(4, 16, 16),
        slow(17, 4101, 128),
        slow(113, 147, 200),
    ],
    ids=str,
)
def test_products_are_exact(compiled, rows, depth, columns):
    b = extremes((depth, columns), "int8")
    x = p.Input("x", Spec((rows, depth), "uint8"))()
    program = compiled(Graph([ops.matmul(integers(x), integers(weight(b)))]))
    is_open = isinstance(rows, fy.Dim)
    for count in {*range(rows.min, 4), 16, 17, 49, 97, rows.max} if is_open else [rows]:
        if count <= fy.sizes.largest(rows):
            a = extremes((count + 1, depth), "uint8")[:count]
            np.testing.assert_array_equal(program(a), a.astype(int) @ b)


@pytest.mark.parametrize(
    ("side", "channels", "window", "stride"),
    [(7, 32, 3, 1), slow(15, 16, 3, 2), slow(14, 64, 1, 1), slow(20, 3, 7, 2)],
)
def test_convolutions_are_exact(compiled, side, channels, window, stride):
    image = extremes((2, channels, side, side), "uint8")
    filters = integers(weight(extremes((48, channels, window, window), "int8")))
    x = integers(p.Input("x", Spec(image.shape, image.dtype))())
    ones, padding = (1, 1), (window // 2,) * 2
    graph = Graph([p.Conv((stride, stride), ones, padding, padding, ones)(x, filters)])
    check_results([compiled(graph)(image)], interpret(graph, image))
