"""From scheduled linalg on tensors to an object file. What a schedule left undone becomes loops."""

from typing import Any

from mlir import ir

from fusery_compiler import llvm
from fusery_compiler.backends import elementwise
from fusery_compiler.backends.cpu import leftovers, prefetching, rewrites, streaming, strided
from fusery_compiler.backends.cpu.entry import KernelModule
from fusery_compiler.ir.pass_events import Observer, run_passes
from fusery_compiler.ir.plan import CompiledKernel
from fusery_compiler.machines import Machine

BUFFERIZE = """canonicalize, cse, eliminate-empty-tensors, one-shot-bufferize,
    canonicalize, cse, canonicalize"""
TO_STACK = """func.func(buffer-loop-hoisting,
    promote-buffers-to-stack{max-alloc-size-in-bytes=65536}), fold-memref-alias-ops"""
TO_LOOPS = """func.func(convert-linalg-to-loops,
    lower-vector-multi-reduction{lowering-strategy=inner-reduction}), canonicalize, cse"""
TO_LLVM = """func.func(convert-vector-to-scf{full-unroll=true}),
    expand-strided-metadata, lower-affine,
    convert-vector-to-llvm{vector-contract-lowering=outerproduct reassociate-fp-reductions=true
        vector-transpose-lowering=shuffle1d},
    convert-scf-to-cf, convert-math-to-llvm, finalize-memref-to-llvm, convert-func-to-llvm,
    convert-arith-to-llvm, convert-index-to-llvm, convert-cf-to-llvm, convert-ub-to-llvm,
    reconcile-unrealized-casts"""
_DIALECTS = """affine arith bufferization cf func index linalg llvm math memref scf smt tensor
    transform ub vector"""


def load_dialects() -> None:
    """All that a kernel passes through, so that its code cannot depend on the kernels before it."""
    for name in _DIALECTS.split():
        ir.Context.current.get_dialect_descriptor(name)


def lower(
    module: Any, written: KernelModule, machine: Machine, observe: Observer | None
) -> CompiledKernel:
    """`module` is what was `written`, scheduled, in the current context."""
    tasks, scratch_bytes = written.tasks, written.scratch_bytes
    if written.scripted:
        leftovers.on_tensors(module, written)
    if written.has_tensors:
        run_passes(BUFFERIZE, module)
    if written.scripted:
        tasks, scratch_bytes = leftovers.on_buffers(module, written)
    run_passes(TO_STACK, module)
    if observe:
        observe("bufferize", str(module))
    if written.has_tensors:
        rewrites.loop_over_strided_copies(module)
        strided.lower_reads(module)
        strided.flatten_pairs(module)
    run_passes(TO_LOOPS, module)
    prefetching.insert(module)
    streaming.insert(module)
    rewrites.mark_totals(module)
    rewrites.split_accumulators(module, machine)
    code = object_code(module, machine, observe)
    return CompiledKernel(
        written.symbol, code, tasks, scratch_bytes, counts_tasks=written.counts_tasks
    )


def object_code(
    module: Any, machine: Machine, observe: Observer | None, is_scheduled: bool = True
) -> bytes:
    """Of a module of loops, scalars and vectors."""
    elementwise.expand(module, fma=machine.fma, features=machine.features)
    if observe:
        observe("vector math", str(module))
    run_passes(TO_LLVM, module)
    if "avx512f" in machine.features:
        rewrites.keep_loads_masked(module)
    module.operation.verify()
    if observe:
        observe("llvm dialect", str(module))
    return llvm.emit_object(module, machine, observe, is_scheduled)
