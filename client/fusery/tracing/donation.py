"""Which results take over the memory of donated arguments."""

from collections.abc import Mapping, Sequence

from fusery.graph.node import Node
from fusery.tracing.guards import Role
from fusery.tracing.session import Entry


def assign(
    entries: Mapping[Node, Entry], outputs: list[Node], paths: Sequence[str]
) -> dict[int, Node]:
    """The donated input for each output that has one. Updates that are no result are appended."""
    donated = {
        node: entry
        for node, entry in entries.items()
        if entry.source.role is Role.DONATED and not entry.tensor.scalar
    }
    updated = {node: entry for node, entry in entries.items() if entry.is_updated}
    finals = {node: entry.final.node for node, entry in (donated | updated).items()}
    written = {node: final for node, final in finals.items() if final is not node}
    if not written:
        return _returned(donated, outputs, paths)
    taken: dict[int, Node] = {}
    places = {output: index for index, output in enumerate(outputs)}
    for node, final in written.items():
        if final not in places:
            places[final] = len(outputs)
            outputs.append(final)
        taken[places.pop(final)] = node
    return taken


def _returned(
    donated: Mapping[Node, Entry], outputs: Sequence[Node], paths: Sequence[str]
) -> dict[int, Node]:
    """Pair each input with the result that is most plainly its next value."""

    def same_key(node: Node, index: int) -> bool:
        key = donated[node].source.name.partition(".")[2]
        is_a_name = bool(key.strip(".0123456789"))
        return is_a_name and f".{paths[index]}".endswith(f".{key}")

    def one_for_one(node: Node, index: int) -> bool:
        results = sum(x.spec == node.spec for i, x in enumerate(outputs) if i not in taken)
        return results == sum(x.spec == node.spec for x in waiting)

    def computed_from(node: Node, index: int) -> bool:
        return node is outputs[index] or node in outputs[index].operands

    def anything(node: Node, index: int) -> bool:
        return True

    taken: dict[int, Node] = {}
    waiting = dict.fromkeys(donated)
    for suits in (same_key, one_for_one, computed_from, anything):
        for node in list(waiting):
            free = (i for i, x in enumerate(outputs) if i not in taken and x.spec == node.spec)
            index = next((i for i in free if suits(node, i)), None)
            if index is not None:
                taken[index] = node
                del waiting[node]
    return taken
