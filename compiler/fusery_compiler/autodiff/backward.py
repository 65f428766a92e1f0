"""The backward pass, and the pass that runs one for each group of Gradient nodes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from fusery.graph import Graph, Node, ops, origin
from fusery.graph.primitives import (
    Broadcast,
    Gradient,
    SetSlice,
    Slice,
    StopGradient,
    StraightThrough,
    Watch,
)
from fusery_compiler.autodiff import masks
from fusery_compiler.autodiff.rules import RULES

MARKS = (Watch, StopGradient, StraightThrough)  # each has the value of its last operand


def differentiate(graph: Graph) -> Graph:
    """Spell out every Gradient, inner ones first, and then drop the marks that guided them."""
    groups: dict[tuple[Node, ...], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, Gradient):
            groups[node.operands[1:]].append(node)

    new: dict[Node, Node] = {}
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        if not isinstance(node.op, Gradient):
            new[node] = node.with_operands(new[x] for x in node.operands)
        elif node not in new:
            # A watched value that has not been met yet is not one that the results depend on.
            group = groups[node.operands[1:]]
            watched = {request: new.get(request.operands[0]) for request in group}
            seeds = [new[x] for x in node.operands[1:]]
            found = _backward([x for x in watched.values() if x], seeds, depths)
            with origin(node.origin):
                for request, x in watched.items():
                    new[request] = found[x] if x in found else ops.full_like(request, 0)
    return graph.with_roots(new[node] for node in graph.roots).rewrite(_unmarked)


def _unmarked(node: Node) -> Node:
    return node.operands[-1] if isinstance(node.op, MARKS) else node


def _backward(
    watched: Sequence[Node], seeds: Sequence[Node], depths: dict[Node, int]
) -> dict[Node, Node]:
    """The cotangent of each node on the way from the results, the first half of `seeds`."""
    half = len(seeds) // 2
    results, cotangents = seeds[:half], seeds[half:]
    active = _between(watched, results, depths)
    parts: dict[Node, list[tuple[Node, masks.Mask]]] = defaultdict(list)
    for result, cotangent in zip(results, cotangents):
        parts[result].append((cotangent, None))

    found = {}
    for node in reversed(active):
        if node not in parts:
            continue
        with origin(node.origin):
            terms, term_masks = zip(*parts.pop(node))
            found[node] = grad = _total(terms)
            if not any(x in active for x in node.operands):
                continue
            mask = masks.union(term_masks)
            shares = RULES[type(node.op)](node.op, grad, node, *node.operands)
            for x, share, kept in zip(node.operands, shares, masks.of_operands(node, mask)):
                if share is not None and x in active:
                    # A rule may answer for the source of a broadcast operand, already summed.
                    summed = any(a == 1 != b for a, b in zip(share.shape, x.shape))
                    source = x.operands[0] if summed and isinstance(x.op, Broadcast) else x
                    share = masks.cleared(node, mask, ops.conform(share, source.shape))
                    parts[source].append((share, kept))
    return found


def _between(
    watched: Sequence[Node], results: Sequence[Node], depths: dict[Node, int]
) -> dict[Node, None]:
    """The floats that vary with the watched values and lead to the results, operands first.

    Nothing shallower than the watched values can depend on them. Stopping there keeps a graph
    with many gradients, such as an unrolled training loop, linear.
    """
    for node in _walk([*results, *watched], lambda x: x not in depths):
        depths[node] = 1 + max((depths[x] for x in node.operands), default=0)
    floor = min(depths[x] for x in watched)
    sources = set(watched)
    active: dict[Node, None] = {}
    for node in _walk(results, lambda x: depths[x] >= floor):
        passes = node.spec.kind == "f" and node.spec.size and not isinstance(node.op, StopGradient)
        if passes and (node in sources or any(x in active for x in node.operands)):
            active[node] = None
    return active


def _walk(roots: Sequence[Node], wanted: Callable[[Node], bool]) -> Iterator[Node]:
    """The wanted nodes that the roots reach through wanted nodes, operands first."""
    seen: set[Node] = set()
    stack = [(node, False) for node in roots]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen and wanted(node):
            seen.add(node)
            stack.append((node, True))
            stack += [(x, False) for x in node.operands]


def _total(parts: Sequence[Node]) -> Node:
    """The sum. A slice's cotangent is added where it lies, so that n slices cost O(n)."""
    total, *rest = sorted(parts, key=_is_padded)
    for part in rest:
        if isinstance(part.op, SetSlice) and _is_padded(part):
            patch = part.operands[1]
            total = part.op(total, Slice(part.op.starts, patch.shape, part.op.steps)(total) + patch)
        else:
            total = total + part
    return total


def _is_padded(node: Node) -> bool:
    """Whether `node` is a patch on a background of zeros."""
    if not isinstance(node.op, SetSlice):
        return False
    background = node.operands[0]
    while background.op.tag in ("broadcast", "reshape"):
        background = background.operands[0]
    return background.op == ops.constant(0, node.dtype).op
