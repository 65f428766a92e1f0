"""Which loops are light, and how the procedure of one meets the rest of the program."""

from dataclasses import dataclass

from fusery.graph import Node, topological
from fusery.graph import primitives as p
from fusery.graph.bodies import Body
from fusery.graph.control import Loop
from fusery.graph.spec import INT64, accumulator
from fusery.sizes import Dim, largest
from fusery_compiler.ir import procedures
from fusery_compiler.ir.estimates import typical
from fusery_compiler.ir.linear import ZERO, Linear, as_linear
from fusery_compiler.ir.procedures import Memory, Procedure, Swap, Write, memories_in, walk
from fusery_compiler.planner.procedures import arrays, checks, copies
from fusery_compiler.planner.procedures.bodies import write_body
from fusery_compiler.planner.procedures.code import Code, Report, TooHeavyError
from fusery_compiler.planner.procedures.tidying import with_loops_merged, without_dead_code

_MOST_NODES = 4000
_HEAVY_PRODUCT, _HEAVY_ROW_PRODUCT = 2**14, 2**16  # multiplications
_FEW_ROWS = 4
_SCRATCH_BYTES = 2**14  # of a temporary that is kept in the scratch, which every thread has
_NEARBY = 16  # nodes before a loop that it may compute for itself


@dataclass(frozen=True)
class Lowered:
    """A procedure, and what each of its operands is. Those that it writes come first."""

    procedure: Procedure
    state: list[Memory]  # they hold the first state, and then the last
    inputs: dict[Memory, Node]
    dims: dict[Memory, Dim]
    constants: dict[Memory, bytes]
    temporaries: list[Memory]
    reports: dict[Report, tuple[Memory, ...]]  # for the checks that follow it


def lowered(node: Node) -> Lowered | None:
    """None for a node that is better, or only, run as steps."""
    if not isinstance(node.op, Loop):
        return None
    inner = node.op.bodies[0].every_node
    if len(inner) > _MOST_NODES or any(map(_is_heavy, inner)):
        return None
    try:
        return _lowered(node, node.op)
    except TooHeavyError:
        return None


def _is_heavy(node: Node) -> bool:
    """A large product needs the tiles and the packing of a kernel of its own, unless it is only
    the dot products of a vector with some rows."""
    if isinstance(node.op, p.Scatter):  # whose sums of half floats are rounded only once
        return node.op.fn != "set" and accumulator(node.dtype) != node.dtype
    if not isinstance(node.op, p.MatMul):
        return False
    rows, columns, depth = map(typical, (*node.shape[-2:], node.operands[0].shape[-1]))
    if min(rows, columns) >= _FEW_ROWS:
        return rows * columns * depth >= _HEAVY_PRODUCT
    is_fixed = not any(x.spec.is_open for x in node.operands)
    by_columns = columns > 1 or (rows > 1 and isinstance(node.operands[0].op, p.Transpose))
    return is_fixed and by_columns and rows * columns * depth >= _HEAVY_ROW_PRODUCT


def _lowered(node: Node, op: Loop) -> Lowered:
    code = Code()
    body, given = _alone(node, op)
    places = {Memory(INT64, 1): dim for dim in body.given_dims}
    dims = {dim: _dim(code, memory, dim) for memory, dim in places.items()}
    memories = [Memory(x.dtype, largest(x.spec.size)) for x in body.inputs]
    count = len(op.results)
    state, inputs = memories[:count], dict(zip(memories[count:], given))
    shapes = [tuple(checks.size_of(code, dims, size) for size in x.shape) for x in body.inputs]
    views = [arrays.whole(code, x, shape, x in state) for x, shape in zip(memories, shapes)]
    # A small state is copied to a memory of the procedure's own, which can become registers.
    arguments = [
        x if arrays.capacity(code, x.shape) > copies.SMALL else x.read_only() for x in views
    ]
    for home, x in zip(views, write_body(code, body, arguments, dims)):
        copies.assign(code, arrays.renewed(code, home), x)
    state = _kept_in_place(code, state, views)
    block = with_loops_merged(without_dead_code(code.scopes[0].closed()))
    used = memories_in(block.statements)
    reports = {report: each for report, each in code.reports.items() if each[0] in used}
    passing = [
        Write(memory, ZERO, Linear.of(value))
        for report, each in reports.items()
        for memory, value in zip(each, checks.passing(report.reason))
    ]
    private = {
        memory
        for each in walk(block.statements)
        if isinstance(each, procedures.Loop)
        for memory in each.private
    }
    large = [x for x in code.memories if x.nbytes > _SCRATCH_BYTES and x in used]
    temporaries = [x for x in large if x not in private]
    constants = {x: data for (_, data), x in code.constants.items() if x in used}
    inputs = {memory: x for memory, x in inputs.items() if memory in used}
    places = {memory: dim for memory, dim in places.items() if memory in used}
    slots = [memory for each in reports.values() for memory in each]
    operands = (*state, *temporaries, *slots, *inputs, *places, *constants)
    procedure = Procedure(operands, procedures.Block((*passing, *block.statements)))
    return Lowered(procedure, state, inputs, places, constants, temporaries, reports)


def _alone(node: Node, op: Loop) -> tuple[Body, list[Node]]:
    """The loop as a body that takes its state, and then these nodes.

    It computes its own counts and bounds, so that proofs can see how they are related.
    """
    count, go, *rest = node.operands
    fixed = rest[len(op.results) :]
    state = [p.Input(f"state{i}", spec)() for i, spec in enumerate(op.results)]
    nearby = {x for root in (count, go, *fixed) for x in _arithmetic_behind(root)}
    new: dict[Node, Node] = {}
    for x in topological([count, go, *fixed], nearby.__contains__):
        is_own = x in nearby
        new[x] = (
            x.op(*map(new.__getitem__, x.operands)) if is_own else p.Input(f"x{len(new)}", x.spec)()
        )
    given = [x for x in new if x not in nearby]
    results = op.every_result(new[count], new[go], *state, *(new[x] for x in fixed))
    return Body(results, [*state, *(new[x] for x in given)], conditions={}), given


def read_behind(node: Node) -> set[Node]:
    """What a loop may read besides its operands, in order to compute some of them itself."""
    if not isinstance(node.op, Loop):
        return set()
    roots = (*node.operands[:2], *node.operands[2 + len(node.op.results) :])
    nearby = {x for root in roots for x in _arithmetic_behind(root)}
    return {operand for x in nearby for operand in x.operands} - nearby


def _arithmetic_behind(root: Node) -> list[Node]:
    def is_free(x: Node) -> bool:
        if isinstance(x.op, p.Broadcast | p.Reshape):
            return x.operands[0].spec.size == 1 or isinstance(x.op, p.Broadcast)
        is_scalar = isinstance(x.op, p.Elementwise) and all(
            each.spec.kind != "f" for each in (x, *x.operands)
        )
        return isinstance(x.op, p.Iota | p.SizeValue) or (
            x.spec.size == 1 and (is_scalar or isinstance(x.op, p.Constant))
        )

    found = list(filter(is_free, topological([root], is_free)))
    return found if len(found) <= _NEARBY else []


def _dim(code: Code, memory: Memory, dim: Dim) -> Linear:
    value = as_linear(arrays.only(code, arrays.whole(code, memory, (), is_writable=False)))
    code.facts = code.facts.within(value.terms[0][0], dim.min, dim.max)
    return value


def _kept_in_place(code: Code, state: list[Memory], views: list[arrays.Array]) -> list[Memory]:
    """A state whose memory is swapped becomes a temporary, which is copied in and out."""
    statements = code.scopes[0].statements
    swapped = memories_in([each for each in walk(statements) if isinstance(each, Swap)])
    operands = []
    for memory, view in zip(state, views):
        operands.append(Memory(memory.dtype, memory.size) if memory in swapped else memory)
        if memory in swapped:
            code.memories.append(memory)
            outside = arrays.whole(code, operands[-1], view.shape, is_writable=True)
            with code.block() as scope:
                copies.fill(code, view, outside)
            first = next(i for i, x in enumerate(statements) if memory in memories_in([x]))
            statements[first:first] = scope.statements
            copies.fill(code, outside, arrays.renewed(code, view))
    return operands
