"""Puts ops that an emitter has written into a parsed module."""

from collections.abc import Iterable

from mlir import ir

from fusery_compiler.ir.emitter import Emitter, Value, declared


def move_body(
    holder: ir.Operation, arguments: Iterable[ir.Value], before: ir.Operation
) -> list[ir.Operation]:
    """Take the ops out of a function or a loop, with these values for its block's arguments."""
    block = holder.regions[0].blocks[0]
    for argument, value in zip(block.arguments, arguments):
        argument.replace_all_uses_with(value)
    ops = [view.operation for view in block][:-1]
    for op in ops:
        op.move_before(before)
    return ops


class Patch(Emitter):
    """Ops that may use values of the module which they are to join."""

    def __init__(self) -> None:
        super().__init__()
        self._used: dict[Value, ir.Value] = {}

    def use(self, value: ir.Value) -> Value:
        name = self.fresh(str(value.type))
        self._used[name] = value
        return name

    def insert(self, before: ir.Operation) -> ir.Operation:
        """Gives the last op."""
        holder = ir.Module.parse(f"func.func @f({declared(list(self._used))}) {{\n{self}return}}")
        return move_body(holder.body.operations[0], self._used.values(), before)[-1]

    def replace(self, op: ir.Operation) -> None:
        """The results of the last op stand in for those of `op`."""
        for old, new in zip(op.results, self.insert(op).results):
            old.replace_all_uses_with(new)
        op.erase()
