"""The procedure being written: its open blocks, what is known in each, and its accesses."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

from fusery.formats.artifact import Assertion
from fusery.graph import Primitive
from fusery.graph.spec import INT64, DType
from fusery.sizes import Condition, Dim
from fusery_compiler.ir.linear import Linear, Register, Scalar, registers_in
from fusery_compiler.ir.procedures import Block, Let, Memory, Read, Statement
from fusery_compiler.planner.procedures.facts import Facts


@dataclass(frozen=True)
class Axis:
    """One that an index must lie in."""

    size: int


Index: TypeAlias = tuple[Linear, ...]
Reason: TypeAlias = Dim | Condition | Assertion | Axis  # for a check
T = TypeVar("T")


class Report(NamedTuple):
    reason: Reason
    origin: str


_MOST_REGISTERS = 40_000


class TooHeavyError(Exception):
    """The loop is left to the table of steps."""


class Access(NamedTuple):
    """One element of a memory, which is seen as an array of the shape `frame`."""

    memory: Memory
    frame: Index | None  # None for any element
    subscripts: Index
    facts: Facts
    statement: Statement


@dataclass
class Scope:
    facts: Facts
    repeats: bool = False  # whether it is the body of a loop
    statements: list[Statement] = field(default_factory=list)
    known: dict[Hashable, Any] = field(default_factory=dict)  # what need not be written again

    def closed(self, yields: Sequence[Scalar] = ()) -> Block:
        return Block(tuple(self.statements), tuple(yields))


class Code:
    def __init__(self) -> None:
        self.scopes = [Scope(Facts())]
        self.accesses: list[Access] = []
        self.memories: list[Memory] = []
        self.constants: dict[tuple[DType, bytes], Memory] = {}
        self.reports: dict[Report, tuple[Memory, ...]] = {}
        self.depths: dict[Register, int] = {}  # of the block that gives each its value
        self.definitions: dict[Register, Let] = {}
        self.irregular: set[Register] = set()  # those that data decides, within a loop
        self._numbers = itertools.count()

    @property
    def facts(self) -> Facts:
        return self.scopes[-1].facts

    @facts.setter
    def facts(self, facts: Facts) -> None:
        self.scopes[-1].facts = facts

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    @contextmanager
    def block(self, repeats: bool = False) -> Iterator[Scope]:
        self.scopes.append(Scope(self.facts, repeats))
        yield self.scopes[-1]
        self.scopes.pop()

    @contextmanager
    def trial(self) -> Iterator[list[Access]]:
        """A block that is thrown away. The list then holds its accesses."""
        start, found = len(self.accesses), list[Access]()
        with self.block(repeats=True):  # so that what is read for all of it outlasts it
            yield found
        found += self.accesses[start:]
        del self.accesses[start:]

    def is_inner(self, register: Register) -> bool:
        """Whether it belongs to a block that has just been closed."""
        return self.depths[register] > self.depth

    def add(self, statement: Statement) -> None:
        self.scopes[-1].statements.append(statement)

    def register(self, dtype: DType = INT64, irregular: bool = False) -> Register:
        register = Register(next(self._numbers), dtype)
        if register.number > _MOST_REGISTERS:
            raise TooHeavyError
        self.depths[register] = self.depth
        if irregular and self.depth:
            self.irregular.add(register)
        return register

    def memory(self, dtype: DType, size: int) -> Memory:
        self.memories.append(Memory(dtype, size))
        return self.memories[-1]

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for this key in an open block, or else gives now."""
        for scope in reversed(self.scopes):
            if key in scope.known:
                found: T = scope.known[key]
                return found
        found = self.scopes[-1].known[key] = make()
        return found

    def let(self, op: Primitive, operands: Sequence[Scalar], dtype: DType, hoist: bool) -> Register:
        """To `hoist` is to write it in the outermost block that has its operands."""
        read, key = registers_in(operands), (Let, op, *operands)
        for scope in self.scopes:
            if found := scope.known.get(key):
                assert isinstance(found, Register)
                return found
        result = self.register(dtype, not self.irregular.isdisjoint(read))
        if hoist:
            self.depths[result] = max((self.depths[x] for x in read), default=0)
        scope = self.scopes[self.depths[result]]
        scope.known[key], self.definitions[result] = result, Let(result, op, tuple(operands))
        scope.statements.append(self.definitions[result])
        return result

    def read(self, memory: Memory, address: Linear, value: Hashable, depth: int) -> Read:
        """Written once for each `value` that the memory holds, in the block at that depth."""
        key = Read, value, address
        scope = next((x for x in self.scopes if key in x.known), self.scopes[depth])
        if key not in scope.known:
            result = self.register(memory.dtype, irregular=depth > 0)
            scope.known[key], self.depths[result] = Read(result, memory, address), depth
            scope.statements.append(scope.known[key])
        found: Read = scope.known[key]
        return found

    def definition(self, x: Scalar) -> Let | None:
        return self.definitions.get(x) if isinstance(x, Register) else None

    def report(self, report: Report) -> tuple[Memory, ...]:
        """Where a failed check leaves its value and, for an index, the size of the axis."""
        count = 2 if isinstance(report.reason, Axis) else 1
        return self.reports.setdefault(report, tuple(Memory(INT64, 1) for _ in range(count)))
