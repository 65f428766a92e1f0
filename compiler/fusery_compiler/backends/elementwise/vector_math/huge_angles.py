"""Take whole turns off an angle of any size, by Payne and Hanek's method.

An angle is m 2ᵉ with a whole m. In m 2ᵉ / 2π, the leading bits of 1 / 2π give only whole turns, so
it is enough to multiply m by the 192 bits that follow them.
"""

import itertools

from fusery.graph.spec import FLOAT64, INT64
from fusery_compiler.backends.elementwise.control import look_up
from fusery_compiler.backends.elementwise.number import Number, at_least, unsigned
from fusery_compiler.backends.elementwise.vector_math.constants import PI
from fusery_compiler.backends.elementwise.vector_math.floats import (
    Pair,
    constant_pair,
    pair_product,
)

UINT64 = unsigned(INT64)
# 1 / 2π in words of 64 bits. The first is its whole part, 0, which serves negative exponents.
_WORDS = [int(2 ** (64 * i) / (2 * PI)) % 2**64 for i in range(20)]


def _high_word(a: Number, b: Number) -> Number:
    """The upper half of a 128-bit product."""
    emit = a.scope.emit
    low, high = emit.fresh("i64"), emit.fresh("i64")
    emit.line(f"{low}, {high} = arith.mului_extended {a.value}, {b.value} : i64")
    return Number(a.scope, high, UINT64)


def _fraction_of_turn(a: Number) -> tuple[Number, Number]:
    """The first 128 bits after the point of a / 2π."""
    bits = a.view(UINT64)
    m = (bits & (2**52 - 1)) | 2**52
    skipped = at_least(((bits >> 52) & 2047).view(INT64) - 1075 + 64, 0).view(UINT64)
    words = [look_up(_WORDS, (skipped >> 6) + i) for i in range(4)]
    shift = skipped & 63
    first, second, third = (
        (word << shift) | ((following >> 1) >> (63 - shift))
        for word, following in itertools.pairwise(words)
    )
    middle = m * second
    low = middle + _high_word(m, third)
    carry = (low < middle).astype(UINT64)
    return m * first + _high_word(m, second) + carry, low


def reduce_exactly(a: Number) -> tuple[Number, Number]:
    """r and q such that a is r + q π/2 and some whole turns, for a float64 scalar above 1."""
    high, low = _fraction_of_turn(a)
    q = (high + 2**61) >> 62
    left = (high - (q << 62)).view(INT64)
    leading = left.astype(FLOAT64)
    trailing = (left - leading.astype(INT64)).astype(FLOAT64)
    trailing += (low >> 11).view(INT64).astype(FLOAT64) * 2.0**-53
    r = pair_product(Pair(leading, trailing), constant_pair(2 * PI / 2**64, a))
    return r.high + r.low, q.view(INT64)
