"""From scheduled linalg on tensors to an object file. What a schedule left undone becomes loops."""

from typing import Any

from mlir import ir
from mlir.dialects.llvm import translate_module_to_llvmir

from fusery.errors import CompileError
from fusery_compiler import llvm
from fusery_compiler.backends import elementwise
from fusery_compiler.backends.cpu import leftovers, prefetching, rewrites, strided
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


def lower(
    module: Any, written: KernelModule, machine: Machine, observe: Observer | None
) -> CompiledKernel:
    """`module` is what was `written`, scheduled, in the current context."""

    def show(name: str) -> None:
        if observe:
            observe(name, str(module))

    tasks, scratch_bytes = written.tasks, written.scratch_bytes
    if written.scripted:
        leftovers.on_tensors(module, written)
    run_passes(BUFFERIZE, module)
    if written.scripted:
        tasks, scratch_bytes = leftovers.on_buffers(module, written)
    run_passes(TO_STACK, module)
    show("bufferize")
    rewrites.loop_over_strided_copies(module)
    strided.lower_reads(module)
    strided.flatten_pairs(module)
    run_passes(TO_LOOPS, module)
    prefetching.insert(module)
    rewrites.unroll_products(module)
    rewrites.split_accumulators(module)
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
    module.operation.verify()
    if observe:
        observe("llvm dialect", str(module))
    _check_lowered(module)
    text = translate_module_to_llvmir(module.operation)
    return llvm.emit_object(text, machine, observe, is_scheduled)


def _check_lowered(module: Any) -> None:
    """Translation crashes the process, rather than raising, on an op that it does not know."""

    def check(op: Any) -> Any:
        if not op.name.startswith("llvm.") and op.name != "builtin.module":
            left.append(op.name)
        return ir.WalkResult.ADVANCE

    left: list[str] = []
    module.operation.walk(check)
    if left:
        raise CompileError(f"{left[0]} was not lowered to LLVM")
