"""Loops and branches as blocks of stages with jumps between them.

Each result has a *home*, a row-major buffer in which a loop keeps that part of its state, and in
which either branch leaves it. A body may update a home in place. A value that it makes elsewhere
is written straight to the home if the old one is no longer needed by then, and else copied there.
"""

from collections.abc import Callable, Collection, Mapping, Sequence, Set
from typing import TypeAlias

from fusery.graph import Node, ops
from fusery.graph.bodies import Body
from fusery.graph.control import Cond, Loop
from fusery.graph.primitives import Constant
from fusery.graph.spec import INT64
from fusery.sizes import Condition, minimum
from fusery_compiler.ir.formulas import Formula, sliced
from fusery_compiler.ir.kernel import Buffer, Stage, cost
from fusery_compiler.ir.memory import stage_can_replace
from fusery_compiler.planner import blocks, light_loops
from fusery_compiler.planner.blocks import Block, Exit
from fusery_compiler.planner.dims import Dims
from fusery_compiler.planner.program import Program
from fusery_compiler.planner.updates import is_large
from fusery_compiler.planner.versions import overwritten_by

Values: TypeAlias = Sequence[Formula | None]  # an empty array has no formula
Places: TypeAlias = dict[int, Buffer]  # by the number of a result
# From the values of a body's inputs, the positions of those that it may overwrite, and the
# conditions on sizes that have been checked.
StageBody: TypeAlias = Callable[[Body, Values, Collection[int], Set[Condition]], Values]

MOST_COPIES = 3  # of a step; three arrays that take turns, as in a wave equation, need three
MOST_NODES = 2000  # of a step that is laid out more than once


def stage_control(
    program: Program,
    node: Node,
    values: Mapping[Node, Formula],
    taken: Places,
    stage_body: StageBody,
    known: Set[Condition],
) -> Places:
    """Gives the homes. Those that are `taken` hold their operands already."""
    stager, operands = _Control(program, node, stage_body, taken), [*map(values.get, node.operands)]
    for index, position in overwritten_by(node.op).items():
        if (value := operands[position]) and index not in taken:
            home = stager.view(index, stager.homes[index])
            if ops.is_blank(node.operands[position]):  # one element, with which its life begins
                corner = [0] * len(home.shape), tuple(minimum(size, 1) for size in home.shape)
                value, home = sliced(value, *corner), sliced(home, *corner)
            program.write(value, home)
    if lowered := light_loops.procedure_for(program, node):
        light_loops.stage(program, lowered, stager.homes, values)
    elif isinstance(node.op, Loop):
        stager.loop(node.op, operands, known)
    else:
        assert isinstance(node.op, Cond)
        stager.cond(node.op, operands, known)
    return stager.homes


class _Control:
    def __init__(self, program: Program, node: Node, stage_body: StageBody, taken: Places) -> None:
        self.program, self.node, self.stage_body = program, node, stage_body
        self.policy, self.specs = program.policy, node.op.results
        self.homes = {
            index: taken.get(index) or Buffer(spec.size, spec.dtype)
            for index, spec in enumerate(self.specs)
            if spec.size
        }
        program.overwritten.update(self.homes.values())
        self.end = Block(depth=program.blocks[-1].depth)

    def view(self, index: int, buffer: Buffer) -> Formula:
        return Formula.stored(buffer, self.specs[index].shape)

    def cond(self, op: Cond, operands: Values, known: Set[Condition]) -> None:
        program, (condition, *rest) = self.program, operands
        owned = {i: position - 1 for i, position in overwritten_by(op).items() if i in self.homes}
        views = {position: self.view(i, self.homes[i]) for i, position in owned.items()}
        given = [views.get(position) or self._cheap(x) for position, x in enumerate(rest)]
        second = self._block()
        program.leave(Exit("unless", second, (self._scalar(condition),)), self._block())
        for body, following in zip(op.bodies, (second, self.end)):
            start = len(program.blocks) - 1
            with program.repeating([]):
                values = self.stage_body(body, given, views.keys(), known)
            places = self._stored(body.outputs, values, {i: self.homes[i] for i in owned}, start)
            renamed = self._straight_home(places, start, {})
            blocks.rename(program.blocks[start:], renamed)
            self._copy_home(places, renamed)
            program.leave(Exit("always", self.end), following)

    def loop(self, op: Loop, operands: Values, known: Set[Condition]) -> None:
        """Where a large state would have to be copied home, another copy of the step goes on from
        where it lies. Only a loop that ends between the two then copies it, and only once."""
        program, (body,), (count, go, *rest) = self.program, op.bodies, operands
        fixed = list(map(self._cheap, rest[len(self.specs) :]))
        counter = Buffer(1, INT64), self._scalar(count)
        entering, before = counter + self._flag(go), program.blocks[-1]
        program.leave(Exit("enter", self.end, entering), first := self._block())
        known = Dims(program, body, known).known  # what no step changes is checked before the first
        if first.stages:
            program.leave(Exit("always", first := self._block()), first)
        start, places = len(program.blocks) - 1, self.homes
        halts: dict[Block, Places] = {}  # where the state lies after each copy but the last
        while True:
            state = [
                self.view(i, places[i]) if i in places else None for i in range(len(self.specs))
            ]
            with program.repeating(fixed):
                given = [Formula.stored(counter[0], ()), *state, *fixed]
                again, *values = self.stage_body(body, given, [i + 1 for i in places], known)
            self._turn_to(body.outputs[0])
            tested = counter + self._flag(again)
            places = self._stored(body.outputs[1:], values, places, start)
            renamed = self._straight_home(places, start, halts)
            astray = [x for i, x in places.items() if renamed.get(x, x) is not self.homes[i]]
            if not any(map(is_large, astray)) or len(halts) + 1 == _most_copies(body):
                break
            following, halt = self._block(), self._block()
            program.leave(Exit("repeat", following, tested), halt)
            program.leave(Exit("always", self._block()), following)
            halts[halt] = places
        blocks.rename(program.blocks[start:], renamed)
        self._copy_home(places, renamed)
        program.leave(Exit("repeat", first, tested), self._block() if halts else self.end)
        _hoist(program, body, before, program.blocks[start:-1])
        if halts:
            for halt, places in halts.items():
                assert halt.exit is not None
                program.leave(Exit("always", self.end), halt.exit.target)
                self._copy_home(places, renamed)
            program.leave(Exit("always", self.end), self.end)

    def _block(self) -> Block:
        return Block(depth=self.end.depth + 1)

    def _turn_to(self, node: Node) -> None:
        """An input of a body has no device, so is copied where the whole is placed."""
        source = node if node.device else self.node
        self.program.source, self.program.policy = source, self.policy.on(source.device)

    def _cheap(self, x: Formula | None) -> Formula | None:
        """As a view, so that no work is written into a body."""
        return self.program.stored(x) if x and cost([x.body]) else x

    def _scalar(self, x: Formula | None) -> Buffer:
        """In a buffer of its own, for a jump to read."""
        assert x is not None
        if isinstance(x.body.op, Constant):
            return Buffer(1, x.dtype, "constant", data=x.body.op.data)
        return self.program.scalar(x).buffer

    def _flag(self, x: Formula | None) -> tuple[Buffer, ...]:
        return () if x and x.body.op == Constant.of(True) else (self._scalar(x),)

    def _stored(self, nodes: Sequence[Node], values: Values, old: Places, start: int) -> Places:
        """Each value in a buffer of its own, which the next step may overwrite."""
        stages = (stage for block in self.program.blocks[start:] for stage in block.stages)
        written = {buffer for stage in stages for buffer in stage.written}
        free = {*old.values(), *(buffer for buffer in written if buffer.space == "arena")}
        places, pending = {}, {}
        for index, value in enumerate(values):
            if value and (buffer := value.whole_buffer) and buffer in free:
                free.remove(buffer)
                places[index] = buffer
            elif value:
                pending[index] = value
        reads = {index: {a.buffer for a in x.reads} for index, x in pending.items()}

        def readers(index: int) -> int:
            """What the others still read can be overwritten only after them."""
            return sum(old.get(index) in read for other, read in reads.items() if other != index)

        for index in sorted(pending, key=readers):
            self._turn_to(nodes[index])
            places[index] = Buffer(self.homes[index].size, self.homes[index].dtype)
            self.program.write(pending[index], self.view(index, places[index]))
        self._turn_to(self.node)
        return places

    def _straight_home(
        self, places: Places, start: int, halts: Mapping[Block, Places]
    ) -> dict[Buffer, Buffer]:
        """The places that can be their homes, since nothing needs those once they are written."""
        first_write: dict[Buffer, tuple[int, Stage]] = {}
        last_use: dict[Buffer, int] = {}
        time = 0
        for block in self.program.blocks[start:]:
            last_use |= dict.fromkeys(halts.get(block, {}).values(), time := time + 1)
            for stage in block.stages:
                last_use |= dict.fromkeys(blocks.touched_by(stage), time := time + 1)
                for buffer in stage.written:
                    first_write.setdefault(buffer, (time, stage))
        found = {}
        for index, place in places.items():
            home = self.homes[index]
            if place not in self.homes.values() and home not in places.values():
                (time, stage), last = first_write[place], last_use.get(home, 0)
                if last < time or (last == time and stage_can_replace(stage, place, home)):
                    found[place] = home
        return found

    def _copy_home(self, places: Places, renamed: Mapping[Buffer, Buffer]) -> None:
        """All as if at once: a home is overwritten only when it has been copied."""
        now = {index: renamed.get(place, place) for index, place in places.items()}
        pending = {index: place for index, place in now.items() if place is not self.homes[index]}
        while pending:
            ready = [index for index in pending if self.homes[index] not in pending.values()]
            index = next(iter(ready or pending))
            source = pending.pop(index)
            target = self.homes[index] if ready else Buffer(source.size, source.dtype)
            self.program.write(self.view(index, source), self.view(index, target))
            if not ready:
                pending[index] = target


def _most_copies(body: Body) -> int:
    """A dim has one place, and the copies of loops within loops would multiply."""
    inner = [each for node in body.nodes for each in node.op.bodies]
    defines = len(body.every_dim) > len(body.given_dims)
    is_deep = any(isinstance(node.op, Loop) for each in inner for node in each.every_node)
    return 1 if defines or is_deep or len(body.every_node) > MOST_NODES else MOST_COPIES


def _hoist(program: Program, body: Body, before: Block, inside: Sequence[Block]) -> None:
    """Move before a loop the stages that do the same in every step, such as packing an operand.

    Checks stay, and so does all that may rely on one of sizes. Indices are clamped, so are safe.
    """
    own = [block for block in inside if block.depth == before.depth + 1]
    kept = program.checked | program.overwritten
    varying = {buffer for block in inside if block.exit for buffer in block.exit.written}
    for block in inside:
        targets = {buffer for stage in block.stages for buffer in stage.written}
        varying |= targets & kept if block.depth == before.depth + 1 else targets
    count = -1
    while count < (count := len(varying)):
        for stage in (stage for block in own for stage in block.stages):
            reads = (access.buffer for access in stage.reads)
            if not (varying.isdisjoint(reads) and body.checked_dims.isdisjoint(stage.dims)):
                varying.update(stage.written)
    for block in own:
        before.stages += [x for x in block.stages if x.target.buffer not in varying]
        block.stages = [x for x in block.stages if x.target.buffer in varying]
