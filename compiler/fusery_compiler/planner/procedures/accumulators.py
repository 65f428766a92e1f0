"""Finds the carried values that iterations only combine more into, as sums, counts and extremes."""

from collections.abc import Sequence

from fusery.graph.primitives import Binary, Cast, Compare, Select
from fusery.graph.spec import kind_of
from fusery_compiler.ir.linear import FALSE, TRUE, Linear, Register, Scalar, registers_in
from fusery_compiler.ir.procedures import (
    GREATER,
    IN_ORDER,
    LESS,
    Block,
    Branch,
    Let,
    Loop,
    Statement,
    operands_of,
)

_IN_ANY_ORDER = ("add", "mul", "max", "min", "and", "or", "xor")


class _ObservedError(Exception):
    """Something depends on the value so far."""


def combiner_of(body: Block, carried: Register, position: int) -> str | None:
    """How the body combines into what it yields at a position, if it does nothing else with it."""
    flow = _Flow(carried)
    try:
        flow.follow(body.statements)
        flow.ignores([*body.yields[:position], *body.yields[position + 1 :]])
        steps = flow.carries(body.yields[position])
    except _ObservedError:
        return None
    if len(flow.fns) != 1:
        return None
    (fn,) = flow.fns
    if kind_of(carried.dtype) == "f" and fn in ("add", "mul"):  # which round
        return IN_ORDER if fn == "add" and steps == 1 else None
    return fn


class _Flow:
    def __init__(self, carried: Register) -> None:
        self.steps = {carried: 0}  # the values so far, with how much may have gone into each
        self.tests: dict[Register, tuple[str, Scalar, Scalar]] = {}  # of whether to replace one
        self.fns: set[str] = set()

    def reads(self, x: Scalar) -> bool:
        return any(each in self.steps or each in self.tests for each in registers_in([x]))

    def ignores(self, scalars: Sequence[Scalar]) -> None:
        if any(map(self.reads, scalars)):
            raise _ObservedError

    def carries(self, x: Scalar) -> int:
        if x in (TRUE, FALSE):  # as in `if change > tolerance: done = False`
            self.fns.add("or" if x == TRUE else "and")
            return 1
        held = [each for each in registers_in([x]) if self.reads(each)]
        if len(held) != 1 or held[0] in self.tests:
            raise _ObservedError
        if isinstance(x, Linear) and x != Linear.of(held[0]):
            self.fns.add("add")
            if x.factor(held[0]) != 1:
                raise _ObservedError
        return self.steps[held[0]]

    def follow(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Let() if any(map(self.reads, statement.operands)):
                    self._let(statement)
                case Branch(results, condition, yes, no):
                    self.ignores([condition])
                    self.follow([*yes.statements, *no.statements])
                    for result, *options in zip(results, yes.yields, no.yields):
                        if any(map(self.reads, options)):
                            self.steps[result] = max(map(self.carries, options))
                case Loop():
                    self._loop(statement)
                case _:
                    self.ignores(operands_of(statement))

    def _let(self, let: Let) -> None:
        match let.op, let.operands:
            case Binary(fn), (a, b) if fn in _IN_ANY_ORDER or (fn == "sub" and self.reads(a)):
                total, term = (a, b) if self.reads(a) else (b, a)
                self.ignores([term])
                self.fns.add("add" if fn == "sub" else fn)
                self.steps[let.result] = self.carries(total) + 1
            case Cast(dtype), (a,) if dtype == a.dtype:
                self.steps[let.result] = self.carries(a)
            case Compare("lt" | "le"), (a, b) if self.reads(a) != self.reads(b):
                self.tests[let.result] = (GREATER, b, a) if self.reads(a) else (LESS, a, b)
            case Select(), (Register() as test, new, old) if test in self.tests:
                if self.tests[test][1:] != (new, old):
                    raise _ObservedError
                self.fns.add(self.tests[test][0])
                self.steps[let.result] = self.carries(old) + 1
            case Select(), (condition, a, b):
                self.ignores([condition])
                self.steps[let.result] = max(self.carries(a), self.carries(b))
            case _:
                raise _ObservedError

    def _loop(self, loop: Loop) -> None:
        self.ignores([loop.count, loop.go])
        passed = [i for i, x in enumerate(loop.initial) if self.reads(x)]
        self.steps |= {loop.carried[i]: self.carries(loop.initial[i]) for i in passed}
        self.follow(loop.body.statements)
        self.ignores([x for i, x in enumerate(loop.body.yields, -1) if i not in passed])
        self.steps |= {loop.results[i]: self.carries(loop.body.yields[i + 1]) + 2 for i in passed}
