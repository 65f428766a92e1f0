"""Puts ops that an emitter has written into a parsed module."""

from collections.abc import Mapping

from mlir import ir

from fusery_compiler.ir.emitter import Emitter, Value, declared


def splice(
    emit: Emitter, arguments: Mapping[Value, ir.Value], before: ir.Operation
) -> list[ir.Operation]:
    """`arguments` gives a real value for each name that the text leaves free."""
    holder = ir.Module.parse(f"func.func @f({declared(list(arguments))}) {{\n{emit}return\n}}")
    block = holder.body.operations[0].regions[0].blocks[0]
    for argument, value in zip(block.arguments, arguments.values()):
        argument.replace_all_uses_with(value)
    ops = [view.operation for view in block][:-1]
    for op in ops:
        op.move_before(before)
    return ops


def replace_op(op: ir.Operation, emit: Emitter, arguments: Mapping[Value, ir.Value]) -> None:
    """The results of the last op that is written stand in for those of `op`."""
    for old, new in zip(op.results, splice(emit, arguments, op)[-1].results):
        old.replace_all_uses_with(new)
    op.erase()
