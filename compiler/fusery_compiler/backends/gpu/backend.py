"""A GPU's answers to the planner, and a kernel as a `gpu.func` and then CUDA C++ or OpenCL C."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib import resources
from typing import Any, Protocol

from mlir import ir

from fusery.graph import Node
from fusery.graph.primitives import Suppress
from fusery.options import Options
from fusery_compiler.backends import elementwise
from fusery_compiler.backends.gpu import few_rows, fusion, languages, nvrtc, splitting
from fusery_compiler.backends.gpu.addresses import index_type
from fusery_compiler.backends.gpu.attention.payload import Attending
from fusery_compiler.backends.gpu.hardware import LOCAL_BYTES, THREADS, VECTOR_BYTES, Gpu, launched
from fusery_compiler.backends.gpu.printer import print_kernel
from fusery_compiler.backends.gpu.rowwise import RowWise
from fusery_compiler.backends.gpu.tables import gpu_tables
from fusery_compiler.backends.gpu.thread import FlatArray, Index, Thread, memref_type
from fusery_compiler.ir import dialect
from fusery_compiler.ir.backend import Backend, Traits
from fusery_compiler.ir.context import operations
from fusery_compiler.ir.emitter import Emitter, declared
from fusery_compiler.ir.formulas import Formula
from fusery_compiler.ir.kernel import Kernel
from fusery_compiler.ir.narrow import Panels
from fusery_compiler.ir.pass_events import Observer
from fusery_compiler.ir.plan import CompiledKernel, Plan
from fusery_compiler.ir.product import Arrangement, Product
from fusery_compiler.transform import Script, apply, mlir_context

LONGEST_SORT = 512  # in one stage, whose time grows with the square of the length


class Payload(Protocol):
    """How a kernel is laid over blocks and threads."""

    script: str  # in schedules/
    choices: dict[str, int]  # for all its knobs

    @property
    def blocks(self) -> int: ...

    def emit(self, thread: Thread, block: Index) -> None: ...


class GpuBackend(Backend):
    # Wide loads rely on where a buffer starts, so operands have no offsets.
    traits = Traits(
        own_memory=True,
        local_bytes=LOCAL_BYTES,
        widening_loads=True,
        one_row_products=True,
        attention=True,
        key_parts=True,
        longest_sort=LONGEST_SORT,
    )
    hardware: Gpu
    rewrite = staticmethod(splitting.split_long_scan)
    depth_chunk = staticmethod(splitting.depth_chunk)
    refusal = staticmethod(fusion.refusal)

    def __init__(self, target: str) -> None:
        self.target = target

    @abstractmethod
    def finish(
        self, function: Any, index: str, draft: CompiledKernel, show: Observer
    ) -> CompiledKernel:
        """`draft` with the code of a `gpu.func`, in which an `index` fits in that type."""

    def unsupported(self, node: Node) -> str | None:
        return "each box waits for those before it" if isinstance(node.op, Suppress) else None

    def narrow_panels(self, columns: int, is_blocked: bool, of_bytes: bool) -> Panels:
        """Each column's codes lie together, so that a warp which sums it reads them in one run."""
        return Panels(width=1, mixed_signs=False)

    def arrange(self, product: Product) -> Arrangement:
        def copies(x: Formula, side: list[int]) -> bool:
            """Weights that wide loads could not read where they lie are copied at load."""
            wide = any(map(x.is_contiguous, (*side[-1:], product.depth[-1])))
            return not wide and product.is_fixed(x)

        # NumPy's product of bfloat16 arrays widens them, and would miss the tensor cores.
        a, b = (x.before_widening or x for x in (product.a, product.b))
        narrow = replace(product, a=a, b=b)
        return Arrangement(narrow, copies(a, product.rows), copies(b, product.columns))

    def space(self, kernel: Kernel, options: Options) -> tuple[str, dict[str, int]]:
        payload = self._payload(kernel, options, {})
        return _script(payload.script), payload.choices

    def compile(
        self, source: str, options: Options, choices: Mapping[str, int], observe: Observer | None
    ) -> CompiledKernel:
        show = observe or (lambda name, thing: None)
        show("fusery", source)
        kernel, symbol = dialect.read(source), dialect.symbol_of(source)
        payload = self._payload(kernel, options, choices)
        with mlir_context():
            schedule = Script(_script(payload.script)).resolve({**choices, **payload.choices})
            text = _module(kernel, payload, self.hardware, symbol)
            show("linalg", text)
            module = ir.Module.parse(text)
            apply(schedule, module, expensive_checks=False)
            function = next(op for op in operations(module.operation) if op.name == "gpu.func")
            if observe:
                observe("schedule", schedule.text)
                observe("gpu", str(module))
            notes = {"choices": payload.choices}
            draft = CompiledKernel(symbol, b"", launched(payload.blocks), 0, notes, self.target)
            return self.finish(function, index_type(kernel), draft, show)

    def _payload(self, kernel: Kernel, options: Options, choices: Mapping[str, int]) -> Payload:
        if kernel.stages[0].kind == "matmul":
            return few_rows.payload(kernel, choices, replace(self.hardware, tf32=options.tf32))
        if kernel.stages[0].kind == "attention":
            return Attending(kernel, choices, self.hardware)
        lanes = {} if options.vectorize else {"lanes": 1}
        return RowWise(kernel, {**lanes, **choices})


class CudaBackend(GpuBackend):
    # A build may run on any later GPU, and some give a block only 99 KiB, slots included.
    hardware = Gpu(warp=32, tensor_cores=True, shared_bytes=96 * 1024 + 256)

    def finish(
        self, function: Any, index: str, draft: CompiledKernel, show: Observer
    ) -> CompiledKernel:
        code = print_kernel(function, draft.symbol, language := languages.Cuda(), index)
        show("cuda", code := languages.prelude("cu") + "\n" + code)
        asked = language.launch_bytes
        binary = nvrtc.compile_source(code, self.target.removeprefix("cuda:"), asked)
        show("ptx", binary.ptx)
        notes = draft.notes | binary.resources
        return replace(draft, code=binary.cubin, ptx=binary.ptx, notes=notes, shared_bytes=asked)

    def tables(self, plan: Plan, kernels: Sequence[CompiledKernel]) -> list[str]:
        return gpu_tables(plan, kernels, architecture=int(self.target.removeprefix("cuda:sm_")))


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


@cache
def _script(name: str) -> str:
    folder = resources.files(__package__) / "schedules"
    sequences = [(folder / f"{part}.mlir").read_text() for part in (name, "common")]
    aliases = ["!op = !transform.any_op", "!size = !transform.param<i64>"]
    module = "module attributes {transform.with_named_sequence} {"
    return "\n".join([*aliases, module, *sequences, "}"])


def _module(kernel: Kernel, payload: Payload, device: Gpu, symbol: str) -> str:
    """A function with a loop over blocks and one over threads, which the schedule binds to ids."""
    emit = Emitter()
    arguments = [emit.fresh(memref_type(buffer)) for buffer in kernel.operands]
    block, id = emit.fresh("index"), emit.fresh("index")
    over_blocks = (
        f"scf.forall ({block}) in ({launched(payload.blocks)})",
        "{mapping = [#gpu.block<x>]}",
    )
    over_threads = f"scf.forall ({id}) in ({THREADS})", "{mapping = [#gpu.thread<x>]}"
    with emit.region(f"func.func @{symbol}({declared(arguments)})"):
        with (
            emit.region(over_blocks[0], footer=over_blocks[1]),
            emit.region(over_threads[0], footer=over_threads[1]),
        ):
            thread = Thread(emit, device, block, id)
            # Outlining lists the operands in the order of their first use, which is this.
            for buffer, x in zip(kernel.operands, arguments):
                text = f"memref.assume_alignment {x}, {VECTOR_BYTES} : {x.type}"
                element = elementwise.storage_type(buffer.dtype)
                thread.memory[buffer] = FlatArray(emit, emit.value(text, x.type), element)
            for dim, place in kernel.dims.items():
                value = thread.memory[place.buffer].load(thread.index(place.offset))
                emit.dims[dim] = emit.convert("arith.index_cast", value, "index")
            with thread.blocks(payload.blocks) as number:
                payload.emit(thread, number)
        emit.line("return")
    return str(emit)
