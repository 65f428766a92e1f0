"""What a rule is, and what it is told about the ONNX node that it translates."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from onnx import AttributeProto, NodeProto, helper

from fusery.errors import GraphError
from fusery.graph import Node, ops
from fusery.graph.ops import widen
from fusery.graph.spec import INT64, Array
from fusery.onnx.dims import Dims
from fusery.onnx.draws import Draws
from fusery.onnx.static import StaticValues
from fusery.onnx.subbytes import SubBytes
from fusery.onnx.symbolic import Unknown
from fusery.onnx.tensors import Stored
from fusery.onnx.words import Words
from fusery.sizes import as_size


@dataclass(frozen=True)
class Maps:
    """A map for each row of `values`, from the keys to its numbers. It can only be an output."""

    values: Node
    keys: Sequence[int | str]


Value: TypeAlias = Node | list[Node] | Maps | None  # a list is a sequence, and None is absent
Term: TypeAlias = int | Node  # a number, an open size, or an int64 that the program computes
Rule: TypeAlias = Callable[..., Value | tuple[Value, ...]]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}


def rule(*operators: str) -> Callable[[R], R]:
    """Enter a function in the table. It takes a `Call` and the operands, and makes the results."""

    def enter(function: R) -> R:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return enter


def widened(function: Callable[..., Node]) -> Callable[..., Node]:
    """Make a rule of several steps compute half precision in float32, and round once."""

    @functools.wraps(function)
    def apply(op: Call, x: Node, *rest: Node | None) -> Node:
        result = function(op, widen(x), *[None if y is None else widen(y) for y in rest])
        return ops.cast(result, x.dtype)

    return apply


@dataclass(frozen=True)
class Call:
    """One use of an operator."""

    node: NodeProto
    version: int  # the opset in which the operator last changed
    attributes: Mapping[str, AttributeProto]  # the schema's defaults included
    statics: StaticValues
    dims: Dims
    sub_bytes: SubBytes
    words: Words
    draws: Draws
    tensor: Callable[[Stored], Node]  # imports one that is in an attribute
    weight: Callable[[str, Array], Node]  # makes one, named OUTPUT.NAME, from attributes
    run: Callable[[str, Sequence[Value]], list[Value]]  # imports an attribute's graph, on inputs

    @property
    def name(self) -> str:
        return str(self.node.op_type)

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise GraphError(f"{self.name} needs the attribute '{name}'")
        attribute = self.attributes[name]
        if attribute.type == AttributeProto.STRING:
            return attribute.s.decode()
        if attribute.type == AttributeProto.STRINGS:
            return [item.decode() for item in attribute.strings]
        return helper.get_attribute_value(attribute)

    def get(self, name: str, default: Any = None) -> Any:
        """An optional attribute. Converters write an empty list for one that they leave out."""
        value = self[name] if name in self.attributes else default
        return default if isinstance(value, list) and not value else value

    def choice(self, name: str, *allowed: str) -> str:
        """An attribute that is one of a few words. Opsets that lack it mean the first."""
        word = str(self.get(name, allowed[0]))
        if word not in allowed:
            raise GraphError(f"{name} must be one of {', '.join(allowed)}, not '{word}'")
        return word

    def static(self, x: Node, what: str) -> Array:
        return self.statics.value(x, f"its {what}")

    def scalar(self, x: Node, what: str) -> Any:
        return self.static(x, what).item()

    def ints(self, x: Node | None, name: str) -> list[int]:
        """A list that is an operand, or in older opsets the attribute `name`. Absent is empty."""
        if x is None:
            return list(self.get(name, []))
        return [int(item) for item in self.static(x, name).reshape(-1)]

    def terms(self, x: Node | None, name: str) -> list[Term]:
        """As `ints`, but an item may be an open size, or a node if the program computes it."""
        if x is None or x.spec.is_open or self.statics.is_fixed(x):
            return [*self.ints(x, name)]
        found = self.statics.elements(ops.cast(x, INT64)).flat
        return [item.node if isinstance(item, Unknown) else as_size(item) for item in found]

    def sizes(self, x: Node | None, name: str, bound: int | None = None) -> list[int]:
        """A list of sizes. `bound` is for those that the program computes."""
        return [self.size(term, axis, bound) for axis, term in enumerate(self.terms(x, name))]

    def size(self, term: Term, axis: int | str, bound: int | None = None) -> int:
        """A term as a size. One that the program computes is named `OUTPUT.AXIS`."""
        if not isinstance(term, Node):
            return term
        return self.dims.define(term, f"{self.node.output[0]}.{axis}", bound)
