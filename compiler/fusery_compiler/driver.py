"""The compiler's three steps: plan a graph, compile each of its kernels, and link them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fusery import targets
from fusery.formats.artifact import Artifact
from fusery.graph import Graph, origin
from fusery.options import Options
from fusery.placement import CPU
from fusery_compiler.backends.cpu import backend
from fusery_compiler.backends.cpu.schedule import space_of
from fusery_compiler.backends.gpu import backend as gpu_backend
from fusery_compiler.ir import dialect
from fusery_compiler.ir.plan import CompiledKernel, Plan
from fusery_compiler.link.linker import link
from fusery_compiler.machines import host_machine
from fusery_compiler.passes import optimize
from fusery_compiler.planner.placement import Placement
from fusery_compiler.planner.planning import make_plan
from fusery_compiler.planner.policy import Policy

Observer = Callable[[str, Any], None]


def plan_graph(
    graph: Graph,
    target: str,
    options: Options,
    observe: Observer | None = None,
    plain_nodes: frozenset[int] | None = frozenset(),
    place: Mapping[str, str] | None = None,
) -> Plan:
    """`plain_nodes` are those that a user's script will see, with None for all of them."""
    placement = Placement.of(targets.resolve(target), place or {})
    policy = Policy(host_machine(target), fuse=options.fuse, placement=placement)
    policy = policy.plain() if plain_nodes is None else replace(policy, plain_nodes=plain_nodes)
    with origin(""):
        return make_plan(optimize(graph, options, observe), graph.slots, policy, observe)


def compile_kernel(
    source: str,
    target: str,
    options: Options,
    choices: Mapping[str, int] | None = None,
    observe: Observer | None = None,
) -> CompiledKernel:
    with origin(""):
        if dialect.device_of(source) != CPU:
            return gpu_backend.compile_kernel(source, options, choices, observe)
        return backend.compile_kernel(source, host_machine(target), options, choices, observe)


def kernel_space(source: str, target: str, options: Options) -> tuple[str, dict[str, int]]:
    """A kernel's built-in script, unresolved, and its default choices."""
    kernel = dialect.read(source)
    if kernel.device != CPU:
        payload = gpu_backend.payload_of(kernel, options)
        return gpu_backend.script_of(payload.script), payload.choices
    space = space_of(kernel, host_machine(target), options.vectorize)
    return space.script, space.defaults


def compile_graph(
    graph: Graph,
    target: str,
    options: Options | None = None,
    place: Mapping[str, str] | None = None,
) -> Artifact:
    """All three steps in this process, with no cache."""
    options = options or Options()
    plan = plan_graph(graph, target, options, place=place)
    kernels = {key: compile_kernel(text, target, options) for key, text in plan.kernels.items()}
    return link(plan, kernels, target)
