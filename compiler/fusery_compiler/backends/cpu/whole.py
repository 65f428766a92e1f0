"""A kernel under a user's script: not cut into blocks, so that the script can tile all of it.

The script sees one function, `@kernel`, unless a stage reads part of an earlier one's result, or is
no linalg op at all. The kernel is then several parts, which meet in memory.
"""

import math
from collections.abc import Sequence

from mlir import ir

from fusery.graph import topological
from fusery.sizes import is_open, largest
from fusery_compiler.backends import linalg
from fusery_compiler.backends.cpu import tensors
from fusery_compiler.backends.cpu.entry import KernelModule, Room, advanced, memref_at
from fusery_compiler.backends.cpu.nests import nest_of
from fusery_compiler.backends.cpu.whole_payload import Function, Window, is_gathered
from fusery_compiler.ir.emitter import Value
from fusery_compiler.ir.kernel import Buffer, Kernel, Load, Stage
from fusery_compiler.machines import Machine


def payload_of(kernel: Kernel) -> ir.Module:
    """What a script is applied to, in the current context."""
    return ir.Module.parse("".join(p.text for p in _parts(kernel) if isinstance(p, Function)))


class WholeModule(KernelModule):
    """An entry point that runs the parts in order, the functions as a script left its `payload`.

    `shared` are the operands whose memory the kernel also writes, under another name.
    """

    def __init__(
        self,
        kernel: Kernel,
        machine: Machine,
        symbol: str,
        payload: ir.Module,
        shared: Sequence[int],
    ) -> None:
        super().__init__(kernel, machine, symbol)
        self.scripted = {function.name.value: str(function) for function in payload.body}
        if kernel.dims:
            spans = (filter(is_open, _simplified(stage).sizes) for stage in kernel.stages)
            self.room = Room(
                max(largest(buffer.size) for buffer in kernel.buffers),
                max(largest(math.prod(sizes)) for sizes in spans),
            )
        # Those are read from copies: a script may reorder what the planner took to be safe.
        for buffer in (kernel.operands[index] for index in shared):
            original = self._used(buffer)
            linalg.copy(self.emit, original, self._used(self.reserve(buffer)))
        for part in _parts(kernel):
            accesses = part.arguments if isinstance(part, Function) else (part.target, *part.reads)
            for access in accesses:
                if access.buffer not in self.memory:
                    self.reserve(access.buffer)
            if isinstance(part, Function):
                dims = map(self.emit.constant, part.dims)
                self.call(part.name, [*map(self._memref, part.arguments), *dims])
            else:
                starts = {a: self.emit.constant(a.offset) for a in (part.target, *part.loads)}
                self.run(nest_of(part, part.sizes), starts)

    def _used(self, buffer: Buffer) -> Value:
        """All of a buffer, short of the room that it has for its bound."""
        if is_open(buffer.size):
            return self._memref(Window(buffer, 0, (buffer.size,), (1,)))
        return self.memory[buffer]

    def _memref(self, window: Window) -> Value:
        emit, buffer = self.emit, window.buffer
        start = advanced(emit, self.pointers[buffer], window.offset * buffer.dtype.itemsize)
        flat = memref_at(emit, start, buffer)
        return tensors.window(emit, flat, None, window.sizes, window.strides)


def _parts(kernel: Kernel) -> list[Function | Stage]:
    """Functions of linalg, and between them the scans, sorts and scatters."""
    groups: list[list[Stage]] = []
    for stage in map(_simplified, kernel.stages):
        if groups and _is_linalg(stage) and _can_follow(groups[-1], stage):
            groups[-1].append(stage)
        else:
            groups.append([stage])
    parts: list[Function | Stage] = []
    for group in groups:
        others = [stage for other in groups if other is not group for stage in other]
        shared = {access.buffer for stage in others for access in (stage.target, *stage.reads)}
        name = f"kernel_{len(parts)}" if parts else "kernel"
        private = kernel.locals - shared
        parts.append(Function(name, group, private) if _is_linalg(group[0]) else group[0])
    return parts


def _is_linalg(stage: Stage) -> bool:
    return stage.kind in ("map", "reduce", "matmul")


def _simplified(stage: Stage) -> Stage:
    if stage.kind == "matmul":
        return stage.coalesced()
    parallel = [[axis] for axis in stage.parallel_axes if stage.sizes[axis] != 1]
    return stage.regrouped(parallel, [[axis] for axis in stage.serial_axes])


def _can_follow(group: Sequence[Stage], stage: Stage) -> bool:
    """Whether all that the stage has to do with the group can be said by SSA values."""
    written = {each.target.buffer: Window.of(each.target, each.sizes)[0] for each in group}
    read = {access.buffer for each in group for access in each.reads}
    if not _is_linalg(group[0]) or stage.target.buffer in read | written.keys():
        return False
    for node in topological(stage.bodies):
        if isinstance(node.op, Load) and (earlier := written.get(node.op.access.buffer)):
            window, _ = Window.of(node.op.access, stage.sizes)
            if is_gathered(node) or not window.is_reshape_of(earlier):
                return False
    return True
