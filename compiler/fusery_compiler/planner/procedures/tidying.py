"""Drops the statements of a procedure that nothing needs."""

from dataclasses import replace

from fusery_compiler.ir.linear import Register, registers_in
from fusery_compiler.ir.procedures import Block, Branch, Let, Loop, Read, Statement, operands_of


def without_dead_code(block: Block, needed: set[Register] | None = None) -> Block:
    needed = set() if needed is None else needed
    needed.update(registers_in(block.yields))
    kept: list[Statement] = []
    for each in reversed(block.statements):
        if isinstance(each, Let | Read) and each.result not in needed:
            continue
        if isinstance(each, Loop):
            kept.append(replace(each, body=without_dead_code(each.body, needed)))
        elif isinstance(each, Branch):
            yes, no = (without_dead_code(x, needed) for x in (each.yes, each.no))
            kept.append(replace(each, yes=yes, no=no))
        else:
            kept.append(each)
        needed.update(registers_in(operands_of(each)))
    return Block(tuple(reversed(kept)), block.yields)
