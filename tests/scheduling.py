"""Scripts and payloads for the tests of schedules."""

from pathlib import Path

from fusery import targets
from fusery.options import Options
from fusery_compiler import scheduling
from fusery_compiler.driver import link
from tests.compiling import compile_kernel

TILE_AND_VECTORIZE = Path(__file__).parent / "data/schedules/tile_and_vectorize.mlir"
MATCH = '%m = transform.structured.match ops{["linalg.matmul"]} in %root : (!op) -> !op'
MATMUL = """
!t = tensor<64x64xf32>
func.func @product(%a: !t, %b: !t, %c: !t) -> !t {
  %r = linalg.matmul ins(%a, %b : !t, !t) outs(%c : !t) -> !t
  return %r : !t
}"""


def script(*lines, beside="", name="__transform_main", attributes=""):
    """A script whose first line of `lines` is line 5."""
    body = "\n".join(lines)
    return f"""!op = !transform.any_op
!p = !transform.param<i64>
module attributes {{transform.with_named_sequence {attributes}}} {{
transform.named_sequence @{name}(%root: !op {{transform.readonly}}) {{
{body}
transform.yield
}}
{beside}
}}"""


# It looks for nothing in particular, so it applies to every kernel.
EVERY_KERNEL = script("transform.apply_cse to %root : !op")


def planned(graph, text, target="host"):
    text = getattr(text, "text", text)
    return scheduling.plan_scheduled(graph, targets.resolve(target), Options(), text)


def scheduled_artifact(graph, text, target="host", check=True):
    """Built in this process, as a worker would."""
    target = targets.resolve(target)
    plan, recipes = planned(graph, text, target)
    kernels = {}
    for name, source in plan.kernels.items():
        if name in recipes:
            compiled = scheduling.compile_recipe(source, target, Options(), recipes[name])
            kernels[name] = scheduling.check(source, target, compiled) if check else compiled
        else:
            kernels[name] = compile_kernel(source, target, Options())
    return link(plan, kernels, target)


def knob(name, options):
    return f'%{name} = transform.tune.knob<"{name}"> options = {options} -> !p\n'


def alternatives(name, *regions):
    bodies = ", ".join(f"{{\n{region}\ntransform.yield\n}}" for region in regions)
    return f'transform.tune.alternatives<"{name}"> {bodies}'


def at_most(name, limit):
    return f"""transform.smt.constrain_params(%{name}) : (!p) -> () {{
      ^bb0(%x: !smt.int):
      %limit = smt.int.constant {limit}
      %fits = smt.int.cmp le %x, %limit
      smt.assert %fits
      smt.yield
    }}"""


def tiling(sizes):
    """Match the product, and tile it into one loop, `%loop`."""
    parameters = ", !p" * str(sizes).count("%")
    return f"""{MATCH}
    %tile, %loop = transform.structured.tile_using_for %m tile_sizes {sizes}
        : (!op{parameters}) -> (!op, !op)"""
