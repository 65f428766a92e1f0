"""Conversions to and from float16 and bfloat16, rounded to nearest even."""

from fusery.graph.spec import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from fusery_compiler.backends.elementwise.number import Number, at_most, isnan, unsigned, where

UINT16, UINT32 = unsigned(FLOAT16), unsigned(FLOAT32)
_REBIAS = (127 - 15) << 23


def is_half(dtype: DType) -> bool:
    return dtype in (FLOAT16, BFLOAT16)


def convert(x: Number, dtype: DType, native: bool) -> Number:
    """`native` says that the CPU converts between float16 and float32 itself."""
    if x.dtype == BFLOAT16:
        x = (x.view(UINT16).astype(UINT32) << 16).view(FLOAT32)
    elif x.dtype == FLOAT16:
        x = x.astype(FLOAT32) if native else _from_float16(x)
    if not is_half(dtype):
        return x.astype(dtype)
    if dtype == BFLOAT16:
        return _to_bfloat16(x.astype(FLOAT32))  # ml_dtypes too rounds to float32 first
    x = _float32_for_rounding(x)
    return x.astype(FLOAT16) if native else _to_float16(x)


def convert_bits(x: Number, source: DType, dtype: DType, native: bool) -> Number:
    """As `convert`, but a bfloat16 comes and goes as its 16 bits."""
    result = convert(x.view(source) if source == BFLOAT16 else x, dtype, native)
    return result.view(UINT16) if dtype == BFLOAT16 else result


def _float32_for_rounding(x: Number) -> Number:
    """A float32 that rounds to the same float16 as `x` does.

    Rounding to nearest twice would make ties of numbers just beside one. So an inexact result is
    rounded to its odd neighbour, which is never a tie.
    """
    if x.dtype != FLOAT64:
        return x.astype(FLOAT32)  # exact, or too large for float16 in any case
    nearest = x.astype(FLOAT32)
    back = nearest.astype(FLOAT64)
    towards_zero = nearest.view(UINT32) - (abs(back) > abs(x)).astype(UINT32)
    return (towards_zero | (back != x).astype(UINT32)).view(FLOAT32)


def _drop_bits(bits: Number, count: int) -> Number:
    """Round to nearest even. A carry out of the fraction rightly raises the exponent."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count


def _to_bfloat16(x: Number) -> Number:
    return where(isnan(x), 0x7FC0, _drop_bits(x.view(UINT32), 16)).astype(UINT16).view(BFLOAT16)


def _to_float16(x: Number) -> Number:
    a = abs(x)
    normal = at_most(_drop_bits(a.view(UINT32) - _REBIAS, 13), 0x7C00)
    # The last place of 0.5 is the smallest float16, so this sum rounds a subnormal.
    subnormal = (a + 0.5).view(UINT32) - a.like(0.5).view(UINT32)
    magnitude = where(isnan(x), 0x7E00, where(a < 2.0**-14, subnormal, normal))
    return (magnitude | ((x.view(UINT32) >> 16) & 0x8000)).astype(UINT16).view(FLOAT16)


def _from_float16(x: Number) -> Number:
    bits = x.view(UINT16).astype(UINT32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + where(magnitude >= 0x7C00, 2 * _REBIAS, bits.like(_REBIAS))
    subnormal = (magnitude.astype(FLOAT32) * 2.0**-24).view(UINT32)
    return (where(magnitude < 0x400, subnormal, normal) | ((bits & 0x8000) << 16)).view(FLOAT32)
