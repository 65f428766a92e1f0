"""The private functions that a kernel calls in place of libm, each written once per type."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fusery.graph.spec import DType, Shape, kind_of
from fusery_compiler.backends.elementwise.number import Number, Scope, element_type
from fusery_compiler.ir.emitter import Emitter, Value, declared, names, typed, types

# Takes Numbers and emits the ops that compute its result. A `functools.partial` of one is one too.
Algorithm = Callable[..., Number]
SHORTEST_ROW = 8  # shorter rows would leave lanes idle, so they are joined

Use = Literal["inline", "shared", "cold"]
_INLINING = {"inline": '"alwaysinline"', "shared": '"noinline"', "cold": '"cold", "noinline"'}


class Parameter(NamedTuple):
    dtype: DType
    lanes: int | None


class Function(NamedTuple):
    name: str
    dtype: DType  # of the result
    type: str


class Library:
    def __init__(self, has_fma: bool, has_64_bits: bool = True, has_avx512: bool = False) -> None:
        self.emit = Emitter()
        self._features = has_fma, has_64_bits, has_avx512
        self._functions: dict[str, Function] = {}

    def function(
        self, algorithm: Algorithm, parameters: Sequence[Parameter], use: Use = "inline"
    ) -> Function:
        """The algorithm on these parameters."""
        signature = [f"{dtype}x{lanes}" if lanes else str(dtype) for dtype, lanes in parameters]
        name = ".".join([use, _label(algorithm), *signature])
        if name not in self._functions:
            emit, operands = Emitter(), []
            for dtype, lanes in parameters:
                body = Body(emit, lanes, *self._features, library=self)
                operands.append(Number(body, emit.fresh(body.type(dtype)), dtype))
            result = algorithm(*operands)
            function = Function(name, result.dtype, result.value.type)
            self._define(function, [x.value for x in operands], emit, result.value, use)
        return self._functions[name]

    def by_rows(self, algorithm: Algorithm, dtypes: Sequence[DType], shape: Shape) -> Function:
        """The algorithm on vectors of any rank, a row at a time so that few registers are live."""
        size = math.prod(shape)
        lanes = shape[-1] if shape and shape[-1] >= SHORTEST_ROW else size
        row = self.function(algorithm, [Parameter(dtype, lanes) for dtype in dtypes])
        name = f"{row.name}.in{'x'.join(map(str, shape))}"
        if name not in self._functions:
            emit, matrix = Emitter(), (size // lanes, lanes)
            operands = [emit.fresh(_vector(shape, dtype)) for dtype in dtypes]
            matrices = [
                emit.convert("vector.shape_cast", x, _vector(matrix, dtype))
                for x, dtype in zip(operands, dtypes)
            ]
            result = _zeros(emit, matrix, row.dtype)
            for i in range(size // lanes):
                rows = [extract(emit, x, i, _vector((lanes,), d)) for x, d in zip(matrices, dtypes)]
                result = insert(emit, _call(emit, row, rows), result, i)
            result = emit.convert("vector.shape_cast", result, _vector(shape, row.dtype))
            self._define(Function(name, row.dtype, result.type), operands, emit, result, "inline")
        return self._functions[name]

    def _define(
        self, function: Function, operands: list[Value], body: Emitter, result: Value, use: Use
    ) -> None:
        linkage = "llvm.linkage = #llvm.linkage<internal>"
        attributes = f'{{{linkage}, passthrough = [{_INLINING[use]}, "nounwind", "no-builtins"]}}'
        signature = f'@"{function.name}"({declared(operands)}) -> {function.type}'
        with self.emit.region(f"func.func private {signature} attributes {attributes}"):
            self.emit.line(str(body))
            self.emit.line(f"return {typed([result])}")
        self._functions[function.name] = function


@dataclass(frozen=True)
class Body(Scope):
    """The inside of one of the library's functions, from where others can be called."""

    library: Library = field(kw_only=True)


def _label(algorithm: Algorithm) -> str:
    if not isinstance(algorithm, functools.partial):
        return algorithm.__name__.strip("_")
    settings = [_label(x) if callable(x) else str(x) for x in algorithm.keywords.values()]
    return "_".join([_label(algorithm.func), *settings])


def _vector(shape: Shape, dtype: DType) -> str:
    return f"vector<{'x'.join([*map(str, shape), element_type(dtype)])}>"


def _zeros(emit: Emitter, shape: Shape, dtype: DType) -> Value:
    return emit.constant(
        "dense<0.0>" if kind_of(dtype) == "f" else "dense<0>", _vector(shape, dtype)
    )


def extract(emit: Emitter, vector: Value, index: Value | int, type: str) -> Value:
    return emit.value(f"vector.extract {vector}[{index}] : {type} from {vector.type}", type)


def insert(emit: Emitter, part: Value, vector: Value, index: Value | int) -> Value:
    text = f"vector.insert {part}, {vector}[{index}] : {part.type} into {vector.type}"
    return emit.value(text, vector.type)


def _call(emit: Emitter, function: Function, operands: Sequence[Value]) -> Value:
    callee = f'@"{function.name}"({names(operands)})'
    return emit.value(f"func.call {callee} : ({types(operands)}) -> {function.type}", function.type)


def call_cold(algorithm: Algorithm, *operands: Number) -> Number:
    """The algorithm's result, from a function that is kept out of line."""
    body = operands[0].scope
    assert isinstance(body, Body)
    parameters = [Parameter(x.dtype, body.lanes) for x in operands]
    function = body.library.function(algorithm, parameters, "cold")
    return Number(body, _call(body.emit, function, [x.value for x in operands]), function.dtype)
