"""Replace the ops that LLVM would hand to libm or compiler-rt, or lowers slowly, by our own."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from mlir import ir

from fusery.graph.spec import BOOL, FLOAT16, FLOAT32, REAL_DTYPES, DType, kind_of
from fusery_compiler.backends.elementwise.library import Algorithm, Library, Parameter, Use
from fusery_compiler.backends.elementwise.number import element_type, unsigned
from fusery_compiler.backends.elementwise.number import fma as multiply_add
from fusery_compiler.backends.elementwise.vector_math import (
    FUNCTIONS,
    division,
    exponentials,
    extremes,
    halves,
    powers,
)

_MOST_COPIES = 32  # of a function such as tanh; more take long to compile, and crowd the cache
_DTYPES = {element_type(dtype): dtype for dtype in REAL_DTYPES if kind_of(dtype) != "u"}
_CONVERSIONS = {"arith.extf", "arith.truncf", "arith.sitofp", "arith.uitofp"}
_INTEGER_DIVISIONS = {
    "arith.divsi": division.quotient,
    "arith.divui": division.quotient,
    "arith.remsi": division.remainder,
    "arith.remui": division.remainder,
}
_UNSIGNED = {"arith.uitofp", "arith.divui", "arith.remui"}
_EXTREMES = {"arith.maximumf": "max", "arith.minimumf": "min"}
_REDUCTIONS = {"#vector.kind<maximumf>": "max", "#vector.kind<minimumf>": "min"}


@dataclass(frozen=True)
class _Replacement:
    algorithm: Algorithm
    operands: Sequence[ir.Value]


def expand(module: ir.Module, *, fma: bool, features: frozenset[str]) -> None:
    """Rewrite a vectorised, bufferized module in place, so that its object imports nothing.

    Each such op becomes a call to a private function, which LLVM usually inlines. `features` are
    the CPU's, under LLVM's names.
    """
    found: list[tuple[ir.Operation, _Replacement]] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == "vector.transfer_read":
            _pad_with_zero(op)
        elif replacement := _replacement(op, fma, features):
            found.append((op, replacement))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    if not found:
        return
    library = Library(fma, has_avx512="avx512f" in features)
    uses = Counter((op.name, op.result.type) for op, _ in found if op.name in FUNCTIONS)
    # Users go first, so that the operands that a replacement holds are not yet erased.
    for op, replacement in reversed(found):
        with op.location, ir.InsertionPoint(op):
            operands = [_viewed(x, _passed_as(x.type)) for x in replacement.operands]
            use: Use = "shared" if uses[op.name, op.result.type] > _MOST_COPIES else "inline"
            name = _callee(library, op, _Replacement(replacement.algorithm, operands), use)
            callee = {"callee": ir.FlatSymbolRefAttr.get(name)}
            call = ir.Operation.create("func.call", [_passed_as(op.result.type)], operands, callee)
            op.result.replace_all_uses_with(_viewed(call.result, op.result.type))
        op.erase()
    functions = ir.Module.parse(str(library.emit), module.context)
    for function in list(functions.body.operations):
        module.body.append(function)


def _passed_as(type: ir.Type) -> ir.Type:
    """bfloat16 crosses a call as its bits. LLVM would otherwise keep values of that type, and
    merely to select or shuffle one, call compiler-rt."""
    return ir.Type.parse(str(type).replace("bf16", "i16"), type.context)


def _viewed(value: ir.Value, type: ir.Type) -> ir.Value:
    if value.type == type:
        return value
    return ir.Operation.create("arith.bitcast", [type], [value]).result


def _pad_with_zero(read: ir.Operation) -> None:
    """The vectoriser leaves unused lanes as poison. To branch on or divide by that is undefined."""
    padding = read.opview.padding
    if not _is_result_of("ub.poison", padding):
        return
    zero = "0.0" if isinstance(padding.type, ir.FloatType) else "0"
    constant = ir.Operation.create(
        "arith.constant",
        [padding.type],
        attributes={"value": ir.Attribute.parse(f"{zero} : {padding.type}", read.context)},
        loc=read.location,
        ip=ir.InsertionPoint(padding.owner),
    )
    padding.replace_all_uses_with(constant.result)


def _callee(library: Library, op: ir.Operation, replacement: _Replacement, use: Use) -> str:
    shapes = [_shape(x.type) for x in replacement.operands]
    dtypes = [_DTYPES[_element(x.type)] for x in replacement.operands]
    if op.name in _UNSIGNED:
        dtypes = [dtype if dtype == BOOL else unsigned(dtype) for dtype in dtypes]
    if shapes[0] is not None and len(shapes[0]) != 1:
        return library.by_rows(replacement.algorithm, dtypes, shapes[0]).name
    parameters = [Parameter(dtype, s[0] if s else None) for dtype, s in zip(dtypes, shapes)]
    return library.function(replacement.algorithm, parameters, use).name


def _replacement(op: ir.Operation, fma: bool, features: frozenset[str]) -> _Replacement | None:
    name = op.name
    if name in ("math.powf", "math.ipowi"):
        return _power(op)
    if name == "math.exp" and _is_capped(op.operands[0]):
        return _Replacement(exponentials.capped_exp, list(op.operands))
    if name in FUNCTIONS:
        return _Replacement(FUNCTIONS[name], list(op.operands))
    if name == "math.fma" and not fma:
        return _Replacement(multiply_add, list(op.operands))
    if name in _CONVERSIONS:
        return _conversion(op, has_float16=bool(features & {"f16c", "neon"}))
    if name in _INTEGER_DIVISIONS:
        return _integer_division(op)
    if "neon" in features:  # its maximum and minimum already propagate NaN
        return None
    if name in _EXTREMES:
        return _extreme(op)
    return _reduction(op) if name == "vector.reduction" else None


def _is_capped(value: ir.Value) -> bool:
    if _is_result_of("arith.negf", value):
        return _is_result_of("math.absf", value.owner.operands[0])
    limits = map(_constant, value.owner.operands if _is_result_of("arith.minimumf", value) else [])
    return any(limit is not None and limit <= exponentials.SATURATED for limit in limits)


def _is_result_of(name: str, value: ir.Value) -> bool:
    return isinstance(value, ir.OpResult) and bool(value.owner.name == name)


def _power(op: ir.Operation) -> _Replacement:
    base, exponent = op.operands
    known = _constant(exponent)
    if op.name == "math.ipowi" and known is not None and known >= 0:
        return _Replacement(partial(powers.by_squaring, exponent=int(known)), [base])
    if op.name == "math.powf" and known in powers.SIMPLE_EXPONENTS:
        return _Replacement(partial(powers.simple_power, exponent=known), [base])
    return _Replacement(FUNCTIONS[op.name], [base, exponent])


def _conversion(op: ir.Operation, has_float16: bool) -> _Replacement | None:
    source, result = _dtype(op.operands[0].type), _dtype(op.result.type)
    if source is None or result is None or not (halves.is_half(source) or halves.is_half(result)):
        return None
    if has_float16 and {source, result} == {FLOAT16, FLOAT32}:
        return None
    convert = partial(halves.convert_bits, source=source, dtype=result, native=has_float16)
    return _Replacement(convert, [op.operands[0]])


def _integer_division(op: ir.Operation) -> _Replacement | None:
    """Vector units divide only floats. LLVM does well on scalars and on constant divisors."""
    dtype = _dtype(op.result.type)
    if dtype is None or dtype.itemsize > 4 or not _shape(op.result.type):
        return None
    if _constant(op.operands[1]) is not None:
        return None
    return _Replacement(_INTEGER_DIVISIONS[op.name], list(op.operands))


def _extreme(op: ir.Operation) -> _Replacement:
    which = _EXTREMES[op.name]
    for x, limit in itertools.permutations(op.operands):
        known = _constant(limit)
        if known is not None and not math.isnan(known):
            return _Replacement(partial(extremes.clamp, which=which), [x, limit])
    if "total" in op.attributes:
        total_first = sorted(op.operands, key=lambda x: isinstance(x, ir.OpResult))
        return _Replacement(partial(extremes.accumulate, which=which), total_first)
    return _Replacement(partial(extremes.extreme, which=which), list(op.operands))


def _reduction(op: ir.Operation) -> _Replacement | None:
    which = _REDUCTIONS.get(str(op.attributes["kind"]))
    if which is None or op.parent.name == "vector.mask":  # which can hold no call
        return None
    return _Replacement(partial(extremes.reduce, which=which), list(op.operands))


def _constant(value: ir.Value) -> float | None:
    """The number in every lane of a value, if that is known."""
    if not _is_result_of("arith.constant", value):
        return None
    attribute = value.owner.attributes["value"]
    if isinstance(attribute, ir.DenseElementsAttr):
        if not attribute.is_splat:
            return None
        attribute = attribute.get_splat_value()
    known: float = attribute.value
    return known


def _shape(type: ir.Type) -> tuple[int, ...] | None:
    return tuple(type.shape) if isinstance(type, ir.VectorType) else None


def _element(type: ir.Type) -> str:
    return str(type if _shape(type) is None else type.element_type)


def _dtype(type: ir.Type) -> DType | None:
    """None for the types that only MLIR has, such as `index`."""
    return _DTYPES.get(_element(type))
