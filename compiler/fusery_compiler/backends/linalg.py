"""Writes linalg ops, on tensors or on memrefs, for every back end.

Each function gives what then holds the op's result: a new tensor, or the memref that it wrote.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusery_compiler.ir.emitter import Emitter, Value, declared, typed

_NAMED_PRODUCTS = {
    "linalg.matmul": [[0, 2], [2, 1], [0, 1]],
    "linalg.batch_matmul": [[0, 1, 3], [0, 3, 2], [0, 1, 2]],
}


class Operand(NamedTuple):
    value: Value
    loops: list[int]  # the one that runs along each of its dimensions


def element_of(shaped: Value) -> str:
    """The type of the elements of a tensor or a memref."""
    return re.sub(r"\w+<(?:[\d?]+x)*(\w+).*", r"\1", shaped.type)


def generic(
    emit: Emitter,
    inputs: Sequence[Operand],
    out: Operand,
    body: Callable[..., Value],
    attribute: str = "",
) -> Value:
    """`body` takes an element of each input and of `out`. Loops that `out` lacks are reductions."""
    maps = [operand.loops for operand in (*inputs, out)]
    kinds = ", ".join('"parallel"' if i in out.loops else '"reduction"' for i in _loops(maps))
    header = f"linalg.generic {{{_indexing_maps(maps)}, iterator_types = [{kinds}]}}"
    header += _operands([operand.value for operand in inputs], out.value)
    header += f" attrs = {{{attribute}}}" if attribute else ""
    results = [emit.fresh(out.value.type)] if _is_tensor(out.value) else []
    with emit.region(header, results, f"-> {out.value.type}" if results else ""):
        elements = [emit.fresh(element_of(operand.value)) for operand in (*inputs, out)]
        emit.line(f"^bb0({declared(elements)}):")
        emit.line(f"linalg.yield {typed([body(*elements)])}")
    return results[0] if results else out.value


def elementwise(
    emit: Emitter, inputs: Sequence[Value], out: Value, body: Callable[..., Value]
) -> Value:
    """A `generic` of one loop, along which all its operands lie."""
    return generic(emit, [Operand(value, [0]) for value in inputs], Operand(out, [0]), body)


def index(emit: Emitter, loop: int) -> Value:
    """In the body of a `generic`, how far one of its loops has come."""
    return emit.value(f"linalg.index {loop} : index", "index")


def fill(emit: Emitter, element: Value, out: Value) -> Value:
    return _named(emit, "linalg.fill", [element], out)


def copy(emit: Emitter, source: Value, out: Value) -> Value:
    return _named(emit, "linalg.copy", [source], out)


def product(emit: Emitter, a: Operand, b: Operand, out: Operand) -> Value:
    """`out + a @ b`, as the most specific op that has these loops."""
    name = _product_name([a.loops, b.loops, out.loops])
    return _named(emit, name, [a.value, b.value], out.value)


def _product_name(maps: list[list[int]]) -> str:
    for name, usual in _NAMED_PRODUCTS.items():
        if maps == usual:
            return name
        if all(ours in (its, [*its[:-2], its[-1], its[-2]]) for ours, its in zip(maps, usual)):
            return f"{name} {_indexing_maps(maps)}"  # with a transposed operand
    return f"linalg.contract {_indexing_maps(maps)}"


def _named(emit: Emitter, name: str, inputs: Sequence[Value], out: Value) -> Value:
    text = name + _operands(inputs, out)
    if _is_tensor(out):
        return emit.value(f"{text} -> {out.type}", out.type)
    emit.line(text)
    return out


def _is_tensor(value: Value) -> bool:
    return value.type.startswith("tensor")


def _operands(inputs: Sequence[Value], out: Value) -> str:
    return (f" ins({typed(inputs)})" if inputs else "") + f" outs({typed([out])})"


def _loops(maps: list[list[int]]) -> range:
    return range(max((loop + 1 for loops in maps for loop in loops), default=0))


def _indexing_maps(maps: list[list[int]]) -> str:
    everything, *each = (", ".join(f"d{i}" for i in loops) for loops in (_loops(maps), *maps))
    listed = ", ".join(f"affine_map<({everything}) -> ({used})>" for used in each)
    return f"indexing_maps = [{listed}]"
