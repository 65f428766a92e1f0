"""Cut a graph into kernels, hoist those that need only weights, and lay out their memory."""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from fusery.graph import Graph, Node, origin, topological
from fusery.graph.graph import input_of
from fusery.graph.node import on_device
from fusery.graph.primitives import Fourier
from fusery.graph.spec import INT64
from fusery_compiler.ir import dialect, memory
from fusery_compiler.ir.kernel import Buffer, Kernel
from fusery_compiler.ir.label import label
from fusery_compiler.ir.pass_events import Observer
from fusery_compiler.ir.plan import (
    Check,
    Connect,
    Jump,
    Launch,
    Location,
    Plan,
    Require,
    Step,
    Transfer,
)
from fusery_compiler.passes import Pass, everywhere, run_passes
from fusery_compiler.planner import placement, room
from fusery_compiler.planner.blocks import Block, Exit
from fusery_compiler.planner.bodies import adapt_bodies
from fusery_compiler.planner.checks import Bounds, Requirement
from fusery_compiler.planner.convolution import expand_windows
from fusery_compiler.planner.copies import with_shared_copies
from fusery_compiler.planner.cropping import cropped
from fusery_compiler.planner.extremes import search_one_part
from fusery_compiler.planner.fourier import expand_transforms
from fusery_compiler.planner.fusion import Refusal, fuse
from fusery_compiler.planner.policy import Policy
from fusery_compiler.planner.program import Program
from fusery_compiler.planner.quantized import keep_narrow
from fusery_compiler.planner.requantizing import fold_scales
from fusery_compiler.planner.rows import skip_unused_rows
from fusery_compiler.planner.scales import absorb_scales
from fusery_compiler.planner.softmaxes import find_attention
from fusery_compiler.planner.sorts import without_indices
from fusery_compiler.planner.staging import stage_graph
from fusery_compiler.planner.symmetry import halve_symmetric
from fusery_compiler.planner.transfers import Move, Work, measure_crossings, with_transfers


@dataclass(frozen=True)
class Fusion:
    """A graph's kernels, one for each Launch of its plan, and the fusions that were refused."""

    graph: Graph
    prepare: list[Kernel]
    run: list[Kernel]
    refusals: list[Refusal]


def make_plan(graph: Graph, source: Graph, policy: Policy, observe: Observer | None = None) -> Plan:
    """`source` is the graph before optimisation, which may drop inputs, dims and conditions."""
    slots = source.slots
    passes = [absorb_scales, Pass("place", policy.placement.place)]
    if any(isinstance(node.op, Fourier) for node in graph.every_node):
        passes.insert(1, expand_transforms)
    if policy.fuse and (only := policy.placement.only_backend) and only.traits.attention:
        passes.insert(0, find_attention)
    graph = everywhere(skip_unused_rows)(adapt_bodies(graph))
    graph = run_passes(graph, [Pass(x.name, everywhere(x)) for x in passes], observe)
    graph = everywhere(partial(_expanded, policy=policy))(graph)
    placement.verify(graph, blame="expand_windows")
    program = stage_graph(graph, source, policy)
    measure_crossings(program)
    at_load = _set_apart_for_load(program)
    if policy.fuse and not policy.is_scripted:
        at_load.stages = with_shared_copies(at_load.stages)
    (early, early_refusals), (blocks, refusals) = (
        fuse(program, [at_load]),
        fuse(program, program.blocks),
    )
    prepare, run = early[at_load], [kernel for kernels in blocks.values() for kernel in kernels]
    if observe:
        observe("expand_windows", graph)
        observe("fuse", Fusion(graph, prepare, run, early_refusals + refusals))

    allocator = _Allocator(program, slots)
    connect = allocator.connect() if any(map(program.is_on_gpu, (*prepare, *run))) else ()
    at_load_work, per_call_work = with_transfers(program, prepare, blocks)
    prepare_steps, prepare_arena = allocator.steps(connect, {at_load: at_load_work})
    run_steps, arena = allocator.steps(allocator.checks_of_given_dims(), per_call_work)
    plan = Plan(
        inputs=tuple(node.spec for node in slots),
        weights=tuple(i for i, node in enumerate(slots) if input_of(node).weight),
        outputs=tuple(node.spec for node in graph.outputs),
        donated=tuple((index, slots.index(node)) for index, node in graph.donated.items()),
        kernels=allocator.sources,
        prepare=prepare_steps,
        run=run_steps,
        arena_bytes=arena,
        prepare_arena_bytes=prepare_arena,
        prepared_bytes=allocator.prepared["prepared"].size,
        constants=bytes(allocator.constants),
        given_dims=source.given_dims,
        defined_dims=tuple(source.defined_dims),
        largest_buffers=room.largest_buffers(run, allocator.offsets),
    )
    room.check_bounds(plan)
    return plan


def _set_apart_for_load(program: Program) -> Block:
    """Takes from a program the stages that need only weights."""
    at_load = [stage for stage in program.stages if stage.target.buffer.space == "prepared"]
    for block in program.blocks:
        block.stages = [stage for stage in block.stages if stage.target.buffer.space != "prepared"]
    kept = {access.buffer for stage in program.stages for access in stage.reads}
    for stage in at_load:  # what only other hoisted work reads need not outlive the load
        if stage.target.buffer not in kept:
            stage.target.buffer.space = "arena"
    return Block(at_load)


def _expanded(graph: Graph, policy: Policy) -> Graph:
    def rule(node: Node) -> Node:
        with origin(node.origin), on_device(node.device):
            for shortcut in (halve_symmetric, without_indices, search_one_part):
                node = shortcut(node, policy)
            return policy.on(node.device).backend.rewrite(node)

    return fold_scales(keep_narrow(expand_windows(graph, policy), policy)).rewrite(rule)


class _Allocator:
    def __init__(self, program: Program, slots: tuple[Node, ...]) -> None:
        self.backends = program.policy.placement.backends
        self.checks = program.checks
        indices = [check.indices for check in self.checks if isinstance(check, Bounds)]
        self.slots_behind = _slots_behind(indices, slots)
        self.sources: dict[str, str] = {}
        self.prepared = {"prepared": memory.Arena(), "gpu_prepared": memory.Arena()}
        self.constants = bytearray()
        self.offsets: dict[Buffer, int] = {}

    def connect(self) -> tuple[Connect]:
        return (Connect(Location("prepared", self.prepared["prepared"].allocate(8), 8)),)

    def checks_of_given_dims(self) -> list[Step]:
        return [self._check(each) for each in self.checks if each.buffers[0].space == "input"]

    def steps(
        self, first: Sequence[Step], blocks: Mapping[Block, Sequence[Work]]
    ) -> tuple[tuple[Step, ...], int]:
        """These steps, then those that run the blocks, and the size of the host's arena."""
        kernels: list[Work | Exit] = []
        starts = {}
        for block, work in blocks.items():
            starts[block] = len(kernels)
            kernels += [*work, *filter(None, [block.exit])]
        touched = [list(kernel.operands) for kernel in kernels]
        checks = self._checks(kernels)
        for buffers, due in zip(touched, checks):
            buffers += [buffer for check in due for buffer in check.buffers]
        for end, exit in enumerate(kernels):
            if isinstance(exit, Exit) and (start := starts[exit.target]) <= end:
                # What a loop takes from before it must last for the next step too.
                earlier = {buffer for buffers in touched[:start] for buffer in buffers}
                inside = (buffer for buffers in touched[start:end] for buffer in buffers)
                touched[end] += dict.fromkeys(filter(earlier.__contains__, inside))

        def can_replace(step: int, new: Buffer, old: Buffer) -> bool:
            kernel = kernels[step]
            return isinstance(kernel, Kernel) and memory.kernel_can_replace(kernel, new, old)

        for space in ("gpu_arena", "arena"):
            sizes = {b: b.nbytes for buffers in touched for b in buffers if b.space == space}
            offsets, size = memory.lay_out(touched, sizes, can_replace)
            self.offsets |= offsets
        steps, numbers = (
            list(first),
            list(accumulate((1 + len(x) for x in checks), initial=len(first))),
        )
        for kernel, due in zip(kernels, checks):
            if isinstance(kernel, Exit):
                operands = tuple(map(self._locate, kernel.operands))
                steps.append(Jump(kernel.kind, operands, numbers[starts[kernel.target]]))
            else:
                steps += [self._launch(kernel), *map(self._check, due)]
        return tuple(steps), size

    def _checks(self, kernels: Sequence[Work | Exit]) -> list[list[Bounds | Requirement]]:
        """For each kernel, the checks that have all that they read once it has run."""
        written = {buffer: i for i, kernel in enumerate(kernels) for buffer in kernel.written}
        due: list[list[Bounds | Requirement]] = [[] for _ in kernels]
        for check in self.checks:
            if all(buffer in written for buffer in check.buffers):
                due[max(written[buffer] for buffer in check.buffers)].append(check)
        return due

    def _launch(self, kernel: Work) -> Launch | Transfer:
        if isinstance(kernel, Move):
            return Transfer(*map(self._locate, kernel.operands))
        if kernel.call:
            source, starts = kernel.call
            skipped = [start.offset * start.buffer.dtype.itemsize for start in starts]
        else:
            crops = self.backends[kernel.device].traits.offset_operands
            general, skipped = cropped(kernel) if crops else (kernel, [0] * len(kernel.operands))
            source = dialect.write(general)
        digest = hashlib.sha256(source.encode()).hexdigest()
        self.sources[digest] = source
        written = tuple(buffer in kernel.written for buffer in kernel.operands)
        whole = map(self._locate, kernel.operands)
        operands = tuple(replace(at, skipped=count) for at, count in zip(whole, skipped))
        return Launch(digest, operands, written, label(kernel), kernel.device)

    def _check(self, check: Bounds | Requirement) -> Step:
        operands = tuple(map(self._locate, check.buffers))
        if isinstance(check, Bounds):
            sources = tuple(sorted(self.slots_behind[check.indices]))
            return Check(operands, check.size, sources, check.origin)
        value = replace(operands[0], skipped=check.value.offset * INT64.itemsize)
        ends = Buffer(2, INT64, "constant", data=struct.pack("<qq", *check.range))
        return Require((value, self._locate(ends)), check.reason, check.origin)

    def _locate(self, buffer: Buffer) -> Location:
        if buffer.space in ("input", "output", "gpu_input", "gpu_output"):
            return Location(buffer.space, buffer.index, buffer.nbytes)
        if buffer not in self.offsets and buffer.space in self.prepared:
            self.offsets[buffer] = self.prepared[buffer.space].allocate(buffer.nbytes)
        elif buffer not in self.offsets:
            self.offsets[buffer] = len(self.constants)
            self.constants += buffer.data.ljust(memory.aligned(buffer.nbytes), b"\0")
        return Location(buffer.space, self.offsets[buffer], buffer.nbytes)


def _slots_behind(roots: list[Node], slots: tuple[Node, ...]) -> dict[Node, frozenset[int]]:
    """For each of these nodes, the inputs that it depends on."""
    found = {node: frozenset([index]) for index, node in enumerate(slots)}
    for node in topological(roots):
        if node not in found:
            found[node] = frozenset().union(*(found[x] for x in node.operands))
    return found
