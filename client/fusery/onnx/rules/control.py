"""Branches and loops, which are unrolled."""

import itertools
from collections.abc import Sequence
from typing import Any

from onnx import ValueInfoProto

from fusery.errors import ShapeError, UnsupportedError
from fusery.graph import Node, ops
from fusery.graph.spec import INT64
from fusery.onnx.call import Call, Value, rule
from fusery.onnx.dims import spec_of
from fusery.onnx.rules.shapes import pick, stack

MAX_ITERATIONS = 10_000


def check_unrolling(count: int) -> None:
    if count > MAX_ITERATIONS:
        raise UnsupportedError(f"it would unroll to more than {MAX_ITERATIONS:,} iterations")


def _stacked(steps: Sequence[Node], declared: ValueInfoProto, axis: int = 0) -> Node:
    """What a loop gave at each step. After no steps, only the body's declaration has its type."""
    if steps:
        return stack(steps, axis)
    if (spec := spec_of(declared, {})) is None:
        raise UnsupportedError(f"it never runs, so the shape of '{declared.name}' is unknown")
    return ops.move_axis(ops.full((0, *spec.shape), 0, spec.dtype), 0, axis)


def _as_declared(scalar: Node, declared: ValueInfoProto) -> Node:
    """Some exporters make the counter and the condition vectors of one element."""
    tensor = declared.type.tensor_type
    return ops.reshape(scalar, (1,) * len(tensor.shape.dim)) if tensor.HasField("shape") else scalar


@rule("If")
def branch(op: Call, condition: Node) -> tuple[Value, ...]:
    return tuple(op.run("then_branch" if op.scalar(condition, "condition") else "else_branch", []))


@rule("Loop")
def loop(
    op: Call, limit: Node | None = None, condition: Node | None = None, *initial: Value
) -> tuple[Value, ...]:
    count = None if limit is None else op.scalar(limit, "trip count")
    state: list[Any] = list(initial)
    declared = op["body"].output[1 + len(state) :]
    collected: list[list[Any]] = [[] for _ in declared]
    # Only the start may be left out: the body's own condition counts, as it does in ONNX Runtime.
    going: Any = condition or ops.constant(True)
    for step in itertools.count():
        if (count is not None and step >= count) or not op.scalar(going, "condition"):
            break
        check_unrolling(step + 1)
        counters = map(_as_declared, [ops.constant(step, INT64), going], op["body"].input)
        going, *results = op.run("body", [*counters, *state])
        state = results[: len(state)]
        for steps, value in zip(collected, results[len(state) :]):
            steps.append(value)
    return *state, *map(_stacked, collected, declared)


def _scan(op: Call, operands: Sequence[Node], directions: Sequence[int]) -> list[Node]:
    scanned = op["num_scan_inputs"]
    state: list[Any] = list(operands[:-scanned])
    declared = op["body"].output[len(state) :]
    axes = op.get("scan_input_axes", [0] * scanned)
    sequences = [
        ops.flip(ops.move_axis(x, axis, 0), [0] if backwards else [])
        for x, axis, backwards in zip(operands[-scanned:], axes, directions, strict=True)
    ]
    lengths = {x.shape[0] for x in sequences}
    if len(lengths) != 1:
        raise ShapeError(f"the scanned inputs differ in length: {sorted(lengths)}")
    check_unrolling(length := lengths.pop())
    collected: list[list[Any]] = [[] for _ in declared]
    for step in range(length):
        results = op.run("body", [*state, *(pick(x, 0, step) for x in sequences)])
        state = results[: len(state)]
        for steps, value in zip(collected, results[len(state) :]):
            steps.append(value)
    for steps, backwards in zip(collected, op.get("scan_output_directions", [])):
        if backwards:
            steps.reverse()
    output_axes = op.get("scan_output_axes", [0] * len(declared))
    return [*state, *map(_stacked, collected, declared, output_axes)]


@rule("Scan")
def scan(op: Call, first: Node | None, *rest: Node) -> tuple[Node, ...]:
    forwards = [0] * op["num_scan_inputs"]
    if op.version > 8 and first is not None:
        return tuple(_scan(op, [first, *rest], op.get("scan_input_directions", forwards)))
    if first is not None:  # opset 8 has a batch axis, and begins with the length of each row
        raise UnsupportedError("its sequence_lens, which only opset 8 has, are not supported")
    rows = [
        _scan(op, [pick(x, 0, row) for x in rest], op.get("directions", forwards))
        for row in range(rest[0].shape[0])
    ]
    return tuple(stack(results, 0) for results in zip(*rows))
