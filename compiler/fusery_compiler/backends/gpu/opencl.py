"""OpenCL C, which the client's driver compiles."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusery_compiler.backends.gpu import languages
from fusery_compiler.backends.gpu.backend import GpuBackend
from fusery_compiler.backends.gpu.hardware import Gpu
from fusery_compiler.backends.gpu.printer import print_kernel
from fusery_compiler.backends.gpu.tables import gpu_tables
from fusery_compiler.ir.pass_events import Observer
from fusery_compiler.ir.plan import CompiledKernel, Plan


class OpenCLBackend(GpuBackend):
    hardware = Gpu(warp=1, tensor_cores=False)

    def finish(
        self, function: Any, index: str, draft: CompiledKernel, show: Observer
    ) -> CompiledKernel:
        code = print_kernel(function, draft.symbol, languages.OpenCL(), index)
        show("opencl", languages.prelude("cl") + "\n" + code)
        return replace(draft, code=code.encode())

    def tables(self, plan: Plan, kernels: Sequence[CompiledKernel]) -> list[str]:
        parts = [languages.prelude("cl").encode(), *(kernel.code for kernel in kernels)]
        return gpu_tables(plan, kernels, source=b"\n".join(parts))
