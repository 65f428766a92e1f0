"""Joins a plan and its compiled kernels into an artifact."""

from collections.abc import Mapping

from fusery import targets
from fusery.documents import canonical_json, digest
from fusery.errors import OutOfMemoryError
from fusery.formats.artifact import (
    ABI_VERSION,
    Artifact,
    Assertion,
    KernelInfo,
    Manifest,
    Memory,
    StepInfo,
)
from fusery.graph.spec import INT64
from fusery.placement import CPU
from fusery.sizes import (
    Condition,
    Dim,
    largest,
)
from fusery_compiler import llvm, native, toolchain
from fusery_compiler.ir.backend import Backend
from fusery_compiler.ir.memory import GpuMemory
from fusery_compiler.ir.plan import (
    Check,
    CompiledKernel,
    Jump,
    Launch,
    Plan,
    Require,
    Step,
    Transfer,
    locations_of,
)
from fusery_compiler.link.tables import ArenaLayout, tables
from fusery_compiler.machines import host_machine

_ADDRESSABLE_BYTES = 2**56
_JUMPS = {"always": "jump", "unless": "branch", "enter": "enter a loop", "repeat": "repeat"}


def warm(target: str) -> None:
    """Do now the work that a first link for this target would have to."""
    native.parts(host_machine(target).platform)
    toolchain.digest()


def link(
    plan: Plan, kernels: Mapping[str, CompiledKernel], target: str, backends: Mapping[str, Backend]
) -> Artifact:
    """The same plan and kernels always give the same bytes."""
    gpu = next((device for device in backends if device != CPU), "")
    on_gpu = GpuMemory.of(plan) if gpu else GpuMemory()
    _check_sizes(plan, on_gpu)
    processor = host_machine(target)
    parts = native.parts(processor.platform)
    table = llvm.emit_data(tables(plan, kernels, processor.target, backends), processor)
    on_cpu = [kernel.code for kernel in kernels.values() if kernel.device == CPU]
    blobs = {
        "library": native.library([parts.entry, table, *on_cpu], processor.platform),
        "runtime": parts.runtime,
        "runner": parts.runner,
        "header": parts.header,
    }
    digests = {role: digest(data) for role, data in blobs.items()}
    infos = {
        name: KernelInfo(
            name, digest(kernel.code), kernel.tasks, kernel.scratch_bytes, kernel.notes
        )
        for name, kernel in kernels.items()
    }
    arena = ArenaLayout.of(plan.run, plan.arena_bytes, kernels)
    manifest = Manifest(
        target=targets.resolve(target),
        gpu=gpu,
        platform=processor.platform,
        cpu_features=tuple(sorted(processor.features)),
        abi=ABI_VERSION,
        inputs=plan.inputs,
        weights=plan.weights,
        outputs=plan.outputs,
        donated=plan.donated,
        memory=Memory(
            arena.scratch_offset,
            arena.scratch_bytes,
            plan.prepared_bytes,
            len(plan.constants),
            on_gpu.arena,
            on_gpu.prepared,
        ),
        kernels=tuple(infos.values()),
        prepare=tuple(_describe(step, plan, bool(gpu)) for step in plan.prepare),
        run=tuple(_describe(step, plan, bool(gpu)) for step in plan.run),
        # With a GPU, the prepared space stands for one library's kernels, and serves no other.
        prepare_digest=digests["library"] if gpu else _prepare_digest(plan, infos),
        blobs=digests,
        toolchain=toolchain.digest(),
        given_dims=plan.given_dims,
        defined_dims=plan.defined_dims,
        largest_buffers=plan.largest_buffers,
        notes={"decisions": plan.decisions} if plan.decisions else {},
    )
    return Artifact(manifest, {digests[role]: data for role, data in blobs.items()})


def _check_sizes(plan: Plan, gpu: GpuMemory) -> None:
    sizes = [plan.arena_bytes, plan.prepare_arena_bytes, plan.prepared_bytes]
    sizes += [gpu.arena, gpu.prepare_arena, gpu.prepared]
    most = max(sizes + [largest(spec.nbytes) for spec in (*plan.inputs, *plan.outputs)])
    if most > _ADDRESSABLE_BYTES:
        raise OutOfMemoryError(
            f"the program needs {most:,} bytes at once, more than any machine has",
            hint="look for a broadcast that you did not mean",
        )


def _describe(step: Step, plan: Plan, beside_gpu: bool) -> StepInfo:
    inputs = {at.index for at, _ in locations_of(step) if at.space == "input"}
    slots = tuple(sorted(inputs - {len(plan.inputs)}))  # the last holds the dims
    match step:
        case Launch():
            only_sizes = beside_gpu and _only_sizes(step, plan)
            return StepInfo(
                step.label, step.kernel, slots, device=step.device, only_sizes=only_sizes
            )
        case Check():
            return StepInfo("check indices", None, slots, step.size, step.slots, origin=step.origin)
        case Require(_, Dim() as dim):
            return StepInfo("check a size", None, slots, bounds=dim, origin=step.origin)
        case Require(_, Condition() as condition):
            return StepInfo("check sizes", None, slots, condition=condition, origin=step.origin)
        case Require(_, Assertion() as assertion):
            return StepInfo("check the data", None, slots, assertion=assertion)
        case Jump():
            return StepInfo(_JUMPS[step.kind], None, slots, target=step.target)
        case Transfer(source, target, length):
            amount = f"{'up to ' if length else ''}{source.nbytes} bytes"
            way = "to" if target.space.startswith("gpu") else "from"
            return StepInfo(f"copy {amount} {way} the GPU", None, slots)
    return StepInfo("connect to the GPU", None, slots)


def _only_sizes(step: Launch, plan: Plan) -> bool:
    """Whether it touches nothing but the dims, and single numbers in the host's arena."""
    dims = ("input", len(plan.inputs)), ("output", len(plan.outputs))
    has_sizes = plan.given_dims or plan.defined_dims or any(isinstance(x, Jump) for x in plan.run)
    return bool(has_sizes) and all(
        (at.space, at.index) in dims or (at.space == "arena" and at.nbytes <= INT64.itemsize)
        for at in step.operands
    )


def _prepare_digest(plan: Plan, kernels: Mapping[str, KernelInfo]) -> str:
    """Covers all but the weights that the prepared bytes depend on."""
    steps = []
    for step in plan.prepare:
        if isinstance(step, Launch):
            # Constants count by value, since those of `run` lie among them and vary with shapes.
            operands = [
                digest(plan.constants[at.index + at.skipped : at.index + at.nbytes])
                if at.space == "constant"
                else vars(at)
                for at in step.operands
            ]
            steps.append([kernels[step.kernel].code, operands])
    return digest(canonical_json([plan.prepared_bytes, steps]))
