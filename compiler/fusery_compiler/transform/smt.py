"""Evaluates the body of a `transform.smt.constrain_params` on known values. It solves nothing."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from mlir import ir

_Function: TypeAlias = Callable[..., int]
_MAX_BITS = 4096  # repeated squaring would otherwise never end


class Undecided(Exception):
    """The constraint needs more than evaluation."""


class Violated(Exception):
    """An assertion does not hold."""


def _modulo(a: int, b: int) -> int:
    if b == 0:
        raise Violated
    return a % abs(b)  # SMT-LIB's is never negative


def _assert(holds: int) -> int:
    if not holds:
        raise Violated
    return True


_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge)
_FUNCTIONS: dict[str, _Function] = {
    "smt.int.add": lambda *xs: sum(xs),
    "smt.int.mul": lambda *xs: math.prod(xs),
    "smt.int.sub": operator.sub,
    "smt.int.div": lambda a, b: (a - _modulo(a, b)) // b,
    "smt.int.mod": _modulo,
    "smt.int.abs": abs,
    "smt.eq": lambda *xs: all(a == b for a, b in itertools.pairwise(xs)),
    "smt.distinct": lambda *xs: len(set(xs)) == len(xs),
    "smt.and": lambda *xs: all(xs),
    "smt.or": lambda *xs: any(xs),
    "smt.xor": lambda *xs: functools.reduce(operator.ne, xs),
    "smt.not": operator.not_,
    "smt.implies": lambda a, b: not a or b,
    "smt.ite": lambda condition, a, b: a if condition else b,
    "smt.assert": _assert,
}


def _function(op: ir.Operation) -> _Function | None:
    if op.name == "smt.int.cmp":
        return _COMPARISONS[int(op.attributes["pred"].value)]
    if op.name == "smt.constant":
        truth = bool(op.attributes["value"].value)
        return lambda: truth
    if op.name == "smt.int.constant":
        # Two's complement in an unsigned type of any width, which only the text gives in full.
        attribute = op.attributes["value"]
        sign = 1 << attribute.type.width - 1
        number = (int(str(attribute).split()[0]) + sign) % (2 * sign) - sign
        return lambda: number
    return _FUNCTIONS.get(op.name)


@dataclass(frozen=True)
class Formula:
    """A body as straight-line code. Each step appends one value to the block's arguments."""

    steps: tuple[tuple[_Function, tuple[int, ...]], ...]
    yielded: tuple[int, ...]
    obstacle: str | None = None  # an operation that only a solver can decide

    @staticmethod
    def of(block: ir.Block) -> "Formula":
        index = {argument: i for i, argument in enumerate(block.arguments)}
        first = len(index)
        steps: list[tuple[_Function, tuple[int, ...]]] = []
        *body, terminator = (view.operation for view in block)
        for op in body:
            function = _function(op)
            if function is None or any(operand not in index for operand in op.operands):
                return Formula((), (), obstacle=op.name)
            index.update(dict.fromkeys(op.results, first + len(steps)))
            steps.append((function, tuple(index[operand] for operand in op.operands)))
        if any(operand not in index for operand in terminator.operands):
            return Formula((), (), obstacle=terminator.name)
        return Formula(tuple(steps), tuple(index[operand] for operand in terminator.operands))

    def __call__(self, arguments: Sequence[object]) -> list[int]:
        if self.obstacle:
            raise Undecided(f"it uses {self.obstacle}")
        values = [argument for argument in arguments if isinstance(argument, int)]
        if len(values) != len(arguments):
            raise Undecided("one of its operands is not a chosen integer")
        for function, operands in self.steps:
            values.append(function(*(values[i] for i in operands)))
            if values[-1].bit_length() > _MAX_BITS:
                raise Undecided("its numbers grow too large")
        return [values[i] for i in self.yielded]
