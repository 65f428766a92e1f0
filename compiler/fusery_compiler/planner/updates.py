"""Updates that write only their part of a donated array or a loop's state, in its own memory.

Every version of such an array is a view of one buffer. Formulas are lazy, so one that still needs
an older version is stored before an update, unless the two are proved to be apart.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from fusery.graph import Graph, Node
from fusery.graph import primitives as p
from fusery.graph.bodies import Body
from fusery.graph.spec import Shape
from fusery.sizes import always, dims_in
from fusery_compiler.ir.estimates import typical, volume
from fusery_compiler.ir.formulas import Formula, NotStridedError, aligned, are_equal, sliced
from fusery_compiler.ir.kernel import (
    TAKE_OVER,
    Access,
    Buffer,
    Stage,
    gathered,
    load,
    readdress,
    strides_in_order,
)
from fusery_compiler.planner import indexing, procedures
from fusery_compiler.planner.program import Program
from fusery_compiler.planner.versions import is_update, overwritten_by, versions_of

LARGE_BYTES = 16 * 1024  # of an array whose copy is worth more kernels to avoid


def is_large(buffer: Buffer) -> bool:
    return typical(buffer.size) * buffer.dtype.itemsize >= LARGE_BYTES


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


def _read(node: Node) -> set[Node]:
    return {*node.operands, *procedures.read_behind(node)}


def _updates(versions: list[Node], outer: tuple[Node, ...] = ()) -> Iterator[tuple[Node, ...]]:
    """Each update, then those that write back the slices within which it lies."""
    for node in filter(is_update, versions):
        yield node, *outer
        if isinstance(node.op, p.SetSlice):
            inner = versions_of(patch := node.operands[1])
            region = p.Slice(node.op.starts, patch.shape, node.op.steps)
            if inner[-1].op == region and inner[-1].operands[0] is node.operands[0]:
                yield from _updates(inner, (node, *outer))


class InPlace:
    """Follows the staging of a graph, whose `values` it changes where it stores one."""

    def __init__(
        self, graph: Graph, program: Program, values: dict[Node, Formula], owned: Collection[Node]
    ) -> None:
        self._graph, self._program, self._values, self._owned = graph, program, values, set(owned)
        self.buffers: dict[Node, Buffer] = {}  # the output in which each such input is updated
        self.updates: dict[Node, list[Node]] = {}  # with those that will write over the same part
        self._boxes: dict[Buffer, dict[Node, set[_Box]]] = {}  # what each live formula reads
        self._waiting = Counter([*graph.roots, *(x for node in graph.nodes for x in _read(node))])
        self._to_outputs: set[Node] = set()  # the older versions of outputs
        self._to_overwrite: set[Node] = set()  # those, and what loops and branches start from
        if graph.has_bodies or isinstance(graph, Body):
            self._follow_control()
        if any(each.traits.own_memory for each in program.policy.placement.backends.values()):
            return
        for index, donor in graph.donated.items():
            versions = versions_of(graph.outputs[index])
            changes = any(is_update(x) or isinstance(x.op, p.Result) for x in versions)
            if versions[-1] is donor and donor.spec.size and changes:
                self.buffers[donor] = Buffer(donor.spec.size, donor.dtype, "output", index)
                self.updates |= {node: outer for node, *outer in _updates(versions)}

    def _follow_control(self) -> None:
        for versions in map(versions_of, self._graph.outputs):
            self._to_outputs.update(versions)
            self._to_overwrite.update(versions[1:])
            self.updates |= {node: outer for node, *outer in _updates(versions)}
        for node in self._graph.nodes:
            for position in overwritten_by(node.op).values() if node.op.bodies else ():
                self._to_overwrite.update(versions_of(node.operands[position]))

    def ordered(self) -> list[Node]:
        """An update, a loop or a branch waits for all that can be done without one, which is then
        checked, and has read the older version."""
        levels: dict[Node, int] = {}
        late = {node for node in self._graph.nodes if node.op.bodies or node in self.updates}
        for node in self._graph.nodes:
            defining = map(self._graph.defined_dims.get, dims_in(node.op.open_sizes()))
            needs = [x for x in (*node.operands, *defining) if x and x is not node]
            levels[node] = max((levels[x] for x in needs), default=0) + (node in late)
        return sorted(self._graph.nodes, key=lambda node: (levels[node], node not in late))

    def take_over(self, node: Node, donor: Buffer) -> Formula:
        buffer = self.buffers[node]
        source, place = (Formula.stored(each, node.shape) for each in (donor, buffer))
        self._program.add(Stage("map", source.axes, source.body, place.reads[0], fn=TAKE_OVER))
        self._program.donated[buffer] = donor
        self._boxes[buffer] = {node: {_Box.whole(node.shape)}}
        return place

    def note(self, node: Node) -> None:
        """After a node has been staged."""
        value, operands = self._values.get(node), _read(node)
        if value and node in self._to_overwrite and (own := self._own_buffer(node, value)):
            self._boxes[own] = {node: {_Box.whole(node.shape)}}
            self._program.overwritten.add(own)
        reads = value.reads if value and self._boxes else []
        for buffer in {access.buffer for access in reads} & self._boxes.keys():
            live = self._boxes[buffer]
            if node not in live and operands:
                live[node] = {box.seen_by(node) for x in operands for box in live.get(x, ())}
        self._waiting.subtract(operands)
        for live in self._boxes.values():
            for x in operands & live.keys():
                if not self._waiting[x]:
                    del live[x]

    def _own_buffer(self, node: Node, value: Formula) -> Buffer | None:
        """The buffer that a node fills, if nothing else has a view of it yet."""
        buffer = value.whole_buffer
        if isinstance(node.op, p.Input | p.Result):
            return buffer if node.operands or node in self._owned else None
        older = (a.buffer for x in node.operands if x.spec.size for a in self._values[x].reads)
        return buffer if buffer and buffer.space == "arena" and buffer not in older else None

    def hand_over(self, node: Node) -> dict[int, Buffer]:
        """The buffers of operands in which a loop or a branch may keep its results, by their
        numbers. Whatever else still needs one is stored first."""
        positions, taken = overwritten_by(node.op), dict[int, Buffer]()
        results = (x for x in self._graph.users[node] if x in self._to_outputs)
        to_outputs = {x.op.index for x in results if isinstance(x.op, p.Result)}
        for index, position in positions.items():
            x = node.operands[position]
            buffer = self._values[x].whole_buffer if x.spec.size else None
            pays = self._waiting[x] == 1 or index in to_outputs
            if buffer and pays and buffer in self._boxes and buffer not in taken.values():
                taken[index] = buffer
        moved = {positions[index] for index in taken}
        read = {x for position, x in enumerate(node.operands) if position not in moved}
        read |= procedures.read_behind(node)
        for buffer in taken.values():
            for other in list(self._boxes[buffer]):
                if other in read or self._waiting[other] > (other in node.operands):
                    self._set_aside(other)
            del self._boxes[buffer]
        self._program.source = node
        return taken

    def update(self, node: Node) -> Formula | None:
        """The same view as its operand, or None if it is to be made elsewhere."""
        x = self._values[node.operands[0]]
        if x.access is None or x.access.buffer not in self._boxes:
            return None
        live = self._boxes[x.access.buffer]
        boxes = live[node.operands[0]]
        try:
            if isinstance(node.op, p.SetSlice):
                if not self._set_slice(node, node.op, x, boxes):
                    return None
            else:
                assert isinstance(node.op, p.Scatter)
                self._clear_the_way(node, x.access.buffer, boxes, node.operands[1:])
                updates, *indices = (self._values[each] for each in node.operands[1:])
                indexing.scatter_into(self._program, node.op.fn, x, updates, *indices)
        except NotStridedError:
            return None
        live[node] = boxes
        return x

    def _set_slice(self, node: Node, op: p.SetSlice, x: Formula, boxes: set[_Box]) -> bool:
        (whole, part), buffer = node.operands, x.reads[0].buffer
        patch = self._values[part]
        place = sliced(x, op.starts, patch.shape, op.steps)
        if are_equal(patch, place):
            return True
        is_direct = self._waiting[part] == 1 and _can_detach(patch, place)
        is_most = is_large(buffer) and 2 * volume(patch.shape) > volume(x.shape)
        copies = self._waiting[whole] > 1 or (part in self._boxes[buffer] and not is_direct)
        if is_most and copies and isinstance(self._graph, Body) and not self.updates[node]:
            return False  # a stencil, which reads one buffer and writes another
        written = {box.sliced(x.shape, op.starts, patch.shape, op.steps) for box in boxes}
        if is_direct:
            self._values[part] = _detached(self._program, patch, place)
            self._boxes[buffer].pop(part, None)
        self._clear_the_way(node, buffer, written, [part])
        self._program.write(self._values[part], place)
        return True

    def _clear_the_way(
        self, node: Node, buffer: Buffer, written: set[_Box], read: Collection[Node]
    ) -> None:
        """Store what the update would spoil, and what it would `read` of the buffer."""
        overwriting = Counter(each.operands[0] for each in (node, *self.updates[node]))
        for other, boxes in list(self._boxes[buffer].items()):
            apart = all(a.is_apart(b) for a in boxes for b in written)
            if other in read or not (apart or self._waiting[other] <= overwriting[other]):
                self._set_aside(other)
        self._program.source = node
        self._program.forget_panels()

    def _set_aside(self, node: Node) -> None:
        program = self._program
        if not isinstance(node.op, p.Input):  # whose copy counts as its user's
            program.source = node
        self._values[node] = program.copied(self._values[node])
        for each in self._boxes.values():
            each.pop(node, None)


def _elsewhere(patch: Formula, place: Formula) -> tuple[Formula, list[Access]]:
    """The patch, and its reads of other elements of the buffer than the one that it replaces."""
    patch, place = aligned([patch, place])
    (own,) = place.reads
    return patch, [a for a in patch.reads if a.buffer is own.buffer and a != own]


def _can_detach(patch: Formula, place: Formula) -> bool:
    """Whether those are few, as the row and the column are in a step of elimination."""
    try:
        patch, others = _elsewhere(patch, place)
    except NotStridedError:
        return False
    few = all(4 * access.footprint(patch.axes) <= volume(patch.axes) for access in others)
    return few and place.reads[0].buffer not in gathered([patch.body])


def _detached(program: Program, patch: Formula, place: Formula) -> Formula:
    """The patch with copies of those, so that it can be written straight to its place."""
    patch, others = _elsewhere(patch, place)
    copies = {}
    for access in others:
        used = [axis for axis, stride in enumerate(access.strides) if stride]
        sizes = tuple(patch.axes[axis] for axis in used)
        copy = program.copied(Formula(sizes, sizes, load(access.along(used))), row_major=True)
        copies[access] = Access(copy.reads[0].buffer, 0, strides_in_order(patch.axes, used))
    return replace(patch, body=readdress(patch.body, lambda access: copies.get(access, access)))
