"""Write a schedule in Python. Each call emits ordinary Transform IR, and nothing else is kept."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias, overload

from fusery.errors import ArgumentError
from fusery.schedule import terms
from fusery.schedule.choices import MAIN, Selection
from fusery.schedule.script import Schedule
from fusery.schedule.terms import Term
from fusery.schedule.writer import (
    HANDLE,
    INTEGER,
    Value,
    Writer,
    assigning,
    literal,
    location,
    names,
    quoted,
    types,
    yielding,
)

Body: TypeAlias = Callable[[Value], object]
Sizes: TypeAlias = Sequence[int | Term]

_FOR = '!transform.op<"scf.for">'
_PARAMETER_TYPES = {int: INTEGER, bool: "!transform.param<i1>"}


@overload
def define(body: Body, *, kernels: Sequence[str] = ()) -> Schedule: ...
@overload
def define(*, kernels: Sequence[str] = ()) -> Callable[[Body], Schedule]: ...
def define(
    body: Body | None = None, *, kernels: Sequence[str] = ()
) -> Schedule | Callable[[Body], Schedule]:
    """Turn a function of the payload's root handle into a schedule, for `kernels` if given."""
    if body is None:
        return functools.partial(define, kernels=kernels)
    writer = Writer()
    named = f", fusery.kernels = {literal(list(kernels))}" if kernels else ""
    root = writer.fresh(HANDLE)
    with (
        writer.active(),
        writer.region(f"module attributes {{transform.with_named_sequence{named}}}"),
        writer.region(f"transform.named_sequence @{MAIN}({root}: {HANDLE} {{transform.readonly}})"),
    ):
        body(root)
        writer.op("transform.yield")
    return Schedule("\n".join(writer.lines) + "\n")


def knob(name: str, options: Sequence[Selection]) -> Term:
    """A value to be chosen. It can be a size, and takes part in arithmetic and `constrain`."""
    options = [option.item() if hasattr(option, "item") else option for option in options]
    if not options:
        raise ArgumentError(f"knob '{name}' has no options")
    kinds = {_PARAMETER_TYPES.get(type(option), "!transform.any_param") for option in options}
    kind = kinds.pop() if len(kinds) == 1 else "!transform.any_param"
    text = f"transform.tune.knob<{quoted(name)}> options = {literal(options)} -> {kind}"
    return terms.of_parameter(Writer.current().op(text, [kind])[0])


def alternatives(
    name: str, *branches: Callable[[], Value | Sequence[Value] | None] | None
) -> Value | tuple[Value, ...] | None:
    """One of `branches`, chosen by its number; `None` does nothing.

    If every branch returns as many handles, those of the chosen one are returned.
    """
    if not branches:
        raise ArgumentError(f"alternatives '{name}' has no branches")
    writer = Writer.current()
    writer.line("")  # becomes the header, once the results are known
    header, ends, returned = len(writer.lines) - 1, [], []
    for branch in branches:
        with writer.indented():
            returned.append(_handles(branch() if branch else None))
            writer.line("")
        ends.append(len(writer.lines) - 1)
        writer.line("}, {" if len(ends) < len(branches) else f"}} {location()}")
    agree = len({types(handles) for handles in returned}) == 1
    results = [writer.fresh(handle.type) for handle in returned[0]] if agree else []
    for end, handles in zip(ends, returned):
        writer.lines[end] += yielding(handles if agree else [])
    arrow = f" -> {types(results)}" if results else ""
    writer.lines[header] += (
        f"{assigning(results)}transform.tune.alternatives<{quoted(name)}>{arrow} {{"
    )
    return results[0] if len(results) == 1 else tuple(results) or None


def constrain(*conditions: Term) -> None:
    """Drop the candidates for which a condition is false."""
    if not all(isinstance(c, Term) and c.sort == "!smt.bool" for c in conditions):
        raise ArgumentError("constrain takes comparisons of knobs, such as rows * columns <= 64")
    terms.write_constraint(conditions)


def match(root: Value, *ops: str) -> Value:
    """The ops within `root` that have one of these names; with none, every linalg op."""
    which = f"ops{{{literal(ops)}}}" if ops else "interface{LinalgOp}"
    return transform(f"structured.match {which} in {root}", root)[0]


def tile(
    target: Value, sizes: Sizes, *, interchange: Sequence[int] = (), parallel: bool = False
) -> tuple[Value, ...]:
    """The tiled op, then a loop for each size that is not 0, or one `scf.forall` if `parallel`."""
    listed, parameters = _sizes(sizes)
    if parallel and interchange:
        raise ArgumentError("a parallel loop has no order to interchange")
    op = "tile_using_forall" if parallel else "tile_using_for"
    order = f" interchange = {literal(interchange)}" if interchange else ""

    def emit(one: Value) -> list[Value]:
        text = f"structured.{op} {one} tile_sizes {listed}{order}"
        return transform(text, one, *parameters, results=1 + _loops(sizes, parallel))

    return tuple(_each(target, emit) if parameters else emit(target))


def fuse(
    target: Value, sizes: Sizes, *, interchange: Sequence[int] = (), parallel: bool = False
) -> tuple[Value, ...]:
    """Like `tile`, and the ops that produce `target`'s operands move into the loops too."""
    listed, parameters = _sizes(sizes)
    order = f" interchange {literal(interchange)}" if interchange else ""
    flags = " {use_forall}" if parallel else ""
    text = f"structured.fuse {target} tile_sizes {listed}{order}{flags}"
    return tuple(transform(text, target, *parameters, results=1 + _loops(sizes, parallel)))


def fuse_into(producer: Value, loop: Value) -> tuple[Value, ...]:
    """Compute within `loop` the part of `producer` that it reads: the fused op and the new loop."""
    text = f"structured.fuse_into_containing_op {producer} into {loop}"
    return tuple(transform(text, producer, loop, results=2))


def interchange(target: Value, order: Sequence[int]) -> Value:
    [generic] = transform(f"structured.generalize {target}", target)
    text = f"structured.interchange {generic} iterator_interchange = {literal(order)}"
    return transform(text, generic)[0]


def vectorize(target: Value, sizes: Sizes = ()) -> None:
    """Turn ops into vector ops. Tiles of varying shape need `sizes`, and are then masked."""
    listed, parameters = _sizes(sizes)
    masked = f" vector_sizes {listed}" if sizes else ""
    signature = types([target, *parameters])
    Writer.current().op(f"transform.structured.vectorize {target}{masked} : {signature}")


def peel(loop: Value) -> tuple[Value, ...]:
    """Split off a partial last iteration: the main loop and the rest, which is empty if none."""
    writer = Writer.current()
    [typed] = writer.op(f"transform.cast {loop} : {loop.type} to {_FOR}", [_FOR])
    results = [writer.fresh(HANDLE), writer.fresh(HANDLE)]
    header = f"transform.sequence {typed} : {_FOR} -> {types(results)} failures(suppress)"
    with writer.region(assigning(results) + header):  # peeling fails where the step divides
        one = writer.fresh(_FOR)
        writer.line(f"^bb0({one}: {_FOR}):")
        writer.op(yielding(transform(f"loop.peel {one}", one, results=2)))
    return tuple(results)


def unroll(loop: Value, factor: int) -> None:
    if isinstance(factor, Term):
        raise ArgumentError("an unroll factor cannot be a knob", hint="use alternatives()")
    text = f"transform.loop.unroll {loop} {{factor = {literal(factor)}}} : {loop.type}"
    Writer.current().op(text)


def canonicalize(root: Value, *patterns: str) -> None:
    """Simplify the functions in `root`, also with `patterns` such as "vector.lower_masks"."""
    writer = Writer.current()
    functions = match(root, "func.func")
    with writer.region(f"transform.apply_patterns to {functions}", f"{{apply_cse}} : {HANDLE}"):
        for pattern in ("canonicalization", *patterns):
            writer.op(f"transform.apply_patterns.{pattern}")


def hoist(root: Value) -> None:
    """Move what is invariant out of the loops in `root`, so accumulators stay in registers."""
    canonicalize(root, "tensor.fold_tensor_subset_ops_into_vector_transfers")
    loops = match(root, "scf.for")
    Writer.current().op(f"transform.apply_licm to {loops} : {HANDLE}")
    Writer.current().op(f"transform.loop.hoist_loop_invariant_subsets {loops} : {HANDLE}")


def transform(text: str, *operands: Value, results: int = 1) -> list[Value]:
    """Any other op whose syntax ends in a function type: `text` follows `transform.`."""
    for operand in operands:
        if not isinstance(operand, Value):
            raise ArgumentError(f"{operand!r} is not a handle", hint="get one from match()")
    return Writer.current().typed_op(f"transform.{text}", operands, [HANDLE] * results)


def _each(target: Value, emit: Callable[[Value], list[Value]]) -> list[Value]:
    """Upstream's tiling wants one parameter for each op, so give it one op at a time."""
    writer = Writer.current()
    writer.line("")
    header, one = len(writer.lines) - 1, writer.fresh(HANDLE)
    with writer.indented():
        writer.line(f"^bb0({one}: {HANDLE}):")
        inner = emit(one)
        writer.op(yielding(inner))
    writer.line(f"}} {location()}")
    results = [writer.fresh(HANDLE) for _ in inner]
    loop = f"transform.foreach {target} : {HANDLE} -> {types(results)} {{"
    writer.lines[header] += assigning(results) + loop
    return results


def _sizes(sizes: Sizes) -> tuple[str, list[Value]]:
    items = [terms.parameter_of(s) if isinstance(s, Term) else literal(s) for s in sizes]
    return f"[{names(items)}]", [item for item in items if isinstance(item, Value)]


def _loops(sizes: Sizes, parallel: bool) -> int:
    return 1 if parallel else sum(isinstance(size, Term) or size != 0 for size in sizes)


def _handles(returned: Value | Sequence[Value] | None) -> list[Value]:
    return [returned] if isinstance(returned, Value) else list(returned or ())
