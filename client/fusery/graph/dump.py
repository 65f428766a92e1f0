"""Graphs for people: as text, and as DOT."""

import json
import textwrap
from collections.abc import Sequence

from fusery.graph import serialize
from fusery.graph.node import Node, topological
from fusery.graph.primitives import Constant, Elementwise, Input, SizeValue


def label(node: Node) -> str:
    """A node's operation and attributes, without its operands."""
    match node.op:
        case Input(name, _, weight):
            return f"{'weight' if weight else 'input'} {json.dumps(name, ensure_ascii=False)}"
        case SizeValue(size):
            return f"size {size}"
        case Constant():
            values = node.op.evaluate().reshape(-1)
            return f"constant {' '.join(map(str, values[:6]))}{' ...' if values.size > 6 else ''}"
        case op if op.bodies:
            return op.tag
    attributes = serialize.attributes(node.op)
    for name in node.op.sized:  # as they are written, and not as JSON
        value = getattr(node.op, name)
        attributes[name] = list(value) if isinstance(value, tuple) else value
    fn = attributes.pop("fn", None)
    for shown_by_the_type in ("shape", "dtype", "size", "spec"):
        attributes.pop(shown_by_the_type, None)
    name = node.op.tag
    if fn:
        name = fn if isinstance(node.op, Elementwise) else f"{name}.{fn}"
    return " ".join(
        [name, *(f"{key}={value}".replace(" ", "") for key, value in attributes.items())]
    )


def _numbering(inputs: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, int]:
    """The number that each node has in dumps and in the JSON form."""
    return {node: i for i, node in enumerate(topological([*inputs, *outputs]))}


def text(inputs: Sequence[Node], outputs: Sequence[Node]) -> str:
    number = _numbering(inputs, outputs)
    lines = []
    for node, index in number.items():
        operands = "".join(f" %{number[x]}" for x in node.operands)
        line = f"%{index}: {node.spec} = {label(node)}{operands}"
        lines.append(f"{line}  # {node.origin}" if node.origin else line)
        lines += [textwrap.indent(str(body), "    ") for body in node.op.bodies]
    return "\n".join([*lines, "return " + ", ".join(f"%{number[x]}" for x in outputs)])


def quoted(*lines: str) -> str:
    """Lines as one DOT string, in which nothing that a user wrote has a special meaning."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": " ", "\r": " "})
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'


def dot(inputs: Sequence[Node], outputs: Sequence[Node], output_names: Sequence[str]) -> str:
    number = _numbering(inputs, outputs)
    lines = ['node [shape=box, style=rounded, fontname="Helvetica"]']
    for node, index in number.items():
        lines.append(f"n{index} [label={quoted(label(node), str(node.spec))}]")
        lines += [f"n{number[x]} -> n{index}" for x in node.operands]
    for index, (name, node) in enumerate(zip(output_names, outputs)):
        lines += [
            f"out{index} [label={quoted(name)}, shape=plain]",
            f"n{number[node]} -> out{index}",
        ]
    return "digraph fusery {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"
