"""One kernel as a program of its own, linked into this process by LLVM's ORC JIT."""

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from functools import cache

from fusery.graph import Spec
from fusery.placement import CPU
from fusery.runtime import abi
from fusery.runtime.library import Runtime
from fusery_compiler import llvm, native
from fusery_compiler.ir.backend import Backend
from fusery_compiler.ir.kernel import Kernel
from fusery_compiler.ir.label import label
from fusery_compiler.ir.memory import aligned
from fusery_compiler.ir.plan import (
    ALIGNMENT,
    CompiledKernel,
    Connect,
    Launch,
    Location,
    Plan,
    Step,
    Transfer,
)
from fusery_compiler.link.tables import tables
from fusery_compiler.machines import machine

NAME = "0" * 64  # of the kernel, within its plan


def plan_of(kernel: Kernel, source: str) -> Plan:
    """One launch, whose operands are the inputs and the outputs."""
    written = tuple(buffer in kernel.written for buffer in kernel.operands)
    inputs: list[Spec] = []
    outputs: list[Spec] = []
    locations = []
    for buffer, is_output in zip(kernel.operands, written):
        specs = outputs if is_output else inputs
        locations.append(Location("output" if is_output else "input", len(specs), buffer.nbytes))
        specs.append(Spec((buffer.size,), buffer.dtype))
    prepare: list[Step] = []
    run: list[Step] = [Launch(NAME, tuple(locations), written, label(kernel))]
    if kernel.device != CPU:
        prepare, run = [Connect(Location("prepared", 0, 8))], _on_gpu(kernel, locations, written)
    return Plan(
        inputs=tuple(inputs),
        weights=(),
        outputs=tuple(outputs),
        donated=(),
        kernels={NAME: source},
        prepare=tuple(prepare),
        run=tuple(run),
        arena_bytes=0,
        prepare_arena_bytes=0,
        prepared_bytes=ALIGNMENT * len(prepare),
        constants=b"",
    )


def _on_gpu(kernel: Kernel, ports: Sequence[Location], written: tuple[bool, ...]) -> list[Step]:
    """The operands stay on the GPU between calls, so that the launch can be repeated alone."""
    starts = itertools.accumulate((aligned(port.nbytes) for port in ports), initial=0)
    copies = [Location("gpu_arena", start, port.nbytes) for start, port in zip(starts, ports)]
    return [
        *map(Transfer, ports, copies),
        Launch(NAME, tuple(copies), written, label(kernel), kernel.device),
        *itertools.compress(map(Transfer, copies, ports), written),
    ]


class JitProgram:
    """The same objects that `link` would join, so what runs here is what a client would run."""

    prepared: int | None = None
    launch = 0

    def __init__(
        self, plan: Plan, compiled: CompiledKernel, target: str, backends: Mapping[str, Backend]
    ) -> None:
        processor = machine(target)
        table = llvm.emit_data(tables(plan, {NAME: compiled}, target, backends), processor)
        self._linked = llvm.Linked([native.parts(processor.platform).entry, table, compiled.code])
        self.runtime = _runtime(processor.platform)
        self.run = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(abi.Call))(
            self._linked.address("fusery_run")
        )
        self.arena_bytes = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_int)(
            self._linked.address("fusery_arena_bytes")
        )


@cache
def _runtime(platform: str) -> Runtime:
    return Runtime(native.parts(platform).runtime)
