"""A kernel evaluated by NumPy on made-up operands: what compiled code is checked against."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusery.graph import Node, topological
from fusery.graph.primitives import Binary, Cast, Compare, Suppress, Unary
from fusery.graph.primitives.reductions import COMBINERS, widened
from fusery.graph.spec import Array, Shape, accumulator, kind_of
from fusery.tuning.sample import Sample, distance
from fusery_compiler.ir.attention import Attention
from fusery_compiler.ir.instances import instance
from fusery_compiler.ir.kernel import IOTA, VALUES, Access, Buffer, Kernel, Load, Stage, readdress
from fusery_compiler.ir.layout import Layout

Arrays = dict[Buffer, Array]

_CHUNK = 1 << 21  # elements of a stage that are evaluated at once
_NOISE = 8  # in ulp: twice what a compiled function may be off by
_MIXED, _POSITIVE, _NEGATIVE = range(-31, 32), range(1, 32), range(-31, 0)
_STEPS = ("floor", "ceil", "trunc", "rint", "floordiv", "mod", "fmod", "copysign", "atan2")
_EXACT = ("neg", "abs", "sqrt", "add", "sub", "mul", "div", "max", "min", *_STEPS[:-1])


def sample_of(kernel: Kernel, dims: Sequence[int] = ()) -> Sample:
    """Operands of both signs, or positive ones where those would give mostly NaN."""
    mixed = _sample(kernel, dims, _MIXED)
    if all(np.isfinite(x.astype(float)).mean() > 0.75 for x in mixed.expected.values()):
        return mixed
    return _sample(kernel, dims, _POSITIVE)


def one_sided_samples(kernel: Kernel, dims: Sequence[int] = ()) -> Iterator[Sample]:
    """Operands of one sign: among mixed ones, a maximum does not notice padding with zeros."""
    if any(stage.kind == "reduce" and stage.fn in ("max", "min") for stage in kernel.stages):
        yield _sample(kernel, dims, _NEGATIVE)
        yield _sample(kernel, dims, _POSITIVE)


def _sample(kernel: Kernel, dims: Sequence[int], span: range) -> Sample:
    kernel = instance(kernel, dims)
    start = _operands(kernel, span)
    for place, value in zip(kernel.dims.values(), dims):
        start[place.buffer][place.offset] = value
    results = evaluate(kernel, start)
    written = [buffer for buffer in kernel.operands if buffer in kernel.written]
    slack = {buffer: _tolerance(kernel, results[buffer]) for buffer in written}
    if _is_sensitive(kernel):
        # A result that moves when the rounding does is not held to the one rounding that we chose.
        for noise in (_NOISE, -_NOISE):
            other = evaluate(kernel, start, noise)
            slack = {b: np.maximum(slack[b], 2 * distance(other[b], results[b])) for b in written}
    positions = {buffer: kernel.operands.index(buffer) for buffer in written}
    return Sample(
        [start[buffer] for buffer in kernel.operands],
        {position: results[buffer] for buffer, position in positions.items()},
        {position: slack[buffer] for buffer, position in positions.items()},
    )


def evaluate(kernel: Kernel, operands: Arrays, noise: int = 0) -> Arrays:
    """Every buffer after a launch. Each inexact result is first moved by `noise` ulp."""
    memory = {b: x.copy() if b in kernel.written else x for b, x in operands.items()}
    memory |= {buffer: np.zeros(buffer.size, buffer.dtype) for buffer in kernel.locals}
    with np.errstate(all="ignore"):
        for stage in kernel.stages:
            if stage.kind == "matmul" and not stage.bits:
                _multiply(stage, memory, noise)
            elif stage.kind == "attention":
                _attend(Attention(stage), memory, noise)
            else:
                for part in _chunks(stage):
                    _run(part, memory, noise)
    return memory


def _operands(kernel: Kernel, span: range) -> Arrays:
    """Floats are sixteenths, so that their sums and products are exact in any order."""
    random = np.random.default_rng(0)
    depths = {s.factors[1].buffer: s.depth for s in kernel.stages if s.kind == "matmul"}
    memory = {}
    for buffer in kernel.operands:
        kind = kind_of(buffer.dtype)
        drawn = _POSITIVE if kind == "u" else span
        values: Array = random.integers(drawn.start, drawn.stop, buffer.size, np.int8)
        if kind == "f":  # a product stays near 1, where what follows it has not saturated
            scale = 2.0 ** -(4 + depths.get(buffer, 1).bit_length() // 2)
            values = np.where(values == 0, np.int8(32), values) * np.float32(scale)
        memory[buffer] = (values % 2 if kind == "b" else values).astype(buffer.dtype)
    return memory


def _tolerance(kernel: Kernel, result: Array) -> Array:
    """Relative to the largest result, and as coarse as the coarsest float in the kernel."""
    if kind_of(result.dtype) != "f":
        return np.zeros(1)
    floats = {node.dtype for node in _nodes(kernel) if node.spec.kind == "f"} | {result.dtype}
    epsilon = max(float(np.spacing(np.ones((), dtype))) for dtype in floats)
    values = np.abs(result.astype(np.float64))
    relative = 4 * epsilon if epsilon > 1e-4 else 1024 * epsilon
    return np.array([relative * values[np.isfinite(values)].max(initial=0)])


def _nodes(kernel: Kernel) -> list[Node]:
    return list(topological(body for stage in kernel.stages for body in stage.bodies))


def _is_sensitive(kernel: Kernel) -> bool:
    """Whether it has a step or a pole, near which a small difference becomes a large one."""
    for node in _nodes(kernel):
        of_floats = any(operand.spec.kind == "f" for operand in node.operands)
        steep = isinstance(node.op, Unary | Binary) and node.op.fn in (*_STEPS, "div", "tan", "pow")
        if of_floats and (steep or node.spec.kind != "f" or isinstance(node.op, Compare | Cast)):
            return True
    return False


def _perturbed(values: Array, noise: int) -> Array:
    if not noise or kind_of(values.dtype) != "f":
        return values
    factor = 1 + noise * float(np.finfo(accumulator(values.dtype)).eps)
    return (values.astype(np.float64) * factor).astype(values.dtype)


def _chunks(stage: Stage) -> Iterator[Stage]:
    if not stage.parallel_axes:
        yield stage
        return
    axis = max(stage.parallel_axes, key=lambda axis: stage.sizes[axis])
    size = stage.sizes[axis]
    step = max(_CHUNK * size // math.prod(stage.sizes), 1)
    for start in range(0, size, step):
        yield stage.narrowed(axis, start, min(step, size - start))


def _addresses(access: Access, sizes: Shape) -> Array:
    terms = (
        index * stride for index, stride in zip(np.indices(sizes, sparse=True), access.strides)
    )
    return np.broadcast_to(sum(terms, np.int64(access.offset)), sizes)


def _view(memory: Arrays, access: Access, sizes: Shape) -> Array:
    flat = memory[access.buffer][access.offset :]
    return as_strided(flat, sizes, [stride * flat.itemsize for stride in access.strides])


def _values(
    root: Node, sizes: Shape, memory: Arrays, noise: int, known: dict[Node, Array] | None = None
) -> Array:
    """Each node is evaluated only along the axes on which it varies."""
    values = dict(known or {})
    for node in (node for node in topological([root]) if node not in values):
        operands, op = [values[x] for x in node.operands], node.op
        if not isinstance(op, Load):
            result = np.array(op.evaluate(*np.broadcast_arrays(*operands)), copy=None, ndmin=1)
            inexact = isinstance(op, Unary | Binary) and op.fn not in _EXACT
            values[node] = _perturbed(result, noise * inexact)
        elif op.access.buffer is IOTA:
            values[node] = _addresses(op.access, _varying(op.access, sizes))
        elif operands:
            values[node] = memory[op.access.buffer][_addresses(op.access, sizes) + operands[0]]
        else:
            values[node] = _view(memory, op.access, _varying(op.access, sizes))
    result = values[root]
    return np.broadcast_to(result if sizes else result.reshape(()), sizes)


def _varying(access: Access, sizes: Shape) -> Shape:
    return tuple(size if stride else 1 for size, stride in zip(sizes, access.strides))


def _run(stage: Stage, memory: Arrays, noise: int) -> None:
    values = _values(stage.body, stage.sizes, memory, noise)
    dtype, serial = stage.target.buffer.dtype, tuple(stage.serial_axes)
    if stage.shift is not None:
        where = _addresses(stage.target, stage.sizes) + _values(stage.shift, stage.sizes, memory, 0)
        if stage.fn == "set":
            memory[stage.target.buffer][where.ravel()] = values.ravel()
        else:
            COMBINERS[stage.fn].at(memory[stage.target.buffer], where.ravel(), values.ravel())
        return
    wide = widened(values) if stage.kind in ("reduce", "scan") else values
    if stage.kind in ("reduce", "matmul"):
        values = COMBINERS[stage.fn].reduce(wide, serial, wide.dtype, keepdims=True)
    elif stage.kind == "scan":
        values = COMBINERS[stage.fn].accumulate(wide, -1, wide.dtype)
    elif stage.kind == "sort":
        values = (np.sort if stage.fn == VALUES else np.argsort)(values, axis=-1, kind="stable")
    elif stage.kind == "suppress":
        kept = Suppress().evaluate(values.reshape(-1, Suppress.COLUMNS))
        values = np.repeat(kept, Suppress.COLUMNS)
    result = _perturbed(values.astype(dtype), noise * (stage.fn in ("add", "mul")))
    _view(memory, stage.target, values.shape)[...] = result


def _multiply(stage: Stage, memory: Arrays, noise: int) -> None:
    def factor(node: Node, access: Access, source: Arrays, sizes: Shape) -> tuple[Array, list[int]]:
        used = [axis for axis, stride in enumerate(access.strides) if stride]
        values = _values(node, _varying(access, sizes), source, 0)
        return widened(values).reshape([sizes[axis] for axis in used]), used

    if stage.layout and stage.column_axis is not None:
        stage, memory = _unpacked(stage, memory, stage.layout, stage.column_axis)
    a, b = (factor(*each, memory, stage.sizes) for each in zip(stage.body.operands, stage.factors))
    kept = [axis for axis in stage.parallel_axes if axis in a[1] + b[1]]
    repeats = math.prod(stage.sizes[i] for i in stage.serial_axes if i not in a[1] + b[1])
    product = np.einsum(*a, *b, kept, optimize=True) * repeats
    product = product.reshape([n if axis in kept else 1 for axis, n in enumerate(stage.sizes)])
    sizes = tuple(n if axis in stage.parallel_axes else 1 for axis, n in enumerate(stage.sizes))
    result = _perturbed(product.astype(stage.target.buffer.dtype), noise)
    _view(memory, stage.target, sizes)[...] = result


def _attend(parts: Attention, memory: Arrays, noise: int) -> None:
    stage, axis = parts.stage, parts.part_axis
    if axis is None:
        sums, _, totals = _weighted_sums(parts, memory, noise)
        _view(memory, stage.target, sums.shape)[...] = _perturbed(sums / totals, noise)
        return
    for part in range(stage.sizes[axis]):
        first = min(part * parts.part_length, length := stage.sizes[parts.key_axis])
        count = min(parts.part_length, length - first)
        one = Attention(stage.narrowed(axis, part, 1).narrowed(parts.key_axis, first, count))
        places = one.stage.target, one.peaks, one.totals
        for place, result in zip(places, _weighted_sums(one, memory, noise)):
            _view(memory, place, result.shape)[...] = _perturbed(result, noise)


def _weighted_sums(parts: Attention, memory: Arrays, noise: int) -> tuple[Array, Array, Array]:
    """Of the values, and then each row's peak, and the total of its weights."""
    stage, dtype, column = parts.stage, parts.score.dtype, parts.column_axis
    axes = list(range(len(stage.sizes)))

    def factor(access: Access) -> tuple[Array, list[int]]:
        used = [axis for axis in axes if access.strides[axis]]
        sizes = tuple(stage.sizes[axis] for axis in used)
        return _view(memory, access.along(used), sizes).astype(dtype), used

    def summed(a: tuple[Array, list[int]], b: tuple[Array, list[int]], along: int) -> Array:
        kept = sorted({*a[1], *b[1]} - {along})
        result: Array = np.einsum(*a, *b, kept, optimize=True)
        return result.reshape([stage.sizes[axis] if axis in kept else 1 for axis in axes])

    dots = summed(factor(parts.queries), factor(parts.keys), parts.depth_axis)
    sizes = tuple(1 if i in (column, parts.depth_axis) else n for i, n in enumerate(stage.sizes))
    scores = _values(parts.score, sizes, memory, noise, {parts.dot: dots.astype(parts.dot.dtype)})
    scores = np.broadcast_to(scores, sizes)
    peaks = scores.max(parts.key_axis, keepdims=True, initial=np.finfo(dtype).min)
    terms, rows = np.exp(scores - peaks), [axis for axis in axes[:-1] if axis != column]
    sums = summed((terms.squeeze((column, -1)), rows), factor(parts.values), parts.key_axis)
    return sums, peaks, terms.sum(parts.key_axis, keepdims=True)


def _unpacked(stage: Stage, memory: Arrays, layout: Layout, column: int) -> tuple[Stage, Arrays]:
    """The same product on a strided copy of b."""
    b = stage.factors[1]
    first_panel = replace(b, strides=(*b.strides[:column], 1, *b.strides[column + 1 :]))
    sizes = [n if stride else 1 for n, stride in zip(stage.sizes, b.strides)]
    sizes[column] = layout.width
    starts = range(0, layout.size(stage.columns), layout.panel_size)
    panels = [_view(memory, first_panel.moved(start), tuple(sizes)) for start in starts]
    whole = np.ascontiguousarray(np.concatenate(panels, column))
    steps = tuple(step // whole.itemsize * (n > 1) for step, n in zip(whole.strides, whole.shape))
    copy = Access(Buffer(whole.size, b.buffer.dtype), 0, steps)
    first, second = stage.body.operands
    body = stage.body.with_operands([first, readdress(second, lambda _: copy)])
    return replace(stage, body=body, panel=0, layout=None), memory | {copy.buffer: whole.ravel()}
