"""One kernel for all the small copies that pack a model's weights.

Each shape would otherwise be a kernel of its own, and those are a third of a convolutional
network's. This one takes sizes and strides as data. It is scalar code, so a shape that moves many
elements still gets its own.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from fusery.graph.primitives import Binary, Constant
from fusery.graph.spec import INT64, Shape
from fusery.placement import CPU
from fusery_compiler.ir import procedure_text
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Load, Stage, procedure_stage
from fusery_compiler.ir.linear import TRUE, ZERO, Linear, Register
from fusery_compiler.ir.procedures import Loop, Memory, Procedure, Read, Write
from fusery_compiler.planner.procedures.code import Code

_ENOUGH_SHAPES = 6  # fewer compile about as soon by themselves
_MOST_ELEMENTS = 2**23  # of all the copies of one shape, which then take some milliseconds more
_ANY_SIZE = 2**48
_RANK = 5
_RUN = 16  # elements that are read in a row, and so lines of the cache that are written at a time


class _Walk(NamedTuple):
    """Its loops, the outermost first. Threads share all but the last two."""

    sizes: Shape
    target_strides: Shape
    source_strides: Shape


def with_shared_copies(stages: Sequence[Stage]) -> list[Stage]:
    """These stages, which run at load, with calls of that kernel where they save time."""
    copies = {i: copy for i, stage in enumerate(stages) if (copy := _as_copy(stage))}
    elements: Counter[_Walk] = Counter()
    for walk, _ in copies.values():
        elements[walk] += math.prod(walk.sizes)
    tables = {
        walk: Buffer(3 * _RANK, INT64, "constant", data=np.array(walk, "<i8").tobytes())
        for walk, count in elements.items()
        if count <= _MOST_ELEMENTS
    }
    result = list(stages)
    for i, (walk, source) in copies.items():
        if walk in tables and len(tables) >= _ENOUGH_SHAPES:
            starts = [stages[i].target.along(()), source.along(()), Access(tables[walk], 0, ())]
            text = _text(source.buffer.dtype.itemsize)
            result[i] = procedure_stage(text, starts, 1, stages[i].source)
    return result


def _as_copy(stage: Stage) -> tuple[_Walk, Access] | None:
    """How it walks and what it reads, if it only moves elements or fills with one."""
    if stage.kind != "map" or stage.device != CPU or stage.dims or stage.body.operands:
        return None
    match stage.body.op:
        case Constant(spec, data):
            source = Access(
                Buffer(1, spec.dtype, "constant", data=data), 0, (0,) * len(stage.sizes)
            )
        case Load(source) if source.buffer not in (IOTA, stage.target.buffer):
            pass
        case _:
            return None
    # The target's order, but with a short run along the source innermost.
    axes = list(zip(stage.sizes, stage.target.strides, source.strides))
    if along := next((axis for axis in axes[:-1] if axis[2] == 1), None):
        size, written, _ = along
        run = _RUN if size % _RUN == 0 else size
        axes[axes.index(along)] = size // run, written * run, run
        axes.append((run, written, 1))
    axes = [axis for axis in axes if axis[0] != 1]
    if len(axes) > _RANK:
        return None
    return _Walk(*zip(*[(1, 0, 0)] * (_RANK - len(axes)), *axes)), source


@cache
def _text(itemsize: int) -> str:
    dtype = np.dtype(f"uint{8 * itemsize}")
    target, source = (Memory(dtype, _ANY_SIZE) for _ in range(2))
    table, code = Memory(INT64, 3 * _RANK), Code()

    def read(memory: Memory, address: Linear) -> Register:
        result = code.register(memory.dtype)
        code.add(Read(result, memory, address))
        return result

    def apply(fn: str, a: Linear, b: Linear) -> Linear:
        return Linear.of(code.let(Binary(fn), (a, b), INT64, hoist=True))

    @contextmanager
    def loop(count: Linear, typical: int, is_shared: bool = False) -> Iterator[Linear]:
        with code.block() as scope:
            index = code.register()
            yield Linear.of(index)
        parts = (), index, count, TRUE, (), (), (), scope.closed([TRUE])
        combiners = () if is_shared else None
        code.add(Loop(*parts, typical=typical, most=_MOST_ELEMENTS, combiners=combiners))

    numbers = [Linear.of(read(table, Linear.of(i))) for i in range(table.size)]
    sizes, *strides = (numbers[start : start + _RANK] for start in range(0, table.size, _RANK))
    with loop(apply("mul", apply("mul", *sizes[:2]), sizes[2]), 64, is_shared=True) as flat:
        rest = apply("floordiv", flat, sizes[2])
        outer = [apply("floordiv", rest, sizes[1]), apply("mod", rest, sizes[1])]
        outer.append(apply("mod", flat, sizes[2]))
        with loop(sizes[3], 64) as row, loop(sizes[4], _RUN) as column:
            to, of = (
                sum(map(partial(apply, "mul"), (*outer, row, column), steps), ZERO)
                for steps in strides
            )
            code.add(Write(target, to, read(source, of)))
    return procedure_text.write(Procedure((target, source, table), code.scopes[0].closed()))
