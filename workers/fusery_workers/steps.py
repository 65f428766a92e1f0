"""The compiler's steps as the sandbox calls them, with JSON values and bytes in and out.

Only the fork server imports this module. A worker names its functions, and never loads MLIR.
"""

from fusery import targets
from fusery.documents import Data
from fusery.graph import Graph, Spec, ops
from fusery.graph.primitives import Input
from fusery.options import Options
from fusery_compiler import driver, scheduling
from fusery_compiler.ir import plan_format
from fusery_compiler.link import linker


def plan(
    graph: bytes,
    target: str,
    options: Data,
    schedule: Data | None = None,
    place: Data | None = None,
) -> Data:
    parsed = Graph.from_json(graph)
    planned, recipes = scheduling.plan_scheduled(
        parsed, target, Options.of(options), schedule, place=place
    )
    return {
        "graph": parsed.hash,
        "plan": plan_format.encode_plan(planned),
        "recipes": {name: {"digest": x.digest, "fields": vars(x)} for name, x in recipes.items()},
    }


def compile_kernel(source: str, target: str, options: Data, recipe: Data | None = None) -> bytes:
    """Whatever a schedule has had a hand in is checked."""
    how, parsed = scheduling.Recipe(**recipe or {}), Options.of(options)
    compiled = scheduling.compile_recipe(source, target, parsed, how)
    if recipe or parsed.check:
        compiled = scheduling.check(source, target, compiled)
    return plan_format.encode_kernel(compiled)


def link_plan(plan: bytes, kernels: dict[str, bytes], target: str) -> Data:
    compiled = {name: plan_format.decode_kernel(data) for name, data in kernels.items()}
    artifact = driver.link(plan_format.decode_plan(plan), compiled, target)
    return {"manifest": artifact.manifest.to_bytes(), "blobs": dict(artifact.blobs)}


def warm_up() -> None:
    """Build a trifle, so that every child inherits what the compiler sets up on first use."""
    target, x = targets.host(), Input("x", Spec((64,)))()
    linker.warm(target)
    planned = driver.plan_graph(Graph([ops.unary("exp", x) + x]), target, Options())
    for source in planned.kernels.values():
        driver.compile_kernel(source, target, Options())
