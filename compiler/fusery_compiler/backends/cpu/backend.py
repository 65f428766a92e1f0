"""Compile one kernel for a CPU."""

from collections.abc import Mapping

from mlir import ir

from fusery.options import Options
from fusery_compiler.backends.cpu.blocks import blocking
from fusery_compiler.backends.cpu.lowering import Observer, lower
from fusery_compiler.backends.cpu.schedule import space_of
from fusery_compiler.backends.cpu.tasks import KernelModule
from fusery_compiler.ir import dialect
from fusery_compiler.ir.dialect import symbol_of
from fusery_compiler.ir.plan import CompiledKernel
from fusery_compiler.machines import Machine
from fusery_compiler.transform import Script, apply, mlir_context


def compile_kernel(
    source: str,
    machine: Machine,
    options: Options,
    choices: Mapping[str, int] | None = None,
    observe: Observer | None = None,
) -> CompiledKernel:
    show = observe or (lambda name, thing: None)
    show("fusery", source)
    with mlir_context(["arith", "func", "linalg", "llvm", "ub", "vector"]):
        kernel = dialect.read(source)
        space = space_of(kernel, machine, options.vectorize)
        chosen = space.defaults | dict(choices or {})
        schedule = Script(space.script).resolve(chosen)
        block = tuple(chosen[knob.name] for knob in space.blocks)
        blocks = blocking(kernel, block, {i: chosen[knob.name] for i, knob in space.bands.items()})
        written = KernelModule(blocks, machine, symbol_of(source))
        show("linalg", written.text)
        module = ir.Module.parse(written.text)
        apply(schedule, module, expensive_checks=False)
        if observe:
            observe("schedule", schedule.text)
            observe("scheduled", str(module))
        code = lower(module, machine, observe)
    return CompiledKernel(
        symbol_of(source), code, blocks.tasks, written.scratch_bytes, {"choices": chosen}
    )
