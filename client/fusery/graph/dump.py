"""Graphs for people: as text, and as DOT."""

import json
from typing import TYPE_CHECKING

from fusery.graph import serialize
from fusery.graph.node import Node, topological
from fusery.graph.primitives import Constant, Elementwise, Input

if TYPE_CHECKING:
    from fusery.graph.graph import Graph


def label(node: Node) -> str:
    """A node's operation and attributes, without its operands."""
    match node.op:
        case Input(name, _, weight):
            return f"{'weight' if weight else 'input'} {json.dumps(name, ensure_ascii=False)}"
        case Constant():
            values = node.op.evaluate().reshape(-1)
            return f"constant {' '.join(map(str, values[:6]))}{' ...' if values.size > 6 else ''}"
    attributes = serialize.attributes(node.op)
    fn = attributes.pop("fn", None)
    for shown_by_the_type in ("shape", "dtype", "size"):
        attributes.pop(shown_by_the_type, None)
    name = node.op.tag
    if fn:
        name = fn if isinstance(node.op, Elementwise) else f"{name}.{fn}"
    return " ".join(
        [name, *(f"{key}={value}".replace(" ", "") for key, value in attributes.items())]
    )


def numbering(graph: "Graph") -> dict[Node, int]:
    """The number that each node has in dumps and in the JSON form."""
    return {node: i for i, node in enumerate(topological([*graph.inputs, *graph.outputs]))}


def text(graph: "Graph") -> str:
    number = numbering(graph)
    lines = []
    for node, index in number.items():
        operands = "".join(f" %{number[x]}" for x in node.operands)
        line = f"%{index}: {node.spec} = {label(node)}{operands}"
        lines.append(f"{line}  # {node.origin}" if node.origin else line)
    return "\n".join([*lines, "return " + ", ".join(f"%{number[x]}" for x in graph.outputs)])


def quoted(*lines: str) -> str:
    """Lines as one DOT string, in which nothing that a user wrote has a special meaning."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": " ", "\r": " "})
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'


def dot(graph: "Graph") -> str:
    number = numbering(graph)
    lines = ['node [shape=box, style=rounded, fontname="Helvetica"]']
    for node, index in number.items():
        lines.append(f"n{index} [label={quoted(label(node), str(node.spec))}]")
        lines += [f"n{number[x]} -> n{index}" for x in node.operands]
    for index, (name, node) in enumerate(zip(graph.output_names, graph.outputs)):
        lines += [
            f"out{index} [label={quoted(name)}, shape=plain]",
            f"n{number[node]} -> out{index}",
        ]
    return "digraph fusery {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"
