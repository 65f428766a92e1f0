"""Which values would be computed more than once if they were written into their users."""

from collections import Counter

from fusery.graph import Graph, Node
from fusery.graph.primitives import (
    Broadcast,
    Elementwise,
    Gather,
    Reshape,
    Scatter,
    Slice,
    Transpose,
    Windows,
)
from fusery_compiler.ir.estimates import (
    volume,
)

LARGEST_BODY = 200  # operations; LLVM's time grows faster than the code it is given
VIEWS = (Reshape, Transpose, Slice, Broadcast, Windows)


def shared_nodes(graph: Graph) -> set[Node]:
    """The nodes that are needed in several loop nests, or at several places in one.

    Walking back from the outputs, each node gets a *site*: the nest that it would be written into,
    and the last view on the way there. A node with two sites is shared, and starts a nest.
    """
    shared: set[Node] = set()
    site: dict[Node, tuple[Node, Node | None]] = {}
    body_size: Counter[Node] = Counter()
    outputs = Counter(graph.roots)
    for node in reversed(graph.nodes):
        users = graph.users[node]
        sites = {_site_in(user, site) for user in users}
        nest = next(iter(sites))[0] if sites else node
        if (
            len(sites) + outputs[node] > 1
            or any(_repeats(user, node) or (user in shared and _is_view(user)) for user in users)
            or body_size[nest] >= LARGEST_BODY
        ):
            shared.add(node)
        site[node] = (node, None) if node in shared or not sites else sites.pop()
        body_size[site[node][0]] += isinstance(node.op, Elementwise)
    return shared


def _is_view(node: Node) -> bool:
    return isinstance(node.op, VIEWS)


def _site_in(user: Node, site: dict[Node, tuple[Node, Node | None]]) -> tuple[Node, Node | None]:
    if isinstance(user.op, Elementwise | Reshape):
        return site[user]
    return (site[user][0], user) if _is_view(user) else (user, None)


def _repeats(user: Node, operand: Node) -> bool:
    match user.op:
        case Broadcast() | Windows():
            return volume(user.shape) > volume(operand.shape)
        case Gather():  # indices are checked as well as used
            return True
        case Scatter():
            return operand in user.operands[2:]
    return False
