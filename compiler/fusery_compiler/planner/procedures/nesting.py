"""A loop or a branch within a procedure. Its scalars are carried in registers, and each array
among its results has a *home*, which its bodies may update and in which they leave that result."""

from collections.abc import Callable, Sequence
from functools import partial

from fusery.graph import Graph
from fusery.graph.control import Cond, Loop
from fusery_compiler.ir.linear import TRUE, Linear, Scalar, as_linear
from fusery_compiler.planner.procedures import arrays, control, copies, speculation
from fusery_compiler.planner.procedures.arrays import Array, only, splat
from fusery_compiler.planner.procedures.code import Code
from fusery_compiler.planner.procedures.rules import Sizes
from fusery_compiler.planner.versions import overwritten_by

WriteBody = Callable[[Graph, Sequence[Array]], list[Array]]


def results_of(
    code: Code, op: Loop | Cond, operands: Sequence[Array], sizes: Sizes, write_body: WriteBody
) -> list[Array]:
    """The operands that are homes must be writable, and no others."""
    given, specs = overwritten_by(op), op.results
    homes = {
        i: operands[given[i]] if i in given else arrays.blank(code, spec.dtype, sizes(spec.shape))
        for i, spec in enumerate(specs)
        if spec.size != 1
    }
    scalars = [i for i in range(len(specs)) if i not in homes]

    def run(body: Graph, arguments: Sequence[Array]) -> list[Scalar]:
        fresh = [arrays.renewed(code, x) if x.is_writable else x for x in arguments]
        outputs = write_body(body, fresh)
        again, results = outputs[: -len(specs)], outputs[-len(specs) :]
        yields = [only(code, x) for x in (*again, *(results[i] for i in scalars))]
        copies.settle(code, list(homes.values()), [results[i] for i in homes])
        return yields

    def step(index: Linear, *carried: Scalar) -> list[Scalar]:
        arguments = list(operands[2:])
        for i, value in zip(scalars, carried):
            arguments[i] = splat(value, arguments[i].shape)
        return run(op.bodies[0], [splat(index), *arguments])

    if isinstance(op, Loop):
        count, go = as_linear(only(code, operands[0])), only(code, operands[1])
        initial = [only(code, operands[given[i]]) for i in scalars]
        is_innermost = not any(isinstance(x.op, Loop) for x in op.bodies[0].every_node)
        if go == TRUE and op.is_counted and is_innermost:
            found = speculation.loop(code, count, step, initial)
        else:
            found = control.loop(code, count, step, initial, go)
    else:
        yes, no = (partial(run, body, operands[1:]) for body in op.bodies)
        found = control.branch(code, only(code, operands[0]), yes, no)
    results = {i: splat(x, sizes(specs[i].shape)) for i, x in zip(scalars, found)}
    results |= {i: arrays.renewed(code, home) for i, home in homes.items()}
    return [results[i] for i in range(len(specs))]
