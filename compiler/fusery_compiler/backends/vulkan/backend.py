"""A kernel's code for Vulkan: the `shader` of native/vulkan/, and then one or two modules."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusery_compiler.backends.gpu.backend import GpuBackend
from fusery_compiler.backends.gpu.hardware import Gpu
from fusery_compiler.backends.gpu.tables import gpu_tables
from fusery_compiler.backends.vulkan.memory import MOST_BOUND
from fusery_compiler.backends.vulkan.threads import grid_of
from fusery_compiler.backends.vulkan.writer import Shader
from fusery_compiler.ir.pass_events import Observer
from fusery_compiler.ir.plan import CompiledKernel, Plan

HEADER = struct.Struct(f"<6I{MOST_BOUND}I")
_ARCHITECTURE = 1  # VULKAN in native/program.h


class VulkanBackend(GpuBackend):
    # On a device with narrower subgroups, or none, the wider shuffles go through shared memory.
    hardware = Gpu(warp=32, tensor_cores=False)

    def finish(
        self, function: Any, index: str, draft: CompiledKernel, show: Observer
    ) -> CompiledKernel:
        best = plain = Shader(function, draft.tasks, index, subgroups=False)
        modules = [bytes(plain.module), b""]
        if plain.threads.suits_subgroups:
            best = Shader(function, draft.tasks, index, subgroups=True)
            modules[1] = bytes(best.module)
        show("spirv", str(best.module))
        shared, bound = plain.threads.shared_bytes, plain.bound
        sizes = *grid_of(draft.tasks), shared, *map(len, modules), len(bound)
        header = HEADER.pack(*sizes, *bound, *[0] * (MOST_BOUND - len(bound)))
        notes = draft.notes | {"shared_bytes": shared}
        return replace(draft, code=b"".join([header, *modules]), notes=notes)

    def tables(self, plan: Plan, kernels: Sequence[CompiledKernel]) -> list[str]:
        return gpu_tables(plan, kernels, architecture=_ARCHITECTURE)
