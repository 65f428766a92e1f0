"""Writes a body's nodes as statements, in an order that lets updates run in place.

Reads go as early as they can, and writes as late. A write spoils the values that would still read
what it overwrites, so either they are copied first or its own array is, whichever is smaller.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from fusery.graph import Graph, Node, ops
from fusery.graph import primitives as p
from fusery.graph.control import Cond, Loop
from fusery.sizes import Dim, dims_in
from fusery_compiler.ir.linear import Linear, as_linear
from fusery_compiler.planner.procedures import (
    arrays,
    checks,
    copies,
    nesting,
    rules,
    updates,
)
from fusery_compiler.planner.procedures.arrays import Array, only, splat
from fusery_compiler.planner.procedures.code import Code, Index
from fusery_compiler.planner.versions import is_update, overwritten_by

_CHEAP, _DEAR = 1, 120  # the cost of an element that any user may compute again, and that none may


def write_body(
    code: Code, body: Graph, arguments: Sequence[Array], dims: Mapping[Dim, Linear]
) -> list[Array]:
    """Its outputs. It may write to the arguments that are writable."""
    return _Writer(code, body, dims).run(arguments)


class _Writer:
    def __init__(self, code: Code, body: Graph, dims: Mapping[Dim, Linear]) -> None:
        self.code, self.body, self.dims = code, body, dict(dims)
        self.values: dict[Node, Array] = {}  # of the nodes that are still needed
        self.readers = {node: dict.fromkeys(body.users[node]) for node in body.nodes}
        self.outputs = set(body.outputs)
        self.done: set[Node] = set()
        self.conditions = dict(body.conditions)  # those that are yet to be checked

    def run(self, arguments: Sequence[Array]) -> list[Array]:
        self._check_conditions()
        for node, x in zip(self.body.inputs, arguments, strict=True):
            if node in self.readers:
                self._keep(node, x)
        waiting = [node for node in self.body.nodes if node not in self.done]
        while waiting:
            writes, later = [], []
            for node in waiting:
                if node not in self.done and self._is_ready(node):
                    if is_update(node) or node.op.bodies:
                        writes.append(node)
                    elif self._slices_a_patch(node):
                        later.append(node)
                    else:
                        self._write(node)
            if writes or later:
                self._write(next(filter(self._is_unblocked, writes), [*later, *writes][0]))
            waiting = [node for node in waiting if node not in self.done]
        return [self.values[node] for node in self.body.outputs]

    def sizes(self, sizes: Sequence[int]) -> Index:
        return tuple(checks.size_of(self.code, self.dims, size) for size in sizes)

    def _check_conditions(self) -> None:
        for condition in list(self.conditions):
            if all(dim in self.dims for dim in dims_in([condition.left, condition.right])):
                origin = self.conditions.pop(condition).origin
                checks.require(self.code, self.dims, condition, origin)

    def _is_ready(self, node: Node) -> bool:
        if not self.done.issuperset(node.operands):
            return False
        needed = [] if isinstance(node.op, p.DefineSize) else dims_in(node.op.open_sizes())
        return all(dim in self.dims for dim in needed)

    def _slices_a_patch(self, node: Node) -> bool:
        """It had better wait until that has been written, and read it from there."""
        if not (isinstance(node.op, p.Slice) and self.values[x := node.operands[0]].cost):
            return False
        return any(updates.replaces_region(y) and y.operands[1] is x for y in self.readers[x])

    def _is_unblocked(self, node: Node) -> bool:
        """Whether no later node reads a memory that it would write."""
        written = [self.values[node.operands[i]] for i in _positions_written(node)]
        patch = node.operands[1] if updates.replaces_region(node) else None
        return not any(
            x is not patch and self._needs(x, node, updates.replaces_region)
            for x, value in self.values.items()
            if any(each.is_writable and each.memories <= value.memories for each in written)
        )

    def _needs(self, x: Node, node: Node, overwrites: Callable[[Node], bool]) -> bool:
        """Whether x is read after a node, other than by updates that `overwrite` enough of it."""
        return x in self.outputs or any(
            user is not node and (x in user.operands[1:] or not overwrites(user))
            for user in self.readers[x]
        )

    def _write(self, node: Node) -> None:
        code = self.code
        if isinstance(node.op, Loop | Cond):
            results = self._control(node, node.op)
            self._finish(node)
            for user in self.body.users[node]:
                assert isinstance(user.op, p.Result)
                self._keep(user, results[user.op.index])
            return
        if isinstance(node.op, p.DefineSize):
            given = as_linear(only(code, self.values[node.operands[0]]))
            self.dims[node.op.dim] = checks.define(code, node.op.dim, given, node.origin)
            self._check_conditions()
            value = splat(self.dims[node.op.dim])
        elif is_update(node):
            value = self._update(node)
        else:
            self._store_operands(node)
            value = rules.array_of(code, node, self.sizes, *(self.values[x] for x in node.operands))
        self._finish(node)
        self._keep(node, value)

    def _finish(self, node: Node) -> None:
        self.done.add(node)
        for x in dict.fromkeys(node.operands):
            del self.readers[x][node]
            if not self.readers[x] and x not in self.outputs:
                del self.values[x]

    def _keep(self, node: Node, value: Array) -> None:
        self.done.add(node)
        if value.is_single:
            value = splat(only(self.code, value), value.shape)
        if self.readers[node] or node in self.outputs:
            self.values[node] = value

    def _store_operands(self, node: Node) -> None:
        """Those of which this node, or others after it, would compute the elements again."""
        for position, x in enumerate(node.operands):
            value = self.values[x]
            is_shared = len(self.readers[x]) > 1 or x in self.outputs
            skips = isinstance(node.op, p.Slice | p.Gather) and not position
            most = 0 if _repeats(node, position) else _CHEAP if is_shared else _DEAR
            if value.cost > most or (value.has_checks and skips):
                self.values[x] = copies.stored(self.code, value)

    def _update(self, node: Node) -> Array:
        code, patch_node = self.code, node.operands[1]
        if not updates.replaces_region(node) or patch_node in node.operands[::2]:
            self._store_operands(node)
        x, patch, *indices = (self.values[each] for each in node.operands)
        target = updates.region(code, node, self.sizes, x, indices)
        # Once it is written, a patch is read from there.
        moved = [patch_node] if updates.replaces_region(node) else []
        if moved and patch.place and patch.region == target.region:
            return x
        if self._wants_copy(node, x, target, patch) or not self._clear(node, x, target, moved):
            x = updates.with_room(code, node, self.sizes, x)
            target = updates.region(code, node, self.sizes, x, indices)
        updates.in_place(code, node, target, patch, *indices)
        if moved and not patch.is_single and (patch.cost or patch.memories & target.memories):
            self.values[patch_node] = arrays.renewed(code, target)
        return arrays.renewed(code, x)

    def _wants_copy(self, node: Node, x: Array, target: Array, patch: Array) -> bool:
        """A stencil that replaces most of an array writes a new one, and needs no temporary."""
        most = 2 * arrays.capacity(self.code, target.shape) > arrays.capacity(self.code, x.shape)
        is_fixed = set(dims_in(node.operands[1].shape)) <= set(dims_in(node.shape))
        return (
            isinstance(node.op, p.SetSlice)
            and x.is_whole
            and is_fixed
            and most
            and copies.reads_ahead(self.code, patch, target)
        )

    def _clear(self, node: Node, x: Array, target: Array, spared: Sequence[Node] = ()) -> bool:
        """Copy what a write to a part of x would spoil, unless it is better to copy x."""
        code = self.code
        if not x.is_writable:
            return False
        spoiled = [
            other
            for other, value in self.values.items()
            if target.memories <= value.memories
            and other not in spared
            and self._needs(other, node, partial(self._overwrites, target))
            and copies.overlaps(code, value, target)
        ]
        size = sum(arrays.capacity(code, self.values[other].shape) for other in spoiled)
        if spoiled and size >= arrays.capacity(code, x.shape):
            return False
        self.values |= {other: copies.stored(code, self.values[other]) for other in spoiled}
        return True

    def _overwrites(self, target: Array, user: Node) -> bool:
        """Whether a later update replaces all of a view, as when it writes that view back."""
        if not (updates.replaces_region(user) and self.done.issuperset(user.operands[2:])):
            return False
        wanted = dims_in([*user.op.open_sizes(), *user.operands[1].shape])
        if not all(dim in self.dims for dim in wanted):
            return False
        x, *indices = (self.values[each] for each in (user.operands[0], *user.operands[2:]))
        region = updates.region(self.code, user, self.sizes, x, indices).region
        assert target.place
        return region == target.region or region in target.place.within

    def _control(self, node: Node, op: Loop | Cond) -> list[Array]:
        code = self.code
        if isinstance(op, Loop):
            self._store_operands(node)
        operands, written = [self.values[x] for x in node.operands], _positions_written(node)
        for i in written:
            x, others = operands[i], operands[:i] + operands[i + 1 :]
            is_alone = x.is_writable and not any(copies.overlaps(code, y, x) for y in others)
            if ops.is_blank(node.operands[i]):
                operands[i] = arrays.blank(code, x.dtype, x.shape)
            elif not (is_alone and self._clear(node, x, x)):
                operands[i] = copies.stored(code, x)
        operands = [x if i in written else x.read_only() for i, x in enumerate(operands)]
        write = partial(write_body, code, dims=self.dims)
        return nesting.results_of(code, op, operands, self.sizes, write)


def _positions_written(node: Node) -> list[int]:
    if not isinstance(node.op, Loop | Cond):
        return [0]
    return [i for i in overwritten_by(node.op).values() if node.operands[i].spec.size != 1]


def _repeats(node: Node, position: int) -> bool:
    """Whether it reads the elements of an operand more than once."""
    match node.op:
        case p.MatMul():
            return node.shape[-1 - position] != 1
        case p.Gather():
            rest = node.operands[0].shape[len(node.operands) - 1 :]
            return any(n != 1 for n in rest) if position else node.operands[1].spec.size != 1
    return isinstance(node.op, p.Broadcast | p.Windows | Loop)
