"""Arithmetic on scalars. Integers are simplified by what is known of them, and add to it."""

from typing import Any

import numpy as np

from fusery.graph import Spec
from fusery.graph.primitives import Binary, Cast, Compare, Elementwise, Select, Unary
from fusery.graph.spec import BOOL, INT64, kind_of
from fusery_compiler.ir.linear import (
    FALSE,
    TRUE,
    ZERO,
    Linear,
    Register,
    Scalar,
    as_linear,
    literal,
    registers_in,
    scalar_of,
    value_of,
)
from fusery_compiler.planner.procedures.code import Code
from fusery_compiler.planner.procedures.facts import Range, limits

_MOST_TERMS, _LARGEST_FACTOR = 8, 2**40  # of a sum that is not given a register
_DIVISIONS = ("div", "floordiv", "mod", "fmod")


def apply(code: Code, op: Elementwise, *operands: Scalar) -> Scalar:
    return code.once((op, *operands), lambda: _simplified(code, op, *operands))


def binary(code: Code, fn: str, a: Linear, b: Linear) -> Linear:
    return as_linear(apply(code, Binary(fn), a, b))


def exact(code: Code, x: Linear) -> Linear:
    """x as a sum of which claims may be made."""
    return x if code.facts.fits(x) else Linear.of(code.let(Cast(INT64), [x], INT64, hoist=True))


def assume(code: Code, claim: Linear) -> None:
    """From `max(a, b) > c` follows `a > c`, if b cannot be."""
    code.facts = code.facts.claiming(claim)
    for register, factor in claim.terms:
        let = code.definitions.get(register)
        if let and let.op == Binary("max" if factor > 0 else "min"):
            a, b = map(as_linear, let.operands)
            for kept, other in ((a, b), (b, a)) if code.facts.fits(a, b) else ():
                if code.facts.proves(claim.at({register: other}) * -1 - 1):
                    assume(code, claim.at({register: kept}))
                    break


def assume_that(code: Code, condition: Scalar, holds: bool) -> None:
    let = code.definition(condition)
    if let is None:
        return
    match let.op, let.operands:
        case Unary("not"), (x,):
            assume_that(code, x, not holds)
        case Binary(fn), (a, b) if fn == ("and" if holds else "or"):
            assume_that(code, a, holds)
            assume_that(code, b, holds)
        case Compare(fn), (Linear() as a, Linear() as b) if code.facts.fits(a, b):
            for claim in _claims(code, fn, b - a, holds):
                assume(code, claim)


def _claims(code: Code, fn: str, margin: Linear, holds: bool) -> list[Linear]:
    if fn in ("lt", "le"):
        claim = margin - int(fn == "lt")
        return [claim if holds else claim * -1 - 1]
    sides = [margin, margin * -1]
    return sides if holds == (fn == "eq") else [x - 1 for x in sides if code.facts.proves(x)]


def _simplified(code: Code, op: Elementwise, *operands: Scalar) -> Scalar:
    dtype = op.infer(*(Spec((), x.dtype) for x in operands)).dtype
    if isinstance(op, Select) and (chosen := _selection(code, *operands)):
        return chosen
    if any(kind_of(each) == "f" for each in (dtype, *(x.dtype for x in operands))):
        return scalar_of(code.let(op, operands, dtype, hoist=False))
    values = list(map(value_of, operands))
    if all(value is not None for value in values):
        with np.errstate(all="ignore"):
            return literal(op.evaluate(*map(np.asarray, values)), dtype)
    if simpler := _integer(code, op, *operands):
        return simpler
    is_slow = isinstance(op, Binary) and op.fn in (*_DIVISIONS, "pow") and values[1] is None
    result = code.let(op, operands, dtype, hoist=not is_slow)
    _learn(code, result, op, operands)
    return scalar_of(result)


def _selection(code: Code, condition: Scalar, a: Scalar, b: Scalar) -> Scalar | None:
    if condition in (TRUE, FALSE) or a == b:
        return a if condition == TRUE else b
    let = code.definition(condition)
    if let and let.op in (Compare("lt"), Compare("le")) and kind_of(a.dtype) in "iu":
        fn = {(a, b): "min", (b, a): "max"}.get((let.operands[0], let.operands[1]))
        return apply(code, Binary(fn), a, b) if fn else None
    if b == FALSE or a == TRUE:
        return apply(code, Binary("or" if a == TRUE else "and"), condition, b if a == TRUE else a)
    return None


def _integer(code: Code, op: Elementwise, a: Scalar, *rest: Scalar) -> Scalar | None:
    facts, fn = code.facts, getattr(op, "fn", "")
    if isinstance(op, Select) or not rest:
        return a * -1 if isinstance(a, Linear) and fn == "neg" else None
    b, number = rest[0], value_of(rest[0])
    if a.dtype == BOOL and fn in ("and", "or"):
        decisive = FALSE if fn == "and" else TRUE
        neutral = [x for x, other in ((a, b), (b, a)) if other in (TRUE, FALSE)]
        return decisive if decisive in (a, b) else next(iter(neutral), None)
    if isinstance(a, Linear) and isinstance(b, Linear):
        if total := _sum(fn, a, b):
            return total
        if facts.fits(a, b) and (settled := _settled(code, fn, a, b)):
            return settled
    if fn in ("floordiv", "mod") and number is not None and _exponent(number) is not None:
        if fn == "mod":
            return apply(code, Binary("and"), a, literal(number - 1, a.dtype))
        return apply(code, Binary("shr"), a, literal(_exponent(number), a.dtype))
    if fn in ("floordiv", "mod") and _are_plain(code, a, b):  # which then need no correction
        return apply(code, Binary("div" if fn == "floordiv" else "fmod"), a, b)
    return None


def _exponent(number: Any) -> int | None:
    return int(number).bit_length() - 1 if number > 0 and int(number).bit_count() == 1 else None


def _are_plain(code: Code, a: Scalar, b: Scalar) -> bool:
    (low, high), (least, most) = code.facts.bounds(a), code.facts.bounds(b)
    return low >= 0 and least > 0 and max(high, most) <= limits(a.dtype)[1]


def _sum(fn: str, a: Linear, b: Linear) -> Linear | None:
    if fn in ("add", "sub"):
        total = a + b if fn == "add" else a - b
    elif fn == "mul" and not (a.terms and b.terms):
        total = a * b.constant if a.terms else b * a.constant
    else:
        return None
    numbers = [total.constant, *(factor for _, factor in total.terms)]
    is_small = len(total.terms) <= _MOST_TERMS and max(map(abs, numbers)) <= _LARGEST_FACTOR
    return total if is_small else None


def _settled(code: Code, fn: str, a: Linear, b: Linear) -> Scalar | None:
    """The result, if the order of the operands is known and decides it."""
    proves = code.facts.proves
    match fn:
        case "min" | "max":
            first, second = (a, b) if fn == "min" else (b, a)
            return first if proves(b - a) else second if proves(a - b) else None
        case "lt" | "le":
            claim = b - a - int(fn == "lt")
            return TRUE if proves(claim) else FALSE if proves(claim * -1 - 1) else None
        case "eq" | "ne" if a == b or proves(b - a - 1) or proves(a - b - 1):
            return TRUE if (a == b) == (fn == "eq") else FALSE
        case "floordiv" | "mod" if proves(a) and proves(b - a - 1):
            return a if fn == "mod" else ZERO
        case "floordiv" | "mod" if b.known == 1:
            return ZERO if fn == "mod" else a
        case "floordiv" if b.known == -1:
            return a * -1
        case "mod" if proves(b - 1) and proves(a + b) and proves(b * 2 - a - 1):
            return _one_turn(code, a, b)
    return None


def _one_turn(code: Code, a: Linear, period: Linear) -> Scalar:
    """`a % period` with no division, as in the neighbours of a periodic grid."""
    above = apply(code, Select(), apply(code, Compare("lt"), a, period), a, a - period)
    x = as_linear(apply(code, Select(), apply(code, Compare("lt"), a, ZERO), a + period, above))
    for claim in (x, period - x - 1) if code.facts.fits(x) else ():
        assume(code, claim)
    return x


def _learn(code: Code, result: Register, op: Elementwise, operands: tuple[Scalar, ...]) -> None:
    sums = [x for x in operands if isinstance(x, Linear)]
    if result.dtype == BOOL or not code.facts.fits(*sums):
        ranges = [limits(x.dtype) if registers_in([x]) else code.facts.bounds(x) for x in operands]
        sums = []
    else:
        ranges = list(map(code.facts.bounds, operands))
    lowest, highest = limits(result.dtype)
    low, high = _range(op, *ranges) or (lowest, highest)
    if low >= lowest and high <= highest:
        code.facts = code.facts.within(result, low, high)
    if isinstance(op, Binary) and sums:
        for claim in _relations(code, op.fn, Linear.of(result), *sums):
            code.facts = code.facts.claiming(claim)


def _relations(code: Code, fn: str, x: Linear, a: Linear, b: Linear) -> list[Linear]:
    divisor = 2**b.constant if fn == "shr" and b.known in range(63) else b.known
    if fn in ("min", "max"):
        return [a - x, b - x] if fn == "min" else [x - a, x - b]
    floors = fn == "floordiv" or (fn == "div" and code.facts.proves(a))
    if divisor and divisor > 0 and (floors or (fn == "shr" and b.known in range(63))):
        return [a - x * divisor, x * divisor - a + (divisor - 1)]
    return [b - x - 1] if fn in ("mod", "fmod") and code.facts.proves(b - 1) else []


def _range(op: Elementwise, a: Range, b: Range = (0, 0), c: Range = (0, 0)) -> Range | None:
    """Of the result, had it no limits."""
    match op:
        case Cast():
            return a
        case Select():
            return min(b[0], c[0]), max(b[1], c[1])
        case Unary("abs"):
            return 0, max(map(abs, a))
        case Binary("add"):
            return a[0] + b[0], a[1] + b[1]
        case Binary("sub"):
            return a[0] - b[1], a[1] - b[0]
        case Binary("min" | "max" as fn):
            corners = list(map(min if fn == "min" else max, a, b))
        case Binary("mul"):
            corners = [x * y for x in a for y in b]
        case Binary("floordiv" | "div" as fn) if b[0] > 0 and (fn == "floordiv" or a[0] >= 0):
            corners = [x // y for x in a for y in b]
        case Binary("shr") if b[0] >= 0:
            corners = [x >> min(max(y, 0), 64) for x in a for y in b]
        case Binary("mod" | "fmod" as fn) if b[0] >= 0 and (fn == "mod" or a[0] >= 0):
            return 0, max(b[1] - 1, 0)
        case Binary("and") if max(a[0], b[0]) >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case Binary("or" | "xor") if min(a[0], b[0]) >= 0:
            return 0, 2 ** max(a[1], b[1]).bit_length() - 1
        case _:
            return None
    return min(corners), max(corners)
