"""The GPU's part of a plan as the `gpu_program` of native/program.h, written in LLVM IR."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusery import targets
from fusery.errors import CompileError
from fusery_compiler.backends.gpu.languages import prelude
from fusery_compiler.ir import llvm_data
from fusery_compiler.ir.memory import aligned
from fusery_compiler.ir.plan import CompiledKernel, Location, Plan, Step, locations_of

_NOT_STAGED = 2**64 - 1
_MOST_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class GpuMemory:
    """Sizes in bytes. After a call's buffers come copies of the caller's inputs and outputs."""

    prepare_arena: int
    arena: int
    prepared: int
    staging: tuple[int, ...]  # the offset of each input's copy, and then of each output's

    @staticmethod
    def of(plan: Plan) -> "GpuMemory":
        used = {(at.space, at.index) for at in _locations(plan.run)}
        ports = [("gpu_input", *each) for each in enumerate(plan.inputs)]
        ports += [("gpu_output", *each) for each in enumerate(plan.outputs)]
        staging, arena = [], _extent(plan.run, "gpu_arena")
        for space, index, spec in ports:
            staging.append(arena if (space, index) in used else _NOT_STAGED)
            arena += aligned(spec.nbytes) if (space, index) in used else 0
        prepared = _extent(plan.prepare, "gpu_prepared")
        return GpuMemory(_extent(plan.prepare, "gpu_arena"), arena, prepared, tuple(staging))


def _locations(steps: Sequence[Step]) -> list[Location]:
    return [at for step in steps for at, _ in locations_of(step)]


def _extent(steps: Sequence[Step], space: str) -> int:
    ends = [at.index + at.nbytes for at in _locations(steps) if at.space == space]
    return aligned(max(ends, default=0))


def gpu_tables(plan: Plan, kernels: Mapping[str, CompiledKernel]) -> list[str]:
    """Lines that define `@gpu`, given the kernels that run on it."""
    (device,) = {kernel.device for kernel in kernels.values()}
    is_cuda = targets.backend(device) == "cuda"
    lines, fields = [], []

    def pointer(name: str, data: bytes) -> str:
        lines.append(llvm_data.byte_array(f"gpu.{name}", data + b"\0"))
        return f"ptr @gpu.{name}"

    for number, kernel in enumerate(kernels.values()):
        if kernel.tasks > _MOST_BLOCKS:
            raise CompileError(f"kernel {kernel.symbol} has {kernel.tasks} blocks")
        fields.append(pointer(f"name.{number}", kernel.symbol.encode()))
        for part, data in (("cubin", kernel.code), ("ptx", kernel.ptx.encode())):
            fields.append(pointer(f"{part}.{number}", data) if is_cuda else "ptr null")
        fields.append(f"i64 {kernel.tasks}")
    lines.append(f"@gpu.kernels = private constant {llvm_data.structure(fields)}")

    memory = GpuMemory.of(plan)
    sources = [prelude("cl").encode(), *(kernel.code for kernel in kernels.values())]
    program = [
        f"i64 {device.removeprefix('cuda:sm_') if is_cuda else 0}",
        "ptr null" if is_cuda else pointer("source", b"\n".join(sources)),
        "ptr @gpu.kernels",
        f"i64 {len(kernels)}",
        pointer("staging", struct.pack(f"<{len(memory.staging)}Q", *memory.staging)),
        *(f"i64 {count}" for count in (len(plan.inputs), len(memory.staging))),
        *(f"i64 {size}" for size in (memory.prepare_arena, memory.arena, memory.prepared)),
    ]
    return [*lines, f"@gpu = private constant {llvm_data.structure(program)}"]
