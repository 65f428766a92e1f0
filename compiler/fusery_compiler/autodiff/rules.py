"""The tables of gradient rules.

A rule takes a primitive, the cotangent of its result, the result and the operands, and gives the
cotangent of each leading operand, or None for zero. It builds ordinary nodes, so that they can be
differentiated again. It sees only float results that are not empty.

The rule for a loop or a branch, which has several results, takes a `Request` instead.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from fusery.graph import Node, Primitive
from fusery.graph.integers import Range
from fusery.graph.primitives import StopGradient

Cotangents: TypeAlias = Sequence[Node | None]
R = TypeVar("R", bound=Callable[..., Cotangents])


def has_derivative(node: Node) -> bool:
    return node.spec.kind == "f" and node.spec.size != 0 and not isinstance(node.op, StopGradient)


@dataclass(frozen=True)
class Setting:
    """Where in a program a backward pass runs."""

    room: int  # the bytes that one loop may spend on its tapes, and again on its checkpoints
    in_body: bool = False
    ranges: Mapping[Node, Range] = field(default_factory=dict)  # of that body's integer inputs


@dataclass(frozen=True)
class Request:
    """Operands and results go by their positions."""

    node: Node
    results: Sequence[Node]
    cotangents: Mapping[int, Node]  # of the results that have one
    active: Collection[int]  # the operands that want one
    total: Callable[[int], Node | None]  # hands over an operand's cotangent so far, to add to
    restore: Collection[int]  # the results from which to work out what they were an update of
    setting: Setting


@dataclass(frozen=True)
class Reversal:
    shares: Mapping[int, Node]  # the cotangents of operands
    restored: Mapping[int, Node]  # for some results, the value that each was an update of
    forward: Node | None  # to run in place of the node: the same, with more results
    replays: bool  # whether it, or a loop in it, starts again from checkpoints


RULES: dict[type[Primitive], Callable[..., Cotangents]] = {}
REVERSALS: dict[type[Primitive], Callable[[Request], Reversal]] = {}


def gradient_of(kind: type[Primitive]) -> Callable[[R], R]:
    def register(rule: R) -> R:
        RULES[kind] = rule
        return rule

    return register
