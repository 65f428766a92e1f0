"""Compile one kernel for a GPU."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from importlib import resources
from typing import Any

from mlir import ir

from fusery import targets
from fusery.options import Options
from fusery_compiler.backends import elementwise
from fusery_compiler.backends.gpu import languages, nvrtc
from fusery_compiler.backends.gpu.hardware import THREADS, VECTOR_BYTES, Gpu, gpu
from fusery_compiler.backends.gpu.printer import print_kernel
from fusery_compiler.backends.gpu.products import Products
from fusery_compiler.backends.gpu.rowwise import RowWise
from fusery_compiler.backends.gpu.thread import FlatArray, Thread, memref_type
from fusery_compiler.ir import dialect
from fusery_compiler.ir.context import operations
from fusery_compiler.ir.dialect import symbol_of
from fusery_compiler.ir.emitter import Emitter, declared
from fusery_compiler.ir.kernel import Kernel
from fusery_compiler.ir.plan import CompiledKernel
from fusery_compiler.transform import Script, apply, mlir_context

_NARROW_ADDRESSES = 2**30  # with room for the spare threads of a last block


def payload_of(
    kernel: Kernel, options: Options, choices: Mapping[str, int] | None = None
) -> RowWise | Products:
    """How a kernel is laid over blocks and threads.Its `choices` has the defaults filled in."""
    if kernel.stages[0].kind == "matmul":
        return Products(kernel, choices or {}, gpu(kernel.device))
    return RowWise(kernel, {**({} if options.vectorize else {"lanes": 1}), **(choices or {})})


@cache
def script_of(name: str) -> str:
    folder = resources.files(__package__) / "schedules"
    sequences = [(folder / f"{part}.mlir").read_text() for part in (name, "common")]
    aliases = ["!op = !transform.any_op", "!size = !transform.param<i64>"]
    module = "module attributes {transform.with_named_sequence} {"
    return "\n".join([*aliases, module, *sequences, "}"])


def compile_kernel(
    source: str,
    options: Options,
    choices: Mapping[str, int] | None = None,
    observe: Callable[[str, Any], None] | None = None,
) -> CompiledKernel:
    show = observe or (lambda name, thing: None)
    show("fusery", source)
    kernel, symbol = dialect.read(source), symbol_of(source)
    is_cuda = targets.backend(kernel.device) == "cuda"
    payload = payload_of(kernel, options, choices)
    with mlir_context():
        schedule = Script(script_of(payload.script)).resolve({**(choices or {}), **payload.choices})
        text = _module(kernel, payload, gpu(kernel.device), symbol)
        show("linalg", text)
        module = ir.Module.parse(text)
        apply(schedule, module, expensive_checks=False)
        function = next(op for op in operations(module.operation) if op.name == "gpu.func")
        if observe:
            observe("schedule", schedule.text)
            observe("gpu", str(module))
        language = languages.Cuda() if is_cuda else languages.OpenCL()
        code = print_kernel(function, symbol, language, _index_type(kernel))
    notes: dict[str, Any] = {"choices": payload.choices}
    if not is_cuda:
        show("opencl", languages.prelude("cl") + "\n" + code)
        return CompiledKernel(symbol, code.encode(), payload.blocks, 0, notes, kernel.device)
    code = languages.prelude("cu") + "\n" + code
    show("cuda", code)
    binary = nvrtc.compile_source(code, kernel.device.removeprefix("cuda:"))
    show("ptx", binary.ptx)
    notes |= binary.resources
    return CompiledKernel(symbol, binary.cubin, payload.blocks, 0, notes, kernel.device, binary.ptx)


def _module(kernel: Kernel, payload: RowWise | Products, device: Gpu, symbol: str) -> str:
    """A function with a loop over blocks and one over threads, which the schedule binds to ids."""
    emit = Emitter()
    arguments = [emit.fresh(memref_type(buffer)) for buffer in kernel.operands]
    block, id = emit.fresh("index"), emit.fresh("index")
    over_blocks = f"scf.forall ({block}) in ({payload.blocks})", "{mapping = [#gpu.block<x>]}"
    over_threads = f"scf.forall ({id}) in ({THREADS})", "{mapping = [#gpu.thread<x>]}"
    with emit.region(f"func.func @{symbol}({declared(arguments)})"):
        with (
            emit.region(over_blocks[0], footer=over_blocks[1]),
            emit.region(over_threads[0], footer=over_threads[1]),
        ):
            thread = Thread(emit, device, block, id)
            # Outlining lists the operands in the order of their first use, which is this.
            for buffer, x in zip(kernel.operands, arguments):
                text = f"memref.assume_alignment {x}, {VECTOR_BYTES} : {x.type}"
                element = elementwise.storage_type(buffer.dtype)
                thread.memory[buffer] = FlatArray(emit, emit.value(text, x.type), element)
            payload.emit(thread)
        emit.line("return")
    return str(emit)


def _index_type(kernel: Kernel) -> str:
    """32-bit addresses take half the registers and far fewer instructions, where they will do."""
    extents = [buffer.size for buffer in kernel.buffers]
    for stage in kernel.stages:
        counted = stage.sizes[: len(stage.parallel_axes)] if stage.kind == "matmul" else stage.sizes
        extents += [math.prod(counted), math.prod(stage.sizes[len(counted) :])]
        for access in stage.loads:
            reach = sum(abs(stride) * size for stride, size in zip(access.strides, stage.sizes))
            extents.append(abs(access.offset) + reach)
    return "i32" if max(extents) < _NARROW_ADDRESSES else "i64"
