"""A CPU's answers to the planner, and the compiling of one kernel for it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from mlir import ir

from fusery.errors import ScheduleError
from fusery.options import Options
from fusery_compiler.backends.cpu import fusion, narrow, products, sharing
from fusery_compiler.backends.cpu.attention.tasks import AttentionModule
from fusery_compiler.backends.cpu.blocks import Blocking, blocking
from fusery_compiler.backends.cpu.lowering import load_dialects, lower, object_code
from fusery_compiler.backends.cpu.procedures.module import ProcedureModule
from fusery_compiler.backends.cpu.procedures.strategy import Strategy
from fusery_compiler.backends.cpu.schedule import Space, Step, space_of
from fusery_compiler.backends.cpu.tasks import BlockedModule
from fusery_compiler.backends.cpu.whole import WholeModule, payload_of
from fusery_compiler.ir import dialect, procedure_text
from fusery_compiler.ir.backend import Backend, Traits
from fusery_compiler.ir.context import kept_context
from fusery_compiler.ir.dialect import symbol_of
from fusery_compiler.ir.kernel import Kernel, Stage
from fusery_compiler.ir.llvm_data import structure
from fusery_compiler.ir.narrow import Panels
from fusery_compiler.ir.pass_events import Observer
from fusery_compiler.ir.plan import CompiledKernel, Plan
from fusery_compiler.ir.product import Arrangement, Product
from fusery_compiler.ir.sharing import Sharing
from fusery_compiler.machines import Machine
from fusery_compiler.transform import Script, apply, policy


class CpuBackend(Backend):
    traits = Traits(
        offset_operands=True,
        chains_products=True,
        whole_columns=True,
        simd=True,
        attention=True,
        winograd=True,
    )
    refusal = staticmethod(fusion.refusal)

    def __init__(self, machine: Machine) -> None:
        self.machine, self.traits = machine, replace(self.traits, lanes=machine.vector_bytes // 4)

    def narrow_panels(self, columns: int, is_blocked: bool, of_bytes: bool) -> Panels:
        return narrow.panels(self.machine, columns, is_blocked, of_bytes)

    def arrange(self, product: Product) -> Arrangement:
        return products.arrange(self.machine, product)

    def takes_vector(self, product: Product) -> bool:
        return products.takes_vector(product)

    def depth_chunk(self, product: Stage) -> int | None:
        return products.depth_chunk(product)

    def space(self, kernel: Kernel, options: Options) -> tuple[str, dict[str, int]]:
        space = space_of(kernel, self.machine, options.vectorize)
        return space.script, space.defaults

    def compile(
        self, source: str, options: Options, choices: Mapping[str, int], observe: Observer | None
    ) -> CompiledKernel:
        show = observe or (lambda name, thing: None)
        show("fusery", source)
        if procedure_text.is_procedure(source):
            return self._compile_procedure(source, options, observe)
        with kept_context(load_dialects):
            kernel = dialect.read(source)
            space = space_of(kernel, self.machine, options.vectorize, choices)
            chosen = space.defaults | dict(choices)
            schedule = Script(space.script).resolve(chosen) if choices or observe else None
            symbol = symbol_of(source)
            written = (
                AttentionModule(kernel, self.machine, symbol)
                if kernel.stages[0].kind == "attention"
                else BlockedModule(
                    _blocking(kernel, self.machine, space, chosen), self.machine, symbol, chosen
                )
            )
            show("linalg", written.text)
            module = ir.Module.parse(written.text)
            if schedule or written.has_tensors:
                script = schedule or _by_default(space.steps, module.context)
                apply(script, module, expensive_checks=False)
            if observe and schedule:
                observe("schedule", schedule.text)
                observe("scheduled", str(module))
            return replace(lower(module, written, self.machine, observe), notes={"choices": chosen})

    def _compile_procedure(
        self, source: str, options: Options, observe: Observer | None
    ) -> CompiledKernel:
        procedure, symbol = procedure_text.read(source), symbol_of(source)
        strategy = Strategy(procedure, self.machine, options.vectorize)
        written = ProcedureModule(procedure, strategy, symbol)
        if observe:
            observe("scheduled", written.text)
        with kept_context(load_dialects):
            module = ir.Module.parse(written.text)
            code = object_code(module, self.machine, observe, is_scheduled=False)
        return CompiledKernel(symbol, code, 1, written.scratch.nbytes, is_procedure=True)

    def compile_whole(
        self, source: str, script: Script | None, shared: Sequence[int], observe: Observer | None
    ) -> CompiledKernel:
        """Under a user's script, in its context, instead of the built-in blocks and schedule."""
        show = observe or (lambda name, thing: None)
        show("fusery", source)
        kernel = dialect.read(source)
        payload = payload_of(kernel)
        show("linalg", str(payload))
        if script:
            show("schedule", script.text)
            _apply_guarded(script, payload)
            show("scheduled", str(payload))
        written = WholeModule(kernel, self.machine, symbol_of(source), payload, shared)
        return lower(ir.Module.parse(written.text), written, self.machine, observe)

    def sharing(self, source: str, options: Options, choices: Mapping[str, int]) -> Sharing:
        if procedure_text.is_procedure(source):
            procedure = procedure_text.read(source)
            strategy = Strategy(procedure, self.machine, options.vectorize)
            return sharing.of_procedure(procedure, strategy)
        kernel = dialect.read(source)
        if kernel.stages[0].kind == "attention":
            return sharing.of_attention(kernel, self.machine)
        space = space_of(kernel, self.machine, options.vectorize, choices)
        chosen = space.defaults | dict(choices)
        if choices:
            with kept_context(load_dialects):
                Script(space.script).resolve(chosen)  # refuses what is not on offer
        return sharing.of_blocks(_blocking(kernel, self.machine, space, chosen))

    def tables(self, plan: Plan, kernels: Sequence[CompiledKernel]) -> list[str]:
        declarations, fields = [], []
        for kernel in kernels:
            declarations.append(f'declare hidden void @"{kernel.symbol}"(ptr, ptr, i64, i64)')
            fields += [f'ptr @"{kernel.symbol}"', f"i64 {kernel.tasks}"]
        return [*dict.fromkeys(declarations), f"@kernels = private constant {structure(fields)}"]


@lru_cache(maxsize=64)
def _by_default(steps: tuple[Step, ...], context: ir.Context) -> Script:
    """A default schedule without the knobs that shape the payload. Most kernels share one."""
    space = Space((), {}, (), steps)
    return Script(space.script).resolve(space.defaults)


def _blocking(
    kernel: Kernel, machine: Machine, space: Space, chosen: Mapping[str, int]
) -> Blocking:
    block = tuple(chosen[knob.name] for knob in space.blocks)
    bands = {i: chosen[knob.name] for i, knob in space.bands.items()}
    usual = blocking(kernel, machine, block, bands, vectorize=bool(space.steps))
    order = tuple(sorted(usual.order, key=lambda axis: axis != chosen.get("first_axis")))
    prefetches, streams = bool(chosen.get("prefetch", 1)), bool(chosen.get("stream"))
    return replace(usual, order=order, prefetches=prefetches, streams=streams)


def _apply_guarded(script: Script, payload: ir.Module) -> None:
    with policy.time_limit():
        remarks = apply(script, payload)
    for remark in remarks:
        if "not thread safe" in remark["message"]:  # upstream only warns, and makes a race
            raise ScheduleError(
                f"the schedule has a data race: {remark['message']}",
                hint="tile reductions with tile_using_for or tile_reduction_using_forall",
                details={"diagnostics": [remark]},
            )
    policy.check_operations(payload.operation)
