"""The compiler's steps as the sandbox calls them, with JSON values and bytes in and out.

Only the fork server imports this module. A worker names its functions, and never loads MLIR.
"""

from fusery import targets
from fusery.graph import Graph, Spec, ops
from fusery.graph.primitives import Input
from fusery.options import Options
from fusery.protocol import Data
from fusery_compiler import driver, link, plan_format


def plan(graph: bytes, target: str, options: Data) -> Data:
    parsed = Graph.from_json(graph)
    planned = driver.plan_graph(parsed, target, Options.of(options))
    return {"graph": parsed.hash, "plan": plan_format.encode_plan(planned)}


def compile_kernel(source: str, target: str, options: Data) -> bytes:
    return plan_format.encode_kernel(driver.compile_kernel(source, target, Options.of(options)))


def link_plan(plan: bytes, kernels: dict[str, bytes], target: str) -> Data:
    compiled = {name: plan_format.decode_kernel(data) for name, data in kernels.items()}
    artifact = link.link(plan_format.decode_plan(plan), compiled, target)
    return {"manifest": artifact.manifest.to_bytes(), "blobs": dict(artifact.blobs)}


def warm_up() -> None:
    """Build a trifle, so that every child inherits what the compiler sets up on first use."""
    target, x = targets.host(), Input("x", Spec((64,)))()
    link.warm(target)
    planned = driver.plan_graph(Graph([ops.unary("exp", x) + x]), target, Options())
    for source in planned.kernels.values():
        driver.compile_kernel(source, target, Options())
