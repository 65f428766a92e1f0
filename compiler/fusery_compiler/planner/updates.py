"""Updates that run in a donated array's own memory, and write only their part of it.

Every version of such an array is a view of one buffer. Formulas are lazy, so one that still needs
an older version is stored before an update, unless the two are proved to be apart.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusery.graph import Graph, Node
from fusery.graph import primitives as p
from fusery.graph.spec import Shape, accumulator
from fusery.sizes import always, dims_in
from fusery_compiler.ir.formulas import Formula, NotStridedError, are_equal, sliced
from fusery_compiler.ir.kernel import TAKE_OVER, Buffer, Stage
from fusery_compiler.planner import indexing
from fusery_compiler.planner.program import Program


@dataclass(frozen=True)
class _Box:
    """A part of an array that holds all of a view."""

    spans: tuple[tuple[int, int], ...]  # the start and the size along each of the array's axes
    axes: Shape | None  # the array's axis for each of the view's longer ones, while that is known

    @staticmethod
    def whole(shape: Shape) -> "_Box":
        return _Box(tuple((0, size) for size in shape), tuple(_longer(shape)))

    def sliced(self, old: Shape, starts: Shape, new: Shape, steps: Shape) -> "_Box":
        if self.axes is None or any(step != 1 for step in steps):
            return replace(self, axes=None)
        spans, own = list(self.spans), dict(zip(_longer(old), self.axes))
        for i, axis in own.items():
            spans[axis] = spans[axis][0] + starts[i], new[i]
        known = all(i in own for i in _longer(new))
        return _Box(tuple(spans), tuple(own[i] for i in _longer(new)) if known else None)

    def seen_by(self, node: Node) -> "_Box":
        old, new = node.operands[0].shape, node.shape
        match node.op:
            case p.Slice(starts, _, steps):
                return self.sliced(old, starts, new, steps)
            case p.Transpose(perm) if self.axes is not None:
                own = dict(zip(_longer(old), self.axes))
                return replace(self, axes=tuple(own[i] for i in perm if i in own))
            case p.Reshape() if [old[i] for i in _longer(old)] == [new[i] for i in _longer(new)]:
                return self
        return replace(self, axes=None)

    def is_apart(self, other: "_Box") -> bool:
        pairs = zip(self.spans, other.spans)
        return any(always(b - a - m) or always(a - b - n) for (a, m), (b, n) in pairs)


def _longer(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _is_update(node: Node) -> bool:
    """Sums of half floats are kept in float32, so need memory of their own."""
    if isinstance(node.op, p.Scatter):
        return node.op.fn == "set" or accumulator(node.dtype) == node.dtype
    return isinstance(node.op, p.SetSlice)


def _versions(node: Node) -> list[Node]:
    """A node, and those of which it is only an update or a rearrangement, the oldest last."""
    found = [node]
    while _is_update(node) or isinstance(node.op, p.Reshape | p.Transpose):
        if node.operands[0].spec.size != node.spec.size:
            break
        found.append(node := node.operands[0])
    return found


def _updates(versions: list[Node], outer: tuple[Node, ...] = ()) -> Iterator[tuple[Node, ...]]:
    """Each update, then those that write back the slices within which it lies."""
    for node in filter(_is_update, versions):
        yield node, *outer
        if isinstance(node.op, p.SetSlice):
            inner = _versions(patch := node.operands[1])
            region = p.Slice(node.op.starts, patch.shape, node.op.steps)
            if inner[-1].op == region and inner[-1].operands[0] is node.operands[0]:
                yield from _updates(inner, (node, *outer))


class InPlace:
    """Follows the staging of a graph, whose `values` it changes where it stores one."""

    def __init__(self, graph: Graph, program: Program, values: dict[Node, Formula]) -> None:
        self._graph, self._program, self._values = graph, program, values
        self.buffers: dict[Node, Buffer] = {}  # the output in which each such input is updated
        self.updates: dict[Node, list[Node]] = {}  # with those that will write over the same part
        self._boxes: dict[Buffer, dict[Node, set[_Box]]] = {}  # what each live formula reads
        self._waiting = Counter(graph.roots) + Counter(
            {x: len(graph.users[x]) for x in graph.nodes}
        )
        if any(each.traits.own_memory for each in program.policy.placement.backends.values()):
            return
        for index, donor in graph.donated.items():
            versions = _versions(graph.outputs[index])
            if versions[-1] is donor and donor.spec.size and any(map(_is_update, versions)):
                self.buffers[donor] = Buffer(donor.spec.size, donor.dtype, "output", index)
                self.updates |= {node: outer for node, *outer in _updates(versions)}

    def ordered(self) -> list[tuple[int, Node]]:
        """The nodes with their positions. An update waits for all that can be done without one,
        which is then checked, and has read the older version."""
        levels: dict[Node, int] = {}
        for node in self._graph.nodes:
            defining = map(self._graph.defined_dims.get, dims_in(node.op.open_sizes()))
            needs = [x for x in (*node.operands, *defining) if x and x is not node]
            levels[node] = max((levels[x] for x in needs), default=0) + (node in self.updates)
        numbered = enumerate(self._graph.nodes)
        return sorted(numbered, key=lambda each: (levels[each[1]], each[1] not in self.updates))

    def take_over(self, node: Node, donor: Buffer) -> Formula:
        buffer = self.buffers[node]
        source, place = (Formula.stored(each, node.shape) for each in (donor, buffer))
        self._program.add(Stage("map", source.axes, source.body, place.reads[0], fn=TAKE_OVER))
        self._program.donated[buffer] = donor
        self._boxes[buffer] = {node: {_Box.whole(node.shape)}}
        return place

    def note(self, node: Node) -> None:
        """After a node has been staged."""
        if not self._boxes:
            return
        value, operands = self._values.get(node), set(node.operands)
        for buffer in {a.buffer for a in value.reads} & self._boxes.keys() if value else ():
            live = self._boxes[buffer]
            if node not in live and operands:
                live[node] = {box.seen_by(node) for x in operands for box in live.get(x, ())}
        self._waiting.subtract(operands)
        for live in self._boxes.values():
            for x in operands & live.keys():
                if not self._waiting[x]:
                    del live[x]

    def update(self, node: Node) -> Formula | None:
        """The same view as its operand, or None if that no longer lies in the donated memory."""
        x = self._values[node.operands[0]]
        if x.access is None or x.access.buffer not in self._boxes:
            return None
        live = self._boxes[x.access.buffer]
        boxes = live[node.operands[0]]
        try:
            if isinstance(node.op, p.SetSlice):
                self._set_slice(node, node.op, x, boxes)
            else:
                assert isinstance(node.op, p.Scatter)
                updates, *indices = self._clear_the_way(node, x.access.buffer, boxes)
                indexing.scatter_into(self._program, node.op.fn, x, updates, *indices)
        except NotStridedError:
            return None
        live[node] = boxes
        return x

    def _set_slice(self, node: Node, op: p.SetSlice, x: Formula, boxes: set[_Box]) -> None:
        patch = self._values[node.operands[1]]
        place = sliced(x, op.starts, patch.shape, op.steps)
        if not are_equal(patch, place):
            written = {box.sliced(x.shape, op.starts, patch.shape, op.steps) for box in boxes}
            (patch,) = self._clear_the_way(node, x.reads[0].buffer, written)
            self._program.write(patch, place)

    def _clear_the_way(self, node: Node, buffer: Buffer, written: set[_Box]) -> list[Formula]:
        """Store what the update would spoil. Gives its other operands, clear of the buffer."""
        program, live = self._program, self._boxes[buffer]
        overwriting = Counter(each.operands[0] for each in (node, *self.updates[node]))
        for other, boxes in list(live.items()):
            apart = all(a.is_apart(b) for a in boxes for b in written)
            if other in node.operands[1:] or not (
                apart or self._waiting[other] <= overwriting[other]
            ):
                program.source = other
                self._values[other] = program.copied(self._values[other])
                for each in self._boxes.values():
                    each.pop(other, None)
        program.source = node
        program.packed = {k: b for k, b in program.packed.items() if program.holds_fixed(b)}
        return [self._values[x] for x in node.operands[1:]]
