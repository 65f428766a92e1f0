"""`arith` and `math` ops on scalars as SPIR-V instructions, and as calls of our own functions.

Vulkan promises too little of its transcendental functions, and of its conversions of half floats.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from fusery.errors import CompileError
from fusery_compiler.backends.elementwise.library import Algorithm, Library, Parameter
from fusery_compiler.backends.elementwise.number import Number, element_type, unsigned, where
from fusery_compiler.backends.elementwise.vector_math import FUNCTIONS, extremes, halves
from fusery_compiler.backends.elementwise.vector_math.floats import flip_sign, sign_bit
from fusery_compiler.backends.gpu.vectors import element_of
from fusery_compiler.backends.vulkan import corrections
from fusery_compiler.backends.vulkan.spirv import DTYPES, HALVES, Id, Module
from fusery_compiler.backends.vulkan.words import Decoration, Glsl

_ROUNDED = {"arith.addf": "FAdd", "arith.subf": "FSub", "arith.mulf": "FMul"}
_PLAIN = {
    "arith.negf": "FNegate",
    "arith.addi": "IAdd",
    "arith.subi": "ISub",
    "arith.muli": "IMul",
    "arith.divsi": "SDiv",
    "arith.divui": "UDiv",
    "arith.remui": "UMod",
    "arith.andi": "BitwiseAnd",
    "arith.ori": "BitwiseOr",
    "arith.xori": "BitwiseXor",
    "arith.shli": "ShiftLeftLogical",
    "arith.shrsi": "ShiftRightArithmetic",
    "arith.shrui": "ShiftRightLogical",
    "arith.select": "Select",
}
_LOGICAL = {"arith.andi": "LogicalAnd", "arith.ori": "LogicalOr", "arith.xori": "LogicalNotEqual"}
_GLSL = {
    "arith.maxsi": Glsl.SMax,
    "arith.maxui": Glsl.UMax,
    "arith.minsi": Glsl.SMin,
    "arith.minui": Glsl.UMin,
    "math.floor": Glsl.Floor,
    "math.ceil": Glsl.Ceil,
    "math.trunc": Glsl.Trunc,
    "math.roundeven": Glsl.RoundEven,
    "math.sqrt": Glsl.Sqrt,
    "math.fma": Glsl.Fma,
}
_CONVERSIONS = {
    "arith.extsi": "SConvert",
    "arith.index_cast": "SConvert",
    "arith.extui": "UConvert",
    "arith.index_castui": "UConvert",
    "arith.trunci": "UConvert",
    "arith.extf": "FConvert",
    "arith.truncf": "FConvert",
    "arith.sitofp": "ConvertSToF",
    "arith.uitofp": "ConvertUToF",
    "arith.fptosi": "ConvertFToS",
    "arith.fptoui": "ConvertFToU",
    "arith.bitcast": "Bitcast",
}
# In the order of MLIR's enumerations.
_ORDERS = ("LessThan", "LessThanEqual", "GreaterThan", "GreaterThanEqual")
_INTEGER_TESTS = ("IEqual", "INotEqual", *(sign + order for sign in "SU" for order in _ORDERS))
_RELATIONS = ("Equal", *_ORDERS[2:], *_ORDERS[:2], "NotEqual")
_FLOAT_TESTS = (
    *("false", *(f"FOrd{name}" for name in _RELATIONS), "ordered"),
    *(*(f"FUnord{name}" for name in _RELATIONS), "unordered", "true"),
)


def _magnitude(x: Number) -> Number:
    """In integers. Beside an FAbs of x, Mesa 22 has lost the sign of x itself."""
    return flip_sign(x, sign_bit(x))


def _copysign(x: Number, sign: Number) -> Number:
    return flip_sign(x, sign_bit(x) ^ sign_bit(sign))


def _remainder(a: Number, b: Number) -> Number:
    """Vulkan leaves OpSRem of a negative number undefined."""
    return a - a / b * b


def _truncated(x: Number) -> Number:
    return _copysign(_magnitude(x).op("math.floor"), x)


def _rounded(x: Number) -> Number:
    a = _magnitude(x)
    return _copysign(where(a < 2.0**52, a + 2.0**52 - 2.0**52, a), x)


# On a processor without AVX-512, lavapipe's own are wrong for large numbers.
_OWN_IN_FLOAT64: dict[str, Algorithm] = {"math.trunc": _truncated, "math.roundeven": _rounded}
_OWN: dict[str, Algorithm] = FUNCTIONS | {
    "arith.maximumf": partial(extremes.extreme, which="max"),
    "arith.minimumf": partial(extremes.extreme, which="min"),
    "arith.remsi": _remainder,
    "math.absf": _magnitude,
    "math.copysign": _copysign,
}


class Scalars:
    """`library` collects, as MLIR, the functions that are called. `index` is an integer type."""

    def __init__(self, module: Module, index: str) -> None:
        self.module, self.index = module, index
        # A device need not fuse a multiply-add, and many have nothing of 64 bits.
        self.library = Library(has_fma=False, has_64_bits=False)
        self.functions: dict[str, Id] = defaultdict(module.fresh)

    def type_of(self, value: Any) -> str:
        return self.index if (name := element_of(value.type)) == "index" else name

    def sum(self, start: Id, step: Id | int, stride: int = 1) -> Id:
        """`start + step * stride` as an index, worked out at once where it can be."""
        module, known = self.module, self.module.integers
        if isinstance(step, Id) and step not in known:
            if stride != 1:
                step = module.op("IMul", self.index, step, module.constant(stride, self.index))
        elif (distance := known[step] * stride if isinstance(step, Id) else step * stride) == 0:
            return start
        elif start in known:
            return module.constant(known[start] + distance, self.index)
        else:
            step = module.constant(distance, self.index)
        return step if known.get(start) == 0 else module.op("IAdd", self.index, start, step)

    def apply(self, op: Any, operands: Sequence[Id], source: str, result: str) -> Id:
        """`op` on these operands. `source` is the type of the last, and `result` its own."""
        module, name = self.module, op.name
        if name in _CONVERSIONS:
            return self.convert(_CONVERSIONS[name], operands[0], source, result)
        if source == "i1" and name != "arith.select":
            return self._on_bools(op, operands)
        if name in _ROUNDED:
            return self._strictly(_ROUNDED[name], result, *operands)
        if name == "arith.divf":
            factor = self._call(corrections.shrinking, operands[1:], result)
            a, b = (self._strictly("FMul", result, x, factor) for x in operands)
            rough = [self._strictly("FDiv", result, a, b), self._inverse(b, result)]
            return self._call(corrections.quotient, [a, b, *rough], result)
        if name in _OWN_IN_FLOAT64 and result == "f64":
            return self._call(_OWN_IN_FLOAT64[name], operands, source)
        if name in _GLSL:
            value = module.op("ExtInst", result, module.glsl, _GLSL[name], *operands)
            if name != "math.sqrt":
                return value
            rough = [value, self._inverse(value, result)]
            return self._call(corrections.root, [*operands, *rough], result)
        if name in _PLAIN:
            return module.op(_PLAIN[name], result, *operands)
        if name in _OWN:
            return self._call(_OWN[name], operands, source)
        if name == "arith.cmpi":
            return module.op(_INTEGER_TESTS[op.attributes["predicate"].value], "i1", *operands)
        if name == "arith.cmpf":
            return self._float_test(_FLOAT_TESTS[op.attributes["predicate"].value], operands)
        raise CompileError(f"{name} has no spelling in SPIR-V")

    def convert(self, instruction: str, x: Id, source: str, result: str) -> Id:
        module = self.module
        if source == "i1":
            true = -1 if instruction in ("SConvert", "ConvertSToF") else 1
            return module.op("Select", result, x, *(module.constant(n, result) for n in (true, 0)))
        if result == "i1":
            lowest = module.op("BitwiseAnd", source, x, module.constant(1, source))
            return module.op("INotEqual", result, lowest, module.constant(0, source))
        if instruction != "Bitcast" and (source in HALVES or result in HALVES):
            algorithm = partial(halves.convert, dtype=DTYPES[result], native=False)
            return self._call(algorithm, [x], source, is_unsigned=instruction == "ConvertUToF")
        if module.type(source) == module.type(result):
            return x
        if (instruction, source, result) == ("SConvert", "i32", "i64"):
            return self._sign_extended(x)
        return (self._strictly if "F" in instruction else module.op)(instruction, result, x)

    def _sign_extended(self, x: Id) -> Id:
        """Mesa 22 compares the result of an SConvert wrongly with a constant."""
        module = self.module
        raised = module.op("BitwiseXor", "i32", x, module.constant(-(2**31)))
        wide = module.op("UConvert", "i64", raised)
        return module.op("ISub", "i64", wide, module.constant(2**31, "i64"))

    def _strictly(self, instruction: str, type: str, *operands: Id) -> Id:
        """A driver may otherwise join it to its neighbours, and skip a rounding."""
        result = self.module.op(instruction, type, *operands)
        self.module.decorate(result, Decoration.NoContraction)
        return result

    def _on_bools(self, op: Any, operands: Sequence[Id]) -> Id:
        if op.name in _LOGICAL:
            return self.module.op(_LOGICAL[op.name], "i1", *operands)
        # -1 and 0 compare as the bits do, with or without a sign.
        wide = [self.convert("SConvert", x, "i1", "i32") for x in operands]
        value = self.apply(op, wide, "i32", "i32")
        return value if op.name == "arith.cmpi" else self.convert("UConvert", value, "i32", "i1")

    def _float_test(self, test: str, operands: Sequence[Id]) -> Id:
        module = self.module
        if test in ("false", "true"):
            return module.constant(test == "true", "i1")
        if test not in ("ordered", "unordered"):
            return module.op(test, "i1", *operands)
        either = module.op("LogicalOr", "i1", *(module.op("IsNan", "i1", x) for x in operands))
        return either if test == "unordered" else module.op("LogicalNot", "i1", either)

    def _inverse(self, x: Id, type: str) -> Id:
        return self.module.op("FDiv", type, self.module.constant(1, type), x)

    def _call(
        self, algorithm: Algorithm, operands: Sequence[Id], type: str, is_unsigned: bool = False
    ) -> Id:
        dtype = unsigned(DTYPES[type]) if is_unsigned else DTYPES[type]
        function = self.library.function(algorithm, [Parameter(dtype, None)] * len(operands))
        callee = self.functions[function.name]
        return self.module.op("FunctionCall", element_type(function.dtype), callee, *operands)
