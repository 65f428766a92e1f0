"""Where NumPy's promotion has made float64 out of narrower floats, which halves the speed."""

from fusery.explain.facts import printable
from fusery.graph import Graph, Node, dump
from fusery.graph.primitives import Broadcast, Cast, Constant, Input, Reshape


def promotion_notes(graph: Graph) -> list[str]:
    notes: dict[str, str] = {}  # by the user's line
    for node in graph.every_node:
        operands = [_behind_broadcast(x) for x in node.operands if x.dtype == "float64"]
        narrow = [x for x in operands if _widens(x)]
        others = [x for x in operands if not _widens(x)]
        # A cast on another line is the user's own.
        if others and (cast := next((x for x in narrow if x.origin == node.origin), None)):
            notes.setdefault(node.origin, _note(node, cast.operands[0], others[0]))
    return [printable(f"{where}: {note}" if where else note) for where, note in notes.items()]


def _widens(node: Node) -> bool:
    return isinstance(node.op, Cast) and node.operands[0].spec.kind == "f"


def _behind_broadcast(node: Node) -> Node:
    while isinstance(node.op, Broadcast | Reshape):
        node = node.operands[0]
    return node


def _note(node: Node, narrow: Node, other: Node) -> str:
    if isinstance(other.op, Cast):
        other = _behind_broadcast(other.operands[0])
    cause, remedy = str(other.spec), f"convert that with .astype(np.{narrow.dtype})"
    if isinstance(other.op, Constant | Input):
        cause += f" {dump.label(other)}"
    if not other.shape:
        remedy = "use a Python number, such as math.sqrt(64) for np.sqrt(64), or " + remedy
    return (
        f"{dump.label(node)} promotes {narrow.dtype} to float64, since {narrow.spec} meets "
        f"{cause}. To stay in {narrow.dtype}, {remedy}."
    )
