"""The versioned JSON form of a graph; see docs/formats.md."""

import base64
import dataclasses
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from fusery.errors import FormatError, FuseryError, GraphError, VersionError
from fusery.graph.node import PRIMITIVES, Node, Primitive, origin, topological
from fusery.graph.spec import DType, Shape, Spec, as_dtype
from fusery.trees import Tree

if TYPE_CHECKING:
    from fusery.graph.graph import Graph

FORMAT, VERSION = "fusery.graph", 1


def parse_json(text: str | bytes, what: str) -> Any:
    """Parse JSON as any editor may have saved it: with a BOM, CRLF or in UTF-16."""
    try:
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except RecursionError:
        raise FormatError(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise FormatError(f"{what} is not valid JSON: {error}") from None


def check_version(data: Any, name: str, newest: int) -> None:
    """Check that `data` is a document of the named format, in a version that we can read."""
    if not isinstance(data, dict) or data.get("format") != name:
        raise FormatError(f'expected a JSON object with "format": "{name}"')
    version = data.get("version")
    if type(version) is not int or version < 1:
        raise FormatError(f'a {name} document needs a "version" of 1 or more')
    if version > newest:
        raise VersionError(
            f"this is {name} version {version}, and this Fusery reads up to version {newest}",
            hint="upgrade Fusery where it is read",
        )


@contextmanager
def reading(where: str) -> Iterator[None]:
    """Turn whatever goes wrong in reading a part of a document into an error that names it."""
    try:
        yield
    except FuseryError as error:
        error.where = error.where or where
        raise
    except KeyError as error:
        raise FormatError(f"{error} is missing", where=where) from None
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise FormatError(str(error), where=where) from None


def expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise FormatError(f"expected {kind.__name__}, not {value!r:.40}")
    if isinstance(value, str) and not value.isascii():
        value.encode()  # JSON can hold half a surrogate pair, which nothing could print
    return value


def _encode_attribute(value: Any) -> Any:
    match value:
        case Spec():
            return value.to_data()
        case np.dtype():
            return value.name
        case bytes():
            return base64.b64encode(value).decode()
        case tuple():
            return [int(item) for item in value]
        case np.integer():
            return int(value)
    return value


_DECODERS: dict[Any, Callable[[Any], Any]] = {
    Spec: Spec.from_data,
    DType: lambda value: as_dtype(expect(value, str)),
    Shape: lambda value: tuple(expect(item, int) for item in expect(value, list)),
    bytes: lambda value: base64.b64decode(value, validate=True),
}


def attributes(op: Primitive) -> dict[str, Any]:
    """A primitive's attributes as JSON values."""
    return {f.name: _encode_attribute(getattr(op, f.name)) for f in _fields(type(op))}


def _fields(kind: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(kind)


def encode(graph: "Graph") -> dict[str, Any]:
    nodes = topological([*graph.inputs, *graph.outputs])
    index = {node: position for position, node in enumerate(nodes)}
    return {
        "format": FORMAT,
        "version": VERSION,
        "nodes": [
            {
                "op": node.op.tag,
                "operands": [index[x] for x in node.operands],
                "attributes": attributes(node.op),
                "origin": node.origin,
            }
            for node in nodes
        ],
        "inputs": [index[node] for node in graph.inputs],
        "outputs": [index[node] for node in graph.outputs],
        "output_names": list(graph.output_names),
        "donated": [[output, index[node]] for output, node in graph.donated.items()],
        "arguments": graph.arguments and graph.arguments.to_data(),
        "results": graph.results and graph.results.to_data(),
    }


def decode_primitive(tag: Any, given: Any) -> Primitive:
    if expect(tag, str) not in PRIMITIVES:
        raise VersionError(
            f"this version of Fusery has no primitive '{tag:.40}'",
            hint="check the spelling, or upgrade Fusery where the graph is read",
        )
    types = {field.name: field.type for field in _fields(PRIMITIVES[tag])}
    values = {}
    for name, value in expect(given, dict).items():
        if name not in types:
            raise VersionError(f"in this version of Fusery, {tag} has no attribute '{name:.40}'")
        kind: Any = types[name]
        values[name] = _DECODERS[kind](value) if kind in _DECODERS else expect(value, kind)
    return PRIMITIVES[tag](**values)


def _earlier(index: Any, nodes: list[Node]) -> Node:
    if not 0 <= expect(index, int) < len(nodes):
        raise GraphError(
            f"node {index} is not defined before its use",
            hint="list operands before their users; a graph can have no cycle",
        )
    return nodes[int(index)]


def _decode_node(data: Any, nodes: list[Node]) -> Node:
    op = decode_primitive(expect(data, dict)["op"], data.get("attributes", {}))
    operands = [_earlier(index, nodes) for index in expect(data.get("operands", []), list)]
    with origin(expect(data.get("origin", ""), str)):
        try:
            return op(*operands)
        except TypeError:
            _check_arity(op, operands)
            raise


def _check_arity(op: Primitive, operands: list[Node]) -> None:
    try:
        inspect.signature(op.infer).bind(*operands)
    except TypeError:
        raise GraphError(f"{op.tag} cannot take {len(operands)} operands") from None


def decode(data: Any, admit: Callable[[Node], None] | None = None) -> dict[str, Any]:
    """The arguments of `Graph`, every node type-checked. `admit` may raise to refuse one."""
    check_version(data, FORMAT, VERSION)
    nodes: list[Node] = []
    with reading("the graph"):
        for position, item in enumerate(expect(data["nodes"], list)):
            with reading(f"node {position}"):
                nodes.append(_decode_node(item, nodes))
                if admit:
                    admit(nodes[-1])
        names = data.get("output_names")
        trees = {key: data.get(key) for key in ("arguments", "results")}
        return {
            "outputs": [_earlier(index, nodes) for index in expect(data["outputs"], list)],
            "inputs": [_earlier(index, nodes) for index in expect(data["inputs"], list)],
            "output_names": None if names is None else [expect(name, str) for name in names],
            "donated": {expect(i, int): _earlier(j, nodes) for i, j in data.get("donated", [])},
            **{key: None if tree is None else Tree.from_data(tree) for key, tree in trees.items()},
        }
