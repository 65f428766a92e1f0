"""Sizes as sums, and the checks of indices and sizes that cannot be proved to pass."""

from collections.abc import Mapping
from functools import partial, reduce

from fusery.formats.artifact import Assertion
from fusery.sizes import Condition, Dim, OpenSize
from fusery.sizes.expressions import Applied
from fusery_compiler.ir.linear import ONE, ZERO, Linear, registers_in
from fusery_compiler.ir.procedures import Check, Wrap, Write
from fusery_compiler.planner.procedures.code import Axis, Code, Reason, Report
from fusery_compiler.planner.procedures.facts import HIGHEST
from fusery_compiler.planner.procedures.scalars import assume, binary, exact


def size_of(code: Code, dims: Mapping[Dim, Linear], size: int) -> Linear:
    if not isinstance(size, OpenSize):
        return Linear.of(size)
    if isinstance(size, Dim):
        return dims[size]
    part = partial(size_of, code, dims)
    if isinstance(size, Applied):
        a, b = part(size.a), part(size.b)
        if size.fn == "//":
            return binary(code, "floordiv", a, binary(code, "max", b, ONE))
        return binary(code, size.fn, a, b)
    products = (
        (reduce(partial(binary, code, "mul"), map(part, factors), ONE), count)
        for factors, count in size.terms.items()
    )
    return exact(code, Linear.total(products))


def subscript(code: Code, origin: str, index: Linear, size: Linear, spelled: int) -> Linear:
    """An index into an axis, checked and counted from the start."""

    def checked() -> Linear:
        report, facts = _report(code, Axis(spelled), origin, index, size), code.facts
        if facts.fits(index) and (facts.proves(index) or facts.proves(index * -1 - 1)):
            position = index if facts.proves(index) else index + size
            _check(code, position, size, report)
            return position
        result = code.register(irregular=not code.irregular.isdisjoint(registers_in([index])))
        code.add(Wrap(result, index, size, report))
        assume(code, Linear.of(result))
        assume(code, size - Linear.of(result) - 1)
        return Linear.of(result)

    return code.once((Wrap, index, size), checked)


def define(code: Code, dim: Dim, value: Linear, origin: str) -> Linear:
    value = exact(code, value)
    _check(
        code, value - dim.min, Linear.of(dim.max - dim.min + 1), _report(code, dim, origin, value)
    )
    return value


def require(code: Code, dims: Mapping[Dim, Linear], condition: Condition, origin: str) -> None:
    margin = size_of(code, dims, condition.margin)
    limit = ONE if condition.relation == "==" else Linear.of(HIGHEST)
    _check(code, margin, limit, _report(code, condition, origin, margin))


def ensure(code: Code, assertion: Assertion, flag: Linear) -> None:
    _check(code, flag - 1, ONE, _report(code, assertion, "", flag))


def passing(reason: Reason) -> tuple[int, ...]:
    """What a report holds while no check has failed."""
    if isinstance(reason, Axis):
        return 0, 1
    return (reason.min if isinstance(reason, Dim) else int(isinstance(reason, Assertion)),)


def _check(code: Code, value: Linear, limit: Linear, report: tuple[Write, ...]) -> None:
    if unproved := [claim for claim in (value, limit - value - 1) if not code.facts.proves(claim)]:
        code.add(Check(value, limit, report))
    for claim in unproved:
        assume(code, claim)


def _report(code: Code, reason: Reason, origin: str, *values: Linear) -> tuple[Write, ...]:
    return tuple(
        Write(memory, ZERO, x) for memory, x in zip(code.report(Report(reason, origin)), values)
    )
