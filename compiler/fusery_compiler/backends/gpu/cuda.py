"""NVIDIA's GPUs: CUDA C++, which NVRTC compiles here."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusery_compiler.backends.gpu import languages, nvrtc
from fusery_compiler.backends.gpu.backend import GpuBackend
from fusery_compiler.backends.gpu.hardware import Gpu
from fusery_compiler.backends.gpu.printer import print_kernel
from fusery_compiler.backends.gpu.tables import gpu_tables
from fusery_compiler.ir.pass_events import Observer
from fusery_compiler.ir.plan import CompiledKernel, Plan


class CudaBackend(GpuBackend):
    hardware = Gpu(warp=32, tensor_cores=True)

    def finish(
        self, function: Any, index: str, draft: CompiledKernel, show: Observer
    ) -> CompiledKernel:
        code = print_kernel(function, draft.symbol, languages.Cuda(), index)
        show("cuda", code := languages.prelude("cu") + "\n" + code)
        binary = nvrtc.compile_source(code, self.target.removeprefix("cuda:"))
        show("ptx", binary.ptx)
        return replace(
            draft, code=binary.cubin, ptx=binary.ptx, notes=draft.notes | binary.resources
        )

    def tables(self, plan: Plan, kernels: Sequence[CompiledKernel]) -> list[str]:
        return gpu_tables(plan, kernels, architecture=int(self.target.removeprefix("cuda:sm_")))
