"""Procedures: the kernels that light loops become, as statements over scalars and flat memories.

The planner writes one and proves what it can: which checks are needless, and which loops have
independent iterations. A back end decides which of those get vectors and threads.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeAlias, TypeVar

from fusery.graph import Primitive
from fusery.graph.spec import DType
from fusery_compiler.ir.linear import TRUE, Immediate, Linear, Register, Scalar, registers_in

# Beside the binary functions that may be applied in any order, a loop may combine values by:
GREATER, LESS = "greater", "less"  # keeping a value if it compares so, which a NaN never does
IN_ORDER = "add in order"  # adding floats, at most one in each iteration

Order: TypeAlias = Literal["any", "in step", "interleaved"]


@dataclass(frozen=True, eq=False)
class Memory:
    dtype: DType
    size: int  # in elements, at the most

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class MultiplyAdd(Primitive):
    """`a * b + c`, which may be rounded once or twice."""

    tag = "multiplyadd"


@dataclass(frozen=True, eq=False)
class Let:
    result: Register
    op: Primitive  # an elementwise one, or MultiplyAdd
    operands: tuple[Scalar, ...]


@dataclass(frozen=True, eq=False)
class Read:
    result: Register
    memory: Memory
    address: Linear


@dataclass(frozen=True, eq=False)
class Write:
    memory: Memory
    address: Linear
    value: Scalar


@dataclass(frozen=True, eq=False)
class Swap:
    """Two memories of one size trade places, which copies nothing."""

    first: Memory
    second: Memory


@dataclass(frozen=True, eq=False)
class Check:
    """Unless `0 <= value < limit`, as unsigned numbers, write the report and end the procedure."""

    value: Linear
    limit: Linear
    report: tuple[Write, ...]


@dataclass(frozen=True, eq=False)
class Wrap:
    """A check of an index, which counts from the end if it is negative."""

    result: Register
    value: Linear
    limit: Linear
    report: tuple[Write, ...]


@dataclass(frozen=True, eq=False)
class Block:
    statements: tuple["Statement", ...]
    yields: tuple[Scalar, ...] = ()


@dataclass(frozen=True, eq=False)
class Branch:
    results: tuple[Register, ...]
    condition: Scalar
    yes: Block
    no: Block


@dataclass(frozen=True, eq=False)
class Loop:
    """As the graph's: the body yields whether to go on, and then the next carried values.

    With `combiners`, an iteration only combines more into each carried value, and iterations may
    overlap. The `order` says how far:

    any          none touches an element that another writes, unless its memory is `private`
    in step      each statement may run for several iterations at once, before the next does
    interleaved  several may take turns, in their order, at each step of the one loop within
    """

    results: tuple[Register, ...]
    index: Register
    count: Linear
    go: Scalar
    carried: tuple[Register, ...]
    initial: tuple[Scalar, ...]
    private: tuple[Memory, ...]
    body: Block
    typical: int = field(kw_only=True)  # iterations
    most: int = field(kw_only=True)
    combiners: tuple[str, ...] | None = field(kw_only=True)
    order: Order = field(default="any", kw_only=True)


Statement: TypeAlias = Let | Read | Write | Swap | Check | Wrap | Branch | Loop


@dataclass(frozen=True, eq=False)
class Procedure:
    """Any memory but its operands is its own, and starts out with no value."""

    operands: tuple[Memory, ...]
    body: Block


def blocks_of(statement: Statement) -> tuple[Block, ...]:
    if isinstance(statement, Branch):
        return statement.yes, statement.no
    return (statement.body,) if isinstance(statement, Loop) else ()


def operands_of(statement: Statement) -> Sequence[Scalar]:
    """What it reads outside its blocks."""
    match statement:
        case Let(operands=operands):
            return operands
        case Read(address=address):
            return [address]
        case Write(address=address, value=value):
            return [address, value]
        case Check() | Wrap():
            return [statement.value, statement.limit, *(each.value for each in statement.report)]
        case Branch(condition=condition):
            return [condition]
        case Loop():
            return [statement.count, statement.go, *statement.initial]
    return []


def results_of(statement: Statement) -> tuple[Register, ...]:
    if isinstance(statement, Branch | Loop):
        return statement.results
    return (statement.result,) if isinstance(statement, Let | Read | Wrap) else ()


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Each statement, and then those that it holds."""
    for statement in statements:
        yield statement
        if isinstance(statement, Check | Wrap):
            yield from statement.report
        for block in blocks_of(statement):
            yield from walk(block.statements)


def is_tight(loop: Loop) -> bool:
    """Whether it runs for its whole count, and holds no loop."""
    is_counted = loop.go == loop.body.yields[0] == TRUE
    return is_counted and not any(isinstance(each, Loop) for each in walk(loop.body.statements))


def only_row(loop: Loop) -> Loop | None:
    """The one loop within, if it is tight and as long in every iteration."""
    inner = [each for each in walk(loop.body.statements) if isinstance(each, Loop)]
    if len(inner) != 1 or inner[0] not in loop.body.statements or not is_tight(inner[0]):
        return None
    return inner[0] if defined_in([loop]).isdisjoint(registers_in([inner[0].count])) else None


def memories_in(statements: Sequence[Statement]) -> list[Memory]:
    found: list[Memory] = []
    for each in walk(statements):
        if isinstance(each, Swap):
            found += [each.first, each.second]
        elif isinstance(each, Read | Write):
            found.append(each.memory)
    return list(dict.fromkeys(found))


def defined_in(statements: Sequence[Statement]) -> set[Register]:
    found: set[Register] = set()
    for each in walk(statements):
        found.update(results_of(each))
        found.update((each.index, *each.carried) if isinstance(each, Loop) else ())
    return found


def free_registers(statement: Statement) -> list[Register]:
    """Those from outside it that it reads."""
    inner, own = list(walk([statement])), defined_in([statement])
    read = [x for each in inner for x in operands_of(each)]
    read += [x for each in inner for block in blocks_of(each) for x in block.yields]
    return [x for x in dict.fromkeys(registers_in(read)) if x not in own]


Part = TypeVar("Part")


def changed(part: Part, change: Callable[[Any], Any]) -> Part:
    """A statement, a block or a tuple, with `change` applied to each scalar and memory in it."""
    thing: Any = part
    if isinstance(thing, Linear | Register | Immediate | Memory):
        thing = change(thing)
    elif isinstance(thing, tuple):
        thing = tuple(changed(x, change) for x in thing)
    elif isinstance(thing, Statement | Block):
        new = {each.name: changed(getattr(thing, each.name), change) for each in fields(thing)}
        thing = replace(thing, **new)
    result: Part = thing
    return result
