"""The compiler's three steps: plan a graph, compile each of its kernels, and link them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fusery.artifact import Artifact
from fusery.graph import Graph, origin
from fusery.options import Options
from fusery_compiler import dialect
from fusery_compiler.cpu import backend
from fusery_compiler.cpu.schedule import space_of
from fusery_compiler.link import link
from fusery_compiler.machines import machine
from fusery_compiler.passes import optimize
from fusery_compiler.plan import CompiledKernel, Plan
from fusery_compiler.planner.planning import make_plan
from fusery_compiler.planner.policy import Policy

Observer = Callable[[str, Any], None]


def plan_graph(
    graph: Graph,
    target: str,
    options: Options,
    observe: Observer | None = None,
    plain_nodes: frozenset[int] | None = frozenset(),
) -> Plan:
    """`plain_nodes` are those that a user's script will see, with None for all of them."""
    policy = Policy(machine(target), fuse=options.fuse)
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
        return backend.compile_kernel(source, machine(target), options, choices, observe)


def kernel_space(source: str, target: str, options: Options) -> tuple[str, dict[str, int]]:
    """A kernel's built-in script, unresolved, and its default choices."""
    space = space_of(dialect.read(source), machine(target), options.vectorize)
    return space.script, space.defaults


def compile_graph(graph: Graph, target: str, options: Options | None = None) -> Artifact:
    """All three steps in this process, with no cache."""
    options = options or Options()
    plan = plan_graph(graph, target, options)
    kernels = {key: compile_kernel(text, target, options) for key, text in plan.kernels.items()}
    return link(plan, kernels, target)
