"""What the names in a graph, a subgraph or a function's body stand for."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from onnx import AttributeProto, NodeProto

from fusery.errors import GraphError


@dataclass(frozen=True)
class Scope:
    """The names that a list of nodes can see, and how to read its operators."""

    place: str
    opsets: Mapping[str, int]
    values: ChainMap[str, Any] = field(default_factory=ChainMap)
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # of the function call
    expanding: str | None = None  # in the body of one of ONNX's own operators: the user's node
    depth: int = 0

    def nested(self, place: str) -> "Scope":
        return replace(self, place=place, values=self.values.new_child(), depth=self.depth + 1)

    def __getitem__(self, name: str) -> Any:
        try:
            return self.values[name] if name else None
        except KeyError:
            raise GraphError(
                f"'{name}' is not defined before its use",
                hint="ONNX lists nodes in order, without cycles; onnx.checker finds such faults",
            ) from None

    def attributes_of(self, node: NodeProto) -> dict[str, AttributeProto]:
        """In a function's body, one may stand for one of the call's, which may be absent."""
        resolved = {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                resolved[attribute.name] = attribute
            elif attribute.ref_attr_name in self.attributes:
                resolved[attribute.name] = self.attributes[attribute.ref_attr_name]
        return resolved
