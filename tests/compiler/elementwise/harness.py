"""Elementwise kernels alone, at a chosen vector shape and on a chosen CPU, with no planner."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from mlir import ir
from mlir.dialects.transform import interpreter
from mlir.passmanager import PassManager

from fusery import targets
from fusery.graph.spec import Spec, as_dtype
from fusery_compiler.backends import elementwise
from fusery_compiler.ir.emitter import Emitter, declared, typed
from fusery_compiler.llvm import Linked, emit_object
from fusery_compiler.machines import machine

# With and without FMA, F16C and AVX-512, as far as this machine goes.
RUNNABLE = [target for target in targets.runnable() if target not in targets.EXTENDED]
HOST = targets.host()
VECTORIZE = """
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %ops = transform.structured.match ops{["linalg.generic"]} in %root
        : (!transform.any_op) -> !transform.any_op
    transform.structured.vectorize %ops : !transform.any_op
    transform.yield
  }
}"""
TO_LLVM = """func.func(convert-vector-to-scf{full-unroll=true}), expand-strided-metadata,
    lower-affine, convert-vector-to-llvm, convert-scf-to-cf, convert-math-to-llvm,
    finalize-memref-to-llvm, convert-func-to-llvm{use-bare-ptr-memref-call-conv=true},
    convert-arith-to-llvm, convert-cf-to-llvm, convert-ub-to-llvm, reconcile-unrealized-casts"""


@dataclass(frozen=True)
class Case:
    """A primitive on operands of some dtypes. An operand given as a NumPy scalar is a literal."""

    op: Callable
    operands: tuple

    @property
    def dtypes(self):
        return [x.dtype if isinstance(x, np.generic) else as_dtype(x) for x in self.operands]

    @property
    def inputs(self):
        return [as_dtype(x) for x in self.operands if not isinstance(x, np.generic)]

    @property
    def result(self):
        return self.op.infer(*(Spec((), dtype) for dtype in self.dtypes)).dtype

    def expected(self, *arrays):
        given = iter(arrays)
        operands = [
            np.full(arrays[0].shape, x) if isinstance(x, np.generic) else next(given)
            for x in self.operands
        ]
        with np.errstate(all="ignore"):
            return self.op.evaluate(*operands)

    def __str__(self):
        return f"{self.op} on {', '.join(map(str, self.operands))}"


def write_body(emit, case, raw):
    given = iter(raw)
    values = [
        elementwise.literal(emit, x, dtype)
        if isinstance(x, np.generic)
        else elementwise.from_storage(emit, next(given), dtype)
        for x, dtype in zip(case.operands, case.dtypes)
    ]
    result = elementwise.apply(emit, case.op, values, case.dtypes)
    return elementwise.to_storage(emit, result, case.result)


def write_kernel(emit, name, case, shape):
    """`void name(inputs..., output, count)`, which works on `count` tiles of this shape."""
    elements = [elementwise.storage_type(dtype) for dtype in (*case.inputs, case.result)]
    tile = "".join(f"{size}x" for size in shape)
    buffers = [emit.fresh(f"memref<{2**24}x{tile}{element}>") for element in elements]
    count = emit.fresh("index")
    strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
    axes = ", ".join(f"d{i}" for i in range(len(shape)))
    maps = ", ".join([f"affine_map<({axes}) -> ({axes})>"] * len(buffers))
    iterators = ", ".join(['"parallel"'] * len(shape))
    with emit.region(f"func.func @{name}({declared([*buffers, count])})"):
        with emit.loop(0, count) as i:
            tiles = []
            for buffer, element in zip(buffers, elements):
                view = f"memref<{tile}{element}, strided<{strides}, offset: ?>>"
                window = f"[{i}{', 0' * len(shape)}] {[1, *shape]} {[1] * (len(shape) + 1)}"
                text = f"memref.subview {buffer}{window} : {buffer.type} to {view}"
                tiles.append(emit.value(text, view))
            traits = f"{{indexing_maps = [{maps}], iterator_types = [{iterators}]}}"
            operands = f"ins({typed(tiles[:-1])}) outs({typed(tiles[-1:])})"
            with emit.region(f"linalg.generic {traits} {operands}"):
                raw = [emit.fresh(element) for element in elements]
                emit.line(f"^body({declared(raw)}):")
                emit.line(f"linalg.yield {typed([write_body(emit, case, raw)])}")
        emit.line("return")


def object_of(text, target, vectorize=False, observe=None):
    cpu = machine(target)
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        module = ir.Module.parse(text)
        if vectorize:
            script = ir.Module.parse(VECTORIZE)
            interpreter.apply_named_sequence(module, script.body.operations[0], script)
        run_passes(module, "convert-linalg-to-loops, fold-memref-alias-ops, canonicalize, cse")
        elementwise.expand(module, fma=cpu.fma, features=cpu.features)
        run_passes(module, TO_LLVM)
        return emit_object(module, cpu, observe)


def run_passes(module, pipeline):
    PassManager.parse(f"builtin.module({pipeline})").run(module.operation)


def object_of_cases(cases, target, shape, observe=None):
    """`shape` is that of the vectors, or None for scalar code."""
    emit = Emitter()
    for i, case in enumerate(cases):
        write_kernel(emit, f"kernel{i}", case, shape or ())
    return object_of(str(emit), target, shape is not None, observe)


class Loaded(Linked):
    def call(self, name, *arguments):
        words = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments]
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(words))
        signature(self.address(name))(*words)


def compile_cases(cases, target=HOST, shape=(8,)):
    """For each case, a function from flat arrays to a flat array."""
    loaded = Loaded([object_of_cases(cases, target, shape)])
    lanes = math.prod(shape or ())

    def function(name, case):
        def run(*arrays):
            size = arrays[0].size
            count = -(-size // lanes)
            assert [x.dtype for x in arrays] == case.inputs
            padded = [np.resize(x, count * lanes) for x in arrays]
            output = np.empty(count * lanes, case.result)
            loaded.call(name, *padded, output, count)
            return output[:size]

        return run

    return [function(f"kernel{i}", case) for i, case in enumerate(cases)]
