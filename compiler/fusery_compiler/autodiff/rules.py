"""The table of gradient rules.

A rule takes a primitive, the cotangent of its result, the result and the operands, and gives the
cotangent of each leading operand, or None for zero. It builds ordinary nodes, so that they can be
differentiated again. It sees only float results that are not empty.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from fusery.graph import Node, Primitive

Cotangents: TypeAlias = Sequence[Node | None]
R = TypeVar("R", bound=Callable[..., Cotangents])

RULES: dict[type[Primitive], Callable[..., Cotangents]] = {}


def gradient_of(kind: type[Primitive]) -> Callable[[R], R]:
    def register(rule: R) -> R:
        RULES[kind] = rule
        return rule

    return register
