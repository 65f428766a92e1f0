"""Turn a graph into stages, writing elementwise work and views into whatever reads them."""

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, replace
from functools import partial

from fusery.errors import CompileError
from fusery.formats.artifact import Assertion
from fusery.graph import Graph, Node, ops, origin
from fusery.graph import primitives as p
from fusery.graph.bodies import Body
from fusery.graph.graph import input_of
from fusery.graph.spec import INT64
from fusery.sizes import Condition
from fusery_compiler.ir import formulas
from fusery_compiler.ir.formulas import Formula
from fusery_compiler.ir.kernel import IOTA, Buffer, cost, gathered
from fusery_compiler.planner import (
    assembly,
    attention,
    control,
    indexing,
    lines,
    products,
    reductions,
    sorts,
)
from fusery_compiler.planner.blocks import read_by_exits
from fusery_compiler.planner.checks import Requirement
from fusery_compiler.planner.dims import CallDims, Dims, size_value
from fusery_compiler.planner.internal import (
    Attention,
    Finished,
    NarrowProduct,
    RowMajor,
    Scores,
    Sort,
)
from fusery_compiler.planner.policy import Policy
from fusery_compiler.planner.program import Program
from fusery_compiler.planner.sharing import shared_nodes
from fusery_compiler.planner.updates import InPlace


def stage_graph(graph: Graph, source: Graph, policy: Policy) -> Program:
    """Scores that turn out to be needed as an array are a plain product in the next attempt."""
    nodes = graph.every_node
    plain = {node for i, node in enumerate(nodes) if policy.plain or i in policy.plain_nodes}
    graphs = [graph, *(body for node in nodes for body in node.op.bodies)]
    paths = [path for each in graphs for path in attention.paths(each) if plain.isdisjoint(path)]
    while True:
        program = Program(policy, names_origins=graph.has_bodies)
        with origin(""):
            choices = _Choices(policy, plain, {x for path in paths for x in path})
            _CallStager(graph, source, program, choices).run()
        stored = attention.sources(x for stage in program.stages if paths for x in stage.bodies)
        if not stored:
            return program
        paths = [path for path in paths if path[0] not in stored]


@dataclass(frozen=True)
class _Choices:
    policy: Policy
    plain: set[Node]
    attending: set[Node]


class _Stager:
    """Of a graph or a body, given the values of its inputs. It may overwrite those it `owns`."""

    def __init__(
        self,
        graph: Graph,
        program: Program,
        choices: _Choices,
        dims: Dims,
        given: Mapping[Node, Formula],
        owns: Collection[Node] = (),
    ) -> None:
        self.graph, self.program, self.choices, self.dims = graph, program, choices, dims
        self.attending = choices.attending
        self.feeders = attention.feeders(graph, choices.attending)
        self.shared = shared_nodes(graph)
        self.given = dict(given)  # and then the results of loops and branches
        self.values: dict[Node, Formula] = {}
        self.products: set[Buffer] = set()
        self.checked: set[tuple[Node, int]] = set()
        self.in_place = InPlace(graph, program, self.values, owns)

    def run(self) -> None:
        policy, plain = self.choices.policy, self.choices.plain
        for node in self.in_place.ordered():
            chosen = replace(policy, plain=True) if node in plain else policy
            self.program.policy = chosen.on(node.device)
            if node.spec.size:  # an empty array has no formula, and no rule asks for one
                self.program.source = node
                if node.op.bodies:
                    self._control(node)
                else:
                    value = self._formula(node)
                    keep = self._is_worth_storing(node, value)
                    self.values[node] = self.program.stored(value) if keep else value
            self.in_place.note(node)

    def _control(self, node: Node) -> None:
        taken = self.in_place.hand_over(node)
        homes = control.stage_control(
            self.program, node, self.values, taken, self._body, self.dims.known
        )
        for result in self.graph.users[node]:
            if isinstance(result.op, p.Result) and result.spec.size:
                self.given[result] = Formula.stored(homes[result.op.index], result.shape)

    def _body(
        self, body: Body, values: control.Values, owns: Collection[int], known: Set[Condition]
    ) -> control.Values:
        given = {node: value for node, value in zip(body.inputs, values, strict=True) if value}
        dims = Dims(self.program, body, known)
        owned = [body.inputs[position] for position in owns]
        stager = _Stager(body, self.program, self.choices, dims, given, owned)
        stager.run()
        return [stager.values.get(node) for node in body.outputs]

    def _is_worth_storing(self, node: Node, value: Formula) -> bool:
        if node.device and any(user.device != node.device for user in self.graph.users[node]):
            return cost([value.body]) > 0  # or its work would be written into the other device's
        if not self.program.policy.fuse:
            return isinstance(node.op, p.Elementwise | p.Gather)
        if self._narrows_a_product(node, value):
            return True
        if node not in self.shared or isinstance(node.op, p.Broadcast | p.Windows):
            return False
        work = cost([value.body])
        if node in self.attending or (node in self.feeders and work <= attention.CHEAP):
            return False
        widens = self.program.policy.backend.traits.widening_loads and value.before_widening
        if not work or (work == 1 and widens):
            return False
        whole = [a.buffer for a in value.reads if a.covers(value.axes)]
        users = [user.op for user in self.graph.users[node]]
        # Reading one array and doing a thing or two beats writing and reading another, unless
        # the value is stored for a product anyway, or comes almost free with one.
        repeatable = not any(isinstance(op, p.MatMul | p.Broadcast | p.Windows) for op in users)
        return not (
            work <= 2 and len(whole) <= 1 and repeatable and self.products.isdisjoint(whole)
        )

    def _narrows_a_product(self, node: Node, value: Formula) -> bool:
        """Bytes cost less to keep for a later kernel than the sums that they are made from."""
        casts = all(isinstance(x.op, p.Cast) for x in (node, *self.graph.users[node]))
        is_byte = casts and node.dtype.itemsize == 1 and node.spec.kind != "b"
        return is_byte and not self.products.isdisjoint(a.buffer for a in value.reads)

    def _formula(self, node: Node) -> Formula:
        program, op = self.program, node.op
        if isinstance(op, p.Result):
            return self.given[node]
        operands = [self.values[x] for x in node.operands if x.spec.size]
        if len(operands) < len(node.operands) and not isinstance(op, p.Concat):
            return self._from_nothing(node, operands)
        if isinstance(op, p.Scatter):
            self._check_indices(node, node.operands[2:])
        if node in self.in_place.updates:
            if updated := self.in_place.update(node):
                return updated
            operands = [self.values[x] for x in node.operands]
        match op:
            case p.Input() if node in self.in_place.buffers:
                return self.in_place.take_over(node, self.given[node].reads[0].buffer)
            case p.Input():
                return self.given[node]
            case p.Constant() if node.spec.size == 1:
                return Formula.splat(op, node.shape)
            case p.Constant():
                buffer = Buffer(node.spec.size, node.dtype, "constant", data=op.data)
                return Formula.stored(buffer, node.shape)
            case p.Blank(dtype):
                return Formula.splat(p.Constant.of(0, dtype), ())
            case p.Iota():
                return Formula.stored(IOTA, node.shape)
            case p.SizeValue(size):
                return size_value(size)
            case p.DefineSize(dim):
                return self.dims.define(dim, *operands)
            case p.Assert(error, message):
                return self._asserted(Assertion(error, message, node.origin), *operands)
            case p.Cast(dtype) if rounded := attention.already_rounded(program, operands[0], dtype):
                return rounded
            case p.Elementwise():
                value = program.with_strided(partial(formulas.applied, op), *self._hoisted(node))
                spreads = any(isinstance(x.op, p.Broadcast) for x in node.operands)
                if spreads and program.policy.simd and node not in self.attending:
                    return lines.with_a_value_for_each_member(program, value)
                return value
            case p.Reshape() if node.spec.size != operands[0].size:
                rule = partial(formulas.resized, shape=node.shape)
            case p.Reshape():
                return operands[0].reshaped(node.shape)
            case p.Transpose() | p.Broadcast() | p.Slice() | p.Windows():
                return program.with_strided(
                    partial(formulas.viewed, op, shape=node.shape), *operands
                )
            case Finished():
                stored = program.stored(operands[0], row_major=True)
                reason = "a convolution is faster if the whole array is stored first"
                program.finished |= {access.buffer: reason for access in stored.reads}
                return stored
            case RowMajor():
                return program.stored(operands[0], row_major=True)
            case p.Concat(axis):
                rule = partial(
                    assembly.concat, program, axis, node.shape, self._wanted_row_major(node)
                )
            case p.SetSlice() if self._can_update_in_place(node):
                rule = partial(assembly.update, program, op)
            case p.SetSlice() if ops.is_blank(node.operands[0]) and program.policy.simd:
                rule = partial(assembly.begin, program, op, self._wanted_row_major(node))
            case p.SetSlice():
                rule = partial(assembly.set_slice, program, op, self._wanted_row_major(node))
            case p.Reduce(fn, axes):
                rule = partial(reductions.reduce, program, fn, axes=axes)
            case p.Scan(fn, axis):
                rule = partial(reductions.scan, program, fn, axis=axis)
            case p.ArgSort(axis):
                rule = partial(sorts.argsort, program, axis=axis)
            case Sort(axis):
                rule = partial(sorts.sort, program, axis=axis)
            case p.Suppress():
                rule = partial(reductions.suppress, program)
            case Scores() if node in self.attending:
                rule = partial(attention.scores, program)
            case Attention():
                stage = partial(attention.fused, program, attention.rounding(self.graph, node))
                return stage(*operands) or attention.expanded(program, *operands)
            case p.MatMul() | Scores():
                multiply = partial(products.matmul, program, self._is_read_transposed(node))
                shares = products.shares_matrix(self.graph, node)
                product = program.with_strided(partial(multiply, shares=shares), *operands)
                self.products.update(access.buffer for access in product.reads)
                return product
            case NarrowProduct(bits):
                product = program.with_strided(partial(products.narrow, program, bits), *operands)
                self.products.update(access.buffer for access in product.reads)
                return product
            case p.Gather():
                self._check_indices(node, node.operands[1:])
                operands[0] = program.stored(operands[0])
                rule = partial(indexing.gather, program, node.shape)
            case p.Scatter(fn):
                rule = partial(indexing.scatter, program, fn)
            case _:
                raise CompileError(f"no rule turns {op.tag} into loops", where=node.origin)
        return program.with_strided(rule, *operands)

    def _can_update_in_place(self, node: Node) -> bool:
        """Whether x was assembled for this update alone, as in a loop that fills an array."""
        x, patch = node.operands
        private = isinstance(x.op, p.SetSlice | p.Concat) and x not in self.shared
        own_buffer = all(part.spec.size for part in x.operands) and x not in self.in_place.updates
        apart = patch.shape != x.shape  # or it might be a formula that reads x
        return private and own_buffer and apart and not self.program.is_fixed(self.values[x])

    def _is_read_transposed(self, node: Node) -> bool:
        """Whether its one user is a transpose that makes its rows the last axis."""
        users = self.graph.users[node]
        op = users[0].op if len(users) == 1 else None
        return isinstance(op, p.Transpose) and op.perm[-1] == node.ndim - 2

    def _wanted_row_major(self, node: Node) -> bool:
        return any(isinstance(user.op, RowMajor) for user in self.graph.users[node])

    def _from_nothing(self, node: Node, operands: list[Formula]) -> Formula:
        """The formula of a node that has elements although an operand has none."""
        if isinstance(node.op, p.SetSlice | p.Scatter):
            return operands[0]
        if isinstance(node.op, p.Gather):  # every index is out of range
            self._check_indices(node, node.operands[1:])
        fn = node.op.fn if isinstance(node.op, p.Reduce) else "add"
        return Formula.splat(p.Constant.of(p.identity(fn, node.dtype)), node.shape)

    def _hoisted(self, node: Node) -> list[Formula]:
        """The operands, those computed from weights alone stored where they meet the inputs."""
        program = self.program
        if program.weights:
            fixed = [x for x in node.operands if program.is_fixed(self.values[x])]
            for x in fixed if len(fixed) < len(node.operands) else []:
                value = self.values[x]
                if any(a.covers(value.axes) for a in value.reads):
                    program.source = x
                    self.values[x] = program.stored(value)
            program.source = node
        return [self.values[x] for x in node.operands]

    def _asserted(self, assertion: Assertion, holds: Formula) -> Formula:
        program = self.program
        holds = program.stored(holds)
        least = reductions.reduce(program, "min", holds.cast(INT64).reshaped((holds.size,)), (0,))
        program.checks.append(Requirement(program.scalar(least), assertion))
        return holds

    def _check_indices(self, node: Node, indices: tuple[Node, ...]) -> None:
        for index, size in zip(indices, node.operands[0].shape):
            if (index, size) not in self.checked:
                self.checked.add((index, size))
                indexing.check_bounds(self.program, index, self.values[index], size)


class _CallStager(_Stager):
    """Of the whole graph, whose inputs and outputs are the caller's."""

    def __init__(self, graph: Graph, source: Graph, program: Program, choices: _Choices) -> None:
        self.inputs = {
            x: Buffer(x.spec.size, x.dtype, "input", i) for i, x in enumerate(source.slots)
        }
        program.weights = {b for x, b in self.inputs.items() if input_of(x).weight}
        given = {x: Formula.stored(b, x.shape) for x, b in self.inputs.items() if x.spec.size}
        super().__init__(graph, program, choices, CallDims(program, source), given)

    def run(self) -> None:
        super().run()
        self._write_outputs(self.choices.policy)
        self.program.policy = self.choices.policy

    def _write_outputs(self, policy: Policy) -> None:
        graph, program = self.graph, self.program
        memory = self.inputs | self.in_place.buffers
        donors = {memory[node] for node in graph.donated.values()}
        pending = []

        def turn_to(node: Node) -> None:
            """An input has no device, so one that is returned is copied on the default one."""
            program.source = node
            program.policy = policy.on(node.device or policy.placement.default)

        for index, node in enumerate(graph.outputs):
            if not node.spec.size:
                continue
            turn_to(node)
            value, output = self.values[node], Buffer(node.spec.size, node.dtype, "output", index)
            if index in graph.donated:
                donor = graph.donated[index]
                output = self.in_place.buffers.get(donor, output)
                program.donated[output] = self.inputs[donor]
                if formulas.are_equal(value, Formula.stored(output, node.shape)):
                    continue
                value = self._safe_to_write(value, memory[donor], donors)
            elif (buffer := value.whole_buffer) and buffer.space == "arena":
                buffer.space, buffer.index = "output", index
                continue
            pending.append((node, value, output))
        # Donated inputs are overwritten last, when nothing is left to read them.
        for node, value, output in sorted(pending, key=lambda each: each[2] in program.donated):
            turn_to(node)
            program.write(value, Formula.stored(output, node.shape))
        self._drop_unread()

    def _safe_to_write(self, value: Formula, donor: Buffer, donors: set[Buffer]) -> Formula:
        """The value, in a form that reads no donated memory but the element that it replaces."""
        own = Formula.stored(donor, value.shape).refined(value.axes).access
        at_risk = [access for access in value.reads if access.buffer in donors]
        gathers = gathered([value.body])
        if all(access == own for access in at_risk) and donors.isdisjoint(gathers):
            return value
        copy = Formula.stored(Buffer(value.size, value.dtype), value.shape)
        self.program.write(value, copy)
        return copy

    def _drop_unread(self) -> None:
        program = self.program
        needed = program.checked | program.overwritten | read_by_exits(program.blocks)
        for block in reversed(program.blocks):
            kept = []
            for stage in reversed(block.stages):
                if any(buffer.space == "output" or buffer in needed for buffer in stage.written):
                    needed.update(access.buffer for access in stage.reads)
                    kept.append(stage)
            block.stages = kept[::-1]
