"""The scalar body of a stage as `arith` and `math` ops, for every back end."""

from collections.abc import Callable, Iterable

from fusery.graph import Node, topological
from fusery.graph.primitives import Binary, Constant, Elementwise
from fusery.graph.spec import DType
from fusery_compiler.backends import elementwise
from fusery_compiler.ir.emitter import Emitter, Value
from fusery_compiler.ir.kernel import IOTA, Access, Load, Stage

# Gives the stored element of an access, moved by an `index` if the second argument is one.
# For IOTA it gives the address itself, as an `index`.
Loader = Callable[[Access, Value | None], Value]


def emit_nodes(
    emit: Emitter, roots: Iterable[Node], read: Loader, values: dict[Node, Value]
) -> None:
    """Add to `values` whatever the roots need and it lacks."""
    for node in topological(roots):
        if node not in values:
            values[node] = emit_node(emit, node, [values[x] for x in node.operands], read)


def emit_node(emit: Emitter, node: Node, operands: list[Value], read: Loader) -> Value:
    match node.op:
        case Load(access) if access.buffer is IOTA:
            return emit.convert("arith.index_cast", read(access, None), "i64")
        case Load(access):
            shift = emit.convert("arith.index_cast", operands[0], "index") if operands else None
            return elementwise.from_storage(emit, read(access, shift), node.dtype)
        case Constant():
            return elementwise.literal(emit, node.op.evaluate()[()], node.dtype)
    assert isinstance(node.op, Elementwise)
    return elementwise.apply(emit, node.op, operands, [x.dtype for x in node.operands])


def combine(emit: Emitter, fn: str, total: Value, term: Value, dtype: DType) -> Value:
    return elementwise.apply(emit, Binary(fn), [total, term], [dtype, dtype])


def sums_products(stage: Stage) -> bool:
    """Whether a reduction adds up products of floats, which it may do with fused multiply-adds."""
    return stage.fn == "add" and stage.body.op == Binary("mul") and stage.body.spec.kind == "f"


def affine(emit: Emitter, base: Value, terms: Iterable[tuple[Value, int]]) -> Value:
    """`base + sum(index * stride)`."""
    for index, stride in terms:
        if stride:
            step = index if stride == 1 else emit.op("arith.muli", index, emit.constant(stride))
            base = emit.op("arith.addi", base, step)
    return base
