"""SSA values with NumPy's operators, so that the code which emits a formula reads like one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fusery.graph.spec import BOOL, SHORT_NAMES, DType, as_dtype, kind_of
from fusery_compiler.ir.emitter import Emitter, Value, names

Operand: TypeAlias = "Number | float"
Operator: TypeAlias = Callable[["Number", Operand], "Number"]


def element_type(dtype: DType) -> str:
    """MLIR's name for a dtype. Its integers have no sign."""
    if kind_of(dtype) == "f":
        return SHORT_NAMES[dtype]
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def signed(dtype: DType) -> DType:
    """The signed integers that are as wide as `dtype`."""
    return as_dtype(f"int{8 * dtype.itemsize}")


def unsigned(dtype: DType) -> DType:
    return as_dtype(f"uint{8 * dtype.itemsize}")


def _spell(value: float, dtype: DType) -> str:
    """A literal with exactly the bits of `value`. Integers wrap around."""
    if dtype == BOOL:
        return "true" if value else "false"
    if kind_of(dtype) == "f":
        return f"0x{int(np.array(value, dtype).view(unsigned(dtype))):X}"
    half = 1 << (8 * dtype.itemsize - 1)
    return str((int(value) + half) % (2 * half) - half)


@dataclass(frozen=True)
class Scope:
    """Where numbers are written, and what they all have in common."""

    emit: Emitter
    lanes: int | None = None  # None for scalars
    has_fma: bool = False
    has_64_bits: bool = True  # if not, functions of float32 use neither float64 nor int64
    has_avx512: bool = False

    def type(self, dtype: DType) -> str:
        element = element_type(dtype)
        return element if self.lanes is None else f"vector<{self.lanes}x{element}>"

    def constant(self, value: float, dtype: DType) -> "Number":
        text = _spell(value, dtype)
        if self.lanes is not None:
            constant = self.emit.constant(f"dense<{text}>", self.type(dtype))
        elif dtype == BOOL:
            constant = self.emit.value(f"arith.constant {text}", "i1")
        else:
            constant = self.emit.constant(text, self.type(dtype))
        return Number(self, constant, dtype)


def _by_kind(kind: str, for_float: str, for_signed: str, for_unsigned: str | None = None) -> str:
    return {"f": for_float, "i": for_signed}.get(kind, for_unsigned or for_signed)


def _arithmetic(*ops: str) -> Operator:
    """An operator, from its `arith` op for floats, for integers, and if it differs for unsigned."""
    return lambda a, b: a.op(f"arith.{_by_kind(a.kind, *ops)}", b)


def _comparison(*predicates: str) -> Operator:
    return lambda a, b: a.compare(_by_kind(a.kind, *predicates), b)


def _bitwise(op: str) -> Operator:
    return lambda a, b: a.op(f"arith.{op}", b)


@dataclass(frozen=True, eq=False)
class Number:
    """A scalar or a vector. Each operator emits one op, and Python numbers take its dtype."""

    scope: Scope
    value: Value
    dtype: DType

    @property
    def kind(self) -> str:
        return kind_of(self.dtype)

    def like(self, other: Operand) -> "Number":
        return other if isinstance(other, Number) else self.scope.constant(other, self.dtype)

    def op(self, name: str, *others: Operand) -> "Number":
        values = [self.like(other).value for other in others]
        return Number(self.scope, self.scope.emit.op(name, self.value, *values), self.dtype)

    def convert(self, name: str, dtype: DType) -> "Number":
        value = self.scope.emit.convert(name, self.value, self.scope.type(dtype))
        return Number(self.scope, value, dtype)

    def view(self, dtype: DType) -> "Number":
        if element_type(dtype) == element_type(self.dtype):
            return Number(self.scope, self.value, dtype)
        return self.convert("arith.bitcast", dtype)

    @property
    def bits(self) -> "Number":
        return self.view(signed(self.dtype))

    def astype(self, dtype: DType) -> "Number":
        """C's conversion: undefined for a float that the integers cannot hold."""
        if element_type(dtype) == element_type(self.dtype):
            return self.view(dtype)
        narrower = dtype.itemsize < self.dtype.itemsize
        match self.kind, kind_of(dtype):
            case _, "b":
                return self != 0
            case "f", "f":
                name = "truncf" if narrower else "extf"
            case "f", kind:
                name = "fptosi" if kind == "i" else "fptoui"
            case kind, "f":
                name = "sitofp" if kind == "i" else "uitofp"
            case kind, _:
                name = "trunci" if narrower else "extsi" if kind == "i" else "extui"
        return self.convert(f"arith.{name}", dtype)

    __add__ = __radd__ = _arithmetic("addf", "addi")
    __sub__ = _arithmetic("subf", "subi")
    __mul__ = __rmul__ = _arithmetic("mulf", "muli")
    # As in C: integers round towards zero and may trap, and a remainder has the dividend's sign.
    __truediv__ = _arithmetic("divf", "divsi", "divui")
    __mod__ = _arithmetic("remf", "remsi", "remui")
    __and__ = _bitwise("andi")
    __or__ = _bitwise("ori")
    __xor__ = _bitwise("xori")
    __lshift__ = _bitwise("shli")
    __eq__ = _comparison("oeq", "eq")  # type: ignore[assignment]
    __ne__ = _comparison("une", "ne")  # type: ignore[assignment]
    __lt__ = _comparison("olt", "slt", "ult")
    __le__ = _comparison("ole", "sle", "ule")
    __gt__ = _comparison("ogt", "sgt", "ugt")
    __ge__ = _comparison("oge", "sge", "uge")

    def __rsub__(self, other: float) -> "Number":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Number":
        return self.like(other) / self

    def __neg__(self) -> "Number":
        return self.op("arith.negf") if self.kind == "f" else 0 - self

    def __abs__(self) -> "Number":
        if self.kind == "i":  # MLIR cannot lower math.absi on a vector of several dimensions
            return self.op("arith.maxsi", -self)
        return self.op("math.absf") if self.kind == "f" else self

    def __invert__(self) -> "Number":
        return self ^ -1

    def __rshift__(self, other: Operand) -> "Number":
        return self.op("arith.shrsi" if self.kind == "i" else "arith.shrui", other)

    def compare(self, predicate: str, other: Operand) -> "Number":
        name = _by_kind(self.kind, "arith.cmpf", "arith.cmpi")
        operands = names([self.value, self.like(other).value])
        text = f"{name} {predicate}, {operands} : {self.value.type}"
        return Number(self.scope, self.scope.emit.value(text, self.scope.type(BOOL)), BOOL)

    def __bool__(self) -> bool:
        raise TypeError("a Number has no value until the kernel runs; use where()")


def where(condition: Number, a: Operand, b: Operand) -> Number:
    """At least one of `a` and `b` must be a Number, to give the dtype."""
    model = a if isinstance(a, Number) else b
    assert isinstance(model, Number)
    operands = names([condition.value, model.like(a).value, model.like(b).value])
    type = model.value.type
    types = type if model.scope.lanes is None else f"{condition.value.type}, {type}"
    value = model.scope.emit.value(f"arith.select {operands} : {types}", type)
    return Number(model.scope, value, model.dtype)


def isnan(x: Number) -> Number:
    return x.compare("uno", x)


def sqrt(x: Number) -> Number:
    return x.op("math.sqrt")


def copysign(x: Number, sign: Number) -> Number:
    return x.op("math.copysign", sign)


def fma(a: Number, b: Operand, c: Operand) -> Number:
    """a * b + c, rounded once where the CPU can do that and twice elsewhere."""
    return a.op("math.fma", b, c) if a.scope.has_fma else a * b + c


def at_most(x: Number, limit: Operand) -> Number:
    """`x`, unless `limit` is smaller. A NaN in `x` stays. One instruction on x86."""
    return where(x > limit, limit, x)


def at_least(x: Number, limit: Operand) -> Number:
    return where(x < limit, limit, x)
