"""Carries in a register an element that every iteration of a loop would read and write.

`y[i] += ...` in a loop over k is then a sum like any other.
"""

from collections.abc import Sequence
from dataclasses import replace

from fusery.graph.primitives import Cast
from fusery_compiler.ir.linear import Scalar, registers_in, scalar_of
from fusery_compiler.ir.procedures import Block, Branch, Let, Loop, Read, Statement, Write, walk
from fusery_compiler.planner.procedures.code import Access, Code
from fusery_compiler.planner.procedures.dependence import may_meet

_MOST = 16  # elements in one loop


def promoted(
    code: Code, loop: Loop, accesses: Sequence[Access]
) -> tuple[Loop, list[Access], list[Access], list[Access]]:
    """The new loop, its accesses, and the reads and the writes that must go around it."""
    before, after, left = [], [], list(accesses)
    for group in _fixed_elements(code, loop.body, accesses):
        own = {x.statement for x in group}
        write = next(x.statement for x in group if isinstance(x.statement, Write))
        first, last = (code.register(write.memory.dtype, irregular=True) for _ in range(2))
        with code.block():
            carried = code.register(first.dtype, irregular=True)
            body = _threaded(code, loop.body, own, scalar_of(carried))
        loop = replace(loop, body=body, initial=(*loop.initial, scalar_of(first)))
        loop = replace(loop, carried=(*loop.carried, carried), results=(*loop.results, last))
        element = group[0]._replace(facts=code.facts)
        before.append(element._replace(statement=Read(first, write.memory, write.address)))
        after.append(element._replace(statement=replace(write, value=scalar_of(last))))
        left = [x for x in left if x.statement not in own]
    return loop, left, before, after


def _fixed_elements(code: Code, body: Block, accesses: Sequence[Access]) -> list[list[Access]]:
    """The accesses to each such element. It must be safe to touch before the loop."""
    groups: dict[object, list[Access]] = {}
    for access in accesses:
        registers = registers_in(access.subscripts)
        if access.frame is not None and not any(map(code.is_inner, registers)):
            groups.setdefault((access.memory, access.frame, access.subscripts), []).append(access)
    inner = {x for each in walk(body.statements) if isinstance(each, Loop) for x in walk([each])}
    found = []
    for group in groups.values():
        writes = [x.statement for x in group if isinstance(x.statement, Write)]
        element = group[0]._replace(facts=code.facts)
        others = (x for x in accesses if not any(x is each for each in group))
        if (
            writes
            and inner.isdisjoint(writes)
            and not any(map(code.is_inner, registers_in([writes[0].address])))
            and code.facts.proves_within(element.subscripts, element.frame or ())
            and not any(may_meet(element, x) for x in others)
        ):
            found.append(group)
    return found[:_MOST]


def _threaded(code: Code, block: Block, own: set[Statement], value: Scalar) -> Block:
    """The block without its `own` reads and writes. It also yields the element's last value."""
    statements: list[Statement] = []
    for each in block.statements:
        if isinstance(each, Write) and each in own:
            value = each.value
        elif isinstance(each, Read) and each in own:
            statements.append(Let(each.result, Cast(value.dtype), (value,)))
        elif own.isdisjoint(walk([each])):
            statements.append(each)
        elif isinstance(each, Branch):
            yes, no = (_threaded(code, x, own, value) for x in (each.yes, each.no))
            result = code.register(value.dtype, irregular=True)
            statements.append(replace(each, results=(*each.results, result), yes=yes, no=no))
            value = scalar_of(result)
        else:
            assert isinstance(each, Loop), "which only reads it"
            body = _threaded(code, each.body, own, value)
            statements.append(replace(each, body=replace(body, yields=each.body.yields)))
    return Block(tuple(statements), (*block.yields, value))
