"""The `float_type` option: compute every float in one type. Inputs and outputs keep theirs."""

import ml_dtypes
import numpy as np

from fusery.graph import Graph, Node, Spec, ops, origin
from fusery.graph.bodies import Body
from fusery.graph.control import Control
from fusery.graph.graph import input_of
from fusery.graph.primitives import Bitcast, Blank, Cast, Constant, Input, Result
from fusery.graph.spec import FLOAT64, Array, DType, as_dtype
from fusery_compiler.passes.rewriting import Pass


def compute_in(float_type: str) -> Pass:
    dtype = as_dtype(float_type)

    def run(graph: Graph) -> Graph:
        new: dict[Node, Node] = {}
        for node in graph.nodes:
            with origin(node.origin):
                new[node] = _converted(node, [new[x] for x in node.operands], dtype)
        outputs = []
        for node in graph.outputs:
            with origin(node.origin):
                outputs.append(node if not node.operands else ops.cast(new[node], node.dtype))
        return graph.with_roots([*(new[node] for node in graph.definitions), *outputs])

    return Pass("float_type", run)


def _body_in(body: Body, dtype: DType) -> Body:
    """What it takes and gives changes type too."""
    new = {
        x: Input(input_of(x).name, Spec(x.shape, dtype))() if x.spec.kind == "f" else x
        for x in body.inputs
    }
    for node in body.nodes:
        if node not in new:
            with origin(node.origin):
                new[node] = _converted(node, [new[x] for x in node.operands], dtype)
    parts = {"inputs": body.inputs, "outputs": body.outputs, "definitions": body.definitions}
    return body.replace(**{name: [new[x] for x in nodes] for name, nodes in parts.items()})


def _converted(node: Node, operands: list[Node], dtype: DType) -> Node:
    wanted = dtype if node.spec.kind == "f" else node.dtype
    match node.op:
        case Constant() if wanted != node.dtype:
            return ops.constant(_clamped(node.op.evaluate(), dtype), dtype)
        case Blank():
            return Blank(wanted)()
        case Input():
            return ops.cast(node, wanted)
        case Control():
            return node.op.with_bodies(lambda body: _body_in(body, dtype))(*operands)
        case Result(index):
            return Result(index, Spec(node.shape, wanted))(*operands)
        case Cast():
            return ops.cast(operands[0], wanted)
        case Bitcast():
            return ops.cast(node.op(ops.cast(operands[0], node.operands[0].dtype)), wanted)
    return node.op(*operands)


def _clamped(values: Array, dtype: DType) -> Array:
    """Finite values stay finite: a mask's -1e30 is often multiplied by 0, and -inf cannot be."""
    largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    with np.errstate(invalid="ignore"):
        wide = values.astype(FLOAT64)
    return np.where(np.isfinite(wide), np.clip(wide, -largest, largest), wide)
