"""Compile a kernel under a user's script."""

from collections.abc import Sequence
from contextlib import ExitStack
from importlib import resources

from mlir import ir

from fusery.errors import ScheduleError
from fusery_compiler.backends import bodies
from fusery_compiler.backends.cpu import sequences
from fusery_compiler.backends.cpu.lowering import Observer, lower
from fusery_compiler.backends.cpu.nests import nest_of
from fusery_compiler.backends.cpu.payload import Operands
from fusery_compiler.backends.cpu.plain import buffers, contractions
from fusery_compiler.backends.cpu.plain.forms import View
from fusery_compiler.backends.cpu.plain.payload import Function, parts_of
from fusery_compiler.backends.cpu.tasks import POINTER, advanced, memref_at
from fusery_compiler.ir import dialect
from fusery_compiler.ir.dialect import symbol_of
from fusery_compiler.ir.emitter import Emitter, Value, declared, names, typed, types
from fusery_compiler.ir.kernel import Buffer, Kernel, Stage
from fusery_compiler.ir.memory import aligned
from fusery_compiler.ir.pass_events import run_passes
from fusery_compiler.ir.plan import CompiledKernel
from fusery_compiler.machines import Machine
from fusery_compiler.transform import Script, apply, policy

_BUFFERIZE = "eliminate-empty-tensors, one-shot-bufferize, canonicalize, cse, canonicalize"
_INLINE = "inline{default-pipeline=canonicalize}"
_SERIALIZE = "scf-forall-to-for, canonicalize"


def payload_of(kernel: Kernel) -> ir.Module:
    """What a script is applied to, in the current context."""
    return ir.Module.parse("".join(p.text for p in parts_of(kernel) if isinstance(p, Function)))


def compile_kernel(
    source: str,
    machine: Machine,
    script: Script | None,
    shared: Sequence[int] = (),
    observe: Observer | None = None,
) -> CompiledKernel:
    """`shared` are the operands whose memory the kernel also writes, under another name."""
    show = observe or (lambda name, thing: None)
    kernel = dialect.read(source)
    module = payload_of(kernel)
    show("fusery", source)
    show("linalg", str(module))
    if script:
        show("schedule", script.text)
        _apply(script, module)
        show("scheduled", str(module))

    finish = resources.files(__package__).joinpath("finish.mlir").read_text()
    apply(finish, module, sequence="tensors", expensive_checks=False)
    policy.check_vectors(module.operation)
    run_passes(_BUFFERIZE, module)
    written = _Entry(kernel, symbol_of(source), shared)
    module = ir.Module.parse(f"{written.text}{''.join(map(str, module.body.operations))}")
    run_passes(_INLINE, module)
    entry = module.body.operations[0].operation
    tasks = buffers.share_out(entry)
    run_passes(_SERIALIZE, module)
    contractions.roll_up(entry)
    scratch_bytes = buffers.use_scratch(entry, written.scratch_bytes)
    apply(finish, module, sequence="vectors", expensive_checks=False)
    return CompiledKernel(symbol_of(source), lower(module, machine, observe), tasks, scratch_bytes)


def _apply(script: Script, module: ir.Module) -> None:
    with policy.time_limit():
        remarks = apply(script, module)
    for remark in remarks:
        if "not thread safe" in remark["message"]:  # upstream only warns, and makes a race
            raise ScheduleError(
                f"the schedule has a data race: {remark['message']}",
                hint="tile reductions with tile_using_for or tile_reduction_using_forall",
                details={"diagnostics": [remark]},
            )
    policy.check_operations(module.operation)


class _Entry:
    """Writes the exported function, which finds each part's memory and runs the parts in order."""

    def __init__(self, kernel: Kernel, symbol: str, shared: Sequence[int]) -> None:
        self.emit = emit = Emitter()
        self.scratch_bytes = 0
        self.pointers: dict[Buffer, Value] = {}
        operands, self.scratch, begin, end = map(emit.fresh, (POINTER, POINTER, "index", "index"))
        with emit.region(f"func.func @{symbol}({declared([operands, self.scratch, begin, end])})"):
            for index, buffer in enumerate(kernel.operands):
                slot = advanced(emit, operands, index, POINTER)
                self.pointers[buffer] = emit.value(
                    f"llvm.load {slot} : {POINTER} -> {POINTER}", POINTER
                )
            for index in shared:
                self._set_aside(kernel.operands[index])
            for part in parts_of(kernel):
                if isinstance(part, Function):
                    views = [self._view(view) for view in part.arguments]
                    emit.line(f"func.call @{part.name}({names(views)}) : ({types(views)}) -> ()")
                else:
                    self._sequence(part)
            emit.line("return")
        self.text = str(emit)
        if any(stage.kind == "sort" for stage in kernel.stages):
            self.text += (
                resources.files("fusery_compiler.backends.cpu")
                .joinpath("merge_sort.mlir")
                .read_text()
            )

    def _memory(self, buffer: Buffer, offset: int = 0) -> Value:
        """A flat memref. A buffer that is no operand gets its place in the scratch."""
        if buffer not in self.pointers:
            self.pointers[buffer] = advanced(self.emit, self.scratch, self.scratch_bytes)
            self.scratch_bytes += aligned(buffer.nbytes)
        start = advanced(self.emit, self.pointers[buffer], offset * buffer.dtype.itemsize)
        return memref_at(self.emit, start, buffer)

    def _view(self, view: View) -> Value:
        memory = self._memory(view.buffer, view.offset)
        where = f"offset: [0], sizes: {list(view.sizes)}, strides: {list(view.strides)}"
        text = f"memref.reinterpret_cast {memory} to {where} : {memory.type} to {view.type}"
        return self.emit.value(text, view.type)

    def _set_aside(self, buffer: Buffer) -> None:
        """Read from a copy: a script may reorder what the planner took to be safe in place."""
        original = self._memory(buffer)
        del self.pointers[buffer]
        self.emit.line(
            f"linalg.copy ins({typed([original])}) outs({typed([self._memory(buffer)])})"
        )

    def _sequence(self, stage: Stage) -> None:
        emit, nest = self.emit, nest_of(stage, stage.sizes)
        space = sequences.workspace(nest)
        touched = [access.buffer for access in (stage.target, *stage.reads)]
        memory = {buffer: self._memory(buffer) for buffer in [*touched, *filter(None, [space])]}
        with ExitStack() as stack:
            indices = [stack.enter_context(emit.loop(0, loop.size)) for loop in nest.outer]
            starts = {}
            for access in (stage.target, *stage.loads):
                terms = [(index, loop.stride(access)) for index, loop in zip(indices, nest.outer)]
                starts[access] = bodies.affine(emit, emit.constant(access.offset), terms)
            sequences.emit_sequence(emit, nest, Operands(memory, starts), space)
