"""Branches and loops. What is known at import is unrolled, and the rest stays a Loop or a Cond."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeAlias

from onnx import ValueInfoProto

from fusery.errors import OpenSizeError, ShapeError, UnsupportedError
from fusery.graph import Node, control, ops
from fusery.graph.axes import pick, stack
from fusery.graph.spec import INT64, Shape
from fusery.onnx.bodies import Packing, Sketch, differing_axes, leading, size_name, tensors
from fusery.onnx.call import Call, Term, Value, rule
from fusery.onnx.dims import DEFAULT_BOUND, spec_of
from fusery.onnx.rules.shapes import as_node
from fusery.sizes import common, is_open, largest, maximum

MAX_UNROLLED = 10_000  # iterations
# From an index, the condition and the state: the next two, and a row of each scan output.
Step: TypeAlias = Callable[..., list[Value]]


class _UnknownError(Exception):
    """Only a call can tell which way it goes. Its argument is the refusal that says why."""


def _known(op: Call, x: Node, what: str) -> Any:
    try:
        return op.scalar(x, what)
    except (UnsupportedError, OpenSizeError) as error:
        raise _UnknownError(error) from None


@contextmanager
def _because(unknown: _UnknownError) -> Iterator[None]:
    """What a Loop or a Cond cannot hold would do if it were unrolled, so say why it is not."""
    try:
        yield
    except UnsupportedError as error:
        (reason,) = unknown.args
        message, hint = f"{error.message}, so {reason.message}", reason.hint or error.hint
        raise type(reason)(message, hint=hint, details=reason.details) from None


def _stacked(steps: Sequence[Node], declared: ValueInfoProto, axis: int = 0) -> Node:
    """What a loop gave at each step. After no steps, only the body's declaration has its type."""
    if steps:
        return stack(steps, axis)
    if (spec := spec_of(declared, {})) is None:
        raise UnsupportedError(
            f"it never runs, so the shape of '{declared.name}' is unknown",
            hint="declare that shape in the loop's body, with numbers",
        )
    return ops.move_axis(ops.full((0, *spec.shape), 0, spec.dtype), 0, axis)


def _as_declared(scalar: Node, declared: ValueInfoProto) -> Node:
    """Some exporters make the counter and the condition vectors of one element."""
    tensor = declared.type.tensor_type
    return ops.reshape(scalar, (1,) * len(tensor.shape.dim)) if tensor.HasField("shape") else scalar


@rule("If")
def branch(op: Call, condition: Node) -> tuple[Value, ...]:
    try:
        taken = _known(op, condition, "condition")
    except _UnknownError as unknown:
        with _because(unknown):
            return tuple(_either(op, ops.reshape(condition, ())))
    return tuple(op.run("then_branch" if taken else "else_branch", []))


def _either(op: Call, condition: Node) -> list[Node]:
    def run(name: str) -> list[Node]:
        return tensors(op.run(name, []))

    sides = yes, no = [Sketch(op, [], partial(run, f"{x}_branch")) for x in ("then", "else")]
    packing = Packing(op)
    for i, axis in differing_axes(yes.specs, no.specs):
        sizes = ((side, side.specs[i].shape[axis]) for side in sides)
        packing.rooms[i, axis] = maximum(*(largest(n) if x.decides(n) else n for x, n in sizes))
    packed = control.cond(condition, lambda: packing.pack(yes()), lambda: packing.pack(no()))
    return packing.unpack(packed, op.dims.define)


@rule("Loop")
def loop(
    op: Call, limit: Node | None = None, condition: Node | None = None, *initial: Value
) -> tuple[Value, ...]:
    def step(index: Node, going: Node, *state: Value) -> list[Value]:
        return op.run("body", [*map(_as_declared, [index, going], op["body"].input), *state])

    # Only the start may be left out: the body's own condition counts, as it does in ONNX Runtime.
    go = condition or ops.constant(True)
    discard = op.dims.checkpoint()
    try:
        known = None if limit is None else _known(op, limit, "trip count")
        return _unrolled(op, step, list(initial), known, go)
    except _UnknownError as unknown:
        discard()
        (count,) = [control.ENDLESS] if limit is None else op.terms(limit, "trip count")
        with _because(unknown):
            return tuple(_rolled(op, step, tensors(initial), count, ops.reshape(go, ())))


def _unrolled(
    op: Call, step: Step, state: list[Any], count: int | None, going: Any
) -> tuple[Value, ...]:
    declared = op["body"].output[1 + len(state) :]
    collected: list[list[Any]] = [[] for _ in declared]
    for index in itertools.count():
        if (count is not None and index >= count) or not _known(op, going, "condition"):
            break
        before = going
        going, *results = step(ops.constant(index, INT64), going, *state)
        never_stops = going is before or not going.operands
        if index == MAX_UNROLLED or (
            never_stops and (count or 0) > MAX_UNROLLED and _known(op, going, "condition")
        ):
            raise _UnknownError(UnsupportedError(f"it may run at most {MAX_UNROLLED:,} times"))
        state = results[: len(state)]
        for steps, value in zip(collected, results[len(state) :]):
            steps.append(value)
    return *state, *map(_stacked, collected, declared)


def _rolled(op: Call, step: Step, state: list[Node], count: Term, go: Node) -> list[Node]:
    """The last state and the scan outputs."""
    packing, body, may_stop = _sketched(op, step, state)
    start = packing.pack(state)
    rows = body.specs[1 + len(start) :]
    if any(body.decides(size) for row in rows for size in row.shape):
        hint = "export it to carry the rows in its state, and to append to them with Concat"
        raise UnsupportedError("the shape of a scan output may change", hint=hint)

    def run(extent: int | None) -> list[Node]:
        """The number of trips, the state and, given room for them, the scan outputs."""

        def advance(index: Node, _: Node, *carried: Node) -> list[Node]:
            again, *new = body(index, *carried[: len(start)])
            pairs = zip(carried[len(start) :], new[len(start) :])
            written = (ops.scatter("set", whole, row, index) for whole, row in pairs)
            return [again, index + 1, *new[: len(start)], *written]

        blanks = [] if extent is None else [ops.full((extent, *x.shape), 0, x.dtype) for x in rows]
        return control.loop(advance, [ops.constant(0, INT64), *start, *blanks], as_node(count), go)

    name = size_name(op, len(state), 0)
    may_stop |= not _is_true(op, go)
    if not rows:
        return packing.unpack(run(None)[1:], op.dims.define)
    if not isinstance(count, Node) and (is_open(count) or count <= DEFAULT_BOUND or not may_stop):
        trips, *results = run(extent := maximum(count, 0))
        length = op.dims.define(trips, name, largest(extent)) if may_stop else extent
    else:
        # A first run counts the trips, which costs less than to clear room for the bound.
        trips = run(None)[0] if may_stop else ops.binary("max", as_node(count), 0)
        _, *results = run(length := op.dims.define(trips, name, None))
    outputs = [leading(x, 0, length) for x in results[len(start) :]]
    return packing.unpack(results[: len(start)], op.dims.define) + outputs


def _is_true(op: Call, x: Node) -> bool:
    with suppress(_UnknownError):
        return bool(_known(op, x, "condition"))
    return False


def _sketched(op: Call, step: Step, state: list[Node]) -> tuple[Packing, Sketch, bool]:
    """The step over a packed state, and whether it may stop the loop. It is imported again for as
    long as more of the state's sizes turn out to change, or to need less room."""
    packing, may_stop = Packing(op), True
    changed: list[tuple[int, int]] = []
    shapes: list[Shape] = []  # of the new state

    def build(index: Node, *packed: Node) -> list[Node]:
        nonlocal may_stop
        old = packing.unpack(packed, lambda value, _, bound: ops.define_size(value, bound))
        with op.draws.in_step(index):
            again, *results = tensors(step(index, ops.constant(True), *old))
        new, rows = results[: len(old)], results[len(old) :]
        axes = differing_axes(*([x.spec for x in each] for each in (old, new)))
        changed[:] = [axis for axis in axes if axis not in packing.rooms]
        shapes[:] = [x.shape for x in new]
        may_stop = not _is_true(op, again)
        again = ops.reshape(again, ()) if may_stop else ops.constant(True)
        return [again] if changed else [again, *packing.pack(new, packed), *rows]

    while True:
        body = Sketch(op, [control.COUNT, *(x.spec for x in packing.pack(state))], build)
        # A size that every step sets alike does not grow, so it needs no room to spare.
        steady = {
            (i, axis): maximum(state[i].shape[axis], shapes[i][axis])
            for i, axis in ({} if changed else packing.rooms)
            if not body.decides(shapes[i][axis])
        }
        if not changed and steady.items() <= packing.rooms.items():
            return packing, body, may_stop
        body.discard()
        packing.rooms |= steady
        for i, axis in changed:
            room = largest(state[i].shape[axis]) + DEFAULT_BOUND
            packing.rooms[i, axis] = op.dims.bound_of(size_name(op, i, axis), room)


def _scan(op: Call, operands: Sequence[Node], directions: Sequence[int]) -> list[Node]:
    scanned = op["num_scan_inputs"]
    state: list[Any] = list(operands[:-scanned])
    declared = op["body"].output[len(state) :]
    axes = op.get("scan_input_axes", [0] * scanned)
    sequences = [
        ops.flip(ops.move_axis(x, axis, 0), [0] if backwards else [])
        for x, axis, backwards in zip(operands[-scanned:], axes, directions, strict=True)
    ]
    lengths = [x.shape[0] for x in sequences]
    if (length := common(lengths)) is None:
        raise ShapeError(f"the scanned inputs differ in length: {lengths}")
    sequences = [ops.conform(x, (length,)) for x in sequences]
    reversed_outputs = op.get("scan_output_directions", [0] * len(declared))
    output_axes = op.get("scan_output_axes", [0] * len(declared))
    if is_open(length) or length > MAX_UNROLLED:

        def step(index: Node, going: Node, *state: Node) -> list[Value]:
            items = (ops.gather(x, index) for x in sequences)
            return [going, *op.run("body", [*state, *items])]

        results = _rolled(op, step, state, length, ops.constant(True))
        outputs = zip(results[len(state) :], reversed_outputs, output_axes)
        return results[: len(state)] + [
            ops.move_axis(ops.flip(x, [0] if backwards else []), 0, axis)
            for x, backwards, axis in outputs
        ]
    collected: list[list[Any]] = [[] for _ in declared]
    for index in range(length):
        made = op.run("body", [*state, *(pick(x, 0, index) for x in sequences)])
        state = made[: len(state)]
        for steps, value in zip(collected, made[len(state) :]):
            steps.append(value)
    for steps, backwards in zip(collected, reversed_outputs):
        if backwards:
            steps.reverse()
    return [*state, *map(_stacked, collected, declared, output_axes)]


@rule("Scan")
def scan(op: Call, first: Node | None, *rest: Node) -> tuple[Node, ...]:
    forwards = [0] * op["num_scan_inputs"]
    if op.version > 8 and first is not None:
        return tuple(_scan(op, [first, *rest], op.get("scan_input_directions", forwards)))
    if first is not None:  # opset 8 has a batch axis, and begins with the length of each row
        message = "its sequence_lens, which only opset 8 has, are not supported"
        raise UnsupportedError(message, hint="export the model for opset 9 or later")
    rows = [
        _scan(op, [pick(x, 0, row) for x in rest], op.get("directions", forwards))
        for row in range(rest[0].shape[0])
    ]
    return tuple(stack(results, 0) for results in zip(*rows))
